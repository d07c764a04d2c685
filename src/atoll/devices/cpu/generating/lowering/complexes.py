"""Complex numbers, whose parts are strided views of floats."""

from __future__ import annotations

from atoll.devices.cpu.generating.lowering.context import lowers
from atoll.devices.fusion import plain_steps, steps
from atoll.devices.fusion.expressions import Term
from atoll.devices.fusion.language import F32
from atoll.devices.fusion.lowering import elementwise, terms
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.elementwise import complex_part
from atoll.devices.fusion.lowering.tensors import carrier
from atoll.devices.fusion.lowering.terms import apply
from atoll.graph import Node


@lowers("REAL", "IMAG")
def part(low: Lowering, node: Node) -> None:
    low.define(node.output, complex_part(low, node.input(0), int(node.operator == "IMAG")))


@lowers("COMPLEX_ABS")
def magnitude(low: Lowering, node: Node) -> None:
    function = steps.magnitude if node.output.dtype == F32 else plain_steps.wide_magnitude
    low.define(node.output, apply(function, *(complex_part(low, node.input(0), part) for part in range(2))))


def _product_refusal(node: Node) -> str | None:
    if node.output.dtype.kind != "c":
        return elementwise.refusal(node)
    return None if terms.activation(node) == "NONE" else "complex numbers have no order to clamp them by"


@lowers("MUL", unless=_product_refusal)
def multiply(low: Lowering, node: Node) -> None:
    if (y := node.output).dtype.kind != "c":
        return elementwise.elementwise(low, node)
    low.define(
        y, apply(plain_steps.complex_product, *(low.view(x).broadcast(y.shape) for x in node.operands))
    )


@lowers("CAST", unless=lambda node: elementwise.cast_refusal(node, makes_complex=True))
def cast(low: Lowering, node: Node) -> None:
    x, y = node.input(0), node.output
    if y.dtype.kind != "c":
        return elementwise.cast(low, node)
    parts: list[Term]
    if x.dtype.kind == "c":
        parts = [complex_part(low, x, 0), complex_part(low, x, 1)]
    else:
        parts = [terms.to_stored(low, low.term(x), x, x.size), terms.filled(low, 0.0, y.size)]
    low.define(y, apply(plain_steps.complex_of, *parts, dtype=carrier(y)))
