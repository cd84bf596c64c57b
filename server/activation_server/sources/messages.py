"""Maps the usual spellings of one turn to the messages that chat templates take.

A message has a `role` and its `content` as text, and perhaps `reasoning_content` and `tool_calls`.
"""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

TEXT_KEYS = ("content", "reasoning_content", "reasoning", "thinking", "tool_plan")
"""The keys of a message that hold its own words, beside `tool_calls`."""
ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts")
_CALL_ROLES = ("function_call", "tool_call")
_ROLE_SPELLINGS = {
    "system": ("system",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard", "bing", *_CALL_ROLES),
    "tool": ("tool", "function", "observation", "function_response", "tool_response"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}
_PART_SPELLINGS = {
    "text": ("text", "inputtext", "outputtext"),
    "reasoning": ("reasoning", "thinking", "thought"),
    "call": ("toolcall", "tooluse", "functioncall", "function"),
    "result": ("toolresult", "toolresponse", "functionresponse", "functioncalloutput"),
    "media": ("image", "imageurl", "inputimage", "audio", "inputaudio", "video"),
}
_KIND_OF = {spelling: kind for kind, spellings in _PART_SPELLINGS.items() for spelling in spellings}
_BETWEEN_ITEMS = re.compile(r"\}\n \{")  # NumPy prints an array without commas, and pandas saves that.
_CALL_MARKUP = re.compile(r"</?(tool|function)_?calls?>|```(json)?|\[TOOL_CALLS\]", re.IGNORECASE)


def read_turn(turn: Mapping[str, Any]) -> tuple[list[Message], bool]:
    """The turn's messages, and whether it has a spelling that came with version 3 of the reading.

    There are several if the turn holds tools' results. A part that cannot be read stays in `content`, for `fault_in`.
    """
    message = {key: value for key, value in turn.items() if value is not None}
    for name, keys in (("role", ROLE_KEYS), ("content", _CONTENT_KEYS)):
        if key := next((key for key in keys if key in message), None):
            message[name] = message[key] if key == name else message.pop(key)
    role, results, is_new = message.get("role"), [], False
    if isinstance(role, str):
        message["role"] = _ROLE_OF.get(role.strip().lower(), role)
    if isinstance(role, str) and role.strip().lower() in _CALL_ROLES:
        content = message.get("content")
        words, calls = _calls_in(content)
        message |= {"content": words, "tool_calls": calls} if calls else {"content": [{"type": "unreadable call"}]}
        is_new = role != "function_call" or [call["function"] for call in calls] != [parsed(content)]
    elif isinstance(content := message.get("content"), list | dict):
        parts = content if isinstance(content, list) else [content]
        if message.get("role") == "tool" and not all(map(_is_content_part, parts)):
            # A tool's result may be any JSON value.
            message["content"] = json.dumps(content, ensure_ascii=False, default=str)
            is_new = _text_of(parts) is not None
        else:
            results, is_new = _read_parts(parts, message), any(_kind(part) != "text" for part in parts)
    if "function_call" in message and "tool_calls" not in message:
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = parsed(message["tool_calls"])
    is_spent = results and not any(message.get(key) for key in (*TEXT_KEYS, "tool_calls"))
    if message.get("role") == "assistant":
        return [message, *results], is_new
    return results if is_spent else [*results, message], is_new


def is_turn(item: Mapping[str, Any]) -> bool:
    """Whether it has a known role and says something, and so is no other kind of record."""
    role = first_of(item, ROLE_KEYS)
    return (
        isinstance(role, str)
        and role.strip().lower() in _ROLE_OF
        and bool(item.keys() & {*_CONTENT_KEYS, "tool_calls"})
    )


def fault_in(messages: list[Message]) -> str | None:
    """Why no template can be given these messages, if so. One would write such a content as nothing, or as its repr."""
    for number, message in enumerate(messages, 1):
        content = message.get("content")
        part = content[0] if isinstance(content, list) and content else None
        if part == {"type": "unreadable call"}:
            return f"its message {number} is a function_call, but holds no JSON object with a 'name'."
        if isinstance(part, dict):
            kind = str(part.get("type") or next(iter(part), ""))[:60]
            return f"its message {number} has a part of type {kind!r}, which is not text, reasoning or a tool's."
        has_content = isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
        if not isinstance(message.get("role"), str) or not has_content:
            return f"its message {number} lacks a text 'role' and 'content'."
    return None if messages else "it is not a list of messages."


def first_of(record: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def parsed(value: Any) -> Any:
    """What a string spells in JSON or as Python's repr. Anything else stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_BETWEEN_ITEMS.sub("}, {", value.strip()))
    return value


def _read_parts(parts: list[Any], message: Message) -> list[Message]:
    """Moves the parts to their keys in `message`. Returns a message for each that is a tool's result."""
    texts, thoughts, calls, results, unread = [], [], [], [], []
    for part in parts:
        kind, body = _kind(part), _body(part)
        if kind == "text" and (text := _text_of(body)) is not None:
            texts.append(text)
        elif kind == "reasoning" and (text := _text_of(body)) is not None:
            thoughts.append(text)
        elif kind == "call" and (found := _calls_in(part)[1] or _calls_in(body)[1]):
            calls += found
        elif kind == "result":
            names = {
                "tool_call_id": first_of(part, ("tool_use_id", "tool_call_id", "call_id")),
                "name": part.get("name"),
            }
            results += read_turn({"role": "tool", "content": "" if body is None else body, **names})[0]
        else:
            unread.append(part)
    message["content"] = unread or "".join(texts)
    if thoughts:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return results


def _kind(part: object) -> str | None:
    """By its `type`, or else by its key, as in {"functionCall": ...}."""
    if not isinstance(part, dict):
        return "text"
    if part.get("thought") is True:
        return "reasoning"
    names = [part["type"]] if part.get("type") else [*part, "text"]
    return next(filter(None, (_KIND_OF.get(_plain(name)) for name in names)), None)


def _body(part: Any) -> Any:
    """What a part says, under a usual key or one that is named for its kind."""
    if not isinstance(part, dict):
        return part
    named = [key for key in part if _plain(key) in _KIND_OF and part[key] is not True]
    body = first_of(part, (*_CONTENT_KEYS, *named, "output", "result", "summary"))
    return body.get("response", body) if isinstance(body, dict) and _kind(part) == "result" else body


def _text_of(body: Any) -> str | None:
    """Of a text, or of a list of parts that are all text."""
    texts = [_body(part) for part in body] if isinstance(body, list) else [body]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else None


def _is_content_part(part: object) -> bool:
    """Whether an item of a tool's message is a part, and not the tool's own data."""
    if not isinstance(part, dict):
        return isinstance(part, str)
    if "type" in part:
        return _kind(part) in ("result", "media") or (_kind(part) == "text" and isinstance(_body(part), str))
    return len(part) == 1 and (isinstance(first_of(part, _CONTENT_KEYS), str) or _kind(part) == "result")


def _calls_in(value: Any) -> tuple[str, list[dict[str, Any]]]:
    """The words before the calls, and the calls: one object, a list, or several in a row, perhaps in markup."""
    words, items = "", parsed(value)
    if isinstance(items, str):
        words, items = _objects_in(items)
    calls = [_call(parsed(item)) for item in (items if isinstance(items, list | tuple) else [items])]
    return words, [call for call in calls if call] if all(calls) else []


def _objects_in(text: str) -> tuple[str, list[Any]]:
    """The words before the first object, and the objects. None of them, if anything else follows the first."""
    thought, end, text = text.rpartition("</think>")
    words, brace, rest = _CALL_MARKUP.sub("", text).partition("{")
    words, rest, objects = (thought + end + words).rstrip("[ \t\r\n"), brace + rest, []
    if isinstance(lone := parsed(rest), dict):
        return words, [lone]
    with suppress(ValueError, RecursionError):
        while rest:
            item, length = json.JSONDecoder().raw_decode(rest)
            objects.append(item)
            rest = rest[length:].lstrip(",;] \t\r\n")
    return words, [] if rest else objects


def _call(item: object) -> dict[str, Any] | None:
    if not isinstance(item, dict):
        return None
    if isinstance(item.get("function"), dict):
        return {"type": "function", **item} if "name" in item["function"] else None
    if not isinstance(name := first_of(item, ("name", "toolName")), str):
        return None
    if item.keys() >= {"name", "arguments"} and "type" not in item:
        return {"type": "function", "function": item}
    arguments = first_of(item, ("arguments", "input", "args", "parameters"))
    ids = {"id": found} if (found := first_of(item, ("call_id", "id"))) else {}
    return {**ids, "type": "function", "function": {"name": name, "arguments": {} if arguments is None else arguments}}


def _plain(name: object) -> str:
    return re.sub("[-_]", "", str(name).lower())
