"""Adds the shards' statuses up to one."""

import collections
import copy
from collections.abc import Sequence

from activation_client.v1 import activations_pb2 as pb
from activation_server.serving.status import overall_bottleneck

Status = pb.GetStatusResponse

# A shard that has rows ready while the trainer waits for another can only blame the wire, so that comes late.
_CAUSES = ("harvester", "other trainers", "wire", "trainer")


def merge_statuses(shards: Sequence[Status]) -> Status:
    lines: dict[int, list[Status.Trainer]] = collections.defaultdict(list)
    dropped: collections.Counter[str] = collections.Counter()
    unready = [f"shard {number} is {each.state}" for number, each in enumerate(shards) if each.state != "serving"]
    total = Status(state=unready[0] if unready else "serving")
    for number, shard in enumerate(shards):
        for name in ("harvested_rows", "harvested_rows_per_second", "sent_rows", "sent_rows_per_second"):
            setattr(total, name, getattr(total, name) + getattr(shard, name))
        dropped.update(dict(shard.dropped))
        total.memory_bytes.update({f"shard {number} {device}": size for device, size in shard.memory_bytes.items()})
        total.shards.add(state=shard.state, harvested_rows_per_second=shard.harvested_rows_per_second)
        for pass_ in shard.passes:
            total.passes.append(pass_)
            total.passes[-1].shard = number
        for trainer in shard.trainers:
            lines[trainer.id].append(trainer)
    total.dropped.update(dropped)
    total.trainers.extend(map(_merge_trainer, lines.values()))
    total.bottleneck = overall_bottleneck(total.trainers)
    return total


def _merge_trainer(lines: list[Status.Trainer]) -> Status.Trainer:
    total = copy.deepcopy(min(lines, key=lambda line: (line.position.epoch, line.position.page)))
    total.position.row = sum(line.position.row for line in lines)
    for name in ("lag_rows", "rows_per_second", "skipped_rows"):
        setattr(total, name, sum(getattr(line, name) for line in lines))
    total.bottleneck = min((line.bottleneck for line in lines), key=_CAUSES.index)
    total.waiting = next((line.waiting for line in lines if line.waiting), "")
    total.detached = any(line.detached for line in lines)
    total.shared_memory = all(line.shared_memory for line in lines)
    return total
