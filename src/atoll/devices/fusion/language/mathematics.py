"""The functions of `operators.definition.Math`, in plain IR with no call to a C library."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from atoll.devices.fusion.language.code import Code
from atoll.devices.fusion.language.values import BOOL, F32, F64, I32, Value

# Adding this to a float32 below 2^22 leaves it rounded to an integer, ties to even, in the low bits.
ROUNDER = 1.5 * 2**23
LN2_HIGH = 355 / 512  # So few bits that its product with any exponent is exact.
_ERF_TAIL = 2.6  # From here up, erf is worked out as 1 less a little.
_TANH_LIMIT = 9.1  # From here up, tanh rounds to 1.
# Pi in pieces, of which the first two have so few bits that their products with the half turns of an angle
# up to `_SMALL_ANGLE` are exact in float32.
_HALF_TURN, _SMALL_ANGLE = (201 / 2**6, 2029 / 2**21, math.pi - 201 / 2**6 - 2029 / 2**21), 12_000.0
_NEAR_ANGLE = 2.0**20  # Up to here the pi of float64 is exact enough to take whole turns off an angle.
# 1 / (2 pi) as a sum of pieces of 28 bits.
_TURNS_IN_A_RADIAN = tuple(
    math.ldexp(bits, -28 * place)
    for place, bits in enumerate(
        (0x28BE60D, 0xB939105, 0x4A7F09D, 0x5F47D4D, 0x377036D, 0x8A5664F, 0x10E4107), 1
    )
)


@functools.cache
def _fit(function: Callable[[Any], Any], low: float, high: float, degree: int) -> tuple[float, ...]:
    """Coefficients, lowest first, that meet a function at Chebyshev's nodes."""
    nodes = low + (high - low) * (1 + np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))) / 2
    coefficients = np.linalg.solve(np.vander(nodes, increasing=True), [function(node) for node in nodes])
    return tuple(coefficients.tolist())


def _exp_rest(r: float) -> float:
    return (math.expm1(r) - r) / r**2 if abs(r) > 1e-6 else 0.5


def _power_rest(r: float) -> float:
    return math.expm1(r * math.log(2)) / r if r else math.log(2)


def _log_rest(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def _sine_rest(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def _erf_rest(square: float) -> float:
    return math.erfc(math.sqrt(square)) ** (1 / 8)


@functools.cache
def _erf_ratio(degree: int = 4) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """P and Q with erf(x) = x P(x^2) / Q(x^2), by least squares, weighted again by each round's Q."""
    x = _ERF_TAIL * np.cos(np.pi / 2 * (np.arange(200) + 0.5) / 200)
    wanted, powers = (
        np.array([math.erf(each) for each in x]),
        np.vander(x * x / 16, degree + 1, increasing=True),
    )
    system, below = np.hstack([powers * x[:, None], -powers[:, 1:] * wanted[:, None]]), np.ones(len(x))
    for _ in range(6):
        found = np.linalg.lstsq(system / below[:, None], wanted / below, rcond=None)[0]
        below = powers @ [1, *found[degree + 1 :]]
    units = 16.0 ** -np.arange(degree + 1)
    return tuple((found[: degree + 1] * units).tolist()), tuple(
        (np.array([1, *found[degree + 1 :]]) * units).tolist()
    )


@functools.cache
def _tail_root(degree: int = 8) -> tuple[float, ...]:
    """A polynomial p with erfc(x / sqrt(2)) = 1 / p(x)^8, by least squares on the error that GELU gets."""
    x = np.linspace(0.02, 5.6, 200)
    tail = np.array([math.erfc(each * math.sqrt(0.5)) for each in x])
    root, powers = tail ** (-1 / 8), np.vander(x / 4, degree + 1, increasing=True)[:, 1:]
    weights = tail / root * np.maximum(x, 1)
    found = np.linalg.lstsq(powers * weights[:, None], (root - 1) * weights, rcond=None)[0]
    return 1.0, *(found / 4.0 ** np.arange(1, degree + 1)).tolist()


class Mathematics(Code):
    def multiply_add(self, a: Any, b: Any, c: Any) -> Value:
        """a * b + c, fused where the processor can."""
        a, b, c = self.alike(a, b, c)
        return self.overloaded("llvm.fmuladd", a, b, c) if a.dtype.kind == "f" else a * b + c

    def at_most(self, x: Value | float, bound: Value | float) -> Value:
        """A minimum in one instruction, with x86's order of operands.

        A NaN in `x` comes through. One in `bound` may not, and of two zeros it may give either.
        """
        x, bound = self.alike(x, bound)
        return self.where(bound < x, bound, x)

    def at_least(self, x: Value | float, bound: Value | float) -> Value:
        x, bound = self.alike(x, bound)
        return self.where(bound > x, bound, x)

    def minimum(self, a: Any, b: Any) -> Value:
        """As IEEE 754 has it: a NaN on either side comes through, and -0 lies below +0."""
        one = self.at_most(a, b)
        if one.dtype.kind != "f" or not isinstance(b, Value):
            return one
        # The two orders differ only in those cases, and then their bits together make a NaN or -0.
        return (one.view(I32) | self.at_most(b, a).view(I32)).view(one.dtype)

    def maximum(self, a: Any, b: Any) -> Value:
        one = self.at_least(a, b)
        if one.dtype.kind != "f":
            return one
        if not isinstance(b, Value):
            return one if b else one + 0.0
        bits, other = one.view(I32), self.at_least(b, a).view(I32)
        return (bits | other).view(one.dtype) - (bits ^ other).view(one.dtype)  # -0 less -0 is +0.

    def clamp(self, x: Value, low: float, high: float) -> Value:
        """NaN becomes `low`."""
        return self.minimum(self.where(x > low, x, low), high)

    def abs(self, x: Value) -> Value:
        if x.dtype.kind == "f":
            return self.overloaded("llvm.fabs", x)
        return x if x.dtype.kind == "u" else self.maximum(x, -x)

    def sqrt(self, x: Value) -> Value:
        return self.overloaded("llvm.sqrt", x)

    def copysign(self, size: Any, sign: Value) -> Value:
        return self.overloaded("llvm.copysign", *self.alike(size, sign))

    def rint(self, x: Value) -> Value:
        return self.overloaded("llvm.roundeven", x)

    def floor(self, x: Value) -> Value:
        return self.overloaded("llvm.floor", x)

    def ceil(self, x: Value) -> Value:
        return -self.floor(-x)

    def floor_divide(self, a: Any, b: Any) -> Value:
        a, b = self.alike(a, b)
        if a.dtype.kind == "f":
            return self.floor(a.to(F64) / b.to(F64)).to(a.dtype)
        # Only positive divisors come here. The bound is for the lanes past the end of an axis, which hold 0.
        b = self.maximum(b, 1)
        quotient = self.truncated(a, b)
        return quotient - (quotient * b > a).to(a.dtype)

    def truncated(self, a: Value, b: Value) -> Value:
        """A quotient of integers that is in range. Vectors divide only floats, and a wider one is exact."""
        if a.dtype.itemsize == 8 or a.lanes == 1:
            return a / b
        wide = F64 if a.dtype.itemsize == 4 else F32
        return (a.to(wide) / b.to(wide)).to(a.dtype)

    def _polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        result: Any = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            result = self.multiply_add(result, x, coefficient)
        return result

    def exp(self, x: Value) -> Value:
        # x = n ln 2 + r. Building 2^(n - 1) and doubling the polynomial reaches the largest floats. At the
        # lower bound the exponent's bits are all zero, so what would be subnormal, and slow, is 0.
        x = self.minimum(self.maximum(x, -87.4), 89.0)
        shifted = self.multiply_add(x, 1 / math.log(2), ROUNDER + 126)
        n = shifted - (ROUNDER + 126)
        r = self.multiply_add(n, LN2_HIGH - math.log(2), self.multiply_add(n, -LN2_HIGH, x))
        doubled = [2.0, 2.0, *(2 * each for each in _fit(_exp_rest, -0.35, 0.35, 4))]
        return self._polynomial(r, doubled) * (shifted.view(I32) << 23).view(F32)

    def falling_exp(self, x: Value) -> Value:
        """`exp` of what is not above 0, in fewer steps. Its error grows with x as x's own rounding does."""
        x = self.at_least(x, -87.4)
        shifted = self.multiply_add(x, 1 / math.log(2), ROUNDER + 126)
        r = self.multiply_add(x, 1 / math.log(2), (ROUNDER + 126) - shifted)
        doubled = [2.0, *(2 * each for each in _fit(_power_rest, -0.5, 0.5, 4))]
        return self._polynomial(r, doubled) * (shifted.view(I32) << 23).view(F32)

    def _logarithm(self, x: Value, dtype: np.dtype) -> Value:
        # x = 2^n m with m within a factor sqrt(2) of 1, and ln m = 2 atanh((m - 1) / (m + 1)).
        subnormal = x < 2.0**-126
        bits = self.where(subnormal, x * 2.0**23, x).view(I32)
        n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
        m = (bits - (n << 23)).view(F32).to(dtype)
        s = (m - 1) / (m + 1)
        rest = s * self._polynomial(s * s, _fit(_log_rest, 0, 0.03, 3))
        result = self.multiply_add(self.where(subnormal, n - 23, n).to(dtype), math.log(2), rest)
        special = self.where(x == 0, -math.inf, self.where(x < 0, math.nan, x))
        return self.where((x > 0) & (x < math.inf), result, special.to(dtype))

    def log(self, x: Value) -> Value:
        return self._logarithm(x, F32)

    def _size_to_power(self, size: Value, b: Value) -> Value:
        # An error in the exponent is multiplied by its size, so it is worked out in float64.
        exponent = self.minimum(self.maximum(self._logarithm(size, F64) * b.to(F64), -100.0), 100.0)
        high = exponent.to(F32)
        return self.exp(high) * (1 + (exponent - high.to(F64)).to(F32))

    def power(self, a: Any, b: Any) -> Value:
        a, b = self.alike(a, b)
        size = self.abs(a)
        result = self._size_to_power(size, b)
        result = self.where((b == 0) | (size == 1), 1, self.where(b == 1, size, result))
        whole = self.rint(b) == b
        odd = whole & (self.rint(b * 0.5) * 2 != b)
        undefined = (a < 0) & (size < math.inf) & ~whole
        return self.where(undefined, math.nan, self.where(odd, self.copysign(result, a), result))

    def _unwound(self, x: Value) -> Value:
        """Any float32, held in float64, less nearly all of its whole turns. Each product here is exact."""
        parts = [x * piece for piece in _TURNS_IN_A_RADIAN]
        fractions = [part - self.rint(part) for part in parts]
        return sum(fractions[1:], fractions[0]) * math.tau

    def _far_angle(self, x: Value, half_turns: float) -> list[Value]:
        """What is left after whole half turns, and an integer that is odd if they are."""
        wide, far = x.to(F64), self.abs(x) > _NEAR_ANGLE
        [wide] = self.amended(self.any(far), [wide], lambda: [self.where(far, self._unwound(wide), wide)])
        n = self.rint(wide * (1 / math.pi) + half_turns)
        r = self.minimum(self.maximum((wide - (n - half_turns) * math.pi).to(F32), -1.6), 1.6)
        return [r, (self.rint(n * 0.5) * 2 != n).to(I32)]

    def _sine(self, x: Value, half_turns: float) -> Value:
        """sin(x + pi * half_turns)."""
        turns = x * (1 / math.pi)
        shifted = (turns + half_turns if half_turns else turns) + ROUNDER
        r, n, large = x, shifted - ROUNDER - half_turns, self.abs(x) > _SMALL_ANGLE
        for piece in _HALF_TURN:
            r = self.multiply_add(n, -piece, r)
        usual = [r, shifted.view(I32)]

        def widely() -> list[Value]:
            return [
                self.where(large, *pair) for pair in zip(self._far_angle(x, half_turns), usual, strict=True)
            ]

        r, odd = self.amended(self.any(large), usual, widely)
        result = r * self._polynomial(r * r, _fit(_sine_rest, 0, 2.56, 5))
        return (result.view(I32) ^ odd << 31).view(F32)

    def sin(self, x: Value) -> Value:
        return self._sine(x, 0.0)

    def cos(self, x: Value) -> Value:
        return self._sine(x, 0.5)

    def logistic(self, x: Value) -> Value:
        """With 2^r as Padé's ratio of two cubics, which shares the one division."""
        if x.dtype != F32:
            return 1 / (1 + self.exp(-x))
        # At the bounds the power of two is 0 or infinite.
        x = self.at_most(self.at_least(x, -88.7), 88.0)
        shifted = self.multiply_add(x, -1 / math.log(2), ROUNDER + 127)
        r = self.multiply_add(x, -1 / math.log(2), (ROUNDER + 127) - shifted)
        even = self.multiply_add(r, r, 10 / math.log(2) ** 2)
        odd = self.multiply_add(even, math.log(2) / 12, 25 / 6 / math.log(2))
        below, above = self.multiply_add(-r, odd, even), self.multiply_add(r, odd, even)
        return below / self.multiply_add((shifted.view(I32) << 23).view(F32), above, below)

    def tanh(self, x: Value) -> Value:
        # e / (e + 2), where e = exp(2 |x|) - 1 = 2^n (exp(r) - 1) + (2^n - 1), in which nothing cancels.
        size = self.at_most(self.abs(x), _TANH_LIMIT)
        shifted = self.multiply_add(size, 2 / math.log(2), ROUNDER + 127)
        r = self.multiply_add(shifted - (ROUNDER + 127), -math.log(2), size + size)
        power = (shifted.view(I32) << 23).view(F32)
        rest = self.multiply_add(r * r, self._polynomial(r, _fit(_exp_rest, -0.35, 0.35, 4)), r)
        e = self.multiply_add(power, rest, power - 1)
        return self.copysign(e / (e + 2), x)

    def erf(self, x: Value) -> Value:
        square = x * x
        above, below = (self._polynomial(square, coefficients) for coefficients in _erf_ratio())
        # GELU adds 1 to this, and so needs the last bit where it is near -1.
        rest = self._polynomial(self.minimum(square, 16), _fit(_erf_rest, _ERF_TAIL**2, 11, 3))
        rest = (rest := rest * rest) * rest
        tail = self.copysign(self.multiply_add(-rest, rest, 1), x)
        return self.where(square > _ERF_TAIL**2, tail, x * above / below)

    def normal_share(self, x: Value) -> Value:
        if x.dtype != F32:
            return 0.5 * (1 + self.erf(x * math.sqrt(0.5)))
        size = self.at_most(self.abs(x), 32.0)  # The power is infinite by there.
        # Two short chains of dependent steps are quicker than one.
        square = size * size
        odd, even = (self._polynomial(square, _tail_root()[first::2]) for first in (1, 0))
        power = self.multiply_add(odd, size, even)
        for _ in range(3):
            power *= power
        tail = 0.5 / power
        return self.where(x.view(I32) < 0, tail, 1 - tail)

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        """As `Value.to`, but floats saturate and NaN counts as minus infinity."""
        if x.dtype.kind != "f" or dtype.kind == "f" or dtype == BOOL:
            return x.to(dtype)
        limits = np.iinfo(dtype)
        below = float(np.nextafter(x.dtype.type(limits.max + 1), x.dtype.type(0)))
        result = self.clamp(x, limits.min, below).to(dtype)
        return self.where(x > below, limits.max, result)
