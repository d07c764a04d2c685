"""The future of a submitted request, and the inputs that it keeps until it starts."""

from __future__ import annotations

import _thread
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from time import monotonic_ns, sleep
from weakref import WeakValueDictionary, ref

import numpy as np

from atoll.devices.protocol import NEVER, Buffer
from atoll.errors import Error, InputError
from atoll.runtime.arrays import Array, Out, overlap
from atoll.runtime.request import Request, Times
from atoll.runtime.scheduler import SCHEDULER
from atoll.system.threads import WORKERS

HAND_OVER_SECONDS = 50e-6

Results = list[np.ndarray]

# For each piece of memory, the last ticket that was to fill part of it.
_fillers: WeakValueDictionary[int, Ticket] = WeakValueDictionary()


class _Guard(_thread.RLock):  # type: ignore[misc]
    """Stands in for a future's `threading.Condition`, whose Python code an interrupt can leave locked."""

    exposed = False  # `concurrent.futures.wait` has been here, and that too can leave locks taken.

    def __init__(self) -> None:
        self.gates: set[_thread.LockType] = set()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        self.exposed = True
        return super().acquire(blocking, timeout)

    def notify_all(self) -> None:
        while self.gates:
            self.gates.pop().release()

    def wait(self, timeout: float | None) -> None:
        """`Ticket` has waited already, without this lock."""


class Ticket(Future[Results]):
    """A future that can also be awaited, and cancelled while it runs.

    To `Future` it stays pending until it ends, since `Future` cannot cancel what has begun.
    """

    times: Times | None = None  # Set when it has run.

    def __init__(self, request: Request, work: Callable[[Request], Results], out: Out = None) -> None:
        super().__init__()
        self._condition = self._guard = _Guard()  # type: ignore[assignment]
        self.request = request
        self.work: Callable[[Request], Results] | None = work
        self.book: Callable[[Request], None] | None = None  # Takes its place on its first device.
        self.books_at_once = False  # Before `submit` returns, so that no later call can take that place.
        self.withdraw: Callable[[Ticket], None] | None = None  # Takes it out of its queue.
        self.release: Callable[[Ticket], None] | None = None  # Tells its queue that it awaits nothing more.
        self.place = (0, 0)  # Its priority and its number.
        self.key: Hashable = None
        self.awaited: dict[int, ref[Future]] = {}  # By `id`, the futures that must end before it starts.
        self.parents: list[Ticket] = []  # Those of them that are tickets.
        self.allowance = NEVER  # Nanoseconds that it may take once they have.
        self.refusal: BaseException | None = None  # Why it is not to run after all.
        self.fills = [array for array in out or () if array is not None]
        request.verdict = self._verdict = _thread.allocate_lock()
        self._working = _thread.RLock()
        self.add_done_callback(partial(_hand_over, request))
        for array in self.fills:
            _fillers[id(_owner(array))] = self

    def running(self) -> bool:
        return self.request.started and not self.done()

    def result(self, timeout: float | None = None) -> Results:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def _wait(self, timeout: float | None) -> None:
        gate = _thread.allocate_lock()
        gate.acquire()
        with self._guard:
            if self.done():
                return
            self._guard.gates.add(gate)
        gate.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), _thread.TIMEOUT_MAX))
        with self._guard:
            self._guard.gates.discard(gate)

    def cancel(self) -> bool:
        """Stop the request, unless it has ended. Once this returns true, it changes no state and no `out`."""
        if not self.done():
            # A callback may need a lock that the caller holds, so callbacks are not awaited for ever.
            WORKERS.finish(partial(self.abandon, CancelledError()), self.done)
        return self.cancelled()

    def __await__(self) -> Generator[object, None, Results]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def abandon(self, error: BaseException) -> None:
        if self._verdict.acquire(False):
            self.request.stop(CancelledError, "the request was cancelled")
            if withdraw := self.withdraw:
                withdraw(self)
            if self.fills:
                with self._working:
                    pass
            self._end([], error)

    def perform(self) -> None:
        request, work, results, error = self.request, self.work, [], self.refusal
        request.waited += monotonic_ns() - request.created
        self.work = self.book = self.refusal = None
        with self._working:
            try:
                if work and error is None:
                    results = work(request)
            except BaseException as failure:
                # The frames would keep the net and its inputs alive for as long as the future.
                error = failure.with_traceback(None) if isinstance(failure, Error) else failure
            if error is not None or not request.committed or self._guard.exposed:
                SCHEDULER.leave(request)
        del work
        if request.committed or self._verdict.acquire(False):
            self.times = request.times()
            if self._guard.exposed:  # If its locks were left taken, that must not stop the queue.
                WORKERS.start(partial(self._end, results, error))
            else:
                self._end(results, error)

    def _end(self, results: Results, error: BaseException | None) -> None:
        self.fills, self.parents = [], []
        if error is None:
            self.set_result(results)
        elif isinstance(error, CancelledError):
            super().cancel()
            self.set_running_or_notify_cancel()  # Only this tells `concurrent.futures.wait`.
        else:
            self.set_exception(error)


def futures_of(after: Future | Iterable[Future] | None) -> list[Future]:
    """`after=` as a list."""
    if after is None:
        return []
    futures = (
        list(after) if isinstance(after, Iterable) and not hasattr(after, "add_done_callback") else [after]
    )
    if not all(hasattr(future, "add_done_callback") for future in futures):
        raise InputError("after must be a future or a list of futures")
    return futures  # type: ignore[return-value]


def held(
    given: Sequence[object], checked: Sequence[Array], after: Sequence[Future], copy: bool
) -> list[Array]:
    """The inputs to keep until a request starts: copies, but for those that an earlier request is to fill."""
    return [
        value
        if isinstance(value, np.ndarray | Buffer) and (not copy or _to_be_filled(value, after))
        else array.copy()
        for value, array in zip(given, checked, strict=True)
    ]


def _to_be_filled(array: Array, after: Sequence[Future]) -> bool:
    """The filler may be further up a chain, which would take too long to walk for each request."""
    if not after:
        return False
    last = _fillers.get(id(_owner(array)))
    tickets = [future for future in (*after, last) if isinstance(future, Ticket)]
    if any(overlap(array, filled) for ticket in tickets for filled in ticket.fills):
        return True
    # The last one fills another part of the same memory, so one before it may fill this part.
    return last is not None and bool(last.fills) and any(overlap(array, each) for each in _fills_above(after))


def _fills_above(after: Sequence[Future]) -> Iterable[Array]:
    pending, seen = [future for future in after if isinstance(future, Ticket)], set[Ticket]()
    while pending:
        if (ticket := pending.pop()) not in seen:
            seen.add(ticket)
            yield from ticket.fills
            pending += ticket.parents


def _owner(array: object) -> object:
    while (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = base
    return array


def _hand_over(request: Request, _: object) -> None:
    """Leave the processor once the result is out, and before the caller's callbacks."""
    if request.committed and request.unit:
        if SCHEDULER.pauses_others(request):
            # If paused work took the cores first, whoever waits for this result would lose a time slice.
            sleep(HAND_OVER_SECONDS)
        SCHEDULER.leave(request)
