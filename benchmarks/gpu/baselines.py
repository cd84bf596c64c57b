"""What the server is compared with: loops that a user could write, and their matrix products alone.

None of it uses the server's code.
"""

import contextlib
import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

PLAIN_SDPA = "plain_causal"


def _plain_sdpa(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, *, scaling: float, **_: Any
) -> tuple[torch.Tensor, None]:
    """The fastest attention that torch has, with no mask to build. It leaves out Gemma's cap on the scores.

    For that reason transformers may refuse its own "sdpa" to Gemma.
    """
    grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=grouped)
    return output.transpose(1, 2), None


AttentionInterface.register(PLAIN_SDPA, _plain_sdpa)


class _Captured(Exception):
    """Ends a forward pass."""


class OwnLoop:
    """Copies of the Hugging Face models, stopped at the last site. Its rows are not scaled, shuffled or sent."""

    def __init__(
        self, models: list[Any], sites: list[tuple[int, str]], attention: str, dtype: torch.dtype | None = None
    ) -> None:
        self.decoders = [copy.deepcopy(model.base_model) for model in models]
        self._sites = sites
        self._found: list[torch.Tensor] = []
        for decoder in self.decoders:
            decoder.set_attn_implementation(attention)
            if dtype:
                decoder.to(dtype)
            for block, point in sites:
                self._tap(blocks_of(decoder)[block], point)

    def compile(self) -> "OwnLoop":
        """Block by block, but for one that has a site inside it."""
        torch._dynamo.config.recompile_limit = 64
        for decoder in self.decoders:
            for block in blocks_of(decoder)[: self._sites[-1][0]]:
                block.forward = torch.compile(block.forward, dynamic=False)
        return self

    @torch.no_grad()
    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        """[sequences, length, sites, d_model]"""
        self._found = []
        for decoder in self.decoders:
            with contextlib.suppress(_Captured):
                decoder(input_ids=ids, use_cache=False)
        return torch.stack(self._found, dim=2)

    def _tap(self, block: Any, point: str) -> None:
        if point == "hook_mlp_out":
            block.mlp.register_forward_hook(lambda module, inputs, output: self._keep(output))
        else:
            module = {"hook_resid_pre": block, "mlp.hook_in": block.mlp}[point]
            module.register_forward_pre_hook(lambda module, inputs: self._keep(inputs[0]))

    def _keep(self, values: torch.Tensor) -> None:
        self._found.append(values)
        if len(self._found) % len(self._sites) == 0:
            raise _Captured


def blocks_of(decoder: Any) -> Any:
    return decoder.h if hasattr(decoder, "h") else decoder.layers


@torch.no_grad()
def whole_models(models: list[Any], ids: torch.Tensor) -> None:
    """What `run_with_cache` computes: every block with eager attention, and the logits."""
    for model in models:
        model(ids, use_cache=False)


class MatrixProducts:
    """Every product with a weight that the sites need, on the same weights and shapes, and nothing else."""

    def __init__(self, models: list[Any], sites: list[tuple[int, str]], ids: torch.Tensor) -> None:
        last_block, point = sites[-1]
        depth, architecture = last_block + (point != "hook_resid_pre"), models[0].config
        blocks = [block for model in models for block in blocks_of(model.base_model)[:depth]]
        layers = [layer for block in blocks for layer in block.modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
        self._weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers]
        noise = functools.partial(torch.randn, ids.numel(), device=ids.device, dtype=torch.bfloat16)
        self._inputs = {width: noise(width) for width in {weight.shape[1] for weight in self._weights}}
        heads = architecture.num_attention_heads
        queries = heads * getattr(architecture, "head_dim", architecture.hidden_size // heads)
        attention = len(blocks) * 2 * ids.shape[1] * queries
        self.row_flops = 2 * sum(weight.numel() for weight in self._weights) + attention
        """With the causal half of attention over a full sequence, which this does not run."""

    def __call__(self) -> None:
        for weight in self._weights:
            F.linear(self._inputs[weight.shape[1]], weight)
