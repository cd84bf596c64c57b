"""Finds the attention and the MLP of any block, by what flows through its modules and not by their names.

The model runs without its weights, and each module that has weights returns random values instead. A module is the
attention's output only if the block's input plus that output is another module's input, and so on. With random values,
such an equation holds only if the block really computes it.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from activation_server.models.taps import first_activations, first_input
from activation_server.models.weightless import PROBE_SHAPE, zero_weights

_COMPARED_ELEMENTS = 128
_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Values:
    """Enough of a tensor to tell it from others."""

    size: int
    last: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> "Values":
        if tensor is None:
            return cls(0, torch.zeros(0))
        return cls(tensor.numel(), tensor.flatten()[-_COMPARED_ELEMENTS:].to(torch.float64, copy=True))

    def equals(self, other: "Values") -> bool:
        return self.size == other.size and bool(self.last.any()) and torch.equal(self.last, other.last)

    def as_sum(self, *terms: "Values") -> list[float] | None:
        """The factors with which the terms add up to these values, if there are such, and none is 0."""
        if any(term.size != self.size for term in terms):
            return None
        columns = torch.stack([term.last for term in terms], 1)
        if not (columns.isfinite().all() and self.last.isfinite().all()):
            return None
        factors = torch.linalg.lstsq(columns, self.last[:, None]).solution[:, 0]
        if (columns @ factors - self.last).norm() > _TOLERANCE * self.last.norm() or factors.abs().min() < _TOLERANCE:
            return None
        return [1.0 if abs(factor - 1) < _TOLERANCE else float(f"{factor:.5g}") for factor in factors.tolist()]


@dataclass(eq=False)
class Call:
    """The first call of one module. `start` and `end` count the calls and returns before it."""

    path: str
    module: Any
    start: int
    input: Values
    end: int = -1
    output: Values = field(default_factory=lambda: Values.of(None))

    @property
    def is_leaf(self) -> bool:
        return next(self.module.children(), None) is None

    @property
    def is_norm(self) -> bool:
        return "Norm" in type(self.module).__name__ and self.is_leaf

    @property
    def is_attention(self) -> bool:
        return "Attention" in type(self.module).__name__

    def contains(self, other: "Call") -> bool:
        return self.start < other.start and other.end < self.end


@dataclass(frozen=True)
class Branch:
    """One of the two things that a block adds to the residual stream: its attention, or its MLP."""

    last: Call
    """The module whose output is added, times `scale`."""
    scale: float
    first: Call | None
    """The module that reads the residual stream: a norm, or else `body`."""
    body: Call | None
    """The attention or the MLP itself. None where no one module holds all of its layers."""
    inside: list[Call]
    """The calls within `body`."""
    beside: Call | None = None
    """An earlier module whose output is added too: experts, where `last` is an MLP that all tokens share."""


@dataclass(frozen=True)
class Structure:
    """The two branches of a block. In a parallel block, both read the block's input."""

    attention: Branch
    mlp: Branch
    is_parallel: bool
    next_step: Call | None = None
    """The module that reads the last sum, if the block goes on to add something else."""


class _Traced(Exception):
    pass


def find_structures(model: Any, blocks: Collection[str]) -> dict[str, Structure]:
    """By path, for those of the blocks that are an attention and an MLP. `model` is on the meta device."""
    calls = _trace(model, blocks)
    found = {}
    for block in (call for call in calls if call.path in blocks):
        inside = [call for call in calls if block.contains(call)]
        if _may_hide_a_term(block, inside):
            continue
        if structure := _sequential(block, inside) or _parallel(block, inside):
            found[block.path] = structure
    return found


def _trace(model: Any, blocks: Collection[str]) -> list[Call]:
    """In the order of their starts. Later calls of a module are left out, as a hook reads only the first."""
    generator, clock = torch.Generator().manual_seed(0), itertools.count()
    paths = {module: path for path, module in model.named_modules()}
    calls: dict[Any, Call] = {}
    waiting = set(blocks)

    def before(module: Any, args: Any, kwargs: Any) -> None:
        if module not in calls:
            given = first_input(args, kwargs)
            if given is not None and paths[module] in blocks:
                given.normal_(generator=generator)
            calls[module] = Call(paths[module], module, next(clock), Values.of(given))

    def after(module: Any, args: Any, output: Any) -> Any:
        call = calls[module]
        is_dense = torch.is_tensor(output) and output.is_floating_point()
        if is_dense and _needs_random_output(module, call.input.equals(Values.of(output))):
            output = torch.randn(output.shape, dtype=output.dtype, generator=generator)
        if call.end < 0:
            call.end, call.output = next(clock), Values.of(first_activations(output))
        waiting.discard(call.path)
        if not waiting:
            raise _Traced
        return output

    with zero_weights(model), contextlib.ExitStack() as stack, contextlib.suppress(_Traced):
        for module in paths:
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(after))
        for tensor in (each for path in blocks for each in _own_tensors(model.get_submodule(path))):
            tensor.uniform_(0.5, 0.9, generator=generator)
        model(input_ids=torch.full(PROBE_SHAPE, 3), use_cache=False)
    return [call for call in calls.values() if call.end >= 0]


def _needs_random_output(module: Any, returned_its_input: bool) -> bool:
    """A module that holds its weights itself. Or one whose weights, being zeros, have made it look like no step."""
    own, every = (len(list(module.parameters(recurse))) for recurse in (False, True))
    return every > 0 and (own == every or returned_its_input)


def _own_tensors(block: Any) -> list[torch.Tensor]:
    """Learned scales that are in no module of their own, such as the one on the output of Gemma 4's blocks."""
    tensors = *block.parameters(recurse=False), *block.buffers(recurse=False)
    return [tensor for tensor in tensors if tensor.ndim < 2 and tensor.is_floating_point()]


def _may_hide_a_term(block: Call, calls: list[Call]) -> bool:
    """Whether some part of the block got no random values. It would add zeros, and so be missing from a sum."""
    parts = (call.output for call in calls if call.path.rpartition(".")[0] == block.path)
    has_matrices = any(weight.ndim > 1 for weight in block.module.parameters(recurse=False))
    return has_matrices or any(part.size == block.input.size and not part.last.any() for part in parts)


def _sequential(block: Call, calls: list[Call]) -> Structure | None:
    outputs = _outputs(block, calls)
    for reader in (call for call in calls if call.input.size == block.input.size):
        for attention in (call for call in outputs if call.end < reader.start):
            scales = _added(block, reader.input, block.input, attention.output)
            if scales and (found := _mlp_after(block, reader, calls)):
                mlp, next_step = found
                return Structure(_branch(attention, scales[0], block.input, calls), mlp, False, next_step)
    return None


def _mlp_after(block: Call, reader: Call, calls: list[Call]) -> tuple[Branch, Call | None] | None:
    """The MLP and the block's next step. `reader` gets the residual stream after the attention has added to it."""
    outputs = sorted((call for call in _outputs(block, calls) if call.start >= reader.start), key=lambda call: call.end)
    if any(call.is_attention and call.start >= reader.start for call in calls):
        return None
    for terms in (*itertools.combinations(outputs, 1), *itertools.combinations(outputs, 2)):
        for next_step in (None, *(call for call in calls if call.start > terms[-1].end)):
            total = next_step.input if next_step else block.output
            scales = _added(block, total, reader.input, *(term.output for term in terms))
            if scales and len(set(scales)) == 1:
                branch = _branch(terms[-1], scales[0], reader.input, calls)
                return replace(branch, beside=terms[0], body=None, inside=[]) if len(terms) == 2 else branch, next_step
    return None


def _parallel(block: Call, calls: list[Call]) -> Structure | None:
    for pair in itertools.combinations(_outputs(block, calls), 2):
        if scales := _added(block, block.output, block.input, *(call.output for call in pair)):
            branches = [_branch(call, scale, block.input, calls) for call, scale in zip(pair, scales, strict=True)]
            is_attention = [bool(each.body and each.body.is_attention) for each in branches]
            if sum(is_attention) == 1:
                return Structure(branches[is_attention[1]], branches[is_attention[0]], is_parallel=True)
    return None


def _added(block: Call, total: Values, residual: Values, *terms: Values) -> list[float] | None:
    """The terms' multipliers, if `total` is the residual stream plus the terms.

    A multiplier must be a constant. So a block with learned scales may have none, and may scale its output instead.
    """
    if not (factors := total.as_sum(residual, *terms)):
        return None
    if not _own_tensors(block.module):
        return factors[1:] if factors[0] == 1 else None
    is_even = max(factors) - min(factors) < _TOLERANCE
    return [1.0] * len(terms) if is_even and (factors[0] == 1 or total is block.output) else None


def _outputs(block: Call, calls: list[Call]) -> list[Call]:
    """One call for each different output that is as large as the residual stream: the outermost that returns it."""
    found: list[Call] = []
    for call in sorted(calls, key=lambda call: (call.path.count("."), call.end)):
        if call.output.size == block.input.size and not any(call.output.equals(each.output) for each in found):
            found.append(call)
    return found


def _branch(last: Call, scale: float, residual: Values, calls: list[Call]) -> Branch:
    """Follows the branch from the modules that read the residual stream, forwards to its last."""
    readers = [call for call in calls if call.start <= last.start and call.input.equals(residual)]
    norms = [call for call in readers if call.is_norm]
    body = next(_bodies(last, [residual, *(norm.output for norm in norms)], calls), None)
    if body and (norm := next((norm for norm in norms if norm.output.equals(body.input)), None)):
        first: Call | None = norm
    else:
        first = body or next(iter(norms), None)
    return Branch(last, scale, first, body, [call for call in calls if body and body.contains(call)])


def _bodies(last: Call, inputs: list[Values], calls: list[Call]) -> Iterator[Call]:
    """The modules that could be a branch's attention or MLP, the likeliest first."""
    fed = [call for call in calls if not call.is_leaf and any(call.input.equals(each) for each in inputs)]
    yield from (call for call in reversed(fed) if call is last or call.contains(last))
    yield from (call for call in fed if call.end < last.start and call.output.equals(last.input))
    yield from (call for call in fed if call.end < last.start)
