"""Maps the usual spellings of a conversation to one form: messages with `role` and `content`, and a list of tools."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

Message = dict[str, Any]

_ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts")
_ROLE_SPELLINGS = {
    "system": ("system",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard", "bing", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_TOOLS_COLUMNS = ("tools", "functions")
_QUESTION_COLUMNS = ("instruction", "prompt", "question", "query", "input", "human", "user")
_CONTEXT_COLUMNS = ("input", "context")
_ANSWER_COLUMNS = ("output", "completion", "response", "answer", "assistant")
_SPELLED_LIST = re.compile(r"""\s*\[\s*\{\s*["']""")
_BETWEEN_ITEMS = re.compile(r"\}\n \{")  # NumPy prints an array without commas, and pandas saves that.


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


def answer_column(names: Iterable[str]) -> str | None:
    """Of a table that has a question and its answer in each row, as Alpaca's does."""
    columns = {name.strip().lower(): name for name in names}
    answers = [columns[name] for name in _ANSWER_COLUMNS if name in columns]
    return answers[0] if len(answers) == 1 and columns.keys() & _QUESTION_COLUMNS else None


def side_columns(names: Iterable[str], with_question: bool) -> list[str]:
    """Those that may hold a part of a row's conversation."""
    wanted = {*_SYSTEM_COLUMNS, *_TOOLS_COLUMNS}
    if with_question:
        wanted |= {*_QUESTION_COLUMNS, *_CONTEXT_COLUMNS, "history"}
    return [name for name in names if name.strip().lower() in wanted]


def read_conversation(cell: object, sides: Mapping[str, Any], is_answer: bool = False) -> Conversation | None:
    """None if `cell` is no conversation. A message that cannot be mapped is kept as it is, to be rejected later."""
    messages = _messages(cell)
    if messages is None and not is_answer:
        return None
    sides = {
        name.strip().lower(): value for name, value in sides.items() if isinstance(value, str | list | dict) and value
    }
    if messages is None:
        answer = str(cell) if isinstance(cell, int | float) else cell
        messages = [*_question(sides), _message({"role": "assistant", "content": answer})]
    elif messages[0].get("role") == "assistant":
        messages = [*_question(sides), *messages]
    system = _first(sides, _SYSTEM_COLUMNS)
    if isinstance(system, str) and system.strip() and messages[0].get("role") != "system":
        messages = [{"role": "system", "content": system}, *messages]
    tools = _parsed(_first(sides, _TOOLS_COLUMNS))
    tools = [tools] if isinstance(tools, str | dict) else tools
    return Conversation(messages, [_parsed(tool) for tool in tools] if tools else None)


def from_arrow(value: Any, kind: Any) -> Any:
    """An Arrow cell's Python value, as JSON would hold it. A struct has every row's keys, and null for those absent."""
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return _parsed(value)
    if isinstance(value, dict):
        return {key: from_arrow(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: from_arrow(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [from_arrow(item, kind.value_type) for item in value]
    return value


def _messages(cell: object) -> list[Message] | None:
    is_spelled = isinstance(cell, str)
    if isinstance(cell, str) and _SPELLED_LIST.match(cell):
        cell = _parsed(cell)
    if isinstance(cell, dict) and len({len(item) if isinstance(item, list) else -1 for item in cell.values()}) == 1:
        with suppress(TypeError):  # `datasets` stores a Sequence of messages as a list for each key.
            cell = [dict(zip(cell, items, strict=True)) for items in zip(*cell.values(), strict=True)]
    if not isinstance(cell, list) or not cell or not isinstance(cell[0], str | dict):
        return None
    turns = [_parsed(turn) for turn in cell]
    if not all(isinstance(turn, dict) for turn in turns):
        return None
    messages = [message for turn in turns for message in _exchange(turn) or [_message(turn)]]
    # Text may well be a JSON list of other things.
    return None if is_spelled and not all("role" in each and len(each) > 1 for each in messages) else messages


def _exchange(turn: Message) -> list[Message]:
    """The messages of a turn such as {"human": ..., "assistant": ...}."""
    column = None if turn.keys() & _ROLE_KEYS else answer_column(turn)
    found = read_conversation(turn[column], turn, is_answer=True) if column else None
    return found.messages if found else []


def _message(turn: Message) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    for name, keys in (("role", _ROLE_KEYS), ("content", _CONTENT_KEYS)):
        if key := next((key for key in keys if key in message), None):
            message[name] = message[key] if key == name else message.pop(key)
    parts = message.get("content")
    if isinstance(parts, list | dict):
        texts = [_part_text(part) for part in (parts if isinstance(parts, list) else [parts])]
        if all(isinstance(text, str) for text in texts):
            message["content"] = "".join(texts)
        elif message.get("role") == "tool":  # A tool's result may be any JSON value.
            message["content"] = json.dumps(parts, ensure_ascii=False, default=str)
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLE_OF.get(role.strip().lower(), role)
        if role == "function_call" and isinstance(call := _parsed(message.get("content")), dict):
            message |= {"content": "", "function_call": call}
    if "function_call" in message and "tool_calls" not in message:
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = _parsed(message["tool_calls"])
    return message


def _part_text(part: object) -> Any:
    if isinstance(part, dict) and part.get("type", "text") in ("text", "input_text", "output_text"):
        return _first(part, _CONTENT_KEYS)
    return part


def _question(sides: Mapping[str, Any]) -> list[Message]:
    column = next((name for name in _QUESTION_COLUMNS if name in sides), None)
    if column is None:
        return []
    history = _parsed(sides.get("history")) or []
    earlier = _messages(history) or [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair if isinstance(pair, list) else [None], strict=False)
    ]
    parts = [sides[column], *(sides[name] for name in _CONTEXT_COLUMNS if name in sides and name != column)]
    content = "\n\n".join(parts) if all(isinstance(part, str) for part in parts) else parts
    return earlier + (_messages(sides[column]) or [{"role": "user", "content": content}])


def _first(record: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _parsed(value: Any) -> Any:
    """What a string spells in JSON or as Python's repr. Anything else stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_BETWEEN_ITEMS.sub("}, {", value.strip()))
    return value
