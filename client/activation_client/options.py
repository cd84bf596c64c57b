"""Checks a client's options, and turns them into a subscription."""

import contextlib
import operator
import os
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np

from activation_client.errors import RequestError
from activation_client.info import Site
from activation_client.v1 import activations_pb2 as pb

_SPLITS = {"train": pb.SPLIT_TRAIN, "validation": pb.SPLIT_VALIDATION}


def whole_number(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= most:
            return number
    raise RequestError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")


def _one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise RequestError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def site_list(sites: Any) -> list[int | str]:
    """Empty for all."""
    if sites is None:
        return []
    if not (listed := [sites] if np.ndim(sites) == 0 else list(sites)):
        raise RequestError("sites is empty. Leave it out to get them all.")
    return [site if isinstance(site, str) else whole_number("each of sites", site, 0) for site in listed]


def expected_names(expect: Any) -> str | list[str] | None:
    if expect is None or isinstance(expect, str):
        return expect
    if isinstance(expect, list | tuple) and all(isinstance(each, str | Site) for each in expect):
        return [each if isinstance(each, str) else f"{each.model}:{each.hook}" for each in expect]
    raise RequestError(f"expect must be a list with a 'model:hook' for each site, not {expect!r}.")


def subscription(
    *,
    name: str | None,
    split: str,
    batch_size: int | None,
    rank: int,
    world_size: int,
    start: str,
    on_gap: str,
    wants_ring: bool,
    wants_direct: bool,
) -> pb.Subscribe:
    world_size = whole_number("world_size", world_size, 1)
    _one_of("split", split, list(_SPLITS))
    _one_of("start", start, ["beginning", "live"])
    _one_of("on_gap", on_gap, ["wait", "skip"])
    if world_size > 1 and (start == "live" or on_gap == "skip"):
        raise RequestError("Ranks must stay aligned, so with world_size > 1 there is no start='live' or on_gap='skip'.")
    label = f"{socket.gethostname()}:{os.getpid()}" if name is None else str(name)
    return pb.Subscribe(
        name=label.encode(errors="backslashreplace").decode(),  # One taken from a path may not be Unicode.
        split=_SPLITS[split],
        batch_size=None if batch_size is None else whole_number("batch_size", batch_size, 1),
        rank=whole_number("rank", rank, 0, world_size - 1),
        world_size=world_size,
        start=pb.Position() if start == "beginning" or split == "validation" else None,
        may_skip=on_gap == "skip",
        wants_ring=wants_ring,
        wants_direct=wants_direct,
    )
