"""Decides which attention a model gets, and whether its sequences can be packed, by trying them on the model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from activation_server.errors import one_line
from activation_server.models.attention import Visibility, causal_attention
from activation_server.models.comparison import ROUGH_TOLERANCE, SAMPLE_IDS, Reference, difference, token_errors
from activation_server.models.taps import first_input
from activation_server.models.token_batch import TokenBatch
from activation_server.models.weights import replaced

OURS = "activation_server"
_WATCHED = "activation_server_watched"

# What `causal_attention` implements, and what the model has used before the call or says again in its mask.
_KNOWN_ARGUMENTS = {"scaling", "softcap", "s_aux", "sliding_window", "position_ids", "position_embeddings"}
_COMPARED_QUERIES = 256
# Prefixes of the sample's two sequences in turn. They are short, so that most tokens are just after a boundary.
_PACKED_LENGTHS = [4, 2, 3, 2, 2]
_FAR_TOKENS = 8

_watchers: ContextVar[tuple[Callable[..., Any], Callable[..., None]]] = ContextVar("watchers")


@dataclass(frozen=True)
class AttentionChoice:
    """The attention that a model runs with, and what kept it from the server's."""

    name: str
    """`OURS`, "sdpa" or "eager"."""
    why_not_ours: str = ""
    visibilities: dict[Any, Visibility] = field(default_factory=dict)
    """For each attention module, if they run the server's."""

    @functools.cached_property
    def _distinct(self) -> set[Visibility]:
        return set(self.visibilities.values())

    def apply(self, model: Any) -> None:
        for module in model.modules():
            if hasattr(settings := vars(module).get("config"), "_attn_implementation"):
                settings._attn_implementation = self.name
        for module, visibility in self.visibilities.items():
            module.visibility = visibility

    def prepare(self, batch: TokenBatch, is_compiled: bool) -> None:
        for visibility in self._distinct:
            visibility.prepare(batch, is_compiled)


EAGER = AttentionChoice("eager")

Use = Callable[[AttentionChoice], None]
"""Makes the model's next forward passes run with that attention."""


class _Unfit(Exception):
    """Says why a model cannot have what is being tried."""


class _Stop(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _MaskRule:
    """Stands in for a mask that the model asks transformers for. A model that computes with its mask fails on it."""

    visible: Callable[..., torch.Tensor]
    local_size: int | None

    def __getitem__(self, index: Any) -> "_MaskRule":
        """Gemma 4 takes a slice that is the whole."""
        if any(not isinstance(each, slice) or each.start or each.stop is not None or each.step for each in index):
            raise _Unfit("its blocks take parts of their masks")
        return self


def register_attention() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    def mask_rule(mask_function: Any, local_size: int | None = None, **_: Any) -> _MaskRule:
        _watchers.get()[1](rule := _MaskRule(mask_function, local_size))
        return rule

    def unread_sdpa_mask(*args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        is_blank = getattr(attention_mask, "is_blank", False)
        return sdpa_mask(*args, attention_mask=None if is_blank else attention_mask, **kwargs)

    AttentionInterface.register(OURS, causal_attention)
    AttentionInterface.register(_WATCHED, lambda *args, **kwargs: _watchers.get()[0](*args, **kwargs))
    AttentionMaskInterface.register(_WATCHED, mask_rule)
    AttentionMaskInterface.register("sdpa", unread_sdpa_mask)


def blank_mask(ids: torch.Tensor, attention: str) -> torch.Tensor:
    """An `attention_mask` that hides nothing, for a model's own attention.

    With no mask, transformers waits for the GPU to look for packed sequences. With an unmarked one, SDPA's mask waits
    to look for padding.
    """
    mask: Any = torch.ones_like(ids, dtype=torch.bool if attention == "sdpa" else None)  # A cast would lose the mark.
    mask.is_blank = True
    return mask


def choose_attention(reference: Reference, use: Use, seq_len: int) -> AttentionChoice:
    """The fastest attention that gives the model's own values. The model is left running with it."""
    model = reference.model

    def verify(choice: AttentionChoice) -> AttentionChoice:
        use(choice)
        if (error := difference(reference.run(TokenBatch(SAMPLE_IDS)), reference.values)) > reference.tolerance:
            raise _Unfit(f"the values differ by {error:.1%}")
        return choice

    with _fault() as faults:
        return verify(AttentionChoice(OURS, "", _visibilities(reference, use, seq_len)))
    # SDPA ignores a soft cap, which a few tokens may not reach.
    if model._supports_sdpa and not getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        with _fault():
            return verify(AttentionChoice("sdpa", faults[0]))
    use(choice := AttentionChoice("eager", faults[0]))
    return choice


def why_not_packed(reference: Reference, use: Use, choice: AttentionChoice, blocks: list[Any], seq_len: int) -> str:
    """Empty if each packed sequence gets the values that it has alone."""
    if choice.name != OURS:
        return "only the server's attention keeps sequences apart"
    with _fault() as faults:
        _compare_packed(reference)
        _compare_far_along(reference, use, choice, blocks, seq_len)
    use(choice)
    return "".join(faults)


@contextlib.contextmanager
def _fault() -> Iterator[list[str]]:
    """Collects what goes wrong within it. A model's forward pass may raise anything."""
    faults: list[str] = []
    try:
        yield faults
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if _MaskRule.__name__ in str(error):
            faults.append("its blocks compute with their masks themselves")
        else:
            faults.append(str(error) if isinstance(error, _Unfit) else f"that fails ({one_line(error)[:200]})")


@contextlib.contextmanager
def _watching(attention: Callable[..., Any], on_mask: Callable[..., None] = lambda rule: None) -> Iterator[None]:
    """What a model that runs with `_WATCHED` calls for its attention, and tells of each mask that it asks for."""
    token = _watchers.set((attention, on_mask))
    try:
        yield
    finally:
        _watchers.reset(token)


def _visibilities(reference: Reference, use: Use, seq_len: int) -> dict[Any, Visibility]:
    """Watches what each attention module is given, and refuses whatever the server's attention does not implement."""
    given: dict[Any, tuple[_MaskRule, torch.device]] = {}
    rules: list[_MaskRule] = []
    full_rules: list[_MaskRule] = []

    def watch(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **arguments: Any) -> Any:
        for name, argument in arguments.items():
            is_idle = argument is None or (isinstance(argument, bool | int | float) and argument in (0, True))
            if not (name in _KNOWN_ARGUMENTS or is_idle) or (name == "is_causal" and argument is False):
                raise _Unfit(f"its attention takes {name}")
        if not isinstance(attention_mask, _MaskRule) or key.shape[2] != query.shape[2]:
            raise _Unfit("it builds masks or keys of its own")
        if given.setdefault(module, (attention_mask, query.device))[0] is not attention_mask:
            raise _Unfit("one attention module gets several masks")
        return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None

    def stop_at_the_last(rule: _MaskRule) -> None:
        full_rules.append(rule)
        if len(full_rules) == len(rules):
            raise _Stop

    use(AttentionChoice(_WATCHED))
    with _watching(watch, rules.append):
        reference.run(TokenBatch(SAMPLE_IDS))
    if not given:
        raise _Unfit("no block up to its hooks calls one of transformers' attention functions")
    # A model makes its masks before its blocks run, so those for a full row cost next to nothing.
    length = max(seq_len, SAMPLE_IDS.shape[1])
    with _watching(watch, stop_at_the_last), contextlib.suppress(_Stop):
        reference.forward(TokenBatch(np.resize(SAMPLE_IDS, (1, length))))
    in_full, first_device = (
        dict(zip(rules, full_rules, strict=True)),
        reference.model.get_input_embeddings().weight.device,
    )
    windows = {rule: _window(in_full[rule], length, first_device) for rule in {rule for rule, _ in given.values()}}
    shared = functools.cache(Visibility)
    return {module: shared(windows[rule], device) for module, (rule, device) in given.items()}


def _window(rule: _MaskRule, length: int, device: torch.device) -> int | None:
    """The sliding window, or None, with which the server's attention has the model's own mask at this length."""
    key, zero = torch.arange(length, device=device), torch.zeros((), dtype=torch.long, device=device)
    query = torch.linspace(0, length - 1, min(length, _COMPARED_QUERIES), device=device).round().long()[:, None]
    visible = rule.visible(zero, zero, query, key)
    for window in (rule.local_size, None):
        if (visible == ((key <= query) & (key > query - (window or length)))).all():
            return window
    raise _Unfit(f"at {length} tokens its mask is neither causal nor a sliding window")


def _compare_packed(reference: Reference) -> None:
    """In the second of two equal rows, the first sequence is NaN. However little of it leaks, the others show it."""

    def packed(rows: Any) -> list[Any]:
        return [rows[number % 2, :length] for number, length in enumerate(_PACKED_LENGTHS)]

    first, ids = _PACKED_LENGTHS[0], np.tile(np.concatenate(packed(SAMPLE_IDS)), (2, 1))

    def spoil(module: Any, inputs: Any, output: torch.Tensor) -> None:
        if output.shape[:2] == ids.shape:
            output[1, :first] = torch.nan

    with reference.model.get_input_embeddings().register_forward_hook(spoil):
        found = reference.run(TokenBatch(ids, [_PACKED_LENGTHS] * 2, is_packed=True))
    if any((site[0, first:].isfinite() & ~site[1, first:].isfinite()).any() for site in found):
        raise _Unfit("its layers carry one sequence's state into the next")
    expected = [torch.cat(packed(site))[first:] for site in reference.values]
    if (error := difference([site[0, first:] for site in found], expected)) > reference.tolerance:
        raise _Unfit(f"a packed sequence differs by {error:.1%} from the same one alone")


def _compare_far_along(
    reference: Reference, use: Use, choice: AttentionChoice, blocks: list[Any], seq_len: int
) -> None:
    """Llama 4 scales a query by its place in the row, but only thousands of tokens along.

    So a sequence must also give the same queries, keys and values at the end of a full row. To keep that cheap, one
    block of each kind runs, as far as its attention, and every block hands its input on.
    """
    kinds = {}
    for block in reversed(blocks):
        for module in filter(choice.visibilities.__contains__, block.modules()):
            plain = {name: each for name, each in vars(module).items() if isinstance(each, bool | int | float | str)}
            kinds[type(module), choice.visibilities[module].window, str(plain | {"layer_idx": 0})] = block
    last, count = max(kinds.values(), key=blocks.index), min(_FAR_TOKENS, seq_len)
    returned: dict[Any, Any] = {}
    seen: list[torch.Tensor] = []

    def watch(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        seen.extend(part[0, :, -count:].transpose(0, 1).flatten(1).clone() for part in (query, key, value))
        raise _Stop

    def skipping(block: Any) -> Any:
        def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
            if block in kinds.values():
                with contextlib.suppress(_Stop):
                    original(*args, **kwargs)
            if block is last:
                raise _Stop
            hidden = first_input(args, kwargs)
            return (hidden, *returned[block][1:]) if isinstance(returned[block], tuple | list) else hidden

        return replaced(block, forward)

    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(lambda block, _, output: returned.update({block: output})))
        reference.forward(TokenBatch(SAMPLE_IDS[:1, :2]))
    use(replace(choice, name=_WATCHED))
    with contextlib.ExitStack() as stack, _watching(watch):
        for block in blocks:
            stack.enter_context(skipping(block))
        for lengths in ([count], [*[1] * (seq_len - count), count]):
            ids = np.concatenate([SAMPLE_IDS[0, :length] for length in lengths])[None]
            with contextlib.suppress(_Stop):
                reference.forward(TokenBatch(ids, [lengths], is_packed=True))
    alone, far_along = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    if any((token_errors(*pair) > ROUGH_TOLERANCE).any() for pair in zip(far_along, alone, strict=True)):
        raise _Unfit("its attention depends on a token's place in the row")
