"""atoll's own Python threads. They start when needed, sleep when idle, and end with the process.

Signals never interrupt them, so they do whatever must not be left half done. Handing them something is one
`put`, which an interrupt cannot split.
"""

from __future__ import annotations

import threading
from _thread import allocate_lock, get_ident, start_new_thread
from collections.abc import Callable, Hashable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic_ns
from typing import TypeVar

from atoll.errors import DeviceError
from atoll.system.forks import LOOK_SECONDS, MAIN_THREAD, survive_fork

IDLE_SECONDS = 10.0
_NEVER = 2**63 - 1

Task = Callable[[], object]
Result = TypeVar("Result")


class Workers:
    """Runs each task at once on a thread of its own. One thread is always kept idle for the next."""

    def __init__(self) -> None:
        self.forget_threads()
        survive_fork(self)

    def forget_threads(self) -> None:
        self._tasks: SimpleQueue[Task] = SimpleQueue()
        self._lock = allocate_lock()
        self._idle = 0
        self._idents: set[int] = set()

    def start(self, task: Task) -> None:
        if not self._idents:
            try:
                # `Thread.start` takes locks, so another thread calls it.
                start_new_thread(self._add_thread, ())
            except RuntimeError as error:
                raise DeviceError(f"no thread can be started for the request ({error}); use run") from None
        self._tasks.put(task)

    def finish(self, work: Callable[[], Result], enough: Callable[[], bool] = bool) -> Result | None:
        """Do work to its end, whatever interrupts the caller, who waits unless `enough` comes true."""
        if get_ident() != MAIN_THREAD.ident:
            return work()
        results: SimpleQueue[tuple[Result | None, BaseException | None]] = SimpleQueue()

        def task() -> None:
            try:
                results.put((work(), None))
            except BaseException as error:
                results.put((None, error.with_traceback(None)))

        self.start(task)
        while True:
            try:
                result, error = results.get(timeout=LOOK_SECONDS)
            except Empty:
                if enough():
                    return None
            else:
                if error is not None:
                    raise error
                return result

    def calling(self) -> bool:
        """Whether the calling thread is one of these."""
        return self.has(get_ident())

    def has(self, thread: int) -> bool:
        return thread in self._idents

    def _add_thread(self) -> None:
        """If the system has none to give, tasks wait for a busy one."""
        with self._lock, suppress(RuntimeError):
            if not self._idle:
                threading.Thread(target=self._serve, name="atoll-request", daemon=True).start()
                self._idle += 1

    def _serve(self) -> None:
        tasks, lock = self._tasks, self._lock
        self._idents.add(get_ident())
        while tasks is self._tasks:  # A task may fork.
            try:
                task = tasks.get(timeout=IDLE_SECONDS if self._idle > 1 else None)
            except Empty:
                with lock:
                    if self._idle > 1:
                        self._idle -= 1
                        return self._idents.discard(get_ident())
                continue
            with lock:
                self._idle -= 1
            self._add_thread()
            task()
            del task
            with lock:
                self._idle += 1


class Alarms:
    """Calls back at given times of `time.monotonic_ns`, on a worker."""

    def __init__(self) -> None:
        self.forget_threads()
        survive_fork(self)

    def forget_threads(self) -> None:
        self._changes: SimpleQueue[tuple[Hashable, int, Task | None]] = SimpleQueue()
        self._served = allocate_lock()

    def set(self, key: Hashable, when: int, callback: Task | None) -> None:
        if not self._served.locked():
            WORKERS.start(self._serve)
        self._changes.put((key, when, callback))

    def clear(self, key: Hashable) -> None:
        self.set(key, _NEVER, None)

    def _serve(self) -> None:
        if not self._served.acquire(False):
            return
        pending: dict[Hashable, tuple[int, Task]] = {}
        soonest = _NEVER
        while True:
            soonest = self._next_change(pending, soonest)
            if (now := monotonic_ns()) >= soonest:
                self._ring(pending, now)
                soonest = min((when for when, _ in pending.values()), default=_NEVER)

    def _next_change(self, pending: dict[Hashable, tuple[int, Task]], soonest: int) -> int:
        with suppress(Empty):
            key, when, callback = self._changes.get(timeout=min(max(soonest - monotonic_ns(), 0) / 1e9, 3600))
            pending.pop(key, None)
            if callback is not None:
                pending[key] = when, callback
            return min(soonest, when)
        return soonest

    def _ring(self, pending: dict[Hashable, tuple[int, Task]], now: int) -> None:
        for key in [key for key, (when, _) in pending.items() if when <= now]:
            WORKERS.start(pending.pop(key)[1])


WORKERS = Workers()
ALARMS = Alarms()
