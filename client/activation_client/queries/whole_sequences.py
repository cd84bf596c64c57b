"""Whole sequences in order, with their activations."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from activation_client.batch import Activations
from activation_client.core.layout import BITS, FIRST_VALIDATION_ID, UNKNOWN_ROLE, shard_of
from activation_client.errors import RequestError
from activation_client.info import Info
from activation_client.options import whole_number
from activation_client.stream.question import Question
from activation_client.v1 import activations_pb2 as pb

_DEFAULT_BATCH_BYTES = 128 << 20


@dataclass(frozen=True)
class SequenceBatch(Activations):
    """Whole sequences, each padded on the right to `seq_len` with zeros that are not served.

    `acts` is `[sequences, positions, sites, d_model]`.
    """

    token_ids: torch.Tensor
    """int64 [sequences, positions], as is `role`."""
    role: torch.Tensor
    served: torch.Tensor
    """bool [sequences, positions]: the rows that are in the stream."""
    sequence: torch.Tensor
    """int64 [sequences], as are the next two."""
    source_index: torch.Tensor
    length: torch.Tensor


@dataclass(frozen=True)
class Selection:
    """Which sequences to read, and how many in each batch."""

    ids: Sequence[int]
    is_listed: bool
    """Then every id must exist. Otherwise they end with the split."""
    batch_size: int
    shards: int

    def batches(self, ask: Callable[[list[int]], Question], timeout: float) -> Generator[list[pb.Sequence], None, None]:
        """The next batch is asked for while the caller works on the last, so the server is never left idle."""
        parts = (self.ids[first : first + self.batch_size] for first in range(0, len(self.ids), self.batch_size))
        coming: collections.deque[tuple[Sequence[int], list[Question]]] = collections.deque()
        missing = 0
        try:
            while missing < self.shards:  # One shard's sequences may end before another's.
                for ids in itertools.islice(parts, 2 - len(coming)):
                    coming.append((ids, list(map(ask, by_shard(dict.fromkeys(ids), self.shards)))))
                if not coming:
                    return
                found = self._collect(*coming[0], timeout)
                coming.popleft()
                missing = 0 if found else missing + self.batch_size
                if found:
                    yield found
        finally:
            for question in (question for _, questions in coming for question in questions):
                question.close()

    def _collect(self, ids: Sequence[int], questions: list[Question], timeout: float) -> list[pb.Sequence]:
        found = {each.id: each for question in questions for each in question.answer(timeout).sequences}
        if self.is_listed and (unknown := [id for id in ids if id not in found]):
            raise RequestError(f"There is no sequence {unknown[0]}.")
        return [found[id] for id in ids if id in found]


def by_shard(ids: Iterable[int], shards: int) -> list[list[int]]:
    """One call goes to one shard."""
    parts = collections.defaultdict(list)
    for id in ids:
        parts[shard_of(id, shards)].append(id)
    return list(parts.values())


def select(info: Info, split: str, count: Any, start: Any, ids: Any, batch_size: Any) -> Selection:
    if split not in ("train", "validation"):
        raise RequestError(f"split must be 'train' or 'validation', not {split!r}.")
    sizes = sequences_at_once(info, batch_size), info.config["shards"]
    if ids is not None:
        if count is not None or start:
            raise RequestError("Give ids, or count and start, and not both.")
        return Selection(listed_ids(ids), True, *sizes)
    if split == "validation" and not info.validation_rows:
        raise RequestError(
            "The server has no validation split. Set validation_rows in its config, or pass split='train'."
        )
    base = FIRST_VALIDATION_ID if split == "validation" else 0
    first = base + whole_number("start", start, 0, base + FIRST_VALIDATION_ID - 1) % FIRST_VALIDATION_ID
    stop = base + FIRST_VALIDATION_ID
    return Selection(
        range(first, stop if count is None else min(stop, first + whole_number("count", count, 0, 2**62))),
        False,
        *sizes,
    )


def sequences_at_once(info: Info, batch_size: Any) -> int:
    """The caller's `batch_size`, or else about a forward batch."""
    if batch_size is not None:
        return whole_number("batch_size", batch_size, 1)
    at_once = info.config["model_batch_size"] if isinstance(info.config["model_batch_size"], int) else 16
    fitting = _DEFAULT_BATCH_BYTES // (info.config["seq_len"] * sum(info.widths) * BITS.itemsize)
    return max(1, min(at_once * (4 if info.config["packing"] else 1), fitting))


def listed_ids(ids: Any) -> list[int]:
    items = ids.tolist() if isinstance(ids, np.ndarray | torch.Tensor) else ids
    if not isinstance(items, Iterable):
        raise RequestError(f"ids must be a list of sequence ids, not {ids!r}.")
    return [whole_number("each id", id, 0, 2**63 - 1) for id in items]


def padded(found: list[pb.Sequence], seq_len: int, width: int) -> tuple[np.ndarray, list[torch.Tensor]]:
    """The values as BITS, and then `SequenceBatch`'s other fields, on the CPU."""
    values, shape = np.zeros((len(found), seq_len, width), BITS), (len(found), seq_len)
    token_ids, roles, served = np.zeros(shape, np.int64), np.full(shape, UNKNOWN_ROLE), np.zeros(shape, bool)
    for row, each in enumerate(found):
        own = row, slice(len(each.roles))
        values[own] = np.frombuffer(each.activations, BITS).reshape(-1, width)
        token_ids[own], roles[own] = np.frombuffer(each.token_ids, "<i4"), np.frombuffer(each.roles, np.uint8)
        served[own] = np.frombuffer(each.served, bool)
    columns = np.array([(each.id, each.source_index, len(each.roles)) for each in found], np.int64).T.copy()
    return values, list(map(torch.from_numpy, (token_ids, roles, served, *columns)))
