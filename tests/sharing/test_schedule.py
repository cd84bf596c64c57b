"""The scheduler alone, driven by hand and by a state machine. Row r is at page r // 10, offset r % 10."""

import collections
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from activation_client.core.layout import LABELS
from activation_server.sharing.passes import Cursor, Policy, Wait
from activation_server.sharing.schedule import Schedule
from activation_server.stream.rows import BEGINNING, Position, Rows
from tests.numbered import PAGE_ROWS, labels_of

ROW_BYTES = 2 + LABELS.itemsize
STALL = 30.0
STEP = 8
TICK = 0.25
"""The seconds of a step, where time passes by itself."""


def before(row):
    """The position that a server would have sent after `row` rows."""
    page, offset = divmod(row - 1, PAGE_ROWS)
    return Position(0, page, offset + 1, row) if row else BEGINNING


class World:
    """A schedule, with a clock and a harvester that only count."""

    def __init__(self, window=40, max_passes=2, min_trainers=1, reach=80, n_rows=10**6, refills=False, **policy):
        """With `refills`, a pass gives no row until it has harvested `reach`."""
        self.schedule = Schedule(Policy(window * ROW_BYTES, min_trainers, STALL, reach, **policy), max_passes)
        self.refill_steps = reach // STEP if refills else 0
        self.window, self.n_rows = window, n_rows
        self.now = 0.0
        self.steps = collections.Counter()
        self.harvested = 0

    def join(self, row=None, may_skip=False):
        cursor = Cursor("", before(row or 0), live=row is None, may_skip=may_skip)
        self.schedule.join(cursor, self.now)
        return cursor

    def choose(self):
        return self.schedule.next_to_harvest(self.now)

    def finish_step(self, pass_, size=STEP):
        first = pass_.window.end.row
        self.steps[pass_] += 1
        rows = np.arange(first, min(first + size * (self.steps[pass_] > self.refill_steps), self.n_rows))
        self.harvested += len(rows)
        runs = [Rows(0, first, labels_of(rows), np.zeros((len(rows), 1), np.int16))] if len(rows) else []
        self.schedule.finish_step(pass_, runs, STEP, self.now)
        pass_.window.finished = first >= self.n_rows

    def harvest(self):
        if pass_ := self.choose():
            self.finish_step(pass_)
        return pass_

    def read(self, cursor, max_rows=STEP):
        found = self.schedule.read(cursor, max_rows, self.now)
        return found if isinstance(found, Wait) else found.labels["sequence"].tolist()

    def run(self, cursors, rounds):
        """In each round there is one step, and each cursor reads all that it can."""
        got = {cursor: [] for cursor in cursors}
        for _ in range(rounds):
            self.harvest()
            for cursor in cursors:
                while isinstance(rows := self.read(cursor), list):
                    got[cursor] += rows
        return list(got.values())

    def train(self, paces, seconds):
        """Time passes. Each cursor takes a step's rows once in so many ticks. Returns how many rows each got."""
        got, due = dict.fromkeys(paces, 0), dict.fromkeys(paces, 0)
        for tick in range(int(seconds / TICK)):
            pass_ = self.choose()
            self.now += TICK
            if pass_:
                self.finish_step(pass_)
            for cursor, pace in paces.items():
                if tick >= due[cursor] and isinstance(rows := self.read(cursor), list):
                    got[cursor], due[cursor] = got[cursor] + len(rows), tick + pace
        return list(got.values())


@dataclass(eq=False)
class Trainer:
    cursor: Cursor
    next_row: int | None
    """None until a live trainer has been given a place."""
    active_at: float
    skipped: int = 0


class Machine(RuleBasedStateMachine):
    """A step is chosen and finished by separate rules, because trainers come and go while the models run."""

    @initialize(
        window=st.sampled_from([1, 8, 20, 40]),
        max_passes=st.integers(1, 3),
        min_trainers=st.sampled_from([1, 1, 1, 3]),
        reach=st.sampled_from([0, 30, 80]),
        n_rows=st.sampled_from([200, 10**6]),
        reads_recording=st.sampled_from([False, False, True]),
    )
    def start(self, **policy):
        self.world = World(refills=True, **policy)
        self.schedule = self.world.schedule
        self.trainers, self.in_flight, self.released = [], None, False

    @precondition(lambda self: len(self.trainers) < 6)
    @rule(row=st.none() | st.just(0) | st.integers(0, 200), may_skip=st.sampled_from([False, False, True]))
    def join(self, row, may_skip):
        self.trainers.append(Trainer(self.world.join(row, may_skip), row, self.world.now))
        self.released |= bool(row) or len(self.trainers) >= self.schedule.policy.min_trainers

    @precondition(lambda self: self.trainers)
    @rule(pick=st.integers(0, 5), returns=st.booleans())
    def leave(self, pick, returns):
        trainer = self.trainers.pop(pick % len(self.trainers))
        self.schedule.leave(trainer.cursor)
        if returns:
            self.join(trainer.next_row, trainer.cursor.may_skip)

    @precondition(lambda self: self.trainers)
    @rule(pick=st.integers(0, 5), max_rows=st.integers(1, 12), times=st.integers(1, 8), harvests=st.booleans())
    def train(self, pick, max_rows, times, harvests):
        for _ in range(times):
            self.read(self.trainers[pick % len(self.trainers)], max_rows)
            if harvests:
                self.pump(STEP)

    @rule(size=st.integers(0, STEP))
    def pump(self, size):
        if self.in_flight:
            self.world.finish_step(self.in_flight, size)
        self.in_flight = self.world.choose()

    @rule(seconds=st.sampled_from([1.0, STALL - 1, STALL]))
    def wait(self, seconds):
        self.world.now += seconds

    @precondition(lambda self: self.released and len(self.trainers) > 1)
    @rule(paces=st.lists(st.sampled_from([1, 1, 2, 5, 20, 100, 200]), min_size=6, max_size=6))
    def sweep(self, paces):
        """Each trainer reads once in so many ticks, and asks at every tick until it is served. No wait is long."""
        # Harvesting up to a trainer's place may take as long again as the refill, and others get a step in eight.
        refill = (2 * self.world.refill_steps + 3) * TICK * 8 / 7
        bound = STALL + len(self.trainers) * (STALL / 4 + refill)
        due = dict.fromkeys(self.trainers, self.world.now)
        for _ in range(int(1.5 * bound / TICK)):
            self.world.now += TICK
            self.pump(STEP)
            for trainer, pace in zip(self.trainers, paces, strict=False):
                if self.world.now >= due[trainer]:
                    assert self.world.now - due[trainer] <= bound
                    if (found := self.read(trainer, STEP)) is Wait.END or isinstance(found, list):
                        due[trainer] = self.world.now + pace * TICK

    def read(self, trainer, max_rows):
        cursor, trainer.active_at = trainer.cursor, self.world.now
        if trainer.next_row is None:
            self.schedule.settle(self.world.now)
            trainer.next_row = trainer.skipped = cursor.position.row  # The rows that it missed count as skipped.
        found = self.world.read(cursor, max_rows)
        if skipped := cursor.skipped_rows - trainer.skipped:
            assert cursor.may_skip and skipped > 0
            trainer.skipped, trainer.next_row = cursor.skipped_rows, trainer.next_row + skipped
        assert (found is Wait.MIN_TRAINERS) == (not self.released)
        if isinstance(found, list):
            assert 1 <= len(found) <= max_rows
            assert found == list(range(trainer.next_row, trainer.next_row + len(found)))
            trainer.next_row += len(found)
        elif found is Wait.END:
            assert trainer.next_row == self.world.n_rows
        assert cursor.position.row == trainer.next_row
        return found

    @invariant()
    def memory_is_bounded(self):
        assert len(self.schedule.passes) <= self.schedule.max_passes
        for pass_ in self.schedule.passes:
            assert pass_.window.n_bytes == (pass_.window.end.row - pass_.window.start.row) * ROW_BYTES
            assert pass_.window.n_bytes <= (self.world.window + STEP) * ROW_BYTES

    @invariant()
    def only_paused_trainers_lose_their_rows(self):
        for trainer in self.trainers:
            cursor = trainer.cursor
            assert [p for p in self.schedule.passes if cursor in p.cursors] == ([cursor.home] if cursor.home else [])
            assert not cursor.detached or self.world.now - trainer.active_at >= 1
            assert not cursor.home or cursor.may_skip or cursor.home.window.start <= cursor.position

    def teardown(self):
        """From any state, half the trainers stop. The rest reach the end, and then they do."""
        if not getattr(self, "released", False) or self.world.n_rows > 200:
            return
        for group in (self.trainers[::2], self.trainers[1::2]):
            for _ in range(1200):
                self.world.now += TICK
                self.pump(STEP)
                for trainer in list(group):
                    if self.read(trainer, STEP) is Wait.END:
                        self.schedule.leave(trainer.cursor)
                        group.remove(trainer)
                self.memory_is_bounded()
                if not group:
                    break
            assert not group, "deadlock"


TestEveryRowComesOnceInBoundedMemoryAndTime = Machine.TestCase
# Shrinking a case with sweeps in it takes many minutes.
TestEveryRowComesOnceInBoundedMemoryAndTime.settings = settings(
    max_examples=50, stateful_step_count=30, phases=[Phase.generate]
)


def test_near_cursors_share_one_pass_from_the_earliest():
    world = World()
    starts = [1030, 1000, 1015]
    got = world.run([world.join(row) for row in starts], rounds=50)

    assert got == [list(range(row, 1400)) for row in starts]
    assert world.harvested == 400


def test_a_pass_that_has_served_nothing_starts_again_for_an_earlier_neighbour():
    world = World(max_passes=1)
    later = world.join(1030)
    world.finish_step(world.choose(), size=0)
    got = world.run([later, world.join(1000)], rounds=10)

    assert got == [list(range(1030, 1080)), list(range(1000, 1080))]


def test_a_trailing_pass_gets_seven_steps_in_eight_and_then_merges():
    world = World()
    leader, trailer = world.join(400), world.join(0)
    world.train({leader: 1, trailer: 1}, seconds=8 * TICK)
    assert world.train({leader: 1, trailer: 1}, seconds=40 * TICK) == [5 * STEP, 35 * STEP]

    start, behind = trailer.position.row, world.run([leader, trailer], rounds=80)[1]
    assert trailer.home is leader.home and behind == list(range(start, leader.position.row))
    world.steps.clear()
    world.run([leader, trailer], rounds=20)
    assert world.steps == {leader.home: 20}


@pytest.mark.parametrize(
    ("pace", "policy", "slows"), [(1, {}, True), (4, {}, False), (1, {"reads_recording": True}, False)]
)
def test_a_late_trainer_is_charged_only_while_others_wait_for_a_harvest_because_of_it(pace, policy, slows):
    world = World(**policy)
    early = world.join(0)
    world.train({early: pace}, seconds=60)
    late = world.join(0)
    world.train({early: pace, late: pace}, seconds=10)

    assert early.seconds_others_waited == 0
    # The late one gets seven steps in eight, and during the first of them the other is still training.
    assert late.seconds_others_waited == (pytest.approx(10 * 6 / 8, abs=0.5) if slows else 0)


def test_with_no_pass_to_spare_a_stalled_cursor_holds_others_for_the_stall_timeout_and_then_continues_exactly():
    world = World(max_passes=1)
    fast, stalled = world.join(0), world.join(0)
    world.run([fast, stalled], rounds=2)
    world.now = STALL - 0.01
    assert world.run([fast], rounds=50) == [list(range(16, 16 + 40))]
    assert world.read(fast) is Wait.SLOWER_TRAINER

    world.now = STALL
    assert world.run([fast], rounds=50) == [list(range(56, 456))]
    world.schedule.leave(fast)
    assert stalled.detached and world.run([stalled], rounds=4)[0][:16] == list(range(16, 32))


def test_a_stalled_cursor_that_holds_nobody_back_keeps_its_pass():
    world = World()
    resting = world.join(0)
    world.run([resting], rounds=2)
    world.now = 10 * STALL
    newcomer = world.join(5000)

    assert world.read(newcomer) is Wait.HARVEST
    assert not resting.detached


def test_a_cursor_with_no_free_pass_waits_until_one_is_abandoned():
    world = World(max_passes=1)
    owner = world.join(0)
    world.run([owner], rounds=2)
    waiter = world.join(5000)
    assert world.run([owner, waiter], rounds=20)[1] == [] and world.read(waiter) is Wait.FREE_PASS

    world.now = STALL
    world.read(waiter)
    assert world.run([waiter], rounds=2) == [list(range(5000, 5016))]


def test_a_cursor_that_may_skip_holds_nobody_back_and_counts_what_it_missed():
    world = World()
    fast, skipper = world.join(0), world.join(0, may_skip=True)

    assert world.run([fast], rounds=50) == [list(range(400))]
    assert world.read(skipper) == list(range(360, 368)) and skipper.skipped_rows == 360


def test_a_cursor_does_not_skip_to_a_position_that_no_row_has_confirmed():
    world = World()
    world.join(5000)
    skipper = world.join(8, may_skip=True)

    assert world.read(skipper) is Wait.HARVEST and skipper.position.row == 8


def test_a_pass_fills_half_its_window_ahead_and_keeps_the_other_half_behind():
    world = World(window=80)
    cursor = world.join(0)
    world.run([cursor], rounds=25)
    while world.harvest():
        pass

    assert (cursor.home.window.start.row, cursor.position.row, cursor.home.window.end.row) == (160, 200, 240)


def test_trainers_that_join_during_each_step_cannot_stretch_the_window():
    world = World()
    leader = world.join(0)
    world.run([leader], rounds=10)
    for _ in range(20):
        pass_ = world.choose()
        visitor = world.join()
        world.schedule.settle(world.now)
        world.finish_step(pass_)
        world.schedule.leave(visitor)
        world.read(leader)

    assert leader.home.window.n_bytes <= (40 + STEP) * ROW_BYTES


def test_the_trainer_that_completes_min_trainers_during_a_step_still_gets_the_first_row():
    world = World(window=20, min_trainers=2)
    early = world.join()
    world.harvest()
    pass_ = world.choose()
    late = world.join()
    world.read(early)
    world.finish_step(pass_, size=16)

    assert world.read(late) == list(range(8))


def test_a_slow_trainer_gets_a_pass_of_its_own_while_the_harvester_has_room():
    world = World(refills=True)
    fast, slow = world.join(0), world.join(0)
    got = world.train({fast: 4, slow: 20}, seconds=300)

    assert fast.home is not slow.home
    assert got[0] >= 0.95 * 300 / TICK / 4 * STEP and got[1] >= 0.95 * 300 / TICK / 20 * STEP


def test_a_slower_trainer_is_waited_for_if_a_second_pass_would_cost_more_than_it_gives():
    world = World(refills=True, max_passes=8)
    fast, slow = world.join(0), world.join(0)
    world.train({fast: 1, slow: 2}, seconds=300)

    assert len(world.steps) == 1


def test_over_a_recording_nobody_waits_for_a_slower_trainer():
    world = World(reads_recording=True)
    fast, slow = world.join(0), world.join(0)
    world.run([fast, slow], rounds=2)

    assert world.run([fast], rounds=50)[0][:300] == list(range(16, 316)) and world.now == 0
    assert world.read(slow) == list(range(16, 24))


def test_trainers_that_paused_apart_come_back_together_when_the_harvester_is_the_limit():
    world = World(refills=True, max_passes=8)
    cursors = [world.join(row) for row in (0, 400, 800, 1200)]
    world.train(dict.fromkeys(cursors, 1), seconds=200)
    harvested = world.harvested
    got = world.train(dict.fromkeys(cursors, 1), seconds=100)

    assert len({cursor.home for cursor in cursors}) == 1 and got == [world.harvested - harvested] * 4


def test_the_harvest_of_a_suspended_pass_goes_to_the_others():
    world = World()
    behind, ahead = world.join(0), world.join(5000)
    world.run([behind, ahead], rounds=1)
    behind.home.is_suspended = True

    assert world.run([behind, ahead], rounds=5) == [[], list(range(5000, 5040))]
