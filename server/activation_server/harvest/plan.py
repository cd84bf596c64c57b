"""Decides how and where each model runs, and finds what is wrong with that before any weights are read."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from activation_client.core.layout import RowLayout
from activation_server.config import Config
from activation_server.errors import InputError, one_line
from activation_server.models.bridge import bridge_weight_bytes, bridge_widths
from activation_server.models.checkpoints import Checkpoint
from activation_server.models.cut import Cut, plan_cut
from activation_server.models.weight_files import LocalWeights
from activation_server.models.weights import leaves_base_intact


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

    @property
    def is_cut(self) -> bool:
        return self.cut is not None


@dataclass(frozen=True)
class HarvestPlan:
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
        return [(checkpoint.label, hook.name) for checkpoint in self.checkpoints for hook in checkpoint.hooks]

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
    dtype = getattr(torch, config.dtype)
    sharing: dict[Hashable, list[tuple[Checkpoint, Cut | None]]] = {}
    widths: list[int] = []
    for checkpoint in checkpoints:
        _check_architecture(checkpoint)
        _check_limits(config, checkpoint)
        devices = _find_devices(config, checkpoint)
        cut = plan_cut(checkpoint, config.evaluation)
        widths += [cut.widths[hook.name] for hook in checkpoint.hooks] if cut else bridge_widths(checkpoint)
        weights = checkpoint.base.identity if leaves_base_intact(checkpoint) and cut else checkpoint.identity
        key = (weights, *devices, None if cut else tuple(checkpoint.hooks))
        sharing.setdefault(key, []).append((checkpoint, cut))
    if isinstance(config.normalize, list) and len(config.normalize) != len(widths):
        raise InputError(f"normalize lists {len(config.normalize)} factors, but there are {len(widths)} sites.")
    placements = [_place(config, members, dtype) for members in sharing.values()]
    return HarvestPlan(checkpoints, placements, RowLayout(tuple(widths)), dtype, local_weights)


def _find_devices(config: Config, checkpoint: Checkpoint) -> list[torch.device]:
    names = config.devices_of(checkpoint.entry)
    return [find_device("device", name) for name in names] or [find_device("device", None)]


def _place(config: Config, members: list[tuple[Checkpoint, Cut | None]], dtype: torch.dtype) -> Placement:
    checkpoints = [checkpoint for checkpoint, _ in members]
    first = checkpoints[0]
    devices = _find_devices(config, first)
    if cuts := [cut for _, cut in members if cut]:
        cut = functools.reduce(Cut.union, cuts)
        sizes = {device: elements * dtype.itemsize for device, elements in cut.divide(devices)[1].items()}
        return Placement(checkpoints, devices, cut, sizes)
    if len(devices) > 1:
        raise InputError(
            f"The hooks of {first.label} need TransformerLens, which runs on one device. "
            "Give it one device, or name its hooks by their module paths."
        )
    return Placement(checkpoints, devices, None, {devices[0]: bridge_weight_bytes(first, dtype)})


def _check_architecture(checkpoint: Checkpoint) -> None:
    for settings in (checkpoint.architecture, checkpoint.architecture.get_text_config()):
        if getattr(settings, "is_causal", None) is False:
            raise InputError(
                f"model {checkpoint.label!r} has is_causal = false, so it attends to later tokens. "
                "Only causal models can be served."
            )
        if (quantization := getattr(settings, "quantization_config", None)) and not _can_dequantize(quantization):
            raise InputError(
                f"model {checkpoint.label!r} has quant_method {quantization.get('quant_method')!r}, which transformers "
                "does not know, so its values would be wrong. Use a checkpoint that is not quantized."
            )


def _can_dequantize(quantization: dict[str, object]) -> bool:
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    is_bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    return bool(is_bitsandbytes) or str(quantization.get("quant_method")) in AUTO_QUANTIZER_MAPPING


def _check_limits(config: Config, checkpoint: Checkpoint) -> None:
    architecture = checkpoint.architecture.get_text_config()
    context = getattr(architecture, "max_position_embeddings", None)
    rope = getattr(architecture, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and config.seq_len > (short := rope["original_max_position_embeddings"]):
        raise InputError(
            f"seq_len {config.seq_len} is past {short}, where {checkpoint.label} changes its position encoding by the "
            "length of the batch, so a row's values would depend on its neighbours. Lower seq_len."
        )
    if context and config.seq_len > context > 0:
        raise InputError(f"seq_len {config.seq_len} is past the context of {checkpoint.label}, which is {context}.")
    for hook in checkpoint.hooks:
        if not hook.is_path and hook.block is not None and hook.block >= checkpoint.n_blocks > 0:
            raise InputError(
                f"hook_point {hook.name!r} is past the end of {checkpoint.label}, "
                f"which has blocks 0 to {checkpoint.n_blocks - 1}."
            )
