"""Operators that write at indices, which may be known only at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from atoll.errors import InputError, ModelError
from atoll.graph import Node, Shape, Tensor
from atoll.operators import arithmetic, checks
from atoll.operators.arithmetic import signing_zeros
from atoll.operators.checks import FLOAT, INTEGER, axis_of, index_type, integers
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.gathers import check_elements, element_places, in_range
from atoll.operators.moves import Move
from atoll.operators.registry import register

_LONG_ROW = 32


def flat_indices(indices: np.ndarray, shape: Shape) -> np.ndarray:
    """Coordinates along the last axis as a vector of row-major positions in `shape`."""
    in_range(indices, shape)
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    return (indices * strides).sum(-1).ravel()


@register
class ScatterInto(Move):
    """A tensor with updates at some indices. They are made in order, so the last for one place stays.

    The indices' last axis holds coordinates, as for GATHER_ND. With an `axis`, see GATHER_ELEMENTS.
    """

    name = "SCATTER_INTO"
    internal = True
    axis: int | None = None
    combine: Literal["NONE", "ADD", "MUL", "MAXIMUM", "MINIMUM"] = "NONE"  # With what was there.
    skips_negative: bool = False  # A negative index drops its row. It needs one coordinate.
    arity = (3, 3)
    sources = (0, 2)
    operations: ClassVar[dict[str, np.ufunc]] = {
        "ADD": np.add,
        "MUL": np.multiply,
        "MAXIMUM": np.maximum,
        "MINIMUM": np.minimum,
    }

    @property
    def computes_floats(self) -> bool:
        return self.combine != "NONE"

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x, indices, updates = node.operands
        if self.combine != "NONE":
            checks.expect(x, (*checks.FLOATS, INTEGER, checks.BOOL))
        if self.axis is not None:
            require(not self.skips_negative, "only rows can be dropped")
            check_elements(x, indices, self.axis)
            checks.shaped(updates, indices.shape)
            return [x.shape]
        depth = checks.at_least(index_type(indices), 1).shape[-1]
        require(0 < depth <= (1 if self.skips_negative else x.rank) <= x.rank, f"{indices} does not fit {x}")
        checks.shaped(updates, (*indices.shape[:-1], *x.shape[depth:]))
        if indices.data is not None:
            in_range(indices.data[self._kept(indices.data)], x.shape[:depth], ModelError)
        return [x.shape]

    def expand(self, node: Node) -> list[Node] | None:
        if node.input(2).size:
            return super().expand(node)
        add = Composer(node)
        add("BROADCAST_TO", node.input(0), list(node.output.shape), out=node.output)
        return add.nodes

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, indices, updates = inputs
        if self.axis is not None:
            places = np.ravel_multi_index(element_places(indices, x.shape, self.axis), x.shape).ravel()
            x, updates = x.ravel(), updates.ravel()
        else:
            kept, head = self._kept(indices), x.shape[: indices.shape[-1]]
            places, updates = flat_indices(indices[kept], head), updates[kept]
            x = x.reshape(math.prod(head), *x.shape[len(head) :])
        operation = self.operations.get(self.combine)

        def updated(x: np.ndarray, updates: np.ndarray) -> np.ndarray:
            out = x.copy()
            if operation:
                operation.at(out, places, updates)
            else:
                out[places] = updates
            return out.reshape(node.output.shape)

        return [signing_zeros(operation, updated, x, updates) if operation else updated(x, updates)]

    def _kept(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray((indices >= 0).all(-1) | (not self.skips_negative))


def _scattered(
    add: Composer, first: Tensor, indices: Tensor, updates: Tensor, out: Tensor, **attributes: object
) -> Tensor:
    """Updates into a tensor of the output's shape that is filled with one value."""
    shape = list(add.node.output.shape)
    if not indices.shape[-1]:  # With no coordinates, every update is of the whole.
        whole = add("RESHAPE", add("BROADCAST_TO", first, shape), [1, *shape])
        zeros = np.zeros((count := math.prod(indices.shape[:-1]), 1), np.int32)
        rows = add("RESHAPE", updates, [count, *shape])
        return add(
            "RESHAPE", add(ScatterInto.name, whole, zeros, rows, out=None, **attributes), shape, out=out
        )
    filled = add("BROADCAST_TO", first, shape)
    return add(ScatterInto.name, filled, indices, updates, out=out, **attributes)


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

    def expand(self, node: Node) -> list[Node] | None:
        """It stays whole for long rows of levels, which are summed without a wider copy of the output."""
        add, (indices, updates, _), y = Composer(node), node.operands, node.output

        def summed(terms: Tensor, out: Tensor) -> Tensor:
            return _scattered(
                add, add.constant(np.zeros((), terms.dtype)), indices, terms, out, combine="ADD"
            )

        depth = indices.shape[-1]
        if checks.kind(y) != checks.QUANTIZED:
            summed(updates, y)
        elif y.dtype.itemsize > 1 or (updates.dtype, updates.quantization) != (y.dtype, y.quantization):
            real = add("DEQUANTIZE", updates, out=add.tensor(np.float32))
            add("QUANTIZE", summed(real, add.like(real)), out=y)
        elif depth and updates.size and math.prod(y.shape[depth:]) >= _LONG_ROW:
            return None
        else:
            levels = add("SUB", add("CAST", updates, out=add.tensor(np.int32)), y.zero_point)
            stored, limits = add("ADD", summed(levels, add.like(levels)), y.zero_point), np.iinfo(y.dtype)
            add("CAST", add("MINIMUM", add("MAXIMUM", stored, limits.min), limits.max), out=y)
        return add.nodes

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (indices, updates, _), y = inputs, node.output
        places = flat_indices(indices, head := y.shape[: indices.shape[-1]])
        sums = np.full(y.shape, y.zero_point, np.int32).reshape(math.prod(head), -1)
        np.add.at(sums, places, updates.reshape(len(places), -1).astype(np.int32) - y.zero_point)
        return [sums.clip(np.iinfo(y.dtype).min, np.iinfo(y.dtype).max).astype(y.dtype).reshape(y.shape)]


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

    def expand(self, node: Node) -> list[Node] | None:
        if rescaled := super().expand(node):
            return rescaled
        add, (indices, _, given, default) = Composer(node), node.operands
        count, depth = (*indices.shape, 1, 1)[:2]
        indices, updates = add("RESHAPE", indices, [count, depth]), add("BROADCAST_TO", given, [count])
        _scattered(add, add("RESHAPE", default, []), indices, updates, node.output)
        return add.nodes


class Segments(Operator):
    """Combines the rows that share an id. A negative id drops its row."""

    kinds = (FLOAT, INTEGER)
    arity = (3, 3)
    results = 1
    parameters = (2,)
    combine: ClassVar[str]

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

    def expand(self, node: Node) -> list[Node]:
        add, (x, ids, *_), y = Composer(node), node.operands, node.output
        limits = np.finfo(y.dtype) if y.dtype.kind == "f" else np.iinfo(y.dtype)
        identity = {"ADD": 0, "MUL": 1, "MAXIMUM": limits.min, "MINIMUM": limits.max}[self.combine]
        first, indices = add.constant(np.array(identity, y.dtype)), add("RESHAPE", ids, [*ids.shape, 1])
        _scattered(add, first, indices, x, y, combine=self.combine, skips_negative=True)
        return add.nodes


for _name, _combine in {"SUM": "ADD", "PROD": "MUL", "MAX": "MAXIMUM", "MIN": "MINIMUM"}.items():
    register(type(_name, (Segments,), {"name": f"UNSORTED_SEGMENT_{_name}", "combine": _combine}))


@register
class SegmentSum(Segments):
    name = "SEGMENT_SUM"
    arity = (2, 2)
    parameters = (1,)
    combine = "ADD"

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
