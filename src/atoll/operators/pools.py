"""Pooling over the height and width of an image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from atoll.graph import Node, Shape
from atoll.operators import arithmetic, checks
from atoll.operators.attributes import Padding
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.geometry import Axis
from atoll.operators.moves import Move
from atoll.operators.registry import register
from atoll.operators.windows import Windowed, place, result_shape, windows


class Pool(Move, Windowed):
    """Padding takes no part, and every window holds at least one real element."""

    kinds: ClassVar[tuple[str, ...]] = (checks.FLOAT, checks.QUANTIZED, checks.INTEGER)
    padding: Padding = "VALID"
    explicit_padding: tuple[tuple[int, ...], ...] | None = None  # ((top, bottom), (left, right))
    filter_height: int = 1
    filter_width: int = 1
    arity = (1, 1)

    def axes(self, node: Node) -> tuple[Axis, ...]:
        taps = checks.positive(filter_height=self.filter_height, filter_width=self.filter_width)
        return place(self, node.input(0).shape, taps, self.explicit_padding)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = checks.expect(node.input(0), self.kinds, 4)
        checks.same_kind(checks.typed(x, "float32", "uint8", "int8", "int16"), node.output)
        axes = self.axes(node)
        fits = all(max(axis.before, axis.after) < axis.taps for axis in axes if axis.outputs)
        require(fits, "a window lies wholly in the padding")
        return [result_shape(x, axes, x.shape[3])]

    def pool(self, x: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
        raise NotImplementedError

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        y = node.output
        pooled, activation = (
            self.pool(inputs[0], self.axes(node)),
            self.fused_activation_function,
        )
        if y.dtype.kind == "f":
            return [arithmetic.activate(arithmetic.NUMPY, activation, pooled.astype(y.dtype))]
        return [np.clip(pooled, *arithmetic.activation_bounds(activation, y)).astype(y.dtype)]

    def work(self, node: Node) -> int:
        return node.output.size * math.prod(min(axis.taps, axis.size) for axis in self.axes(node))


def _stretches(axis: Axis) -> tuple[np.ndarray, np.ndarray]:
    """Where each window's real elements start and stop."""
    starts = np.arange(axis.outputs, dtype=np.int64) * axis.stride - axis.before
    return np.maximum(starts, 0), np.minimum(starts + axis.taps, axis.size)


def _combine(operation: np.ufunc, x: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
    """Reduce each window, one axis after the other."""
    for position, axis in enumerate(axes, 1):
        starts, stops = _stretches(axis)
        result = x.take(starts, position)
        for tap in range(1, int((stops - starts).max())):
            inside = (starts + tap < stops).reshape((-1,) + (1,) * (x.ndim - position - 1))
            operation(result, x.take(starts + tap, position, mode="clip"), out=result, where=inside)
        x = result
    return x


@register
class MaxPool(Pool):
    name = "MAX_POOL_2D"

    def pool(self, x: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
        return arithmetic.signing_zeros(np.maximum, lambda values: _combine(np.maximum, values, axes), x)


@register
class AveragePool(Pool):
    name = "AVERAGE_POOL_2D"

    def pool(self, x: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
        counts = np.outer(*(stops - starts for starts, stops in map(_stretches, axes)))[:, :, None]
        if x.dtype.kind == "f":
            return (_combine(np.add, x.astype(np.float64), axes) + 0).astype(
                x.dtype
            ) / counts  # Sums start at +0.
        sums = _combine(np.add, x.astype(np.int64), axes)
        return np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)


@register
class L2Pool(Pool):
    name = "L2_POOL_2D"
    kinds = (checks.FLOAT,)

    def expand(self, node: Node) -> list[Node] | None:
        add = Composer(node)
        activation = self.fused_activation_function
        options: dict = {**node.attributes, "fused_activation_function": "NONE"}
        mean = add("AVERAGE_POOL_2D", add("SQUARE", node.input(0)), **options)
        if activation == "NONE":
            add("SQRT", mean, out=node.output)
        else:
            add(activation, add("SQRT", mean), out=node.output)
        return add.nodes


@register
class ReduceWindow(Operator):
    """A window over every axis, without padding."""

    name = "REDUCE_WINDOW"
    kinds = (*checks.FLOATS, checks.INTEGER, checks.BOOL)
    reduce_function: Literal["ADD", "MUL", "MINIMUM", "MAXIMUM", "ALL", "ANY"] = "ADD"
    arity = (5, 5)
    results = 1
    parameters = (2, 3, 4)
    operations: ClassVar[dict[str, np.ufunc]] = {
        "ADD": np.add,
        "MUL": np.multiply,
        "MINIMUM": np.minimum,
        "MAXIMUM": np.maximum,
        "ALL": np.logical_and,
        "ANY": np.logical_or,
    }

    def axes(self, node: Node) -> tuple[Axis, ...]:
        rows = zip(node.input(0).shape, *map(checks.values, node.operands[2:]), strict=True)
        axes = (Axis(size, 0, *window) for size, *window in rows)
        return tuple(
            axis._replace(outputs=max((axis.size - axis.span) // axis.stride + 1, 0)) for axis in axes
        )

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x, initial = checks.expect(node.input(0), self.kinds), node.input(1)
        checks.same_kind(x, initial, node.output)
        require(initial.size == 1, f"{initial} must be a scalar")
        given = [checks.integers(tensor, x.rank) for tensor in node.operands[2:]]
        require(
            all(n > 0 for row in given for n in row or ()), "sizes, strides and dilations must be positive"
        )
        return [None if None in given else tuple(axis.outputs for axis in self.axes(node))]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        y, operation = node.output, self.operations[self.reduce_function]

        def combine(x: np.ndarray, initial: np.ndarray) -> np.ndarray:
            view = windows(x[None, ..., None], self.axes(node))
            return operation(operation.reduce(view, tuple(range(y.rank + 2, view.ndim))), initial.reshape(()))

        result = arithmetic.signing_zeros(operation, combine, *inputs[:2])
        return [result.astype(y.dtype).reshape(y.shape)]

    def work(self, node: Node) -> int:
        return node.output.size * math.prod(axis.taps for axis in self.axes(node))
