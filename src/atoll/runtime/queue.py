"""The bounded queue in which submitted requests wait for a thread."""

from __future__ import annotations

import atexit
import heapq
import itertools
from _thread import RLock, allocate_lock, get_ident
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from time import monotonic, monotonic_ns, sleep
from weakref import WeakValueDictionary, ref

from atoll.devices.protocol import NEVER
from atoll.errors import DeviceError, InputError
from atoll.runtime.arrays import CLOSED
from atoll.runtime.request import open_gate
from atoll.runtime.ticket import Ticket
from atoll.system.forks import LOOK_SECONDS, MAIN_THREAD, survive_fork
from atoll.system.threads import ALARMS, WORKERS

EXIT_SECONDS = 5.0


class Queue:
    """The submitted requests of one net. They start by priority and then in order, or in order alone.

    The main thread can be interrupted anywhere, so all that it ever changes here is to append an arrival.
    """

    def __init__(self, bound: int, slots: Callable[[], int], in_order: bool) -> None:
        self._bound, self._slots, self._in_order = bound, slots, in_order
        self._numbers = itertools.count()
        self._closed = False
        self.forget_threads()
        survive_fork(self)
        _QUEUES[id(self)] = self

    def forget_threads(self) -> None:
        self._lock = RLock()
        self._room = allocate_lock()  # A gate that opens when a ticket stops waiting.
        self._arrivals: deque[Ticket] = deque()  # While there are any, a worker is on its way.
        self._waiting: set[Ticket] = set()
        self._order: list[tuple[tuple[int, int], int, Ticket]] = []  # A heap, which may hold some that left.
        self._running: dict[Ticket, int] = {}  # With the thread of each, once it has one.
        self._latest: dict[Hashable, Ticket] = {}
        self._timed: set[Ticket] = set()  # Those that wait with an alarm set.
        self._gated: set[Ticket] = set()  # Those that wait for a future that is not a request.

    def add(self, ticket: Ticket, after: Sequence[Future], replace: Hashable, block: bool) -> Ticket:
        request = ticket.request
        ticket.key = None if replace is False else replace
        hash(ticket.key)
        ticket.awaited = {id(future): ref(future) for future in after}
        ticket.parents = [future for future in after if isinstance(future, Ticket)]
        for future in after:
            future.add_done_callback(partial(_ended, ticket))
        try:
            while not self._offer(ticket):
                dropped = WORKERS.finish(self._drop_forsaken) if self._gated else False
                if dropped:
                    continue
                if not block:
                    busy = f"the net is busy, with {self._bound} requests waiting"
                    raise DeviceError(f"{busy}; wait for one, or raise max_queued")
                if (left := request.deadline - monotonic_ns()) <= 0:
                    raise request.missed()
                self._room.acquire(timeout=min(left / 1e9, LOOK_SECONDS))
        except Exception:
            ticket.fills, ticket.work = [], None
            raise
        return ticket

    def _offer(self, ticket: Ticket) -> bool:
        if get_ident() == MAIN_THREAD.ident and ticket.key is None and not ticket.books_at_once:
            with self._lock:
                if not self._closed and len(self._waiting) + len(self._arrivals) < self._bound:
                    if not self._arrivals:
                        WORKERS.start(self._serve)
                    self._arrivals.append(ticket)
                    return True
                if not self._closed and not self._arrivals:
                    return False
        # A callback runs on the very thread that would make room, so it is let through.
        admit = partial(self._admit, ticket, WORKERS.calling())
        return WORKERS.finish(admit, lambda: ticket.withdraw is not None) is not False

    def _admit(self, ticket: Ticket, past_bound: bool) -> bool:
        with self._lock:
            if self._closed:
                raise InputError(CLOSED)
            self._start_all()
            older = self._latest.get(ticket.key)
            if older not in self._waiting and len(self._waiting) >= self._bound and not past_bound:
                return False
            if older and older.request.started:
                older = None
            self._arrivals.append(ticket)
            self._start_all()
        if older:
            older.abandon(CancelledError())
        return True

    def _enter(self, ticket: Ticket) -> None:
        older = self._latest.get(ticket.key)
        number = next(self._numbers)
        if older is not None and older in self._waiting:
            # The newer frame takes the older one's place, or a fast camera would never reach the front.
            number = older.place[1]
            self._remove(older)
        if ticket.key is not None:
            self._latest[ticket.key] = ticket
        ticket.place = (0 if self._in_order else ticket.request.level, number)
        ticket.withdraw, ticket.release = self._withdraw, self._release
        self._waiting.add(ticket)
        if len(ticket.awaited) > sum(id(parent) in ticket.awaited for parent in ticket.parents):
            self._gated.add(ticket)
        if self._in_order or not ticket.awaited:
            self._push(ticket)

    def _push(self, ticket: Ticket) -> None:
        if not ticket.awaited:
            ticket.request.deadline = min(ticket.request.deadline, monotonic_ns() + ticket.allowance)
        if len(self._order) > 2 * len(self._waiting) + 64:
            self._order = sorted(entry for entry in self._order if entry[2] in self._waiting)
        heapq.heappush(self._order, (ticket.place, next(self._numbers), ticket))

    def _watch(self, ticket: Ticket) -> None:
        """Once it has a thread, that minds the deadline."""
        if ticket in self._waiting and ticket.request.deadline != NEVER:
            self._timed.add(ticket)
            ALARMS.set(ticket, ticket.request.deadline, partial(self._expire, ticket))

    def _remove(self, ticket: Ticket) -> None:
        self._waiting.discard(ticket)
        self._gated.discard(ticket)
        if ticket in self._timed:
            self._timed.remove(ticket)
            ALARMS.clear(ticket)
        open_gate(self._room)

    def _forget(self, ticket: Ticket) -> None:
        ticket.withdraw = ticket.release = ticket.work = ticket.book = None
        if self._latest.get(ticket.key) is ticket:
            del self._latest[ticket.key]

    def _withdraw(self, ticket: Ticket) -> None:
        with self._lock:
            if ticket not in self._running:
                self._remove(ticket)
                self._forget(ticket)
                self._start_all()

    def _expire(self, ticket: Ticket) -> None:
        with self._lock:
            if ticket not in self._waiting:
                return
            self._remove(ticket)
        ticket.abandon(ticket.request.missed())

    def _drop_forsaken(self) -> bool:
        """A future that nobody holds can never end, so what waits for it would keep its place for ever."""
        with self._lock:
            lost = [
                each for each in self._gated if any(left() is None for left in each.awaited.copy().values())
            ]
            for ticket in lost:
                self._remove(ticket)
        for ticket in lost:
            ticket.abandon(CancelledError())
        return bool(lost)

    def _release(self, ticket: Ticket) -> None:
        """The futures that it waited for have ended."""
        with self._lock:
            if ticket in self._waiting:
                self._push(ticket)
                self._start_all()
                self._watch(ticket)

    def _next(self) -> Ticket | None:
        while self._order and self._order[0][2] not in self._waiting:
            heapq.heappop(self._order)
        if not self._order or (ticket := self._order[0][2]).awaited:
            return None
        # Less urgent work holds no slot against this one: the scheduler will put it aside.
        if sum(other.place[0] <= ticket.place[0] for other in self._running) >= self._slots():
            return None
        heapq.heappop(self._order)
        self._remove(ticket)
        self._running[ticket] = 0
        if ticket.book and not ticket.refusal and not ticket.request.stopped:
            # Done here, so that devices see requests in order, and its thread finds a core free.
            try:
                ticket.book(ticket.request)
            except Exception as refusal:
                ticket.refusal = refusal.with_traceback(None)
        return ticket

    def _start_all(self, keep_one: bool = False) -> Ticket | None:
        """Take in the arrivals, and start all that may start. The caller may keep one to perform itself."""
        started = list(iter(self._next, None))
        while self._arrivals:
            self._enter(arrival := self._arrivals.popleft())
            started += iter(self._next, None)
            self._watch(arrival)
            if arrival.request.stopped:  # It was cancelled on its way.
                self._withdraw(arrival)
        for ticket in started[keep_one:]:
            WORKERS.start(partial(self._serve, [ticket]))
        return started[0] if keep_one and started else None

    def _serve(self, box: list[Ticket] | None = None) -> None:
        ticket = box.pop() if box else None
        while True:
            if ticket:
                self._running[ticket] = get_ident()
                ticket.perform()
            with self._lock:
                if ticket:
                    self._running.pop(ticket, None)
                    self._forget(ticket)
                if not (ticket := self._start_all(keep_one=True)):
                    return

    def close(self) -> None:
        """Cancel all that has not ended, and wait for what is running to stop."""
        self._closed = True
        if self._arrivals or self._waiting or self._running:
            WORKERS.finish(self._cancel_all)
        here, end = get_ident(), monotonic() + EXIT_SECONDS
        while set(self._running.copy().values()) - {here} and monotonic() < end:
            sleep(0.001)

    def _cancel_all(self) -> None:
        with self._lock:
            tickets = [*self._arrivals, *sorted(self._waiting, key=lambda each: each.place), *self._running]
            self._arrivals.clear()
            self._order.clear()
            for ticket in tickets:
                self._remove(ticket)
        for ticket in tickets:
            ticket.abandon(CancelledError())


def _ended(ticket: Ticket, future: Future) -> None:
    """One of the futures in `after` has ended, perhaps on the main thread."""
    if get_ident() == MAIN_THREAD.ident and ticket.release:
        WORKERS.start(partial(_ended, ticket, future))
    elif ticket.awaited:
        if (failure := CancelledError() if future.cancelled() else future.exception()) is not None:
            ticket.refusal = failure
            ticket.awaited.clear()
        ticket.awaited.pop(id(future), None)
        if not ticket.awaited and (release := ticket.release):
            release(ticket)


_QUEUES: WeakValueDictionary[int, Queue] = WeakValueDictionary()


@atexit.register
def _close_all() -> None:
    for reference in _QUEUES.valuerefs():
        if queue := reference():
            queue.close()
