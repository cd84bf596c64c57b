"""Copies modules' inputs and outputs during a forward pass, and ends the pass once it has them all."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from activation_server.errors import InputError


@dataclass(frozen=True)
class Target:
    """Where in a Hugging Face model a hook's values are."""

    path: str
    is_input: bool
    convert: Callable[[Any, torch.Tensor], torch.Tensor] | None = None
    """Makes the values from the module and its tensor, where no module has them as they are."""


class _Done(Exception):
    pass


class _Tap:
    """Replaces a module's `forward`. With PyTorch's hooks, blocks could not share one compilation."""

    def __init__(self, module: Any, target: Target, stop_if_done: Callable[[], None]) -> None:
        self.module, self.target = module, target
        self.value: torch.Tensor | None = None
        self._stop_if_done = stop_if_done
        inner, is_input = module.forward, target.is_input

        def forward(*args: Any, **kwargs: Any) -> Any:
            if is_input:
                self._keep([*args, kwargs.get("hidden_states"), *kwargs.values()])
            output = inner(*args, **kwargs)
            if not is_input:
                self._keep(output)
            return output

        module.forward = forward

    def _keep(self, values: Any) -> None:
        if self.value is None and (tensor := _first_activations(values)) is not None:
            self.value = tensor.clone()  # Later code may change it in place.
            if not torch.compiler.is_compiling():
                self._stop_if_done()


def _first_activations(values: Any) -> torch.Tensor | None:
    if isinstance(values, torch.Tensor):
        return values if values.is_floating_point() else None
    if isinstance(values, (dict, list, tuple)):
        for each in values.values() if isinstance(values, dict) else values:
            if (tensor := _first_activations(each)) is not None:
                return tensor
    return None


class Taps:
    def __init__(self, label: str) -> None:
        self._label = label
        self._taps: dict[str, _Tap] = {}
        self._wanted: list[str] = []

    def attach(self, model: Any, targets: Mapping[str, Target]) -> None:
        for name, target in targets.items():
            self._taps[name] = _Tap(model.get_submodule(target.path), target, self.stop_if_done)

    def stop_if_done(self) -> None:
        """A compiled block cannot stop halfway, so call this after each."""
        if all(self._taps[name].value is not None for name in self._wanted):
            raise _Done

    def read(self, model: Any, names: Iterable[str], ids: torch.Tensor, **inputs: Any) -> list[torch.Tensor]:
        """Runs the model as far as these hooks, and returns [batch, length, width] for each."""
        self._wanted = list(names)
        try:
            with contextlib.suppress(_Done):
                model(input_ids=ids, use_cache=False, **inputs)
            return [self._rows(name, *ids.shape) for name in self._wanted]
        finally:
            for tap in self._taps.values():
                tap.value = None

    def _rows(self, name: str, batch: int, length: int) -> torch.Tensor:
        tap = self._taps[name]
        if (values := tap.value) is None:
            raise InputError(
                f"hook_point {name!r} gets no activations in a plain forward pass of {self._label}. "
                "Name a module inside it, or the one around it."
            )
        if tap.target.convert:
            values = tap.target.convert(tap.module, values)
        if values.ndim == 2 and len(values) == batch * length:  # Mixtures of experts flatten the tokens.
            return values.unflatten(0, (batch, length))
        if values.ndim >= 3 and len(values) in (1, batch) and values.shape[1] == length:
            return values.flatten(2).expand(batch, -1, -1)
        raise InputError(
            f"hook_point {name!r} is not of shape [batch, pos, width]: for {batch} sequences of {length} tokens, "
            f"{self._label} gives {list(values.shape)}. Name a module that has one vector for each token."
        )
