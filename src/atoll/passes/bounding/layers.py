"""Formulas, products and convolutions at live sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from atoll.graph import Node
from atoll.graph.sizes import Size, larger
from atoll.operators import operator_of, require
from atoll.operators.definition import Elementwise
from atoll.operators.products import BatchMatmul, FullyConnected, Product
from atoll.operators.stablehlo import Twin
from atoll.operators.windows import Windowed
from atoll.passes.bounding import layout
from atoll.passes.bounding.arithmetic import shape_in
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import fixed, inputs_of, teaches
from atoll.passes.bounding.scope import Scope, Untaught

WINDOW = "padding stride_h stride_w stride_d dilation_h_factor dilation_w_factor dilation_d_factor"


@teaches(Elementwise, "ATAN2", "RIGHT_SHIFT", "FLOOR_MOD", "CHECKED_INTEGER", knows=None)
@teaches(Twin, "BUCKETIZE", "REAL", "IMAG", "COMPLEX_ABS", knows="boundaries")
def formula(scope: Scope, node: Node, *given: Padded) -> list[Padded]:
    values = list(given)
    if node.operator == "SELECT" and values[0].rank == 1 and len(values) > 1:  # It chooses whole rows.
        values[0] = layout.relabelled(
            scope, values[0], [*values[0].axes, *axes_of([1] * (values[1].rank - 1))]
        )
    values, axes = layout.broadcast(scope, values)
    divides = node.operator in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "POW", "CHECKED_INTEGER")
    if divides and values[-1].tensor.dtype.kind in "iu" and not values[-1].tensor.quantized:
        values[-1] = scope.masked(values[-1], fill=1)  # Some integers would end the run.
    return scope.emit(node, values, axes)


def _whole(*values: Padded) -> None:
    fixed(*(size for x in values for size in x.shape))


@teaches("FULLY_CONNECTED", knows="keep_num_dims weights_only blockwise_input")
def fully_connected(scope: Scope, node: Node, x: Padded, weights: Padded, *bias: Padded) -> list[Padded]:
    """TensorFlow writes any product with a transposed matrix as one, so the weights' sizes may vary too."""
    require(weights.rank == 2 and weights.tensor.size and x.rank, "the weights do not fit")
    if not operator_of(node, FullyConnected).keep_num_dims:
        x = layout.reshaped(scope, x, [-1, weights.shape[1]])
    x, weights = layout.alike(scope, [(x, x.rank - 1), (weights, 1)])
    if bias and (0 in weights.live or bias[0].live):
        weights, added = layout.alike(scope, [(weights, 0), (layout.reshaped(scope, bias[0], [-1]), 0)])
        bias = (added,)
    inputs = [scope.masked(x, [x.rank - 1]), scope.masked(weights, [1]), *bias]
    return scope.emit(node, inputs_of(node, inputs), [*x.axes[:-1], weights.axes[0]])


@teaches("BATCH_MATMUL", knows="adj_x adj_y")
def batch_matmul(scope: Scope, node: Node, x: Padded, y: Padded) -> list[Padded]:
    found = operator_of(node, BatchMatmul)
    require(min(x.rank, y.rank) >= 2, "both inputs must be matrices")
    (x, y), batch = layout.broadcast(scope, [x, y], 2)
    across, down = x.rank - 1 - found.adj_x, y.rank - 2 + found.adj_y
    x, y = layout.alike(scope, [(x, across), (y, down)])
    axes = [*batch, x.axes[-2 + found.adj_x], y.axes[-1 - found.adj_y]]
    # One zero would do, but for a NaN on the other side.
    return scope.emit(node, [scope.masked(x, [across]), scope.masked(y, [down])], axes)


def _spans(window: Windowed, taps: Sequence[int]) -> list[tuple[int, int]]:
    """For each spatial axis, the window's stride and how far it reaches."""
    parts = window.strides(), taps, window.dilations()
    require(len(set(map(len, parts))) == 1, "the window does not fit")
    return [(stride, (count - 1) * dilation + 1) for stride, count, dilation in zip(*parts, strict=True)]


def _taps(weights: Padded) -> Sequence[int]:
    return weights.tensor.shape[:3] if weights.rank == 5 else weights.tensor.shape[1:3]


def _outputs(scope: Scope, size: Size, stride: int, span: int, same: bool) -> tuple[Size, Size]:
    """How many windows lie along an axis, and how much padding comes before the first."""
    if not same:
        scope.at_least(size, span)
        return (size - span) // stride + 1, Size(0)
    count = (size + stride - 1) // stride
    return count, larger((count - 1) * stride + span - size, 0) // 2


def slid(
    scope: Scope, node: Node, x: Padded, taps: Sequence[int], fill: float | None
) -> tuple[Padded, list[Size], dict[str, object]]:
    """The input for a window, the output's spatial sizes, and attributes that must change."""
    window = operator_of(node, Windowed)
    spans, spatial = _spans(window, taps), range(1, x.rank - 1)
    require(len(spans) == len(spatial), "the window does not fit")
    x, same = layout.compact(scope, x, *spatial), window.padding == "SAME"
    explicit = node.attributes.get("explicit_padding")
    margins = explicit if isinstance(explicit, tuple) else [(0, 0)] * len(spans)
    require(
        len(margins) == len(spans) and all(len(pair) == 2 for pair in margins), "the padding does not fit"
    )
    found = [
        _outputs(scope, x.shape[axis] + sum(pair), *span, same and explicit is None)
        for axis, pair, span in zip(spatial, margins, spans, strict=True)
    ]
    counts = [count for count, _ in found]
    if not any(before.symbols for _, before in found):
        # With no padding, live windows hold only live values. But a dense filter may take whole tiles at
        # once, and a dynamic-range one quantizes the whole image.
        tiled = node.operator == "CONV_2D" and max(window.strides()) == 1
        ranged = isinstance(window, Product) and node.input(1).quantized != x.tensor.quantized
        inside = not (same or explicit or tiled or ranged)
        return x if fill is None or inside else scope.masked(x, spatial, fill), counts, {}
    # With a stride, the padding before the first element depends on the size.
    frames = {
        axis: (before, larger((count - 1) * stride + span, before + x.shape[axis]))
        for axis, (count, before), (stride, span) in zip(spatial, found, spans, strict=True)
    }
    return layout.framed(scope, x, frames, fill or 0), counts, {"padding": "VALID"}


@teaches("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", knows=f"{WINDOW} depth_multiplier explicit_padding")
def convolution(scope: Scope, node: Node, x: Padded, weights: Padded, *bias: Padded) -> list[Padded]:
    _whole(weights, *bias)
    require(weights.rank == x.rank >= 4, "the filter does not fit")
    fixed(x.shape[-1])
    shape, taps = weights.tensor.shape, _taps(weights)
    # Dynamic-range weights have the whole image quantized by one scale, which a zero cannot change.
    alone = math.prod(taps) == 1 and weights.tensor.quantized == x.tensor.quantized
    alone = alone and node.attributes.get("explicit_padding") is None
    x, counts, changes = slid(scope, node, x, taps, None if alone else 0)
    channels = shape[operator_of(node, Product).channel_axis(node)]
    axes = [x.axes[0], *axes_of([*counts, channels])]
    return scope.emit(node, inputs_of(node, [x, weights, *bias]), axes, **changes)


@teaches("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", knows=WINDOW)
def transposed_convolution(
    scope: Scope, node: Node, shape: Padded, weights: Padded, x: Padded, *bias: Padded
) -> list[Padded]:
    _whole(weights, *bias)
    window, sizes = operator_of(node, Windowed), shape_in(scope, shape)
    require(weights.rank == x.rank == len(sizes) >= 4, "the filter does not fit")
    fixed(x.shape[-1], sizes[-1])
    x = layout.compact(scope, x, *(spatial := range(1, x.rank - 1)))
    if bool(sizes[0].symbols) != (0 in x.live):
        raise Untaught
    scope.equal(sizes[0], x.shape[0])
    for axis, span in enumerate(_spans(window, _taps(weights)), 1):
        if bool(sizes[axis].symbols) != (axis in x.live):
            raise Untaught
        count, before = _outputs(scope, sizes[axis], *span, window.padding == "SAME")
        scope.equal(count, x.shape[axis])
        scope.equal(before, before.full)
    axes = [x.axes[0], *axes_of(sizes[1:])]
    full = [x.tensor.shape[0], *(size.full for size in sizes[1:])]
    return scope.emit(node, inputs_of(node, [full, weights, scope.masked(x, spatial), *bias]), axes)
