"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

import math
from functools import reduce
from typing import Literal

import numpy as np

from atoll.formats.onnx.mapping import FLOAT32, maps
from atoll.formats.onnx.values import Traced
from atoll.operators import require

_UNARY = {
    "Abs": "ABS",
    "Ceil": "CEIL",
    "Cos": "COS",
    "Erf": "ERF",
    "Exp": "EXP",
    "Floor": "FLOOR",
    "HardSwish": "HARD_SWISH",
    "Log": "LOG",
    "Neg": "NEG",
    "Not": "LOGICAL_NOT",
    "Relu": "RELU",
    "Round": "ROUND",
    "Sigmoid": "LOGISTIC",
    "Sign": "SIGN",
    "Sin": "SIN",
    "Sqrt": "SQRT",
    "Tanh": "TANH",
}
_VARIADIC = {
    "Add": "ADD",
    "And": "LOGICAL_AND",
    "BitwiseAnd": "BITWISE_AND",
    "BitwiseOr": "BITWISE_OR",
    "BitwiseXor": "BITWISE_XOR",
    "Div": "DIV",
    "Max": "MAXIMUM",
    "Min": "MINIMUM",
    "Mul": "MUL",
    "Or": "LOGICAL_OR",
    "Sub": "SUB",
    "Sum": "ADD",
}
_COMPARISONS = {
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Xor": "NOT_EQUAL",
}


def _renamed(name: str, operator: str) -> None:
    if name in _UNARY:
        maps(name)(lambda x: x.apply(operator))
    elif name in _COMPARISONS:
        maps(name)(lambda a, b: a.apply(operator, b, like=bool))
    else:
        maps(name)(lambda x, *others: reduce(lambda a, b: a.apply(operator, b), others, x))


for _name, _operator in (_UNARY | _VARIADIC | _COMPARISONS).items():
    _renamed(_name, _operator)


@maps("Log1p")
def log1p(x: Traced) -> Traced:
    """The second factor makes up for what the sum rounded away."""
    u = 1 + x
    return u.equals(1).choose(x, (u > 2).choose(u.log(), u.log() * (x / (u - 1))))


@maps("Expm1")
def expm1(x: Traced) -> Traced:
    half = (x * 0.5).tanh()
    return (abs(x) < 1e-9).choose(x, (abs(x) < 1).choose(2 * half / (1 - half), x.exp() - 1))


@maps("Softplus")
def softplus(x: Traced) -> Traced:
    return x.at_least(0) + log1p((-abs(x)).exp())


@maps("Sinh")
def sinh(x: Traced) -> Traced:
    return x.tanh() * cosh(x)


@maps("Cosh")
def cosh(x: Traced) -> Traced:
    return (x - math.log(2)).exp() + (-x - math.log(2)).exp()


@maps("Asinh")
def asinh(x: Traced) -> Traced:
    a = abs(x)
    near = log1p(a + a * a / (1 + (1 + a * a).sqrt()))
    return x.apply("SIGN") * (a > 1e9).choose(a.log() + math.log(2), near)


@maps("Acosh")
def acosh(x: Traced) -> Traced:
    return (x > 1e9).choose(x.log() + math.log(2), log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt()))


maps("Atanh")(lambda x: 0.5 * (log1p(x) - log1p(-x)))
maps("Atan")(lambda x: x.apply("ATAN2", x.beside(1)))
maps("Asin")(lambda x: x.apply("ATAN2", ((1 - x) * (1 + x)).sqrt()))
maps("Acos")(lambda x: ((1 - x) * (1 + x)).sqrt().apply("ATAN2", x))
maps("Tan")(lambda x: x.apply("SIN") / x.apply("COS"))
maps("Reciprocal")(lambda x: 1 / x)
maps("Softsign")(lambda x: x / (1 + abs(x)))
maps("Mish")(lambda x: x * softplus(x).tanh())
maps("Mean")(lambda x, *others: reduce(Traced.__add__, others, x) / (1 + len(others)))
maps("IsNaN")(lambda x: x.differs(x))
maps("Where")(lambda condition, a, b: condition.choose(a, b))
maps("BitwiseNot")(lambda x: x.apply("BITWISE_XOR", ~np.zeros((), x.dtype)))
maps("PRelu")(lambda x, slope: x.apply("PRELU", slope) if x.is_float else (x < 0).choose(x * slope, x))


@maps("IsInf")
def is_inf(x: Traced, *, detect_negative: bool = True, detect_positive: bool = True) -> Traced:
    below, above = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return x.equals(below) | x.equals(above)


@maps("Pow")
def power(x: Traced, y: Traced) -> Traced:
    if y.data is not None and y.size == 1 and (y.rank == 0 or y.rank <= x.rank) and y.number() in (1, 2, 3):
        return x if y.holds(1) else x.apply("SQUARE") if y.holds(2) else x.apply("SQUARE") * x
    if y.is_float and not x.is_float:
        x = x.cast(np.float64)
    return x.apply("POW", y.cast(x.dtype))


@maps("Mod")
def modulo(a: Traced, b: Traced, *, fmod: bool = False) -> Traced:
    if not fmod or a.dtype.kind == "u":
        return a.apply("FLOOR_MOD", b)
    if not a.is_float:
        return a - a / b * b
    return a.equals(0).choose(a, a.apply("SIGN")) * abs(a).apply("FLOOR_MOD", abs(b))


@maps("BitShift")
def bit_shift(x: Traced, count: Traced, *, direction: Literal["LEFT", "RIGHT"] = "LEFT") -> Traced:
    bits = 8 * x.dtype.itemsize
    inside = (count >= 0) & (count < bits)
    if direction == "RIGHT":
        return inside.choose(x.apply("RIGHT_SHIFT", count), -(x < 0).cast(x.dtype))
    powers = x.beside(np.left_shift(np.ones(bits, x.dtype), np.arange(bits, dtype=x.dtype)))
    return inside.choose(x * powers.take(count.clip(0, bits - 1).cast(np.int32)), 0)


@maps("Clip")
def clip(x: Traced, low: Traced | None = None, high: Traced | None = None) -> Traced:
    if low and high and low.holds(0) and high.holds(6):
        return x.apply("RELU6")
    x = x.at_least(low.single().cast(x.dtype)) if low else x
    return x.at_most(high.single().cast(x.dtype)) if high else x


@maps("LeakyRelu")
def leaky_relu(x: Traced, *, alpha: float = 0.01) -> Traced:
    return x.apply("LEAKY_RELU", alpha=alpha)


@maps("Elu")
def elu(x: Traced, *, alpha: float = 1.0) -> Traced:
    return x.apply("ELU") if alpha == 1 else (x < 0).choose(alpha * x.apply("ELU"), x)


@maps("Selu")
def selu(x: Traced, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Traced:
    return gamma * elu(x, alpha=alpha)


@maps("HardSigmoid")
def hard_sigmoid(x: Traced, *, alpha: float = 0.2, beta: float = 0.5) -> Traced:
    return (x * alpha + beta).apply("RELU_0_TO_1")


@maps("ThresholdedRelu", types=(0,))  # It was experimental before opset 10.
def thresholded_relu(x: Traced, *, alpha: float = 1.0) -> Traced:
    return (x > alpha).choose(x, 0)


@maps("Gelu")
def gelu(x: Traced, *, approximate: Literal["none", "tanh"] = "none") -> Traced:
    return x.apply("GELU", approximate=approximate == "tanh")


@maps("Cast", "CastLike")
def cast(
    x: Traced, like: Traced | None = None, *, result_type: str = "", saturate: int = 1, round_mode: str = ""
) -> Traced:
    """Every result is cast to its output's type. The two attributes concern 8-bit floats alone."""
    require(not result_type.endswith("int4"), f"atoll cannot cast to {result_type}")
    return x


@maps("BitCast")
def bit_cast(
    x: Traced, *, result: np.dtype = FLOAT32, source_type: str = "", result_type: str = ""
) -> Traced:
    require(not {source_type, result_type} & {"bfloat16", "int4", "uint4"}, "atoll cannot take these types")
    x = x.cast(np.float16 if source_type == "float16" else np.uint8 if x.dtype == bool else x.dtype)
    dtype = np.dtype(np.float16 if result_type == "float16" else np.uint8 if result.kind == "b" else result)
    require(dtype.itemsize == x.dtype.itemsize, f"{source_type} and {result_type} differ in width")
    return x.apply("BITCAST", like=dtype)
