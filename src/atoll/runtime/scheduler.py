"""The one scheduler: who may use each unit now.

It only decides. A request runs on its own thread, where it waits in `Request.attend` until it is allowed.
An accelerator takes the admitted requests one at a time. The processor runs them all at once, but pauses
the less urgent as far as the more urgent need its cores.

Each decision is made afresh from the lists of requests, and each change to those is one step. So if an
interrupt cuts one short, or keeps a request from leaving, the next decision puts it right.
"""

from __future__ import annotations

import time
from _thread import RLock
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from atoll.devices.protocol import HOST, NEVER, Rhythm, Unit
from atoll.errors import DeadlineError, DeviceError
from atoll.runtime.request import Request
from atoll.system.forks import survive_fork
from atoll.system.processor import usable_cores

if TYPE_CHECKING:
    from atoll.runtime.admission import Bookings

_LEVEL = attrgetter("level")


def _set_alarm(key: Hashable, when: int, callback: Callable[[], None]) -> None:
    from atoll.system.threads import ALARMS

    ALARMS.set(key, when, callback)


class Lane:
    """The requests of one unit. None wait unless some are admitted."""

    def __init__(self, pauses: bool = False) -> None:
        self.pauses = pauses
        self.admitted: list[Request] = []  # In order of admission.
        self.waiting: list[Request] = []  # By priority, then arrival.
        self.bookings: Bookings | None = None
        self.watched = False

    def drop_abandoned(self) -> None:
        for requests in (self.admitted, self.waiting):
            requests[:] = [request for request in requests if not request.abandoned]

    def ahead_of(self, request: Request) -> list[Request]:
        kept, overtaken = ([], self.admitted + self.waiting) if self.pauses else (self.admitted, self.waiting)
        return kept + [other for other in overtaken if other.level <= request.level]

    def has_room(self, bound: float | None) -> bool:
        """Whether the next request fits the work bound. An idle unit takes anything."""
        if bound is None:
            return True
        head, counted = self.waiting[0], self.admitted
        if self.pauses:
            counted = [
                other for other in counted if other.level <= head.level and other.thread != head.thread
            ]
        return not counted or sum(other.work for other in counted) + head.work <= round(bound * 1e9)


class Scheduler:
    def __init__(
        self,
        cores: int,
        clock: Callable[[], int] = time.monotonic_ns,
        alarm: Callable[[Hashable, int, Callable[[], None]], None] = _set_alarm,
    ) -> None:
        self.cores, self.clock, self.alarm = cores, clock, alarm
        self.forget_threads()
        survive_fork(self)

    def forget_threads(self) -> None:
        self._lock = RLock()
        self._host = Lane(pauses=True)
        self._lanes: WeakKeyDictionary[Unit, Lane] = WeakKeyDictionary({HOST: self._host})

    def enter_best(self, request: Request, offers: Sequence[tuple[Unit, int]]) -> None:
        """Queue a request on the unit that would finish it first, given its estimated work on each."""

        def finish(offer: tuple[Unit, int]) -> tuple[int, int]:
            ahead = self._lane(offer[0]).ahead_of(request)
            return sum(other.work for other in ahead) + offer[1], len(ahead)

        with self._lock:
            *better, last = sorted(offers, key=finish)
            for offer in better:
                try:
                    return self.enter(request, *offer, request.rhythm)
                except DeadlineError:
                    continue
            self.enter(request, *last, request.rhythm)

    def enter(self, request: Request, unit: Unit, work: int, rhythm: Rhythm | None = None) -> None:
        """Queue a request, without waiting. `leave` should follow, even if this raises."""
        with self._lock:
            lane = self._host if unit is HOST else self._lane(unit)
            if lane.admitted or lane.waiting:
                self._advance(unit, lane)
            if lane.admitted and request.deadline != NEVER and unit is not HOST:
                self._refuse_if_late(request, unit, lane, work)
            if (rhythm or lane.bookings) and unit.realtime:
                from atoll.runtime.admission import Bookings

                lane.bookings = lane.bookings or Bookings(lane.pauses)
                backlog = sum(other.work for other in lane.ahead_of(request))
                lane.bookings.admit(rhythm, request.level, work, backlog, self.clock())
            request.unit, request.work, request.review = unit, work, self.review
            if not lane.admitted:
                lane.admitted.append(request)
                request.cores, request.since = request.width, self.clock()
            else:
                request.allowed, request.attend_at = False, 0
                if request.level == 0:  # High priority is exempt from the work bound.
                    lane.admitted.append(request)
                else:
                    lane.waiting = sorted((*lane.waiting, request), key=_LEVEL)
                self._advance(unit, lane)
            if unit.watchdog and not lane.watched:
                self._watch(unit, lane)

    def leave(self, request: Request) -> None:
        with self._lock:
            unit = request.unit
            if unit is None:
                return
            lane = self._host if unit is HOST else self._lane(unit)
            for requests in (lane.admitted, lane.waiting):
                if request in requests:
                    requests.remove(request)
                    break
            request.unit, request.fault, request.allowed = None, None, True
            if lane.admitted or lane.waiting:
                self._advance(unit, lane)

    def review(self, request: Request) -> None:
        """Decide anew for the unit that a request waits for."""
        with self._lock:
            if (unit := request.unit) is not None:
                self._advance(unit, self._lane(unit))

    def pauses_others(self, request: Request) -> bool:
        admitted = self._host.admitted
        return request.unit is HOST and any(not other.allowed for other in admitted.copy())

    def _lane(self, unit: Unit) -> Lane:
        return self._lanes.get(unit) or self._lanes.setdefault(unit, Lane())

    def _refuse_if_late(self, request: Request, unit: Unit, lane: Lane, work: int) -> None:
        # The step that is running may be about to end, so it does not count.
        needed = sum(other.work for other in lane.ahead_of(request)[1:]) + work
        if self.clock() + needed > request.deadline:
            raise DeadlineError(
                f"the request was refused: with the work queued on {unit.name} it would take "
                f"{needed / 1e9:.3g} s, which is past its timeout"
            )

    def _advance(self, unit: Unit, lane: Lane) -> None:
        lane.drop_abandoned()
        while lane.waiting and lane.has_room(unit.max_scheduled_work):
            lane.admitted, lane.waiting = [*lane.admitted, lane.waiting[0]], lane.waiting[1:]
        if unit is HOST:
            self._share_cores(lane.admitted)
        elif lane.admitted:
            self._allow(lane.admitted[0])

    def _share_cores(self, admitted: list[Request]) -> None:
        # A request inside another, such as from a custom operator, stands in for it on their thread.
        innermost = {request.thread: request for request in admitted}.values()
        free = self.cores
        for position, (_, group) in enumerate(groupby(sorted(innermost, key=_LEVEL), _LEVEL)):
            equals = list(group)
            # The most urgent all run, however many they are, so that none waits for an equal's long run.
            count = len(equals) if position == 0 else min(len(equals), max(free, 0))
            for request in equals[count:]:
                if request.allowed:
                    request.allowed, request.cores, request.attend_at = False, 1, 0
            for index, request in enumerate(sorted(equals[:count], key=attrgetter("width"))):
                request.cores = max(1, min(request.width, free // (count - index)))
                free -= request.cores
                self._allow(request)

    def _allow(self, request: Request) -> None:
        if not request.allowed:
            request.allowed, request.since = True, self.clock()
            request.wake()

    def _watch(self, unit: Unit, lane: Lane) -> None:
        # The alarm is not moved for each step. When it rings early, it is set again.
        starts = [request.since for request in lane.admitted if request.allowed]
        if starts and unit.watchdog:
            self.alarm(
                lane, min(starts) + round(unit.watchdog * 1e9), partial(self._check_watchdog, unit, lane)
            )
        lane.watched = bool(starts and unit.watchdog)

    def _check_watchdog(self, unit: Unit, lane: Lane) -> None:
        reason = f"the watchdog found {unit.name} stuck on one step for {unit.watchdog or 0:g} s"
        with self._lock:
            self._advance(unit, lane)
            now = self.clock()
            limit = round(unit.watchdog * 1e9) if unit.watchdog else NEVER
            stuck = [request for request in lane.admitted if request.allowed and now - request.since >= limit]
            if stuck and unit is not HOST:
                stuck = lane.admitted + lane.waiting
            for request in stuck:
                request.fault, request.since = (DeviceError, reason), now
                request.wake()
            self._watch(unit, lane)
        if stuck and unit is not HOST:
            unit.reset(reason)


SCHEDULER = Scheduler(usable_cores())
