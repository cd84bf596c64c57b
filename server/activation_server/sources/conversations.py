"""Maps the usual spellings of a conversation to one form: messages, tools, and variables for the chat template."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from activation_server.errors import InputError
from activation_server.sources.messages import ROLE_KEYS, TEXT_KEYS, Message, first_of, is_turn, parsed, read_turn

_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_TOOLS_COLUMNS = ("tools", "functions")
_ARGUMENT_COLUMNS = ("chat_template_kwargs", "template_args")
_QUESTION_COLUMNS = ("instruction", "prompt", "question", "query", "input", "human", "user")
_CONTEXT_COLUMNS = ("input", "context")
_REPLY_COLUMNS = ("output", "completion", "response", "chosen_response", "assistant")
_ANSWER_COLUMNS = (*_REPLY_COLUMNS, "answer")
CONVERSATION_COLUMNS = ("messages", "conversation", "conversations")
_SETTING_COLUMNS = {*_SYSTEM_COLUMNS, *_TOOLS_COLUMNS, *_ARGUMENT_COLUMNS, "documents"}
_TURN_COLUMNS = {*_QUESTION_COLUMNS, *_CONTEXT_COLUMNS, *_REPLY_COLUMNS, *CONVERSATION_COLUMNS, "history", "chosen"}
_SPELLED_LIST = re.compile(r"""\s*\[\s*\{\s*["']""")


class Conversation(NamedTuple):
    """All that a chat template is given."""

    messages: list[Message]
    tools: list[Any] | None = None
    template_args: dict[str, Any] | None = None
    """Further variables, such as `enable_thinking` or `documents`."""
    reading: int = 2
    """The first version of the reading that knew every spelling in this conversation's record."""

    def digest(self) -> bytes:
        """The same for exact copies only. A message's metadata, such as its time, does not count."""
        said = [[message.get(key) for key in ("role", "name", "tool_calls", *TEXT_KEYS)] for message in self.messages]
        content = json.dumps([said, self.tools, self.template_args], sort_keys=True, default=str)
        return hashlib.sha256(content.encode()).digest()


def answer_column(names: Iterable[str]) -> str | None:
    """Of a table that has a question and its answer in each row, as Alpaca's does."""
    columns = {name.strip().lower(): name for name in names}
    answers = [columns[name] for name in _ANSWER_COLUMNS if name in columns]
    answers = answers or [columns[name] for name in ["chosen"] if name in columns]
    return answers[0] if len(answers) == 1 and columns.keys() & _QUESTION_COLUMNS else None


def side_columns(names: Iterable[str], with_turns: bool) -> list[str]:
    """Those whose names say that they may hold a part of a row's conversation."""
    wanted = _SETTING_COLUMNS | _TURN_COLUMNS if with_turns else _SETTING_COLUMNS
    return [name for name in names if name.strip().lower() in wanted]


def read_conversation(
    cell: object, others: Mapping[str, Any], is_reply: bool = False, is_guessed: bool = False, where: str = "the record"
) -> Conversation | None:
    """None if `cell` is no conversation. A message that cannot be mapped is kept as it is, for `fault_in` to name.

    Args:
        others: The record's other columns.
        is_reply: The cell's column has none of the usual names, so the turns before it may be in another.
        is_guessed: The user has not set `column`. Then no turn in any other column may be left out.
    """
    turns = _turns(cell)
    if turns is None and not (is_reply and is_guessed):
        return None
    sides = {
        name.strip().lower(): value for name, value in others.items() if isinstance(value, str | list | dict) and value
    }
    if turns is None:
        turns = [{"role": "assistant", "content": str(cell) if isinstance(cell, int | float) else cell}]
    messages, is_new = _messages(turns)
    if is_reply and messages[0].get("role") == "assistant":
        earlier = _messages_in(first_of(sides, CONVERSATION_COLUMNS))
        if earlier and earlier[-1].get("role") != "assistant":
            messages, is_new = [*earlier, *messages], True
        else:
            messages = [*_question(sides), *messages]
    if (ended := _with_chosen(messages, sides.get("chosen"), may_replace=is_guessed)) != messages:
        messages, is_new = ended, True
    if is_guessed:
        _check_none_left_out(messages, sides, is_reply, where)
    system = first_of(sides, _SYSTEM_COLUMNS)
    if system and str(system).strip() and messages[0].get("role") != "system":  # It is text, or a list of parts.
        messages = [*read_turn({"role": "system", "content": system})[0], *messages]
        is_new = is_new or not isinstance(system, str)
    arguments = _template_args(sides)
    tools = parsed(first_of(sides, _TOOLS_COLUMNS))
    tools = [tools] if isinstance(tools, str | dict) else tools
    return Conversation(messages, [parsed(tool) for tool in tools] if tools else None, arguments or None, 2 + is_new)


def from_arrow(value: Any, kind: Any) -> Any:
    """An Arrow cell's Python value, as JSON would hold it. A struct has every row's keys, and null for those absent."""
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return parsed(value)
    if isinstance(value, dict):
        return {key: from_arrow(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: from_arrow(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [from_arrow(item, kind.value_type) for item in value]
    return value


def _turns(cell: object) -> list[dict[str, Any]] | None:
    """The cell's turns, as they are spelled. None if it holds none."""
    is_spelled = isinstance(cell, str)
    if isinstance(cell, str) and _SPELLED_LIST.match(cell):
        cell = parsed(cell)
    if isinstance(cell, dict) and all(isinstance(item, list) for item in cell.values()):
        with suppress(ValueError):  # `datasets` stores a Sequence of messages as a list for each key.
            cell = [dict(zip(cell, items, strict=True)) for items in zip(*cell.values(), strict=True)]
    if isinstance(cell, dict) and is_turn(cell):
        cell = [cell]
    if not isinstance(cell, list) or not cell or not isinstance(cell[0], str | dict):
        return None
    items = [parsed(item) for item in cell]
    if not all(isinstance(item, dict) for item in items):
        return None
    turns = [turn for item in items for turn in _exchange(item) or [item]]
    # Text may well be a JSON list of other things.
    return None if is_spelled and not all(turn.keys() & ROLE_KEYS and len(turn) > 1 for turn in turns) else turns


def _messages(turns: list[dict[str, Any]]) -> tuple[list[Message], bool]:
    """The messages, and whether a turn has a spelling that came with version 3 of the reading."""
    read = [read_turn(turn) for turn in turns]
    return [message for messages, _ in read for message in messages], any(is_new for _, is_new in read)


def _messages_in(cell: object) -> list[Message]:
    return _messages(_turns(cell) or [])[0]


def _exchange(turn: Message) -> list[Message]:
    """The messages of a turn such as {"human": ..., "assistant": ...}."""
    column = None if turn.keys() & ROLE_KEYS else answer_column(turn)
    found = read_conversation(turn[column], turn, is_reply=True, is_guessed=True) if column else None
    return found.messages if found else []


def _question(sides: Mapping[str, Any]) -> list[Message]:
    """The turns before a reply that has a column of its own."""
    column = next((name for name in _QUESTION_COLUMNS if name in sides), None)
    if column is None:
        return []
    history = parsed(sides.get("history")) or []
    earlier = _messages_in(history) or [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair if isinstance(pair, list) else [None], strict=False)
    ]
    parts = [sides[column], *(sides[name] for name in _CONTEXT_COLUMNS if name in sides and name != column)]
    content = "\n\n".join(parts) if all(isinstance(part, str) for part in parts) else parts
    return earlier + (_messages_in(sides[column]) or [{"role": "user", "content": content}])


def _with_chosen(messages: list[Message], chosen: object, may_replace: bool) -> list[Message]:
    """A preference pair's `chosen` is the last reply, as text or as turns, or else the whole conversation again."""
    has_reply = messages[-1].get("role") == "assistant"
    reply = _messages_in(chosen)
    if not reply and isinstance(chosen, str) and not has_reply:  # After a reply, it is only a label such as "A".
        reply = [{"role": "assistant", "content": chosen}]
    if not reply or (has_reply and not may_replace) or _said(messages[-len(reply) :]) == _said(reply):
        return messages
    if reply[0].get("role") == "assistant":
        return [*messages[: len(messages) - has_reply], *reply]
    lacks_system = messages[0].get("role") == "system" != reply[0].get("role")
    return [*messages[:lacks_system], *reply]


def _check_none_left_out(messages: list[Message], sides: Mapping[str, Any], is_reply: bool, where: str) -> None:
    roles = [message.get("role") for message in messages]
    for name, value in sides.items():
        if name == "rejected" and (is_reply or "chosen" in sides):
            continue
        turns = _turns(value) or []
        has_others = bool(turns) and all(map(is_turn, turns))
        if (
            (has_others and any(each not in _said(messages) for each in _said(_messages(turns)[0])))
            or (name in _REPLY_COLUMNS and roles[-1] == "user")
            or (name in _QUESTION_COLUMNS and roles == ["assistant"])
            or (name == "history" and isinstance(value, list) and isinstance(value[0], list) and not is_reply)
        ):
            raise InputError(
                f"{where} has turns in column {name[:60]!r} that are not in its conversation, so they would be left "
                "out. Set column to the one that you mean, or join them in one list."
            )


def _said(messages: list[Message]) -> list[tuple[Any, Any]]:
    return [(message.get("role"), message.get("content")) for message in messages]


def _template_args(sides: Mapping[str, Any]) -> dict[str, Any]:
    given = parsed(first_of(sides, _ARGUMENT_COLUMNS))
    arguments = dict(given) if isinstance(given, dict) else {}
    if (documents := parsed(sides.get("documents"))) and isinstance(documents, str | list | dict):
        listed = map(parsed, documents if isinstance(documents, list) else [documents])
        arguments["documents"] = [each if isinstance(each, dict) else {"text": str(each)} for each in listed]
    return arguments
