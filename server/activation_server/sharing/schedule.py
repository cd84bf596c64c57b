"""Which pass serves each trainer, and which pass harvests next. No threads, clock or I/O: time is an argument."""

import itertools

from activation_server.sharing.meters import HarvesterLoad
from activation_server.sharing.passes import Cursor, Pass, Policy, Wait
from activation_server.sharing.window import Window
from activation_server.stream.rows import BEGINNING, Position, Rows

# Shares of a window.
_FILLED_AHEAD = 1 / 2  # The other half serves trainers that come back.
_RUNNING_LOW = 1 / 8
_TOGETHER = 3 / 4  # Cursors merge nearer than this and part at a whole window, so that none goes to and fro.

_STEPS_IN_A_ROUND = 8
_SHORTEST_TURN = 1 / 4  # Of stall_timeout.
_PAUSE_SECONDS = 1.0
_LEAST_REFILL_SECONDS = 0.5
_KEPT_PASSES = 2  # Even with no trainers, for those that come back.


class Schedule:
    """The policy that assigns trainers to passes, and picks the pass that harvests next.

    Trainers share passes while the harvester is the limit, and get their own while it has room.

    **Parting.** A pass is blocked when its slowest trainer is a whole window behind. If the slow trainers get a pass
    of their own, they go on taking as much of the harvester as this pass does now, and the others get what is idle.
    That helps only if the harvester is idle for longer than it works on this pass. So each pass counts

        spare seconds += seconds idle - seconds at work on this pass

    and it parts once that would pay for a refill. With room, the count is there before anyone waits. Without room,
    it grows only while a trainer pauses, so the others wait out a pause that is shorter than a refill. A pass over a
    recording always parts.

    **Merging.** Of the passes that are running low, one that is still filling its buffer goes first, and otherwise the
    one furthest behind. It gets seven steps in eight, so it catches up, and its trainers move to the window ahead.
    The eighth step goes to the pass that has waited longest, so every pass moves.

    **Taking turns.** Trainers that find no pass free queue up. The first takes a pass whose trainers have all paused.
    Failing that it takes the pass furthest ahead, once that has served for a quarter of `stall_timeout`: at once if
    the trainer is behind that pass, and otherwise after waiting for `stall_timeout`. Those behind thus get the longer
    turns, and catch up.

    **Over a link.** For a relay the link is the harvester, and each step says how long its rows took to cross.

    **The bound.** A trainer that has waited for `stall_timeout` is overdue, and the longest wait then comes before all
    of the above. Its pass gets the seven steps, is not taken from it, and sends slower trainers to the queue.
    """

    def __init__(self, policy: Policy, max_passes: int) -> None:
        self.policy = policy
        self.max_passes = max_passes
        """The most passes that may be open. It may be changed at any time, but not to fewer than are open."""
        self.passes: list[Pass] = []
        self.cursors: list[Cursor] = []
        self._awaits_min_trainers = True
        self._load = HarvesterLoad()
        self._chosen: Pass | None = None
        self._choices = itertools.count(1)
        self._now = 0.0

    def join(self, cursor: Cursor, now: float) -> None:
        """Adds a trainer. It gets a pass at the next `settle`, so that trainers that come together share one."""
        cursor.joined_at = cursor.read_at = now
        is_start_gone = any(pass_.cursors and pass_.window.start > BEGINNING for pass_ in self.passes)
        cursor.is_late = is_start_gone and cursor.position == BEGINNING and not (cursor.live or cursor.may_skip)
        self.cursors.append(cursor)
        if len(self.cursors) >= self.policy.min_trainers or cursor.position > BEGINNING:
            self._awaits_min_trainers = False

    def leave(self, cursor: Cursor) -> None:
        self._move(cursor, None)
        self.cursors.remove(cursor)

    def read(self, cursor: Cursor, max_rows: int, now: float) -> Rows | Wait:
        """The cursor's next rows, which it moves past, or the reason why there are none."""
        cursor.read_at, cursor.detached = now, False
        if cursor.waiting_since is None or self._awaits_min_trainers:
            cursor.waiting_since = now
        if cursor.home is None:
            self.settle(now)
        found = Wait.MIN_TRAINERS if self._awaits_min_trainers else self._read(cursor, max_rows)
        if not isinstance(found, Wait) or found is Wait.END:
            cursor.waiting_since = None
            if cursor.home and not cursor.home.has_served:
                cursor.home.serving_since = now
        return found

    def next_to_harvest(self, now: float) -> Pass | None:
        """The pass that gets the next step, or None if none needs rows. Call `finish_step` before asking again."""
        self._count_spare_seconds(now)
        self.settle(now)
        if not self.passes and not self.cursors and not self.policy.reads_link:
            self._open(BEGINNING)  # So that the first trainer finds the buffer full.
        wanting = [pass_ for pass_ in self.passes if self._wants_rows(pass_)]
        self._chosen = self._choose([pass_ for pass_ in wanting if pass_.share_ready < _RUNNING_LOW] or wanting)
        if self._chosen:
            self._chosen.stepped_at = now
            self._chosen.trim()  # Or trainers that join at the oldest row during each step would stretch the window.
        return self._chosen

    def finish_step(
        self, pass_: Pass, runs: list[Rows], harvested_rows: int, now: float, link_seconds: float | None = None
    ) -> None:
        """Puts a step's rows in the pass's window, and counts what the step cost."""
        if link_seconds is None:
            self._load.add_step(now - pass_.stepped_at, harvested_rows)
        else:
            self._load.add_link_step(link_seconds, harvested_rows)
        self._charge_latecomers(pass_, now - pass_.stepped_at)
        self._assign_passes()  # Those that came during the step may need the rows that are about to go.
        pass_.window.extend(runs)
        pass_.trim()

    def retire(self, pass_: Pass) -> None:
        """Closes a pass. Its cursors keep their positions, and are given other passes."""
        for cursor in list(pass_.cursors):
            self._move(cursor, None)
        self.passes.remove(pass_)

    def settle(self, now: float) -> None:
        """Brings the assignment up to date: places new trainers, unblocks passes, gives turns, closes unused passes."""
        self._now = now
        self._assign_passes()
        for pass_ in list(self.passes):
            self._unblock(pass_)
        self._give_turns()
        self._assign_passes()
        for pass_ in [pass_ for pass_ in self.passes if not pass_.cursors]:
            if len(self.passes) > _KEPT_PASSES and now - pass_.vacated_at >= self.policy.stall_timeout:
                self.retire(pass_)

    @property
    def queue(self) -> list[Cursor]:
        """The trainers that are waiting for a pass, in the order in which they get one."""
        waiting = [cursor for cursor in self.cursors if cursor.home is None and cursor.is_waiting]
        return sorted(waiting, key=self._seconds_waited, reverse=True)

    def _read(self, cursor: Cursor, max_rows: int) -> Rows | Wait:
        if cursor.home is None:
            return Wait.FREE_PASS
        home = self._merge(cursor, cursor.home)
        if cursor.position < home.window.start:
            assert cursor.may_skip
            if home.is_filling and not home.has_served:
                return Wait.HARVEST  # Until it gives rows, nothing shows that the pass began at a real position.
            cursor.skipped_rows += max(0, home.window.start.row - cursor.position.row)
            cursor.position = home.window.start
        if (rows := home.window.read(cursor.position, max_rows)) is None:
            return Wait.END if home.window.finished else Wait.SLOWER_TRAINER if home.blockers else Wait.HARVEST
        cursor.position = rows.end
        return rows

    def _merge(self, cursor: Cursor, home: Pass) -> Pass:
        """Moves a cursor to the furthest window that has its place. Only reading does so, as a paused one would lag."""
        for pass_ in self.passes:
            window = pass_.window
            is_further = window.start <= cursor.position and window.end > home.window.end
            if is_further and window.share_from(cursor.position) <= _TOGETHER:
                home = pass_
                cursor.is_late &= all(other.is_late for other in pass_.cursors)
        self._move(cursor, home)
        return home

    # The harvester's time.

    @property
    def _refill_seconds(self) -> float:
        seconds = max(_LEAST_REFILL_SECONDS, self.policy.reach_rows * self._load.seconds_per_row)
        return min(seconds, self.policy.stall_timeout)

    def _count_spare_seconds(self, now: float) -> None:
        idle, busy = self._load.lap(now)
        most = 2 * self._refill_seconds  # Room that there was long ago says nothing of now.
        for pass_ in self.passes:
            spare = pass_.spare_seconds + idle - (busy if pass_ is self._chosen else 0)
            pass_.spare_seconds = min(max(spare, 0), most) if pass_.has_served and pass_.cursors else 0

    def _charge_latecomers(self, pass_: Pass, seconds: float) -> None:
        """Counts a step against the late trainers that it served, if earlier ones were waiting meanwhile."""
        if self.policy.reads_recording or not (late := [cursor for cursor in pass_.cursors if cursor.is_late]):
            return
        earlier = [cursor for cursor in self.cursors if not cursor.is_late and cursor.home is not pass_]
        if any(cursor.is_waiting and cursor.position > pass_.window.end for cursor in earlier):
            for cursor in late:
                cursor.seconds_others_waited += seconds

    def _wants_rows(self, pass_: Pass) -> bool:
        if pass_.window.finished or pass_.is_suspended or (not pass_.cursors and (self.cursors or pass_.has_served)):
            return False
        if self.policy.reads_link and (self._awaits_min_trainers or not pass_.cursors):
            return False
        return pass_.share_ready < _FILLED_AHEAD and not pass_.blockers

    def _choose(self, passes: list[Pass]) -> Pass | None:
        if len(passes) < 2:
            return passes[0] if passes else None
        if self.policy.reads_recording or not next(self._choices) % _STEPS_IN_A_ROUND:
            return min(passes, key=lambda pass_: pass_.stepped_at)
        if overdue := [pass_ for pass_ in passes if self._is_overdue(pass_)]:
            return max(overdue, key=self._longest_wait)
        filling = [pass_ for pass_ in passes if pass_.is_filling]
        return filling[0] if filling else min(passes, key=lambda pass_: pass_.window.end)

    # Trainers that are in the way.

    def _seconds_since_read(self, cursor: Cursor) -> float:
        return self._now - cursor.read_at

    def _seconds_waited(self, cursor: Cursor) -> float:
        return 0.0 if cursor.waiting_since is None else self._now - cursor.waiting_since

    def _longest_wait(self, pass_: Pass) -> float:
        return max(map(self._seconds_waited, pass_.cursors), default=0.0)

    def _is_overdue(self, pass_: Pass) -> bool:
        return self._longest_wait(pass_) >= self.policy.stall_timeout

    def _unblock(self, pass_: Pass) -> None:
        """If slow trainers hold others back, moves the slow ones to a pass of their own or to the queue."""
        held = [cursor for cursor in pass_.cursors if cursor.is_waiting and cursor.position >= pass_.window.end]
        if not (held and (blockers := pass_.blockers)):
            return
        if stalled := [cursor for cursor in blockers if self._seconds_since_read(cursor) >= self.policy.stall_timeout]:
            self._evict(pass_, stalled)
        elif self._parting_helps(pass_, held, blockers) and self._make_room(take_paused=True, but=pass_):
            self._part(pass_)
        elif max(map(self._seconds_waited, held)) >= self.policy.stall_timeout:
            # A blocker that is waiting is about to read, and so to make room by itself.
            self._evict(pass_, [cursor for cursor in blockers if not cursor.is_waiting])

    def _parting_helps(self, pass_: Pass, held: list[Cursor], blockers: list[Cursor]) -> bool:
        if self.policy.reads_recording or pass_.spare_seconds >= self._refill_seconds:
            return True
        if any(cursor.position > pass_.window.end for cursor in held):  # It would not even get the slow one's speed.
            return True
        # A client that was left open, as when a notebook's cell is run again, is not worth waiting for.
        is_new = any(self._now - cursor.joined_at < self.policy.stall_timeout for cursor in held)
        return is_new and all(self._seconds_since_read(cursor) >= _PAUSE_SECONDS for cursor in blockers)

    def _part(self, pass_: Pass) -> None:
        """Gives the slow trainers a new pass, with a copy of the window to read while its buffer fills."""
        behind = Pass(pass_.window.end, pass_.window.copy(), serving_since=self._now)
        self.passes.append(behind)
        for cursor in pass_.holders:
            if pass_.window.share_from(cursor.position) > _TOGETHER:
                self._move(cursor, behind)
        for each in self.passes:
            each.spare_seconds = 0.0  # They have been spent.

    def _evict(self, pass_: Pass, cursors: list[Cursor]) -> None:
        for cursor in cursors:
            self._move(cursor, None)
            if self._seconds_since_read(cursor) >= self.policy.stall_timeout:
                cursor.detach()
        pass_.trim(make_room=True)  # Or they would be put straight back.

    # Finding a pass.

    def _give_turns(self) -> None:
        while (queue := self.queue) and not self._awaits_min_trainers:
            first = queue[0]
            if self._seconds_since_read(first) >= self.policy.stall_timeout:
                first.detach()
            elif self._make_room(take_paused=True) or self._end_a_turn(first):
                self._move(first, self._find_pass(first))
                self._assign_passes()
            else:
                return

    def _end_a_turn(self, waiting: Cursor) -> bool:
        """Closes the pass furthest ahead for a waiting trainer, if its turn is over. Returns whether it did."""
        limit = self.policy.stall_timeout
        skipping = [p for p in self.passes if all(cursor.may_skip for cursor in p.cursors) and not waiting.may_skip]
        furthest = max(skipping or self.passes, key=lambda pass_: pass_.window.end)
        waited = self._seconds_waited(waiting)
        if furthest.is_suspended and self._now - furthest.stepped_at >= limit:
            is_over = True
        elif furthest.serving_since is None or self._longest_wait(furthest) > waited:
            is_over = False
        else:
            is_over = bool(skipping) or self._now - furthest.serving_since >= _SHORTEST_TURN * limit
        if is_over and (skipping or waiting.position < furthest.window.end or waited >= limit):
            self.retire(furthest)
            return True
        return False

    def _make_room(self, take_paused: bool = False, but: Pass | None = None) -> bool:
        """Whether one more pass may be opened. A vacant one makes way first, so that memory follows the trainers."""
        vacant = [pass_ for pass_ in self.passes if not pass_.cursors]
        is_full = len(self.passes) >= self.max_passes
        if vacant and (is_full or len(self.passes) >= _KEPT_PASSES):
            self.retire(min(vacant, key=lambda pass_: pass_.window.end))
        elif is_full and take_paused:
            pauses = {p: min(map(self._seconds_since_read, p.cursors)) for p in self.passes if p is not but}
            paused = max(pauses, key=pauses.__getitem__, default=None)
            if paused and pauses[paused] >= min(self.policy.stall_timeout, _PAUSE_SECONDS + self._refill_seconds):
                for cursor in paused.cursors:
                    cursor.detach()
                self.retire(paused)
        return len(self.passes) < self.max_passes

    def _assign_passes(self) -> None:
        """Gives a pass to each cursor that has none, where one can be had without taking it from others."""
        unassigned = [cursor for cursor in self.cursors if cursor.home is None and not cursor.detached]
        for cursor in sorted(unassigned, key=lambda cursor: (cursor.live, cursor.may_skip, cursor.position)):
            self._move(cursor, self._join_running(cursor) or self._find_pass(cursor))

    def _join_running(self, cursor: Cursor) -> Pass | None:
        """For `start="live"`: puts the cursor at the oldest row of the furthest pass that has trainers."""
        if not cursor.live:
            return None
        cursor.live = False
        running = [pass_ for pass_ in self.passes if pass_.cursors]
        joined = max(running, key=lambda pass_: (pass_.has_served, pass_.window.end), default=None)
        cursor.position = joined.window.start if joined else BEGINNING
        cursor.skipped_rows = cursor.position.row
        return joined

    def _find_pass(self, cursor: Cursor) -> Pass | None:
        """A pass that has the cursor's place or will soon reach it, or else a new one if there is room."""
        position, reach = cursor.position, self.policy.reach_rows
        behind = [p for p in self.passes if p.window.start <= position and position.row - p.window.end.row <= reach]
        if behind:
            return max(behind, key=lambda pass_: pass_.window.end)
        ahead = sorted((p for p in self.passes if p.window.start > position), key=lambda pass_: pass_.window.start)
        running_ahead = [pass_ for pass_ in ahead if pass_.cursors]
        if cursor.may_skip and running_ahead:
            return running_ahead[0]
        for pass_ in ahead:
            if not (pass_.has_served or self._is_overdue(pass_)) and pass_.origin.row - position.row <= reach:
                return self._restart_earlier(pass_, position)
        return self._open(position) if self._make_room() else None

    def _restart_earlier(self, pass_: Pass, position: Position) -> Pass:
        cursors = list(pass_.cursors)
        self.retire(pass_)
        earlier = self._open(position)
        for cursor in cursors:
            self._move(cursor, earlier)
        return earlier

    def _open(self, position: Position) -> Pass:
        self.passes.append(Pass(position, Window(position, self.policy.window_bytes)))
        return self.passes[-1]

    def _move(self, cursor: Cursor, pass_: Pass | None) -> None:
        if cursor.home is pass_:
            return
        if cursor.home:
            cursor.home.cursors.remove(cursor)
            cursor.home.vacated_at = self._now
        cursor.home = pass_
        if pass_:
            pass_.cursors.append(cursor)
            if self.policy.reads_link:  # The other server may have been restarted with more epochs.
                pass_.window.finished = False
