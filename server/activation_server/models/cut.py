"""Finds a model's blocks, its hooks and the parts that they do not need, without any weights."""

import copy
import difflib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from activation_server.errors import InputError, one_line
from activation_server.models.aliases import LAYOUTS, block_aliases
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.hooks import Hook
from activation_server.models.taps import Taps, Target
from activation_server.models.weightless import PROBE_SHAPE, zero_weights
from activation_server.models.weights import empty_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cut:
    targets: dict[str, Target]
    widths: dict[str, int]
    """Both are by hook name."""
    blocks: list[str]
    """The path of every block."""
    unused: frozenset[str]
    """The paths of the later blocks, the head and any vision or audio model."""
    sizes: dict[str, int]
    """How many elements each weight has, by its name. A tied weight is here once."""
    is_known: bool
    """Whether the architecture is one of `LAYOUTS`."""

    @property
    def kept_blocks(self) -> list[str]:
        return [path for path in self.blocks if path not in self.unused]

    def union(self, other: "Cut") -> "Cut":
        """For the hooks of both, in one model."""
        targets, widths = self.targets | other.targets, self.widths | other.widths
        return replace(self, targets=targets, widths=widths, unused=self.unused & other.unused)

    def divide(self, devices: list[torch.device]) -> tuple[dict[str, torch.device], dict[torch.device, int]]:
        """The device of each kept block, and the number of elements on each device.

        The devices get consecutive blocks and about equal shares. The first also gets all that is outside the blocks.
        """
        unused = tuple(f"{path}." for path in self.unused)
        kept = {name: size for name, size in self.sizes.items() if not name.startswith(unused)}
        in_block = {path: sum(kept[name] for name in kept if name.startswith(f"{path}.")) for path in self.kept_blocks}
        total = sum(kept.values())
        placed = total - sum(in_block.values())
        places, elements = {}, {devices[0]: placed}
        for path, size in in_block.items():
            device = places[path] = devices[min(len(devices) - 1, (placed + size // 2) * len(devices) // total)]
            elements[device] = elements.get(device, 0) + size
            placed += size
        return places, elements


def plan_cut(checkpoint: Checkpoint) -> Cut | None:
    """None if the checkpoint's hooks need the bridge."""
    model = empty_model(checkpoint, copy.deepcopy(checkpoint.architecture), torch.float32).eval()
    architecture = checkpoint.architecture.get_text_config()
    layout = None if checkpoint.runs_own_code else LAYOUTS.get(architecture.model_type)
    blocks, hooks = find_blocks(model, checkpoint.n_blocks), checkpoint.hooks
    targets = {hook.name: _path_target(model, blocks, checkpoint, hook) for hook in hooks if hook.is_path}
    has_paths = bool(targets)
    for hook in hooks:
        if hook.is_path:
            continue
        block = blocks[hook.block] if hook.block is not None and hook.block < len(blocks) else None
        if block and (alias := block_aliases(model.get_submodule(block), layout, architecture).get(hook.point)):
            targets[hook.name] = replace(alias, path=f"{block}.{alias.path}".rstrip("."))
        elif has_paths:
            raise InputError(
                f"In {checkpoint.label}, only TransformerLens could find hook_point {hook.name!r}, and it cannot read "
                "module paths. Name every hook of this model by its module path."
            )
        else:
            return None

    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    try:
        widths, ran = _probe(model, checkpoint, targets)
    except Exception as error:  # A model's forward pass may raise anything.
        if has_paths and isinstance(error, InputError):
            raise
        fault = f"{checkpoint.label} cannot be traced without its weights: {one_line(error)[:300]}"
        if has_paths:
            raise InputError(f"{fault}. Name its hooks as TransformerLens does, and not by module paths.") from error
        log.warning("%s. It falls back to TransformerLens.", fault)
        return None
    return Cut(targets, widths, blocks, _unused(model, blocks, ran), sizes, layout is not None)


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


def _probe(model: Any, checkpoint: Checkpoint, targets: dict[str, Target]) -> tuple[dict[str, int], set[Any]]:
    """Each hook's width, and the modules that run before the last hook has its values."""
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
    return {name: values.shape[2] for name, values in zip(targets, found, strict=True)}, ran


def _unused(model: Any, blocks: list[str], ran: set[Any]) -> frozenset[str]:
    from transformers import PreTrainedModel

    head, in_blocks = model.get_output_embeddings(), set(blocks)
    return frozenset(
        path
        for path, module in model.named_modules()
        if (path in in_blocks or module is head or isinstance(module, PreTrainedModel))
        and ran.isdisjoint(module.modules())
    )
