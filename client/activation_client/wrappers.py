"""Notices frameworks that would lose or repeat rows between the client and the training step.

A framework tells the iterator that it wraps nothing about itself, so its loops are recognized on the call stack, by
name. One that is not recognized goes unchecked. `make recipes` runs these checks under the real frameworks.
"""

import itertools
import sys
import traceback
import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch

from activation_client.errors import RequestError, StateMismatchError
from activation_client.stream.endpoint import log

_DIVIDING = {
    ("accelerate.data_loader", "DataLoaderDispatcher.__iter__"),
    ("accelerate.data_loader", "IterableDatasetShard.__iter__"),
}
_READING_AHEAD = {
    ("accelerate.data_loader", "DataLoaderDispatcher.__iter__"): "Accelerate",
    ("accelerate.data_loader", "DataLoaderShard.__iter__"): "Accelerate",
    **{
        (f"{package}.loops.fetchers", f"_PrefetchDataFetcher.{method}"): "Lightning"
        for package in ("lightning.pytorch", "pytorch_lightning")
        for method in ("__iter__", "__next__")
    },
}
_PACKAGES = ("accelerate", "lightning", "pytorch_lightning", "torch", "torchdata")
_SAVES_IN_TIME = ("accelerate.data_loader", "DataLoaderAdapter._update_state_dict")  # Just before it reads ahead.
_REMEDY = "Read with next_batch(), and continue from the batch.state of the last batch that was trained on."


class Wrappers:
    """What is known of the loops that read one client."""

    def __init__(self) -> None:
        self.read_ahead_by: str | None = None
        """The framework that holds a batch which has not been trained on."""
        self._holds_stale_batch = False
        self._has_warned = False
        self._iterators: weakref.WeakSet[object] = weakref.WeakSet()
        """Those that loops have read through. A new loop makes at least one new iterator."""

    def note_load(self) -> None:
        """A state has been loaded, so a batch that a framework has read ahead is from the wrong place."""
        self._holds_stale_batch |= self.read_ahead_by is not None
        self.read_ahead_by = None

    def check(self, world_size: int, split: str) -> None:
        """Call it before each batch is returned."""
        frames = _callers()
        if world_size > 1 and frames.keys() & _DIVIDING and _process_group()[1] > 1:
            raise RequestError(
                f"This client reads 1/{world_size} of the stream, and accelerator.prepare divides that among the "
                "ranks again, so the rest would never be trained on. Leave the loader out of accelerator.prepare."
            )
        loop = next((name for name in _READING_AHEAD if name in frames), None)
        if loop is None or split != "train":
            return
        framework = _READING_AHEAD[loop]
        if framework == "Lightning" and getattr(frames[loop].f_locals["self"], "length", 0) is not None:
            return  # It reads ahead only to find the end of a loader of unknown length.
        iterators = _iterators_under(frames[loop])
        is_new = loop[1].endswith("__iter__") and not iterators <= self._iterators
        if is_new and self.read_ahead_by:
            raise RequestError(f"{self.read_ahead_by} read a batch ahead, and lost it when its loop ended. {_REMEDY}")
        if self._holds_stale_batch and not is_new:
            raise RequestError(f"A state was loaded after {framework} had read a batch. Load it before the loop.")
        self._iterators |= iterators
        self.read_ahead_by, self._holds_stale_batch = framework, False

    def marked(self, state: dict[str, Any]) -> dict[str, Any]:
        """A state that is ahead does harm only when it is loaded, so that is when it is an error."""
        if not self.read_ahead_by or _SAVES_IN_TIME in _callers():
            return state
        if not self._has_warned:
            self._has_warned = True
            log.warning("This state cannot be resumed, because %s has read ahead. %s", self.read_ahead_by, _REMEDY)
        return state | {"read_ahead_by": self.read_ahead_by}


def check_unmarked(state: Mapping[str, Any]) -> None:
    if framework := state.get("read_ahead_by"):
        raise StateMismatchError(
            f"When this state was saved, {framework} had read ahead of the training step, so resuming would skip "
            f"rows. {_REMEDY} To accept the gap this once, delete the state's 'read_ahead_by'."
        )


def check_worker(made_in_worker: bool, rank: int, world_size: int) -> None:
    """Each of a DataLoader's workers must have made its own client, and with a rank of its own."""
    if (worker := torch.utils.data.get_worker_info()) is None:
        return
    each, left = divmod(world_size, worker.num_workers)
    if not made_in_worker or left or worker.id not in (rank % worker.num_workers, rank // each):
        raise RequestError(
            "A DataLoader's workers would read the same rows. Use num_workers=0: the client already prefetches."
        )


def check_rank(rank: int, world_size: int, is_given: bool) -> None:
    """Under `torch.distributed`, two processes get the same rows only if the client was told that they should."""
    own_rank, processes = _process_group()
    if rank == own_rank or processes == 1:
        return
    if world_size == processes or not (is_given or _callers().keys() & _DIVIDING):
        raise RequestError(
            f"This process is rank {own_rank} of {processes}, but its client has rank={rank}, so it would get the "
            f"same rows as another rank. For data-parallel training, give it rank={own_rank}, world_size={processes}. "
            "If each process should get the whole stream, give it world_size=1."
        )


def _callers() -> dict[tuple[Any, str], FrameType]:
    """The stack by module and function, or nothing if no framework is imported.

    It leaves out the frame that asks, which would then be in a cycle with the result.
    """
    if not any(module in sys.modules for module, _ in _READING_AHEAD):
        return {}
    stack = traceback.walk_stack(sys._getframe(2))
    return {(frame.f_globals.get("__name__"), frame.f_code.co_qualname): frame for frame, _ in stack}


def _iterators_under(loop: FrameType) -> weakref.WeakSet[object]:
    """The frameworks' own iterators that `loop` is reading through, as far down as the user's code."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    downwards = reversed(list(itertools.takewhile(lambda frame: frame is not loop, stack)))
    own = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").split(".")[0] in _PACKAGES, downwards)
    return weakref.WeakSet(frame.f_locals["self"] for frame in own if frame.f_code.co_name == "__next__")


def _process_group() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
