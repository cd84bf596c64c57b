"""Which format a file's name says, and `DataFile`, which hands a file to the reader of its format."""

import bz2
import functools
import gzip
import io
import itertools
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import PurePath, PurePosixPath
from typing import IO, Any, NamedTuple

from activation_server.config import Source
from activation_server.errors import InputError, one_line
from activation_server.sources import json_files, text_files
from activation_server.sources.csv_files import CsvReader
from activation_server.sources.documents import MAX_RECORD_CHARACTERS, Document, too_long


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
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather", ".arrows", ".ipc"], "arrow"),
    **dict.fromkeys([".npy", ".pt", ".pth", ".npz", ".safetensors", ".bin"], "tensor"),
}
"""The format of each ending, but for those of source code."""
_CODE_ENDINGS = """
    asm bash bat bzl c cc cfg cjs clj cmake coffee cpp cs css cu cuh cxx d dart el elm erl ex exs f f90 fish fs go
    gradle graphql groovy h hh hpp hs htm html ini java jinja jl js jsx kt kts lean less lisp lua m mjs mk ml mli mm
    nim nix pas php pl pm proto ps1 pxd py pyi pyx r rb rkt rs s sass scala scm scss sh sol sql sv svelte swift tcl tf
    toml ts tsx v vb vhd vim vue xhtml yaml yml zig zsh
"""
_CODE = {f".{ending}" for ending in _CODE_ENDINGS.split()}
_CODE_NAMES = {"makefile", "dockerfile", "gemfile", "rakefile", "justfile", "cmakelists.txt", "manifest.in", "go.mod"}
_TABLES = ("parquet", "arrow")


def suffix_of(name: str) -> str:
    """The suffix that names the format: '.jsonl' for 'a.jsonl.zst'."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix


def is_compressed(name: str) -> bool:
    return PurePosixPath(name.lower()).suffix in _COMPRESSIONS


def is_code(path: PurePath) -> bool:
    return suffix_of(path.name) in _CODE or path.name.lower() in _CODE_NAMES


def format_of(path: PurePath) -> str | None:
    """None if the name does not tell."""
    return "text" if is_code(path) else FORMATS.get(suffix_of(path.name))


class Block(NamedTuple):
    """Consecutive records of a file, which can be read without the rest of it."""

    content: bytes
    first: int
    """The number of its first line or row."""
    share: float
    """How much of the file had been read by its end."""


class DataFile:
    """One file of documents, local or on the hub. It can be read from front to back, or cut into blocks."""

    def __init__(self, name: str, kind: str, source: Source, size: int, open_raw: Callable[[bool], Any]) -> None:
        """`name` is an absolute path or an hf:// address. `open_raw(True)` may read ahead of what is asked for."""
        self.name, self.format, self.source, self.size, self._open_raw = name, kind, source, size, open_raw
        self.label = f"data file {name!r}"
        self.separator = source.separator or ("\t" if suffix_of(name) == ".tsv" else ",")

    @functools.cached_property
    def is_seekable(self) -> bool:
        """Whether its blocks are simply its own bytes, one after another."""
        return not (self.format in _TABLES or is_compressed(self.name) or self._is_json_array)

    def read(self, key: int, skip: int) -> Iterator[Document]:
        """The documents after the first `skip`, empty ones included. `key` orders a Parquet file's row groups."""
        with self._explained(), self._open() as (_, file):
            if self.format in _TABLES:
                from activation_server.sources import arrow_files

                for batch, first in self._batches(file, key, skip):
                    yield from arrow_files.read_batch(batch, self.label, first, self.source.column)
            elif self._is_json_array:
                documents = json_files.read_array(self._decoded(file), self.label, self.source.column)
                yield from itertools.islice(documents, skip, None)
            else:
                yield from itertools.islice(self._read_lines(file, 1), skip, None)

    def cut(self, size: int) -> Iterator[Block]:
        """The whole file, in blocks of about `size` bytes."""
        with self._explained(), self._open() as (raw, file):
            if self.format in _TABLES:
                from activation_server.sources import arrow_files

                blocks = arrow_files.cut_batches(self._batches(file, None, 0), self.label, self.source.column, size)
            else:
                blocks = self._cut_lines(io.TextIOWrapper(file, "utf-8", newline=""), size)
            for content, first in blocks:
                yield Block(content, first, 1.0 if raw.closed else raw.tell() / self.size)

    def read_block(self, content: bytes, first: int) -> list[Document]:
        with self._explained():
            if self.format in _TABLES:
                from activation_server.sources import arrow_files

                return list(arrow_files.read_block(content, self.label, first, self.source.column))
            return list(self._read_lines(io.BytesIO(content), first))

    def _batches(self, file: IO[bytes], key: int | None, skip: int) -> Iterator[tuple[Any, int]]:
        from activation_server.sources import arrow_files

        if self.format == "parquet":
            return arrow_files.parquet_batches(file, self.label, self.source.column, key, skip)
        return arrow_files.arrow_batches(file, skip)

    def _read_lines(self, file: IO[bytes], first: int) -> Iterator[Document]:
        stream = self._decoded(file)
        if self.format == "csv":
            return self._csv.read(stream, first)
        if self.format == "json":
            unit = "row" if self._is_json_array else "line"
            return json_files.read_lines(stream, self.label, first, self.source.column, unit)
        return text_files.read_text(stream, self.label, first, self.source.sample_by, self._binary_advice)

    def _cut_lines(self, stream: IO[str], size: int) -> Iterator[tuple[bytes, int]]:
        if self.format == "csv":
            texts = self._csv.cut(stream, size)
        elif self._is_json_array:
            texts = json_files.cut_array(stream, self.label, size)
        else:
            texts = text_files.cut_text(stream, self.source.sample_by if self.format == "text" else "line", size)
        first = 0 if self._is_json_array else 1
        for text in texts:
            end = "\n" if "\n" in text else "\r"
            if len(text) > MAX_RECORD_CHARACTERS:
                raise too_long(f"{self.label}, line {first + text.count(end, 0, size)},")
            yield text.encode(), first
            first += text.count(end)

    def _decoded(self, file: IO[bytes]) -> IO[str]:
        """A line end within a CSV value is a part of the value."""
        return io.TextIOWrapper(file, "utf-8-sig", newline="" if self.format == "csv" else None)

    @functools.cached_property
    def _csv(self) -> CsvReader:
        with self._open() as (_, file):
            return CsvReader(self._decoded(file), self.label, self.source, self.separator)

    @functools.cached_property
    def _is_json_array(self) -> bool:
        if self.format != "json" or suffix_of(self.name) != ".json":
            return False
        with self._explained(), self._open() as (_, file):
            return self._decoded(file).read(4096).lstrip().startswith("[")

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The file as it is stored, and decompressed."""
        decompress = _COMPRESSIONS.get(PurePosixPath(self.name.lower()).suffix, nullcontext)
        # Row groups are read in a shuffled order, so whatever was read ahead of one would be thrown away.
        with self._open_raw(self.format != "parquet") as raw, decompress(raw) as file:
            yield raw, file

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except UnicodeDecodeError as error:
            raise InputError(f"{self.label} is not UTF-8 text ({error.reason}). {self._binary_advice}") from error
        except Exception as error:  # Codecs, pyarrow and the hub's client share no base class.
            raise InputError(f"{self.label} cannot be read as {self.format}: {one_line(error)}") from error

    @property
    def _binary_advice(self) -> str:
        if ".tar" in PurePosixPath(self.name.lower()).suffixes:
            return "Unpack the archive."
        if format_of(PurePosixPath(self.name)) in ("text", "json", "csv"):
            return "Save it as UTF-8."
        return "If it holds token ids, leave format out, and for bare ids set dtype. If it is text, save it as UTF-8."
