"""Operators that write at indices, which may be known only at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from atoll.errors import InputError, ModelError
from atoll.graph import Node, Shape
from atoll.operators import arithmetic, checks
from atoll.operators.arithmetic import signing_zeros
from atoll.operators.checks import FLOAT, INTEGER, axis_of, index_type, integers
from atoll.operators.definition import Operator, require
from atoll.operators.gathers import in_range
from atoll.operators.moves import Move
from atoll.operators.registry import register


def flat_indices(indices: np.ndarray, shape: Shape) -> np.ndarray:
    """Coordinates along the last axis as a vector of row-major positions in `shape`."""
    in_range(indices, shape)
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    return (indices * strides).sum(-1).ravel()


@register
class ScatterNd(Operator):
    """Updates of one place add up."""

    name = "SCATTER_ND"
    typed_like = 1
    kinds = (*checks.NUMBERS, checks.BOOL)
    arity = (3, 3)
    results = 1
    parameters = (2,)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        indices, updates = (
            checks.at_least(index_type(node.input(0)), 1),
            checks.expect(node.input(1), self.kinds),
        )
        checks.same_kind(updates, node.output)
        if (shape := integers(node.input(2))) is None:
            return [None]
        depth = indices.shape[-1]
        require(depth <= len(shape), f"{indices} indexes more axes than {shape} has")
        checks.shaped(updates, (*indices.shape[:-1], *shape[depth:]))
        in_range(indices.data, tuple(shape[:depth]), ModelError)
        return [tuple(shape)]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (indices, updates, _), y = inputs, node.output
        head, tail = y.shape[: indices.shape[-1]], y.shape[indices.shape[-1] :]
        places = flat_indices(indices, head)
        quantized = checks.kind(y) == checks.QUANTIZED
        out = np.zeros((math.prod(head), *tail), np.float32 if quantized else y.dtype)
        terms = arithmetic.dequantize(updates, node.input(1)) if quantized else updates
        np.add.at(out, places, terms.reshape(len(places), *tail))
        return [(arithmetic.quantize(out, y) if quantized else out).reshape(y.shape)]


@register
class SparseToDense(Move):
    name = "SPARSE_TO_DENSE"
    hints = ("validate_indices",)
    typed_like = 2
    arity = (4, 4)
    sources = (2, 3)
    parameters = (1,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        indices, dimensions, given, default = node.operands
        require(index_type(indices).rank <= 2, f"{indices} must have rank 2 or less")
        count, depth = (*indices.shape, 1, 1)[:2]
        require(
            given.rank == 0 or given.shape == (count,), f"{given} must hold one value, or one for each index"
        )
        require(default.size == 1, f"{default} must be a scalar")
        if (shape := integers(dimensions, depth)) is None:
            return [None]
        if indices.data is not None:
            in_range(indices.data.reshape(count, depth), tuple(shape), ModelError)
        return [tuple(shape)]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (indices, _, given, default), y = inputs, node.output
        out = np.full(y.size, default.reshape(()), y.dtype)
        out[flat_indices(indices.reshape((*indices.shape, 1, 1)[:2]), y.shape)] = given
        return [out.reshape(y.shape)]


class Segments(Operator):
    """Combines the rows that share an id."""

    kinds = (FLOAT, INTEGER)
    arity = (3, 3)
    results = 1
    parameters = (2,)
    operation: ClassVar[np.ufunc]

    def count(self, node: Node) -> int | None:
        given = integers(node.input(2), 1)
        return None if given is None else given[0]

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x, ids = checks.expect(node.input(0), self.kinds), index_type(node.input(1))
        checks.same_kind(x, node.output)
        checks.shaped(ids, x.shape[: ids.rank])
        if (count := self.count(node)) is None:
            return [None]
        if ids.data is not None:
            in_range(ids.data[ids.data >= 0], count, ModelError)
        return [(count, *x.shape[ids.rank :])]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, ids, y = inputs[0], inputs[1], node.output
        limits: Any = np.finfo(y.dtype) if y.dtype.kind == "f" else np.iinfo(y.dtype)
        identity = {"maximum": limits.min, "minimum": limits.max}.get(
            self.operation.__name__, self.operation.identity
        )
        kept = ids >= 0  # A negative id drops its row.
        in_range(ids[kept], y.shape[0])

        def combine(rows: np.ndarray) -> np.ndarray:
            out = np.full(y.shape, identity, y.dtype)
            self.operation.at(out, ids[kept], rows)
            return out

        return [signing_zeros(self.operation, combine, x[kept])]


for _name, _operation in {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}.items():
    register(type(_name, (Segments,), {"name": f"UNSORTED_SEGMENT_{_name}", "operation": _operation}))


@register
class SegmentSum(Segments):
    name = "SEGMENT_SUM"
    arity = (2, 2)
    parameters = (1,)
    operation = np.add

    def count(self, node: Node) -> int | None:
        ids = checks.ranked(node.input(1), 1).data
        if ids is None:
            return None
        require(
            (ids[:1] >= 0).all() and (ids[:-1] <= ids[1:]).all(), "the ids must be sorted, and not negative"
        )
        return int(ids.max(initial=-1)) + 1


@register
class DynamicUpdateSlice(Move):
    """The start is moved as far as the update needs to fit."""

    name = "DYNAMIC_UPDATE_SLICE"
    arity = (3, 3)
    sources = (0, 1)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x, update = node.input(0), checks.ranked(node.input(1), node.input(0).rank)
        integers(node.input(2), x.rank)
        require(
            all(n <= size for n, size in zip(update.shape, x.shape, strict=True)),
            f"{update} is larger than {x}",
        )
        return [x.shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        out, update = inputs[0].copy(), inputs[1]
        starts = np.clip(inputs[2].ravel(), 0, np.subtract(out.shape, update.shape)).tolist()
        out[tuple(slice(start, start + n) for start, n in zip(starts, update.shape, strict=True))] = update
        return [out]


@register
class ReverseSequence(Move):
    name = "REVERSE_SEQUENCE"
    seq_dim: int = 1
    batch_dim: int = 0
    arity = (2, 2)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = node.input(0)
        batch, time = (axis_of(axis, x.rank) for axis in (self.batch_dim, self.seq_dim))
        require(batch != time, "seq_dim and batch_dim must differ")
        lengths = checks.shaped(index_type(node.input(1)), [x.shape[batch]]).data
        require(lengths is None or _fit(lengths, x.shape[time]), f"a length does not fit {x}")
        return [x.shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        axes = self.batch_dim, self.seq_dim
        x, lengths = np.moveaxis(inputs[0], axes, (0, 1)), inputs[1][:, None]
        if not _fit(lengths, x.shape[1]):
            raise InputError(f"a length is not between 0 and {x.shape[1]}")
        times = np.arange(x.shape[1])
        result = x[np.arange(len(x))[:, None], np.where(times < lengths, lengths - 1 - times, times)]
        return [np.moveaxis(result, (0, 1), axes)]


def _fit(lengths: np.ndarray, size: int) -> bool:
    return lengths.min(initial=0) >= 0 and lengths.max(initial=0) <= size


@register
class MatrixDiag(Move):
    name = "MATRIX_DIAG"
    arity = (1, 1)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        shape = checks.at_least(node.input(0), 1).shape
        return [(*shape, shape[-1])]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        y = node.output
        return [_set_diagonal(np.full(y.shape, arithmetic.zero(y)), inputs[0])]


@register
class MatrixSetDiag(Move):
    name = "MATRIX_SET_DIAG"
    arity = (2, 2)
    sources = None

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        shape = checks.at_least(node.input(0), 2).shape
        checks.shaped(node.input(1), (*shape[:-2], min(shape[-2:])))
        return [shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [_set_diagonal(inputs[0].copy(), inputs[1])]


def _set_diagonal(out: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    along = np.arange(diagonal.shape[-1])
    out[..., along, along] = diagonal
    return out


@register
class Dilate(Move):
    name = "DILATE"
    arity = (3, 3)
    sources = (0, 2)
    parameters = (1,)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = node.input(0)
        require(node.input(2).size == 1, f"{node.input(2)} must be a scalar")
        if (steps := integers(node.input(1), x.rank)) is None:
            return [None]
        require(min(steps, default=1) > 0, f"the dilations {steps} must be positive")
        return [tuple(max((size - 1) * step + 1, 0) for size, step in zip(x.shape, steps, strict=True))]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        out = np.full(node.output.shape, inputs[2].reshape(()))
        out[tuple(slice(None, None, step) for step in checks.values(node.input(1)))] = inputs[0]
        return [out]
