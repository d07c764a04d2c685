"""Operators that work out shapes, make tensors from nothing or reinterpret their bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from atoll.errors import InputError, ModelError
from atoll.graph import Node, Shape
from atoll.operators import arithmetic, checks
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, ResultType, require
from atoll.operators.registry import register

NO_BROADCAST = "the shapes do not broadcast"


class ShapeOnly(Operator):
    """Reads its input's shape, never its values."""

    kinds = checks.ANY
    arity = (1, 1)
    results = 1

    def value(self, node: Node) -> np.ndarray:
        raise NotImplementedError

    def fold(self, node: Node) -> Sequence[np.ndarray] | None:
        return [self.value(node)]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [self.value(node)]


@register
class ShapeOf(ShapeOnly):
    name = "SHAPE"
    out_type: np.dtype = np.dtype(np.int32)

    def result_types(self, node: Node) -> Sequence[ResultType]:
        return [ResultType(self.out_type)]

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.typed(node.output, "int32", "int64")
        return [(node.input(0).rank,)]

    def value(self, node: Node) -> np.ndarray:
        return np.array(node.input(0).shape, node.output.dtype)


@register
class Rank(ShapeOnly):
    name = "RANK"
    gives = ("int32",)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.typed(node.output, "int32", "int64")
        return [()]

    def value(self, node: Node) -> np.ndarray:
        return np.array(node.input(0).rank, node.output.dtype)


@register
class ZerosLike(ShapeOnly):
    name = "ZEROS_LIKE"

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.same_type(checks.expect(node.output, self.kinds), node.input(0))
        return [node.input(0).shape]

    def value(self, node: Node) -> np.ndarray:
        return np.full(node.output.shape, arithmetic.zero(node.output))

    def expand(self, node: Node) -> list[Node]:
        """For one that is too large to be kept as a constant."""
        add, y = Composer(node), node.output
        add("BROADCAST_TO", add.constant(arithmetic.zero(y), y.quantization), list(y.shape), out=y)
        return add.nodes


@register
class BroadcastArgs(Operator):
    name = "BROADCAST_ARGS"
    kinds = (checks.INTEGER,)
    arity = (2, 2)
    results = 1

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.same_kind(checks.expect(node.output, self.kinds), *node.operands)
        shapes = [checks.integers(checks.ranked(tensor, 1)) for tensor in node.operands]
        checks.broadcast(*(tuple(shape or ()) for shape in shapes))
        return [(max(tensor.size for tensor in node.operands),)]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        try:
            return [
                np.array(checks.broadcast(*(tuple(shape.tolist()) for shape in inputs)), node.output.dtype)
            ]
        except ModelError:
            raise InputError(NO_BROADCAST) from None


@register
class Range(Operator):
    name = "RANGE"
    kinds = (checks.FLOAT, checks.INTEGER)
    arity = (3, 3)
    results = 1
    parameters = (0, 1, 2)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.same_kind(checks.expect(node.output, self.kinds), *node.operands)
        require(all(tensor.size == 1 for tensor in node.operands), "start, limit and delta must be scalars")
        if any(tensor.data is None for tensor in node.operands):
            return [None]
        start, limit, delta = (checks.values(tensor)[0] for tensor in node.operands)
        refusal = f"steps of {delta} do not lead from {start} to {limit}"
        require(delta != 0 and (limit - start) * delta >= 0, refusal)
        if node.output.dtype.kind != "f":
            return [(-((start - limit) // delta),)]
        with np.errstate(all="ignore"):
            count = float((np.float32(limit) - np.float32(start)) / np.float32(delta))
        require(math.isfinite(count), refusal)
        return [(math.ceil(count),)]

    def expand(self, node: Node) -> list[Node] | None:
        """One that is too long to be a constant is counted in rows."""
        add, (start, _, delta), size = Composer(node), node.operands, node.output.size
        row = math.isqrt(size) + 1
        steps = np.arange(row, dtype=np.int32)
        counted = add("RESHAPE", add("ADD", steps[:, None] * row, steps), [-1])
        counted = add("CAST", add("SLICE", counted, [0], [size]), out=add.like(start))
        add("ADD", add("MUL", counted, add("RESHAPE", delta, [])), add("RESHAPE", start, []), out=node.output)
        return add.nodes

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        start, _, delta = (value.ravel() for value in inputs)
        return [start + np.arange(node.output.size).astype(start.dtype) * delta]


@register
class Bitcast(Operator):
    name = "BITCAST"
    kinds = (*checks.NUMBERS, *checks.COMPLEX)
    arity = (1, 1)
    results = 1

    @property
    def computes_floats(self) -> bool:
        return False

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x, y = node.input(0), node.output
        require({checks.kind(x), checks.kind(y)} <= set(self.kinds), f"{x} and {y} must be numbers")
        if x.dtype.itemsize >= y.dtype.itemsize:
            parts = x.dtype.itemsize // y.dtype.itemsize
            return [(*x.shape, parts) if parts > 1 else x.shape]
        parts = y.dtype.itemsize // x.dtype.itemsize
        require(
            x.shape[-1:] == (parts,), f"the last axis of {x} must have size {parts} to make one {y.dtype}"
        )
        return [x.shape[:-1]]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [inputs[0].ravel().view(node.output.dtype).reshape(node.output.shape)]
