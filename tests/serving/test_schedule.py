"""The scheduler alone, driven by hand and by a state machine. Row r is at page r // 10, offset r % 10."""

import collections
from dataclasses import dataclass

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from activation_server.buffer.rows import BEGINNING, LABEL, Position
from activation_server.serving.schedule import Cursor, Policy, Schedule, Wait
from activation_server.serving.slabs import Slab
from tests.serving.numbered import PAGE_ROWS, labels_of

ROW_BYTES = 2 + LABEL.itemsize
STALL = 30.0
STEP = 8


def before(row):
    """The position that a server would have sent after `row` rows."""
    page, offset = divmod(row - 1, PAGE_ROWS)
    return Position(0, page, offset + 1, row) if row else BEGINNING


class World:
    """A schedule, with a clock and a harvester that only count."""

    def __init__(self, window=40, max_passes=2, min_trainers=1, reach=80, n_rows=10**6):
        self.schedule = Schedule(Policy(window * ROW_BYTES, max_passes, min_trainers, STALL, reach))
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
        rows = np.arange(first, min(first + size, self.n_rows))
        self.steps[pass_] += 1
        self.harvested += len(rows)
        if first >= self.n_rows:
            pass_.window.finished = True
        else:
            slabs = [Slab(0, first, labels_of(rows), np.zeros((len(rows), 1, 2), np.uint8))] if size else []
            self.schedule.append(pass_, slabs)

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
    )
    def start(self, **policy):
        self.world = World(n_rows=200, **policy)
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

    def read(self, trainer, max_rows):
        cursor, trainer.active_at = trainer.cursor, self.world.now
        if trainer.next_row is None:
            self.schedule.settle(self.world.now)
            trainer.next_row = cursor.position.row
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
        assert len(self.schedule.passes) <= self.schedule.policy.max_passes
        for pass_ in self.schedule.passes:
            assert pass_.window.n_bytes == (pass_.window.end.row - pass_.window.start.row) * ROW_BYTES
            assert pass_.window.n_bytes <= (self.world.window + STEP) * ROW_BYTES

    @invariant()
    def only_stalled_trainers_lose_their_rows(self):
        for trainer in self.trainers:
            cursor = trainer.cursor
            assert [p for p in self.schedule.passes if cursor in p.cursors] == ([cursor.home] if cursor.home else [])
            assert not cursor.detached or self.world.now - trainer.active_at >= STALL
            assert not cursor.home or cursor.may_skip or cursor.home.window.start <= cursor.position

    def teardown(self):
        """From any state, half the trainers stop. After one stall_timeout the rest reach the end, and then they do."""
        if not getattr(self, "released", False):
            return
        self.world.now += STALL
        for group in (self.trainers[::2], self.trainers[1::2]):
            for _ in range(400):
                self.pump(STEP)
                for trainer in list(group):
                    if self.read(trainer, STEP) is Wait.END:
                        self.schedule.leave(trainer.cursor)
                        group.remove(trainer)
                self.memory_is_bounded()
                if not group:
                    break
            assert not group, "deadlock"


TestAnyInterleavingServesEveryRowOnceInBoundedMemory = Machine.TestCase
TestAnyInterleavingServesEveryRowOnceInBoundedMemory.settings = settings(max_examples=120, stateful_step_count=40)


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


def test_a_trailing_pass_gets_three_turns_in_four_and_then_merges():
    world = World()
    leader, trailer = world.join(400), world.join(0)
    ahead, behind = world.run([leader, trailer], rounds=40)
    assert (len(ahead), len(behind)) == (10 * STEP, 30 * STEP)

    behind += world.run([leader, trailer], rounds=80)[1]
    assert trailer.home is leader.home and behind == list(range(leader.position.row))
    world.steps.clear()
    world.run([leader, trailer], rounds=20)
    assert world.steps == {leader.home: 20}


def test_a_stalled_cursor_holds_others_for_the_stall_timeout_and_then_continues_exactly():
    world = World()
    fast, stalled = world.join(0), world.join(0)
    world.run([fast, stalled], rounds=2)
    world.now = STALL - 0.01
    assert world.run([fast], rounds=50) == [list(range(16, 16 + 40))]
    assert world.read(fast) is Wait.SLOWER_TRAINER

    world.now = STALL
    assert world.run([fast], rounds=50) == [list(range(56, 456))]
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
