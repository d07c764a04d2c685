"""Operators that are one scalar formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import ClassVar, Literal

import numpy as np

from atoll.errors import InputError
from atoll.graph import Node, Shape, Tensor
from atoll.operators import arithmetic, checks
from atoll.operators.arithmetic import activate
from atoll.operators.checks import BOOL, FLOATS, INTEGER, NUMBERS, QUANTIZED, REALS
from atoll.operators.compose import Composer
from atoll.operators.definition import Activated, Elementwise, Math, Numbers, Operator
from atoll.operators.registry import register

ZERO_DIVISOR = "an integer is divided by zero"
NEGATIVE_POWER = "an integer is raised to a negative power"


class Formula(Elementwise):
    """Inputs of one type, and an output of that type or a truth value."""

    arity = (1, 1)
    results = 1
    predicate: ClassVar[bool] = False
    function: ClassVar[Callable[..., Numbers]]  # Of `Math` and the values.

    def infer(self, node: Node) -> Sequence[Shape | None]:
        self.check_types(node, [node.input(position) for position in range(len(node.inputs))])
        return [checks.broadcast(*(tensor.shape for tensor in node.operands))]

    def check_types(self, node: Node, inputs: list[Tensor]) -> None:
        first, *others = inputs
        checks.expect(first, self.kinds)
        if self.predicate:
            checks.expect(node.output, [BOOL])
        else:
            others.append(node.output)
        for other in others:
            checks.expect(other, [checks.kind(first)])
        if checks.kind(first) != QUANTIZED:
            checks.same_type(first, *others)

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        return activate(m, self.activation, type(self).function(m, *values))

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        # NumPy 1 promotes a 0-d array beside a Python number to 64 bits, so every value gets an axis.
        values = [arithmetic.dequantize(x[None], t) for x, t in zip(inputs, node.operands, strict=True)]
        rank = max(value.ndim for value in values)
        values = [value.reshape((1,) * (rank - value.ndim) + value.shape) for value in values]
        if not self.exact and node.input(0).quantized:
            values = [value.astype(np.float64) for value in values]
        result = self.formula(arithmetic.NUMPY, *values)
        return [arithmetic.quantize(result, node.output)[0, ...]]

    def expand(self, node: Node) -> list[Node] | None:
        """Hide a scale that a converter left on plain integers."""
        if not any(map(_stray, (*node.operands, node.output))):
            return None
        add = Composer(node)
        inputs = [
            add("RESHAPE", t, list(t.shape), out=add.tensor(t.dtype)) if _stray(t) else t
            for t in node.operands
        ]
        out = add.tensor(node.output.dtype)
        add("RESHAPE", add.again(node, *inputs, out=out), list(out.shape), out=node.output)
        return add.nodes


def _stray(tensor: Tensor) -> bool:
    return tensor.quantized and checks.kind(tensor) == INTEGER


class Binary(Formula):
    arity = (2, 2)


class Comparison(Binary):
    predicate = True
    gives = ("bool",)


class Partial(Binary):
    """Some integers are outside its domain, so each run looks for them unless a constant rules them out."""

    def expand(self, node: Node) -> list[Node] | None:
        varying = {tensor for tensor in node.operands if tensor.data is None or tensor.size > 1}
        if not self.exact and checks.kind(node.input(0)) == QUANTIZED and len(varying) > 1:
            add = Composer(node)  # No table holds a function of two values.
            return add.narrowed(add(self.name, *map(add.widened, node.operands)), node.output)
        divisor = node.input(1).data
        safe = self.name == "FLOOR_DIV" and divisor is not None and bool((divisor > 0).all())
        if safe or checks.kind(node.input(0)) != INTEGER:
            return super().expand(node)
        add = Composer(node)
        add(
            CheckedInteger.name,
            *node.inputs,
            out=node.output,
            operation=self.name,
            fused_activation_function=self.activation,
        )
        return add.nodes


class Arithmetic(Binary, Activated):
    keeps_range = False


class Quotient(Partial, Activated):
    keeps_range = False


def _define(
    name: str, base: type[Formula], kinds: tuple[str, ...], function: Callable[..., Numbers], **fields: object
) -> None:
    register(
        type(
            name,
            (base,),
            {"name": name, "kinds": kinds, "function": function, "__module__": __name__, **fields},
        )
    )


_define("ADD", Arithmetic, NUMBERS, lambda m, a, b: a + b, hints=("pot_scale_int16",))
_define("SUB", Arithmetic, NUMBERS, lambda m, a, b: a - b, hints=("pot_scale_int16",))
_define("MUL", Arithmetic, (*NUMBERS, *checks.COMPLEX), lambda m, a, b: a * b)
_define("DIV", Quotient, NUMBERS, lambda m, a, b: a / b)
_define("FLOOR_DIV", Partial, NUMBERS, lambda m, a, b: m.floor_divide(a, b))
_define("POW", Partial, NUMBERS, lambda m, a, b: m.power(a, b), exact=False, keeps_range=False)
_define("SQUARED_DIFFERENCE", Binary, NUMBERS, lambda m, a, b: (a - b) * (a - b), keeps_range=False)
_define("MAXIMUM", Binary, NUMBERS, lambda m, a, b: m.maximum(a, b))
_define("MINIMUM", Binary, NUMBERS, lambda m, a, b: m.minimum(a, b))
_define("BITWISE_XOR", Binary, (INTEGER,), lambda m, a, b: a ^ b)
_define("BITWISE_AND", Binary, (INTEGER,), lambda m, a, b: a & b, internal=True)
_define("BITWISE_OR", Binary, (INTEGER,), lambda m, a, b: a | b, internal=True)
_define(
    "ADD_N",
    Formula,
    NUMBERS,
    lambda m, *terms: reduce(lambda a, b: a + b, terms),
    arity=(1, checks.MANY),
    keeps_range=False,
)

_define("EQUAL", Comparison, (*NUMBERS, BOOL), lambda m, a, b: a == b)
_define("NOT_EQUAL", Comparison, (*NUMBERS, BOOL), lambda m, a, b: a != b)
_define("LESS", Comparison, NUMBERS, lambda m, a, b: a < b)
_define("LESS_EQUAL", Comparison, NUMBERS, lambda m, a, b: a <= b)
_define("GREATER", Comparison, NUMBERS, lambda m, a, b: a > b)
_define("GREATER_EQUAL", Comparison, NUMBERS, lambda m, a, b: a >= b)
_define("LOGICAL_AND", Binary, (BOOL,), lambda m, a, b: a & b)
_define("LOGICAL_OR", Binary, (BOOL,), lambda m, a, b: a | b)
_define("LOGICAL_NOT", Formula, (BOOL,), lambda m, x: ~x)


def _sign(m: Math, x: Numbers) -> Numbers:
    size = m.where((x > 0) | (x < 0), 1, x)  # Zeros and NaN stay. An unsigned type has no -1 to choose.
    return m.where(x < 0, -size, size)


_define("ABS", Formula, NUMBERS, lambda m, x: m.abs(x), keeps_range=False)
_define("NEG", Formula, NUMBERS, lambda m, x: -x, keeps_range=False)
_define("SIGN", Formula, NUMBERS, _sign)
_define("SQUARE", Formula, NUMBERS, lambda m, x: x * x, keeps_range=False)
_define("FLOOR", Formula, REALS, lambda m, x: m.floor(x))
_define("CEIL", Formula, REALS, lambda m, x: m.ceil(x))
_define("ROUND", Formula, REALS, lambda m, x: m.rint(x))
_define("SQRT", Formula, REALS, lambda m, x: m.sqrt(x), keeps_range=False)
_define("RSQRT", Formula, REALS, lambda m, x: 1 / m.sqrt(x), keeps_range=False)
_define("EXP", Formula, REALS, lambda m, x: m.exp(x), exact=False, keeps_range=False)
_define("LOG", Formula, REALS, lambda m, x: m.log(x), exact=False, keeps_range=False)
_define("ERF", Formula, REALS, lambda m, x: m.erf(x), exact=False, internal=True)
_define("SIN", Formula, REALS, lambda m, x: m.sin(x), exact=False)
_define("COS", Formula, REALS, lambda m, x: m.cos(x), exact=False)

_define("RELU", Formula, NUMBERS, lambda m, x: activate(m, "RELU", x))
_define("RELU6", Formula, NUMBERS, lambda m, x: activate(m, "RELU6", x))
_define("RELU_N1_TO_1", Formula, REALS, lambda m, x: activate(m, "RELU_N1_TO_1", x))
_define("RELU_0_TO_1", Formula, REALS, lambda m, x: m.minimum(m.maximum(x, 0), 1))
_define("PRELU", Binary, REALS, lambda m, x, alpha: m.where(x >= 0, x, x * alpha), keeps_range=False)
_define("HARD_SWISH", Formula, REALS, lambda m, x: x * ((m.minimum(m.maximum(x, -3), 3) + 3) * (1 / 6)))
_define("LOGISTIC", Formula, REALS, lambda m, x: m.logistic(x), exact=False, fixed_range=(0, 1))
_define("TANH", Formula, REALS, lambda m, x: m.tanh(x), exact=False, fixed_range=(-1, 1))
_define("ELU", Formula, REALS, lambda m, x: m.where(x < 0, m.exp(x) - 1, x), exact=False)


@register
class LeakyRelu(Formula):
    name = "LEAKY_RELU"
    kinds = REALS
    alpha: float = 0.2

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        [x] = values
        return m.where(x > 0, x, x * self.alpha)


@register
class Gelu(Formula):
    name = "GELU"
    kinds = REALS
    approximate: bool = False
    exact = False

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        [x] = values
        if self.approximate:
            # (1 + tanh(u)) / 2 is logistic(2 u).
            return x * m.logistic(x * (x * x * (0.044715 * math.sqrt(8 / math.pi)) + math.sqrt(8 / math.pi)))
        return x * m.normal_share(x)


@register
class SelectV2(Formula):
    name = "SELECT_V2"
    typed_like = 1
    kinds = (*NUMBERS, BOOL)
    arity = (3, 3)

    def check_types(self, node: Node, inputs: list[Tensor]) -> None:
        checks.expect(inputs[0], [BOOL])
        super().check_types(node, inputs[1:])

    def formula(self, m: Math, *values: Numbers) -> Numbers:
        return m.where(*values)


@register
class Select(SelectV2):
    """A vector of conditions chooses whole rows."""

    name = "SELECT"

    def infer(self, node: Node) -> Sequence[Shape | None]:
        self.check_types(node, node.operands)
        return [checks.broadcast(self._condition_shape(node), node.input(1).shape, node.input(2).shape)]

    def expand(self, node: Node) -> list[Node] | None:
        shape = self._condition_shape(node)
        if shape == node.input(0).shape:
            return super().expand(node)
        add = Composer(node)
        add("SELECT_V2", add("RESHAPE", node.input(0), list(shape)), *node.inputs[1:], out=node.output)
        return add.nodes

    def _condition_shape(self, node: Node) -> Shape:
        shape = node.input(0).shape
        return shape + (1,) * (node.input(1).rank - 1) if len(shape) == 1 else shape


class PlainBinary(Operator):
    """A function of two inputs that broadcast, which `Math` cannot express."""

    arity = (2, 2)
    results = 1

    def infer(self, node: Node) -> Sequence[Shape | None]:
        a, b = node.operands
        checks.same_kind(checks.expect(a, self.kinds), b, node.output)
        return [checks.broadcast(a.shape, b.shape)]


def _divisor(b: np.ndarray) -> np.ndarray:
    if b.dtype.kind in "iu" and not b.all():
        raise InputError(ZERO_DIVISOR)
    return b


@register
class CheckedInteger(PlainBinary, Activated):
    """DIV, FLOOR_DIV or POW on plain integers."""

    name = "CHECKED_INTEGER"
    internal = True
    kinds = (INTEGER,)
    operation: Literal["DIV", "FLOOR_DIV", "POW"] = "DIV"

    def infer(self, node: Node) -> Sequence[Shape | None]:
        return super().infer(node)

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        a, b = np.broadcast_arrays(*map(np.atleast_1d, inputs))
        if self.operation == "POW":
            if (b < 0).any():
                raise InputError(NEGATIVE_POWER)
            result = np.power(a, b)
        else:
            truncates = self.operation == "DIV"
            result = (a - np.fmod(a, b) if truncates else a) // _divisor(b)
        result = activate(arithmetic.NUMPY, self.fused_activation_function, result)
        return [result.astype(a.dtype).reshape(node.output.shape)]


@register
class FloorMod(PlainBinary):
    name = "FLOOR_MOD"
    kinds = (*FLOATS, INTEGER)

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [np.mod(inputs[0], _divisor(inputs[1]))]


@register
class Atan2(PlainBinary):
    name = "ATAN2"
    exact = False
    kinds = FLOATS

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [np.arctan2(*inputs)]


@register
class RightShift(PlainBinary):
    """The count is held to between 0 and one less than the type's width."""

    name = "RIGHT_SHIFT"
    kinds = (INTEGER,)

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, count = inputs
        return [x >> np.clip(count, 0, 8 * x.itemsize - 1).astype(x.dtype)]
