"""Causal attention for the cut models.

Sequences are padded only on the right, so no mask is ever needed for padding. transformers builds no mask for an
attention function that it does not know, so registering this one saves that work too.
"""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

ATTENTION = "activation_server"

Lengths = list[list[int]]
"""For each row of a packed batch, the lengths of its sequences. Padding fills the rest of the row."""

_QUERY_BLOCK = 128
_LEAST_FLEX_WIDTH = 16
# Flex attention's own tiles for heads wider than 128 need about 150 KB of shared memory. Many GPUs have 101 KB.
_LARGE_TILE_BYTES = 160_000
_SMALL_TILES = {"BLOCK_M": 64, "BLOCK_N": 32, "num_stages": 2, "num_warps": 4}


def register_attention() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(ATTENTION, causal_attention)


def flex_options(
    length: int, window: int | None, positions: torch.Tensor | None, device: torch.device
) -> dict[str, Any]:
    """What `causal_attention` needs inside a compiled block. A packed batch has `positions`, [batch, length].

    Only the contents of tensors differ from batch to batch, so that nothing compiles again.
    """
    windows = {None, _effective(window, length)}
    if positions is None:
        masks = {each: _causal_block_mask(length, each, device) for each in windows}
    else:
        masks = {each: _packed_block_mask(positions.to(device), each) for each in windows}
    return {"block_masks": masks, "is_packed": positions is not None, "small_tiles": _needs_small_tiles(device)}


def causal_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [batch, heads, length, d_head]
    key: torch.Tensor,  # [batch, key heads, length, d_head]
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    lengths: Lengths | None = None,
    block_masks: dict[int | None, BlockMask] | None = None,
    is_packed: bool = False,
    small_tiles: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """[batch, length, heads, d_head]. An eager block gives `lengths` if packed, and a compiled one `flex_options`."""
    length = query.shape[2]
    window = _effective(sliding_window, length)
    suits_sdpa = softcap is None and window is None and query.device.type != "cpu"
    if block_masks is not None and (is_packed or not suits_sdpa):
        return _flex_attention(query, key, value, scaling, softcap, block_masks[window], is_packed, small_tiles), None

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if suits_sdpa:
            grouped = q.shape[1] != k.shape[1]
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=grouped).transpose(
                1, 2
            )
        mask = _additive_mask(length, window, q.dtype, q.device)[: q.shape[2], : q.shape[2]]
        return _blocked_attention(q, k, v, scaling, window, softcap, mask)

    if lengths is None:
        return attend(query, key, value), None
    output = value.new_zeros(len(query), length, query.shape[1], value.shape[3])
    for row, each in enumerate(lengths):
        for start, stop in itertools.pairwise(itertools.accumulate(each, initial=0)):
            output[row, start:stop] = attend(*(part[row : row + 1, :, start:stop] for part in (query, key, value)))[0]
    return output, None


def _effective(window: int | None, length: int) -> int | None:
    return window if window and window < length else None


@functools.cache
def _needs_small_tiles(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    # AMD's GPUs do not report it, and have default tiles of their own.
    size = getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", _LARGE_TILE_BYTES)
    return size < _LARGE_TILE_BYTES


@functools.cache
def _causal_block_mask(length: int, window: int | None, device: torch.device) -> BlockMask:
    reach = window or length

    def visible(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query - key < reach)

    return create_block_mask(visible, None, None, length, length, device=device)


def _packed_block_mask(positions: torch.Tensor, window: int | None) -> BlockMask:
    """A token sees as far back as its position. Padding has position 0, and so sees itself."""
    rows, length = positions.shape
    first_key = (torch.arange(length, device=positions.device) - positions.clamp(max=(window or length) - 1)).int()

    def visible(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (key >= first_key[batch, query])

    return create_block_mask(visible, rows, None, length, length, device=positions.device)


def _flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    softcap: float | None,
    mask: BlockMask,
    is_packed: bool,
    small_tiles: bool,
) -> torch.Tensor:
    def cap(score: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    width, grouped = value.shape[3], query.shape[1] != key.shape[1]
    if is_packed:
        # A weight of 0 does not hide a value that is not finite. As a key's NaN, it spoils only its own sequence.
        finite = value.isfinite().all(-1, keepdim=True)
        key, value = key.masked_fill(~finite, torch.nan), value.masked_fill(~finite, 0)
    if width < _LEAST_FLEX_WIDTH:
        query, key, value = (F.pad(part, (0, _LEAST_FLEX_WIDTH - width)) for part in (query, key, value))
    options: Any = dict(_SMALL_TILES) if small_tiles and width > 128 and query.dtype != torch.float32 else {}
    if options or is_packed:
        options["FORCE_USE_FLEX_ATTENTION"] = True  # Short rows would get the kernel for decoding, with other tiles.
    output: Any = flex_attention(query, key, value, cap, mask, scale=scale, enable_gqa=grouped, kernel_options=options)
    return output[..., :width].transpose(1, 2)


def _blocked_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    mask: torch.Tensor,
) -> torch.Tensor:
    """Eager attention, a block of queries at a time: the scores stay in cache, and their masked half is not computed.

    On a CPU this beats SDPA in bfloat16, and not always in float32. Heads that share a key share a matrix product.
    """
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    query = (
        (query * scale).unflatten(1, (-1, group)).transpose(2, 3).contiguous()
    )  # [batch, key heads, length, group, d]
    key, value = key.contiguous(), value.contiguous()
    outputs = []
    for start in range(0, length, _QUERY_BLOCK):
        queries = slice(start, start + _QUERY_BLOCK)
        keys = slice(max(0, start - (window or length) + 1), queries.stop)
        scores = query[:, :, queries].flatten(2, 3) @ key[:, :, keys].mT
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        masked_from = keys.start if window else start  # Without a window, only the diagonal block hides any key.
        scores.unflatten(2, (-1, group))[..., masked_from - keys.start :] += mask[
            queries, None, masked_from : keys.stop
        ]
        outputs.append((scores.softmax(-1) @ value[:, :, keys]).unflatten(2, (-1, group)).transpose(1, 2))
    return torch.cat(outputs, dim=1).flatten(2, 3)  # [batch, length, heads, d]


@functools.lru_cache(maxsize=4)
def _additive_mask(length: int, window: int | None, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    hidden = torch.full((length, length), -torch.inf, dtype=dtype, device=device)
    return hidden.triu(1) + hidden.tril(-(window or length))
