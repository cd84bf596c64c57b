"""Divides a text file into documents, and any file of lines into blocks of whole lines."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import IO

from activation_server.errors import InputError
from activation_server.sources.documents import MAX_CHARACTERS, MAX_RECORD_CHARACTERS, Document, make_document, too_long

RUNNING_TEXT = "running text"
"""What an unset `sample_by` resolves to."""

# Changing either changes the documents.
PIECE_CHARACTERS = 4096
_LONGEST_LINE = 1 << 16

_BLANK_LINES = re.compile(r"\n(?:[ \t\r]*\n)+")
_LINE_END = re.compile(r"\n|\r(?!\n|\Z)")
_SPACE = re.compile(r"(?= )")  # Tokenizers join a space to the word after it.
_OUTER_BLANK_LINES = re.compile(r"\A(?:[ \t]*\n)+|\n\s*\Z")


def numbered_lines(stream: IO[str], label: str, first: int, limit: int) -> Iterator[tuple[int, str]]:
    """A line of more than `limit` characters is refused before the rest of it is read."""
    for number, line in enumerate(iter(functools.partial(stream.readline, limit + 1), ""), first):
        if len(line) > limit:
            raise too_long(f"{label}, line {number},")
        yield number, line


def read_text(stream: IO[str], label: str, first: int, sample_by: str | None, binary_advice: str) -> Iterator[Document]:
    """`first` is the number of the stream's first line in its file."""
    texts: Iterator[tuple[int, str]] = numbered_lines(stream, label, first, MAX_CHARACTERS)
    if sample_by is None:
        texts = _running_text(stream, first)
    elif sample_by == "document":
        texts = iter([(first, stream.read(MAX_CHARACTERS + 1))])
    elif sample_by == "paragraph":
        texts = _paragraphs(texts)
    for number, text in texts:
        if len(text) > MAX_CHARACTERS:
            raise too_long(f"{label}, read with sample_by = {sample_by!r} from line {number},")
        if "\0" in text:
            raise InputError(f"{label} has NUL bytes, so it is binary or UTF-16. {binary_advice}")
        yield make_document(text.rstrip("\n"), "text", f"{label}, line {number},")


def cut_text(stream: IO[str], sample_by: str | None, size: int) -> Iterator[str]:
    """All of the text, in blocks of about `size` that divide no line, paragraph or file that is a document.

    A block that passes `MAX_RECORD_CHARACTERS` is cut short.
    """
    if sample_by is None:
        yield from _pieces(stream, size)
        return
    while start := stream.read(MAX_RECORD_CHARACTERS + 1 if sample_by == "document" else size):
        lines = [start, stream.readline(MAX_RECORD_CHARACTERS)]
        length = sum(map(len, lines))
        while sample_by == "paragraph" and length <= MAX_RECORD_CHARACTERS:
            lines.append(stream.readline(MAX_RECORD_CHARACTERS))
            length += len(lines[-1])
            if not lines[-1].strip():
                break
        yield "".join(lines)


def _running_text(stream: IO[str], number: int) -> Iterator[tuple[int, str]]:
    for piece in _pieces(stream, PIECE_CHARACTERS):
        yield number, _OUTER_BLANK_LINES.sub("", piece)
        number += piece.count("\n")


def _pieces(stream: IO[str], size: int) -> Iterator[str]:
    """All of the text, cut near every `size` characters: after blank lines, or else at a line's end.

    Only a line that goes on for `_LONGEST_LINE` is cut at a space.
    """
    text = ""
    while True:
        if len(text) <= _LONGEST_LINE:
            text += stream.read(_LONGEST_LINE)
        end = len(text)
        if end > size * 3 // 2:
            end = (
                _nearest(_BLANK_LINES, text, size, size * 3 // 2)
                or _nearest(_LINE_END, text, size, size * 3 // 2)
                or _end_of_long_line(text, size)
            )
        if not end:
            return
        yield text[:end]
        text = text[end:]


def _nearest(pattern: re.Pattern[str], text: str, size: int, stop: int) -> int | None:
    ends = (match.end() for match in pattern.finditer(text, size // 2, stop))
    return min(ends, key=lambda end: abs(end - size), default=None)


def _end_of_long_line(text: str, size: int) -> int:
    if match := _LINE_END.search(text, size, _LONGEST_LINE):
        return match.end()
    return len(text) if len(text) < _LONGEST_LINE else _nearest(_SPACE, text, size, size * 3 // 2) or size


def _paragraphs(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    for is_blank, run in itertools.groupby(lines, lambda line: line[1].isspace()):
        if not is_blank:
            number, text = next(run)
            for _, line in run:
                text += line
                if len(text) > MAX_CHARACTERS:
                    break
            yield number, text
