"""How long a batch of tasks should take. The figures rank choices, and forecast no particular machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from atoll.devices.cpu.generating.batches import MOST_TASKS
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Launch, ceiling
from atoll.devices.fusion.views import Storage, View

CYCLES_PER_SECOND = 4e9
SLICE = 600_000  # Cycles between looks at the clock.
_CALL, _TASK, _STAGE, _SHARE = 25, 300, 4_000, 500  # Cycles of overhead.
# Bytes a cycle, for buffers up to so large. They overstate the wait, which arithmetic mostly hides.
_BANDWIDTHS = ((24 << 10, 256), (256 << 10, 64), (8 << 20, 20), (math.inf, 8))
_CROSSING = 0.3  # Cycles for a byte to go from one core's cache to another's.


class Costs:
    """Each thread is taken to hold the rows of a buffer that match its place among the threads."""

    def __init__(self, target: type[Vectors], threads: int) -> None:
        self.target, self.threads = target, threads
        self.unshared: set[Storage] = set()  # Written by the caller's thread alone, and so all in its cache.
        self._cycles: dict[Any, float] = {}

    def call(self, launch: Launch) -> float:
        """Cycles for one call: the kernel's own, and for each large buffer the wait at its cache's rate."""
        key = launch.kernel, *((view.dtype, view.shape, view.strides) for view in launch.views)
        if key not in self._cycles:
            self._cycles[key] = launch.kernel.cycles(self.target, launch.views) + _CALL
        waits = 0.0
        for view in launch.views:
            if (nbytes := view.buffer.nbytes) > _BANDWIDTHS[0][0]:
                waits += view.footprint() / next(rate for size, rate in _BANDWIDTHS if nbytes <= size)
        return self._cycles[key] + waits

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
            return (
                0.0
                if axis is None
                else _CROSSING / 2 * view.footprint() / (threads if view.strides[axis] else 1)
            )
        # The buffer lies evenly in all the threads' caches, so a thread holds one share of what it reads.
        foreign = _CROSSING * view.footprint() * (1 - 1 / threads)
        if axis is None or not view.strides[axis]:
            return foreign
        low, high = view.extent()
        # If the shared axis spans most of the buffer, it is the rows, and each thread reads what it wrote.
        by_rows = view.shape[axis] * view.strides[axis] * view.dtype.itemsize > (high - low) * 0.6
        return 0.0 if by_rows else 2 * foreign / threads

    def elapsed(self, launches: Sequence[Launch], tasks: int, uneven: bool = False) -> float:
        """Cycles until a batch ends, where `launches` are one task's.

        The busiest thread takes `ceiling(tasks / threads)` of them. Sharing costs a wake-up and a barrier
        once, whatever the work, which is why small batches stay on one thread. If the tasks are `uneven`,
        only the first few may have work, which fewer threads can share.
        """
        each = sum(map(self.call, launches))
        late = 1 + 0.02 * max(each / SLICE - 2, 0)  # So that long tasks are taken only for a real gain.
        shared = _STAGE + _SHARE * self.threads + each * 0.05  # Threads never end together.
        shared += each * (1 - 1 / self.threads) * uneven
        return ceiling(tasks, self.threads) * (each + _TASK * (tasks > 1)) * late + shared * (
            min(tasks, self.threads) > 1
        )
