"""Finds which characters of a rendered conversation each message wrote, under any template.

The conversation is rendered a second time, with a numbered mark before and after each text. Wherever the template
moves, escapes or repeats a text, its marks go along. Without its marks the second rendering is almost always the first
again, and otherwise the two are aligned. Where a mark falls in the first rendering, its text begins or ends.

A tool call runs from its name to the end of its arguments. Their keys get marks too. A value that cannot hold a mark,
such as 7 or true, is replaced by a number of the same width, and shows as a difference between the two renderings.
"""

import difflib
import itertools
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from activation_client.core.layout import ROLES, UNKNOWN_ROLE
from activation_server.errors import InputError
from activation_server.sources.messages import TEXT_KEYS, Message

TEXT_ROLE, TEMPLATE_ROLE = map(ROLES.index, ("text", "template"))
_ROLE_OF = {name: ROLES.index(name) for name in ("system", "user", "assistant", "tool")}
_ROLE_OF |= {"developer": _ROLE_OF["system"], "ipython": _ROLE_OF["tool"], "model": _ROLE_OF["assistant"]}

_LITERAL = re.compile(r"""(?<=["'])[^\s"'\\{}]*[<\[/|][^\s"'\\{}]{2,}(?=["'])""")
_WORDS = re.compile(r"\w+|\W")
_CLOSING = re.compile(r".{0,32}?[)\]}]", re.DOTALL)
_NO_ARGUMENTS = re.compile(r".{0,48}?(\{\}|\(\))", re.DOTALL)

Render = Callable[[list[Message]], str]


class CharacterRoles(NamedTuple):
    """Whose each character of a rendered conversation is."""

    roles: np.ndarray
    """uint8, one for each character."""
    is_whole: bool
    """False if the template left out some of a message."""
    has_lost_calls: bool
    """True if the messages have tool calls, and the template wrote none of them."""
    contents: list[tuple[str, int]]
    """Each text of each message, without the whitespace that opens it, and where it begins. Below 0 if nowhere."""


@dataclass
class _Piece:
    """A stretch of a message's text that lies between two marks. Piece n has the marks 2n and 2n + 1."""

    value: str
    role: int
    call: int | None
    """The number of the tool call that it is a part of."""
    before: str = ""
    """Like `after`, for a text's first piece."""
    after: str = ""
    """The text's characters up to its next piece or its end: whitespace, and what the template may look for."""
    is_last: bool = True
    is_key: bool = False
    """The name of an argument. It has only its closing mark."""


@dataclass
class _Marker:
    """Puts the marks into messages, and lists the pieces that it has marked."""

    literals: re.Pattern[str]
    mark: str
    """With a place for the mark's number."""
    pieces: list[_Piece] = field(default_factory=list)
    calls: int = 0
    contents: list[tuple[str, int]] = field(default_factory=list)
    """Each text of each message, without the whitespace that opens it, and the number of its first piece."""

    def message(self, message: Message) -> Message:
        role, marked = _role(message), dict[str, Any]()
        for key in reversed(TEXT_KEYS):  # Reasoning comes before the content.
            if isinstance(message.get(key), str):
                self.contents.append((message[key].lstrip(), len(self.pieces)))
                marked[key] = self._text(message[key], role)
        if isinstance(calls := message.get("tool_calls"), list):
            marked["tool_calls"] = [self._call(call, role) for call in calls]
        return message | marked

    def _call(self, call: Any, role: int) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": self._call(call["function"], role)}
        self.calls += 1
        keys = [key for key in ("name", "arguments", "parameters") if call.get(key)]
        return call | {key: self._value(call[key], role) for key in keys}

    def _value(self, value: Any, role: int) -> Any:
        if isinstance(value, str) and value.strip():
            return self._text(value, role, self.calls)
        if isinstance(value, str):
            return value + self._add(_Piece("", role, self.calls, is_key=True))
        if isinstance(value, dict) and value:
            keys = (str(key) + self._add(_Piece(str(key), role, self.calls, is_key=True)) for key in value)
            return {key: self._value(item, role) for key, item in zip(keys, value.values(), strict=True)}
        if isinstance(value, list) and value:
            return [self._value(item, role) for item in value]
        written = json.dumps(value, default=str)
        return int(("2" if written.endswith("1") else "1") * len(written))

    def _text(self, value: str, role: int, call: int | None = None) -> str:
        parts = self.literals.split(value)  # Every other one is a literal.
        if not any(part.strip() for part in parts[::2]):
            parts = [value]
        gaps, cores = [""], []
        for index, part in enumerate(parts):
            if index % 2 or not (core := part.strip()):
                gaps[-1] += part
                continue
            lead = len(part) - len(part.lstrip())
            gaps[-1] += part[:lead]
            cores.append(core)
            gaps.append(part[lead + len(core) :])
        marked = [gaps[0]]
        for index, core in enumerate(cores):
            piece = _Piece(core, role, call, "" if index else gaps[0], gaps[index + 1], index == len(cores) - 1)
            marked += [self._add(piece), piece.after]
        return "".join(marked)

    def _add(self, piece: _Piece) -> str:
        """What stands for the piece. For a key, that is only the mark that follows it."""
        opening, closing = (self.mark.format(2 * len(self.pieces) + end) for end in (0, 1))
        self.pieces.append(piece)
        return closing if piece.is_key else opening + piece.value + closing


class _Span(NamedTuple):
    """Where a piece is in the rendered conversation."""

    number: int
    """Of the piece."""
    start: int
    end: int


class RoleFinder:
    """Labels the conversations that one template has rendered."""

    def __init__(self, template: str) -> None:
        # A template may cut a text at a literal like '</think>', or test whether it begins so. No mark touches those.
        literals = sorted(set(_LITERAL.findall(template)), key=lambda literal: (-len(literal), literal))
        self._literals = re.compile(f"({'|'.join(map(re.escape, literals)) or '(?!)'})")

    def label(self, messages: list[Message], text: str, render: Render) -> CharacterRoles:
        """`text` is `render(messages)`."""
        # No filter escapes a mark or changes its case. With the '!', keys that end in a mark still sort as before.
        nonce = next(each for each in map("!~{}~".format, itertools.count(80417)) if each not in text)
        marker = _Marker(self._literals, nonce + "{}~")
        marked = [marker.message(message) for message in messages]
        # If the template takes no marks, the messages themselves are aligned with its text.
        second = _try(render, marked) or json.dumps(marked, ensure_ascii=False, default=str)
        spans = _find_spans(text, second, marker)

        trims: dict[tuple[int, object], bool] = {}

        def is_trimmed(role: int, strip: Callable[[str], str]) -> bool:
            """A text's outer whitespace looks just like the template's own, so only another rendering can tell."""
            if (role, strip) not in trims:
                trims[role, strip] = _try(render, [_stripped(each, role, strip) for each in messages]) == text
            return trims[role, strip]

        roles = np.full(len(text), TEMPLATE_ROLE, np.uint8)
        calls: dict[int, dict[int, _Span]] = {}
        for span in spans:
            piece = marker.pieces[span.number]
            span = _with_gaps(text, piece, span, is_trimmed)
            if piece.call is None:
                roles[span.start : span.end] = piece.role
            else:  # The template may name the function again, as in the header of the tool's answer.
                calls.setdefault(piece.call, {}).setdefault(span.number, span)
        for parts in calls.values():
            _label_call(text, list(parts.values()), marker.pieces, roles)
        whole = {span.number for span in spans if span.end - span.start >= len(marker.pieces[span.number].value)}
        starts = {span.number: span.start - len(marker.pieces[span.number].before.lstrip()) for span in spans[::-1]}
        contents = [(content, starts.get(number, -1)) for content, number in marker.contents]
        return CharacterRoles(roles, len(whole) == len(marker.pieces), marker.calls > 0 and not calls, contents)


def token_roles(roles: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A token has a message's role if it holds any of the message's characters. `offsets` is [tokens, 2]."""
    owned = np.append(np.flatnonzero(roles != TEMPLATE_ROLE), len(roles))
    starts, ends = offsets.T
    # A tokenizer may leave a token's opening spaces out of its offsets.
    starts = np.minimum(starts, np.append(0, ends[:-1]))
    first = owned[np.searchsorted(owned, starts)]
    return np.where(first < ends, np.append(roles, TEMPLATE_ROLE)[first], TEMPLATE_ROLE).astype(np.uint8)


def _find_spans(text: str, second: str, marker: _Marker) -> list[_Span]:
    """Where the pieces are in `text`, going by the marks of the second rendering."""
    pieces, parts = marker.pieces, re.split(marker.mark.format(r"(\d+)"), second)
    between, marks = parts[::2], list(map(int, parts[1::2]))
    places = list(itertools.accumulate(map(len, between)))
    in_text, is_replaced = _align("".join(between), text)
    spans = []
    for index, mark in enumerate(marks):
        number, is_closing = divmod(mark, 2)
        # A pair is taken at its closing mark.
        if number >= len(pieces) or (not is_closing and marks[index + 1 : index + 2] == [mark + 1]):
            continue
        piece, start, end = pieces[number], places[index], places[index]
        if not is_closing:  # The template has cut off the piece's end,
            end += _shared_length(piece.value, between[index + 1])
        elif not index or marks[index - 1] != mark - 1:  # or its start, or the piece is a key.
            start -= _shared_length(reversed(piece.value), reversed(between[index]))
        else:
            start = places[index - 1]
        if piece.call is not None and len(values := is_replaced[end : places[index + 1]].nonzero()[0]):
            end += values[-1] + 1
        found = in_text[start - (start == end and piece.is_key) : end]
        if len(found := found[found >= 0]):
            spans.append(_Span(number, int(found[0]), int(found[-1]) + 1))
    return spans


def _shared_length(one: Iterable[str], other: Iterable[str]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))


def _align(plain: str, text: str) -> tuple[np.ndarray, np.ndarray]:
    """For each character of `plain`: its place in `text` or else -1, and whether it stands for a replaced value."""
    places = np.arange(len(plain))
    if plain == text:
        return places, np.zeros(len(plain), bool)
    ours, theirs = (np.frombuffer(each.encode("utf-32-le", "surrogatepass"), "<i4") for each in (plain, text))
    is_filler = (ours == ord("1")) | (ours == ord("2"))
    if len(plain) != len(text) or not (is_filler | (ours == theirs)).all():
        words = [_WORDS.findall(each) for each in (plain, text)]
        our_ends, their_ends = ([0, *itertools.accumulate(map(len, each))] for each in words)
        places[:] = -1
        for _, first, last, their_first, their_last in difflib.SequenceMatcher(a=words[0], b=words[1]).get_opcodes():
            if our_ends[last] - our_ends[first] == their_ends[their_last] - their_ends[their_first]:
                places[our_ends[first] : our_ends[last]] = range(their_ends[their_first], their_ends[their_last])
    return places, is_filler & (places >= 0) & (ours != np.append(theirs, 0)[places])


def _with_gaps(text: str, piece: _Piece, span: _Span, is_trimmed: Callable[..., bool]) -> _Span:
    """The span with the unmarked characters on either side, as far as the template has kept them."""
    before, after = piece.before, piece.after
    if piece.call is None and piece.before[:1].isspace():
        before = before.lstrip() if is_trimmed(piece.role, str.lstrip) else before
    if piece.call is None and piece.is_last and piece.after[-1:].isspace():
        after = after.rstrip() if is_trimmed(piece.role, str.rstrip) else after
    lead = next((gap for gap in _spellings(before) if text.endswith(gap, 0, span.start)), "")
    trail = next((gap for gap in _spellings(after) if text.startswith(gap, span.end)), "")
    return _Span(span.number, span.start - len(lead), span.end + len(trail))


def _spellings(gap: str) -> list[str]:
    return [gap, json.dumps(gap, ensure_ascii=False)[1:-1]] if gap else []


def _label_call(text: str, spans: list[_Span], pieces: list[_Piece], roles: np.ndarray) -> None:
    """Labels all from the call's first piece to its last, and on past the brackets that are then open, as in JSON."""
    start, end = min(span.start for span in spans), max(span.end for span in spans)
    depth = _open_brackets(text[start:end]) - sum(_open_brackets(pieces[span.number].value) for span in spans)
    for pattern in [_CLOSING] * depth if len(spans) > 1 else [_NO_ARGUMENTS]:
        if (found := pattern.match(text, end)) and (roles[end : found.end()] == TEMPLATE_ROLE).all():
            end = found.end()
    roles[start:end] = pieces[spans[0].number].role


def _open_brackets(text: str) -> int:
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))


def _stripped(message: Message, role: int, strip: Callable[[str], str]) -> Message:
    texts = (key for key in TEXT_KEYS if isinstance(message.get(key), str) and _role(message) == role)
    return message | {key: strip(message[key]) for key in texts}


def _role(message: Message) -> int:
    return _ROLE_OF.get(message["role"], UNKNOWN_ROLE)


def _try(render: Render, messages: list[Message]) -> str | None:
    try:
        return render(messages)
    except InputError:
        return None
