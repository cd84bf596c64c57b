"""The tokens of one forward batch, and what the models need of them on each device."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

Lengths = list[list[int]]
"""For each row of a batch, the lengths of its sequences. Padding fills the rest, and any rows after those."""

Upload = Callable[[np.ndarray, torch.device], torch.Tensor]

_MASK_BLOCK = 128  # Flex attention's own.


def _copy_to(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device)


class TokenBatch:
    """Rows of token ids, padded on the right. Positions and masks are made once, and shared by all the models."""

    def __init__(
        self, ids: np.ndarray, lengths: Lengths | None = None, is_packed: bool = False, upload: Upload = _copy_to
    ) -> None:
        self.ids, self.is_packed, self.upload = ids, is_packed, upload
        self.lengths = lengths if lengths is not None else [[ids.shape[1]]] * len(ids)
        self._masks: dict[tuple[int | None, torch.device], BlockMask] = {}

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @functools.cached_property
    def spans(self) -> list[tuple[int, slice]]:
        """Where each sequence lies: its row, and its place in the row."""
        return [
            (row, slice(start, stop))
            for row, each in enumerate(self.lengths)
            for start, stop in itertools.pairwise(itertools.accumulate(each, initial=0))
        ]

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """Each token's index in its sequence. Padding has 0."""
        positions = np.zeros_like(self.ids)
        for row, span in self.spans:
            positions[row, span] = np.arange(span.stop - span.start)
        return positions

    def block_mask(self, window: int | None, device: torch.device) -> BlockMask:
        """Flex attention's mask. Only its tensors' contents differ from batch to batch, so nothing compiles again."""
        if not self.is_packed:
            return _causal_mask(self.length, window or self.length, device, self.upload)
        if (window, device) not in self._masks:
            first_key = _first_keys(self.positions, window or self.length)
            on_device = self.upload(first_key, device)

            def visible(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
                return (key <= query) & (key >= on_device[row, query])

            self._masks[window, device] = _block_mask(first_key, visible, device, self.upload)
        return self._masks[window, device]


def padded(sequences: list[np.ndarray], rows: int, length: int) -> np.ndarray:
    """On the right, where causal attention never looks."""
    ids = np.full((rows, length), sequences[0][0], dtype=np.int64)
    for row, sequence in zip(ids, sequences, strict=False):
        row[: len(sequence)] = sequence
    return ids


def _first_keys(positions: np.ndarray, window: int) -> np.ndarray:
    """A token sees as far back as its position, within the window. So padding sees only itself."""
    return (np.arange(positions.shape[1]) - np.minimum(positions, window - 1)).astype(np.int32)


@functools.cache
def _causal_mask(length: int, window: int, device: torch.device, upload: Upload) -> BlockMask:
    def visible(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query - key < window)

    return _block_mask(_first_keys(np.arange(length)[None], window), visible, device, upload)


def _block_mask(
    first_key: np.ndarray, visible: Callable[..., torch.Tensor], device: torch.device, upload: Upload
) -> BlockMask:
    """`first_key` never falls along a row, so a block's first and last query say which blocks of keys it sees."""
    length = first_key.shape[1]
    block = np.arange(-(-length // _MASK_BLOCK))
    starts, stops = block * _MASK_BLOCK, (block + 1) * _MASK_BLOCK
    first, last = (first_key[:, None, query, None] for query in (starts, np.minimum(stops, length) - 1))
    # Both are [rows, 1, query blocks, key blocks].
    some = (stops > first) & (block <= block[:, None])
    every = (starts >= last) & (block < block[:, None]) & (stops <= length)[:, None]
    tables = [
        upload(table.astype(np.int32), device)
        for seen in (some & ~every, every)
        for table in (seen.sum(-1), np.argsort(~seen, axis=-1, kind="stable"))
    ]
    return BlockMask.from_kv_blocks(
        tables[0], tables[1], tables[2], tables[3], _MASK_BLOCK, visible, (length, length), compute_q_blocks=False
    )
