"""What a trainer may ask, and the refusals."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from activation_client.v1 import activations_pb2 as pb
from activation_server.config.schema import MAX_BATCH_ROWS
from activation_server.rpc.messages import identity_of
from activation_server.stream.fingerprint import compare, differences
from activation_server.stream.interface import Description
from activation_server.stream.rows import BEGINNING, Position
from activation_server.transport.refusal import Refusal

Request = TypeVar("Request", bound=Message)

MAX_TRAINERS = 256
MAX_BATCH_BYTES = 2 << 30
LEAST_ALLOWANCE_BYTES = 4 << 30
MAX_QUERY_BYTES = 1 << 30
"""Of an answer beside the stream, and of an evaluation's upload."""
MAX_NAME_CHARACTERS = 200
MAX_WORLD_SIZE = 4096
SUBSCRIBE_SECONDS = 10
FACTOR_TOLERANCE = 2**-8
"""Relative: one rounding to bfloat16."""

_NO_POSITION = "start is not a position that a server has sent."


def parse(message: bytes, kind: type[Request]) -> Request:
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise Refusal(f"The message is not a {kind.__name__}.") from error


@dataclass(frozen=True, eq=False)
class Query:
    """A call beside the stream. It needs the models or the data, so it may have to wait."""

    method: str
    request: Any
    upload: bytearray = field(default_factory=bytearray)
    """The reconstruction that came with an `Evaluate`."""

    def response(self, **fields: Any) -> Any:
        return getattr(pb, f"{self.method}Response")(**fields)


def allowance_bytes(description: Description) -> int:
    """The most that all trainers' batches may hold outside the windows. Their rings may hold as much again."""
    return max(LEAST_ALLOWANCE_BYTES, MAX_TRAINERS * description.batch_size * description.layout.row_bytes)


def check_identity(expected: pb.Identity, actual: pb.Identity) -> None:
    """Refuses a trainer that was reading another stream."""
    if changes := compare(expected.fingerprint, actual.fingerprint):
        message = differences(expected.fingerprint, actual.fingerprint)
        if any(not change.way_back and not change.obstacle for change in changes):
            message += (
                " To keep the place in this stream, where rows may then be repeated or missed, load the state with "
                "strict=False."
            )
        raise _other_stream(message)
    _check_factors(expected, actual)


def check_continuation(earlier: pb.Identity, actual: pb.Identity) -> list[str]:
    """Refuses a trainer that cannot keep its place, for `strict=False`. Otherwise lists what differs."""
    changes = compare(earlier.fingerprint, actual.fingerprint)
    if obstacles := [change for change in changes if change.obstacle]:
        names = {change.name for change in obstacles}
        old, new = (
            {name: each.fingerprint[name] for name in names & set(each.fingerprint)} for each in (earlier, actual)
        )
        raise _other_stream(f"{differences(old, new)} Even strict=False cannot go on, because {obstacles[0].obstacle}.")
    _check_factors(earlier, actual)
    return list(map(str, changes))


def _check_factors(expected: pb.Identity, actual: pb.Identity) -> None:
    old, new = list(expected.factors), list(actual.factors)
    if len(old) != len(new) or not all(map(partial(math.isclose, rel_tol=FACTOR_TOLERANCE), old, new)):
        raise _other_stream(
            f"the factors were {_listed(old)} and are now {_listed(new)}, so the trainer's weights would not fit. "
            f"To keep the old ones, set normalize = {_listed(old)}."
        )


def _listed(factors: list[float]) -> str:
    """As few digits as give each float32 again, since gRPC limits an error's length."""
    return f"[{', '.join(str(np.float32(factor)) for factor in factors)}]"


def _other_stream(cause: str) -> Refusal:
    message = f"This is not the stream that the trainer was reading: {cause}"
    return Refusal(message, grpc.StatusCode.FAILED_PRECONDITION)


@dataclass(frozen=True)
class Subscription:
    """What a trainer asked for in its `Subscribe`, checked and with the defaults filled in."""

    name: str
    is_validation: bool
    start: Position | None
    may_skip: bool
    wants_runs: bool
    keeps_last_rows: bool
    batch_size: int
    rank: int
    world_size: int
    sites: list[int]
    """Empty for all of them, in the server's order."""
    row_bytes: int
    wants_ring: bool
    wants_direct: bool
    trainer_id: int
    """0 unless the trainer reads from shards."""
    earlier_rows: int
    """Of shards, only the first counts these, so that their statuses can be added up."""
    max_rows: int | None

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def batch_bytes(self) -> int:
        return self.batch_size * self.row_bytes


def check_subscription(request: pb.Subscribe, description: Description) -> Subscription:
    batch_size = request.batch_size if request.HasField("batch_size") else description.batch_size
    world_size = request.world_size if request.HasField("world_size") else 1
    all_sites = list(range(len(description.sites)))
    sites = list(request.sites) or all_sites
    row_bytes = description.layout.select([site for site in sites if site in all_sites]).row_bytes
    batch_bytes = batch_size * row_bytes
    start = check_position(request.start) if request.HasField("start") else None
    _check_shard(request, description.shard)
    if request.HasField("expected"):
        check_identity(request.expected, identity_of(description))

    faults = {
        f"name is longer than {MAX_NAME_CHARACTERS} characters.": len(request.name) > MAX_NAME_CHARACTERS,
        f"split {request.split} is unknown.": request.split not in (pb.SPLIT_TRAIN, pb.SPLIT_VALIDATION),
        f"batch_size is {batch_size}, and must be 1 to {MAX_BATCH_ROWS}.": not 1 <= batch_size <= MAX_BATCH_ROWS,
        f"sites has {max(sites)}, but the server's sites are 0 to {all_sites[-1]}.": max(sites) > all_sites[-1],
        "earlier_rows is more than any stream has.": request.earlier_rows >= 2**62,
        "sites names a site twice.": len(set(sites)) < len(sites),
        f"A batch would be {batch_bytes} bytes, and the limit is {MAX_BATCH_BYTES}.": batch_bytes > MAX_BATCH_BYTES,
        f"world_size is {world_size}, and must be 1 to {MAX_WORLD_SIZE}.": not 1 <= world_size <= MAX_WORLD_SIZE,
        f"rank {request.rank} is not below world_size {world_size}.": request.rank >= world_size,
        "Ranks need a start, and may not skip.": world_size > 1 and (start is None or request.may_skip),
        "Ranks get equal batches, so they cannot set keeps_last_rows.": world_size > 1 and request.keeps_last_rows,
        "A start past the beginning needs the expected identity.": (
            start not in (None, BEGINNING) and not request.HasField("expected")
        ),
        # A shard may have no row before a place that is past the beginning.
        _NO_POSITION: start is not None and description.shard is None and (start == BEGINNING) != (start.row == 0),
    }
    for message, applies in faults.items():
        if applies:
            raise Refusal(message)
    return Subscription(
        name=request.name,
        is_validation=request.split == pb.SPLIT_VALIDATION,
        start=start,
        may_skip=request.may_skip,
        wants_runs=request.wants_runs,
        keeps_last_rows=request.keeps_last_rows,
        batch_size=batch_size,
        rank=request.rank,
        world_size=world_size,
        sites=[] if sites == all_sites else sites,
        row_bytes=row_bytes,
        wants_ring=request.wants_ring,
        wants_direct=request.wants_direct,
        trainer_id=request.share.trainer_id,
        earlier_rows=0 if request.share.shard else request.earlier_rows,
        max_rows=_reachable_rows(request, batch_size * world_size),
    )


def _reachable_rows(request: pb.Subscribe, global_batch: int) -> int | None:
    """`max_rows`, less what would not fill a batch."""
    if not request.HasField("max_rows"):
        return None
    return request.max_rows - max(0, request.max_rows - request.earlier_rows) % global_batch


def _check_shard(request: pb.Subscribe, shard: int | None) -> None:
    if not request.HasField("share"):
        if shard is not None:
            raise Refusal(f"This is shard {shard}, which has only part of the stream. Call the service's own port.")
    elif request.share.shard != shard:  # The port has been taken over since the trainer asked for addresses.
        raise Refusal(f"Shard {request.share.shard} is no longer here.", grpc.StatusCode.UNAVAILABLE)


def check_position(message: pb.Position) -> Position:
    if max(message.epoch, message.page, message.row) >= 2**62:
        raise Refusal(_NO_POSITION)
    return Position(message.epoch, message.page, message.offset, message.row)
