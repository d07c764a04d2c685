"""Transposed convolution."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.lowering.layers import Layer, refusal
from atoll.devices.fusion.lowering.products import convolve
from atoll.devices.fusion.views import View, reshaped
from atoll.graph import Node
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
    if exact or not longer:
        return [_Phases(0, axis.stride, ceiling(axis.taps, axis.stride))]
    return [_Phases(0, longer, taps + 1), _Phases(longer, axis.stride - longer, taps)]


def transposed_refusal(node: Node) -> str | None:
    w = node.input(1)
    if w.data is None or (w.quantized and not node.input(2).quantized):
        return "generated code needs a constant filter that is quantized as the input is"
    if not np.isfinite(w.data).all():
        return "its filter is not finite, and would spoil the outputs at the edges"
    phases = math.prod(operator_of(node, Windowed).strides()[-2:])
    return (
        "its stride is far larger than its filter" if phases > 16 * w.shape[1] * w.shape[2] else refusal(node)
    )


def transposed_convolution(layer: Layer) -> None:
    """Each phase of the stride is an ordinary convolution, and together they are one with more channels."""
    low, node = layer.low, layer.node
    x, y, axes = layer.x, node.output, operator_of(node, Windowed).axes(node)
    forward, margins, crops = [], [], []
    for axis in axes:
        taps, first = ceiling(axis.taps, axis.stride), axis.before // axis.stride
        count = ceiling(axis.before + axis.size, axis.stride) - first
        forward.append(Axis(count + taps - 1, count, taps))
        margins.append(taps - 1 - first)
        crops.append(axis.before - first * axis.stride)
    rows, columns = (axis.stride for axis in axes)

    def arrange(down: _Phases, across: _Phases, weights: View) -> View:
        sizes = [(0, new.taps * old.stride - old.taps) for new, old in zip(forward, axes, strict=True)]
        values = np.pad(weights.array(), [(0, 0), *sizes, (0, 0)], constant_values=weights.zero or 0)
        values = values.reshape(y.shape[3], forward[0].taps, rows, forward[1].taps, columns, -1)
        values = values[:, down.taps - 1 :: -1, down.start : down.start + down.number]
        values = values[:, :, :, across.taps - 1 :: -1, across.start : across.start + across.number]
        return low.constant(
            values.transpose(2, 4, 0, 1, 3, 5).reshape(-1, down.taps, across.taps, x.shape[3]),
            weights.zero,
            name=layer.w.name,
        )

    image = source = low.view(x)
    if any(margins) or x.shape[1:3] != tuple(axis.size for axis in forward):
        sizes = [
            max(axis.size, margin + size)
            for axis, margin, size in zip(forward, margins, x.shape[1:3], strict=True)
        ]
        image = View.new((x.shape[0], *sizes, x.shape[3]), source.dtype, source.zero)
        inside = image
        for side, margin in zip((1, 2), margins, strict=True):
            end = margin + x.shape[side]
            for border in (inside.slice(side, 0, margin), inside.slice(side, end, inside.shape[side] - end)):
                low.clear(border)
            inside = inside.slice(side, margin, x.shape[side])
        low.store(source, inside)
    image = layer.inputs(image, rows=1)
    like = low.placement.new(y)
    whole = View.new(
        (y.shape[0], forward[0].outputs * rows, forward[1].outputs * columns, y.shape[3]),
        like.dtype,
        like.zero,
    )
    phases = reshaped(whole, (y.shape[0], forward[0].outputs, rows, forward[1].outputs, columns, y.shape[3]))
    for down, across in itertools.product(*(_phases(axis, x.quantized) for axis in axes)):
        out = phases.slice(2, down.start, down.number).slice(4, across.start, across.number)
        layer.shape = (*out.shape[:2], out.shape[3], down.number * across.number, y.shape[3])
        part, shorter = image, []
        for place, (axis, (_, _, taps)) in enumerate(zip(forward, (down, across), strict=True), 1):
            shorter.append(Axis(axis.outputs + taps - 1, axis.outputs, taps))
            part = part.slice(place, axis.taps - taps, shorter[-1].size)
        if down.taps and across.taps:
            sums = convolve(layer, part, shorter, 1, functools.partial(arrange, down, across))
        else:
            sums = layer.biased(low.constant(0.0, shape=layer.shape))
        low.store(layer.result(sums), out.transpose([0, 1, 3, 2, 4, 5]))
    low.define(y, whole.slice(1, crops[0], y.shape[1]).slice(2, crops[1], y.shape[2]))
