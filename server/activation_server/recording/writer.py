"""Takes the stream's rows as they come, and stores them as files."""

import contextlib
import itertools
import json
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from activation_client.core.layout import FIRST_VALIDATION_ID, ROLES
from activation_client.core.recording_format import (
    FORMAT,
    KIND,
    MANIFEST,
    SEQUENCES,
    SPLITS,
    VALUES,
    FileEntry,
    Manifest,
    checksum,
    file_name,
    manifest_checksum,
)
from activation_server.errors import InputError
from activation_server.models.hooks import Hook
from activation_server.recording.destination import Destination
from activation_server.recording.reader import FileReader
from activation_server.storage import outages
from activation_server.stream.fingerprint import as_json, differences
from activation_server.stream.interface import Description, Stream
from activation_server.stream.rows import BEGINNING, Position, Rows


def new_manifest(description: Description, max_file_bytes: int) -> Manifest:
    return Manifest(
        format=FORMAT,
        complete=False,
        sites=[
            {"model": model, "hook": hook, "layer": Hook.parse(hook).block, "width": width}
            for (model, hook), width in zip(description.sites, description.layout.widths, strict=True)
        ],
        d_model=description.layout.d_model,
        batch_size=description.batch_size,
        factors=description.factors,
        max_file_bytes=max_file_bytes,
        fingerprint=json.loads(json.dumps(description.fingerprint, sort_keys=True)),
        config=description.config,
        mean=[site.tolist() for site in description.layout.split(description.mean)],
        std=[site.tolist() for site in description.layout.split(description.std)],
        validation=[],
        train=[],
    )


def encode_manifest(manifest: Manifest) -> bytes:
    """A line for each key and for each file."""
    fields = {"kind": KIND, "format": manifest.format, "rows": manifest.rows, **vars(manifest), "roles": ROLES}
    fields = {"max_shard_bytes" if key == "max_file_bytes" else key: value for key, value in fields.items()}
    del fields["has_checksum"]
    fields |= {split: list(map(_entry, getattr(manifest, split))) for split in SPLITS}
    lines = []
    for key, value in (fields | {"checksum": manifest_checksum(fields)}).items():
        if key in SPLITS and value:
            lines.append(f'"{key}": [\n' + ",\n".join(map(json.dumps, value)) + "\n]")
        else:
            lines.append(f'"{key}": {json.dumps(value, ensure_ascii=False)}')
    # A path that is not UTF-8 holds lone surrogates, which this writes as JSON's own escapes.
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode(errors="backslashreplace")


def _entry(file: FileEntry) -> dict[str, object]:
    return {"file" if key == "name" else key: value for key, value in vars(file).items() if value is not None}


def encode_file(parts: list[Rows], sequences: bytes, manifest: Manifest) -> np.ndarray:
    """A safetensors file, as uint8. It is made by hand, so that no library's version can change the bytes."""
    tensors = manifest.tensors(sum(map(len, parts)))
    arrays = {name: [part.values if name == VALUES else part.labels[name] for part in parts] for name in tensors}
    tensors[SEQUENCES] = "U8", np.dtype("u1"), [len(sequences)]
    arrays[SEQUENCES] = [np.frombuffer(sequences, np.uint8)]
    entries, size = {}, 0
    for name, (dtype, element, shape) in tensors.items():
        start, size = size, size + int(np.prod(shape)) * element.itemsize
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header

    data = np.empty(len(header) + size, np.uint8)
    data[: len(header)] = np.frombuffer(header, np.uint8)
    rest = data[len(header) :]
    for values in itertools.chain(*arrays.values()):
        rest[: values.nbytes].view(values.dtype).reshape(values.shape)[...] = values
        rest = rest[values.nbytes :]
    return data


DEFAULT_FILE_BYTES = 128 << 20

_MANIFEST_BYTES_PER_FILE = 256 << 10
"""A larger manifest is rewritten less often, so that its cost for each file stays below this."""


class Writer:
    """The writer of a recording's files. Call it from one thread, and use `reader` and `stored` from any.

    Where files are cut depends only on the rows, so a run that was interrupted ends with an unbroken run's bytes.
    """

    def __init__(
        self, destination: Destination, found: Manifest | None, stream: Stream, max_file_bytes: int | None
    ) -> None:
        """`found` is what `destination.claim()` returned. With no `max_file_bytes`, a recording keeps its own."""
        size = max_file_bytes or (found.max_file_bytes if found else DEFAULT_FILE_BYTES)
        wanted = new_manifest(stream.description, size)
        if size < wanted.layout.row_bytes:
            raise InputError(
                f"--max-file-bytes is {size}, which is less than one row of {wanted.layout.row_bytes} bytes."
            )
        if found:
            _check_same(found, wanted, destination.url)
        self._destination, self._trace = destination, stream.trace
        self._manifest = found or wanted
        self.rows_per_file = size // wanted.layout.row_bytes
        self.reader = FileReader(destination, self._manifest, list(self._manifest.train))
        self.taken = self.stored
        """Where the next rows must start."""
        self._pending: list[Rows] = []
        self._submitted: list[Rows] = []
        self._n_files = len(self._manifest.train)  # Counting the one that is being stored.
        self._may_top_up = self._n_files > 0
        self._files_until_listing = 0
        self._thread = ThreadPoolExecutor(1, "record")  # So that the harvest goes on while a file is stored.
        self._storing: Future[None] | None = None
        self._closed = threading.Event()
        if not found:
            self._list()

    @property
    def stored(self) -> Position:
        """`reader` has every row before this."""
        return self.reader.end

    @property
    def latest(self) -> list[Rows]:
        """The rows that are still in memory, which include all from `stored` to `taken`."""
        return self._submitted + self._pending

    @property
    def needs_validation(self) -> bool:
        return not (self._manifest.validation or self._n_files)

    def write_validation(self, split: Iterable[Rows]) -> None:
        """Comes before any `append`. It is listed all at once, so that a crash never leaves part of it."""
        files: list[FileEntry] = []
        for parts in self._group(split):
            files.append(self._write("validation", files, parts))
        self._manifest = replace(self._manifest, validation=files)
        self._list()

    def obstacle(self, rows: Rows) -> Future[None] | None:
        """What `append` would wait for: the last file is still being stored, and these rows may complete another."""
        is_storing = self._storing and not self._storing.done()
        held = sum(len(part) for part in (*self._pending, rows))
        return self._storing if is_storing and held >= self.rows_per_file else None

    def append(self, rows: Rows) -> None:
        """Takes the rows that follow `taken`, and keeps them uncopied. Raises if an earlier file was not stored."""
        if not rows:
            return
        if rows.first_row != self.taken.row or rows.start < self.taken:
            raise ValueError(f"Rows from {rows.first_row} on do not follow {self.taken}.")
        self.reopen_last_file()
        self.taken = rows.end
        for parts in self._fill(rows, self._pending):
            self._submit(parts)

    def finish(self) -> Manifest:
        if self._pending:
            self._submit(self._pending[:])
            self._pending.clear()
        self._wait()
        if self.stored == BEGINNING:
            raise InputError("The stream has no rows to record.")
        done = replace(self._manifest, complete=True, train=self.reader.files)
        self._destination.remove_unlisted(done)
        if done != self._manifest:
            self._list(complete=True)
        return done

    def close(self) -> None:
        """Waits for the file that is being stored, but not for an outage. Other rows are harvested again next time."""
        self._closed.set()
        self._thread.shutdown()

    def _fill(self, rows: Rows, pending: list[Rows]) -> Iterator[list[Rows]]:
        """The files that `rows` complete. What is left over stays in `pending`."""
        while rows:
            if not pending or pending[0].epoch == rows.epoch:
                room = self.rows_per_file - (rows.first_row - pending[0].first_row if pending else 0)
                pending.append(rows[:room])
                if len(rows) < room:
                    return
                rows = rows[room:]
            yield pending[:]
            pending.clear()

    def _group(self, split: Iterable[Rows]) -> Iterator[list[Rows]]:
        pending: list[Rows] = []
        for rows in split:
            yield from self._fill(rows, pending)
        if pending:
            yield pending

    def reopen_last_file(self) -> None:
        """A recording that was ended by --rows may be made longer, and then its short last file is filled up."""
        may_top_up, self._may_top_up = self._may_top_up, False
        if may_top_up and self.reader.files[-1].rows < self.rows_per_file:
            self._n_files -= 1
            self._pending.append(self.reader.load(self._n_files))
            self.reader.truncate(self._n_files)

    def _submit(self, parts: list[Rows]) -> None:
        self._wait()
        self._submitted = parts
        self._storing = self._thread.submit(self._store, self._n_files, parts)
        self._n_files += 1

    def _wait(self) -> None:
        if self._storing:
            self._storing.result()

    def _store(self, number: int, parts: list[Rows]) -> None:
        with outages.until(self._closed):
            if self._manifest.complete or number < len(self._manifest.train):
                self._list()  # Without the file that is being filled up, because a listed file must never change.
            self.reader.extend(self._write("train", self.reader.files, parts))
            self._files_until_listing -= 1
            if self._files_until_listing < 0:
                self._list()

    def _write(self, split: str, earlier: list[FileEntry], parts: list[Rows]) -> FileEntry:
        first = (earlier and earlier[-1].sequence_end) or (0 if split == "train" else FIRST_VALIDATION_ID)
        sequence_end = max(first, 1 + max(int(part.labels["sequence"].max()) for part in parts))
        sequences = json.dumps(list(self._traces(range(first, sequence_end))), separators=(",", ":")).encode()
        name, data, end = file_name(split, len(earlier)), encode_file(parts, sequences, self._manifest), parts[-1].end
        self._destination.write(name, data)
        rows, place = end.row - parts[0].first_row, (end.epoch, end.page, end.offset)
        return FileEntry(name, rows, len(data), checksum(data), place, sequence_end)

    def _traces(self, ids: range) -> Iterator[dict[str, object]]:
        for id in ids:
            with contextlib.suppress(IndexError):  # One shard's sequences may end before another's.
                yield {"id": id} | {name: value for name, value in vars(self._trace(id)).items() if value != []}

    def _list(self, complete: bool = False) -> None:
        manifest = replace(self._manifest, complete=complete, train=self.reader.files[:])
        data = encode_manifest(manifest)
        self._destination.write(MANIFEST, data)
        self._manifest, self._files_until_listing = manifest, len(data) // _MANIFEST_BYTES_PER_FILE


def end_unfinished(destination: Destination, found: Manifest) -> Manifest:
    """Finishes a recording at the files that it has. That needs no stream, so it works for one that cannot be had."""
    done = replace(found, complete=True)
    destination.remove_unlisted(done)
    destination.write(MANIFEST, encode_manifest(done))
    return done


def check_format(found: Manifest | None, url: str) -> None:
    if found and found.format != FORMAT:
        raise InputError(
            f"{url!r} holds a recording of format {found.format}, which can be replayed but not continued. "
            + _remedy(found)
        )


def _remedy(found: Manifest) -> str:
    if found.complete or not found.rows:
        return "Give an empty or new folder."
    return f"Give an empty or new folder, or end that recording where it is, with `record --rows {found.rows}`."


def _check_same(found: Manifest, wanted: Manifest, url: str) -> None:
    """Not the config: it may gain keys, and most of its keys decide neither rows nor values."""
    check_format(found, url)
    old, new = ({**each.fingerprint, "--max-file-bytes": each.max_file_bytes} for each in (found, wanted))
    # With other models or data the factors differ too, and naming them would only distract.
    if not differences(as_json(old), as_json(new)):
        old, new = {"the list of factors": found.factors}, {"the list of factors": wanted.factors}
    if changes := differences(as_json(old), as_json(new)):
        raise InputError(f"{url!r} holds another recording: {changes} {_remedy(found)}")
