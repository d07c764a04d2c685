"""Elementwise operators become expressions, and chains of them on one 8-bit tensor become a table."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from atoll.devices.fusion import halves, steps
from atoll.devices.fusion.expressions import Expression, Producer, Term
from atoll.devices.fusion.language import F16, F32, I32
from atoll.devices.fusion.levels import SHORT
from atoll.devices.fusion.lowering import terms
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.folding import Folded
from atoll.devices.fusion.lowering.rules import lowers
from atoll.devices.fusion.lowering.tensors import carrier, held_as, zero_point
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.views import View
from atoll.graph import Node, Tensor
from atoll.operators import arithmetic, operator_of
from atoll.operators.definition import Elementwise
from atoll.operators.elementwise import Formula

_FOLDED = 1 << 16  # Quantized constants up to this size are dequantized at compile time.
_STEPS, _USUAL_STEPS = {"HARD_SWISH": 14}, 7  # Instructions for a vector of levels, without a table.
_STEEPEST = 2.0**16  # With a greater slope, every level but zero saturates.


class TableChain(NamedTuple):
    """A tensor as a function of another: its stored value for each of that one's, lowest first."""

    source: Tensor
    values: np.ndarray
    length: int = 0  # How many operators the arithmetic would take. An inexact one counts as many.


def _varying(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.operands if tensor.data is None or tensor.size > 1]


def refusal(node: Node) -> str | None:
    for tensor in (*node.operands, node.output):
        if carrier(tensor) != tensor.dtype or tensor.dtype.kind == "c":
            return f"generated code has no arithmetic on {tensor.dtype}"
    return None


def _chain(low: Lowering, node: Node) -> TableChain | None:
    """The node's output as a function of one quantized tensor, if it is one."""
    operator = operator_of(node, Formula)
    y, varying = node.output, _varying(node)
    if zero_point(y) is None or any(zero_point(each) is None or each.size != y.size for each in varying):
        return None
    chains = {
        tensor: low.tables.get(tensor) or TableChain(tensor, _all_of(tensor.dtype)) for tensor in varying
    }
    if len({chain.source for chain in chains.values()}) != 1:
        return None
    source = chains[varying[0]].source
    if operator.exact and source.dtype.itemsize > 1:
        return None

    def evaluate() -> np.ndarray:
        arrays = [chains[t].values if t in chains else np.ravel(t.data) for t in node.operands]  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            return operator.evaluate(node, *arrays)[0]

    # An unrolled loop has the same table at every step.
    given = [(t.quantization, id(chains[t].values) if t in chains else t) for t in node.operands]
    values = low.once((node.operator, repr(node.attributes), y.dtype, y.quantization, *given), evaluate)
    length = sum(chain.length for chain in chains.values()) + (1 if operator.exact else 8)
    return TableChain(source, values, length)


@functools.cache
def _all_of(dtype: np.dtype) -> np.ndarray:
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def _levels(stored: np.ndarray, tensor: Tensor) -> np.ndarray:
    return stored.astype(I32) - tensor.zero_point


def _looked_up(low: Lowering, chain: TableChain, y: Tensor) -> Term:
    x, values = chain.source, chain.values
    zero = x.zero_point - np.iinfo(x.dtype).min  # The index of real zero.
    if x.dtype.itemsize == y.dtype.itemsize == 1:
        form = held_as(y, low.target.stored_bytes)
        held = (_levels(values, y) + form.zero).astype(form.dtype)
        table = low.constant(low.target.arrange_table(held), form.zero)
        return apply(
            steps.look_up, table.with_axes([(y.size, 0)])._replace(reach=table.size), low.term(x), zero=zero
        )
    table = low.once(id(values), lambda: low.constant(values, y.zero_point))
    table = table.with_axes([(y.size, 0)])._replace(reach=values.size)
    index = apply(steps.add, apply(steps.centred, low.term(x)), terms.filled(low, np.int32(zero), y.size))
    return apply(steps.tabulated, table, index)


def _two_slopes(low: Lowering, chain: TableChain, y: Tensor) -> Term | None:
    """A table as one product, if a factor for each sign gives all of it, as for a leaky ReLU."""
    x, wanted = _levels(_all_of(chain.source.dtype), chain.source), _levels(chain.values, y)
    least, most, factors = int(wanted.min()), int(wanted.max()), []
    for side in (x < 0, x > 0):
        # A result that is the least or the most may have been clamped, and so is bounded one way only.
        ends = [
            np.where(wanted == end, way * np.inf, wanted + way / 2) for end, way in ((least, -1), (most, 1))
        ]
        below, above = np.sort([end[side] / x[side] for end in ends], axis=0)
        factors.append(np.float32((below.max(initial=-_STEEPEST) + above.min(initial=_STEEPEST)) / 2))
    found = np.rint(x.astype(F32) * np.where(x < 0, *factors)).clip(least, most)
    if not (np.abs(factors) <= _STEEPEST).all() or not np.array_equal(found, wanted):
        return None
    real, (left, right) = apply(steps.real, low.term(chain.source)), factors
    factor = terms.filled(low, right, y.size)
    if not np.array_equal(np.rint(x.astype(F32) * right).clip(least, most), wanted):
        negative = terms.formula("LESS", real, terms.filled(low, 0.0, y.size))
        factor = terms.formula("SELECT_V2", negative, terms.filled(low, left, y.size), factor)
    short = bool(low.target.slow_conversions and 256 * np.abs(factors).max() < SHORT)
    product = apply(steps.multiply, real, factor)
    return apply(steps.quantize, product, low=least, high=most, tame=True, short=short)


def _picks_a_level(node: Node) -> bool:
    """Whether it gives one of its inputs' levels, which then need not become floats."""
    y = node.output
    alike = all((x.dtype, x.quantization) == (y.dtype, y.quantization) for x in node.operands)
    return (
        node.operator in ("MAXIMUM", "MINIMUM")
        and zero_point(y) is not None
        and alike
        and 1e-30 < y.scale < 1e30
    )


def _operands(low: Lowering, node: Node) -> None:
    """An expression can finish only one kernel, so the inputs that wait for any other are stored."""
    waiting = [tensor for tensor in node.operands if low.pending(tensor)]
    for tensor in waiting[:-1]:
        if low.pending(tensor) is not low.pending(waiting[-1]):
            low.view(tensor)


def _real(low: Lowering, tensor: Tensor, y: Tensor) -> Term:
    plain = zero_point(tensor) is None
    if tensor.quantized and tensor.data is not None and (plain or tensor.size <= _FOLDED):
        values = arithmetic.dequantize(np.atleast_1d(tensor.data), tensor)
        return low.constant(values.reshape(tensor.shape), shape=y.shape)
    term = low.broadcast(tensor, y.shape)
    if not tensor.quantized:
        return term
    levels = apply(steps.wide_real, term, zero=tensor.zero_point) if plain else apply(steps.real, term)
    return apply(steps.multiply, levels, terms.filled(low, tensor.scale, y.size))


def _formula(node: Node, values: list[Term]) -> Term:
    """A maximum or minimum takes less where its bound holds no NaN, and no zero's sign counts."""
    bounded = {"MAXIMUM": steps.at_least, "MINIMUM": steps.at_most}.get(node.operator)
    for place, bound in enumerate(node.operands):
        if bounded and (bound.quantized or (bound.data is not None and (np.abs(bound.data) > 0).all())):
            return apply(bounded, values[1 - place], values[place])
    if node.operator == "PRELU" and node.output.dtype == F32 and _summed(values[0]):
        return apply(steps.leaky, *values)
    if node.operator in arithmetic.CLAMPS:
        activation, term = node.operator, values[0]
    else:
        activation, plain = terms.activation(node), {**node.attributes, "fused_activation_function": "NONE"}
        term = terms.formula(node.operator, *values, **plain)
    if activation == "NONE" or node.output.quantized or (node.output.dtype == F32 and _summed(term)):
        return terms.activated(term, activation)
    return terms.formula(activation, term)


def _summed(term: Term) -> bool:
    """Whether it is a sum of products, plus anything. Only rounding could make that -0."""
    if not isinstance(term, Expression):
        return isinstance(term, Producer) and not isinstance(term, Folded)
    adds = term.function is steps.add or (term.function is steps.formula and term.settings[0] == "ADD")
    return adds and any(map(_summed, term.arguments))


def _most_steps(node: Node) -> float:
    """A bound on the result, where one is plain to see. It saves clamping before the conversion."""
    if node.operator not in ("ADD", "SUB", "MUL", "QUANTIZE", "HARD_SWISH") or not all(
        zero_point(t) is not None for t in node.operands
    ):
        return math.inf
    sizes = [tensor.scale * 256.0**tensor.dtype.itemsize for tensor in node.operands]
    real = math.prod(sizes) if node.operator == "MUL" else sum(sizes)
    return real / node.output.scale if max(real, *sizes, 1 / node.output.scale) < 1e37 else math.inf


@lowers(Elementwise, unless=refusal)
def elementwise(low: Lowering, node: Node) -> None:
    y = node.output
    _operands(low, node)
    chain = _chain(low, node)
    if chain and y.dtype.itemsize == 1 and low.placement.fuse:
        low.tables[y] = chain
    if chain and np.array_equal(_levels(chain.values, y), _levels(_all_of(chain.source.dtype), chain.source)):
        low.tables.pop(y, None)
        term = low.term(chain.source)  # Such as from uint8 to int8, which only relabels the levels.
    elif chain and (chain.length > 1 or low.target.table_steps < _STEPS.get(node.operator, _USUAL_STEPS)):
        for tensor in node.operands:
            low.term(tensor)
        term = _looked_up(low, chain, y)
    elif chain and (lined := _two_slopes(low, chain, y)):
        for tensor in node.operands:
            low.term(tensor)
        term = lined
    elif _picks_a_level(node):
        levels = (apply(steps.centred, low.broadcast(tensor, y.shape)) for tensor in node.operands)
        term = apply(steps.level, terms.formula(node.operator, *levels), zero=0)
    else:
        term = _formula(node, [_real(low, tensor, y) for tensor in node.operands])
        if y.quantized:
            with np.errstate(over="ignore"):
                reciprocal = terms.filled(low, np.float32(1) / np.float32(y.scale), y.size)
            term = apply(steps.multiply, term, reciprocal)
            if zero_point(y) is None:
                term = apply(steps.wide_quantize, term, dtype=y.dtype, zero=y.zero_point)
            else:
                most = _most_steps(node)
                term = terms.rounded(term, y, most=most, short=low.target.slow_conversions and most < SHORT)
    low.define(y, term)


def cast_refusal(node: Node, makes_complex: bool = False) -> str | None:
    x, y = node.input(0), node.output
    if y.dtype.kind == "c" and not makes_complex:
        return f"generated code has no cast of {x.dtype} to {y.dtype}"
    return None


@lowers("CAST", unless=cast_refusal)
def cast(low: Lowering, node: Node) -> None:
    x, y = node.input(0), node.output
    if F16 in (x.dtype, y.dtype):  # The other is float32.
        return low.define(y, apply(halves.widen if x.dtype == F16 else halves.narrow, low.term(x)))
    term = complex_part(low, x, 0) if x.dtype.kind == "c" else terms.to_stored(low, low.term(x), x, x.size)
    low.define(
        y,
        term
        if isinstance(term, View) and term.dtype == y.dtype and not y.quantized
        else terms.from_stored(term, y),
    )


def complex_part(low: Lowering, tensor: Tensor, part: int) -> View:
    view = low.view(tensor)
    if view.dtype == F32:  # Its producer saw that only the real part is read.
        return view
    dtype, strides = np.dtype(f"f{view.dtype.itemsize // 2}"), tuple(2 * stride for stride in view.strides)
    return view._replace(dtype=dtype, strides=strides, offset=2 * view.offset + part)
