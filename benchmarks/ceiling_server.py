"""One side of `ceiling.py`. It runs on today's source or the release's, whichever is on the path.

Each line of standard input holds a config's keys. That config's harvest gets a turn, and its rate is printed.
"""

import asyncio
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

import activation_server
from activation_server.config.loading import validate
from activation_server.harvest.harvester import Harvester

TURN_SECONDS = 0.6
IS_TODAY = Path(activation_server.__file__).with_name("sharing").is_dir()


def make_models_free() -> None:
    """The first forward batch of each shape is real, and stands for all later ones."""
    run, results = Harvester.run, {}

    def run_once(self: Harvester, sequences: list[Any]) -> torch.Tensor:
        if (shape := (len(sequences), len(sequences[0]))) not in results:
            results[shape] = run(self, sequences)
        return results[shape]

    Harvester.run = run_once


def open_today(config: Any) -> tuple[Any, Any]:
    from activation_server.sharing.harvest_loop import HarvestLoop
    from activation_server.sharing.passes import Cursor
    from activation_server.startup import open_live
    from activation_server.transport.carriers import into_messages
    from activation_server.worker import Worker

    served = open_live(config, lambda activity: None)
    loop = HarvestLoop(served.stream, served.policy, served.pass_limit, Worker("harvest"), into_messages)
    return loop, Cursor(name="trainer")


def open_released(config: Any) -> tuple[Any, Any]:
    from activation_server.buffer.assembly import open_stream
    from activation_server.serving.opening import policy_of
    from activation_server.serving.pump import Pump, harvest_validation
    from activation_server.serving.schedule import Cursor
    from activation_server.serving.worker import Worker

    stream = open_stream(config)
    loop = Pump(stream, harvest_validation(stream), policy_of(config, stream), Worker("harvest"))
    return loop, Cursor(name="trainer")


class Harvest:
    """A harvest loop and its one trainer, on an event loop that stands still between turns."""

    def __init__(self, keys: dict[str, Any]) -> None:
        config = validate(keys)
        opener = open_today if IS_TODAY else open_released
        self._loop, self._cursor = opener(config)
        self._events = asyncio.new_event_loop()
        self._task = self._events.create_task(self._loop.run())
        self._loop.schedule.join(self._cursor, time.monotonic())
        while self._cursor.position.row < 2 * config.capacity:  # The folded pages at the start are not typical.
            self.rows_per_second()

    def rows_per_second(self) -> float:
        return self._events.run_until_complete(self._turn())

    async def _turn(self) -> float:
        self._skip_to_the_end()
        began, first_row = time.perf_counter(), self._cursor.position.row
        while (seconds := time.perf_counter() - began) < TURN_SECONDS:
            await asyncio.sleep(0.01)
            self._skip_to_the_end()
        return (self._cursor.position.row - first_row) / seconds

    def _skip_to_the_end(self) -> None:
        """Sending the rows is not the harvest's work."""
        if self._task.done():
            self._task.result()
        self._loop.schedule.read(self._cursor, 1, time.monotonic())
        self._cursor.position = self._cursor.home.window.end
        self._loop.nudge()


def main() -> None:
    assert activation_server.__file__.startswith(sys.argv[1]), activation_server.__file__
    torch.set_num_threads(1)  # On a GPU, one thread launches all of this.
    make_models_free()
    harvests: dict[str, Harvest] = {}
    for request in sys.stdin:
        if request not in harvests:
            harvests[request] = Harvest(json.loads(request))
        print(harvests[request].rows_per_second(), flush=True)


if __name__ == "__main__":
    main()
