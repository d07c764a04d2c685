"""Reductions, pools and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Term
from atoll.devices.fusion.language import BOOL, F32, F64, I8, I16, I32, I64, U8
from atoll.devices.fusion.lowering import terms
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.folding import Folded
from atoll.devices.fusion.lowering.rules import lowers
from atoll.devices.fusion.lowering.tensors import zero_point
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.lowering.windows import WindowNode, windows
from atoll.devices.fusion.views import View
from atoll.graph import Node, Tensor
from atoll.operators import arithmetic, operator_of
from atoll.operators.geometry import Axis
from atoll.operators.normalizations import Softmax
from atoll.operators.pools import ReduceWindow
from atoll.operators.reductions import Reducer, Sum

_SEPARATED = 1.7  # The `_overlap` from which two passes are faster.
_EXACT = 2**23  # Integers below this, and halves of them, are exact in float32.
_FOLDS = {"REDUCE_MAX": "maximum", "REDUCE_MIN": "minimum", "REDUCE_ANY": "maximum", "REDUCE_ALL": "minimum"}


def _leveled(tensor: Tensor) -> bool:
    """A scale on a wider integer means nothing here."""
    return zero_point(tensor) is not None


def _total(
    low: Lowering, term: Term, x: Tensor, shape: Sequence[int], axes: Sequence[int], levels: bool = False
) -> Folded:
    """A sum, of levels if the tensor is quantized or the term is said to hold them."""
    idle = x.filled_with(0) if shape == x.shape else ()
    if not (levels or _leveled(x)):
        return Folded(low, term, shape, axes, "sum", x.dtype, idle)
    term = apply(steps.centred, term)
    if math.prod(shape[axis] for axis in axes) * 256**x.dtype.itemsize < 2**31:
        return Folded(low, term, shape, axes, "sum", I32, idle)
    return Folded(low, apply(steps.convert, term, dtype=I64), shape, axes, "sum", I64, idle)


def _extreme(
    low: Lowering, term: Term, x: Tensor, shape: Sequence[int], axes: Sequence[int], fold: str
) -> Term:
    last = (1, 0) if x.dtype == BOOL else (math.inf, -math.inf)
    idle = x.filled_with(last[fold != "minimum"]) if shape == x.shape else ()
    if x.dtype == BOOL:
        return apply(
            steps.convert,
            Folded(low, apply(steps.convert, term, dtype=U8), shape, axes, fold, U8, idle),
            dtype=BOOL,
        )
    if not _leveled(x):
        return Folded(low, term, shape, axes, fold, x.dtype, idle)
    if isinstance(term, View):
        return apply(steps.level, Folded(low, term, shape, axes, fold, term.dtype, idle), zero=term.zero)
    return apply(steps.level, Folded(low, apply(steps.centred, term), shape, axes, fold, I32, idle), zero=0)


@lowers("SUM", "MEAN", "REDUCE_PROD", *_FOLDS, takes_expressions=True)
def reduction(low: Lowering, node: Node) -> None:
    operator = operator_of(node, Reducer)
    x, y, axes = node.input(0), node.output, operator.axes(node)
    term = low.plain(x)
    if node.operator in _FOLDS:
        result = _extreme(low, term, x, x.shape, axes, _FOLDS[node.operator])
    elif node.operator == "REDUCE_PROD":
        result = Folded(low, term, x.shape, axes, "product", x.dtype, x.filled_with(1))
    elif node.operator == "MEAN" and x.dtype.kind != "f" and not _leveled(x):
        total = Folded(low, apply(steps.convert, term, dtype=I64), x.shape, axes, "sum", I64)
        mean = apply(steps.divide, total, terms.filled(low, np.int64(operator.count(node)), y.size))
        result = apply(steps.convert, mean, dtype=y.dtype)
    else:
        result = _total(low, term, x, x.shape, axes)
        if _leveled(x):
            factor = terms.filled(low, operator_of(node, Sum).factor(node), y.size)
            result = terms.rounded(apply(steps.multiply, apply(steps.convert, result, dtype=F32), factor), y)
        elif node.operator == "MEAN":
            result = apply(
                steps.divide, result, terms.filled(low, np.array(operator.count(node), y.dtype), y.size)
            )
    low.define(y, result)


def _repeated(view: View, shape: Sequence[int], axis: int) -> View:
    """A reduction's result, back in the shape of its input."""
    kept = view.reshape((*shape[:axis], *shape[axis + 1 :]))
    assert kept is not None
    return kept.inserted(axis, shape[axis])


@lowers("ARG_MAX", "ARG_MIN", takes_expressions=True)
def arg_extreme(low: Lowering, node: Node) -> None:
    operator = operator_of(node, Reducer)
    x, y, [axis] = node.input(0), node.output, operator.axes(node)
    count, fold = x.shape[axis], "maximum" if node.operator == "ARG_MAX" else "minimum"
    places = np.arange(count, dtype=I32).reshape(-1, *[1] * (x.rank - axis - 1))
    bits, idle = count.bit_length(), x.filled_with(-math.inf if fold == "maximum" else math.inf)
    if _leveled(x) and 8 * x.dtype.itemsize + bits < 31:
        # With its place in the low bits, each level is unique and the first of equals wins.
        order = low.constant(places if fold == "minimum" else places ^ (1 << bits) - 1, shape=x.shape)
        keys = apply(steps.keyed, apply(steps.centred, low.plain(x)), order, bits=bits)
        result: Term = apply(
            steps.key_place,
            Folded(low, keys, x.shape, [axis], fold, I32, idle),
            bits=bits,
            flipped=fold == "maximum",
        )
    else:
        view = low.view(x)._replace(zero=None)
        view = view._replace(dtype=U8) if x.dtype == BOOL else view
        best = low.temporary(
            Folded(low, view, x.shape, [axis], fold, view.dtype, idle), (y.size,), view.dtype
        )
        matches = apply(steps.attains, view, _repeated(best, x.shape, axis))
        others = terms.filled(low, np.int32(count - 1), x.size)
        candidates = terms.formula("SELECT_V2", matches, low.constant(places, shape=x.shape), others)
        result = Folded(low, candidates, x.shape, [axis], "minimum", I32, idle)
    low.define(y, apply(steps.convert, result, dtype=y.dtype))


def _overlap(axes: Sequence[Axis]) -> float:
    """How many times more values a pool reads in one pass than in one along each axis."""
    rows, columns = axes
    return rows.taps * columns.taps / (columns.taps * rows.reach / rows.outputs + rows.taps)


@lowers("MAX_POOL_2D", "AVERAGE_POOL_2D")
def pool(low: Lowering, node: Node) -> None:
    x, y, axes, activation = node.input(0), node.output, WindowNode.of(node).axes, terms.activation(node)
    patches = windows(low.view(x), axes)
    plain = x.dtype.kind != "f" and not _leveled(x)

    def total(patches: View) -> Folded:
        term = apply(steps.level, patches, zero=0) if plain else patches
        return _total(low, term, x, patches.shape, (4, 5), plain)

    if _overlap(axes) >= _SEPARATED and (node.operator == "MAX_POOL_2D" or x.dtype == F32):
        # What each row of a window comes to serves all the windows that hold that row.
        image, (rows, columns) = low.view(x), axes
        lines = windows(image, (rows._replace(outputs=rows.reach, taps=1, stride=1), columns))
        folded = (
            _extreme(low, lines, x, lines.shape, (4, 5), "maximum")
            if node.operator == "MAX_POOL_2D"
            else total(lines)
        )
        image = low.temporary(folded, lines.shape[:4], image.dtype, image.zero)
        patches = windows(image, (rows, columns._replace(taps=1, stride=1)))
    if node.operator == "MAX_POOL_2D" and WindowNode.of(node).rectified and not low.target.exact_extremes:
        sizes = Folded(low, apply(steps.size_bits, patches), patches.shape, (4, 5), "maximum", I32)
        result: Term = apply(steps.from_bits, sizes)
    elif node.operator == "MAX_POOL_2D":
        result = _extreme(low, patches, x, patches.shape, (4, 5), "maximum")
    else:
        inside = [np.diff(axis.taps_inside())[:, 0].astype(I64) for axis in axes]
        counts = np.outer(*(each[:1] if (each == each[0]).all() else each for each in inside))[:, :, None]
        result = total(patches)
        if x.dtype.kind == "f":
            result = apply(steps.divide, result, low.constant(counts.astype(F32), shape=y.shape))
        else:
            form = F32 if counts.max() * 256**x.dtype.itemsize < _EXACT else I64
            result = apply(
                steps.average, result, low.constant(counts.astype(form), shape=y.shape), zero=x.zero_point
            )
            if plain:
                result = apply(steps.convert, apply(steps.centred, result), dtype=y.dtype)
    if not _leveled(y):
        result = result if activation == "NONE" else terms.formula(activation, result)
    elif arithmetic.activation_bounds(activation, y) != arithmetic.activation_bounds("NONE", y):
        result = terms.rounded(apply(steps.real, result), y, activation, most=_EXACT)
    low.define(y, result)


@lowers(ReduceWindow)
def reduce_window(low: Lowering, node: Node) -> None:
    operator, y = operator_of(node, ReduceWindow), node.output
    view = low.view(node.input(0))
    pairs = list(zip(operator.axes(node), view.strides, strict=True))
    patches = view.with_axes(
        [
            *((axis.outputs, axis.stride * stride) for axis, stride in pairs),
            *((axis.taps, axis.dilation * stride) for axis, stride in pairs),
        ]
    )
    name, values = (
        operator.reduce_function,
        list[Term]((patches, low.fit(low.view(node.input(1)), ()).broadcast(y.shape))),
    )
    truths = y.dtype == BOOL or name in ("ALL", "ANY")
    if truths:
        name = "MINIMUM" if name in ("ALL", "MUL", "MINIMUM") else "MAXIMUM"
        values = [apply(steps.convert, apply(steps.convert, each, dtype=BOOL), dtype=U8) for each in values]
    fold = {"ADD": "sum", "MUL": "product"}.get(name, name.lower())
    total = Folded(low, values[0], patches.shape, range(y.rank, 2 * y.rank), fold, U8 if truths else y.dtype)
    low.define(y, apply(steps.convert, terms.formula(name, total, values[1]), dtype=y.dtype))


def _softmax_refusal(node: Node) -> str | None:
    known = all(
        t.dtype in (F32, F64) or (t.dtype in (I8, U8, I16) and t.quantized)
        for t in (node.input(0), node.output)
    )
    return None if known else "generated code has no softmax of this type"


@lowers("SOFTMAX", unless=_softmax_refusal)
def softmax(low: Lowering, node: Node) -> None:
    operator = operator_of(node, Softmax)
    x, y, axis = node.input(0), node.output, node.input(0).rank - 1
    view, rows = low.view(x), x.size // x.shape[-1]
    # A NaN that this passes over still reaches the whole row, through the sum.
    greatest = low.temporary(
        _extreme(low, view, x, x.shape, [axis], "at_least"), (rows,), view.dtype, view.zero
    )
    greatest = _repeated(greatest, x.shape, axis)
    total: Term
    if x.quantized:
        values = operator.table(node)
        table = low.constant(values).with_axes([(x.size, 0)])._replace(reach=values.size)
        below = apply(steps.subtract, apply(steps.centred, greatest), apply(steps.centred, view))
        powers = low.temporary(apply(steps.tabulated, table, below), x.shape, I32)
        dtype = I32 if x.shape[-1] * int(values[0]) < 2**31 else I64
        total = Folded(low, apply(steps.convert, powers, dtype=dtype), x.shape, [axis], "sum", dtype)
        whole = np.float32(1) / np.float32(y.scale)
    else:
        below = apply(steps.subtract, view, greatest)
        if operator.beta != 1:
            below = apply(steps.multiply, below, terms.filled(low, np.array(operator.beta, x.dtype), x.size))
        falls = x.dtype == F32 and operator.beta > 0
        power = apply(steps.falling_exp, below) if falls else terms.formula("EXP", below)
        powers = low.temporary(power, x.shape, x.dtype)
        idle = x.filled_with(-math.inf) if operator.beta > 0 else ()  # Their powers are zero.
        total, whole = Folded(low, powers, x.shape, [axis], "sum", x.dtype, idle), x.dtype.type(1)
    share = apply(
        steps.divide, terms.filled(low, np.array(whole), rows), apply(steps.convert, total, dtype=whole.dtype)
    )
    shares = _repeated(low.temporary(share, (rows,), whole.dtype), x.shape, axis)
    result = apply(
        steps.shared_out, apply(steps.convert, powers, dtype=F32) if x.quantized else powers, shares
    )
    low.define(y, terms.rounded(result, y, most=float(whole)) if y.quantized else result)
