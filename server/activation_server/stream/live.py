"""The stream as a function of its config, computed by running the models."""

import collections
import concurrent.futures
import weakref
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from activation_client.core.layout import ELEMENT, FIRST_VALIDATION_ID, LABELS, to_bits
from activation_server.buffer.slots import BufferPool, Leaving, Slots
from activation_server.config import Config
from activation_server.harvest.calibration import forward_batches, kept_rows
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.scaling import FIT, Scaler
from activation_server.harvest.transfer import batches_ahead
from activation_server.randomness import derive_key, permutation
from activation_server.stream.dealing import Dealing, ForwardBatch
from activation_server.stream.dropped_rows import DroppedRows
from activation_server.stream.interface import Description, Overview, Step, Trace
from activation_server.stream.memory_plan import Needs, out_of_memory_explained
from activation_server.stream.rows import Position, Rows, check_not_reshuffled
from activation_server.tokens.corpus import Corpus
from activation_server.tokens.packing import Group, kept_tokens
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.vocabulary import Vocabulary
from activation_server.worker import Worker

T = TypeVar("T")

_TRACE_AHEAD_TOKENS = 1 << 28  # Or a mistyped id would have a whole streamed corpus tokenized.

_Launched = tuple[ForwardBatch, Future[Rows]]


class NotReadYet(IndexError):
    """The sequence may exist, but is far past the data that has been read."""


class LiveStream:
    """A `Stream` whose rows come from running the models on the data.

    The thread that reads it only launches kernels, so that a GPU is never idle. A second thread deals the next forward
    batch meanwhile, and a third collects the rows of earlier ones.
    """

    def __init__(
        self,
        config: Config,
        description: Description,
        corpus: Corpus,
        vocabulary: Vocabulary,
        harvester: Harvester,
        scaler: Scaler,
        buffers: BufferPool,
        seed: int,
        host_needs: Needs,
    ) -> None:
        self.host_needs = host_needs
        """The host memory of the process and the harvest, without what reads the stream."""
        self.description = description
        self.config = config
        self._corpus = corpus
        self.sequences = corpus.train
        self.vocabulary = vocabulary
        self.harvester = harvester
        self.scaler = scaler
        self._buffers = buffers
        self._dealing = Dealing(config, corpus.train, seed)
        self._dropped = DroppedRows(harvester.plan.site_name, vocabulary.token_text)
        self._dealer, self._collector = Worker("deal"), Worker("collect")
        for worker in (self._dealer, self._collector):
            weakref.finalize(self, worker.close)

    def check(self, start: Position) -> None:
        check_not_reshuffled(start)

    def read(self, start: Position) -> Generator[Step, None, None]:
        if self.config.epochs != "forever" and start.epoch >= self.config.epochs:
            return
        yield from _one_ahead(self._dealer, self._dealing.seek(start))
        with self._buffers.lend() as slots, out_of_memory_explained():
            # The next pass to borrow the buffer has the same collector, so it cannot overtake this one's last moves.
            yield from self._harvest(slots, start)

    def validation(self) -> Generator[Rows, None, None]:
        wanted = self.config.validation_rows
        if not wanted:
            return
        acts = torch.empty(wanted, self.description.layout.width, dtype=ELEMENT)
        labels = np.zeros(wanted, LABELS)
        size, done = self.config.groups_at_once, 0
        bar = tqdm(total=wanted, desc="Harvesting the validation split", unit=" rows", unit_scale=True)
        with bar, out_of_memory_explained():
            for number, batch in enumerate(forward_batches(self._corpus.validation, size)):
                raw = kept_rows(self.harvester, batch)
                first, marks = FIRST_VALIDATION_ID + number * size, self.scaler.marks(raw).cpu().numpy()
                found = kept_tokens([Group(list(range(first, first + len(batch))), batch)], 0).labels
                self._dropped.add(found, marks)
                fit = np.flatnonzero(marks == FIT)[: wanted - done]
                here = slice(done, done + len(fit))
                raw = self.scaler.scale(raw).cpu()
                acts[here], labels[here] = raw[fit], found[fit]
                del raw
                done += len(fit)
                bar.update(len(fit))
                if done == wanted:
                    break
        order = permutation(derive_key(self.config.seed, "validation"), done)
        labels = labels[order]
        labels["offset"] = np.arange(done)
        for first in range(0, done, self.config.batch_size):
            part = slice(first, first + self.config.batch_size)
            yield Rows(0, first, labels[part], to_bits(acts[order[part]]))

    def sequence(self, sequence: int) -> TokenSequence:
        if sequence >= FIRST_VALIDATION_ID:
            return self._corpus.validation.get(sequence - FIRST_VALIDATION_ID)
        if sequence > self.sequences.known + _TRACE_AHEAD_TOKENS // self.config.seq_len:
            raise NotReadYet(
                f"the data has been read only to sequence {self.sequences.known:,}. "
                "If the id is right, run `activation-server tokens` with this config, and restart the server"
            )
        return self.sequences.get(sequence)

    def trace(self, sequence: int) -> Trace:
        found = self.sequence(sequence)
        is_conversation, traces = found.is_conversation, list[dict[str, Any]]()
        for own, (ids, _) in zip(self.vocabulary.by_model, found.tokenizations, strict=True):
            tokens = own.pieces(ids, is_conversation)
            traces.append({"token_ids": ids.tolist(), "tokens": tokens, "text": "".join(tokens)})
        for trace, other in zip(traces[1:], found.others, strict=True):
            trace |= {"row_positions": found.keep.nonzero()[0].tolist(), "positions": other.keep.nonzero()[0].tolist()}
        return Trace(**traces[0], source=found.source, others=traces[1:])

    def overview(self) -> Overview:
        epochs = None if self.config.epochs == "forever" else self.config.epochs
        rows, is_counted = self._corpus.epoch_rows() or (None, False)
        drops_by_value = bool(self.config.outlier_ratio) or any(self._dropped.counts.values())
        return Overview(epochs, rows, is_counted and not drops_by_value, self._dropped.commonest_outliers)

    def dropped(self) -> dict[str, int]:
        return {**self._corpus.counts(), **self._dropped.counts}

    def _harvest(self, slots: Slots, start: Position) -> Iterator[Step]:
        row, fill = start.row, 0.0
        with tqdm(total=100, desc="Filling the buffer", bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
            for launched in _delayed(self._launch_from(slots, start), batches_ahead(self.harvester.plan.device)):
                if isinstance(launched, Step):
                    yield replace(launched, buffer_fill=fill)
                    continue
                batch, rows = launched[0], launched[1].result()
                rows = (rows if row > start.row else rows.since(start)).numbered_from(row)
                row, fill = row + len(rows), batch.buffer_fill
                bar.update(int(100 * batch.progress) - bar.n)
                if batch.progress == 1:
                    bar.close()
                activity = "harvesting" if row > start.row else f"filling the buffer, {batch.progress:.0%}"
                yield Step(activity, rows, batch.move.kept_rows, fill)

    def _launch_from(self, slots: Slots, start: Position) -> Iterator[_Launched | Step]:
        for dealt in _one_ahead(self._dealer, self._dealing.batches(start)):
            if isinstance(dealt, Step):
                yield dealt
                continue
            for batch in dealt:
                yield batch, self._collector.submit(self._collect, start, batch, self._launch(slots, batch))

    def _launch(self, slots: Slots, batch: ForwardBatch) -> Leaving:
        if not batch.groups:
            return slots.exchange(batch.move, None)
        raw = self.harvester.run_groups([group.sequences for group in batch.groups], bool(self.config.packing))
        move, raw = batch.move.narrowed(self.config.seq_len, raw.shape[1]), raw.flatten(0, 1)
        fresh = self.scaler.scale(raw), self.scaler.marks(raw)
        del raw
        return slots.exchange(move, fresh)

    def _collect(self, start: Position, batch: ForwardBatch, leaving: Leaving) -> Rows:
        """The rows that leave with a forward batch, not yet numbered."""
        (values, marks), labels = leaving(), batch.move.labels
        self._dropped.add_pages((start.epoch, start.page), batch.epoch, labels, marks)
        return Rows(batch.epoch, 0, labels if len(values) == len(labels) else labels.compress(marks == FIT), values)


def _one_ahead(worker: Worker, items: Iterator[T]) -> Iterator[T]:
    """Makes each item on the worker's thread while the last one is used. A wait for data never blocks that thread."""
    coming = worker.submit(next, items, None)
    while (item := coming.result()) is not None:
        if arrival := item.waits_for if isinstance(item, Step) else None:
            if not arrival.done():
                yield item
                concurrent.futures.wait([arrival])
            coming = worker.submit(next, items, None)
        else:
            coming = worker.submit(next, items, None)
            yield item


def _delayed(steps: Iterator[_Launched | Step], ahead: int) -> Iterator[_Launched | Step]:
    """Launches `ahead` more before each is yielded. Nothing is held back over a wait, which may last for hours."""
    pending: collections.deque[_Launched | Step] = collections.deque()
    for step in steps:
        pending.append(step)
        while len(pending) > (0 if isinstance(step, Step) else ahead):
            yield pending.popleft()
    yield from pending
