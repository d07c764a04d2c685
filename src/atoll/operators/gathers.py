"""Operators that read at indices, which may be known only at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from atoll.errors import Error, InputError, ModelError
from atoll.graph import Node, Shape, Tensor
from atoll.operators import checks
from atoll.operators.blocks import look_up_blocks
from atoll.operators.checks import axis_of
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.moves import Move
from atoll.operators.registry import register


def in_range(indices: np.ndarray | None, sizes: int | Shape, error: type[Error] = InputError) -> None:
    """Refuse an index that is negative or too large. Several sizes lie along the last axis of the indices."""
    if indices is None:
        return
    limits = np.broadcast_to(np.array(sizes, np.int64), indices.shape)
    outside = (indices < 0) | (indices >= limits)
    if outside.any():
        raise error(f"index {indices[outside][0]} is out of range for an axis of {limits[outside][0]}")


@register
class Gather(Move):
    name = "GATHER"
    axis: int = 0
    batch_dims: int = 0
    hints = ("within_range",)  # The indices are sure to be, so a device may clamp them and not check.
    arity = (2, 2)

    def layout(self, node: Node) -> tuple[int, int, int, int, int]:
        """The input as [batch, outer, size, inner], and how many indices each batch entry has."""
        shape, (axis, batch) = node.input(0).shape, self._axes(node)
        parts = (
            shape[:batch],
            shape[batch:axis],
            shape[axis : axis + 1],
            shape[axis + 1 :],
            node.input(1).shape[batch:],
        )
        return tuple(map(math.prod, parts))  # type: ignore[return-value]

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x, indices, (axis, batch) = node.input(0), checks.index_type(node.input(1)), self._axes(node)
        fits = 0 <= batch <= min(axis, indices.rank) and x.shape[:batch] == indices.shape[:batch]
        require(fits, f"batch_dims of {self.batch_dims} does not fit {x} and {indices}")
        in_range(indices.data, x.shape[axis], ModelError)
        return [(*x.shape[:axis], *indices.shape[batch:], *x.shape[axis + 1 :])]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        batch, outer, size, inner, count = self.layout(node)
        in_range(inputs[1], size)
        x, indices = inputs[0].reshape(batch, outer, size, inner), inputs[1].reshape(batch, count)
        return [x[np.arange(batch)[:, None], :, indices].transpose(0, 2, 1, 3).reshape(node.output.shape)]

    def _axes(self, node: Node) -> tuple[int, int]:
        batch = self.batch_dims
        return axis_of(self.axis, node.input(0).rank), batch + node.input(1).rank * (batch < 0)


@register
class GatherNd(Move):
    name = "GATHER_ND"
    arity = (2, 2)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x, indices = node.input(0), checks.at_least(checks.index_type(node.input(1)), 1)
        depth = indices.shape[-1]
        require(depth <= x.rank, f"{indices} indexes more axes than {x} has")
        in_range(indices.data, x.shape[:depth], ModelError)
        return [(*indices.shape[:-1], *x.shape[depth:])]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, indices = inputs
        in_range(indices, x.shape[: indices.shape[-1]])
        return [np.broadcast_to(x[(*np.moveaxis(indices, -1, 0), ...)], node.output.shape)]


def element_places(indices: np.ndarray, shape: Shape, axis: int) -> tuple[np.ndarray, ...]:
    """Each index's own coordinates, with itself in place of the one along an axis."""
    in_range(indices, shape[axis])
    places: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def check_elements(x: Tensor, indices: Tensor, axis: int) -> None:
    axis = axis_of(axis, checks.ranked(checks.index_type(indices), x.rank).rank)
    sizes = enumerate(zip(indices.shape, x.shape, strict=True))
    require(all(n <= size or each == axis for each, (n, size) in sizes), f"{indices} is larger than {x}")
    in_range(indices.data, x.shape[axis], ModelError)


@register
class GatherElements(Move):
    """Each index picks one element along the axis, at its own place along the others."""

    name = "GATHER_ELEMENTS"
    internal = True
    axis: int = 0
    arity = (2, 2)

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        check_elements(node.input(0), node.input(1), self.axis)
        return [node.input(1).shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [inputs[0][element_places(inputs[1], inputs[0].shape, self.axis)]]


@register
class EmbeddingLookup(Operator):
    """A quantized table with a float output may have a scale for each row, or for each block."""

    name = "EMBEDDING_LOOKUP"
    typed_like = 1
    kinds = checks.NUMBERS
    arity = (2, 2)
    results = 1

    @property
    def computes_floats(self) -> bool:
        return False

    def infer(self, node: Node) -> Sequence[Shape | None]:
        ids, table = checks.index_type(node.input(0)), checks.at_least(node.input(1), 1)
        if checks.in_blocks(table):
            checks.typed(node.output, "float32")
        elif node.output.dtype != checks.expect(table, self.kinds, axis=0).dtype:
            checks.expect(table, [checks.QUANTIZED, "float16"], axis=0)
            checks.typed(node.output, "float32")
        in_range(ids.data, table.shape[0], ModelError)
        return [(*ids.shape, *table.shape[1:])]

    def expand(self, node: Node) -> list[Node] | None:
        add, (ids, table) = Composer(node), node.operands
        found = table.quantization
        if table.blocks:
            look_up_blocks(add, table, ids, node.output)
        elif node.output.dtype == table.dtype:
            add("GATHER", table, ids, out=node.output)
        elif found is None or not found.per_channel:
            if table.dtype == np.uint8 and table.zero_point == 0:  # Old converters labelled int8 tables so.
                table = add("BITCAST", table, out=add.tensor(np.int8, found))
            add("DEQUANTIZE", add("GATHER", table, ids), out=node.output)
        else:

            def of_rows(numbers: Sequence[float]) -> Tensor:
                return add(
                    "GATHER", np.array(numbers, np.float32).reshape((-1,) + (1,) * (table.rank - 1)), ids
                )

            rows = add(
                "CAST", add("GATHER", table, ids, out=add.tensor(table.dtype)), out=add.tensor(np.float32)
            )
            if any(found.zero_points):
                rows = add("SUB", rows, of_rows(found.zero_points))
            add("MUL", rows, of_rows(found.scales), out=node.output)
        return add.nodes


@register
class OneHot(Operator):
    """An index out of range gives a row of the off value."""

    name = "ONE_HOT"
    kinds = (*checks.NUMBERS, checks.BOOL)
    axis: int = -1
    typed_like = 2
    arity = (4, 4)
    results = 1
    parameters = (1,)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        indices, _, on, off = node.operands
        checks.typed(indices, "int32", "int64")
        checks.same_kind(checks.expect(on, self.kinds), off, node.output)
        require(on.size == off.size == 1, f"{on} and {off} must be scalars")
        axis = axis_of(self.axis, indices.rank + 1)
        if (depth := checks.integers(node.input(1), 1)) is None:
            return [None]
        require(depth[0] <= 2**26, f"a depth of {depth[0]} is too large")
        return [(*indices.shape[:axis], depth[0], *indices.shape[axis:])]

    def expand(self, node: Node) -> list[Node] | None:
        add, (indices, _, on, off), shape = Composer(node), node.operands, node.output.shape
        axis = self.axis % len(shape)
        classes = np.arange(shape[axis], dtype=indices.dtype).reshape((-1,) + (1,) * (indices.rank - axis))
        column = add("EXPAND_DIMS", indices, axis, out=add.tensor(indices.dtype))
        hot = add("EQUAL", column, classes, out=add.tensor(bool))
        on, off = (add("RESHAPE", value, []) if value.rank else value for value in (on, off))
        add("SELECT_V2", hot, on, off, out=node.output)
        return add.nodes
