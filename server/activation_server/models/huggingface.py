"""The fast path: the Hugging Face model, run only as far as the deepest residual hook."""

import contextlib
import copy
import functools
import logging
from dataclasses import dataclass
from typing import Any

import torch

from activation_server.errors import one_line
from activation_server.models.attention import ATTENTION, Lengths, flex_options, register_attention
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.hooks import Hook
from activation_server.models.weights import add_adapter, empty_model, is_plain_lora, load_model, weight_bytes

log = logging.getLogger(__name__)

_MOST_VARIANTS = 64  # A block compiles once for each adapter, device and kind of attention.


@dataclass(frozen=True)
class _Layout:
    blocks: str
    mid_norm: str | None
    """The norm whose input is `hook_resid_mid`."""


_LLAMA = _Layout("layers", "post_attention_layernorm")
# Only architectures that the tests compare with the bridge belong here.
LAYOUTS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma2": _Layout("layers", "pre_feedforward_layernorm"),
    "gpt2": _Layout("h", "ln_2"),
    "gpt_neox": _Layout("layers", None),
}


class _Captured(Exception):
    """Ends a forward pass once it has passed every hook."""


def can_cut(architecture: Any, hooks: list[Hook]) -> bool:
    layout = LAYOUTS.get(architecture.model_type)
    if layout is None or getattr(architecture, "use_bidirectional_attention", False):
        return False
    points = {"hook_resid_pre", "hook_resid_post"} | ({"hook_resid_mid"} if layout.mid_norm else set())
    return all(hook.block is not None and hook.point in points for hook in hooks)


def cut_weight_bytes(checkpoint: Checkpoint, hooks: list[Hook], dtype: torch.dtype) -> int:
    return weight_bytes(empty_model(checkpoint, _cut_architecture(checkpoint, _depth(hooks)), dtype).base_model)


def _depth(hooks: list[Hook]) -> int:
    return max(1, *((hook.block or 0) + (hook.point != "hook_resid_pre") for hook in hooks))


def _cut_architecture(checkpoint: Checkpoint, depth: int) -> Any:
    architecture = copy.deepcopy(checkpoint.architecture)
    architecture.num_hidden_layers = depth
    if getattr(architecture, "layer_types", None):
        architecture.layer_types = architecture.layer_types[:depth]
    return architecture


class CutModel:
    """One copy of a base model, for all the checkpoints that differ from it only by an adapter."""

    can_pack = True

    def __init__(
        self, checkpoints: list[Checkpoint], hooks: list[Hook], device: torch.device, dtype: torch.dtype, compile: bool
    ) -> None:
        register_attention()
        base, depth = checkpoints[0], _depth(hooks)
        adapted = [checkpoint for checkpoint in checkpoints if checkpoint.adapter]
        # An adapter may target only blocks past the cut, and PEFT refuses one that matches nothing. For a plain LoRA
        # those blocks need no weights, which saves reading them into memory.
        loaded_depth = depth if all(map(is_plain_lora, adapted)) else base.architecture.num_hidden_layers
        model = load_model(base, _cut_architecture(base, loaded_depth), dtype, ATTENTION)
        self._decoder, self._label = model.base_model, base.label
        layout = LAYOUTS[base.architecture.model_type]
        self._blocks = getattr(self._decoder, layout.blocks)
        if adapted:
            whole = empty_model(base, copy.deepcopy(base.architecture), dtype)
            self._blocks.extend(getattr(whole.base_model, layout.blocks)[loaded_depth:])
        self._adapters = {checkpoint.identity: f"adapter{index}" for index, checkpoint in enumerate(adapted)}
        self._peft: Any = None
        for checkpoint in {checkpoint.identity: checkpoint for checkpoint in adapted}.values():
            self._peft = add_adapter(self._peft or model, checkpoint, self._adapters[checkpoint.identity])

        del self._blocks[depth:]
        model.set_output_embeddings(torch.nn.Identity())
        self._decoder.to(device)

        self._hooks = hooks
        self._captured: dict[str, torch.Tensor] = {}
        for hook in hooks:
            self._tap(hook, layout)
        self._compiled = compile and device.type == "cuda"
        if self._compiled:
            self._compile()

    def run(
        self,
        checkpoint: Checkpoint,
        ids: torch.Tensor,
        positions: torch.Tensor | None = None,
        lengths: Lengths | None = None,
    ) -> list[torch.Tensor]:
        """[batch, length, d_model] for each hook."""
        self._switch_to(checkpoint)
        try:
            return self._forward(ids, positions, lengths)
        except Exception as error:
            if not self._compiled or isinstance(error, torch.OutOfMemoryError):
                raise
            log.warning(
                "%s cannot be compiled, so it runs eagerly, which is slower. Compiling needs a C compiler and "
                "Python's headers. The cause: %.300s",
                self._label,
                one_line(error),
            )
            self._compiled = False
            for block in self._blocks:
                vars(block).pop("forward", None)
            return self._forward(ids, positions, lengths)

    def _forward(
        self, ids: torch.Tensor, positions: torch.Tensor | None, lengths: Lengths | None
    ) -> list[torch.Tensor]:
        extra: dict[str, Any] = {"lengths": lengths}
        if self._compiled:
            window = getattr(self._decoder.config, "sliding_window", None)
            extra = flex_options(ids.shape[1], window, positions, ids.device)
        self._captured.clear()
        with contextlib.suppress(_Captured):
            self._decoder(input_ids=ids, position_ids=positions, use_cache=False, **extra)
        return [self._captured.pop(hook.name) for hook in self._hooks]

    def _switch_to(self, checkpoint: Checkpoint) -> None:
        if not self._peft:
            return
        if checkpoint.adapter:
            self._peft.base_model.enable_adapter_layers()
            self._peft.set_adapter(self._adapters[checkpoint.identity], inference_mode=True)
        else:
            self._peft.base_model.disable_adapter_layers()

    def _tap(self, hook: Hook, layout: _Layout) -> None:
        def capture(activations: torch.Tensor) -> None:
            self._captured[hook.name] = activations
            if len(self._captured) == len(self._hooks):
                raise _Captured

        assert hook.block is not None
        if hook.point == "hook_resid_mid":
            norm = getattr(self._blocks[hook.block], str(layout.mid_norm))
            norm.register_forward_pre_hook(lambda module, inputs: capture(inputs[0]))
        elif hook.point == "hook_resid_pre" and hook.block == 0:
            self._blocks[0].register_forward_pre_hook(lambda module, inputs: capture(inputs[0]))
        else:
            block = self._blocks[hook.block - (hook.point == "hook_resid_pre")]
            block.register_forward_hook(lambda module, inputs, output: capture(output))

    def _compile(self) -> None:
        """Block by block, so that all of them, in every model of this shape, share one compilation."""
        # Deterministic, because choosing among reductions by timing them would change low bits between restarts.
        compiler = functools.partial(torch.compile, dynamic=False, fullgraph=True, options={"deterministic": True})
        torch._dynamo.config.recompile_limit = _MOST_VARIANTS
        tapped_inside = {hook.block for hook in self._hooks if hook.point == "hook_resid_mid"}
        for index, block in enumerate(self._blocks):
            if index not in tapped_inside:
                block.forward = compiler(block.forward)
