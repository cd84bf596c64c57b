"""All the shards as one stream in this process, for a recording, which has one writer."""

import collections
import concurrent.futures
import itertools
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from activation_server.buffer.live import check_not_reshuffled
from activation_server.buffer.rows import Position, Rows, Step, Trace
from activation_server.buffer.share import shard_of_sequence
from activation_server.cluster.roster import POLL_SECONDS, Roster, outcome
from activation_server.cluster.shard import Pulled
from activation_server.prompts.answering import Conversation, Job
from activation_server.prompts.cache import Prompt


@dataclass(frozen=True, order=True)
class _Page:
    epoch: int
    number: int
    labels: np.ndarray = field(compare=False)
    acts: np.ndarray = field(compare=False)


@dataclass
class _Lane:
    position: Position
    pages: collections.deque[_Page] = field(default_factory=collections.deque)
    most_pages: int = 0
    pulling: "concurrent.futures.Future[Any] | None" = None
    has_ended: bool = False

    def add(self, pulled: Pulled) -> None:
        self.position = pulled.end
        if len(pulled.labels):
            numbers, firsts = np.unique(pulled.labels["page"], return_index=True)
            for number, (first, stop) in zip(numbers, itertools.pairwise([*firsts, None]), strict=True):
                self.pages.append(_Page(pulled.epoch, int(number), pulled.labels[first:stop], pulled.acts[first:stop]))
            self.most_pages = 2 * len(numbers)  # Two steps ahead, so that a shard rarely waits for another.


class JoinedStream:
    """Also its prompter."""

    def __init__(self, roster: Roster, report: Callable[[str], None] = lambda activity: None) -> None:
        """Starts the shards, and waits for them."""
        self._roster = roster
        self._dropped: list[dict[str, int]] = [{} for _ in range(roster.size)]
        roster.start()
        while waiting := roster.waiting():
            roster.check()
            report(waiting.reason)
            time.sleep(POLL_SECONDS)
        assert roster.description
        self.description = replace(roster.description, shard=None)

    def check(self, start: Position) -> None:
        check_not_reshuffled(start)

    def read(self, start: Position) -> Generator[Step, None, None]:
        lanes, row = [_Lane(start) for _ in range(self._roster.size)], start.row
        while any(lane.pages or not lane.has_ended for lane in lanes):
            pages = _next_pages(lanes)
            step = self._pull(lanes, 0 if pages else POLL_SECONDS)
            if pages:
                labels = np.concatenate([page.labels for page in pages])
                acts = torch.from_numpy(np.concatenate([page.acts for page in pages])).view(torch.bfloat16)
                step = replace(step, rows=Rows(pages[0].epoch, row, labels, acts))
                row += len(labels)
            if step.rows or step.activity:  # Trainers take any step for progress.
                yield replace(step, activity=step.activity or "harvesting")

    def validation(self) -> Generator[Rows, None, None]:
        yield from self._ask(0, "validation")

    def trace(self, sequence: int) -> Trace:
        return self._ask(shard_of_sequence(sequence, self._roster.size), "trace", sequence)

    def dropped(self) -> dict[str, int]:
        return dict(sum(map(collections.Counter, self._dropped), collections.Counter()))

    def epoch_rows(self) -> int:
        asked = [self._roster.call(shard, "epoch_rows", retry=True) for shard in range(self._roster.size)]
        return sum(map(self._wait, asked))

    def encode(self, given: str | Conversation | np.ndarray) -> Prompt:
        return self._ask(0, "encode", given)

    def answer(self, prompt: Prompt, on_harvest_thread: Callable[[Job], torch.Tensor]) -> torch.Tensor:
        return self._ask(0, "answer", prompt)

    def _pull(self, lanes: list[_Lane], seconds: float) -> Step:
        """Keeps every shard at work, and takes what has come. The activity is empty if nothing has."""
        self._roster.check()
        for shard, lane in enumerate(lanes):
            if not lane.pulling and not lane.has_ended and len(lane.pages) <= lane.most_pages:
                lane.pulling = self._roster.call(shard, "pull", lane.position, retry=True)
        pulling = [lane.pulling for lane in lanes if lane.pulling]
        done = concurrent.futures.wait(pulling, seconds, concurrent.futures.FIRST_COMPLETED).done
        step = Step("", buffer_fill=1.0)
        for shard, lane in enumerate(lanes):
            if lane.pulling and lane.pulling in done:
                pulled, lane.pulling = outcome(lane.pulling.result()), None
                if pulled is None:
                    lane.has_ended = True
                    continue
                lane.add(pulled)
                self._dropped[shard] = pulled.dropped
                step = replace(pulled.step, harvested_rows=step.harvested_rows + pulled.step.harvested_rows)
        return step

    def _ask(self, shard: int, method: str, *arguments: Any) -> Any:
        return self._wait(self._roster.call(shard, method, *arguments, retry=True))

    def _wait(self, future: "concurrent.futures.Future[Any]") -> Any:
        while not concurrent.futures.wait([future], POLL_SECONDS).done:
            self._roster.check()
        return outcome(future.result())


def _next_pages(lanes: list[_Lane]) -> list[_Page]:
    """In order and of one epoch, for as long as no shard may yet have an earlier one."""
    pages: list[_Page] = []
    while all(lane.pages or lane.has_ended for lane in lanes) and any(lane.pages for lane in lanes):
        earliest = min((lane.pages for lane in lanes if lane.pages), key=lambda queue: queue[0])
        if pages and earliest[0].epoch != pages[0].epoch:
            break
        pages.append(earliest.popleft())
    return pages
