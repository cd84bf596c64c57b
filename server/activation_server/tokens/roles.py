"""Finds which characters of a rendered conversation each message wrote, under any template.

The conversation is rendered again with each text replaced by as many copies of a mark of its own. Wherever the template
moves, trims or repeats a text, the two renderings differ just where that text is.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from activation_client.core.layout import ROLES, UNKNOWN_ROLE
from activation_server.errors import InputError
from activation_server.sources.conversations import Message

TEXT_ROLE, TEMPLATE_ROLE = map(ROLES.index, ("text", "template"))
_ROLE_OF = {name: ROLES.index(name) for name in ("system", "user", "assistant", "tool")}
_ROLE_OF |= {"developer": _ROLE_OF["system"], "ipython": _ROLE_OF["tool"], "model": _ROLE_OF["assistant"]}
_TEXT_KEYS = {"content", "reasoning_content", "reasoning", "thinking", "tool_calls"}
_FIRST_MARK, _MARKS = 0x4E00, 20_000  # Chinese characters, which have no case and which neither JSON nor repr escapes.
_LITERAL = re.compile(r"""(?<=["'])[^\s"'\\{}]*[<\[/|][^\s"'\\{}]{2,}(?=["'])""")

Render = Callable[[list[Message]], str]


class CharacterRoles(NamedTuple):
    roles: np.ndarray
    """uint8, one for each character."""
    is_whole: bool
    """False if the template left out some of a message."""


class _Text(NamedTuple):
    value: str
    role: int
    call: int | None
    """The `id()` of the tool call that it is a part of."""


class RoleFinder:
    def __init__(self, template: str) -> None:
        # What a template may look for in a text, such as '</think>', or write with another length.
        literals = sorted(set(_LITERAL.findall(template)), key=lambda literal: (-len(literal), literal))
        self._unmarked = re.compile("(" + "|".join([*map(re.escape, literals), r"""[\s"'\\\x00-\x1f]+"""]) + ")")

    def label(self, messages: list[Message], text: str, render: Render) -> CharacterRoles:
        """`text` is `render(messages)`."""
        roles = np.full(len(text), TEMPLATE_ROLE, np.uint8)
        for mark in (_mark_all, self._mark_words):
            texts, marked, counts = _marked(messages, mark)
            if (places := _places(text, _try(render, marked), len(texts))) is not None:
                is_whole = all(
                    len(found) >= count or not each.value.strip()
                    for each, found, count in zip(texts, places, counts, strict=True)
                )
                break
        else:
            places = _search(text, texts)
            is_whole = all(len(found) or not each.value.strip() for each, found in zip(texts, places, strict=True))

        trims: dict[tuple[int, object], bool] = {}

        def is_trimmed(role: int, strip: Callable[[str], str]) -> bool:
            if (role, strip) not in trims:
                stripped = _replaced(messages, lambda each: strip(each.value) if each.role == role else each.value)
                trims[role, strip] = _try(render, stripped) == text
            return trims[role, strip]

        calls: dict[int, list[int]] = {}
        for each, found in zip(texts, places, strict=True):
            for start, end in _spans(text, each.value, found):
                core = each.value.strip()
                before, _, after = each.value.partition(core or each.value)
                if before and text.endswith(before, 0, start) and not is_trimmed(each.role, str.lstrip):
                    start -= len(before)
                if after and text.startswith(after, end) and not is_trimmed(each.role, str.rstrip):
                    end += len(after)
                roles[start:end] = each.role
                if each.call:
                    calls.setdefault(each.call, []).extend((start, end))
        _label_calls(messages, text, calls, roles)
        return CharacterRoles(roles, is_whole)

    def _mark_words(self, value: str, mark: str) -> str:
        parts = self._unmarked.split(value)
        parts[::2] = [mark * len(part) for part in parts[::2]]
        return "".join(parts)


class Outline:
    """What a template writes around the contents of plain messages that have these roles. It saves a rendering."""

    def __init__(self, roles: tuple[str, ...], render: Render) -> None:
        # The wide spaces show which ends of a content the template trims.
        messages = [{"role": role, "content": f"\u2003\ue000{at}\ue000\u2003"} for at, role in enumerate(roles)]
        parts = re.split("(\u2003?)\ue000(\\d+)\ue000(\u2003?)", _try(render, messages) or "")
        self._between = parts[::4]
        self._slots = list(zip(parts[1::4], map(int, parts[2::4]), parts[3::4], strict=True))
        self._is_whole = {at for _, at, _ in self._slots} == set(range(len(roles)))

    def label(self, messages: list[Message], text: str) -> CharacterRoles | None:
        """None unless the outline, filled with the contents, is exactly `text`."""
        pieces, roles = [self._between[0]], [TEMPLATE_ROLE]
        for (left, at, right), between in zip(self._slots, self._between[1:], strict=True):
            content = messages[at]["content"] if left else messages[at]["content"].lstrip()
            pieces += [content if right else content.rstrip(), between]
            roles += [_role(messages[at]), TEMPLATE_ROLE]
        if not self._is_whole or "".join(pieces) != text:
            return None
        return CharacterRoles(np.array(roles, np.uint8).repeat(list(map(len, pieces))), is_whole=True)


def token_roles(roles: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A token has a message's role if it holds any of the message's characters. `offsets` is [tokens, 2]."""
    owned = np.append(np.flatnonzero(roles != TEMPLATE_ROLE), len(roles))
    starts, ends = offsets.T
    # A tokenizer may leave a token's opening spaces out of its offsets.
    starts = np.minimum(starts, np.append(0, ends[:-1]))
    first = owned[np.searchsorted(owned, starts)]
    return np.where(first < ends, np.append(roles, TEMPLATE_ROLE)[first], TEMPLATE_ROLE).astype(np.uint8)


def _mark_all(value: str, mark: str) -> str:
    core = value.strip() or value
    return value.replace(core, mark * len(core), 1)


def _marked(messages: list[Message], mark: Callable[[str, str], str]) -> tuple[list[_Text], list[Message], list[int]]:
    """The messages' texts, the messages with marks in their place, and how many marks each text has."""
    texts: list[_Text] = []
    counts = []

    def replace(text: _Text) -> str:
        character = chr(_FIRST_MARK + len(texts) % _MARKS)
        texts.append(text)
        marked = mark(text.value, character)
        counts.append(marked.count(character) - text.value.count(character))
        return marked

    return texts, _replaced(messages, replace), counts


def _replaced(messages: list[Message], replace: Callable[[_Text], str]) -> list[Message]:
    def walk(value: Any, role: int, call: int | None) -> Any:
        if isinstance(value, str):
            return replace(_Text(value, role, call))
        if isinstance(value, list):
            return [walk(item, role, call or id(item)) for item in value]
        if isinstance(value, dict):
            structure = ("id", "type") if id(value) == call else ()
            return {key: item if key in structure else walk(item, role, call) for key, item in value.items()}
        return value

    return [
        {key: walk(value, _role(message), None) if key in _TEXT_KEYS else value for key, value in message.items()}
        for message in messages
    ]


def _role(message: Message) -> int:
    return _ROLE_OF.get(message["role"], UNKNOWN_ROLE)


def _try(render: Render, messages: list[Message]) -> str | None:
    try:
        return render(messages)
    except InputError:
        return None


def _places(text: str, marked: str | None, count: int) -> list[np.ndarray] | None:
    """Where each text's marks are. None if the marks changed anything else."""
    if marked is None or len(marked) != len(text) or count > _MARKS:
        return None
    real, other = (np.frombuffer(each.encode("utf-32-le", "surrogatepass"), "<i4") for each in (text, marked))
    places = np.flatnonzero(real != other)
    owners = other[places] - _FIRST_MARK
    if len(owners) and (owners.min() < 0 or owners.max() >= count):
        return None
    order = np.argsort(owners, kind="stable")
    return np.split(places[order], np.searchsorted(owners[order], np.arange(1, count)))[:count]


def _search(text: str, texts: list[_Text]) -> list[np.ndarray]:
    """The last resort, for a template whose own words depend on what the messages say."""
    places, after = [], 0
    for each in texts:
        core = each.value.strip()
        start = text.find(core, after)
        if start >= 0:
            after = start + len(core)
        else:
            start = text.find(core)
        places.append(np.arange(start, start + len(core) if start >= 0 else start))
    return places


def _spans(text: str, value: str, places: np.ndarray) -> list[tuple[int, int]]:
    """Joins a text's marks across those of its characters that had none."""
    if not len(places):
        return []
    core, first, last = value.strip(), int(places[0]), int(places[-1]) + 1
    whole = text.find(core, max(0, last - len(core)), first + len(core))
    if whole >= 0 and core:
        return [(whole, whole + len(core))]
    spellings = (value, json.dumps(value, ensure_ascii=False))
    spans = [[first, first]]
    for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
        start, end = int(run[0]), int(run[-1]) + 1
        if start == first or any(text[spans[-1][1] - 1 : start + 1] in spelling for spelling in spellings):
            spans[-1][1] = end
        else:
            spans.append([start, end])
    # What remains of a text's two ends, such as a closing quotation mark.
    (start, end), (last_start, last_end) = spans[0], spans[-1]
    if (at := core.find(text[start:end])) > 0 and text.endswith(core[:at], 0, start):
        spans[0][0] -= at
    if (at := core.rfind(text[last_start:last_end])) >= 0 and text.startswith(core[at:], last_start):
        spans[-1][1] = last_start + len(core) - at
    while (start := spans[0][0]) and text[start - 1] in "\"'" and text[start - 1 : spans[0][1]] in core:
        spans[0][0] -= 1
    return [(start, end) for start, end in spans]


def _label_calls(messages: list[Message], text: str, calls: dict[int, list[int]], roles: np.ndarray) -> None:
    """A tool call is its message's from its name to the end of its arguments, whose keys and numbers have no marks."""
    for message in messages:
        for call in message.get("tool_calls") or []:
            if isinstance(call, dict) and (ends := calls.get(id(call))):
                function = call.get("function", call)
                arguments = function.get("arguments") if isinstance(function, dict) else None
                written = json.dumps(arguments, ensure_ascii=False, default=str)
                start, end = min(ends), max(ends)
                at = text.find(written, start, end + len(written) + 32)
                end = max(end, at + len(written)) if at >= 0 else end
                span = roles[start:end]
                span[span == TEMPLATE_ROLE] = _role(message)
