"""The calls that generated code makes to the system: its clock, threads, semaphores and cores.

Generated code has no outside symbols. It calls each of `FUNCTIONS` through a table of their addresses.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

FUNCTIONS = (
    "clock_gettime",
    "pthread_create",
    "pthread_setaffinity_np",
    "sched_getaffinity",
    "sched_getcpu",
    "sched_yield",
    "sem_init",
    "sem_post",
    "sem_wait",
)
SEMAPHORE_WORDS = 16  # Room for a `sem_t` of glibc or musl.
MOST_CORES = 1024  # That a `cpu_set_t` holds.
_MONOTONIC_CLOCK = 1  # The clock of `time.monotonic_ns`.

Word = Any  # A value or pointer of the code that is being written, whose types lie above this layer.


class CodeWriter(Protocol):
    """What is needed of the function that is being written."""

    def local(self, *initial: int) -> Word: ...
    def value(self, value: int) -> Word: ...
    def when(self, condition: Word) -> AbstractContextManager[None]: ...


class SystemCalls:
    def __init__(self, code: CodeWriter, call: Callable[..., Word]) -> None:
        """`call` writes a call of a function, given its name and arguments, and gives its result."""
        self._code, self._call = code, call

    def now(self) -> Word:
        """As `time.monotonic_ns`."""
        time = self._code.local(0, 0)
        self._call("clock_gettime", _MONOTONIC_CLOCK, time)
        return time[0] * 1_000_000_000 + time[1]

    def offer_core(self) -> None:
        self._call("sched_yield")

    def start_thread(self, handle: Word, function: Word, argument: Word) -> None:
        """If the system has no thread to give, `handle` stays as it was."""
        self._call("pthread_create", handle, 0, function, argument)

    def make_semaphore(self, semaphore: Word) -> None:
        self._call("sem_init", semaphore, 0, 0)

    def wait(self, semaphore: Word) -> None:
        self._call("sem_wait", semaphore)

    def wake(self, semaphore: Word) -> None:
        self._call("sem_post", semaphore)

    def current_core(self) -> Word:
        """Its number, which is not below `MOST_CORES` if it is unknown."""
        return self._call("sched_getcpu") & 0xFFFFFFFF

    def keep_off(self, thread: Word, core: Word) -> None:
        """Let a thread run wherever the calling one may, except on this core, unless that leaves it none."""
        mask = self._code.local(*[0] * (MOST_CORES // 64))
        with self._code.when(self._call("sched_getaffinity", 0, MOST_CORES // 8, mask) & 0xFFFFFFFF == 0):
            mask[core >> 6] &= ~(self._code.value(1) << (core & 63))
            self._call("pthread_setaffinity_np", thread, MOST_CORES // 8, mask)
