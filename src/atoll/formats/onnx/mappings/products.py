"""Matrix products."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from atoll.formats.onnx.mapping import maps
from atoll.formats.onnx.values import Traced, common, varies
from atoll.operators import require


def dense(x: Traced, weights: Traced, bias: Traced | None = None) -> Traced:
    """The weights have a row for each output."""
    if x.dtype == np.float32 and weights.data is not None and weights.size:
        return x.apply("FULLY_CONNECTED", weights, bias, keep_num_dims=True)
    product = matmul(x, weights.transpose(1, 0))
    return product + bias if bias else product


@maps("MatMul")
def matmul(a: Traced, b: Traced) -> Traced:
    if b.rank == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    if a.dtype in (np.float32, np.int32) and (varies(a.shape[-1]) or a.shape[-1]):
        return a @ b
    require(a.shape[-1] == b.shape[-2], f"cannot multiply {a.tensor} by {b.tensor}")
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2, keep=False)


@maps("Gemm")
def gemm(
    a: Traced,
    b: Traced,
    c: Traced | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Traced:
    require(a.rank and b.rank == 2, f"{b.tensor} must be a matrix, and {a.tensor} no scalar")
    a, b = a.moveaxis(-1, -2) if transA and a.rank > 1 else a, b if transB else b.transpose(1, 0)
    if c and alpha == beta == 1 and c.shape in (b.shape[:1], (1, b.shape[0])):
        return dense(a, b, c.reshape([c.size]))
    product = _scaled(dense(a, b), alpha)
    return product + _scaled(c, beta) if c and beta else product


def _scaled(x: Traced, factor: float) -> Traced:
    if factor == 1:
        return x
    return x * factor if x.is_float or factor.is_integer() else (x.cast(np.float64) * factor).cast(x.dtype)


@maps("Einsum")
def einsum(first: Traced, *others: Traced, equation: str = "") -> Traced:
    """Operands are multiplied from left to right, each time as a batch of matrix products."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    operands = [_labelled(x, term) for x, term in zip((first, *others), terms.split(","), strict=True)]
    spread = sorted({label for _, labels in operands for label in labels if label.isdigit()}, reverse=True)
    if not arrow:
        counts = Counter(label for label in terms if label.isalpha())
        result = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    result = result.replace("...", "".join(spread))
    x, labels = operands.pop(0)
    while operands:
        other = operands.pop(0)
        x, labels = _contracted((x, labels), other, result + "".join(later for _, later in operands))
    x, labels = _summed(x, labels, result)
    return x.transpose(*map(labels.index, result))


def _labelled(x: Traced, term: str) -> tuple[Traced, str]:
    """A label for each axis, and none twice. Those of an ellipsis are digits, counted from its end."""
    require(all(each.isalpha() for each in term.replace("...", "", 1)), f"cannot read {term!r:.80}")
    labels = term.replace("...", "".join(map(str, range(x.rank - len(term) + 3)))[::-1])
    require(len(labels) == x.rank, f"{term!r:.80} does not fit {x.tensor}")
    while twice := next((label for label in labels if labels.count(label) > 1), ""):
        x = x.moveaxis(labels.index(twice), -1)
        labels = labels.replace(twice, "", 1)
        x, labels = x.moveaxis(labels.index(twice), -1), labels.replace(twice, "", 1) + twice
        size = x.shape[-1]
        x = x.reshape([*x.shape[:-2], size * size]).cut(-1, 0, size, size + 1)
    return x, labels


def _summed(x: Traced, labels: str, needed: str) -> tuple[Traced, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.sum(*axes, keep=False) if axes else x, "".join(label for label in labels if label in needed)


def _contracted(left: tuple[Traced, str], right: tuple[Traced, str], needed: str) -> tuple[Traced, str]:
    (a, first), (b, second) = _summed(*left, needed + right[1]), _summed(*right, needed + left[1])
    batch = [label for label in first if label in second and label in needed]
    inner = [label for label in first if label in second and label not in needed]
    rows, columns = (
        [each for each in first if each not in second],
        [each for each in second if each not in first],
    )
    a, b = (
        a.transpose(*map(first.index, batch + rows + inner)),
        b.transpose(*map(second.index, batch + inner + columns)),
    )
    lead, middle = len(batch), len(batch) + len(rows)
    heights, widths = a.shape[lead:middle], b.shape[lead + len(inner) :]
    depths = common(a.shape[middle:], b.shape[lead : lead + len(inner)])
    a = a.broadcast([*a.shape[:middle], *depths]).reshape(
        [*a.shape[:lead], math.prod(heights), math.prod(depths)]
    )
    b = b.broadcast([*b.shape[:lead], *depths, *widths]).reshape(
        [*b.shape[:lead], math.prod(depths), math.prod(widths)]
    )
    product = matmul(a, b)
    return product.reshape([*product.shape[:lead], *heights, *widths]), "".join(batch + rows + columns)


@maps("Det")
def determinant(x: Traced) -> Traced:
    """Gaussian elimination, which takes the largest element of the first column as each pivot."""
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"{x.tensor} must hold square matrices")
    result, lead = x.full(x.shape[:-2], 1), x.rank - 2
    for size in range(x.shape[-1], 0, -1):
        best = abs(x.pick(-1, 0)).apply("ARG_MAX", -1, like=np.int32)
        places, chosen = x.arange(size), best.unsqueeze(-1)
        order = places.equals(0).choose(chosen, places.equals(chosen).choose(0, places))
        x = x.apply("GATHER", order, axis=lead, batch_dims=lead)
        top, rest = x.cut(-2, 0, 1), x.cut(-2, 1, size - 1)
        pivot = top.cut(-1, 0, 1)
        result = best.equals(0).choose(result, -result) * pivot.reshape(result.shape)
        x = (rest - rest.cut(-1, 0, 1) * top / pivot.equals(0).choose(1, pivot)).cut(-1, 1, size - 1)
    return result
