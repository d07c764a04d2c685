"""Operators that reduce axes, or scan or rank along one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.operators import arithmetic, checks
from atoll.operators.checks import BOOL, FLOAT, INTEGER, QUANTIZED, axis_of, integers
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, ResultType, require
from atoll.operators.moves import Move
from atoll.operators.registry import register

_NUMBERS = (FLOAT, "float64", QUANTIZED, INTEGER)


class Reducer(Operator):
    """The second input lists the axes."""

    kinds: ClassVar[tuple[str, ...]] = _NUMBERS
    arity = (2, 2)
    results: ClassVar[int | None] = 1
    parameters = (1,)
    keep_dims = False

    def axes(self, node: Node) -> tuple[int, ...]:
        """Sorted, and counted from the start. A scalar has none, whatever is asked."""
        rank = node.input(0).rank
        return tuple(sorted({axis_of(axis, rank) for axis in checks.values(node.input(1))})) if rank else ()

    def count(self, node: Node) -> int:
        """How many elements make one result."""
        return math.prod(node.input(0).shape[axis] for axis in self.axes(node))

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.same_kind(checks.expect(node.input(0), self.kinds), node.output)
        return self.shapes(node)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        if integers(node.input(1)) is None:
            return [None]
        axes, keep = self.axes(node), self.keep_dims
        sizes = enumerate(node.input(0).shape)
        return [tuple(1 if axis in axes else size for axis, size in sizes if keep or axis not in axes)]

    def reduce(self, node: Node, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        raise NotImplementedError

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        result = np.asarray(self.reduce(node, inputs[0], self.axes(node)))
        return [result.astype(node.output.dtype, copy=False).reshape(node.output.shape)]


class _Keeping(Reducer):
    keep_dims: bool = False


@register
class Sum(_Keeping):
    name = "SUM"
    keeps_range = False

    def divisor(self, node: Node) -> int:
        return 1

    def factor(self, node: Node) -> np.float32:
        """From a sum of quantized inputs, less their zero point, to steps of the output."""
        ratio = node.input(0).scale / (node.output.scale * max(self.divisor(node), 1))
        require(ratio <= float(np.finfo(np.float32).max), "the ratio of the scales is too large for float32")
        return np.float32(ratio)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        if checks.kind(node.input(0)) == QUANTIZED and integers(node.input(1)) is not None:
            self.factor(node)
        return super().shapes(node)

    def reduce(self, node: Node, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        tensor, divisor = node.input(0), self.divisor(node)
        if x.dtype.kind == "f":
            return x.sum(axes, np.float64, initial=0).astype(x.dtype) / x.dtype.type(divisor)
        sums = np.atleast_1d(x.sum(axes, np.int64))
        if checks.kind(tensor) == QUANTIZED:
            return arithmetic.requantize(
                sums - tensor.zero_point * self.count(node), self.factor(node), node.output
            )
        return (sums - np.fmod(sums, max(divisor, 1))) // max(divisor, 1)


@register
class Mean(Sum):
    """Plain integers are truncated."""

    name = "MEAN"
    keeps_range = True

    def divisor(self, node: Node) -> int:
        return self.count(node)


@register
class ReduceProd(_Keeping):
    name = "REDUCE_PROD"
    keeps_range = False

    def expand(self, node: Node) -> list[Node] | None:
        if checks.kind(node.input(0)) != QUANTIZED:
            return None
        add = Composer(node)
        real = add.widened(node.input(0))
        return add.narrowed(add.again(node, real, node.input(1), out=add.like(real)), node.output)

    def reduce(self, node: Node, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        if x.dtype != np.float64:
            return x.prod(axes, x.dtype)
        # A running product in row-major order, so that no processor regroups it.
        rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(node.output.size, self.count(node))
        return np.cumprod(np.insert(rows, 0, 1, axis=1), axis=1)[:, -1]


class Extreme(_Keeping, Move):
    kinds = (*_NUMBERS, BOOL)
    operation: ClassVar[np.ufunc]

    def reduce(self, node: Node, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        if x.dtype.kind == "b":
            return self.operation.reduce(x, axes, initial=self.operation is np.minimum)
        ends = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        reduce = partial(self.operation.reduce, axis=axes, initial=ends[self.operation is np.minimum])
        return arithmetic.signing_zeros(self.operation, reduce, x)


@register
class ReduceMax(Extreme):
    name = "REDUCE_MAX"
    operation = np.maximum


@register
class ReduceMin(Extreme):
    name = "REDUCE_MIN"
    operation = np.minimum


@register
class ReduceAny(_Keeping):
    name = "REDUCE_ANY"
    kinds = (BOOL,)

    def reduce(self, node: Node, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return np.asarray(x.any(axes))


@register
class ReduceAll(_Keeping):
    name = "REDUCE_ALL"
    kinds = (BOOL,)

    def reduce(self, node: Node, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return np.asarray(x.all(axes))


@register
class ArgMax(Reducer):
    """Takes the first NaN, or else the first of equals."""

    name = "ARG_MAX"
    kinds = (*_NUMBERS, BOOL)
    output_type: np.dtype = np.dtype(np.int32)

    def result_types(self, node: Node) -> Sequence[ResultType]:
        return [ResultType(self.output_type)]

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x = checks.at_least(checks.expect(node.input(0), self.kinds), 1)
        checks.typed(node.output, "int32", "int64")
        if integers(node.input(1), 1) is not None:
            require(self.count(node), f"the axis is empty in {x}")
        return self.shapes(node)

    def reduce(self, node: Node, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return x.argmax(axes[0])


@register
class ArgMin(ArgMax):
    """Takes the first NaN, or else the first of equals."""

    name = "ARG_MIN"

    def reduce(self, node: Node, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return x.argmin(axes[0])


@register
class Cumsum(Operator):
    name = "CUMSUM"
    kinds = (FLOAT, "float64", INTEGER)
    exclusive: bool = False
    reverse: bool = False
    keeps_range = False
    arity = (2, 2)
    results = 1
    parameters = (1,)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x = checks.expect(node.input(0), self.kinds)
        checks.same_kind(x, node.output)
        for axis in integers(node.input(1), 1) or ():
            axis_of(axis, x.rank)
        return [x.shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        axis, step = inputs[1].item(), -1 if self.reverse else 1
        x = inputs[0].swapaxes(0, axis)[::step]
        if self.exclusive:
            x = np.concatenate([np.zeros_like(x[:1]), x[:-1]])
        return [x.cumsum(0, x.dtype)[::step].swapaxes(0, axis)]


@register
class TopK(Move):
    """NaN ranks highest, and equal values keep their order."""

    name = "TOPK_V2"
    gives = (None, "int32")
    kinds = _NUMBERS
    arity = (2, 2)
    results = 2
    parameters = (1,)

    def targets(self, node: Node) -> list[Tensor]:
        return node.outputs[:1]

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x, indices = checks.at_least(node.input(0), 1), checks.index_type(node.outputs[1])
        require(x.shape[-1] - 1 <= np.iinfo(indices.dtype).max, f"{indices} is too narrow to index {x}")
        if (k := integers(node.input(1), 1)) is None:
            return [None, None]
        require(0 <= k[0] <= x.shape[-1], f"cannot take the top {k[0]} of {x}")
        return [(*x.shape[:-1], k[0])] * 2

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x = inputs[0]
        # Sorting puts NaN last, so sort the row from its far end and read the result backwards.
        order = (
            x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1][..., : inputs[1].item()]
        )
        return [np.take_along_axis(x, order, -1), order.astype(node.outputs[1].dtype)]
