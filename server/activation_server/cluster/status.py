"""Adds the shards' statuses up into the service's."""

import collections
import copy
from collections.abc import Iterable, Sequence

from activation_server.rpc.status import Status, with_conclusions

# A shard that has rows ready while the trainer waits for another can only blame the wire, so that comes late.
_CAUSES = ("harvester", "other trainers", "wire", "trainer")


def merge_statuses(shards: Sequence[Status]) -> Status:
    unready = [f"shard {number} is {each.state}" for number, each in enumerate(shards) if each.state != "serving"]
    total = Status(state=unready[0] if unready else "serving")
    for number, shard in enumerate(shards):
        for name in ("harvested_rows", "harvested_rows_per_second", "sent_rows", "sent_rows_per_second"):
            setattr(total, name, getattr(total, name) + getattr(shard, name))
        for cause, count in shard.dropped.items():
            total.dropped[cause] += count
        total.memory_bytes.update({f"shard {number} {device}": size for device, size in shard.memory_bytes.items()})
        total.shards.add(state=shard.state, harvested_rows_per_second=shard.harvested_rows_per_second)
        total.evaluations.extend(shard.evaluations)
        for pass_ in shard.passes:
            total.passes.append(pass_)
            total.passes[-1].shard = number
    if serving := [shard for shard in shards if shard.state == "serving"]:
        _merge_streams(total, serving, len(shards))
    total.trainers.extend(_merge_trainers(line for shard in shards for line in shard.trainers))
    total.departed.extend(_merge_trainers(line for shard in shards for line in shard.departed))
    return with_conclusions(total)


def _merge_streams(total: Status, serving: list[Status], n_shards: int) -> None:
    first = serving[0]
    total.MergeFrom(Status(models=first.models, hooks=first.hooks, epochs=first.epochs))
    for field in ("sources", "roles"):
        for parts in zip(*(getattr(shard, field) for shard in serving), strict=True):
            getattr(total, field).add(name=parts[0].name, rows=sum(part.rows for part in parts))
    outliers: collections.Counter[tuple[str, int]] = collections.Counter()
    for shard in serving:
        outliers.update({(each.token, each.site): each.rows for each in shard.outliers})
    total.outliers.extend(Status.Outlier(token=token, site=site, rows=n) for (token, site), n in outliers.most_common())
    # Shards get about equal parts of the data, so those that know their size stand in for the others.
    if sizes := [shard.epoch_rows for shard in serving if shard.HasField("epoch_rows")]:
        total.epoch_rows = sum(sizes) * n_shards // len(sizes)
        total.epoch_is_exact = sum(shard.epoch_is_exact for shard in serving) == n_shards


def _merge_trainers(lines: Iterable[Status.Trainer]) -> list[Status.Trainer]:
    by_id: dict[int, list[Status.Trainer]] = collections.defaultdict(list)
    for line in lines:
        by_id[line.id].append(line)
    return list(map(_merge_trainer, by_id.values()))


def _merge_trainer(lines: list[Status.Trainer]) -> Status.Trainer:
    total = copy.deepcopy(min(lines, key=lambda line: (line.position.epoch, line.position.page)))
    total.position.row = sum(line.position.row for line in lines)
    for name in ("rows", "lag_rows", "rows_per_second", "skipped_rows"):
        setattr(total, name, sum(getattr(line, name) for line in lines))
    total.bottleneck = min((line.bottleneck for line in lines), key=_CAUSES.index)
    total.waiting = next((line.waiting for line in lines if line.waiting), "")
    total.finished = all(line.finished for line in lines)
    total.detached = any(line.detached for line in lines)
    total.shared_memory = all(line.shared_memory for line in lines)
    total.direct = not total.shared_memory and all(line.direct or line.shared_memory for line in lines)
    return total
