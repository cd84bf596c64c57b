"""The fast path: the Hugging Face model, run only as far as its deepest hook."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from activation_server.errors import InputError, one_line
from activation_server.models.attention import ATTENTION, Lengths, flex_options, register_attention
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.comparison import choose_attention
from activation_server.models.cut import Cut
from activation_server.models.taps import Change, Taps
from activation_server.models.weight_files import replaced
from activation_server.models.weightless import strip, unstrip
from activation_server.models.weights import add_adapter, is_plain_lora, load_model

log = logging.getLogger(__name__)

_MOST_VARIANTS = 64  # A block compiles once for each adapter, device, kind of attention and set of hooks inside it.


class _ReachedHead(Exception):
    """Carries the head's input out of a forward pass, before any logits are made."""


class CutModel:
    """One copy of a base model, for all the checkpoints that differ from it only by an adapter or their hooks.

    The modules past the cut stay in place without their weights, so the model computes exactly as if it were whole.
    """

    def __init__(
        self, checkpoints: list[Checkpoint], cut: Cut, devices: list[torch.device], dtype: torch.dtype, compile: bool
    ) -> None:
        register_attention()
        self._label = checkpoints[0].label
        places, _ = cut.divide(devices)
        self._load(checkpoints, cut, {"": devices[0], **places}, dtype)

        self._taps = Taps(self._label)
        self._devices = list(dict.fromkeys([devices[0], *places.values()]))
        self._attention_options: dict[torch.device, dict[str, Any]] = {}
        self._is_compiled = False
        self._one_tokens_output: Any = None
        self._has_run: set[tuple[str, bool]] = set()
        for path, device in places.items():
            self._wrap_block(self._model.get_submodule(path), device, is_last=path == cut.blocks[-1])
        self._taps.attach(self._model, cut.targets)

        def forward(ids: torch.Tensor) -> list[torch.Tensor]:
            return self._taps.read(self._model, cut.targets, ids)

        self._switch_to(checkpoints[0])
        attention = choose_attention(self._model, self._label, forward, self._attentions(cut), dtype)
        self.can_pack = attention == ATTENTION
        if not self.can_pack:
            log.info("%s uses its own %s attention, and is neither compiled nor packed.", self._label, attention)
        self._is_compiled = compile and self.can_pack and all(device.type == "cuda" for device in devices)

    def run(
        self,
        checkpoint: Checkpoint,
        ids: torch.Tensor,
        positions: torch.Tensor | None = None,
        lengths: Lengths | None = None,
    ) -> list[torch.Tensor]:
        """[batch, length, width] for each hook. A packed batch has `positions` and `lengths`, and needs `can_pack`."""
        self._switch_to(checkpoint)
        variant = (checkpoint.identity, lengths is not None)
        try:
            found = self._forward(checkpoint, ids, positions, lengths)
        except Exception as error:
            if not self._is_compiled or variant in self._has_run or isinstance(error, torch.OutOfMemoryError):
                raise
            self._is_compiled = False
            found = self._forward(checkpoint, ids, positions, lengths)  # If this fails too, compiling is not to blame.
            cause = one_line(error)
            lacks_tools = any(word in cause for word in ("C compiler", "Python.h", "CalledProcessError"))
            remedy = " Compiling needs a C compiler and Python's headers." if lacks_tools else ""
            log.warning(
                "%s cannot be compiled, so it runs eagerly, which is slower.%s The cause: %.300s",
                *(self._label, remedy, cause),
            )
        if self._is_compiled:
            self._has_run.add(variant)
        return found

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For shapes that come once, each of which would be compiled anew."""
        was_compiled, self._is_compiled, self._attention_options = self._is_compiled, False, {}
        try:
            yield
        finally:
            self._is_compiled = was_compiled

    def final_states(self, checkpoint: Checkpoint, hook: str, ids: torch.Tensor, change: Change | None) -> torch.Tensor:
        """[batch, length, d_model]: what the head gets, with that hook's values changed. The model must be whole."""

        def stop(module: Any, inputs: tuple[torch.Tensor]) -> None:
            raise _ReachedHead(inputs[0])

        self._switch_to(checkpoint)
        head = self._model.get_output_embeddings()
        with self.uncompiled(), self._taps.splicing(hook, change, *ids.shape), head.register_forward_pre_hook(stop):
            try:
                self._model(input_ids=ids, use_cache=False)
            except _ReachedHead as reached:
                return reached.args[0]
        raise InputError(f"{self._label} does not call its head as a module, so it cannot be evaluated.")

    def logits(self, checkpoint: Checkpoint, states: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary]. They come through the model's own forward pass, which may cap or scale them.

        That pass is of one token, whose state is replaced at the head. So its decoder runs only the first time.
        """
        self._switch_to(checkpoint)
        decoder, head = self._model.base_model, self._model.get_output_embeddings()

        def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
            if self._one_tokens_output is None:
                self._one_tokens_output = original(*args, **kwargs)
            return self._one_tokens_output

        with (
            self.uncompiled(),
            self._taps.splicing(checkpoint.hooks[0].name, None, 1, 1),
            replaced(decoder, forward),
            head.register_forward_pre_hook(lambda module, inputs: states[None]),
        ):
            return self._model(input_ids=torch.full((1, 1), 3, device=self._devices[0]), use_cache=False).logits[0]

    def _forward(
        self, checkpoint: Checkpoint, ids: torch.Tensor, positions: torch.Tensor | None, lengths: Lengths | None
    ) -> list[torch.Tensor]:
        for device in self._devices:
            if self._is_compiled:
                torch._dynamo.config.recompile_limit = _MOST_VARIANTS  # Each thread has its own.
                window = getattr(self._model.config.get_text_config(), "sliding_window", None)
                self._attention_options[device] = flex_options(ids.shape[1], window, positions, device)
            else:
                self._attention_options[device] = {} if lengths is None else {"lengths": lengths}
        inputs = {} if positions is None else {"position_ids": positions}
        return self._taps.read(self._model, (hook.name for hook in checkpoint.hooks), ids, **inputs)

    def _load(
        self, checkpoints: list[Checkpoint], cut: Cut, places: dict[str, torch.device], dtype: torch.dtype
    ) -> None:
        adapted = {checkpoint.identity: checkpoint for checkpoint in checkpoints if checkpoint.adapter}
        # An adapter may target modules past the cut. A plain LoRA needs no values in blocks, but may replace the head.
        # What is read only for an adapter's sake stays on the host, until it is dropped below.
        unread = cut.unused
        if adapted:
            unread = cut.unused & set(cut.blocks) if all(map(is_plain_lora, adapted.values())) else frozenset()
        self._model = load_model(checkpoints[0], dtype, places, cut.kept_blocks, cut.unused, unread)
        self._adapters = {identity: f"adapter{index}" for index, identity in enumerate(adapted)}
        self._peft: Any = None
        if adapted:
            unstrip(self._model)
        for identity, checkpoint in adapted.items():
            self._peft = add_adapter(self._peft or self._model, checkpoint, self._adapters[identity])
        for path in cut.unused:
            strip(self._model, path)

    def _attentions(self, cut: Cut) -> list[str]:
        """Those worth trying, the fastest first."""
        architecture = self._model.config.get_text_config()
        ours = cut.is_known and not getattr(architecture, "use_bidirectional_attention", False)
        # SDPA ignores a soft cap, which a few tokens may not reach.
        sdpa = self._model._supports_sdpa and not getattr(architecture, "attn_logit_softcapping", None)
        return [name for name, fits in ((ATTENTION, ours), ("sdpa", sdpa)) if fits]

    def _switch_to(self, checkpoint: Checkpoint) -> None:
        if not self._peft:
            return
        if checkpoint.adapter:
            self._peft.base_model.enable_adapter_layers()
            self._peft.set_adapter(self._adapters[checkpoint.identity], inference_mode=True)
        else:
            self._peft.base_model.disable_adapter_layers()

    def _wrap_block(self, block: Any, device: torch.device, is_last: bool) -> None:
        eager, compiled = block.forward, None

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal compiled
            if self._is_compiled and compiled is None:
                compiled = _compile(eager)
            args, kwargs = self._move((args, kwargs), device)
            run: Any = compiled if self._is_compiled else eager
            output = run(*args, **kwargs, **self._attention_options.get(device, {}))
            self._taps.stop_if_done()
            return self._move(output, self._devices[0]) if is_last else output

        block.forward = forward

    def _move(self, values: Any, device: torch.device) -> Any:
        return values if len(self._devices) == 1 else tree_map_only(torch.Tensor, lambda each: each.to(device), values)


def _compile(forward: Any) -> Any:
    """Block by block, so that all of them, in every model of this shape, share one compilation."""
    # Deterministic, because choosing among reductions by timing them would change low bits between restarts.
    return torch.compile(forward, dynamic=False, fullgraph=True, options={"deterministic": True})
