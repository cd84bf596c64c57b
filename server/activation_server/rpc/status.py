"""What the server and its trainers are doing, how far along they are, and what limits their rate."""

import collections
import copy
import time
from collections.abc import Iterable

import psutil
import torch

from activation_client.core.layout import ROLES
from activation_client.v1 import activations_pb2 as pb
from activation_server.rpc.messages import position_message
from activation_server.rpc.queries import Job
from activation_server.rpc.session import Session
from activation_server.sharing.harvest_loop import HarvestLoop
from activation_server.sharing.meters import Meter
from activation_server.stream.interface import Overview
from activation_server.transport.carriers import Direct, Ring

Status = pb.GetStatusResponse

_MOST_DEPARTED = 32


class Attendance:
    """The trainers that are connected, those that have gone lately, and the rows that all of them were sent."""

    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self.sent_rows = Meter()
        self.rows_left_out = 0
        """In the stream's last partial batch, for each job that has come to it."""
        self._departed: collections.deque[tuple[Status.Trainer, float]] = collections.deque(maxlen=_MOST_DEPARTED)

    def remove(self, session: Session) -> None:
        self.sessions.remove(session)
        if session.subscription.is_validation:
            return
        if not session.subscription.rank:
            self.rows_left_out += session.trainer.rows_left_out
        line = _trainer(session, furthest=0)
        for earlier in [entry for entry in self._departed if entry[0].name == line.name]:
            self._departed.remove(earlier)
        self._departed.appendleft((line, time.monotonic()))

    def departed(self) -> list[Status.Trainer]:
        """The latest first, and each name once."""
        for line, left_at in self._departed:
            line.seconds_gone = time.monotonic() - left_at
        return [copy.deepcopy(line) for line, _ in self._departed]


def status_of(loop: HarvestLoop, overview: Overview, attendance: Attendance, evaluations: Iterable[Job]) -> Status:
    passes, description, counts = loop.schedule.passes, loop.stream.description, loop.row_counts
    furthest = max((pass_.window.end.row for pass_ in passes), default=0)
    overview = counts.improve(overview)
    status = Status(
        state="serving",
        models=dict.fromkeys(model for model, _ in description.sites),
        hooks=dict.fromkeys(hook for _, hook in description.sites),
        sources=[
            Status.Part(name=source["path"], rows=counts.by_source[index])
            for index, source in enumerate(description.config.get("data", []))
        ],
        roles=[Status.Part(name=role, rows=counts.by_role[index]) for index, role in enumerate(ROLES)],
        epochs=overview.epochs,
        epoch_rows=overview.epoch_rows,
        epoch_is_exact=overview.is_exact,
        harvested_rows=int(loop.harvested_rows.total),
        harvested_rows_per_second=loop.harvested_rows.per_second,
        sent_rows=int(attendance.sent_rows.total),
        sent_rows_per_second=attendance.sent_rows.per_second,
        dropped=loop.stream.dropped(),
        memory_bytes=_memory(),
        passes=[
            Status.Pass(
                first_row=pass_.window.start.row,
                end_row=pass_.window.end.row,
                window_bytes=pass_.window.n_bytes,
                buffer_fill=loop.latest_step(pass_).buffer_fill,
                trainers=len(pass_.cursors),
            )
            for pass_ in passes
        ],
        trainers=[_trainer(session, furthest) for session in attendance.sessions],
        departed=attendance.departed(),
        evaluations=[Status.Evaluation(name=job.name, sequences=job.sequences, done=job.done) for job in evaluations],
    )
    if status.dropped.get("outlier rows"):  # A relay leaves both to its upstream's status.
        status.outliers.extend(Status.Outlier(token=token, site=site, rows=n) for token, site, n in overview.outliers)
    if attendance.rows_left_out:
        status.dropped["rows in last partial batches"] += attendance.rows_left_out
    return with_conclusions(status)


def with_conclusions(status: Status) -> Status:
    """Fills in the fields that follow from the others. Shards' statuses are added up first."""
    training = [trainer for trainer in status.trainers if trainer.split == pb.SPLIT_TRAIN]
    causes = {trainer.bottleneck for trainer in training}
    status.bottleneck = next(
        (each for each in ("harvester", "wire") if each in causes), "trainer" if causes else "none"
    )
    for parts in (status.sources, status.roles):
        total = sum(part.rows for part in parts)
        for part in parts:
            part.share = part.rows / total if total else 0
    has_end = status.epochs and status.HasField("epoch_rows")
    for trainer in [*training, *status.departed]:
        _estimate_the_rest(trainer, status.epochs * status.epoch_rows if has_end else None)
    names = {trainer.name for trainer in training}
    for index in reversed(range(len(status.departed))):
        if status.departed[index].name in names:  # It has come back.
            del status.departed[index]
    return status


def _estimate_the_rest(trainer: Status.Trainer, stream_rows: int | None) -> None:
    """A trainer ends at its `max_rows` or at the stream's end, whichever comes first."""
    trainer.ClearField("share_done")
    trainer.ClearField("seconds_left")
    # At least one row is left of a stream whose size was underestimated.
    limits = [] if stream_rows is None else [max(1, stream_rows - trainer.position.row)]
    if trainer.HasField("max_rows"):
        limits.append(max(0, trainer.max_rows - trainer.rows))
    trainer.finished |= 0 in limits
    if trainer.finished:
        trainer.share_done, trainer.seconds_left = 1, 0
    elif limits:
        trainer.share_done = trainer.rows / (trainer.rows + min(limits))
        if trainer.rows_per_second >= 1 and not (trainer.detached or trainer.HasField("seconds_gone")):
            trainer.seconds_left = min(limits) / (trainer.rows_per_second * trainer.world_size)


def _trainer(session: Session, furthest: int) -> Status.Trainer:
    trainer, wanted = session.trainer, session.subscription
    shares = (trainer.seconds_starved, trainer.seconds_held, session.seconds_blocked)
    return Status.Trainer(
        id=session.id,
        name=wanted.name,
        peer=session.peer,
        split=pb.SPLIT_VALIDATION if wanted.is_validation else pb.SPLIT_TRAIN,
        world_size=wanted.world_size,
        position=position_message(trainer.cursor.position),
        rows=wanted.earlier_rows + int(session.rows.total) * wanted.world_size,
        max_rows=wanted.max_rows,
        finished=trainer.has_reached_the_end,
        lag_rows=0 if wanted.is_validation else max(0, furthest - trainer.cursor.position.row),
        rows_per_second=session.rows.per_second,
        skipped_rows=trainer.cursor.skipped_rows,
        bottleneck=_bottleneck(*(meter.per_second for meter in shares)),
        waiting=trainer.waiting,
        detached=trainer.cursor.detached,
        shared_memory=session.carrier.name == Ring.name,
        direct=session.carrier.name == Direct.name,
    )


def _bottleneck(starved: float, held: float, blocked: float) -> str:
    """From shares of a trainer's time: with no rows harvested for it, held for others, and blocked in `next()`."""
    if starved + held > 0.25:  # If anything else were slower, the window would fill and this would fall to 0.
        return "harvester" if starved >= held else "other trainers"
    return "wire" if blocked - starved - held > 0.1 else "trainer"


def _memory() -> dict[str, int]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    reserved = {f"cuda:{index}": torch.cuda.memory_reserved(index) for index in gpus}
    return {"host": psutil.Process().memory_info().rss, **{name: size for name, size in reserved.items() if size}}
