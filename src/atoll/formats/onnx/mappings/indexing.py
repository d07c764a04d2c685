"""Reading and writing at indices, which in ONNX may count from the end."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from atoll.formats.onnx.mapping import maps
from atoll.formats.onnx.values import Traced
from atoll.operators import checks

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def from_start(indices: Traced, sizes: object) -> Traced:
    indices = indices.labelled(None)
    if indices.data is not None and indices.data.min(initial=0) >= 0:
        return indices
    return (indices < 0).choose(indices + sizes, indices)


@maps("Gather", sees_quantization=True)
def gather(x: Traced, indices: Traced, *, axis: int = 0) -> Traced:
    return x.take(from_start(indices, x.shape[x.axis(axis)]), axis)


@maps("GatherND", sees_quantization=True)
def gather_nd(x: Traced, indices: Traced, *, batch_dims: int = 0) -> Traced:
    depth = indices.shape[-1]
    indices = from_start(indices, x.shape[batch_dims : batch_dims + depth])
    if batch_dims:
        places = [
            x.arange(x.shape[axis], indices.dtype).along(axis, indices.rank) for axis in range(batch_dims)
        ]
        lead = [place.broadcast([*indices.shape[:-1], 1]) for place in places]
        indices = lead[0].apply("CONCATENATION", *lead[1:], indices, axis=-1)
    return x.apply("GATHER_ND", indices)


@maps("GatherElements", sees_quantization=True)
def gather_elements(x: Traced, indices: Traced, *, axis: int = 0) -> Traced:
    return x.apply("GATHER_ELEMENTS", from_start(indices, x.shape[x.axis(axis)]), axis=axis)


def _scattered(x: Traced, indices: Traced, updates: Traced, reduction: Reduction, axis: int | None) -> Traced:
    def scatter(x: Traced, updates: Traced, combine: str) -> Traced:
        return x.apply("SCATTER_INTO", indices, updates, axis=axis, combine=combine)

    if reduction != "mean":
        return scatter(x, updates, {"max": "MAXIMUM", "min": "MINIMUM"}.get(reduction, reduction.upper()))
    x, updates = (each if x.is_float else each.cast(np.int64) for each in (x, updates))
    counts = scatter(x.full(x.shape, 1), x.full(updates.shape, 1), "ADD")
    return scatter(x, updates, "ADD").apply("DIV" if x.is_float else "FLOOR_DIV", counts)


@maps("ScatterElements", "Scatter")
def scatter_elements(
    x: Traced, indices: Traced, updates: Traced, *, axis: int = 0, reduction: Reduction = "none"
) -> Traced:
    return _scattered(x, from_start(indices, x.shape[x.axis(axis)]), updates, reduction, x.axis(axis))


@maps("ScatterND")
def scatter_nd(x: Traced, indices: Traced, updates: Traced, *, reduction: Reduction = "none") -> Traced:
    return _scattered(x, from_start(indices, x.shape[: indices.shape[-1]]), updates, reduction, None)


@maps("TensorScatter")
def tensor_scatter(
    x: Traced,
    update: Traced,
    starts: Traced | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Traced:
    places = x.arange(update.shape[x.axis(axis)], np.int64).along(axis, x.rank)
    places = places + starts.along(0, x.rank) if starts else places
    places = places.apply("FLOOR_MOD", places.beside(x.shape[axis])) if mode == "circular" else places
    return _scattered(x, places.broadcast(update.shape), update, "none", x.axis(axis))


@maps("NonZero")
def non_zero(x: Traced) -> Traced:
    return (x if x.rank else x.reshape([1])).apply("WHERE", like=np.int64).apply("TRANSPOSE", [1, 0])


@maps("Compress")
def compress(x: Traced, condition: Traced, *, axis: int | None = None) -> Traced:
    chosen = condition.apply("WHERE", like=np.int64).squeeze(1)
    return x.reshape([x.size]).take(chosen) if axis is None else x.take(chosen, axis)


@maps("OneHot")
def one_hot(indices: Traced, depth: Traced, values: Traced, *, axis: int = -1) -> Traced:
    count, axis = depth.cast(np.int64).integer(), checks.axis_of(axis, indices.rank + 1)
    classes = indices.arange(count, np.int64).along(axis, indices.rank + 1)
    hot = from_start(indices.cast(np.int64), count).unsqueeze(axis).equals(classes)
    return hot.choose(values.pick(0, 1), values.pick(0, 0))


def _numbered(x: Traced, ordered: bool) -> tuple[Traced, int]:
    """Each element's number among the distinct values, by size or by first appearance, and their count."""
    flat = x.reshape([x.size])
    values, numbers = x.writer.several("UNIQUE", [flat], [flat, np.int32])
    [count] = values.shape
    if ordered:
        _, falling = x.writer.several("TOPK_V2", [values, count], [values, np.int32])
        places = x.arange(count)
        numbers = places.apply("SCATTER_INTO", falling.flip(0), places, axis=0).take(numbers)
    return numbers.reshape(x.shape), count


@maps("Unique")
def unique(x: Traced, *, axis: int | None = None, sorted: bool = True) -> list[Traced]:
    x, axis = (x.reshape([x.size]), 0) if axis is None else (x, axis)
    rows = x.moveaxis(axis, 0).cast(np.uint8 if x.dtype == bool else x.dtype)
    length, width = rows.shape[0], math.prod(rows.shape[1:])
    rows = rows.reshape([length, width]) if width else rows.full([length, 1], 0)
    numbers, count = _numbered(rows, sorted)
    while (width := numbers.shape[1]) > 1:  # Each round numbers the pairs of neighbouring columns.
        pairs = numbers.pad({1: (0, width % 2)}).cast(np.int64).reshape([length, (width + 1) // 2, 2])
        numbers, count = _numbered(pairs.pick(2, 0) * 2**31 + pairs.pick(2, 1), sorted)
    numbers, places = numbers.squeeze(1).cast(np.int64), x.arange(length, np.int64)
    firsts = places.full([count], 2**31).apply("SCATTER_INTO", numbers, places, axis=0, combine="MINIMUM")
    ones = places.full([length], 1)
    counts = places.full([count], 0).apply("SCATTER_INTO", numbers, ones, axis=0, combine="ADD")
    return [x.take(firsts, axis), firsts, numbers, counts]
