"""Reads one file, local or on the hub, a little at a time."""

import bz2
import csv
import functools
import gzip
import io
import itertools
import json
import lzma
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.randomness import permutation
from activation_server.storage.local_file import LocalFile
from activation_server.tokens.sources.documents import (
    ATTENTION_COLUMN,
    EMPTY,
    MAX_CHARACTERS,
    Document,
    find_column,
    make_document,
    matching_columns,
    too_long,
)


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    # The zstandard package takes a truncated file for a whole one, which would end the epoch early.
    return pyarrow.CompressedInputStream(file, "zstd")


_COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
FORMATS = {
    ".txt": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".npy": "tensor",
    ".pt": "tensor",
}
_CSV_ADVICE = (
    ' The header must be the first line, with no title above it; for semicolons, set separator = ";", or for tabs '
    'separator = "\\t".'
)
_ARROW_BATCH_ROWS = 256


def suffix_of(name: str) -> str:
    """The suffix that names the format: '.jsonl' for 'a.jsonl.zst'."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix


@dataclass(frozen=True)
class DataFile:
    url: str
    """An absolute path, or an hf:// address."""
    format: str
    source: Source
    local: LocalFile | None = None
    """A local file, as it was when it was fingerprinted."""

    @property
    def label(self) -> str:
        return f"data file {self.url!r}"

    @property
    def separator(self) -> str:
        return self.source.separator or ("\t" if suffix_of(self.url) == ".tsv" else ",")

    def read(self, key: int, skip: int) -> Iterator[Document]:
        """The documents after the first `skip`, empty ones included. `key` orders a Parquet file's row groups."""
        try:
            with self._open() as file:
                if self.format == "parquet":
                    yield from self._parquet(file, key, skip)
                elif self.format == "arrow":
                    yield from self._arrow(file, skip)
                else:
                    reader = {"text": self._text, "json": self._json, "csv": self._csv}[self.format]
                    with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
                        yield from itertools.islice(reader(text), skip, None)
        except InputError:
            raise
        except UnicodeDecodeError as error:
            raise InputError(f"{self.label} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
        except Exception as error:  # Codecs, pyarrow and the hub's client share no base class.
            raise InputError(f"{self.label} cannot be read as {self.format}: {one_line(error)}") from error

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        decompress = _COMPRESSIONS.get(PurePosixPath(self.url.lower()).suffix, nullcontext)
        # Not fsspec.open, which would take brackets and stars in a file's name for a pattern.
        raw = self.local.open() if self.local else fsspec.filesystem("hf").open(self.url, "rb")
        with raw, decompress(raw) as file:
            yield file

    def _text(self, file: IO[str]) -> Iterator[Document]:
        label = self.label
        texts: Iterable[str] = self._lines(file)
        if self.source.sample_by == "document":
            texts = [file.read(MAX_CHARACTERS + 1)]
        elif self.source.sample_by == "paragraph":
            texts = ("".join(lines) for blank, lines in itertools.groupby(texts, str.isspace) if not blank)
        for text in texts:
            if len(text) > MAX_CHARACTERS:
                raise too_long(f"{label}, read with sample_by = {self.source.sample_by!r},")
            if "\0" in text:
                raise InputError(f"{label} has NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
            yield make_document(text.rstrip("\n"), "text", label)

    def _lines(self, file: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(functools.partial(file.readline, MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                raise too_long(f"{self.label}, line {number},")
            yield line

    def _json(self, file: IO[str]) -> Iterator[Document]:
        names: list[str] = []
        column = None
        for where, record in self._json_records(file):
            if not isinstance(record, dict):
                raise InputError(f'{where} is {repr(record)[:40]}, not an object such as {{"text": "..."}}.')
            if column is None or list(record) != names:
                if column is not None and not matching_columns(list(record), self.source.column):
                    yield EMPTY  # Writers leave out a field that is null.
                    continue
                names = list(record)
                column = find_column(names, self.source.column, where)
            yield make_document(record[column], column, where, record.get(ATTENTION_COLUMN))

    def _json_records(self, file: IO[str]) -> Iterator[tuple[str, object]]:
        label = self.label
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            is_array = suffix_of(self.url) == ".json" and line.lstrip().startswith("[")
            try:
                value = json.loads(line + file.read() if is_array else line.rstrip("\n"))
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{label}, line {number + error.lineno - 1}, is not valid JSON ({error.msg}: column "
                    f"{error.colno}). Write one whole object on each line, or one array in a .json file."
                ) from error
            if is_array:
                yield from ((f"{label}, row {row},", record) for row, record in enumerate(value))
            else:
                yield f"{label}, line {number},", value

    def _csv(self, file: IO[str]) -> Iterator[Document]:
        csv.field_size_limit(2**31 - 1)  # The default refuses documents over 128 KiB.
        rows = csv.reader(file, delimiter=self.separator, strict=True)
        label, above = self.label, 0
        try:
            header = next((row for row in rows if "".join(row).strip()), None)
            if header is None:
                return
            column = find_column(header, self.source.column, label, _CSV_ADVICE)
            index = header.index(column)
            # Under a header like "id, text", the space belongs to the separator. Otherwise it belongs to the text.
            above, spaced = rows.line_num, header[-1].startswith(" ")
            rows = csv.reader(file, delimiter=self.separator, strict=True, skipinitialspace=spaced)
            for row in rows:
                where = f"{label}, line {above + rows.line_num},"
                if not "".join(row).strip():
                    yield EMPTY
                elif len(row) == len(header):
                    yield make_document(row[index], column, where)
                else:
                    raise InputError(
                        f"{where} has {len(row)} fields, but the header has {len(header)}. "
                        f"Put quotes around text that holds {self.separator!r} or a line break, or set separator."
                    )
        except csv.Error as error:
            raise InputError(
                f"{label}, line {above + rows.line_num}, is not valid CSV ({one_line(error)}). "
                f"Check its quotes, and that its separator is {self.separator!r}."
            ) from error

    def _parquet(self, file: IO[bytes], key: int, skip: int) -> Iterator[Document]:
        import pyarrow.parquet

        # With a buffer size, even a huge row group is read a page at a time.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
        columns = self._columns(parquet.schema_arrow.names)
        sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        firsts = [0, *itertools.accumulate(sizes)]
        for group in permutation(key, len(sizes)).tolist():
            if skip < sizes[group]:
                batches = parquet.iter_batches(_ARROW_BATCH_ROWS, [group], columns, use_threads=False)
                yield from self._batch_rows(batches, columns, firsts[group], skip)
            skip = max(0, skip - sizes[group])

    def _arrow(self, file: IO[bytes], skip: int) -> Iterator[Document]:
        import pyarrow.ipc

        batches = pyarrow.ipc.open_stream(file)
        yield from self._batch_rows(batches, self._columns(batches.schema.names), 0, skip)

    def _columns(self, names: list[str]) -> list[str]:
        column = find_column(names, self.source.column, self.label)
        return [column, ATTENTION_COLUMN] if ATTENTION_COLUMN in names else [column]

    def _batch_rows(self, batches: Iterable[Any], columns: list[str], row: int, skip: int) -> Iterator[Document]:
        label = self.label
        for batch in batches:
            for index in range(skip, len(batch)):
                value, *attention = (arrow_cell(batch.column(name)[index]) for name in columns)
                yield make_document(value, columns[0], f"{label}, row {row + index},", *attention)
            row += len(batch)
            skip = max(0, skip - len(batch))


def arrow_cell(cell: Any) -> object:
    """A list of integers as an array, which is far cheaper than a Python list; anything else as Python's value."""
    import pyarrow

    items = cell.values if isinstance(cell, pyarrow.ListScalar) else None
    if items is not None and pyarrow.types.is_integer(items.type) and not items.null_count:
        return items.to_numpy()
    return cell.as_py()
