"""Sizes that a model works out in floats and then rounds, as PyTorch writes `math.ceil(length / 2)`."""

from __future__ import annotations

from collections.abc import Callable

from atoll.graph import Node, Tensor
from atoll.graph.sizes import Size
from atoll.passes.bounding.scope import Scope

ROUNDINGS = ("CEIL", "FLOOR", "CAST")
# Below this numerator, float32's error after a quotient and two sums is too small to reach a whole number.
_SAFE, _SUMS = 2**22, 2

Whole = Callable[[Tensor], Size | None]
Fraction = tuple[Size, int]


def rounded(scope: Scope, node: Node, whole: Whole) -> Size | None:
    """The one value that a node rounds, if it is sure to be that of exact arithmetic."""
    if node.operator == "CAST" and node.output.dtype.kind != "i":
        return None
    if (found := _fraction(scope, node.input(0), whole, _SUMS)) is None:
        return None
    above, below = found
    if node.operator == "CAST":  # It rounds towards zero.
        if scope.shared.usual(above) < 0:
            return None
        scope.at_least(above)
    return (above + (below - 1) * (node.operator == "CEIL")) // below


def _fraction(scope: Scope, tensor: Tensor, whole: Whole, sums: int) -> Fraction | None:
    node, found = scope.makers.get(tensor), None
    if node is None or tensor.size != 1 or tensor.dtype.kind != "f" or tensor.dtype.itemsize < 4:
        return None
    if len(node.operands) != 2 or node.attributes.get("fused_activation_function", "NONE") != "NONE":
        return None
    name, (first, second) = node.operator, node.operands
    if name in ("ADD", "MUL") and first.data is not None:
        first, second = second, first
    if second.data is None or not abs(constant := float(second.data.item())) < _SAFE:
        return None
    above, below = constant.as_integer_ratio()
    if name in ("MUL", "DIV") and (size := whole(first)) is not None and above > 0:
        found = (size * above, below) if name == "MUL" else (size * below, above)
    elif name in ("ADD", "SUB") and sums and (inner := _fraction(scope, first, whole, sums - 1)):
        found = inner[0] * below + inner[1] * (above if name == "ADD" else -above), inner[1] * below
    return found if found and max(*map(abs, found[0].bounds), found[1]) < _SAFE else None
