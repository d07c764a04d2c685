"""Converters set one row of a loop's tensor array by cutting the array in two and joining it again.

That copies the whole array at each turn, through tensors whose size depends on the turn.
"""

from __future__ import annotations

import numpy as np

from atoll.graph import Node, Tensor
from atoll.operators import Composer, operator_of

Producers = dict[Tensor, Node]


def set_row(node: Node, producers: Producers, add: Composer) -> Tensor | None:
    """For the join of x[:i], a row and x[i + 1 :], where i is known only at run time."""
    if node.operator != "CONCATENATION" or len(node.inputs) != 3 or node.attributes.get("axis") != 0:
        return None
    before, row, after = producers.get(node.input(0)), node.input(1), producers.get(node.input(2))
    if not (before and after and before.operator == after.operator == "SLICE"):
        return None
    x = before.input(0)
    forms = {(t.dtype, t.quantization) for t in (x, *node.operands, node.output)}
    if (
        x is not after.input(0)
        or x.dynamic
        or row.dynamic
        or row.shape != (1, *x.shape[1:])
        or len(forms) > 1
    ):
        return None
    whole = _all(before.input(1), 0) and _all(after.input(2), -1) and operator_of(node).activation == "NONE"
    stop, start = _first(before.input(2), -1, producers), _first(after.input(1), 0, producers)
    if not (whole and stop and start):
        return None
    (index, offset), following = _counted(stop, producers), _counted(start, producers)
    if following != (index, offset + 1):
        return None
    return add("SCATTER_INTO", x, add("RESHAPE", stop, [1, 1]), row)


def _all(tensor: Tensor, value: int) -> bool:
    return tensor.data is not None and bool(np.all(tensor.data == value))


def _first(vector: Tensor, others: int, producers: Producers) -> Tensor | None:
    """What gives a vector's first element, if the others are all this constant."""
    if vector.dynamic or vector.size == 1:
        return None if vector.dynamic else vector
    join = producers.get(vector)
    if join and join.operator in ("CONCATENATION", "PACK") and operator_of(join).activation == "NONE":
        first, *rest = join.operands
        return first if first.size == 1 and all(_all(tensor, others) for tensor in rest) else None
    return None


def _counted(number: Tensor, producers: Producers) -> tuple[Tensor, int]:
    """A single integer as another plus a constant."""
    offset = 0
    while (node := producers.get(number)) and operator_of(node).activation == "NONE":
        added = node.input(1).data if node.operator == "ADD" and not number.quantized else None
        if added is None and node.operator not in ("RESHAPE", "EXPAND_DIMS", "SQUEEZE"):
            break
        number, offset = node.input(0), offset + (0 if added is None else added.item())
    return number, offset
