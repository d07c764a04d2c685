"""Transposed convolution."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.layers import Layer
from atoll.devices.fusion.lowering.products import convolve
from atoll.devices.fusion.views import View, reshaped
from atoll.operators import operator_of
from atoll.operators.geometry import Axis
from atoll.operators.windows import Windowed


class _Phases(NamedTuple):
    """Some consecutive phases of the stride along one axis, which each take so many taps."""

    start: int
    number: int
    taps: int


def _phases(axis: Axis, exact: bool) -> list[_Phases]:
    """Integers can fill the shorter phases up with zeros. In floats those would spread an infinity or NaN."""
    taps, longer = divmod(axis.taps, axis.stride)
    if (exact and taps) or not longer:
        return [_Phases(0, axis.stride, ceiling(axis.taps, axis.stride))]
    return [_Phases(0, longer, taps + 1), _Phases(longer, axis.stride - longer, taps)]


def _framed(low: Lowering, source: View, margins: Sequence[int], sizes: Sequence[int]) -> View:
    """With real zeros before and after it along each axis but the first and the last, up to these sizes."""
    sizes = [
        max(least, margin + size)
        for least, margin, size in zip(sizes, margins, source.shape[1:], strict=False)
    ]
    shape = (source.shape[0], *sizes, source.shape[-1])
    if shape == source.shape:
        return source
    if source.buffer.data is not None:
        sides = [
            (margin, new - margin - old)
            for margin, new, old in zip(margins, sizes, source.shape[1:], strict=False)
        ]
        values = np.pad(source.array(), [(0, 0), *sides, (0, 0)], constant_values=source.zero or 0)
        return low.constant(values, source.zero)
    inside = whole = View.new(shape, source.dtype, source.zero)
    for axis, margin in enumerate(margins, 1):
        end = margin + source.shape[axis]
        for border in (inside.slice(axis, 0, margin), inside.slice(axis, end, shape[axis] - end)):
            low.clear(border)
        inside = inside.slice(axis, margin, source.shape[axis])
    low.store(source, inside)
    return whole


def _filters(layer: Layer, axes: Sequence[Axis], chosen: Sequence[_Phases], weights: View) -> View:
    """[phase and channel, *taps, depth]. A phase takes every stride-th tap, from the last to the first."""
    rank, channel = len(axes), layer.operator.channel_axis(layer.node)
    weights = weights.transpose([channel, *(axis for axis in range(rank + 1) if axis != channel)])
    reach = [
        (part.taps - 1) * axis.stride + part.start + part.number
        for axis, part in zip(axes, chosen, strict=True)
    ]
    weights = _framed(layer.low, weights, [0] * rank, reach)
    phases, taps, first = [], [], 0
    for axis, part, step in zip(axes, chosen, weights.strides[1:], strict=False):
        phases.append((part.number, step))
        taps.append((part.taps, -axis.stride * step))
        first += (part.start + (part.taps - 1) * axis.stride) * step
    filters = layer.low.dense(weights.with_axes([*phases, weights.axes[0], *taps, weights.axes[-1]], first))
    filters.buffer.name = layer.w.name
    return reshaped(filters, (math.prod(filters.shape[: rank + 1]), *filters.shape[rank + 1 :]))


def transposed_convolution(layer: Layer) -> None:
    """Each phase of the stride is an ordinary convolution, and together they are one with more channels.

    Input `i` and tap `t` add to output `i * stride + t`. So output `j * stride + phase` is the sum over `k`
    of input `j - k` times tap `k * stride + phase`.
    """
    low, y = layer.low, layer.node.output
    # Beside a single input a stride means nothing, and it could be of any size.
    axes = [
        axis._replace(stride=max(axis.span, axis.before + axis.size)) if axis.outputs == 1 else axis
        for axis in operator_of(layer.node, Windowed).axes(layer.node)
    ]
    rank, forward = len(axes), []
    for axis in axes:
        taps, first = ceiling(axis.taps, axis.stride), axis.before // axis.stride
        count = ceiling(axis.before + axis.size, axis.stride) - first
        forward.append(Axis(axis.outputs, count, taps, before=taps - 1 - first))
    margins, sizes = [axis.before for axis in forward], [axis.reach for axis in forward]
    image = layer.inputs(_framed(low, low.view(layer.x), margins, sizes), rows=1)

    like, counts = low.placement.new(y), [axis.outputs for axis in forward]
    lengths = [count * axis.stride for count, axis in zip(counts, axes, strict=True)]
    by_phase = whole = View.new((y.shape[0], *lengths, y.shape[-1]), like.dtype, like.zero)
    for place in reversed(range(rank)):
        by_phase = by_phase.blocks(place + 1, 0, counts[place], axes[place].stride)
    by_phase = by_phase.transpose([0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2)])
    for place, axis in enumerate(axes, 1):
        whole = whole.slice(place, axis.before % axis.stride, axis.size)
    for chosen in itertools.product(*(_phases(axis, layer.sums != F32) for axis in axes)):
        out, window, shorter = by_phase, image, []
        for place, (axis, part) in enumerate(zip(forward, chosen, strict=True), 1):
            out = out.slice(rank + place, part.start, part.number)
            shorter.append(axis._replace(taps=part.taps, before=axis.before - (axis.taps - part.taps)))
            window = window.slice(place, axis.taps - part.taps, shorter[-1].reach)
        layer.shape = (y.shape[0], *counts, math.prod(part.number for part in chosen), y.shape[-1])
        if all(part.taps for part in chosen):
            arrange = functools.cache(functools.partial(_filters, layer, axes, chosen))
            sums = convolve(layer, window, shorter, 1, arrange)
        else:
            sums = layer.biased(low.constant(layer.sums.type(0), shape=layer.shape))
        with low.filling(y, whole):
            low.store(layer.result(sums), out)
    low.define(y, whole)
