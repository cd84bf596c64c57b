"""The general path: any hook that TransformerLens has, on any architecture that it knows."""

import contextlib
import importlib.util
import inspect
import warnings
from typing import Any

import torch

from activation_server.errors import InputError, one_line
from activation_server.models.adapters import merge_adapter
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.comparison import SAMPLE_IDS, check_causal
from activation_server.models.cut import find_blocks, near_names
from activation_server.models.hooks import Hook
from activation_server.models.token_batch import TokenBatch
from activation_server.models.weightless import PROBE_SHAPE, zero_weights
from activation_server.models.weights import empty_model, load_model


def bridge_widths(checkpoint: Checkpoint) -> list[int]:
    """Checks the hooks and finds their widths, without the weights."""
    if not importlib.util.find_spec("transformer_lens"):
        raise InputError(
            f"The hooks of {checkpoint.label} ({', '.join(hook.name for hook in checkpoint.hooks):.200}) need "
            "TransformerLens, which is not installed. Install transformer-lens."
        )
    model = empty_model(checkpoint, torch.float32)
    try:
        with torch.device("meta"):  # Splitting a fused projection makes new weights.
            bridge = _wrap(model, checkpoint)
    except (NotImplementedError, RuntimeError):  # Some architectures need values for it. Any values will do.
        with zero_weights(model := empty_model(checkpoint, torch.float32)):
            bridge = _wrap(model, checkpoint)
    with zero_weights(model), zero_weights(bridge):
        return _probe(bridge, checkpoint, checkpoint.hooks)


class BridgeModel:
    """One whole model inside TransformerLens's bridge, which stops after the deepest hook's block."""

    can_pack = is_compiled = False
    summary = "through TransformerLens, as the fast path lacks a hook; eager attention; not compiled; cannot be packed"

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        empty = empty_model(checkpoint, dtype)
        head = [path for path, module in empty.named_children() if module is empty.get_output_embeddings()]
        model = load_model(checkpoint, dtype, {"": device}, find_blocks(empty, checkpoint.n_blocks), head).to(device)
        if checkpoint.adapter:
            # The bridge reads some weights directly, so it would pass over an adapter that is not merged.
            model = merge_adapter(model, checkpoint)
        self._bridge = _wrap(model, checkpoint)
        with torch.no_grad():
            check_causal(checkpoint.label, self.run(checkpoint, TokenBatch(SAMPLE_IDS)))

    def run(self, checkpoint: Checkpoint, batch: TokenBatch) -> list[torch.Tensor]:
        """[batch, length, width] for each hook."""
        cache = _cache(self._bridge, checkpoint.hooks, batch.upload(batch.ids, self.device))
        return [cache[hook.name] for hook in checkpoint.hooks]

    def uncompiled(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _wrap(model: Any, checkpoint: Checkpoint) -> Any:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about hooks that nobody asked for.
            bridge = build_bridge_from_module(model, type(model).__name__, hf_config=model.config).eval()
    except ValueError as error:
        raise InputError(f"TransformerLens cannot run {checkpoint.label}: {one_line(error)[:300]}") from error
    if any(hook.point == "hook_mlp_in" for hook in checkpoint.hooks):
        try:
            bridge.set_use_hook_mlp_in(True)
        except NotImplementedError as error:
            raise InputError(f"hook_point cannot be read from {checkpoint.label}: {one_line(error)}") from error
    return bridge


def _cache(bridge: Any, hooks: list[Hook], ids: torch.Tensor) -> dict[str, torch.Tensor]:
    blocks = [hook.block for hook in hooks if hook.block is not None]
    stop = max(blocks) + 1 if len(blocks) == len(hooks) else None
    names = [hook.name for hook in hooks]
    # The mask is explicit, or the bridge would take every id that equals the pad id for padding.
    inputs: dict[str, Any] = {"attention_mask": torch.ones_like(ids)}
    if "position_ids" in inspect.signature(bridge.original_model.forward).parameters:
        inputs["position_ids"] = None  # Left out, they are derived from the mask, which waits for the GPU.
    cache = bridge.run_with_cache(ids, names_filter=names, stop_at_layer=stop, return_cache_object=False, **inputs)[1]
    return {name: each.flatten(2) if name.endswith(".hook_z") else each for name, each in cache.items()}


def _probe(bridge: Any, checkpoint: Checkpoint, hooks: list[Hook]) -> list[int]:
    known = list(bridge.hook_dict)
    for hook in hooks:
        if hook.name not in known:
            near = near_names(hook, known)
            raise InputError(f"{checkpoint.label} has no hook_point {hook.name!r}. Near names: {', '.join(near)}.")
    try:
        with warnings.catch_warnings(action="ignore"):  # A hook that does not fire is reported below.
            cache = _cache(bridge, hooks, torch.zeros(PROBE_SHAPE, dtype=torch.long))
    except ValueError as error:
        raise InputError(f"hook_point cannot be read from {checkpoint.label}: {one_line(error)}") from error
    widths = []
    for hook in hooks:
        if cache.get(hook.name) is None:
            raise InputError(f"hook_point {hook.name!r} is not reached in a plain forward pass of {checkpoint.label}.")
        shape = cache[hook.name].shape
        if len(shape) != 3 or shape[:2] != PROBE_SHAPE:
            raise InputError(
                f"hook_point {hook.name!r} is not of shape [batch, pos, width]: for {PROBE_SHAPE[0]} sequences of "
                f"{PROBE_SHAPE[1]} tokens, {checkpoint.label} gives {list(shape)}."
            )
        widths.append(shape[2])
    return widths
