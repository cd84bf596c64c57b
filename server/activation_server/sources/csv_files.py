"""Reads CSV and TSV files. Every value is text, and is served as it is stored, line ends included."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources.documents import (
    EMPTY,
    MAX_RECORD_CHARACTERS,
    Document,
    find_column,
    read_record,
    too_long,
)
from activation_server.sources.records import read_by_shape
from activation_server.sources.text_files import numbered_lines

_QUOTING_ADVICE = "If its quotation marks are part of the text, set quoting = false."
_HEADER_ADVICE = (
    ' The header must be the first line, with no title above it; for semicolons, set separator = ";", or for tabs '
    'separator = "\\t".'
)
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 20
_MERGED_LINES = 4
"""In a file of one column, fewer lines between two quotation marks are taken for one document."""


class _Row(NamedTuple):
    """One row's cells, and the lines of the file that it spans."""

    cells: list[str]
    first_line: int
    last_line: int


class CsvReader:
    """The reader of one CSV file, made from its header and its first rows. It can then read any block of the file."""

    def __init__(self, start: IO[str], label: str, source: Source, separator: str) -> None:
        self._label, self._source, self._separator = label, source, separator
        lines = (line for _, line in numbered_lines(start, label, 1, MAX_RECORD_CHARACTERS))
        self._is_spaced = False
        header = next((row for row in self._rows(lines, 1) if "".join(row.cells).strip()), _Row([], 0, 0))
        self._names, self._header_lines = header.cells, header.last_line
        self._column = find_column(self._names, source.column, label, _HEADER_ADVICE) if self._names else ""
        # Under a header like "id, text", the space belongs to the separator. Otherwise it belongs to the text.
        self._is_spaced = bool(self._names) and self._names[-1].startswith(" ")
        sample = self._sample(lines)
        self._trusts_quotes = source.quoting is not None or self._quotes_on_purpose(sample)
        filled = [self._filled(row) for row in sample]
        self._companions = {name for record in filled if self._column in record for name in record}
        """Columns, such as a title, that are filled beside the data, and so are not the data under another name."""

    def read(self, stream: IO[str], first: int) -> Iterator[Document]:
        """`first` is the number of the stream's first line in its file."""
        return self._documents(numbered_lines(stream, self._label, first, MAX_RECORD_CHARACTERS), first)

    def cut(self, stream: IO[str], size: int) -> Iterator[str]:
        """All of the file's text, in blocks of about `size` that hold whole rows."""
        block = ""

        def kept() -> Iterator[tuple[int, str]]:
            nonlocal block
            for number, line in numbered_lines(stream, self._label, 1, MAX_RECORD_CHARACTERS):
                block += line
                yield number, line

        for _ in self._documents(kept(), 1):
            if len(block) >= size:
                yield block
                block = ""
        if block:
            yield block

    def _documents(self, numbered: Iterator[tuple[int, str]], first: int) -> Iterator[Document]:
        lines = (line for number, line in numbered if number > self._header_lines)
        for row in self._rows(lines, max(first, self._header_lines + 1)):
            where = f"{self._label}, line {row.first_line},"
            if not "".join(row.cells).strip():
                yield EMPTY
                continue
            if len(row.cells) != len(self._names):
                raise InputError(
                    f"{where} has {len(row.cells)} fields, but the header has {len(self._names)}. "
                    f"Put quotes around text that holds {self._separator!r} or a line break"
                    + (", and leave quoting out." if self._source.quoting is False else ", or set separator.")
                    + (f" {_QUOTING_ADVICE}" if row.last_line > row.first_line else "")
                )
            if not self._trusts_quotes and self._seems_merged(row):
                raise InputError(
                    f"{where} opens a quotation that closes on line {row.last_line}, though each of these lines looks "
                    f"like a row. {_QUOTING_ADVICE} If the lines are one document, set quoting = true."
                )
            record = dict(zip(self._names, row.cells, strict=True))
            if record[self._column] or self._companions >= (filled := self._filled(row)).keys():
                yield read_record(record[self._column], record, self._column, self._source.column, where)
            else:  # CSV has no other way to write null.
                yield read_by_shape(dict.fromkeys(record) | filled, self._source.column, where)

    def _filled(self, row: _Row) -> dict[str, str]:
        return {name: cell for name, cell in zip(self._names, row.cells, strict=False) if cell}

    def _rows(self, lines: Iterable[str], first: int) -> Iterator[_Row]:
        csv.field_size_limit(MAX_RECORD_CHARACTERS)  # The default refuses documents over 128 KiB.
        quoting: Any = csv.QUOTE_NONE if self._source.quoting is False else csv.QUOTE_MINIMAL
        rows = csv.reader(
            lines, delimiter=self._separator, quoting=quoting, skipinitialspace=self._is_spaced, strict=True
        )
        line = first
        try:
            for cells in rows:
                yield _Row(cells, line, first + rows.line_num - 1)
                line = first + rows.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(f"{self._label}, line {line},") from error
            raise InputError(
                f"{self._label}, line {line}, is not valid CSV ({one_line(error)}). {_QUOTING_ADVICE} "
                f"Otherwise check its quotes, and that its separator is {self._separator!r}."
            ) from error

    def _sample(self, lines: Iterator[str]) -> list[_Row]:
        sample, size = [], 0
        for row in itertools.islice(self._rows(lines, self._header_lines + 1), _SAMPLE_ROWS):
            sample.append(row)
            if (size := size + sum(map(len, row.cells))) > _SAMPLE_CHARACTERS:
                break
        return sample

    def _quotes_on_purpose(self, sample: list[_Row]) -> bool:
        """Whether the first rows show that a CSV writer made the file, and so escaped the text's quotation marks."""
        merged = sum(map(self._seems_merged, sample))
        if merged > max(1, len(sample) // 10) or (len(self._names) == 1 and len(sample) == merged):
            return True
        cells = (cell for row in sample if not self._seems_merged(row) for cell in row.cells)
        return any(self._separator in cell or "\n" in cell for cell in cells)

    def _seems_merged(self, row: _Row) -> bool:
        """Whether two stray quotation marks may have made one row of several."""
        if row.last_line - row.first_line + 1 < (_MERGED_LINES if len(row.cells) == 1 else 2):
            return False
        lines = self._separator.join(row.cells).splitlines()
        lines = lines if len(row.cells) == 1 else list(filter(None, lines))
        return all(line and line.count(self._separator) == len(row.cells) - 1 for line in lines)
