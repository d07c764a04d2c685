"""Sequences, and the rows that a loop gives. Either is one tensor, with its elements along a first axis."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from atoll.formats.onnx.mapping import maps
from atoll.formats.onnx.mappings.indexing import gather
from atoll.formats.onnx.values import Traced, join, stack
from atoll.operators import checks, require

_RAGGED = "atoll does not have sequences of tensors that differ in shape"

maps("SequenceLength")(lambda rows: rows.writer.value(rows.shape[0], np.int64))
maps("SequenceAt")(lambda rows, position: gather(rows, position.single()))


def _require_alike(first: tuple[int, ...], second: tuple[int, ...]) -> None:
    require(len(first) == len(second), _RAGGED)
    require(all(a <= b <= a for a, b in zip(first, second, strict=True)), _RAGGED)


@maps("SequenceConstruct")
def construct(first: Traced, *others: Traced) -> Traced:
    for other in others:
        _require_alike(first.shape, other.shape)
    return stack([first, *others], 0)


@maps("Append")
def append(rows: Traced, row: Traced, turn: Traced) -> Traced:
    """A loop that is kept, and whose turns are counted, has room for all of its rows from the start."""
    if turn.data is not None or not isinstance(rows.shape[0], int) or rows.empty:
        return insert(rows, row)
    return rows.apply("SCATTER_INTO", turn.reshape([1, 1]), row.unsqueeze(0))


@maps("SequenceInsert")
def insert(rows: Traced, row: Traced, position: Traced | None = None) -> Traced:
    """A list starts as an empty vector, since nobody knows the shape of its rows yet."""
    if rows.rank == 1 and rows.empty:
        return row.unsqueeze(0)
    _require_alike(rows.shape[1:], row.shape)
    if not position:
        return join([rows, row.unsqueeze(0)], 0)
    before, after = _around(rows, position.integer(), 0)
    return join([before, row.unsqueeze(0), after], 0)


@maps("SequenceErase")
def erase(rows: Traced, position: Traced | None = None) -> Traced:
    return join(_around(rows, position.integer() if position else -1, 1), 0)


def _around(rows: Traced, at: int, gap: int) -> list[Traced]:
    at = at + rows.shape[0] if at < 0 else at
    require(0 <= at <= rows.shape[0] - gap, "the position lies outside the sequence")
    return [rows.cut(0, 0, at), rows.cut(0, at + gap, rows.shape[0] - at - gap)]


@maps("ConcatFromSequence")
def concatenate(rows: Traced, *, axis: int = 0, new_axis: bool = False) -> Traced:
    if new_axis:
        return rows.moveaxis(0, axis)
    axis, (count, *shape) = checks.axis_of(axis, rows.rank - 1), rows.shape
    shape[axis] *= count
    return rows.moveaxis(0, axis).reshape(shape)


# The reader's own, for a sequence that is held as its concatenation. That grows along its first axis.


@maps("JoinedConstruct")
def joined_construct(first: Traced, *others: Traced, axis: int = 0) -> Traced:
    return join([part.moveaxis(axis, 0) for part in (first, *others)], 0)


@maps("JoinedInsert")
def joined_insert(whole: Traced, part: Traced, *, axis: int = 0) -> Traced:
    part = part.moveaxis(axis, 0)
    return part if whole.rank == 1 and whole.empty else join([whole, part], 0)


@maps("JoinedResult")
def joined_result(whole: Traced, *, axis: int = 0) -> Traced:
    return whole.moveaxis(0, axis)


@maps("SplitToSequence")
def split(x: Traced, sizes: Traced | None = None, *, axis: int = 0, keepdims: bool = True) -> Traced:
    axis, shape = x.axis(axis), x.shape
    if not (sizes or keepdims):
        return x.moveaxis(axis, 0)
    size, *others = sizes.integers() if sizes else [1]
    require(all(other == size for other in others) and shape[axis] % size == 0, _RAGGED)
    return x.reshape([*shape[:axis], shape[axis] // size, size, *shape[axis + 1 :]]).moveaxis(axis, 0)


@maps("SplitPart")
def split_part(position: Traced, x: Traced, sizes: Traced, *, axis: int = 0, keepdims: bool = True) -> Traced:
    """The reader's own, for one element of a `SplitToSequence`. The others may then have any size."""
    at, whole, counts = position.integer(), x.shape[x.axis(axis)], sizes.integers()
    if sizes.rank:
        return x.cut(axis, [0, *accumulate(counts)][:-1][at], counts[at])
    start = (at if at >= 0 else at - -whole // counts[0]) * counts[0]
    require(0 <= start < whole, "the position lies outside the sequence")
    return x.cut(axis, start, min(whole - start, counts[0]))
