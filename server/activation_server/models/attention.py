"""Causal attention for the cut models.

Sequences are padded only on the right, so no mask is ever needed for padding. transformers builds no mask for an
attention function that it does not know, so registering this one saves that work too.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

ATTENTION = "activation_server"

_QUERY_BLOCK = 128


def register_attention() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(ATTENTION, causal_attention)


@functools.cache
def causal_block_mask(length: int, window: int | None, device: torch.device) -> BlockMask:
    reach = window or length

    def visible(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query - key < reach)

    return create_block_mask(visible, None, None, length, length, device=device)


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
    block_masks: dict[int | None, BlockMask] | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """`block_masks`, by window, are for flex attention, which is fast only inside a compiled block."""
    window = sliding_window if sliding_window and sliding_window < query.shape[2] else None
    grouped = query.shape[1] != key.shape[1]
    output: Any
    if softcap is None and window is None and query.device.type != "cpu":
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=grouped)
    elif block_masks is not None and torch.compiler.is_compiling():

        def cap(score: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
            return score if softcap is None else softcap * torch.tanh(score / softcap)

        output = flex_attention(query, key, value, cap, block_masks[window], scale=scaling, enable_gqa=grouped)
    else:
        return _blocked_attention(query, key, value, scaling, window, softcap), None
    return output.transpose(1, 2), None


def _blocked_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None, softcap: float | None
) -> torch.Tensor:
    """Eager attention, a block of queries at a time: the scores stay in cache, and their masked half is not computed.

    On a CPU this is about twice as fast as SDPA. Heads that share a key share a matrix product.
    """
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    query = (
        (query * scale).unflatten(1, (-1, group)).transpose(2, 3).contiguous()
    )  # [batch, key heads, length, group, d]
    key, value = key.contiguous(), value.contiguous()
    mask = _additive_mask(length, window, query.dtype, query.device)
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
