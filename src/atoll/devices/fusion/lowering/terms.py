"""Short ways to write the expressions that several lowerings need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Expression, Term
from atoll.devices.fusion.language import F32, I32
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.tensors import zero_point
from atoll.graph import Node, Tensor
from atoll.operators import Elementwise, arithmetic, describe, lookup, operator_of


def apply(function: Callable[..., Any], *arguments: Term, **settings: Any) -> Expression:
    """Settings are named for the reader, and passed in order."""
    return Expression(function, *arguments, settings=tuple(settings.values()))


def formula(name: str, *arguments: Term, **attributes: object) -> Expression:
    """An elementwise operator's own formula, on values that are not quantized."""
    operator = lookup(name)
    assert isinstance(operator, Elementwise)
    chosen = tuple((key, attributes.get(key, default)) for key, default in operator.defaults.items())
    return apply(
        steps.formula if operator.exact else steps.long_formula, *arguments, name=name, attributes=chosen
    )


def filled(low: Lowering, value: Any, size: int) -> Term:
    return low.constant(value, shape=(size,))


def real(term: Term, tensor: Tensor) -> Term:
    """In float32, less the zero point but not scaled."""
    return apply(steps.convert, term, dtype=F32) if zero_point(tensor) is None else apply(steps.real, term)


def to_stored(low: Lowering, term: Term, tensor: Tensor, size: int) -> Term:
    """The numbers that the model stores. Quantized ones come as int32."""
    zero = zero_point(tensor)
    return (
        term
        if zero is None
        else apply(steps.add, apply(steps.centred, term), filled(low, np.int32(zero), size))
    )


def from_stored(term: Term, tensor: Tensor) -> Term:
    """The reverse, from any integers in range."""
    zero, term = zero_point(tensor), apply(steps.convert, term, dtype=tensor.dtype)
    return term if zero is None else apply(steps.level, term, zero=zero)


def activation(node: Node) -> str:
    return operator_of(node).activation


def bounds(tensor: Tensor, activation: str) -> tuple[int, int]:
    """The least and the greatest level."""
    low, high = arithmetic.activation_bounds(activation, tensor)
    return low - tensor.zero_point, high - tensor.zero_point


def rounded(
    term: Term, tensor: Tensor, activation: str = "NONE", most: float = np.inf, short: bool = False
) -> Term:
    """Steps of a quantized tensor, rounded and saturated. They are numbers of size `most` or less.

    `short` is as `levels.Unrounded` has it. It makes another kernel, so only targets that gain are told.
    """
    low, high = bounds(tensor, activation)
    return apply(
        steps.quantize, term, low=low, high=high, tame=bool(most < np.iinfo(I32).max / 2), short=short
    )


def activated(term: Term, activation: str) -> Term:
    low, high = arithmetic.CLAMPS[activation]
    return term if activation == "NONE" else apply(steps.clamp, term, low=low, high=high)


def fault(low: Lowering, node: Node, message: str, size: int) -> tuple[Term, Term]:
    """Where a check of so many elements reports that it failed, and the number of its message."""
    low.shared.faults.append(f"{describe(node)}: {message}")
    number = filled(low, np.int32(len(low.shared.faults)), size)
    return low.shared.fault._replace(reach=1).broadcast((size,)), number


def required(low: Lowering, node: Node, term: Term, holds: Term, size: int, message: str) -> Term:
    """The term, in a run that goes on but then fails unless the condition holds for every element."""
    return apply(steps.required, term, holds, *fault(low, node, message, size))
