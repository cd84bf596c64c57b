"""Sweeps on real servers: trainers that pause, lag and start late. The speeds are in `benchmarks/paces.py`."""

import threading
import time

import pytest

from activation_client import StreamTimeoutError
from benchmarks import sweeps
from tests.numbered import numbers
from tests.recording.support import run_record
from tests.rpc.calls import status, trainer
from tests.servers import eventually
from tests.streams import batches, rows_of


class Looping:
    """A trainer that reads until it is paused. A timeout or a wrong row ends it, and shows in `rows`."""

    def __init__(self, client, background):
        self._client, self._found = client, []
        self._may_run = threading.Event()
        self._may_run.set()
        self._reading = background(self._read)

    def _read(self):
        while self._may_run.wait(60):
            self._found += numbers([self._client.next_batch()])
            time.sleep(0.01)

    def pause(self):
        self._may_run.clear()

    def resume(self):
        self._may_run.set()

    @property
    def rows(self):
        assert not self._reading.done(), self._reading.exception()
        return self._found[:]

    def goes_on(self, rows=2000):
        goal = len(self.rows) + rows
        return eventually(lambda: len(self.rows) >= goal)


@pytest.fixture
def looping(connect, background):
    trainers = []

    def looping(address, **options):
        options = {"batch_size": 100, "timeout": 10} | options
        trainers.append(Looping(connect(address, **options), background))
        return trainers[-1]

    yield looping
    for each in trainers:
        each.resume()


def is_whole(rows):
    return rows == list(range(len(rows)))


@pytest.mark.parametrize("max_passes", [2, 3])
def test_all_go_on_after_one_trainer_pauses_and_another_pauses_for_longer(numbered, looping, max_passes):
    address = numbered(stall_timeout=0.4, step_rows=100, min_trainers=3, max_passes=max_passes).address
    first, second, steady = trainers = [looping(address) for _ in range(3)]
    for pausing, rows in ((first, 3000), (second, 9000)):
        pausing.goes_on(100)
        pausing.pause()
        steady.goes_on(rows)
        pausing.resume()

    assert all(each.goes_on() and is_whole(each.rows) for each in trainers)


def test_three_trainers_that_start_far_apart_take_turns_on_two_passes(numbered, looping):
    address, trainers = numbered(stall_timeout=0.4, step_rows=100, fill_steps=5, step_seconds=0.001).address, []
    for _ in range(3):
        trainers.append(looping(address))
        trainers[-1].goes_on(3000)

    assert all(each.goes_on() and is_whole(each.rows) for each in trainers)


def test_a_job_whose_ranks_wait_for_an_evaluation_goes_on_aligned(numbered, connect, looping):
    address = numbered(stall_timeout=0.4, step_rows=100).address
    others = [looping(address)]
    others[0].goes_on(3000)
    others.append(looping(address))
    ranks = [connect(address, rank=rank, world_size=4, batch_size=25, timeout=10) for rank in range(4)]
    found = [client.next_batch() for _ in range(5) for client in ranks]
    assert all(each.goes_on(3000) for each in others)
    found += [client.next_batch() for _ in range(30) for client in ranks]

    assert numbers(found) == list(range(3500)) and all(each.goes_on(100) for each in others)


def test_the_log_says_once_that_a_late_trainer_slows_the_others_and_names_the_remedies(numbered, looping):
    server = numbered(fill_steps=100, step_seconds=0.02, step_rows=100)
    looping(server.address, name="early").goes_on(1000)
    late = looping(server.address, name="late")
    late.goes_on(100)

    [line] = [line for line in server.stderr.splitlines() if "started late" in line]
    assert all(words in line for words in ("'late'", "slows the other", "--record", 'start="live"'))
    assert is_whole(late.rows)


def test_a_wait_for_a_pass_is_progress_and_is_explained_everywhere(numbered, connect, looping, background, caplog):
    server = numbered(max_passes=1, step_rows=100, step_seconds=0.05)
    looping(server.address).goes_on(1000)
    waiting = background(batches, connect(server.address, name="late", timeout=1), 1)
    reason = "all passes are in use (max_passes allows 1), so trainers take turns, and 0 are ahead of this one"
    eventually(lambda: reason in caplog.text and reason in server.stderr)

    assert trainer(server.address, "late").waiting == reason and not waiting.done()


def test_a_wait_for_a_pass_ends_if_the_harvest_hangs(numbered, connect, background, tmp_path):
    address = numbered(max_passes=1, gate=tmp_path / "gate", gate_at=3000).address
    background(batches, connect(address, batch_size=100))
    eventually(lambda: status(address).harvested_rows == 3000)

    with pytest.raises(StreamTimeoutError, match="take turns"):
        connect(address, timeout=1).next()


def test_a_client_that_was_left_open_does_not_hold_a_new_one(numbered, connect):
    address = numbered(stall_timeout=600).address
    left_open = connect(address)
    found = batches(left_open, 3)

    assert len(batches(connect(address, batch_size=100), 30)) == 30
    assert numbers(found + batches(left_open, 100)) == list(range(824))


def test_a_second_sweep_that_starts_at_the_beginning_gets_the_first_ones_rows(numbered, connect, background):
    address = numbered(min_trainers=3).address
    for _ in range(2):
        clients = [connect(address, batch_size=100, max_rows=3000) for _ in range(3)]
        reading = [background(batches, client) for client in clients]

        assert [numbers(each.result()) for each in reading] == [list(range(3000))] * 3


@pytest.mark.parametrize("mode", ["live", "--record", "--replay"])
def test_by_default_trainers_of_any_speed_have_passes_of_their_own(serve, launch, settings, connect, tmp_path, mode):
    """Each stops further on than the last, with a stall_timeout that never comes to its help."""
    flags = ["--window-bytes", 4096, "--stall-timeout", 600]
    if mode == "--replay":
        out = run_record(settings, tmp_path / "out", "--max-file-bytes", 4096)
        server = launch("serve", "--replay", out, "--port", 0, *flags)
    else:
        server = serve(*flags, *[mode, tmp_path / "out", "--max-file-bytes", 4096] * (mode != "live"), buffer_mult=2)
    clients = [connect(server.address, batch_size=2) for _ in range(4)]
    found = [batches(client, 1) for client in clients]
    for number, client in enumerate(clients):
        found[number] += batches(client, 60 * number + 1)
    passes = len(status(server.address).passes)
    found = [rows_of(its + batches(client)) for its, client in zip(found[::-1], clients[::-1], strict=True)]

    assert passes == 4 and len(set(found[0])) == 512 and found == found[:1] * 4


@pytest.mark.parametrize("sweep", ["equal, pausing at random", "speeds spread over ten times"])
@pytest.mark.parametrize("load", ["room", "no room"])
def test_in_a_short_simulation_the_schedule_is_near_the_better_plain_policy(sweep, load):
    found = sweeps.compare(sweep, load, n_rows=20_000_000)

    assert found.ratio(found.enough_passes) <= sweeps.TARGET


@pytest.mark.parametrize("scenario", sweeps.LATECOMERS)
def test_in_a_short_simulation_a_latecomer_costs_a_busy_harvesters_trainers_little(scenario):
    cost, target = sweeps.LATECOMERS[scenario]

    assert 0.1 < cost("no room", max_passes=2, n_rows=40_000_000) <= target
