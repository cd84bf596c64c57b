"""What the server and its trainers are doing, and what limits their rate."""

from collections.abc import Iterable, Mapping

import psutil
import torch

from activation_client.v1 import activations_pb2 as pb
from activation_server.rpc.messages import position_message
from activation_server.rpc.session import Session
from activation_server.sharing.harvest_loop import HarvestLoop
from activation_server.sharing.meters import Meter
from activation_server.transport.carriers import Direct, Ring

Status = pb.GetStatusResponse


def bottleneck(starved: float, held: float, blocked: float) -> str:
    """From shares of a trainer's time: with no rows harvested for it, held for others, and blocked in `next()`."""
    if starved + held > 0.25:  # If anything else were slower, the window would fill and this would fall to 0.
        return "harvester" if starved >= held else "other trainers"
    return "wire" if blocked - starved - held > 0.1 else "trainer"


def overall_bottleneck(trainers: Iterable[Status.Trainer]) -> str:
    verdicts = {trainer.bottleneck for trainer in trainers if trainer.split == pb.SPLIT_TRAIN}
    return next((cause for cause in ("harvester", "wire") if cause in verdicts), "trainer" if verdicts else "none")


def status_of(loop: HarvestLoop, sessions: list[Session], sent_rows: Meter, left_out: Mapping[str, int]) -> Status:
    passes = loop.schedule.passes
    furthest = max((pass_.window.end.row for pass_ in passes), default=0)
    trainers = [_trainer(session, furthest) for session in sessions]
    return Status(
        state="serving",
        harvested_rows=int(loop.harvested_rows.total),
        harvested_rows_per_second=loop.harvested_rows.per_second,
        sent_rows=int(sent_rows.total),
        sent_rows_per_second=sent_rows.per_second,
        dropped={**loop.stream.dropped(), **left_out},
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
        trainers=trainers,
        bottleneck=overall_bottleneck(trainers),
    )


def _trainer(session: Session, furthest: int) -> Status.Trainer:
    trainer, is_validation = session.trainer, session.subscription.is_validation
    shares = (trainer.seconds_starved, trainer.seconds_held, session.seconds_blocked)
    return Status.Trainer(
        id=session.id,
        name=session.subscription.name,
        peer=session.peer,
        split=pb.SPLIT_VALIDATION if is_validation else pb.SPLIT_TRAIN,
        position=position_message(trainer.cursor.position),
        lag_rows=0 if is_validation else max(0, furthest - trainer.cursor.position.row),
        rows_per_second=session.rows.per_second,
        skipped_rows=trainer.cursor.skipped_rows,
        bottleneck=bottleneck(*(meter.per_second for meter in shares)),
        waiting=trainer.waiting,
        detached=trainer.cursor.detached,
        shared_memory=session.carrier.name == Ring.name,
        direct=session.carrier.name == Direct.name,
    )


def _memory() -> dict[str, int]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    reserved = {f"cuda:{index}": torch.cuda.memory_reserved(index) for index in gpus}
    return {"host": psutil.Process().memory_info().rss, **{name: size for name, size in reserved.items() if size}}
