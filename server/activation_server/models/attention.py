"""The server's attention: causal, with a sliding window, a soft cap and sinks, over plain or packed rows.

Sequences are padded only on the right, so no mask is ever needed for padding. transformers builds no mask for an
attention function that it does not know, so registering this one saves that work too.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from activation_server.models.token_batch import TokenBatch

_QUERY_BLOCK = 128
# A GPU's kernel needs heads of 16. With AVX2, torch 2.13's kernel overwrites other scores when they are under 24.
_LEAST_FLEX_WIDTH = 32
# Flex attention's own tiles need up to 150 KB of shared memory for heads of up to 256. Many GPUs have 101 KB.
_LARGE_TILE_BYTES = 160_000
_WIDEST_USUAL_HEAD = 256


class Visibility:
    """Which tokens see which in the current forward batch, for the attention modules of one window and device.

    Each of those modules holds it as `visibility`, because not every block hands extra arguments on to its attention.
    """

    def __init__(self, window: int | None, device: torch.device) -> None:
        self.window, self._device = window, device
        self.has_little_shared_memory = _has_little_shared_memory(device)
        self.is_packed = False
        self.spans: list[tuple[int, slice]] = []
        self.block_mask: BlockMask | None = None
        """Only compiled blocks get one."""

    def prepare(self, batch: TokenBatch, is_compiled: bool) -> None:
        self.is_packed, self.spans = batch.is_packed, batch.spans
        self.block_mask = batch.block_mask(_effective(self.window, batch.length), self._device) if is_compiled else None


def causal_attention(
    module: Any,
    query: torch.Tensor,  # [batch, heads, length, d_head]
    key: torch.Tensor,  # [batch, key heads, length, d_head]
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """[batch, length, heads, d_head]. `s_aux` is transformers' name for the sinks: one more score for each head."""
    assert attention_mask is None, "the model made a mask of its own"
    visibility: Visibility = module.visibility
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    is_plain = softcap is None and s_aux is None

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        window = _effective(visibility.window, q.shape[2])
        if is_plain and window is None and not _prefers_blocks(q):
            return _sdpa(q, k, v, scale)
        return _blocked_attention(q, k, v, scale, window, softcap, s_aux)

    if torch.compiler.is_compiling():
        if is_plain and _effective(visibility.window, query.shape[2]) is None and not visibility.is_packed:
            return _sdpa(query, key, value, scale), None
        return _flex_attention(query, key, value, scale, softcap, s_aux, visibility), None
    if not visibility.is_packed:
        return attend(query, key, value), None
    output = value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3])
    for row, span in visibility.spans:
        output[row, span] = attend(*(part[row : row + 1, :, span] for part in (query, key, value)))[0]
    return output, None


def _effective(window: int | None, length: int) -> int | None:
    return window if window and window < length else None


def _prefers_blocks(query: torch.Tensor) -> bool:
    """On a CPU, the blocked attention beats SDPA in 16 bits, and SDPA wins in float32."""
    return query.is_cpu and query.dtype != torch.float32


def _sdpa(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=grouped)
    return output.transpose(1, 2).contiguous()


@functools.cache
def _has_little_shared_memory(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    # AMD's GPUs do not report it, and have default tiles of their own.
    size = getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", _LARGE_TILE_BYTES)
    return size < _LARGE_TILE_BYTES


def flex_tiles(width: int, itemsize: int, has_little_shared_memory: bool) -> dict[str, int]:
    """Tiles that fit in 101 KB of shared memory, or nothing where flex attention's own fit.

    With two stages, the kernel holds BLOCK_M queries, BLOCK_N keys, as many values, and their scores.
    """
    head_bytes = width * itemsize
    if width <= _WIDEST_USUAL_HEAD and (head_bytes <= 256 or not has_little_shared_memory):
        return {}
    queries, keys = (64, 32) if head_bytes <= 512 else (32, 16) if head_bytes <= 1024 else (16, 16)
    return {"BLOCK_M": queries, "BLOCK_N": keys, "num_stages": 2, "num_warps": 4}


def _flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
    visibility: Visibility,
) -> torch.Tensor:
    def cap(score: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    width = value.shape[3]
    if visibility.is_packed:
        # A weight of 0 does not hide a value that is not finite. As a key's NaN, it spoils only its own sequence.
        finite = value.isfinite().all(-1, keepdim=True)
        key, value = key.masked_fill(~finite, torch.nan), value.masked_fill(~finite, 0)
    query, key, value = (
        F.pad(part, (0, _LEAST_FLEX_WIDTH - part.shape[3])) if part.shape[3] < _LEAST_FLEX_WIDTH else part
        for part in (query, key, value)
    )
    options: Any = flex_tiles(query.shape[3], query.element_size(), visibility.has_little_shared_memory)
    if options or visibility.is_packed:
        options["FORCE_USE_FLEX_ATTENTION"] = True  # Short rows would get the kernel for decoding, with other tiles.
    settings: Any = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1], "kernel_options": options}
    if sinks is None:
        output: Any = flex_attention(query, key, value, cap, visibility.block_mask, **settings)
    else:
        wanted = AuxRequest(lse=True)
        output, sums = flex_attention(query, key, value, cap, visibility.block_mask, return_aux=wanted, **settings)
        assert sums.lse is not None
        output = (output * torch.sigmoid(sums.lse - sinks[:, None])[..., None]).to(value.dtype)
    return output[..., :width].transpose(1, 2).contiguous()


def _blocked_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Eager attention, a block of queries at a time: the scores stay in cache, and their masked half is not computed.

    Heads that share a key share a matrix product.
    """
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    # [batch, key heads, length, group, d]
    query = (query * scale).unflatten(1, (-1, group)).transpose(2, 3).contiguous()
    key, value = key.contiguous(), value.contiguous()
    too_late, too_early = _corner_masks(query.dtype, query.device)
    outputs = []
    for start in range(0, length, _QUERY_BLOCK):
        count, oldest = min(_QUERY_BLOCK, length - start), start - (window or length) + 1
        keys = slice(max(0, oldest), start + count)
        scores = query[:, :, start : start + count].flatten(2, 3) @ key[:, :, keys].mT
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        by_query = scores.unflatten(2, (count, group))
        by_query[..., -count:] += too_late[:count, None, :count]
        if (hidden := oldest + count - keys.start) > 1:
            by_query[..., :hidden] += too_early[:count, None, count - hidden : count]
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            column = sinks.to(scores.dtype).view(-1, 1, group, 1).expand(len(query), -1, count, -1, -1)
            weights = torch.cat([scores, column.flatten(2, 3)], -1).softmax(-1)[..., :-1]
        outputs.append((weights @ value[:, :, keys]).unflatten(2, (count, group)).transpose(1, 2))
    return torch.cat(outputs, dim=1).flatten(2, 3)  # [batch, length, heads, d]


@functools.cache
def _corner_masks(dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """A block of queries sees a band of keys. These hide the triangles at its late and its early end."""
    hidden = torch.full((_QUERY_BLOCK, _QUERY_BLOCK), -torch.inf, dtype=dtype, device=device)
    return hidden.triu(1), hidden.tril(-1)
