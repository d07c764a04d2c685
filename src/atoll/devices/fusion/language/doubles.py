"""The same functions for float64, from series. Models seldom have that type, so these are kept plain."""

from __future__ import annotations

import functools
import math

from atoll.devices.fusion.language.mathematics import LN2_HIGH, Mathematics
from atoll.devices.fusion.language.values import F64, I32, I64, Value

_ROUNDER = 1.5 * 2.0**52
_LN2_LOW = -2.1219444005469058e-4  # ln 2 less `LN2_HIGH`.
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SMALL_POWER_BITS = 6
_ERF_LIMIT = 6.0
_NEAR_ANGLE = 2.0**24
_PIECE = 26  # Bits, so that a piece times half of a float64 is exact.
_PIECES = 43  # They reach 90 bits below the units of the greatest float64.


@functools.cache
def _pi(bits: int) -> int:
    """pi * 2^bits, by Machin's formula."""

    def arctangent(inverse: int) -> int:
        terms = range(1, bits // 2 + 32, 2)
        return sum((1 << bits + 32) // (n * inverse**n) * (-1 if n % 4 == 3 else 1) for n in terms)

    return 16 * arctangent(5) - 4 * arctangent(239) >> 32


def _pieces(number: int, count: int) -> list[int]:
    """Its digits in base 2^_PIECE, from the highest."""
    return [number >> _PIECE * place & (1 << _PIECE) - 1 for place in reversed(range(count))]


class Doubles(Mathematics):
    def _exp_less_one(self, x: Value) -> Value:
        """For sizes up to 0.7."""
        return x * self._polynomial(x, [1 / math.factorial(n) for n in range(1, 18)])

    def exp(self, x: Value) -> Value:
        if x.dtype != F64:
            return super().exp(x)
        x = self.at_most(self.at_least(x, -746.0), 710.0)
        shifted = x * (1 / math.log(2)) + _ROUNDER
        n, whole = shifted - _ROUNDER, shifted.view(I64).to(I32).to(I64)
        result = self._exp_less_one(x - n * LN2_HIGH - n * _LN2_LOW) + 1
        for half in (whole >> 1, whole - (whole >> 1)):  # No one float holds the extreme powers of two.
            result *= (half + 1023 << 52).view(F64)
        return result

    def log(self, x: Value) -> Value:
        if x.dtype != F64:
            return super().log(x)
        subnormal = x < 2.0**-1022
        bits = self.where(subnormal, x * 2.0**52, x).view(I64)
        n = (bits - _SQRT_HALF_BITS) >> 52
        m = (bits - (n << 52)).view(F64)
        s = (m - 1) / (m + 1)
        rest = s * self._polynomial(s * s, [2 / (2 * k + 1) for k in range(11)])
        twos = self.where(subnormal, n - 52, n).to(I32).to(F64)
        special = self.where(x == 0, -math.inf, self.where(x < 0, math.nan, x))
        return self.where((x > 0) & (x < math.inf), twos * LN2_HIGH + (twos * _LN2_LOW + rest), special)

    def _size_to_power(self, size: Value, b: Value) -> Value:
        """A small whole power is multiplied out, so that 2 to the 3 is exactly 8."""
        if size.dtype != F64:
            return super()._size_to_power(size, b)
        small = (self.rint(b) == b) & (self.abs(b) < 2**_SMALL_POWER_BITS)
        count, product, square = self.where(small, self.abs(b), 0).to(I32), self.constant(1, F64), size
        for bit in range(_SMALL_POWER_BITS):
            product, square = self.where(count & 1 << bit != 0, product * square, product), square * square
        general = self.where(b == 0.5, self.sqrt(size), self.exp(self.log(size) * b))
        return self.where(small, self.where(b < 0, 1 / product, product), general)

    def _less_whole_turns(self, x: Value) -> Value:
        bits = _PIECE * _PIECES
        digits = self.reserve(F64, _PIECES)
        digits.store(self.constants(_pieces((1 << 2 * bits - 1) // _pi(bits), _PIECES), F64))
        high = (x.view(I64) & -(1 << _PIECE + 1)).view(F64)
        with self.loop(_PIECES, [self.constant(0, F64, x.lanes), high, x - high]) as loop:
            turns, *halves = loop.values
            halves = [half * 2.0**-_PIECE for half in halves]
            for half in halves:
                part = half * digits[loop.index]
                turns += part - self.rint(part)
                turns -= self.rint(turns)
            loop.values = [turns, *halves]
        return loop.values[0] * math.tau

    def _sine(self, x: Value, half_turns: float) -> Value:
        if x.dtype != F64:
            return super()._sine(x, half_turns)
        far = self.abs(x) > _NEAR_ANGLE
        [r] = self.amended(self.any(far), [x], lambda: [self.where(far, self._less_whole_turns(x), x)])
        n = self.rint(r * (1 / math.pi) + half_turns)
        for place, piece in enumerate(_pieces(_pi(4 * _PIECE), 5)):
            r -= (n - half_turns) * math.ldexp(piece, -_PIECE * place)
        result = r * self._polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(12)])
        return self.where(self.rint(n * 0.5) * 2 != n, -result, result)

    def tanh(self, x: Value) -> Value:
        if x.dtype != F64:
            return super().tanh(x)
        twice = self.abs(x) * 2
        near = self._exp_less_one(twice)
        return self.copysign(self.where(twice < 0.7, near / (near + 2), 1 - 2 / (self.exp(twice) + 1)), x)

    def erf(self, x: Value) -> Value:
        """By the series whose terms all have one sign, so that nothing cancels."""
        if x.dtype != F64:
            return super().erf(x)
        square, terms = x * x, [2**k / math.prod(range(1, 2 * k + 2, 2)) for k in range(100)]
        result = x * self._polynomial(square, terms) * self.exp(-square) * (2 / math.sqrt(math.pi))
        return self.where(square > _ERF_LIMIT**2, self.copysign(1, x), result)

    def arctangent(self, y: Value, x: Value) -> Value:
        """The angle of the point (x, y), in either type of float."""
        across, up = self.abs(x), self.abs(y)
        least, most = self.minimum(across, up), self.maximum(across, up)
        ratio = self.where(least == most, (most != 0).to(x.dtype), least / most)
        steep = ratio > math.tan(math.pi / 8)
        t = self.where(steep, (ratio - 1) / (ratio + 1), ratio)
        terms = [(-1) ** k / (2 * k + 1) for k in range(21 if x.dtype == F64 else 9)]
        angle = t * self._polynomial(t * t, terms)
        angle = self.where(steep, angle + math.pi / 4, angle)
        angle = self.where(up > across, math.pi / 2 - angle, angle)
        return self.copysign(self.where(self.copysign(1, x) < 0, math.pi - angle, angle), y)
