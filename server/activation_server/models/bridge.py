"""The general path: any hook that TransformerLens has, on any architecture that it knows."""

import copy
import difflib
import warnings
from typing import Any

import torch

from activation_server.errors import InputError, one_line
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.hooks import Hook
from activation_server.models.weights import empty_model, load_model, merge_adapter, weight_bytes

_PROBE_SHAPE = (2, 5)
_CAUSAL_TOLERANCE = 0.02  # Not 0: later tokens change how a mixture of experts batches, and so its rounding.


def bridge_weight_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    return weight_bytes(empty_model(checkpoint, copy.deepcopy(checkpoint.architecture), dtype))


def bridge_widths(checkpoint: Checkpoint, hooks: list[Hook]) -> list[int]:
    """Checks the hooks and finds their widths, without the weights."""
    model = empty_model(checkpoint, copy.deepcopy(checkpoint.architecture), torch.float32)
    try:
        with torch.device("meta"):
            return _probe(_wrap(copy.deepcopy(model), checkpoint), checkpoint, hooks)
    except (NotImplementedError, RuntimeError):
        # Some architectures need values, to split a fused projection or to route experts. Any values will do.
        for tensor in model.to_empty(device="cpu").buffers():
            tensor.zero_()
        return _probe(_wrap(model, checkpoint), checkpoint, hooks)


class BridgeModel:
    def __init__(self, checkpoint: Checkpoint, hooks: list[Hook], device: torch.device, dtype: torch.dtype) -> None:
        model = load_model(checkpoint, copy.deepcopy(checkpoint.architecture), dtype, "eager")
        if checkpoint.adapter:
            # The bridge reads some weights directly, so it would pass over an adapter that is not merged.
            model = merge_adapter(model, checkpoint)
        self._bridge = _wrap(model.to(device), checkpoint)
        self._hooks = hooks
        self._check_causal(checkpoint, device)

    def run(self, checkpoint: Checkpoint, ids: torch.Tensor) -> list[torch.Tensor]:
        """[batch, length, width] for each hook."""
        cache = _cache(self._bridge, self._hooks, ids)
        return [cache[hook.name] for hook in self._hooks]

    @torch.no_grad()
    def _check_causal(self, checkpoint: Checkpoint, device: torch.device) -> None:
        """transformers builds some encoders as causal models, and their rows would depend on the padding."""
        ids = [torch.tensor([[3, 4, *[later] * 6]], device=device) for later in (5, 6)]
        one, other = (torch.stack(self.run(checkpoint, each))[:, :, :2].float() for each in ids)
        if (one - other).norm() > _CAUSAL_TOLERANCE * one.norm():
            raise InputError(f"model {checkpoint.label!r} attends to later tokens. Only causal models can be served.")


def _wrap(model: Any, checkpoint: Checkpoint) -> Any:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about hooks that nobody asked for.
            return build_bridge_from_module(model, type(model).__name__, hf_config=model.config).eval()
    except ValueError as error:
        raise InputError(f"TransformerLens cannot run {checkpoint.label}: {one_line(error)[:300]}") from error


def _cache(bridge: Any, hooks: list[Hook], ids: torch.Tensor) -> dict[str, torch.Tensor]:
    blocks = [hook.block for hook in hooks if hook.block is not None]
    stop = max(blocks) + 1 if len(blocks) == len(hooks) else None
    names = [hook.name for hook in hooks]
    # The mask is explicit, or the bridge would take every id that equals the pad id for padding.
    return bridge.run_with_cache(
        ids, attention_mask=torch.ones_like(ids), names_filter=names, stop_at_layer=stop, return_cache_object=False
    )[1]


@torch.no_grad()
def _probe(bridge: Any, checkpoint: Checkpoint, hooks: list[Hook]) -> list[int]:
    known = list(bridge.hook_dict)
    for hook in hooks:
        if hook.name not in known:
            near = difflib.get_close_matches(hook.name, known, n=3, cutoff=0.4) or ["blocks.0.hook_resid_post"]
            raise InputError(f"{checkpoint.label} has no hook_point {hook.name!r}. Near names: {', '.join(near)}.")
    try:
        with warnings.catch_warnings(action="ignore"):  # A hook that does not fire is reported below.
            cache = _cache(bridge, hooks, torch.zeros(_PROBE_SHAPE, dtype=torch.long))
    except ValueError as error:
        raise InputError(f"hook_point cannot be read from {checkpoint.label}: {one_line(error)}") from error
    widths = []
    for hook in hooks:
        if cache.get(hook.name) is None:
            raise InputError(f"hook_point {hook.name!r} is not reached in a plain forward pass of {checkpoint.label}.")
        shape = cache[hook.name].shape
        if len(shape) != 3 or shape[:2] != _PROBE_SHAPE:
            raise InputError(
                f"hook_point {hook.name!r} is not of shape [batch, pos, width]: for {_PROBE_SHAPE[0]} sequences of "
                f"{_PROBE_SHAPE[1]} tokens, {checkpoint.label} gives {list(shape)}."
            )
        widths.append(shape[2])
    return widths
