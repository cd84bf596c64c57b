"""Copies modules' inputs and outputs during a forward pass, which then ends. Or changes one, and lets it go on."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from activation_server.errors import InputError


@dataclass(frozen=True)
class Target:
    """Where in a Hugging Face model a hook's values are."""

    path: str
    is_input: bool
    convert: Callable[[Any, torch.Tensor], torch.Tensor] | None = None
    """Makes the values from the module and its tensor, where no module has them as they are."""
    is_residual: bool = False
    """The block adds this same tensor to the module's branch, so a splice must reach both."""
    is_before_gain: bool = False
    """The values are a norm's input, normalized. Otherwise `convert` gives a view."""
    scale: float = 1.0
    """What the block multiplies the module's output by, before it adds that to the residual stream."""
    plus: str | None = None
    """The path of an earlier module, whose output the block adds to this one's."""
    only_for: str | None = None
    """The module is a norm that two branches share. A splice reaches only the branch at this path."""


Change = Callable[[torch.Tensor], torch.Tensor]
"""From a hook's [batch, length, width] to what replaces it."""


class _Done(Exception):
    pass


class _Tap:
    """Replaces a module's `forward`. With PyTorch's hooks, blocks could not share one compilation."""

    def __init__(self, module: Any, target: Target, stop_if_done: Callable[[], None]) -> None:
        self.module, self.target = module, target
        self.value: torch.Tensor | None = None
        self.is_wanted = True
        self.change: Callable[[torch.Tensor], torch.Tensor] | None = None
        self.branch: _Tap | None = None
        """At the input of `target.only_for`."""
        self.term: torch.Tensor | None = None
        """The output of `target.plus`, from when it returns until this module does."""
        self._stop_if_done = stop_if_done
        inner, is_input = module.forward, target.is_input

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.change is not None:
                return self._splice(inner, args, kwargs)
            if is_input:
                self._keep(first_input(args, kwargs))
            output = inner(*args, **kwargs)
            if not is_input:
                self._keep(output)
            return output

        module.forward = forward

    def take_term_from(self, module: Any) -> None:
        inner = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            output = inner(*args, **kwargs)
            self.term = first_activations(output)
            return output

        module.forward = forward

    def _splice(self, inner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Only the first call of the module is changed, as only the first is read."""
        (change, self.change), target = (self.change, None), self.target
        given = first_input(args, kwargs) if target.is_input else inner(*args, **kwargs)
        old = first_activations(given)
        assert change is not None and old is not None
        new = old if target.is_residual else old.clone()
        values = target.convert(self.module, new) if target.convert else new
        term = 0 if self.term is None else self.term.view_as(values)
        values.copy_(change((values + term) * target.scale) / target.scale - term)
        if self.branch:
            self.branch.change = lambda _: inner(new)
            return inner(*args, **kwargs)
        if target.is_before_gain:
            return _with_gain(inner, values, old.dtype)

        def swapped(structure: Any) -> Any:
            return tree_map_only(torch.Tensor, lambda each: new if each is old else each, structure)

        return inner(*swapped(args), **swapped(kwargs)) if target.is_input else swapped(given)

    def _keep(self, values: Any) -> None:
        if self.is_wanted and self.value is None and (tensor := first_activations(values)) is not None:
            # A copy, because later code may change it in place.
            self.value = tensor.clone() if self.term is None else tensor + self.term.view_as(tensor)
            if not torch.compiler.is_compiling():
                self._stop_if_done()


def _with_gain(norm: Any, normalized: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each kind of norm stores its gain in its own way, but all leave a vector of alternating 1 and -1 as it is."""
    signs = torch.ones(normalized.shape[-1], dtype=dtype, device=normalized.device)
    signs[::2] = -1
    bias = norm(torch.zeros_like(signs)).float()
    return (normalized * (norm(1024 * signs).float() - bias) * signs + bias).to(dtype)


def first_input(args: Iterable[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    return first_activations([*args, kwargs.get("hidden_states"), *kwargs.values()])


def first_activations(values: Any) -> torch.Tensor | None:
    if isinstance(values, torch.Tensor):
        return values if values.is_floating_point() else None
    if isinstance(values, (dict, list, tuple)):
        for each in values.values() if isinstance(values, dict) else values:
            if (tensor := first_activations(each)) is not None:
                return tensor
    return None


class Taps:
    """The taps of one model, by hook name."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._taps: dict[str, _Tap] = {}
        self._wanted: list[str] = []

    def attach(self, model: Any, targets: Mapping[str, Target]) -> None:
        for name, target in targets.items():
            self._taps[name] = _Tap(model.get_submodule(target.path), target, self.stop_if_done)
            if target.plus:
                self._taps[name].take_term_from(model.get_submodule(target.plus))
            if path := target.only_for:
                branch = self._taps[name].branch = _Tap(model.get_submodule(path), Target(path, True), lambda: None)
                branch.is_wanted = False

    @contextlib.contextmanager
    def attached(self, model: Any, targets: Mapping[str, Target]) -> Iterator[None]:
        """Like `attach`, and then gives every module its own `forward` back."""
        before = {module: vars(module).get("forward") for module in model.modules()}
        self.attach(model, targets)
        try:
            yield
        finally:
            for module, forward in before.items():
                vars(module).pop("forward", None)
                if forward:
                    module.forward = forward

    def stop_if_done(self) -> None:
        """A compiled block cannot stop halfway, so call this after each."""
        if self._wanted and all(self._taps[name].value is not None for name in self._wanted):
            raise _Done

    def read(self, model: Any, names: Iterable[str], input_ids: torch.Tensor, **inputs: Any) -> list[torch.Tensor]:
        """Runs the model as far as these hooks, and returns [batch, length, width] for each."""
        self._wanted = list(names)
        try:
            with contextlib.suppress(_Done):
                model(input_ids=input_ids, use_cache=False, **inputs)
            return [self._rows(name, *input_ids.shape) for name in self._wanted]
        finally:
            for tap in self._taps.values():
                tap.value = tap.term = None

    @contextlib.contextmanager
    def splicing(self, name: str, change: Change | None, batch: int, length: int) -> Iterator[None]:
        """Within this, a forward pass is whole, and that hook's values are changed."""

        def reshaped(values: torch.Tensor) -> torch.Tensor:
            assert change is not None
            if values.ndim > 2 and len(values) != batch:
                raise InputError(f"hook_point {name!r} is the same for every sequence, so it cannot be spliced.")
            return change(values.reshape(batch, length, -1)).view(values.shape)

        self._wanted, self._taps[name].change = [], change and reshaped
        try:
            for tap in self._taps.values():
                tap.is_wanted = False
            yield
        finally:
            for tap in self._taps.values():
                tap.is_wanted, tap.change, tap.term = True, None, None

    def _rows(self, name: str, batch: int, length: int) -> torch.Tensor:
        tap = self._taps[name]
        if (values := tap.value) is None:
            raise InputError(
                f"hook_point {name!r} gets no activations in a plain forward pass of {self._label}. "
                "Name a module inside it, or the one around it."
            )
        if tap.target.convert:
            values = tap.target.convert(tap.module, values)
        if tap.target.scale != 1:
            values = values * tap.target.scale
        if values.ndim == 2 and len(values) == batch * length:  # Mixtures of experts flatten the tokens.
            return values.unflatten(0, (batch, length))
        if values.ndim >= 3 and len(values) in (1, batch) and values.shape[1] == length:
            return values.flatten(2).expand(batch, -1, -1)
        raise InputError(
            f"hook_point {name!r} is not of shape [batch, pos, width]: for {batch} sequences of {length} tokens, "
            f"{self._label} gives {list(values.shape)}. Name a module that has one vector for each token."
        )
