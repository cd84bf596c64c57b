"""Which sequences each forward batch of a pass takes, and where their rows go. It touches no activations."""

import itertools
import logging
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from activation_client.core.layout import FIRST_VALIDATION_ID
from activation_server.buffer.deal import Dealer, Geometry, Move
from activation_server.config import Config
from activation_server.randomness import derive_key, permuted_from
from activation_server.stream.interface import Step
from activation_server.stream.rows import Position, PositionError
from activation_server.tokens.packing import Group, Packed, Unpacked, sparse_buffer_remedy
from activation_server.tokens.read_ahead import LoggedSequences
from activation_server.tokens.token_rows import TokenRows

log = logging.getLogger(__name__)

_DEALT_TOKENS = 1 << 14
_SEEK_GROUPS = 256
_SEEK_SECONDS = 0.2


@dataclass(frozen=True)
class ForwardBatch:
    """The input of one forward pass, and the move of the buffer that follows it."""

    epoch: int
    groups: list[Group]
    """Empty while the buffer drains at the end of an epoch."""
    move: Move
    progress: float
    """From 0 to 1, towards the first rows that leave."""
    buffer_fill: float


class Dealing:
    """The forward batches of a stream, from any position. Use all of its generators from one thread.

    A generator yields a `Step` with `waits_for` before it would block on the data.
    """

    def __init__(self, config: Config, sequences: TokenRows | LoggedSequences, seed: int) -> None:
        self._config, self._sequences, self._seed = config, sequences, seed
        self._groups: Packed | Unpacked = Unpacked(sequences)
        if config.packing:
            assert isinstance(sequences, LoggedSequences)
            self._groups = Packed(sequences, config.seq_len)
        self._geometry = Geometry(config.capacity, config.rows_per_sequence)
        self._has_warned = False

    def seek(self, start: Position) -> Iterator[Step]:
        """Without a token log, a far position means reading all the data before it. Other passes go on meanwhile."""
        known, reported_at = 0, time.monotonic()
        while start.epoch or known <= start.page:  # A later epoch is a permutation of the whole first one.
            limit = known + _SEEK_GROUPS if start.epoch else min(known + _SEEK_GROUPS, start.page + 1)
            activity = f"reading the data up to the trainer's position, {self._sequences.known:,} sequences so far"
            known = yield from self._count(limit, activity)
            if known < limit:
                if start.page > self._geometry.last_page(known):
                    raise PositionError(
                        f"Epoch {start.epoch} has no page {start.page}. The state is damaged, or is of a longer stream."
                    )
                return
            if time.monotonic() - reported_at > _SEEK_SECONDS:
                yield Step(activity)
                reported_at = time.monotonic()

    def batches(self, start: Position) -> Iterator[list[ForwardBatch] | Step]:
        """Call `seek` first. Small forward batches are dealt several at a time, if their sequences are at hand."""
        for epoch in itertools.count(start.epoch):
            if epoch == self._config.epochs:
                return
            yield from self._epoch(epoch, start.page if epoch == start.epoch else 0)

    def _epoch(self, epoch: int, first_page: int) -> Iterator[list[ForwardBatch] | Step]:
        size, seq_len, geometry = self._config.groups_at_once, self._config.seq_len, self._geometry
        most = max(1, min(_DEALT_TOKENS, self._config.capacity // 8) // (size * seq_len)) * size
        dealer = Dealer(geometry, self._seed, epoch, first_page)
        # Forward batches start at fixed numbers, so that values after a seek are bit-equal.
        first = begin = geometry.first_group(first_page) // size * size
        to_fill, kept = geometry.first_complete_at(first_page) - begin, 0
        numbers: Iterator[int] = itertools.count(first)
        if epoch:  # The first epoch has been read to its end, so this count does not block.
            key = derive_key(self._seed, "epoch", epoch)
            numbers = permuted_from(key, self._groups.count(FIRST_VALIDATION_ID), first)
        while (stop := (yield from self._count(first + size, "waiting for the data"))) > first:
            if not self._groups.pending(first + most):
                stop = self._groups.count(first + most)
            groups, batches = [self._groups.get(number) for number in itertools.islice(numbers, stop - first)], []
            for move in dealer.deal(first, groups, seq_len, size):
                own, groups = groups[:size], groups[size:]
                first, kept = first + len(own), kept + move.kept_rows
                progress = min(1.0, (first - begin) / to_fill)
                density = kept / (first - begin) / geometry.rows_per_sequence
                if progress == 1:
                    self._warn_if_sparse(density, is_aligned=bool(own[0].sequences[0].others))
                batches.append(ForwardBatch(epoch, own, move, progress, progress * density))
            yield batches
        for move in dealer.drain(first, size):
            yield [ForwardBatch(epoch, [], move, 1.0, dealer.fill)]

    def _count(self, limit: int, activity: str) -> Generator[Step, None, int]:
        while arrival := self._groups.pending(limit):
            yield Step(activity, waits_for=arrival)
            arrival.result()
        return self._groups.count(limit)

    def _warn_if_sparse(self, density: float, is_aligned: bool) -> None:
        if not self._has_warned and (remedy := sparse_buffer_remedy(density, self._config.packing or is_aligned)):
            self._has_warned = True
            log.warning(
                "The buffer holds only %.0f%% of its rows, so each batch draws on fewer sequences. %s.",
                100 * density,
                remedy,
            )
