"""Decides how and where each model runs, and finds what is wrong with that before any weights are read."""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

import torch

from activation_client.core.layout import RowLayout
from activation_server.config import Config
from activation_server.errors import InputError, one_line
from activation_server.harvest.default_device import default_device
from activation_server.models.adapters import leaves_base_intact
from activation_server.models.bridge import bridge_widths
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.cut import Cut, NeedsBridge, plan_cut
from activation_server.models.quantization import weight_sizes
from activation_server.models.weight_files import LocalWeights
from activation_server.models.weights import empty_model, failure_explained


@dataclass(frozen=True)
class Placement:
    """One copy of some weights, and the checkpoints that run on it."""

    checkpoints: list[Checkpoint]
    devices: list[torch.device]
    cut: Cut | None
    """None for the bridge."""
    weight_bytes: dict[torch.device, int]

    @property
    def device(self) -> torch.device:
        """Where the ids go."""
        return self.devices[0]


@dataclass(frozen=True)
class HarvestPlan:
    """Every model's place and hooks, and the layout of the rows that they make together."""

    checkpoints: list[Checkpoint]
    placements: list[Placement]
    layout: RowLayout
    dtype: torch.dtype
    local_weights: LocalWeights

    @property
    def device(self) -> torch.device:
        """Where the sites are brought together."""
        return self.placements[0].device

    @property
    def sites(self) -> list[tuple[str, str]]:
        return [(checkpoint.label, hook) for checkpoint, hook in sites_of(self.checkpoints)]

    def site_name(self, site: int) -> str:
        return "site {} ({} at {})".format(site, *self.sites[site])


def sites_of(checkpoints: Iterable[Checkpoint]) -> list[tuple[Checkpoint, str]]:
    """Each model and hook, in the order of a row."""
    return [(checkpoint, hook.name) for checkpoint in checkpoints for hook in checkpoint.hooks]


def find_device(key: str, name: str | None) -> torch.device:
    name = name or default_device()
    try:
        device = torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:  # A CPU build of torch asserts.
        raise InputError(f"{key} {name!r} cannot be used: {one_line(error)[:200]}") from error
    if device.type == "meta":
        raise InputError(f"{key} 'meta' holds no values.")
    return device


def plan_harvest(config: Config, checkpoints: list[Checkpoint]) -> HarvestPlan:
    local_weights = LocalWeights(checkpoints)
    dtype = getattr(torch, config.dtype)
    sharing: dict[Hashable, list[Placement]] = {}
    widths: list[int] = []
    for checkpoint in checkpoints:
        with failure_explained(f"model {checkpoint.label!r} cannot be built from its config"):
            _check_limits(config, checkpoint)
            alone, own_widths = _place_alone(config, checkpoint, dtype)
        widths += own_widths
        weights = checkpoint.base.identity if leaves_base_intact(checkpoint) and alone.cut else checkpoint.identity
        key = (weights, *alone.devices, None if alone.cut else tuple(checkpoint.hooks))
        sharing.setdefault(key, []).append(alone)
    if isinstance(config.normalize, list) and len(config.normalize) != len(widths):
        raise InputError(f"normalize lists {len(config.normalize)} factors, but there are {len(widths)} sites.")
    placements = [_join(members) for members in sharing.values()]
    return HarvestPlan(checkpoints, placements, RowLayout(tuple(widths)), dtype, local_weights)


def _place_alone(config: Config, checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[Placement, list[int]]:
    """Its placement if it shared its weights with no other checkpoint, and its hooks' widths."""
    devices = [find_device("device", name) for name in config.devices_of(checkpoint.entry)] or [
        find_device("device", None)
    ]
    sizes = weight_sizes(checkpoint, empty_model(checkpoint, dtype), devices[0])
    try:
        cut = plan_cut(checkpoint, sizes, config.evaluation)
    except NeedsBridge as reason:
        try:
            with failure_explained(f"TransformerLens cannot run {checkpoint.label}"):
                widths = bridge_widths(checkpoint)
        except InputError as error:
            raise InputError(f"{str(error).rstrip('.')}. {reason}") from error
        if len(devices) > 1:
            raise InputError(
                f"The hooks of {checkpoint.label} need TransformerLens, which runs on one device. "
                f"Give it one device. {reason}"
            ) from reason
        return Placement([checkpoint], devices, None, {devices[0]: sum(sizes.values())}), widths
    widths = [cut.widths[hook.name] for hook in checkpoint.hooks]
    return Placement([checkpoint], devices, cut, cut.divide(devices)[1]), widths


def _join(members: list[Placement]) -> Placement:
    """One copy of the weights for all of them, cut at the deepest of their hooks."""
    joined = replace(members[0], checkpoints=[member.checkpoints[0] for member in members])
    if cuts := [member.cut for member in members if member.cut]:
        cut = functools.reduce(Cut.union, cuts)
        return replace(joined, cut=cut, weight_bytes=cut.divide(joined.devices)[1])
    return joined


def _check_limits(config: Config, checkpoint: Checkpoint) -> None:
    architecture = checkpoint.architecture.get_text_config()
    if any(getattr(each, "is_causal", None) is False for each in (checkpoint.architecture, architecture)):
        raise InputError(
            f"model {checkpoint.label!r} has is_causal = false, so it attends to later tokens. "
            "Only causal models can be served."
        )
    context = getattr(architecture, "max_position_embeddings", None)
    if context and config.seq_len > context > 0:
        raise InputError(f"seq_len {config.seq_len} is past the context of {checkpoint.label}, which is {context}.")
    for hook in checkpoint.hooks:
        if not hook.is_path and hook.block is not None and hook.block >= checkpoint.n_blocks > 0:
            raise InputError(
                f"hook_point {hook.name!r} is past the end of {checkpoint.label}, "
                f"which has blocks 0 to {checkpoint.n_blocks - 1}."
            )
