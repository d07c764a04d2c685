"""Letting deadlines, priorities and Ctrl-C through a task that is too long to wait for.

Most work is cut into short tasks, and the driver looks at the request between them. What cannot be cut, such
as a sum to one value or a sort, counts the instructions of its loops and calls the driver now and then. That
changes no result.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from atoll.devices.cpu.generating.batches import Batch
from atoll.devices.cpu.generating.costs import SLICE
from atoll.devices.cpu.generating.kernels.elementwise import ElementwiseKernel
from atoll.devices.cpu.generating.kernels.reduction import Reduction
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.cpu.running.interface import Frame
from atoll.devices.fusion.kernel import Launch, ceiling
from atoll.devices.fusion.language import Pointer, Value
from atoll.devices.fusion.plain_steps import UNEVEN
from atoll.devices.fusion.steps import long_formula

LONG_TASK = 3 * SLICE
_WORST_ESTIMATE = 100
_CACHED_BYTES = 1 << 20
_BETWEEN_PAUSES = 40_000  # Instructions. Even if every tenth waits for memory, they take well under 1 ms.


def is_long(launch: Launch, batch: Batch, threads: int) -> bool:
    task = batch.cycles / ceiling(batch.tasks, threads)
    return launch.kernel.erratic or task * (_WORST_ESTIMATE if _is_uneven(launch) else 1) > LONG_TASK


def _is_uneven(launch: Launch) -> bool:
    """Whether it may take many times its estimate, by wide types, long functions or reads from far apart."""
    kernel = launch.kernel
    if not isinstance(kernel, ElementwiseKernel | Reduction):
        return False
    steps = (kernel.recipe if isinstance(kernel, ElementwiseKernel) else kernel.body).steps
    names = {step.settings[0] for step in steps if step.function is long_formula}
    functions = bool(names & {"POW", "SIN", "COS"}) or any(step.function in UNEVEN for step in steps)
    return functions or any(
        view.reach * view.dtype.itemsize > _CACHED_BYTES if view.reach else view.dtype.itemsize >= 8
        for view in launch.views
    )


@contextmanager
def paced(v: Vectors, frame: Pointer, scratch: Value) -> Iterator[None]:
    """Code whose loops pause when the request needs attention, and are left if the run is stopped."""
    left, end = v.local(_BETWEEN_PAUSES), v.function.new_block()

    def spend(instructions: int) -> None:
        left[0] = remaining = left[0] - instructions
        with v.when(remaining < 0, rarely=True):
            left[0] = _BETWEEN_PAUSES
            with v.unflushed():
                stopped = v.call(frame[Frame.PAUSE], frame, scratch)
                with v.when(stopped != 0):  # With the caller's modes, from however deep in the kernel.
                    v.function.jump(end)

    v.spend = spend
    yield
    v.spend = None
    v.function.jump(end)
    v.function.block = end
