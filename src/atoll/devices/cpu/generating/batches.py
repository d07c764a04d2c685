"""Tasks, and how a launch is cut into them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.devices.fusion.kernel import Launch

MOST_TASKS = 4096  # Along one axis.


class Batch(NamedTuple):
    """Tasks that each make the same calls on other memory."""

    launches: Sequence[Launch]  # As the first task has them.
    shifts: Sequence[np.ndarray]  # For each launch, the bytes that each task adds to each operand,
    # and then the index at which it starts along the axis of each stop.
    tasks: int
    cycles: float  # From start to end, on all threads.


def cut(launch: Launch, axis: int, size: int) -> Launch:
    return launch._replace(views=[view.slice(axis, 0, size) for view in launch.views])


def cuts_live(launch: Launch, axis: int) -> bool:
    """Whether pieces along this axis may have nothing to do."""
    return any(stop.axis == axis for stop in launch.stops)


def shifts_of(launch: Launch, cuts: Sequence[tuple[int, int]]) -> np.ndarray:
    """For pieces of so many along each of some axes, one after another.

    The last piece moves back to be as large as the others, so that one kernel serves them all.
    """
    shifts, shape = (
        np.zeros((1, len(launch.views) + len(launch.stops)), np.int64),
        list(launch.views[-1].shape),
    )
    for axis, size in cuts:
        starts = np.minimum(np.arange(0, shape[axis], size), shape[axis] - size)
        steps = [view.strides[axis] * view.dtype.itemsize for view in launch.views]
        more = np.outer(starts, steps + [int(stop.axis == axis) for stop in launch.stops])
        shifts, shape[axis] = (shifts[:, None] + more).reshape(-1, shifts.shape[1]), size
    return shifts


def loops_of(batches: Sequence[Batch]) -> list[tuple[int, int]]:
    """The places of the first and the last batch of each loop, inner loops first."""
    landings, loops = {}, []
    for place, batch in enumerate(batches):
        if batch.launches[0].lands:
            landings[batch.launches[0].lands] = place
        elif batch.launches[0].jumps_to in landings:
            loops.append((landings[batch.launches[0].jumps_to], place))
    return loops


def cycles_of(batches: Sequence[Batch]) -> float:
    """Of a whole run. A loop that has no count is taken to turn once."""
    cycles = np.array([batch.cycles for batch in batches])
    for first, last in loops_of(batches):
        cycles[first : last + 1] *= batches[last].launches[0].turns or 1
    return float(cycles.sum())


def has_no_bound(batches: Sequence[Batch]) -> bool:
    """Whether the data decides how long a run takes."""
    uncounted = any(not batches[last].launches[0].turns for _, last in loops_of(batches))
    return uncounted or any(launch.kernel.erratic for batch in batches for launch in batch.launches)
