"""The fast path: the Hugging Face model, run only as far as its deepest hook."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from activation_server.config import Config
from activation_server.errors import InputError, one_line
from activation_server.models.adapters import Adapters, is_plain_lora
from activation_server.models.attention_choice import (
    EAGER,
    OURS,
    AttentionChoice,
    blank_mask,
    choose_attention,
    register_attention,
    why_not_packed,
)
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.comparison import Forward, Reference, check_causal, check_sums, difference
from activation_server.models.cpu_matmul import fast_matmul, prefer_onednn
from activation_server.models.cut import Cut
from activation_server.models.quantization import stays_quantized
from activation_server.models.taps import Change, Taps
from activation_server.models.token_batch import TokenBatch
from activation_server.models.weights import is_under, load_model, replaced

log = logging.getLogger(__name__)

_MOST_VARIANTS = 64  # A block compiles once for each adapter, device, kind of attention and set of hooks inside it.
_COMPILED_TOLERANCE = 0.1  # It is for a wrong mask or kernel, and leaves room for rounding in 16 bits.


class _ReachedHead(Exception):
    """Carries the head's input out of a forward pass, before any logits are made."""


class CutModel:
    """One copy of a base model, for all the checkpoints that differ from it only by an adapter or their hooks.

    The modules past the cut stay in place without their weights, so the model computes exactly as if it were whole.
    """

    def __init__(self, config: Config, checkpoints: list[Checkpoint], cut: Cut, devices: list[torch.device]) -> None:
        register_attention()
        self.device, self.dtype = devices[0], getattr(torch, config.dtype)
        self._label, self._cut = checkpoints[0].label, cut
        places, _ = cut.divide(devices)
        self._is_divided = len({self.device, *places.values()}) > 1
        # An adapter may target modules past the cut. A plain LoRA needs no values in blocks, but may replace the head.
        # What is read only for an adapter's sake stays on the host, until `Adapters` drops it.
        unread = cut.unused
        if adapted := [checkpoint for checkpoint in checkpoints if checkpoint.adapter]:
            unread = cut.unused & set(cut.blocks) if all(map(is_plain_lora, adapted)) else frozenset()
        everywhere = {"": self.device, **places}
        self._model = load_model(checkpoints[0], self.dtype, everywhere, cut.kept_blocks, cut.unused, unread)
        prefer_onednn(self._model)
        self._adapters = Adapters(self._model, checkpoints, cut.unused, self.dtype)

        self._taps = Taps(self._label)
        self._blocks = [self._model.get_submodule(path) for path in places]
        self._recurrent = {block for block in self._blocks if _is_recurrent(block, self._model)}
        self.is_compiled = False
        self._has_run: set[tuple[str, bool]] = set()
        self._one_tokens_output: Any = None
        for block, (path, device) in zip(self._blocks, places.items(), strict=True):
            self._wrap_block(block, device, is_last=path == cut.blocks[-1])

        self._attention = EAGER
        self._adapters.switch_to(checkpoints[0])
        is_float32 = self.dtype == torch.float32 and not stays_quantized(checkpoints[0])
        with torch.no_grad(), fast_matmul(self.device, self.dtype):
            if cut.sums:
                check_sums(self._label, self._model, cut.sums, is_float32)
            self._taps.attach(self._model, cut.targets)
            self._choose_attention(config, is_float32)
        self.can_pack = not self._why_not_packed
        self._why_not_compiled = self._obstacle_to_compiling(config, devices)
        self.is_compiled = not self._why_not_compiled

    @property
    def summary(self) -> str:
        """What the model got, and why not more."""
        kept, attention = len(self._blocks), self._attention
        where = f"cut after {kept} of its {len(self._cut.blocks)} blocks" if self._cut.blocks else "cut at its hooks"
        if attention.name == OURS:
            how = "the server's attention"
        elif any(map(_has_attention, self._blocks or [self._model])):
            how = f"its own {attention.name} attention and not the server's, because {attention.why_not_ours}"
        else:
            how = "no attention"
        compiled = f"not compiled, because {self._why_not_compiled}" if self._why_not_compiled else "compiled"
        if self._recurrent and not self._why_not_compiled:
            compiled += f" but for {len(self._recurrent)} recurrent blocks"
        packed = f"cannot be packed, because {self._why_not_packed}" if self._why_not_packed else "can be packed"
        return "; ".join((where, how, compiled, packed))

    def run(self, checkpoint: Checkpoint, batch: TokenBatch) -> list[torch.Tensor]:
        """[rows, length, width] for each hook. A packed batch needs `can_pack`."""
        self._adapters.switch_to(checkpoint)
        hooks, variant = [hook.name for hook in checkpoint.hooks], (checkpoint.identity, batch.is_packed)
        try:
            found = self._read(hooks, batch)
            if self.is_compiled and variant not in self._has_run:
                self._compare_with_eager(hooks, batch, found)
        except Exception as error:
            if not self.is_compiled or variant in self._has_run or isinstance(error, torch.OutOfMemoryError):
                raise
            self.is_compiled = False
            found = self._read(hooks, batch)  # If this fails too, compiling is not to blame.
            cause = one_line(error)
            lacks_tools = any(
                word in cause for word in ("C compiler", "C++ compiler", "Python.h", "CalledProcessError")
            )
            remedy = " Compiling needs a C and C++ compiler, and Python's headers." if lacks_tools else ""
            log.warning(
                "%s cannot be compiled, so it runs eagerly, which is slower.%s The cause: %.300s",
                *(self._label, remedy, cause),
            )
        if self.is_compiled:
            self._has_run.add(variant)
        return found

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For shapes that come once, each of which would be compiled anew."""
        was_compiled, self.is_compiled = self.is_compiled, False
        try:
            yield
        finally:
            self.is_compiled = was_compiled

    def final_states(self, checkpoint: Checkpoint, hook: str, batch: TokenBatch, change: Change | None) -> torch.Tensor:
        """[rows, length, d_model]: what the head gets, with that hook's values changed. The model must be whole."""
        with self._evaluating(checkpoint):
            return self._until_head(hook, batch, change)

    def logits(self, checkpoint: Checkpoint, states: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary]. They come through the model's own forward pass, which may cap or scale them.

        That pass is of one token, whose state is replaced at the head. So its decoder runs only the first time.
        """
        children = (each for name, each in self._model.named_children() if is_under("".join(self._cut.blocks), [name]))
        decoder = next((each for each in children if not isinstance(each, torch.nn.ModuleList)), torch.nn.Identity())

        def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
            if self._one_tokens_output is None:
                self._one_tokens_output = original(*args, **kwargs)
            return self._one_tokens_output

        with (
            self._evaluating(checkpoint),
            self._taps.splicing(checkpoint.hooks[0].name, None, 1, 1),
            replaced(decoder, forward),
            self._model.get_output_embeddings().register_forward_pre_hook(lambda module, inputs: states[None]),
        ):
            return self._model(**self._inputs(TokenBatch(np.array([[3]]))), use_cache=False).logits[0]

    def _choose_attention(self, config: Config, is_float32: bool) -> None:
        """The later blocks get a choice of their own, so that `evaluation` cannot change the stream's values."""

        def reference_for(forward: Forward) -> Reference:
            self._use(EAGER)
            return Reference(self._model, forward, is_float32)

        if config.evaluation:
            whole = reference_for(lambda batch: [self._until_head(next(iter(self._cut.targets)), batch, None)])
            self._whole_attention = choose_attention(whole, self._use, config.seq_len)
        reference = reference_for(lambda batch: self._read(list(self._cut.targets), batch))
        check_causal(self._label, reference.values)
        choice = choose_attention(reference, self._use, config.seq_len)
        self._why_not_packed = why_not_packed(reference, self._use, choice, self._blocks, config.seq_len)
        self.rounding_error = reference.rounding_error(config.seq_len) if config.may_widen else 0.0

    def _obstacle_to_compiling(self, config: Config, devices: list[torch.device]) -> str:
        if config.compile is False:
            return "compile = false"
        if not config.compile and any(device.type != "cuda" for device in devices):
            return "only a GPU compiles without compile = true"
        if len(self._recurrent) == len(self._blocks):
            return "its blocks are recurrent" if self._blocks else "no block runs"
        return ""

    def _use(self, attention: AttentionChoice) -> None:
        self._attention = attention
        attention.apply(self._model)

    @contextlib.contextmanager
    def _evaluating(self, checkpoint: Checkpoint) -> Iterator[None]:
        self._adapters.switch_to(checkpoint)
        usual = self._attention
        self._use(self._whole_attention)
        try:
            with self.uncompiled():
                yield
        finally:
            self._use(usual)

    def _inputs(self, batch: TokenBatch) -> dict[str, torch.Tensor]:
        """The arguments of a forward pass. The attention is told of the batch too."""
        self._attention.prepare(batch, self.is_compiled)
        inputs = {"input_ids": batch.upload(batch.ids, self.device)}
        if batch.is_packed:
            inputs["position_ids"] = batch.upload(batch.positions, self.device)
        if self._attention.name in ("sdpa", "eager") and not self._recurrent:  # Recurrent layers wait to read a mask.
            inputs["attention_mask"] = blank_mask(inputs["input_ids"], self._attention.name)
        return inputs

    def _read(self, hooks: list[str], batch: TokenBatch) -> list[torch.Tensor]:
        if self.is_compiled:
            torch._dynamo.config.recompile_limit = _MOST_VARIANTS  # Each thread has its own.
        return self._taps.read(self._model, hooks, **self._inputs(batch))

    def _compare_with_eager(self, hooks: list[str], batch: TokenBatch, found: list[torch.Tensor]) -> None:
        """The checks at the start ran eagerly, so compiled values must match those, in the batch's fullest row."""
        tokens, row = max((sum(lengths), row) for row, lengths in enumerate(batch.lengths))
        alone = TokenBatch(batch.ids[row : row + 1], [batch.lengths[row]], batch.is_packed, batch.upload)
        with self.uncompiled():
            expected = [site[0, :tokens] for site in self._read(hooks, alone)]
        # A wrong mask or kernel may spoil only some tokens. So may rounding, but only through a choice of experts.
        quantile = 0.5 if any(map(_has_experts, self._blocks)) else 0.9
        if (error := difference([site[row, :tokens] for site in found], expected, quantile)) > _COMPILED_TOLERANCE:
            raise ArithmeticError(f"its compiled blocks give values that are {error:.0%} off")

    def _until_head(self, hook: str, batch: TokenBatch, change: Change | None) -> torch.Tensor:
        def stop(module: Any, inputs: tuple[torch.Tensor]) -> None:
            raise _ReachedHead(inputs[0])

        if (head := self._model.get_output_embeddings()) is not None:
            with self._taps.splicing(hook, change, *batch.ids.shape), head.register_forward_pre_hook(stop):
                try:
                    self._model(**self._inputs(batch), use_cache=False)
                except _ReachedHead as reached:
                    return reached.args[0]
        raise InputError(
            f"{self._label} does not call its head as a module, so it cannot be evaluated. Set evaluation = false."
        )

    def _wrap_block(self, block: Any, device: torch.device, is_last: bool) -> None:
        eager, compiled, can_compile = block.forward, None, block not in self._recurrent

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal compiled
            run = eager
            if self.is_compiled and can_compile:
                run = compiled = compiled or _compile(eager)
            args, kwargs = self._move((args, kwargs), device)
            output = run(*args, **kwargs)
            self._taps.stop_if_done()
            return self._move(output, self.device) if is_last else output

        block.forward = forward

    def _move(self, values: Any, device: torch.device) -> Any:
        """Tensors have a `to`, and so do the keys and values that Gemma 4's blocks share."""
        if not self._is_divided:
            return values
        return tree_map(lambda each: each.to(device) if hasattr(each, "to") else each, values)


def _has_attention(module: Any) -> bool:
    return any("Attention" in type(each).__name__ for each in module.modules())


def _has_experts(block: Any) -> bool:
    return any("expert" in name for name, _ in block.named_modules())


def _is_recurrent(block: Any, model: Any) -> bool:
    """Such a block loops over its tokens in Python, and a compiler would unroll the loop for minutes."""
    has_convolution = any(isinstance(each, torch.nn.Conv1d) for each in block.modules())
    return has_convolution or (
        model._is_stateful and not model._supports_sdpa and not model._supports_attention_backend
    )


def _compile(forward: Any) -> Any:
    """Block by block, so that all of them, in every model of this shape, share one compilation."""
    # Deterministic, because choosing among reductions by timing them would change low bits between restarts.
    return torch.compile(forward, dynamic=False, fullgraph=True, options={"deterministic": True})
