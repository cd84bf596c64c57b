"""Adds up the memory that a config needs, and refuses one that cannot fit."""

import collections
import contextlib
from collections.abc import Iterator

import torch

from activation_client.core.layout import LABELS
from activation_server import host_memory
from activation_server.buffer.deal import Geometry
from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.harvest.losses import LOGITS_BYTES
from activation_server.harvest.plan import HarvestPlan
from activation_server.units import format_bytes

_HOST = torch.device("cpu")
_INDEX_BYTES_PER_SLOT = LABELS.itemsize + 8 + 4  # Its labels, its page, and its place on the stack of free slots.


def window_bytes(config: Config, row_bytes: int) -> int:
    return int(config.window_bytes or config.capacity * row_bytes)


def host_pass_bytes(config: Config, row_bytes: int) -> int:
    """What a pass takes if its buffer is on the host: that, a window, and two forward batches on their way."""
    slots = Geometry(config.capacity, config.rows_per_sequence).slots
    forward_bytes = config.groups_at_once * config.seq_len * row_bytes
    return slots * (row_bytes + _INDEX_BYTES_PER_SLOT) + window_bytes(config, row_bytes) + 2 * forward_bytes


def check_memory(config: Config, plan: HarvestPlan, buffer_device: torch.device, buffers: int) -> list[str]:
    """Returns the plan, a line for each device."""
    lines = []
    for device, needs in _needs(config, plan, buffer_device, buffers).items():
        total, free = sum(needs.values()), _free_bytes(device)
        parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in needs.items() if size)
        where = "the host" if device == _HOST else str(device)
        if total > free:
            raise InputError(
                f"The config needs {format_bytes(total)} on {where} ({parts}), and only {format_bytes(free)} is free. "
                + _remedy(device, needs, free)
            )
        lines.append(f"Memory on {where}: {format_bytes(total)} of {format_bytes(free)} free ({parts})")
    return lines


@contextlib.contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            "The GPU ran out of memory. Lower model_batch_size or max_passes, or set buffer_device = 'cpu'. "
            "None of them changes the stream's order."
        ) from error


def _remedy(device: torch.device, needs: dict[str, int], free: int) -> str:
    """Names the keys behind the largest part that a key can shrink."""
    if needs["weights"] > free:
        return (
            "The weights alone do not fit. Use an earlier hook_point and no evaluation, "
            "or give each model a device of its own, or a list."
        )
    keys = {
        "forward": "model_batch_size",
        "buffers": "buffer_mult or max_passes" + ("" if device == _HOST else ", or set buffer_device = 'cpu'"),
        "indices": "buffer_mult or max_passes",
        "windows": "buffer_mult, window_bytes or max_passes",
        "validation": "validation_rows",
    }
    largest = max(needs.keys() - {"weights", "logits"}, key=needs.__getitem__)
    return f"Lower {keys[largest.split()[0]]}."


def _needs(
    config: Config, plan: HarvestPlan, buffer_device: torch.device, buffers: int
) -> dict[torch.device, dict[str, int]]:
    row_bytes, passes = plan.layout.row_bytes, config.planned_passes
    slots = Geometry(config.capacity, config.rows_per_sequence).slots
    forward_bytes = config.groups_at_once * config.seq_len * row_bytes
    needs: dict[torch.device, dict[str, int]] = collections.defaultdict(lambda: collections.defaultdict(int))
    for placement in plan.placements:
        for device, size in placement.weight_bytes.items():
            needs[device]["weights"] += size
    # In float32, then scaled, then gathered for each pass. The models' own working memory is not known here.
    needs[plan.device]["forward batch"] += (3 + buffers) * forward_bytes
    needs[plan.device]["logits"] += LOGITS_BYTES * config.evaluation
    needs[buffer_device][f"buffers ({buffers})"] += buffers * slots * row_bytes
    # A window may run one step over its limit.
    needs[_HOST]["forward batch"] += passes * forward_bytes
    needs[_HOST][f"windows ({passes})"] += passes * window_bytes(config, row_bytes)
    needs[_HOST]["indices"] += buffers * slots * _INDEX_BYTES_PER_SLOT
    needs[_HOST]["validation split"] += 2 * config.validation_rows * row_bytes  # Twice while it is shuffled.
    return needs


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_memory.usable_bytes()
