"""Functions of each element that are no formula."""

from __future__ import annotations

import numpy as np

from atoll.devices.cpu.generating.lowering.context import lowers
from atoll.devices.fusion import plain_steps, steps
from atoll.devices.fusion.expressions import Term
from atoll.devices.fusion.language import F32, F64
from atoll.devices.fusion.lowering import terms
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.tensors import carrier, held_as
from atoll.devices.fusion.lowering.terms import apply
from atoll.graph import Node
from atoll.operators import operator_of
from atoll.operators.elementwise import NEGATIVE_POWER, ZERO_DIVISOR, CheckedInteger, PlainBinary
from atoll.operators.searches import Bucketize
from atoll.operators.shapes import NO_BROADCAST


def _refusal(node: Node) -> str | None:
    x = node.input(0)
    return None if carrier(x) == x.dtype else f"generated code has no arithmetic on {x.dtype}"


@lowers(PlainBinary, unless=_refusal)
def binary(low: Lowering, node: Node) -> None:
    y, operator = node.output, operator_of(node)
    name = operator.operation if isinstance(operator, CheckedInteger) else operator.name
    a, b = (low.broadcast(tensor, y.shape) for tensor in node.operands)
    if y.dtype.kind != "f" and name != "RIGHT_SHIFT":
        test, message = ("GREATER_EQUAL", NEGATIVE_POWER) if name == "POW" else ("NOT_EQUAL", ZERO_DIVISOR)
        holds = terms.formula(test, b, terms.filled(low, y.dtype.type(0), y.size))
        b = terms.required(low, node, b, holds, y.size, message)
    result: Term
    if name in ("DIV", "FLOOR_DIV"):
        result = apply(plain_steps.quotient, a, b, floors=name == "FLOOR_DIV")
    else:
        functions = {
            "POW": plain_steps.whole_power,
            "FLOOR_MOD": plain_steps.modulo,
            "RIGHT_SHIFT": plain_steps.shifted,
            "ATAN2": plain_steps.angle,
        }
        result = apply(functions[name], a, b)
    low.define(y, result if operator.activation == "NONE" else terms.formula(operator.activation, result))


@lowers(Bucketize, unless=_refusal, takes_expressions=True)
def bucketize(low: Lowering, node: Node) -> None:
    x, boundaries = node.input(0), operator_of(node, Bucketize).boundaries
    dtype = F32 if np.can_cast(x.dtype, F32) else F64
    table = low.constant(np.array([*boundaries, *[np.inf] * (len(boundaries) + 1)], dtype))
    table = table.with_axes([(x.size, 0)])._replace(reach=table.size)
    values = apply(steps.convert, low.term(x), dtype=dtype)
    low.define(node.output, apply(plain_steps.bucket, table, values, count=len(boundaries)))


@lowers("BROADCAST_ARGS")
def broadcast_shapes(low: Lowering, node: Node) -> None:
    y = node.output
    one = terms.filled(low, y.dtype.type(1), y.size)
    a, b = shapes = [held_as(y), held_as(y)]
    for tensor, shape in zip(node.operands, shapes, strict=True):
        if missing := y.size - tensor.size:
            low.store(terms.filled(low, y.dtype.type(1), missing), shape.slice(0, 0, missing))
        if tensor.size:
            low.store(low.term(tensor), shape.slice(0, missing, tensor.size))
    result = terms.formula("SELECT_V2", terms.formula("EQUAL", a, one), b, a)
    holds = terms.formula("LOGICAL_OR", terms.formula("EQUAL", b, result), terms.formula("EQUAL", b, one))
    low.define(y, terms.required(low, node, result, holds, y.size, NO_BROADCAST))
