"""Decides how and where each model runs, and finds what is wrong with that before any weights are read."""

from dataclasses import dataclass

import torch

from activation_client.layout import RowLayout
from activation_server.config import Config
from activation_server.errors import InputError, one_line
from activation_server.models.bridge import bridge_weight_bytes, bridge_widths
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.hooks import Hook
from activation_server.models.huggingface import can_cut, cut_weight_bytes
from activation_server.models.weight_files import LocalWeights
from activation_server.models.weights import leaves_base_intact


@dataclass(frozen=True)
class Placement:
    """One copy of some weights, and the checkpoints that run on it."""

    checkpoints: list[Checkpoint]
    device: torch.device
    is_cut: bool
    weight_bytes: int


@dataclass(frozen=True)
class HarvestPlan:
    checkpoints: list[Checkpoint]
    hooks: list[Hook]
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
        return [(checkpoint.label, hook.name) for checkpoint in self.checkpoints for hook in self.hooks]

    def site_name(self, site: int) -> str:
        return "site {} ({} at {})".format(site, *self.sites[site])


def find_device(key: str, name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:  # A CPU build of torch asserts.
        raise InputError(f"{key} {name!r} cannot be used: {one_line(error)[:200]}") from error
    if device.type == "meta":
        raise InputError(f"{key} 'meta' holds no values.")
    return device


def plan_harvest(config: Config, checkpoints: list[Checkpoint]) -> HarvestPlan:
    local_weights = LocalWeights(checkpoints)
    hooks = [Hook.parse(name) for name in config.hook_point]
    dtype = getattr(torch, config.dtype)
    placements: dict[tuple[str, torch.device, bool], Placement] = {}
    sites_by_width: dict[int, str] = {}
    all_widths: list[int] = []
    for checkpoint in checkpoints:
        _check_limits(config, checkpoint, hooks)
        device = find_device("device", checkpoint.entry.device or config.device)
        is_cut = can_cut(checkpoint.architecture, hooks) and not checkpoint.runs_own_code
        widths = [checkpoint.architecture.hidden_size] * len(hooks) if is_cut else bridge_widths(checkpoint, hooks)
        for hook, width in zip(hooks, widths, strict=True):
            sites_by_width.setdefault(width, f"{checkpoint.label} at {hook.name} has width {width}")
        all_widths += widths
        shares_base = leaves_base_intact(checkpoint) and is_cut
        key = (checkpoint.base.identity if shares_base else checkpoint.identity, device, is_cut)
        if key not in placements:
            size = cut_weight_bytes(checkpoint, hooks, dtype) if is_cut else bridge_weight_bytes(checkpoint, dtype)
            placements[key] = Placement([], device, is_cut, size)
        placements[key].checkpoints.append(checkpoint)
    if len(sites_by_width) > 1:
        raise InputError(f"All sites must be equally wide, but {', and '.join(sites_by_width.values())}.")
    return HarvestPlan(
        checkpoints, hooks, list(placements.values()), RowLayout(tuple(all_widths)), dtype, local_weights
    )


def _check_limits(config: Config, checkpoint: Checkpoint, hooks: list[Hook]) -> None:
    architecture = checkpoint.architecture.get_text_config()
    context = getattr(architecture, "max_position_embeddings", None)
    rope = getattr(architecture, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and config.seq_len > (short := rope["original_max_position_embeddings"]):
        raise InputError(
            f"seq_len {config.seq_len} is past {short}, where {checkpoint.label} changes its position encoding by the "
            "length of the batch, so a row's values would depend on its neighbours. Lower seq_len."
        )
    if context and config.seq_len > context:
        raise InputError(f"seq_len {config.seq_len} is past the context of {checkpoint.label}, which is {context}.")
    for hook in hooks:
        if hook.block is not None and hook.block >= architecture.num_hidden_layers:
            raise InputError(
                f"hook_point {hook.name!r} is past the end of {checkpoint.label}, "
                f"which has blocks 0 to {architecture.num_hidden_layers - 1}."
            )
