"""Bands: kernels that follow each other along the same rows.

One task takes a few rows through all of them, and what passes between them shrinks to scratch memory that
never leaves the cache. So softmax and layer normalisation need no kernels of their own to be fast.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from atoll.devices.cpu.generating.batches import MOST_TASKS, Batch, cuts_live, shifts_of
from atoll.devices.cpu.generating.costs import Costs
from atoll.devices.fusion.kernel import Launch, ceiling
from atoll.devices.fusion.views import Storage, View

_SCRATCH_BYTES = (32 << 10, 160 << 10)  # Worth aiming for, to stay in the first and the second cache.
_LARGEST_GROUP = 4  # Of launches that move together.
Windows = dict[Storage, tuple[int, int]]


class BandChain(NamedTuple):
    """An axis for each of some launches, and how many units they all divide into."""

    axes: tuple[int, ...]
    units: int

    def sizes(self, run: Sequence[Launch], count: int) -> list[tuple[int, int]]:
        """Each launch's axis, and how much of it so many units are."""
        return [
            (axis, each.views[-1].shape[axis] // self.units * count)
            for each, axis in zip(run, self.axes, strict=True)
        ]


def cleared(launches: Sequence[Launch]) -> list[Launch]:
    """Packing would end a band of launches on much larger buffers, so it moves ahead, with what it packs.

    Attention's values are packed between its softmax and its second product, for one.
    """
    order = list(launches)
    for end, launch in enumerate(launches, 1):
        start, large = end - 1, 2 * launch.views[-1].buffer.nbytes
        while launch.packs and start and not ((before := order[start - 1]).jumps_to or before.lands):
            group, out = order[start:end], before.views[-1].buffer
            if any(out in _touched(each) or each.views[-1].buffer in _touched(before) for each in group):
                if out.nbytes >= large or len(group) == _LARGEST_GROUP:
                    break
            elif any(each.nbytes >= large for each in _touched(before)):
                order[start - 1 : end] = *group, before
                end -= 1
            else:
                break
            start -= 1
    return order


def _touched(launch: Launch) -> set[Storage]:
    views = (*launch.views, *(need.size for need in launch.needs), *(stop.size for stop in launch.stops))
    return {view.buffer for view in views if view.buffer.data is None}


def chains(launches: Sequence[Launch]) -> Iterator[BandChain]:
    """For each axis of the first launch, ever longer runs from it."""
    for first in range(launches[0].kernel.free):
        chain = BandChain((first,), launches[0].views[-1].shape[first])
        for end, launch in enumerate(launches[1:], 2):
            written = {each.views[-1].buffer for each in launches[: end - 1]}
            if chain.units == 1 or not any(view.buffer in written for view in launch.views):
                break
            sizes = enumerate(launch.views[-1].shape[: launch.kernel.free])
            longer = (BandChain((*chain.axes, axis), math.gcd(chain.units, size)) for axis, size in sizes)
            found = next(
                (
                    each
                    for each in longer
                    if each.units > 1 and _unit_windows(launches[:end], each) is not None
                ),
                None,
            )
            if found is None:
                break
            yield (chain := found)


def _unit_windows(run: Sequence[Launch], chain: BandChain) -> dict[Storage, tuple[int, int, int]] | None:
    """The bytes that the first unit touches in each buffer that passes between the launches, and their span.

    None unless every unit keeps to a window of its own there, and so reads only what it wrote itself.
    """
    written = {launch.views[-1].buffer for launch in run}
    passed = written.intersection([view.buffer for launch in run for view in launch.views[:-1]])
    windows: dict[Storage, tuple[int, int, int]] = {}
    for launch, (axis, size) in zip(run, chain.sizes(run, 1), strict=True):
        for view in launch.views:
            if view.buffer in passed:
                low, high = view.slice(axis, 0, size).extent()
                span = size * view.strides[axis] * view.dtype.itemsize
                before = windows.get(view.buffer, (low, high, span))
                windows[view.buffer] = low, high, _ = min(low, before[0]), max(high, before[1]), span
                if before[2] != span or high - low > span:
                    return None
    return windows


class Band(NamedTuple):
    """Most are only priced, so making the batch is left for later."""

    cycles: float
    run: Sequence[Launch]
    pieces: list[Launch]
    windows: Windows  # Of the buffers that shrink.
    cuts: list[list[tuple[int, int]]]  # From the outermost, each launch's axis and size.

    def batch(self) -> Batch:
        pieces = _in_scratch(self.pieces, self.windows)
        shifts = [
            shifts_of(launch, own)
            * ([not view.buffer.local for view in piece.views] + [True] * len(piece.stops))
            for launch, piece, own in zip(self.run, pieces, zip(*self.cuts, strict=True), strict=True)
        ]
        return Batch(pieces, shifts, len(shifts[0]), self.cycles)


def banded(
    run: Sequence[Launch], chain: BandChain, costs: Costs, uses: Counter[Storage], work: float
) -> Band:
    """`uses` counts the views of each buffer in the whole program, and `work` is the run's cycles apart."""
    here = Counter(view.buffer for launch in run for view in launch.views)
    inner = {
        each for launch in run if (each := launch.views[-1].buffer).base is None and here[each] == uses[each]
    }
    best = _best(run, chain, costs, inner, work, 1)
    cycles = best.cycles
    for launch, axis in zip(run, chain.axes, strict=True):
        cycles += sum(costs.crossing(view, axis) for view in launch.views if view.buffer not in inner)
        if launch.views[-1].buffer not in inner:
            cycles += costs.contention(launch.views[-1], axis)
    return best._replace(cycles=cycles)


def _best(
    run: Sequence[Launch], chain: BandChain, costs: Costs, inner: set[Storage], work: float, outer: int
) -> Band:
    """The best size of band, for a run that is itself one of `outer` alike."""
    unit = _unit_windows(run, chain) or {}
    unit_bytes = sum(high - low for buffer, (low, high, _) in unit.items() if buffer in inner)
    counts = [ceiling(count, outer) for count in costs.task_counts(work)]
    counts += [ceiling(unit_bytes * chain.units, size) for size in _SCRATCH_BYTES]
    least = ceiling(costs.threads, outer)
    choices = []
    for count in sorted(
        {ceiling(chain.units, min(max(tasks, least), MOST_TASKS // outer)) for tasks in counts}
    ):
        sizes, tasks = chain.sizes(run, count), outer * ceiling(chain.units, count)
        shares = [costs.share(launch, *size) for launch, size in zip(run, sizes, strict=True)]
        pieces = [share.launch for share in shares]
        # Each unit's window lies one span after the last.
        windows = {b: (low, high + (count - 1) * span) for b, (low, high, span) in unit.items() if b in inner}
        shrunk = {buffer: high - low for buffer, (low, high) in windows.items()}
        each = sum([share.call(shrunk) for share in shares])
        cycles = costs.elapsed(each, tasks, cuts_live(run[0], sizes[0][0]))
        choices.append(Band(cycles, run, pieces, windows, [sizes]))
        if count == 1 and unit_bytes > _SCRATCH_BYTES[-1] and 2 * tasks <= MOST_TASKS:
            # One image of a batch, or one head of attention, may still be too large.
            for finer in (each for each in chains(pieces) if len(each.axes) == len(run)):
                deeper = _best(pieces, finer, costs, inner, work, tasks)
                choices.append(deeper._replace(run=run, cuts=[sizes, *deeper.cuts]))
    return min(choices, key=lambda choice: choice.cycles)


def _in_scratch(pieces: Sequence[Launch], windows: Windows) -> list[Launch]:
    scratch = {buffer: Storage(high - low, local=True) for buffer, (low, high) in windows.items()}

    def moved(view: View) -> View:
        if view.buffer not in scratch:
            return view
        start = windows[view.buffer][0] // 8 * 8  # So that it is whole elements of any type.
        return view._replace(buffer=scratch[view.buffer], offset=view.offset - start // view.dtype.itemsize)

    return [piece._replace(views=[moved(view) for view in piece.views]) for piece in pieces]
