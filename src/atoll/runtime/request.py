"""One run of a net, as the scheduler and the devices see it.

Ctrl-C can end the main thread's work between any two steps, clean-up included. So nothing here depends on
being given back. A lock is only taken by a `with`, which Python itself undoes. A place in a line, or with
the scheduler, counts only while such a lock is held, and whoever waits behind it looks again now and then.
"""

from __future__ import annotations

from _thread import LockType, _count, allocate_lock, get_ident  # `threading` would slow each start.
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic_ns, sleep

from atoll.devices.protocol import NEVER, PRIORITIES, Control, Rhythm, Unit
from atoll.errors import DeadlineError, Error, InputError
from atoll.records import Record
from atoll.system.forks import LOOK_SECONDS, MAIN_THREAD

# Python runs signal handlers only between bytecodes, so the main thread leaves generated code this often.
# Beside other threads it does so seldom, since it might have to wait for the GIL each time.
SIGNAL_INTERVAL, SIGNAL_INTERVAL_ALONE = 50_000_000, 600_000

Priority = str | int
Failure = tuple[type[BaseException], str]  # Not an exception, whose traceback would hold the request.

_LEVELS = {name: level for level, name in enumerate(PRIORITIES)}


def priority_level(priority: object) -> int:
    """0 is the most urgent."""
    if isinstance(priority, str):
        level = _LEVELS.get(priority, -1)
    else:
        level = priority.__index__() if hasattr(priority, "__index__") else -1
    if level < 0:
        raise InputError(
            f"priority must be 'high', 'medium', 'low' or a whole number from 0 (high) up, not {priority!r}"
        )
    return level


def nanoseconds(name: str, seconds: float) -> int:
    try:
        if seconds >= 0:
            return int(min(float(seconds) * 1e9, NEVER))
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be a number of seconds from 0 up, not {seconds!r}")


class Times(Record):
    """Where a request's time went, in seconds."""

    queued: float  # Waiting for its turn, or paused for more urgent work.
    device: float
    total: float


def declared(old: Rhythm | None, fps: float | None, longest: float | None, tolerance: float | None) -> Rhythm:
    """What is None keeps its old value."""
    new = Rhythm(old.frame, old.longest, old.tolerance) if old else Rhythm(0, 0, 0)
    if fps is not None:
        if not 0 <= fps <= 1e9:
            raise InputError(f"fps must be a number of frames a second, or 0 for none, not {fps!r}")
        new.frame = int(1e9 / fps) if fps else 0
    if longest is not None:
        new.longest = nanoseconds("longest", longest)
    if tolerance is not None:
        new.tolerance = nanoseconds("tolerance", tolerance)
    if new.frame and not 0 < new.longest <= new.frame - new.tolerance:
        raise InputError(
            f"longest ({new.longest / 1e9:g} s) must be above 0, and with the tolerance "
            f"({new.tolerance / 1e9:g} s) must fit in one frame ({new.frame / 1e9:g} s)"
        )
    return new


class Request(Control):
    """Its own thread does all its waiting in `attend`. Other threads change a field and `wake` it."""

    stopped: Failure | None = None  # Ends the request.
    fault: Failure | None = None  # Ends its stay on this unit. Another may still answer it.
    allowed = True
    started = False
    verdict: LockType | None = None  # If it can be cancelled, whoever acquires this decides how it ends.
    committed = False
    final = True  # False while more of a pipeline follows.
    narrow = False  # It keeps to one thread.
    waited = 0
    worked = 0
    thread = 0
    interruptible = False
    presence = allocate_lock()  # Held while its thread is at work on it.

    # While it is with the scheduler:
    unit: Unit | None = None
    work = 0  # Estimated nanoseconds.
    width = 1  # The threads that it can use.
    since = 0  # When it was last allowed to run.
    review: Callable[[Request], None] | None = None  # Has the scheduler decide anew.

    __hash__ = object.__hash__

    def __init__(self, level: int, timeout: float | None = None) -> None:
        self.level = level
        self.rank = level if level < 2 else 2
        self.created = now = monotonic_ns()
        self._gate = allocate_lock()
        if timeout is not None:
            self.deadline = min(now + nanoseconds("timeout", timeout), NEVER)

    def adopt(self, presence: LockType) -> None:
        """Make the calling thread the one that runs it, for as long as it holds this lock."""
        self.presence, self.thread = presence, get_ident()
        self.interruptible = self.thread == MAIN_THREAD.ident

    @property
    def abandoned(self) -> bool:
        return self.interruptible and not self.presence.locked()

    def attend(self) -> None:
        while True:
            # `attend_at` is written before the other fields are read, and `wake` writes it after them.
            now, deadline = monotonic_ns(), self.deadline
            signals = now + (SIGNAL_INTERVAL if _count() else SIGNAL_INTERVAL_ALONE)
            self.attend_at = min(deadline, signals) if self.interruptible else deadline
            failure = self.stopped or self.fault
            if failure:
                raise failure[0](failure[1])
            if now >= deadline:
                raise self.missed()
            if self.allowed:
                return
            if not self._gate.acquire(timeout=min((deadline - now) / 1e9, LOOK_SECONDS)) and self.review:
                self.review(self)
            self.waited += monotonic_ns() - now

    def wake(self) -> None:
        self.attend_at = 0
        open_gate(self._gate)

    def stop(self, kind: type[BaseException], message: str) -> None:
        self.stopped = self.stopped or (kind, message)
        self.wake()

    def commit(self) -> None:
        """The last moment at which the request can fail or be cancelled."""
        if self.committed or not self.final:
            return
        if self.deadline != NEVER and monotonic_ns() >= self.deadline:
            raise self.missed()
        if self.verdict and not self.verdict.acquire(False):
            raise Error("the request was cancelled")
        self.committed = True

    def missed(self) -> DeadlineError:
        timeout = (self.deadline - self.created) / 1e9
        return DeadlineError(f"the request was stopped because it did not finish within {timeout:g} s")

    def times(self) -> Times:
        return Times(self.waited / 1e9, self.worked / 1e9, (monotonic_ns() - self.created) / 1e9)


def open_gate(gate: LockType) -> None:
    """A gate is a lock that guards nothing. Acquiring it waits for the next opening."""
    try:  # noqa: SIM105
        gate.release()
    except RuntimeError:
        pass  # It is open already.


class Line(deque[LockType]):
    """Turns in order of arrival. A place is a lock that its owner holds, so it needs no giving back."""

    def wait(self, place: LockType, request: Request) -> None:
        """Return when all earlier places are free, unless the request ends first."""
        self.append(place)
        waited = 0
        while (first := self[0]) is not place:
            if first.locked():
                start = monotonic_ns()
                sleep(max(0, min(50_000 + waited // 16, 5_000_000, request.deadline - start)) / 1e9)
                slept = monotonic_ns() - start
                waited, request.waited = waited + slept, request.waited + slept
                request.attend()
            else:
                with suppress(ValueError):  # Another who waits has done it.
                    self.remove(first)
