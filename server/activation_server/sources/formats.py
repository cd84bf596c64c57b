"""Reads one file, local or on the hub, a little at a time."""

import bz2
import csv
import functools
import gzip
import io
import itertools
import json
import logging
import lzma
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import PurePath, PurePosixPath
from typing import IO, Any

import fsspec

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.randomness import permutation
from activation_server.sources.conversations import answer_column, from_arrow
from activation_server.sources.documents import (
    EMPTY,
    MAX_CHARACTERS,
    Document,
    find_column,
    make_document,
    matching_columns,
    other_columns,
    read_record,
    too_long,
)
from activation_server.sources.json_layouts import layout_advice, multiline_advice
from activation_server.storage.local_file import LocalFile

logger = logging.getLogger(__name__)

NO_COLUMN = Document(None, "a record that lacks the column")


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
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather", ".arrows", ".ipc"], "arrow"),
    **dict.fromkeys([".npy", ".pt", ".pth", ".npz", ".safetensors", ".bin"], "tensor"),
}
_CODE = {".py", ".ipynb", ".sh", ".c", ".h", ".cc", ".cpp", ".cu", ".rs", ".go", ".java", ".js", ".jsx", ".ts", ".tsx"}
_CODE |= {".rb", ".r", ".jl", ".lua", ".yaml", ".yml", ".toml", ".html", ".htm", ".xhtml", ".php", ".vue", ".jinja"}
_QUOTING_ADVICE = "If its quotation marks are part of the text, set quoting = false."
_CSV_ADVICE = (
    ' The header must be the first line, with no title above it; for semicolons, set separator = ";", or for tabs '
    'separator = "\\t".'
)
_ARROW_BATCH_ROWS = 256
_PARQUET_BLOCK_BYTES = 8 << 10
_SEARCHED_RECORDS = 1000
"""A JSON file is refused if this many records at its start all lack the column."""


def suffix_of(name: str) -> str:
    """The suffix that names the format: '.jsonl' for 'a.jsonl.zst'."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix


def is_compressed(name: str) -> bool:
    return PurePosixPath(name.lower()).suffix in _COMPRESSIONS


def is_code(path: PurePath) -> bool:
    return suffix_of(path.name) in _CODE


@dataclass(frozen=True)
class DataFile:
    url: str
    """An absolute path, or an hf:// address."""
    format: str
    source: Source
    local: LocalFile | None = None
    """A local file, as it was when it was fingerprinted."""
    warned: set[str] = field(default_factory=set, compare=False)
    """The causes that have been warned of. A source's files share it."""

    @property
    def label(self) -> str:
        return f"data file {self.url!r}"

    @property
    def separator(self) -> str:
        return self.source.separator or ("\t" if suffix_of(self.url) == ".tsv" else ",")

    @property
    def _binary_advice(self) -> str:
        if ".tar" in PurePosixPath(self.url.lower()).suffixes:
            return "Unpack the archive."
        if FORMATS.get(suffix_of(self.url)) in ("text", "json", "csv"):
            return "Save it as UTF-8."
        return "If it holds token ids, leave format out, and for bare ids set dtype. If it is text, save it as UTF-8."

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
            raise InputError(f"{self.label} is not UTF-8 text ({error.reason}). {self._binary_advice}") from error
        except Exception as error:  # Codecs, pyarrow and the hub's client share no base class.
            raise InputError(f"{self.label} cannot be read as {self.format}: {one_line(error)}") from error

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        decompress = _COMPRESSIONS.get(PurePosixPath(self.url.lower()).suffix, nullcontext)
        # Row groups are read in a shuffled order, so whatever was read ahead of one would be thrown away.
        is_shuffled = self.format == "parquet"
        if self.local:
            raw = self.local.open(_PARQUET_BLOCK_BYTES) if is_shuffled else self.local.open()
        else:  # Not fsspec.open, which would take brackets and stars in a file's name for a pattern.
            raw = fsspec.filesystem("hf").open(self.url, "rb", cache_type="none" if is_shuffled else "readahead")
        with raw, decompress(raw) as file:
            yield file

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self.warned:
            self.warned.add(cause)
            logger.warning("%s", message)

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
                raise InputError(f"{label} has NUL bytes, so it is binary or UTF-16. {self._binary_advice}")
            yield make_document(text.rstrip("\n"), "text", label)

    def _lines(self, file: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(functools.partial(file.readline, MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                raise too_long(f"{self.label}, line {number},")
            yield line

    def _json(self, file: IO[str]) -> Iterator[Document]:
        names: list[str] = []
        column = None
        records, has_answers = self._json_objects(file)
        for where, record in records:
            if column is None or list(record) != names:
                if not matching_columns(list(record), self.source.column) and not (
                    has_answers and answer_column(record)
                ):
                    self._warn(
                        "column",
                        f"{where} has the columns {[name[:60] for name in record][:40]}, and not the data's. It is "
                        "skipped, and counted with others like it as documents_without_column. If they hold data "
                        "too, move them to a file with a [[data]] table of its own.",
                    )
                    yield NO_COLUMN
                    continue
                names = list(record)
                column = find_column(names, self.source.column, where)
                if advice := layout_advice(record, column):
                    raise InputError(f"{where} {advice}")
            yield read_record(record[column], record, column, self.source.column, where)

    def _json_objects(self, file: IO[str]) -> tuple[Iterator[tuple[str, dict[str, Any]]], bool]:
        """The records, and whether they are questions and answers in place of a column with a usual name.

        A file that has neither is refused before it gives any record, so that none is first said to be skipped.
        """
        records = itertools.starmap(_json_object, self._json_records(file))
        first = []
        for where, record in itertools.islice(records, _SEARCHED_RECORDS):
            first.append((where, record))
            if matching_columns(list(record), self.source.column):
                return itertools.chain(first, records), False
        if self.source.column is None and any(answer_column(record) for _, record in first):
            return itertools.chain(first, records), True
        for where, record in first[:1]:
            if len(first) == 1 and (advice := layout_advice(record)):
                raise InputError(f"{where} {advice}")
            others = f" Nor do the next {len(first) - 1:,} records." if first[1:] else ""
            find_column(list(record), self.source.column, where, others)
        return iter(first), False

    def _json_records(self, file: IO[str]) -> Iterator[tuple[str, object]]:
        label = self.label
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            is_array = suffix_of(self.url) == ".json" and line.lstrip().startswith("[")
            try:
                value = json.loads(line + file.read() if is_array else line.rstrip("\n"))
            except json.JSONDecodeError as error:
                if not is_array and (advice := multiline_advice(line, file)):
                    raise InputError(f"{label}, line {number}, {advice}") from error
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
        quoting: Any = csv.QUOTE_MINIMAL if self.source.quoting else csv.QUOTE_NONE
        reader = functools.partial(csv.reader, file, delimiter=self.separator, quoting=quoting, strict=True)
        rows = reader()
        label, above, line = self.label, 0, 1
        try:
            header = next((row for row in rows if "".join(row).strip()), None)
            if header is None:
                return
            column = find_column(header, self.source.column, label, _CSV_ADVICE)
            index = header.index(column)
            # Under a header like "id, text", the space belongs to the separator. Otherwise it belongs to the text.
            above, spaced = rows.line_num, header[-1].startswith(" ")
            rows, line = reader(skipinitialspace=spaced), above + 1
            for row in rows:
                where, spans_lines = f"{label}, line {line},", above + rows.line_num > line
                line = above + rows.line_num + 1
                if not "".join(row).strip():
                    yield EMPTY
                elif len(row) == len(header):
                    if spans_lines and self._seems_several_rows(row):
                        self._warn(
                            "quoting",
                            f"{where} opens a quotation that closes on line {line - 1}, so these lines are read as "
                            f"one document, though each looks like a row. {_QUOTING_ADVICE}",
                        )
                    yield read_record(
                        row[index], dict(zip(header, row, strict=True)), column, self.source.column, where
                    )
                else:
                    raise InputError(
                        f"{where} has {len(row)} fields, but the header has {len(header)}. "
                        f"Put quotes around text that holds {self.separator!r} or a line break"
                        + (", or set separator." if self.source.quoting else ", and leave quoting out.")
                        + (f" {_QUOTING_ADVICE}" if spans_lines else "")
                    )
        except csv.Error as error:
            raise InputError(
                f"{label}, line {line}, is not valid CSV ({one_line(error)}). {_QUOTING_ADVICE} "
                f"Otherwise check its quotes, and that its separator is {self.separator!r}."
            ) from error

    def _seems_several_rows(self, row: list[str]) -> bool:
        if len(row) == 1 and self.separator != "\t":  # Any line would pass, and CSV writers do quote.
            return False
        lines = filter(None, self.separator.join(row).split("\n"))
        return all(line.count(self.separator) == len(row) - 1 for line in lines)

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

        is_stream = True
        if file.seekable():  # The file format, which is also Feather's, is read from its end.
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
        reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from self._batch_rows(batches, self._columns(reader.schema.names), 0, skip)

    def _columns(self, names: list[str]) -> list[str]:
        column = find_column(names, self.source.column, self.label)
        return [column, *other_columns(names, column)]

    def _batch_rows(self, batches: Iterable[Any], columns: list[str], row: int, skip: int) -> Iterator[Document]:
        label = self.label
        for batch in batches:
            for index in range(skip, len(batch)):
                cells = {name: batch.column(name)[index] for name in columns}
                value, where = arrow_cell(cells[columns[0]]), f"{label}, row {row + index},"
                yield read_record(value, arrow_record(cells), columns[0], self.source.column, where)
            row += len(batch)
            skip = max(0, skip - len(batch))


def arrow_record(cells: dict[str, Any]) -> dict[str, Any]:
    return {name: from_arrow(arrow_cell(cell), cell.type) for name, cell in cells.items()}


def _json_object(where: str, record: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(record, dict):
        array = " A file that is one array of objects needs the ending .json." if isinstance(record, list) else ""
        raise InputError(f'{where} is {repr(record)[:40]}, not an object such as {{"text": "..."}}.{array}')
    return where, record


def arrow_cell(cell: Any) -> object:
    """A list of integers as an array, which is far cheaper than a Python list; anything else as Python's value."""
    import pyarrow

    items = cell.values if isinstance(cell, pyarrow.ListScalar) else None
    if items is not None and pyarrow.types.is_integer(items.type) and not items.null_count:
        return items.to_numpy()
    return cell.as_py()
