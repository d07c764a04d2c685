"""LiteRT's fixed-point arithmetic, on int32 tensors.

An integer LSTM feeds each rounding back into the next step, so one that differs grows into differences of
whole output steps. Its cell therefore rounds exactly as LiteRT does, and not as other quantized operators.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from atoll.graph import Node, Tensor
from atoll.operators import checks
from atoll.operators.arithmetic import NUMPY, away
from atoll.operators.compose import Composer
from atoll.operators.definition import Math, Numbers, require
from atoll.operators.elementwise import Formula
from atoll.operators.registry import register

LEAST, ONE = -(2**15), 2**15 - 1  # The range of 16 bits. As a fraction, the greatest value stands for 1.


class _Fixed(Formula):
    internal = True
    kinds = (checks.INTEGER,)

    def check_types(self, node: Node, inputs: list[Tensor]) -> None:
        super().check_types(node, inputs)
        checks.typed(inputs[0], "int32")


@register
class FixedMultiply(_Fixed):
    """(a * b + 2^30) >> 31 for b in [0, 2^31), from halves so that no product needs 64 bits."""

    name = "FIXED_MULTIPLY"
    arity = (2, 2)

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        a, b = values
        a_high, b_high = (a + 2**15) >> 16, b >> 15
        a_low, b_low = a - (a_high << 16), b - (b_high << 15)
        small = a_low * b_high + ((a_low * b_low) >> 15)
        return a_high * b_high + ((a_high * b_low + (small >> 1) + 2**14) >> 15)


@register
class RoundingShift(_Fixed):
    """a / 2^n with ties away from zero, plus a third input, held to [low, high]."""

    name = "ROUNDING_SHIFT"
    low: int = LEAST
    high: int = ONE
    arity = (3, 3)

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        a, count, addend = values
        return m.minimum(m.maximum(_shifted(m, a, count) + addend, self.low), self.high)


def _shifted(m: Math, a: Numbers, count: Numbers) -> Numbers:
    return m.where(count > 0, (((a + (a >> 31)) >> ((count - 1) & 31)) + 1) >> 1, a)


def scaled(add: Composer, x: Tensor, factors: Numbers, addend: Numbers = 0, **bounds: Numbers) -> Tensor:
    """x * factor + addend, rounded twice and saturated. Several factors lie along the last axis."""
    fractions, exponents = np.frexp(np.asarray(factors, np.float32).astype(np.float64))
    require(np.isfinite(fractions).all() and exponents.max() <= 30, "its scales are too far apart")
    multipliers = np.where(exponents < -31, 0, fractions * 2**31).astype(np.int32)  # Exact, from a float32.
    if exponents.max() > 0:
        x = add("MUL", x, (1 << np.maximum(exponents, 0)).astype(np.int32))
    counts = np.clip(-exponents, 0, 31).astype(np.int32)
    return add("ROUNDING_SHIFT", add("FIXED_MULTIPLY", x, multipliers), counts, addend, **bounds)


@cache
def logistic_table() -> np.ndarray:
    """By a 16-bit value with 3 whole bits, from the least one up, its logistic as a 15-bit fraction."""
    x = np.arange(LEAST, ONE + 1)
    positive = _saturated(_twice_reciprocal(_exp(-np.abs(x), 3)) << 1)
    return np.select([x > 0, x < 0], [positive, ONE - positive], 2**14).astype(np.int16)


@cache
def tanh_table(whole_bits: int) -> np.ndarray:
    x = np.arange(LEAST, ONE + 1)
    size = (_twice_reciprocal(_exp(-np.abs(x), whole_bits + 1)) - 2**13) << 2  # 2 / (1 + exp(-2|x|)) - 1
    return (np.sign(x) * _saturated(size)).astype(np.int16)


def _exp(x: np.ndarray, whole_bits: int) -> np.ndarray:
    """Of x <= 0: a Taylor series about -1/8 for the last quarter, times a constant for each higher bit."""
    point = 15 - whole_bits
    rest = x % 2 ** (point - 2) - 2 ** (point - 2)
    t = (rest << whole_bits) + 2**12
    square = _times(t, t)
    higher = _shifted(NUMPY, _times(square, square), 2) + _times(square, t)
    series = t + _shifted(NUMPY, _times(higher, _fraction(1 / 3)) + square, 1)
    centre = _fraction(math.exp(-1 / 8))
    result = _saturated(centre + _times(centre, series))
    for bit in range(-2, min(whole_bits, 5)):
        factor = _fraction(math.exp(-(2.0**bit)))
        result = np.where((rest - x) & 2 ** (point + bit), _times(result, factor), result)
    return np.select([x == 0, x < -(32 << point)], [ONE, 0], result)


def _twice_reciprocal(x: np.ndarray) -> np.ndarray:
    """2 / (1 + x) with 2 whole bits, by three of Newton's steps."""
    half = (x + ONE + 1) >> 1
    result = _fraction(48 / 17 / 4) + _times(half, _fraction(-32 / 17 / 4))
    for _ in range(3):
        result = result + _saturated(_times(result, 2**13 - _times(half, result)) << 2)
    return result


def _fraction(value: float) -> int:
    return int(away(np.array(value * 2**15)))


def _times(a: Numbers, b: Numbers) -> np.ndarray:
    return (a * b + 2**14) >> 15


def _saturated(x: np.ndarray) -> np.ndarray:
    return np.clip(x, LEAST, ONE)
