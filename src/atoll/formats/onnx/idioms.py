"""Operators that a file writes out as several, where the one is more exact."""

from __future__ import annotations

from atoll.graph import Node

_LOG_SOFTMAX = [f"onnx.{name}" for name in ("ReduceMax", "Sub", "Exp", "ReduceSum", "Log", "Sub")]


def gather_log_softmax(nodes: list[Node]) -> None:
    """If the last nodes spell it. Their sum would round the smallest logarithms to zero."""
    if [node.operator for node in nodes[-6:]] != _LOG_SOFTMAX:
        return
    greatest, below, powers, total, logarithm, result = nodes[-6:]
    axis = _kept_axis(greatest)
    reads = [below.inputs, powers.inputs, total.inputs[:1], logarithm.inputs, result.inputs]
    chain = [
        [*greatest.inputs[:1], greatest.output],
        [below.output],
        [powers.output],
        [total.output],
        [below.output, logarithm.output],
    ]
    if axis is not None and axis == _kept_axis(total) and list(map(list, reads)) == chain:
        nodes[-1] = Node("onnx.LogSoftmax", greatest.inputs[:1], result.outputs, {"axis": axis})


def _kept_axis(reduction: Node) -> int | None:
    axes = reduction.operands[-1].data if len(reduction.operands) == 2 else None
    single = axes is not None and axes.size == 1 and axes.dtype.kind == "i"
    return axes.item() if axes is not None and single and reduction.attributes.get("keepdims", 1) else None
