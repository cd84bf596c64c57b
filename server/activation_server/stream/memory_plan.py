"""Adds up the memory that a config needs, and refuses one that cannot fit."""

import collections
import contextlib
import logging
from collections.abc import Iterator

import numpy as np
import torch

from activation_client.core.layout import LABELS
from activation_client.core.wire import MAX_CHUNK_BYTES
from activation_server import host_memory
from activation_server.buffer.deal import Geometry
from activation_server.buffer.slots import SPARE_RUNS
from activation_server.config import Config
from activation_server.errors import InputError
from activation_server.harvest.harvester import CPU_TOKENS_AT_ONCE
from activation_server.harvest.losses import KEPT_LOSSES_BYTES, SCORED_TOKENS_AT_ONCE, logits_bytes
from activation_server.harvest.plan import HarvestPlan, Placement
from activation_server.harvest.transfer import batches_ahead
from activation_server.units import format_bytes

log = logging.getLogger(__name__)

Needs = dict[str, int]
"""Bytes on one device, by what they are for."""

HOST = torch.device("cpu")
PROCESS = "the process itself"
_INDEX_BYTES_PER_SLOT = LABELS.itemsize + 8 + 4  # Its labels, its page, and its place on the stack of free slots.
_GROWTH_BYTES = 64 << 20  # Threads, code that is loaded late, and freed memory that is kept for reuse.
_SOURCE_BYTES = 32 << 20  # Its document buffer, and the tokens that are read ahead.
_PLANNED_TRAINERS = 8

_KEYS = {
    "forward": "model_batch_size",
    "buffers": "buffer_mult or max_passes",
    "indices": "buffer_mult or max_passes",
    "windows": "window_bytes or max_passes",
    "validation": "validation_rows",
    "trainers'": "batch_size",
    "files": "max_passes, or record with a lower --max-file-bytes",
    "prefetched": "batch_size or max_passes",
}
"""What to lower, by the first word of a need."""


def window_bytes(config: Config, row_bytes: int) -> int:
    return int(config.window_bytes or config.capacity * row_bytes)


def process_needs() -> Needs:
    """Python, its libraries, and whatever has been loaded so far."""
    return {PROCESS: host_memory.own_bytes() + _GROWTH_BYTES}


def forward_bytes(config: Config, row_bytes: int) -> int:
    return config.groups_at_once * config.seq_len * row_bytes


def further_pass_bytes(config: Config, row_bytes: int, device: torch.device) -> int:
    """A buffer in host memory with its index, and the rows that are on their way from the models on `device`."""
    slots = Geometry(config.capacity, config.rows_per_sequence).slots
    return slots * (row_bytes + _INDEX_BYTES_PER_SLOT) + (batches_ahead(device) + 1) * forward_bytes(config, row_bytes)


def harvest_needs(
    config: Config, plan: HarvestPlan, buffer_device: torch.device, buffers: int
) -> dict[torch.device, Needs]:
    """What a live stream takes on each device, up to the rows that its steps give."""
    row_bytes, ahead = plan.layout.row_bytes, batches_ahead(plan.device)
    slots, forward = Geometry(config.capacity, config.rows_per_sequence).slots, forward_bytes(config, row_bytes)
    needs: dict[torch.device, Needs] = collections.defaultdict(lambda: collections.defaultdict(int))
    for placement in plan.placements:
        for device, size in placement.weight_bytes.items():
            needs[device]["weights"] += size
            for name, working in _working_needs(config, placement, device, plan.dtype).items():
                needs[device][name] = max(needs[device][name], working)  # The models run one at a time.
    # In float32, beside the hooks' outputs or a copy for the calibration; then scaled; and the rows on their way out.
    needs[plan.device]["forward batch"] += (5 + ahead) * forward
    needs[buffer_device][f"buffers ({buffers})"] += buffers * slots * row_bytes
    pinned = (ahead + 2) << forward.bit_length() if ahead else 0  # PyTorch rounds it up to a power of two.
    needs[HOST]["forward batch"] += pinned + (SPARE_RUNS + buffers * (ahead + 1)) * forward
    needs[HOST]["indices"] += buffers * slots * _INDEX_BYTES_PER_SLOT
    needs[HOST]["validation split"] += 2 * config.validation_rows * row_bytes  # Twice while it is shuffled.
    needs[HOST]["data"] += len(config.data) * _SOURCE_BYTES
    if config.evaluation:  # One call of the client's default size, in float32, and held twice.
        needs[HOST][host_memory.QUERIES] += 4 * forward * (4 if config.packing else 1)
        needs[HOST]["kept losses"] += KEPT_LOSSES_BYTES
    return needs


def _working_needs(config: Config, placement: Placement, device: torch.device, dtype: torch.dtype) -> Needs:
    """An estimate of the temporaries inside a block, and of an evaluation's states and logits."""
    sizes, seq_len = placement.checkpoints[0].architecture.get_text_config(), config.seq_len
    hidden, heads, vocabulary = (getattr(sizes, key, 0) for key in ("hidden_size", "num_attention_heads", "vocab_size"))
    inner = int(np.max(getattr(sizes, "intermediate_size", None) or 4 * hidden))
    for_a_token = (8 * hidden + 4 * inner) * dtype.itemsize + 12 * hidden  # Norms are taken in float32.
    groups, copied_matrix = config.groups_at_once, 0
    if device == HOST:
        for_a_token += 8 * heads * min(seq_len, CPU_TOKENS_AT_ONCE)  # Attention's scores.
        copied_matrix = 4 * hidden * inner
        if not config.compile:
            groups = min(groups, max(1, CPU_TOKENS_AT_ONCE // seq_len))
    scored = max(SCORED_TOKENS_AT_ONCE, seq_len) * config.evaluation
    return {
        "forward batch": groups * seq_len * for_a_token + copied_matrix,
        "evaluation": scored * (for_a_token + 24 * hidden) + logits_bytes(scored, vocabulary),
    }


def sharing_needs(passes: int, window_bytes: int, batch_bytes: int) -> Needs:
    """What serving takes on the host, whatever the rows come from."""
    trainers = _PLANNED_TRAINERS * trainer_bytes(batch_bytes)
    return {f"windows ({passes})": passes * with_slack(window_bytes), host_memory.TRAINERS: trainers}


def with_slack(window_bytes: int) -> int:
    """A window's rows lie in blocks that have held slightly more."""
    return window_bytes + window_bytes // 32


def trainer_bytes(batch_bytes: int) -> int:
    """A batch on its way out, which the window may have let go of, and a chunk of it in gRPC's hands."""
    return batch_bytes + min(batch_bytes, MAX_CHUNK_BYTES)


def check_gpus(needs: dict[torch.device, Needs]) -> None:
    for device in (device for device in needs if device.type == "cuda"):
        log.info("%s", _check(device, needs[device], torch.cuda.mem_get_info(device)[0]))


def check_host(needs: Needs) -> None:
    _check(HOST, needs, host_memory.usable_bytes())


def plan_host(needs: Needs, shards: int = 1, on_one_host: bool = False) -> host_memory.Budget:
    """Like `check_host`, for the final plan, which it logs. Each of the `shards` has these needs."""
    usable, total = host_memory.usable_bytes(), sum(needs.values())
    line, spare = _check(HOST, needs, usable), (usable - total) // shards
    if on_one_host:  # What is free says too little, because the other shards take their memory as they fill it.
        share = host_memory.limit_bytes() // shards
        _check(HOST, needs, share, f"each of the {shards} shards' equal shares of the host")
        spare = min(spare, share - total)
    log.info("%s. Rings, queries and further passes may take %s more.", line, format_bytes(spare))
    return host_memory.Budget(needs, spare)


def _check(device: torch.device, needs: Needs, free: int, where: str = "") -> str:
    """Returns the plan as a line for the log."""
    total, where = format_bytes(sum(needs.values())), where or ("the host" if device == HOST else str(device))
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in needs.items() if size)
    if sum(needs.values()) > free:
        raise InputError(
            f"The config needs {total} on {where} ({parts}), and only {format_bytes(free)} is free. "
            + _remedy(device, needs, free)
        )
    return f"Memory on {where}: {total} of {format_bytes(free)} free ({parts})"


def _remedy(device: torch.device, needs: Needs, free: int) -> str:
    """Names the keys behind the largest part that a key can shrink."""
    if needs.get("weights", 0) > free:
        return (
            "The weights alone do not fit. Use an earlier hook_point and no evaluation, "
            "or give each model a device of its own, or a list."
        )
    adjustable = {name: size for name, size in needs.items() if name.split()[0] in _KEYS}
    if sum(needs.values()) - sum(adjustable.values()) >= free:
        return "No smaller buffer or batch would make it fit. Give it more memory."
    largest = max(adjustable, key=adjustable.__getitem__).split()[0]
    move = ", or set buffer_device = 'cpu'" if largest == "buffers" and device != HOST else ""
    return f"Lower {_KEYS[largest]}{move}."


@contextlib.contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            "The GPU ran out of memory. Lower model_batch_size or max_passes, or set buffer_device = 'cpu'. "
            "None of them changes the stream's order."
        ) from error
