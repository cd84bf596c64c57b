"""The stream as a function of its config, computed by running the models."""

import collections
import itertools
import logging
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from activation_client.core.layout import ELEMENT, FIRST_VALIDATION_ID, LABELS, to_bits
from activation_server.buffer.deal import Dealer, Geometry, Move
from activation_server.buffer.slots import BufferPool, Slots
from activation_server.config import Config
from activation_server.harvest.calibration import forward_batches, kept_rows, non_finite_error
from activation_server.harvest.harvester import Harvester
from activation_server.harvest.scaling import FIT, NON_FINITE, OUTLIER, Scaler
from activation_server.randomness import derive_key, permutation, permuted_from
from activation_server.stream.interface import Description, Step, Trace
from activation_server.stream.memory_plan import out_of_memory_explained
from activation_server.stream.rows import Position, PositionError, Rows, check_not_reshuffled
from activation_server.tokens.corpus import Corpus
from activation_server.tokens.packing import Group, Packed, Unpacked, kept_tokens, sparse_buffer_remedy
from activation_server.tokens.read_ahead import LoggedSequences
from activation_server.tokens.sequences import TokenSequence
from activation_server.tokens.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_VERDICT_ROWS = 4096


class Filter:
    """Stops the server when most rows are not finite, because what is left is then no fair sample of the data."""

    def __init__(self, site_name: Callable[[int], str]) -> None:
        self.dropped = {"non-finite rows": 0, "outlier rows": 0}
        self._site_name = site_name
        self._next_warning = 1
        self._recent = np.zeros(0, np.int32)

    def fit(self, marks: np.ndarray) -> np.ndarray:
        self._recent = np.concatenate([self._recent, marks])[-_VERDICT_ROWS:]
        if (fit := marks == FIT).all():
            return fit
        self.dropped["non-finite rows"] += int(np.count_nonzero(marks >= NON_FINITE))
        self.dropped["outlier rows"] += int(np.count_nonzero(marks == OUTLIER))
        if (count := self.dropped["non-finite rows"]) >= self._next_warning:
            self._next_warning = 10 * count
            site = self._site_name(int(marks.max()) - NON_FINITE)
            log.warning("%s rows have been dropped as NaN or infinite, the latest at %s.", f"{count:,}", site)
        sites = self._recent[self._recent >= NON_FINITE] - NON_FINITE
        if len(sites) > _VERDICT_ROWS // 2:
            raise non_finite_error(self._site_name(int(np.bincount(sites).argmax())))
        return fit


_DEALT_TOKENS = 1 << 14
_SEEK_GROUPS = 256
_SEEK_SECONDS = 0.2
_TRACE_AHEAD_TOKENS = 1 << 28  # Or a mistyped id would have a whole streamed corpus tokenized.


class NotReadYet(IndexError):
    """The sequence may exist, but is far past the data that has been read."""


@dataclass(frozen=True)
class _Launched:
    """A step whose rows may still be on their way from the GPU."""

    epoch: int
    labels: np.ndarray
    collect: Callable[[], list[torch.Tensor]]
    harvested_rows: int
    progress: float
    """Towards the first page."""
    buffer_fill: float


class LiveStream:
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
    ) -> None:
        self.description = description
        self.config = config
        self._corpus = corpus
        self.sequences = corpus.train
        self._groups: Packed | Unpacked = Unpacked(corpus.train)
        if config.packing:
            assert isinstance(corpus.train, LoggedSequences)
            self._groups = Packed(corpus.train, config.seq_len)
        self._has_warned = False
        self.vocabulary = vocabulary
        self.harvester = harvester
        self.scaler = scaler
        self._buffers = buffers
        self._seed = seed
        self._geometry = Geometry(config.capacity, config.rows_per_sequence)
        self._filter = Filter(harvester.plan.site_name)

    def check(self, start: Position) -> None:
        check_not_reshuffled(start)

    def read(self, start: Position) -> Generator[Step, None, None]:
        if self.config.epochs != "forever" and start.epoch >= self.config.epochs:
            return
        yield from self._seek(start)
        with self._buffers.lend() as slots, out_of_memory_explained():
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
                fit = np.flatnonzero(self._filter.fit(self.scaler.marks(raw).cpu().numpy()))[: wanted - done]
                here = slice(done, done + len(fit))
                acts[here] = self.scaler.scale(raw).cpu()[fit]
                first = FIRST_VALIDATION_ID + number * size
                labels[here] = kept_tokens([Group(list(range(first, first + len(batch))), batch)], 0).labels[fit]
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
        shown = found.ids, found.is_conversation
        tokens, text = self.vocabulary.pieces(*shown), self.vocabulary.decode(*shown)
        return Trace(found.ids.tolist(), tokens, text, found.source)

    def dropped(self) -> dict[str, int]:
        return {**self._corpus.counts(), **self._filter.dropped}

    def _seek(self, start: Position) -> Iterator[Step]:
        """Without a token log, a far position means reading all the data before it. Other passes go on meanwhile."""
        known, reported_at = 0, time.monotonic()
        while start.epoch or known <= start.page:  # A later epoch is a permutation of the whole first one.
            limit = known + _SEEK_GROUPS if start.epoch else min(known + _SEEK_GROUPS, start.page + 1)
            activity = f"reading the data up to the trainer's position, {self.sequences.known:,} sequences so far"
            while arrival := self._groups.pending(limit):
                yield Step(activity, waits_for=arrival)
                arrival.result()
            known = self._groups.count(limit)
            if known < limit:
                if start.page > self._geometry.last_page(known):
                    raise PositionError(f"Epoch {start.epoch} has no page {start.page}. The state is damaged.")
                return
            if time.monotonic() - reported_at > _SEEK_SECONDS:
                yield Step(activity)
                reported_at = time.monotonic()

    def _harvest(self, slots: Slots, start: Position) -> Iterator[Step]:
        # A GPU gets its next forward batch before the last one's rows are collected, so that it is never idle.
        ahead = 1 if self.harvester.plan.device.type == "cuda" else 0
        row, fill = start.row, 0.0
        with tqdm(total=100, desc="Filling the buffer", bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as bar:
            for launched in _delayed(self._launch_from(slots, start), ahead):
                if isinstance(launched, Future):
                    yield Step("waiting for the data", buffer_fill=fill, waits_for=launched)
                    continue
                rows = self._collect(launched, start, row)
                row, fill = row + len(rows), launched.buffer_fill
                bar.update(int(100 * launched.progress) - bar.n)
                if launched.progress == 1:
                    bar.close()
                activity = "harvesting" if row > start.row else f"filling the buffer, {launched.progress:.0%}"
                yield Step(activity, rows, launched.harvested_rows, launched.buffer_fill)

    def _launch_from(self, slots: Slots, start: Position) -> Iterator[_Launched | Future[None]]:
        yield from self._launch_epoch(slots, start.epoch, start.page)
        for epoch in itertools.count(start.epoch + 1):
            if epoch == self.config.epochs:
                return
            yield from self._launch_epoch(slots, epoch, 0)

    def _launch_epoch(self, slots: Slots, epoch: int, first_page: int) -> Iterator[_Launched | Future[None]]:
        size, seq_len = self.config.groups_at_once, self.config.seq_len
        dealer = Dealer(self._geometry, self._seed, epoch, first_page)
        # Forward batches start at fixed numbers, so that values after a seek are bit-equal.
        begin = self._geometry.first_group(first_page) // size * size
        to_fill = self._geometry.first_complete_at(first_page) - begin
        done = kept = 0
        for dealt in self._deal(dealer, epoch, begin):
            if isinstance(dealt, Future):
                yield dealt
                continue
            groups, move = dealt
            ids = [[sequence.ids for sequence in group.sequences] for group in groups]
            raw = self.harvester.run_packed(ids) if self.config.packing else self.harvester.run([one for [one] in ids])
            move, raw = move.narrowed(seq_len, raw.shape[1]), raw.flatten(0, 1)
            collect = slots.exchange(move, (self.scaler.scale(raw), self.scaler.marks(raw)))
            del raw
            done, kept = done + len(groups), kept + move.kept_rows
            progress, density = min(1.0, done / to_fill), kept / done / self._geometry.rows_per_sequence
            if progress == 1:
                self._warn_if_sparse(density)
            yield _Launched(epoch, move.labels, collect, move.kept_rows, progress, progress * density)
        for move in dealer.drain(begin + done, size):
            yield _Launched(epoch, move.labels, slots.exchange(move, None), 0, 1.0, dealer.fill)

    def _deal(self, dealer: Dealer, epoch: int, first: int) -> Iterator[tuple[list[Group], Move] | Future[None]]:
        """The epoch's forward batches from group `first` on. A future comes before each that is not read yet.

        Small ones are dealt several at a time, if their sequences are at hand.
        """
        size, seq_len = self.config.groups_at_once, self.config.seq_len
        most = max(1, min(_DEALT_TOKENS, self.config.capacity // 8) // (size * seq_len)) * size
        numbers: Iterator[int] = itertools.count(first)
        if epoch:  # The first epoch has been read to its end, so this count does not block.
            key = derive_key(self._seed, "epoch", epoch)
            numbers = permuted_from(key, self._groups.count(FIRST_VALIDATION_ID), first)
        while (stop := (yield from self._count(first + size))) > first:
            if not self._groups.pending(first + most):
                stop = self._groups.count(first + most)
            groups = [self._groups.get(number) for number in itertools.islice(numbers, stop - first)]
            for number, move in enumerate(dealer.deal(first, groups, seq_len, size)):
                yield groups[number * size : (number + 1) * size], move
            first = stop

    def _count(self, limit: int) -> Generator[Future[None], None, int]:
        while arrival := self._groups.pending(limit):
            yield arrival
            arrival.result()
        return self._groups.count(limit)

    def _warn_if_sparse(self, density: float) -> None:
        if not self._has_warned and (remedy := sparse_buffer_remedy(density, self.config.packing)):
            self._has_warned = True
            log.warning(
                "The buffer holds only %.0f%% of its rows, so each batch draws on fewer sequences. %s.",
                100 * density,
                remedy,
            )

    def _collect(self, launched: _Launched, start: Position, first_row: int) -> Rows:
        (acts, marks), labels = launched.collect(), launched.labels
        if not (fit := self._filter.fit(marks.numpy())).all():
            acts, labels = acts[fit], labels.compress(fit)
        rows = Rows(launched.epoch, first_row, labels, to_bits(acts))
        return rows if first_row > start.row else rows.since(start).numbered_from(first_row)


def _delayed(steps: Iterator[_Launched | Future[None]], ahead: int) -> Iterator[_Launched | Future[None]]:
    """Nothing is held back over a wait, which may last for hours."""
    pending: collections.deque[_Launched | Future[None]] = collections.deque()
    for step in steps:
        pending.append(step)
        while len(pending) > (0 if isinstance(step, Future) else ahead):
            yield pending.popleft()
    yield from pending
