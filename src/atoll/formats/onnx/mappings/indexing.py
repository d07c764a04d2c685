"""Reading and writing at indices, which in ONNX may count from the end."""

from __future__ import annotations

import math

import numpy as np

from atoll.formats.onnx.mapping import maps
from atoll.formats.onnx.values import Traced, stack
from atoll.operators import checks, require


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
        places = [_positions(indices, axis, x.shape[axis]) for axis in range(batch_dims)]
        lead = [place.broadcast([*indices.shape[:-1], 1]) for place in places]
        indices = lead[0].apply("CONCATENATION", *lead[1:], indices, axis=-1)
    return x.apply("GATHER_ND", indices)


def _positions(indices: Traced, axis: int, size: int) -> Traced:
    """Each index's own place along an axis. Where the data has one element, that serves them all."""
    return indices.arange(indices.shape[axis], indices.dtype).along(axis, indices.rank) * int(size != 1)


def coordinates(x: Traced, indices: Traced, axis: int) -> Traced:
    """The full coordinates of indices that replace one of their own."""
    require(indices.rank == x.rank, f"{indices.tensor} must have the rank of {x.tensor}")
    places = [
        from_start(indices, x.shape[axis]) if each == axis else _positions(indices, each, 0)
        for each in range(x.rank)
    ]
    return stack([place.broadcast(indices.shape) for place in places], -1)


@maps("GatherElements")
def gather_elements(x: Traced, indices: Traced, *, axis: int = 0) -> Traced:
    axis = x.axis(axis)
    if (*x.shape[:axis], *x.shape[axis + 1 :]) != (*indices.shape[:axis], *indices.shape[axis + 1 :]):
        return x.apply("GATHER_ND", coordinates(x, indices, axis))
    rows, chosen = x.moveaxis(axis, -1), from_start(indices, x.shape[axis]).moveaxis(axis, -1)
    return rows.apply("GATHER", chosen, axis=x.rank - 1, batch_dims=x.rank - 1).moveaxis(-1, axis)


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


@maps("Unique")
def unique(x: Traced, *, axis: int | None = None, sorted: bool = True) -> list[Traced]:
    _, *found = np.unique(x.array(), True, True, True, axis=None if axis is None else x.axis(axis))
    firsts, groups, counts = (each.ravel().astype(np.int64) for each in found)
    if not sorted:
        order = firsts.argsort()
        firsts, groups, counts = firsts[order], order.argsort()[groups], counts[order]
    values = x.reshape([math.prod(x.shape)]).take(firsts) if axis is None else x.take(firsts, axis)
    return [values, *map(x.writer.value, (firsts, groups, counts))]
