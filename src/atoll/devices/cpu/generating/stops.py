"""Where each launch may stop, in a program whose tensors have more room than their live sizes fill.

Lowering says which part of a tensor matters. What matters of the memory between one node's launches follows
from what is read of it, going backwards. Skipping the rest changes no result, so whatever this cannot work
out, and any kernel that has not opted in, simply does all of its work.

A fold or a product may also come with stops along its inner axes, where a mask has left it only terms that
change nothing. It reads none of those, so the mask need not write them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction

from atoll.devices.cpu.running.interface import Base
from atoll.devices.fusion.kernel import Launch
from atoll.devices.fusion.needs import Need, Stop, need_of
from atoll.devices.fusion.views import Storage, View

_FINEST = 1 << 24  # A denominator, which must leave room in a word for a size's product with its numerator.


def with_stops(launches: Sequence[Launch]) -> list[Launch]:
    if not any(launch.needs or launch.stops for launch in launches):
        return list(launches)
    unseen = Counter(view.buffer for launch in launches for _, view in _reads(launch))
    wanted: dict[Storage, list[Need]] = {}  # Each of these holds for all the readers seen so far.
    counts = {need.size.buffer for launch in launches for need in launch.needs}
    counts.update(stop.size.buffer for launch in launches for stop in launch.stops)
    results = []
    for launch in reversed(launches):
        out = launch.views[-1]
        if launch.jumps_to or launch.lands:  # A size may be another on the far side.
            wanted = {buffer: [] for buffer in wanted}
        elif out.buffer in counts:  # It may write a size, which is not known before.
            wanted = {
                buffer: [n for n in needs if not _overlap(n.size, out)] for buffer, needs in wanted.items()
            }
        own: list[Need] = []
        if launch.kernel.stops_early and all(view.buffer.base != Base.FAULT for view in launch.views):
            private = out.buffer.base is None and not unseen[out.buffer]
            own = [*launch.needs, *(wanted.get(out.buffer, ()) if private else ())]
            launch = _stopped(launch, own)
        for place, view in _reads(launch):
            unseen[view.buffer] -= 1
            # The inputs share the free axes and the inner ones, but no others of the output.
            stops = (
                launch.kernel.stop_in(place, stop)
                if launch.kernel.free <= stop.axis < len(out.shape)
                else stop
                for stop in launch.stops
            )
            needs = [
                *filter(
                    None, (need_of(view, stop) for stop in stops if stop and stop.axis < len(view.shape))
                ),
                *_if_reached(launch, own, view),
            ]
            wanted[view.buffer] = (
                list(_common(wanted[view.buffer], needs)) if view.buffer in wanted else needs
            )
        results.append((_gated(launch, own) if launch.wholes else launch)._replace(stale=True))
    return results[::-1]


def _reads(launch: Launch) -> list[tuple[int, View]]:
    """Views and their places. A kernel that has not opted in may read its output too."""
    operands = (*launch.wholes, *launch.views[len(launch.wholes) :])
    views = [(place, view) for place, view in enumerate(operands) if place not in launch.rereads]
    if not launch.kernel.stops_early:
        return views[:-1] if launch.kernel.amends else views
    return [(place, view) for place, view in views if view.buffer is not launch.views[-1].buffer]


def _overlap(one: View, other: View) -> bool:
    if one.buffer is not other.buffer:
        return False
    (low, high), (start, end) = one.extent(), other.extent()
    return low < end and start < high


def _common(some: Sequence[Need], others: Sequence[Need]) -> Iterator[Need]:
    for need in some:
        for other in others:
            low, high = sorted((need, other), key=lambda each: each.slope)
            if (low.size, low.period) == (high.size, high.period) and low.slope in (0, high.slope):
                base = low.base - (high.slope - low.slope) * low.least
                grain = high.grain if low.grain == high.grain and low.slope else None
                yield high._replace(base=max(high.base, base), least=min(low.least, high.least), grain=grain)
                break


def _if_reached(launch: Launch, needs: Sequence[Need], view: View) -> Iterator[Need]:
    """A launch for the last few results has no axis to stop along, but matters only at the largest sizes."""
    start = launch.views[-1].extent()[0]
    for need in needs:
        if not need.period and (least := _reaching(need, start)) > 1:
            yield Need(need.size, Fraction(0), Fraction(view.extent()[1]), 0, least)


def _gated(launch: Launch, needs: Sequence[Need]) -> Launch:
    """A launch for an edge is left out until the size reaches it, by a stop along an axis of one index."""
    out, stops = launch.views[-1], {stop.axis: stop for stop in launch.stops}
    spare = [axis for axis in range(launch.kernel.free) if out.shape[axis] == 1 and axis not in stops]
    for need in needs:
        start, _ = _in_period(out, need.period)
        if (least := _reaching(need, start)) > 1 and spare:
            axis = spare.pop()
            stops[axis] = Stop(axis, need.size, Fraction(1), Fraction(1 - least))
    return launch._replace(stops=tuple(stops.values()))


def _reaching(need: Need, byte: int) -> int:
    """The least size at which a byte matters, or 0 if that cannot be said."""
    return math.floor((byte - need.base) / need.slope) + 1 if need.slope else 0


def _in_period(view: View, period: int) -> tuple[int, dict[int, int]]:
    """The byte of a period at which a view starts, and its steps within one. One that crosses has none."""
    itemsize = view.dtype.itemsize
    steps = {axis: stride * itemsize for axis, (size, stride) in enumerate(view.axes) if size > 1 and stride}
    within = {axis: step for axis, step in steps.items() if not period or step % period}
    start = view.offset * itemsize % period if period else view.offset * itemsize
    end = start + sum((view.shape[axis] - 1) * step for axis, step in within.items()) + itemsize
    return (0, {}) if min(steps.values(), default=0) < 0 or 0 < period < end else (start, within)


def _stopped(launch: Launch, needs: Sequence[Need]) -> Launch:
    for need in needs:
        launch = _divided(launch, need.period)
    stops = {stop.axis: stop for stop in launch.stops}
    for need in needs:
        if (stop := _stop(launch.views[-1], launch.kernel.stopping_axes, need)) is not None:
            stops.setdefault(stop.axis, stop)
    return launch._replace(stops=tuple(stops.values()))


def _divided(launch: Launch, period: int) -> Launch:
    """Lowering merges axes, so one may go through the live part and the rest many times. That becomes two."""
    out = launch.views[-1]
    for axis, (size, stride) in enumerate(out.axes[: launch.kernel.free]):
        step = stride * out.dtype.itemsize
        if 0 < step < period < size * step and period % step == 0 and size * step % period == 0:
            if (kernel := launch.kernel.with_another_axis()) is None:
                break
            width = period // step
            return launch._replace(
                kernel=kernel,
                views=[v.blocks(axis, 0, size // width, width) for v in launch.views],
                stops=tuple(stop._replace(axis=stop.axis + 1) for stop in launch.stops),
            )
    return launch


def _stop(out: View, axes: int, need: Need) -> Stop | None:
    """The axis along which a view leaves what is needed, and how many of its indices come before."""
    start, within = _in_period(out, need.period)
    if (axis := max((axis for axis in within if axis < axes), key=within.__getitem__, default=None)) is None:
        return None
    slope, base = need.slope / within[axis], (need.base - start) / within[axis]
    if (
        need.grain and need.grain[0] == within[axis]
    ):  # It is whole steps already, so nothing is rounded twice.
        base = need.grain[1] + math.ceil(base - need.grain[1])
    else:  # The ceiling of `slope * size + base`, as a floor.
        base = Fraction(math.ceil(base * slope.denominator) + slope.denominator - 1, slope.denominator)
    if slope + base >= out.shape[axis] or slope.denominator > _FINEST:
        return None
    return Stop(axis, need.size, slope, base)
