"""Finds a model's blocks, its hooks and the parts that they do not need, without any weights."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from activation_server.errors import InputError
from activation_server.models.aliases import BLOCK_ENDS, aliases_by_norm, block_aliases, block_sums
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.hooks import Hook
from activation_server.models.structure import Structure, find_structures
from activation_server.models.taps import Taps, Target
from activation_server.models.weightless import PROBE_SHAPE, zero_weights
from activation_server.models.weights import empty_model, failure_explained, is_under


@dataclass(frozen=True)
class Cut:
    """Where a model's hooks are, and which of its modules they do not need."""

    targets: dict[str, Target]
    widths: dict[str, int]
    """Both are by hook name."""
    blocks: list[str]
    """The path of every block."""
    unused: frozenset[str]
    """The paths of the later blocks, the head and any vision or audio model."""
    sizes: dict[str, int]
    """The bytes of each weight, by its name."""
    sums: frozenset[tuple[Target, ...]]
    """The `block_sums` that the hooks rest on. They are checked again with the real weights."""

    @property
    def kept_blocks(self) -> list[str]:
        return [path for path in self.blocks if path not in self.unused]

    def union(self, other: "Cut") -> "Cut":
        """For the hooks of both, in one model."""
        targets, widths = self.targets | other.targets, self.widths | other.widths
        return replace(
            self, targets=targets, widths=widths, unused=self.unused & other.unused, sums=self.sums | other.sums
        )

    def divide(self, devices: list[torch.device]) -> tuple[dict[str, torch.device], dict[torch.device, int]]:
        """The device of each kept block, and the bytes on each device.

        The devices get consecutive blocks and about equal shares. The first also gets all that is outside the blocks.
        """
        unused = tuple(f"{path}." for path in self.unused)
        kept = {name: size for name, size in self.sizes.items() if not name.startswith(unused)}
        in_block = {path: sum(kept[name] for name in kept if name.startswith(f"{path}.")) for path in self.kept_blocks}
        total = sum(kept.values())
        placed = total - sum(in_block.values())
        places, loads = {}, {devices[0]: placed}
        for path, size in in_block.items():
            device = places[path] = devices[min(len(devices) - 1, (placed + size // 2) * len(devices) // total)]
            loads[device] = loads.get(device, 0) + size
            placed += size
        return places, loads


class NeedsBridge(InputError):
    """The fast path cannot read one of a model's hooks. The message says why, in case TransformerLens cannot either."""


def plan_cut(checkpoint: Checkpoint, sizes: dict[str, int], is_whole: bool) -> Cut:
    """With `is_whole`, the later blocks and the head are kept."""
    model = empty_model(checkpoint, torch.float32)
    blocks, hooks = find_blocks(model, checkpoint.n_blocks), checkpoint.hooks
    targets = {hook.name: _path_target(model, blocks, checkpoint, hook) for hook in hooks if hook.is_path}
    try:
        with failure_explained(f"{checkpoint.label} cannot be traced without its weights"):
            paths = {hook: path for hook in hooks for number, path in enumerate(blocks) if hook.block == number}
            inside = {path for hook, path in paths.items() if not hook.is_path and hook.point not in BLOCK_ENDS}
            structures = find_structures(model, inside) if inside else {}
            targets |= _named_targets(model, checkpoint, paths, structures)
            widths, ran = _probe(model, checkpoint, targets, is_whole)
    except InputError as error:
        if not any(hook.is_path for hook in hooks):
            raise NeedsBridge(str(error)) from error
        if isinstance(error, NeedsBridge):
            raise InputError(
                f"{error} TransformerLens may have it, but cannot read module paths, which this model's other hooks "
                "are. Name every hook of this model by its module path."
            ) from error
        raise
    sums = frozenset(each for block, structure in structures.items() for each in block_sums(block, structure))
    return Cut(targets, widths, blocks, _unused(model, blocks, ran), sizes, sums)


def _named_targets(
    model: Any, checkpoint: Checkpoint, paths: dict[Hook, str], structures: dict[str, Structure]
) -> dict[str, Target]:
    """For the hooks that have TransformerLens's names. `paths` has the block of each that is in one."""
    targets = {}
    for hook in (hook for hook in checkpoint.hooks if not hook.is_path):
        aliases = {}
        if block := paths.get(hook):
            aliases = block_aliases(block, structures.get(block))
            if block not in structures:
                aliases |= aliases_by_norm(block, model.get_submodule(block))
        if hook.point not in aliases:
            others = f" In that block it has {', '.join(sorted(aliases))}, and any module path." if aliases else ""
            raise NeedsBridge(f"The fast path has no hook_point {hook.name!r} in {checkpoint.label}.{others}")
        targets[hook.name] = aliases[hook.point]
    return targets


def near_names(hook: Hook, known: Iterable[str]) -> list[str]:
    """From the hook's own block, if it has one."""
    known = [name for name in known if hook.block is None or Hook.parse(name).block == hook.block]
    endings = [name for name in known if name.endswith(f".{hook.name}")]
    near = endings or difflib.get_close_matches(hook.name, known, n=3, cutoff=0.4)
    return near[:3] or [f"blocks.{hook.block or 0}.hook_resid_post"]


def find_blocks(model: Any, n_blocks: int) -> list[str]:
    """The list of modules that is in the language model, has the length that the config gives, and is largest."""
    in_decoder = set(model.get_decoder().modules())
    lists = {path: each for path, each in model.named_modules() if isinstance(each, torch.nn.ModuleList) and len(each)}

    def fit(path: str) -> tuple[bool, bool, int]:
        return lists[path] in in_decoder, len(lists[path]) == n_blocks, sum(p.numel() for p in lists[path].parameters())

    if not lists:
        return []
    best = max(lists, key=fit)
    beside = [each for path, each in lists.items() if path.rpartition(".")[0] == best.rpartition(".")[0]]
    if any(len(each) == n_blocks and isinstance(each[0], torch.nn.LayerNorm) for each in beside):
        return []  # XLM has a list for each part of a block, and so no module that is a block.
    return [f"{best}.{index}" for index in range(len(lists[best]))]


def _path_target(model: Any, blocks: list[str], checkpoint: Checkpoint, hook: Hook) -> Target:
    path = hook.name.removesuffix(":input")
    suffix = hook.name.removeprefix(path)
    paths = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    if path in paths:
        return Target(path, bool(suffix))
    if hook.block is not None and hook.block >= len(blocks) > 0:
        raise InputError(
            f"hook_point {hook.name!r} is past the end of {checkpoint.label}, which has blocks 0 to {len(blocks) - 1}."
        )
    near = near_names(hook, (name + suffix for name in paths))
    raise InputError(f"{checkpoint.label} has no hook_point {hook.name!r}. Near names: {', '.join(near)}.")


def _probe(
    model: Any, checkpoint: Checkpoint, targets: dict[str, Target], is_whole: bool
) -> tuple[dict[str, int], set[Any]]:
    """Each hook's width, and the modules that run before the last hook has its values, or with `is_whole` at all."""
    ran = set()

    def watch(module: Any) -> None:
        inner = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            ran.add(module)
            return inner(*args, **kwargs)

        module.forward = forward

    for module in model.modules():
        watch(module)
    taps = Taps(checkpoint.label)
    taps.attach(model, targets)
    with zero_weights(model):
        found = taps.read(model, targets, torch.full(PROBE_SHAPE, 3))
        if is_whole:
            with taps.splicing(next(iter(targets)), None, *PROBE_SHAPE):
                model(input_ids=torch.full(PROBE_SHAPE, 3), use_cache=False)
    return {name: values.shape[2] for name, values in zip(targets, found, strict=True)}, ran


def _unused(model: Any, blocks: list[str], ran: set[Any]) -> frozenset[str]:
    """Other modules stay even if they did not run, because a model may read a module's weights without calling it."""
    from transformers import PreTrainedModel

    head, in_blocks, decoder = model.get_output_embeddings(), set(blocks), set(model.get_decoder().modules())
    is_multimodal = model.config.get_text_config() is not model.config
    unused: set[str] = set()
    for path, module in model.named_modules():
        is_for_other_inputs = isinstance(module, PreTrainedModel) or (is_multimodal and module not in decoder)
        is_idle = (path in in_blocks or module is head or is_for_other_inputs) and ran.isdisjoint(module.modules())
        if is_idle and not is_under(path, unused):
            unused.add(path)
    return frozenset(unused)
