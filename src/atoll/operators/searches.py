"""Operators that look for values: by truth, equality, order or hash."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from atoll.errors import ModelError
from atoll.graph import Node, Shape, Tensor
from atoll.graph.limits import check_shape
from atoll.operators import arithmetic, checks
from atoll.operators.checks import BOOL, FLOAT, FLOATS, INTEGER, NUMBERS, typed
from atoll.operators.definition import Operator, ResultType, require
from atoll.operators.farmhash import fingerprint64
from atoll.operators.gathers import in_range
from atoll.operators.moves import Move
from atoll.operators.registry import register
from atoll.operators.scatters import flat_indices


@register
class Where(Operator):
    """The coordinates of all that is not zero."""

    name = "WHERE"
    gives = ("int64",)
    kinds = (BOOL, *NUMBERS)
    arity = (1, 1)
    results = 1
    parameters = (0,)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x = checks.expect(node.input(0), self.kinds)
        typed(node.output, "int64", "int32")
        return [None if x.data is None else (int((x.data != arithmetic.zero(x)).sum()), x.rank)]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [np.argwhere(inputs[0] != arithmetic.zero(node.input(0))).astype(node.output.dtype)]


@register
class Unique(Move):
    """In order of first appearance."""

    name = "UNIQUE"
    idx_out_type: np.dtype = np.dtype(np.int32)
    kinds = NUMBERS
    arity = (1, 1)
    results = 2
    parameters = (0,)

    def result_types(self, node: Node) -> Sequence[ResultType]:
        return [*super().result_types(node), ResultType(self.idx_out_type)]

    def targets(self, node: Node) -> list[Tensor]:
        return node.outputs[:1]

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        x = checks.ranked(node.input(0), 1)
        typed(node.outputs[1], "int32", "int64")
        return [None if x.data is None else np.unique(x.data).shape, x.shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        firsts, numbers = _first_appearances(inputs[0])
        return [inputs[0][firsts], numbers.astype(node.outputs[1].dtype)]


def _first_appearances(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each value first lies, in order, and which of those each element equals."""
    _, firsts, groups = np.unique(x, return_index=True, return_inverse=True)
    return np.sort(firsts), firsts.argsort().argsort()[groups]


class Listing(Operator):
    """It gives how many places of a vector it found, and the first `room` of them, with zeros after."""

    internal = True
    room: int = 1

    def listed(self, places: np.ndarray) -> list[np.ndarray]:
        kept = places[: self.room].astype(np.int32)
        return [np.array(places.size, np.int32), np.pad(kept, (0, self.room - kept.size))]


@register
class ListTruths(Listing):
    name = "LIST_TRUTHS"
    kinds = (BOOL,)
    gives = ("int32", "int32")
    arity = (1, 1)
    results = 2

    def infer(self, node: Node) -> Sequence[Shape | None]:
        checks.expect(node.input(0), self.kinds, 1)
        for tensor in node.outputs:
            typed(tensor, "int32")
        return [(), (self.room,)]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self.listed(np.flatnonzero(inputs[0]))


@register
class ListFirsts(Listing):
    """Where each value first appears among so many keys. Also, for each of those, its value's number."""

    name = "LIST_FIRSTS"
    kinds = (INTEGER,)
    gives = ("int32", "int32", "int32")
    arity = (2, 2)
    results = 3

    def infer(self, node: Node) -> Sequence[Shape | None]:
        keys = checks.expect(node.input(0), self.kinds, 1)
        check_shape("the table of values", (4 * keys.size,), 4)
        for tensor in (checks.shaped(node.input(1), ()), *node.outputs):
            typed(tensor, "int32")
        return [(), (self.room,), keys.shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        firsts, numbers = _first_appearances(inputs[0][: max(int(inputs[1]), 0)])
        return [*self.listed(firsts), np.pad(numbers.astype(np.int32), (0, inputs[0].size - numbers.size))]


@register
class Bucketize(Operator):
    name = "BUCKETIZE"
    kinds = (*FLOATS, INTEGER)
    boundaries: tuple[float, ...] = ()
    gives = ("int32",)
    arity = (1, 1)
    results = 1

    def infer(self, node: Node) -> Sequence[Shape | None]:
        boundaries = self._boundaries(node)
        require((boundaries[:-1] <= boundaries[1:]).all(), "the boundaries must be sorted")
        typed(node.output, "int32")
        return [checks.expect(node.input(0), self.kinds).shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [np.searchsorted(self._boundaries(node), inputs[0], "right").astype(np.int32)]

    def _boundaries(self, node: Node) -> np.ndarray:
        return np.array(self.boundaries, np.float32).ravel()


@register
class HashtableLookup(Move):
    """A key that is missing gives a row of stored zeros."""

    name = "HASHTABLE_LOOKUP"
    kinds = NUMBERS
    arity = (3, 3)
    results = 2
    sources = (2,)

    def targets(self, node: Node) -> list[Tensor]:
        return node.outputs[:1]

    def shapes(self, node: Node) -> Sequence[Shape | None]:
        wanted, keys, table = node.operands
        checks.ranked(typed(wanted, "int32"), 1)
        checks.shaped(typed(keys, "int32"), checks.at_least(table, 1).shape[:1])
        typed(node.outputs[1], "uint8")
        return [(wanted.size, *table.shape[1:]), wanted.shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        wanted, keys, table = inputs
        hits, order = np.isin(wanted, keys), keys.argsort(kind="stable")
        out = np.zeros(node.output.shape, table.dtype)
        out[hits] = table[order[np.searchsorted(keys[order], wanted[hits])]]
        return [out, hits.astype(np.uint8)]


@register
class EmbeddingLookupSparse(Operator):
    name = "EMBEDDING_LOOKUP_SPARSE"
    kinds = (FLOAT,)
    combiner: Literal["SUM", "MEAN", "SQRTN"] = "SUM"
    arity = (5, 5)
    results = 1
    parameters = (2,)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        ids, indices, dense, weights, table = node.operands
        checks.ranked(checks.index_type(ids), 1)
        checks.shaped(checks.index_type(indices), (ids.size, dense.size))
        checks.same_kind(checks.at_least(checks.expect(table, self.kinds), 1), weights, node.output)
        checks.shaped(weights, ids.shape)
        check_shape("the rows looked up", (ids.size, *table.shape[1:]), table.dtype.itemsize)
        in_range(ids.data, table.shape[0], ModelError)
        if (shape := checks.integers(dense)) is None:
            return [None]
        if indices.data is not None:
            in_range(indices.data[:, :-1], tuple(shape[:-1]), ModelError)
        return [(*shape[:-1], *table.shape[1:])]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        ids, indices, _, weights, table = inputs
        in_range(ids, len(table))
        head, combiner = tuple(checks.values(node.input(2))[:-1]), self.combiner
        places = flat_indices(indices[:, :-1], head)
        out = np.zeros((math.prod(head), math.prod(table.shape[1:])), np.float32)
        np.add.at(out, places, table[ids].reshape(len(ids), out.shape[1]) * weights[:, None])
        if combiner != "SUM":
            power = 1 if combiner == "MEAN" else 2
            filled, groups = np.unique(places, return_inverse=True)
            out[filled] /= np.bincount(groups, weights**power)[:, None] ** (1 / power)
        return [out.reshape(node.output.shape)]


@register
class LshProjection(Operator):
    name = "LSH_PROJECTION"
    kinds = (*NUMBERS, BOOL)
    type: Literal["DENSE", "SPARSE"] = "DENSE"
    gives = ("int32",)
    arity = (2, 3)
    results = 1

    def infer(self, node: Node) -> Sequence[Shape | None]:
        seeds = checks.expect(node.input(0), [FLOAT], 2)
        x = checks.at_least(checks.expect(node.input(1), self.kinds), 1)
        require(seeds.shape[1] <= 32 and x.shape[0], f"{seeds} may give at most 32 bits, and {x} needs a row")
        if (weights := node.optional(2)) is not None:
            checks.shaped(typed(weights, FLOAT), x.shape[:1])
        typed(node.output, "int32")
        check_shape("the keys to hash", (seeds.size, x.shape[0], 4 + x.nbytes // x.shape[0]))
        return [(seeds.size if self.type == "DENSE" else seeds.shape[0],)]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        seeds, x, weights = inputs[0], inputs[1], inputs[2] if node.optional(2) else None
        width = x.nbytes // len(x)
        keys = np.empty((seeds.size, len(x), 4 + width), np.uint8)
        keys[..., :4] = seeds.ravel().view(np.uint8).reshape(-1, 1, 4)
        keys[..., 4:] = x.ravel().view(np.uint8).reshape(len(x), width)
        scores = fingerprint64(keys).view(np.int64).astype(np.float64)
        bits = np.cumsum(scores if weights is None else scores * weights, axis=1)[:, -1] > 0
        if self.type == "DENSE":
            return [bits.astype(np.int32)]
        functions, count = seeds.shape
        codes = (bits.reshape(seeds.shape) << np.arange(count)[::-1]).sum(1)
        return [(codes + (np.arange(functions) << count)).astype(np.int32)]
