"""Reads JSON Lines and JSON arrays a record at a time, and says what is wrong with other layouts."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from activation_server.errors import InputError
from activation_server.sources.documents import MAX_RECORD_CHARACTERS, Document, too_long
from activation_server.sources.records import read_by_shape
from activation_server.sources.text_files import numbered_lines

_READ_CHARACTERS = 16 << 20
_STEP_CHARACTERS = 1 << 18
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def read_lines(stream: IO[str], label: str, first: int, wanted: str | None, unit: str = "line") -> Iterator[Document]:
    """`first` is the number of the stream's first line in its file."""
    lines = (pair for pair in numbered_lines(stream, label, first, MAX_RECORD_CHARACTERS) if not pair[1].isspace())
    layout_fault = None  # Of the file's first record, unless there is a second.
    for number, line in lines:
        where = f"{label}, {unit} {number},"
        try:
            record = json.loads(line.rstrip("\n"))
        except json.JSONDecodeError as error:
            if advice := _multiline_advice(line, stream):
                raise InputError(f"{where} {advice}") from error
            raise _invalid(label, number, error) from error
        document = _read_object(record, where, wanted)
        layout_fault = _layout_advice(record) if document.fault and number == 1 and unit == "line" else None
        yield document
    if layout_fault:
        raise InputError(f"{label}, line 1, {layout_fault}")


def read_array(stream: IO[str], label: str, wanted: str | None) -> Iterator[Document]:
    for row, (record, _) in enumerate(_array_items(stream, label)):
        yield _read_object(record, f"{label}, row {row},", wanted)


def cut_array(stream: IO[str], label: str, size: int) -> Iterator[str]:
    """The array as JSON Lines, in blocks of about `size`."""
    block = ""
    for _, text in _array_items(stream, label):
        block += text.replace("\n", " ").replace("\r", " ") + "\n"  # JSON has line ends only between values.
        if len(block) >= size:
            yield block
            block = ""
    if block:
        yield block


def _array_items(stream: IO[str], label: str) -> Iterator[tuple[object, str]]:
    """Each item with its text. The standard library would read the whole array into memory."""
    text, at, line = "", 0, 1

    def read_more() -> bool:
        nonlocal text, at, line
        more = stream.read(max(_STEP_CHARACTERS, (len(text) - at) // 2))
        text, at, line = text[at:] + more, 0, line + text.count("\n", 0, at)
        return bool(more)

    def next_mark() -> str:
        nonlocal at
        while (at := _SPACE.match(text, at).end()) == len(text) and read_more():  # type: ignore[union-attr]
            pass
        return text[at : at + 1]

    if next_mark() == "\ufeff":
        at += 1
        next_mark()
    for row in itertools.count():
        at += 1  # The bracket or a comma.
        if next_mark() == "]" and not row:
            break
        while True:
            try:
                item, end = _DECODER.raw_decode(text, at)
                break
            except json.JSONDecodeError as error:
                fault = _invalid(label, line + error.lineno - 1, error)
                is_cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                if is_cut_short and len(text) - at > MAX_RECORD_CHARACTERS:
                    raise too_long(f"{label}, row {row},") from None
                if not is_cut_short or not read_more():
                    raise fault from error
        yield item, text[at:end]
        at = end
        if next_mark() != ",":
            break
    is_closed = next_mark() == "]"
    at += is_closed
    if next_mark() or not is_closed:
        ending = json.JSONDecodeError("Extra data" if is_closed else "Expecting ',' or ']'", text, at)
        raise _invalid(label, line + ending.lineno - 1, ending)


def _read_object(record: object, where: str, wanted: str | None) -> Document:
    if not isinstance(record, dict):
        array = " A file that is one array of objects needs the ending .json." if isinstance(record, list) else ""
        raise InputError(f'{where} is {repr(record)[:40]}, not an object such as {{"text": "..."}}.{array}')
    if _holds_columns(record):
        raise InputError(f"{where} {_layout_advice(record)}")
    return read_by_shape(record, wanted, where)


def _invalid(label: str, line: int, error: json.JSONDecodeError) -> InputError:
    return InputError(
        f"{label}, line {line}, is not valid JSON ({error.msg}: column {error.colno}). Write one whole object on each "
        "line, or one array in a .json file."
    )


def _holds_columns(value: dict[str, Any]) -> bool:
    return bool(value) and all(
        isinstance(cell, dict) and cell and all(map(str.isdigit, cell)) for cell in value.values()
    )


def _layout_advice(value: dict[str, Any]) -> str | None:
    """The rest of a sentence about an object that holds a whole data set. None if it may be one record."""
    if _holds_columns(value):
        return 'holds whole columns, as pandas writes them. Save it with to_json(orient="records", lines=True).'
    for name, cell in value.items():
        if isinstance(cell, list) and cell and all(isinstance(item, dict) and "role" not in item for item in cell):
            return (
                f"is one object that wraps its records in the field {name!r}. "
                f"Save that list alone, such as with: jq -c '.[{json.dumps(name)}][]' old.json > new.jsonl"
            )
    if value and all(isinstance(cell, dict) for cell in value.values()):
        return "is one object with a record under each key. Save them alone: jq -c '.[]' old.json > new.jsonl"
    return None


def _multiline_advice(line: str, rest: IO[str]) -> str | None:
    """The same for a line that is not valid JSON by itself. None unless it begins an object of several lines."""
    if not line.lstrip().startswith("{"):
        return None
    try:
        value, _ = _DECODER.raw_decode(line.lstrip() + rest.read(_READ_CHARACTERS))
    except json.JSONDecodeError:
        if not rest.read(1) or not line.rstrip().endswith(("{", "[")):
            return None
        return (
            "begins one large object, which probably wraps the records in a field. Save that list alone: for a field "
            "'data', jq -c '.data[]' old.json > new.jsonl"
        )
    return _layout_advice(value) or (
        "begins an object that is spread over several lines. Put each object on one line: jq -c . old.json > new.jsonl"
    )
