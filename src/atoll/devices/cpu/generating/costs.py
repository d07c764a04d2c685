"""How long a batch of tasks should take. The figures rank choices, and forecast no particular machine."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

from atoll.devices.cpu.generating.batches import MOST_TASKS, cut
from atoll.devices.cpu.generating.targets import CACHE_LINE, Vectors
from atoll.devices.fusion.kernel import Launch, ceiling
from atoll.devices.fusion.views import Storage, View

CYCLES_PER_SECOND = 4e9
SLICE = 600_000  # Cycles between looks at the clock.
_CALL, _TASK, _STAGE, _SHARE = 25, 300, 4_000, 500  # Cycles of overhead.
# Bytes a cycle, for buffers up to so large. They overstate the wait, which arithmetic mostly hides.
_BANDWIDTHS = ((24 << 10, 256), (256 << 10, 64), (8 << 20, 20), (math.inf, 8))
_CROSSING = 0.3  # Cycles for a byte to go from one core's cache to another's.
_CONTENDED = 3.0  # Cycles for a byte whose line two cores write at once.
_OWN_CACHE = 1 << 20  # Bytes. What does not fit there is as far from every core.
_MOST_SHARES = 2048


class Share(NamedTuple):
    """What one task does of a launch."""

    launch: Launch
    cycles: float  # The kernel's own.
    touched: list[tuple[Storage, int]]  # Bytes of each large buffer.

    def call(self, shrunk: Mapping[Storage, int]) -> float:
        """With the wait for each buffer, at its cache's rate. Those that are `shrunk` have new sizes."""
        waits = 0.0
        for buffer, touched in self.touched:
            if (nbytes := shrunk.get(buffer, buffer.nbytes)) > _BANDWIDTHS[0][0]:
                wait = touched / _BANDWIDTHS[bisect_left(_BANDWIDTHS, (nbytes,))][1]
                # Weights are read in order, and so arrive while the kernel works.
                waits += wait if buffer.data is None else max(wait - self.cycles / 2, wait / 4)
        return self.cycles + waits


class Costs:
    """Each thread is taken to hold the rows of a buffer that match its place among the threads."""

    def __init__(self, target: type[Vectors], threads: int) -> None:
        self.target, self.threads = target, threads
        self.unshared: set[Storage] = set()  # Written by the caller's thread alone, and so all in its cache.
        self._cycles: dict[Any, float] = {}
        self._shares: dict[tuple[int, int, int], tuple[Launch, Share]] = {}

    def whole(self, launch: Launch) -> Share:
        key = launch.kernel, *((view.dtype, view.shape, view.strides) for view in launch.views)
        if (cycles := self._cycles.get(key)) is None:
            cycles = self._cycles[key] = launch.kernel.cycles(self.target, launch.views) + _CALL
        large = (view for view in launch.views if view.buffer.nbytes > _BANDWIDTHS[0][0])
        return Share(launch, cycles, [(view.buffer, view.footprint()) for view in large])

    def share(self, launch: Launch, axis: int, size: int) -> Share:
        """The first so many along an axis. Every band that holds the launch asks for the same few."""
        if (key := (id(launch), axis, size)) not in self._shares:
            if len(self._shares) > _MOST_SHARES:
                self._shares.clear()
            self._shares[key] = launch, self.whole(cut(launch, axis, size))  # Held, it keeps its id.
        return self._shares[key][1]

    def call(self, launch: Launch) -> float:
        return self.whole(launch).call({})

    def task_counts(self, cycles: float) -> list[int]:
        """Numbers of tasks that are worth trying for so much work."""
        least = ceiling(int(min(cycles / SLICE, MOST_TASKS)) + 1, self.threads)
        return [count * self.threads for count in {least, least + 1, least * 3 // 2, 2 * least, 4 * least}]

    def held_by_caller(self, buffer: Storage) -> bool:
        return self.threads > 1 and (buffer in self.unshared or buffer.base is not None)

    def crossing(self, view: View, axis: int | None) -> float:
        """Cycles that a thread loses to other cores' caches, if they share out this axis of the view."""
        buffer, threads = view.buffer, self.threads
        if threads == 1 or buffer.data is not None or buffer.local:
            return 0.0
        if self.held_by_caller(buffer):
            held = min(view.footprint(), _OWN_CACHE)
            return 0.0 if axis is None else _CROSSING / 2 * held / (threads if view.strides[axis] else 1)
        # The buffer lies evenly in all the threads' caches, so a thread holds one share of what it reads.
        foreign = _CROSSING * view.footprint() * (1 - 1 / threads)
        if axis is None or not view.strides[axis]:
            return foreign
        low, high = view.extent()
        # If the shared axis spans most of the buffer, it is the rows, and each thread reads what it wrote.
        by_rows = view.shape[axis] * view.strides[axis] * view.dtype.itemsize > (high - low) * 0.6
        return 0.0 if by_rows else 2 * foreign / threads

    def contention(self, out: View, axis: int) -> float:
        """Cycles lost if threads share out an output's axis so finely that they write the same lines."""
        if self.threads == 1 or out.buffer.local:
            return 0.0
        run = out.shape[axis] * abs(out.strides[axis]) * out.dtype.itemsize / self.threads
        return _CONTENDED * out.footprint() if run < CACHE_LINE else 0.0

    def elapsed(self, each: float, tasks: int, uneven: bool = False) -> float:
        """Cycles until a batch ends, where one task takes `each`.

        The busiest thread takes `ceiling(tasks / threads)` of them. Sharing costs a wake-up and a barrier
        once, whatever the work, which is why small batches stay on one thread. If the tasks are `uneven`,
        only the first few may have work, which fewer threads can share.
        """
        late = 1 + 0.02 * max(each / SLICE - 2, 0)  # So that long tasks are taken only for a real gain.
        shared = _STAGE + _SHARE * self.threads + each * 0.05  # Threads never end together.
        shared += each * (1 - 1 / self.threads) * uneven
        return ceiling(tasks, self.threads) * (each + _TASK * (tasks > 1)) * late + shared * (
            min(tasks, self.threads) > 1
        )
