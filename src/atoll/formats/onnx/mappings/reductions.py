"""Reducing, ranking and accumulating along axes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from atoll.formats.onnx.mapping import maps
from atoll.formats.onnx.values import Traced, join

Reduce = Callable[[Traced, str], Traced]  # Applies one of atoll's reductions along the node's axes.


def _reduction(name: str, formula: Callable[[Traced, Reduce], Traced]) -> None:
    @maps(name)
    def reduction(
        x: Traced, axes: Traced | None = None, *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Traced:
        given = axes.integers() if axes and not axes.empty else [] if noop_with_empty_axes else range(x.rank)
        along = sorted(set(map(x.axis, given))) if x.rank else []
        keep = keepdims or name == "ReduceLogSumExp"  # Its formula broadcasts a first result.
        result = formula(x, lambda value, operator: value.reduce(operator, along, keep) if along else value)
        return result.apply("SQUEEZE", squeeze_dims=along) if along and keep != keepdims else result


def _real(x: Traced) -> Traced:
    return x if x.is_float else x.cast(np.float64)


def _log_sum_exp(x: Traced, reduce: Reduce) -> Traced:
    most = reduce(_real(x), "REDUCE_MAX")
    most = (abs(most) < math.inf).choose(most, 0)
    return reduce((_real(x) - most).exp(), "SUM").log() + most


_reduction("ReduceSum", lambda x, reduce: reduce(x, "SUM"))
_reduction("ReduceMean", lambda x, reduce: reduce(x, "MEAN"))
_reduction("ReduceMax", lambda x, reduce: reduce(x, "REDUCE_MAX"))
_reduction("ReduceMin", lambda x, reduce: reduce(x, "REDUCE_MIN"))
_reduction("ReduceProd", lambda x, reduce: reduce(x, "REDUCE_PROD"))
_reduction("ReduceL1", lambda x, reduce: reduce(abs(x), "SUM"))
_reduction("ReduceL2", lambda x, reduce: _real(reduce(x * x, "SUM")).sqrt())
_reduction("ReduceSumSquare", lambda x, reduce: reduce(x * x, "SUM"))
_reduction("ReduceLogSum", lambda x, reduce: _real(reduce(x, "SUM")).log())
_reduction("ReduceLogSumExp", _log_sum_exp)


def _search(name: str, operator: str) -> None:
    @maps(name)
    def search(x: Traced, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Traced:
        found = (x.flip(axis) if select_last_index else x).apply(operator, axis, like=np.int64)
        found = x.shape[axis] - 1 - found if select_last_index else found
        return found.unsqueeze(x.axis(axis)) if keepdims else found


_search("ArgMax", "ARG_MAX")
_search("ArgMin", "ARG_MIN")


@maps("TopK")
def top_k(x: Traced, k: Traced, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> list[Traced]:
    def ordered(value: Traced) -> Traced:
        if largest:
            return value
        return -value if value.is_float else value.apply("BITWISE_XOR", ~np.zeros((), value.dtype))

    values, indices = x.writer.several("TOPK_V2", [ordered(x.moveaxis(axis, -1)), k.single()], [x, np.int32])
    order = list(range(x.rank - 1))
    order.insert(x.axis(axis), x.rank - 1)
    return [
        each if order[-1] == x.rank - 1 else each.transpose(*order) for each in (ordered(values), indices)
    ]


@maps("CumSum")
def cumulative_sum(x: Traced, axis: Traced, *, exclusive: bool = False, reverse: bool = False) -> Traced:
    return x.apply("CUMSUM", axis.single(), exclusive=exclusive, reverse=reverse)


@maps("CumProd")
def cumulative_product(x: Traced, axis: Traced, *, exclusive: bool = False, reverse: bool = False) -> Traced:
    """Each round doubles the stretch that every element has multiplied."""
    along = x.axis(axis.integer())
    x, size = x.flip(along) if reverse else x, x.shape[along]
    x = x.pad({along: (1, -1)}, 1) if exclusive and size else x
    for distance in (1 << step for step in range((size - 1).bit_length() if size else 0)):
        later = x.cut(along, distance, size - distance) * x.cut(along, 0, size - distance)
        x = join([x.cut(along, 0, distance), later], along)
    return x.flip(along) if reverse else x
