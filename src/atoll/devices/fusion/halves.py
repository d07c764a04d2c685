"""The steps between float32 and float16, which generated code holds as int16.

Where a processor has no instruction for them, LLVM would call a library, so they are written out.
"""

from __future__ import annotations

from atoll.devices.fusion.language import F16, F32, I16, I32, Value
from atoll.devices.fusion.steps import costs
from atoll.devices.fusion.vectors import Vectors

_EXTRA_BITS = 13  # Of float32's mantissa.
_BIAS = (127 - 15) << 23  # Between the two exponents.
_INFINITY, _NAN, _LEAST_NORMAL = 0x7C00, 0x7E00, 0x400


@costs(2)
def widen(v: Vectors, half: Value) -> Value:
    if v.half_floats:
        return half.view(F16).to(F32)
    bits = half.to(I32)
    size = bits & 0x7FFF
    # The greatest exponent must become the greatest again, which is as far once more.
    normal = (size << _EXTRA_BITS) + _BIAS
    normal = v.where(size >= _INFINITY, normal + _BIAS, normal)
    subnormal = (size.to(F32) * 2.0**-24).view(I32)
    return (v.where(size < _LEAST_NORMAL, subnormal, normal) | bits & -(2**31)).view(F32)


@costs(2)
def narrow(v: Vectors, x: Value) -> Value:
    """To nearest, with ties to even."""
    if v.half_floats:
        return x.to(F16).view(I16)
    size = v.abs(x)
    bits = size.view(I32)
    odd = bits >> _EXTRA_BITS & 1
    normal = v.minimum((bits - _BIAS + (2 ** (_EXTRA_BITS - 1) - 1) + odd) >> _EXTRA_BITS, _INFINITY)
    subnormal = (size + 0.5).view(I32) & 0xFFF  # Beside 0.5, the last bit of a float32 is worth 2^-24.
    result = v.where(x != x, _NAN, v.where(size < 2.0**-14, subnormal, normal))
    return (result | x.view(I32) >> 16 & 0x8000).to(I16)
