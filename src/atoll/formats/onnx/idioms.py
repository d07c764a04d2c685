"""Operators that a file writes out as several, where the one is more exact or takes more."""

from __future__ import annotations

import numpy as np

from atoll.graph import Node, Tensor

_LOG_SOFTMAX = [f"onnx.{name}" for name in ("ReduceMax", "Sub", "Exp", "ReduceSum", "Log", "Sub")]
_ASSIGNMENT = [(f"onnx.{name}", 2) for name in ("Unsqueeze", "Add", "Squeeze")]


class Idioms:
    def __init__(self) -> None:
        self._splits: dict[Tensor, Node] = {}
        self._reshapes: dict[Tensor, Node] = {}
        self._fills: dict[Tensor, np.ndarray] = {}

    def note(self, nodes: list[Node]) -> None:
        """The last node is new, and is replaced if it ends an idiom. The others are left for dead."""
        last = nodes[-1]
        if last.operator == "onnx.ConstantOfShape" and len(last.operands) == 2:
            if (value := last.input(1).data) is not None and value.dtype.kind == "i" and value.size == 1:
                self._fills[last.output] = value.reshape(())
        elif last.operator == "onnx.SplitToSequence" and len(last.operands) == 2:
            if (size := self._fills.get(last.input(1))) and size > 0:  # It serves for any number of parts.
                last.inputs[1] = Tensor("constant", (), size.dtype, data=size)
            self._splits[last.output] = last
        elif last.operator == "onnx.SequenceAt" and len(last.operands) == 2:
            rows, position = last.operands
            if (split := self._splits.get(rows)) and position.data is not None:
                nodes[-1] = Node(
                    "onnx.SplitPart", [position, *split.inputs], last.outputs, {**split.attributes}
                )
        elif last.operator == "onnx.Reshape" and len(last.operands) == 2:
            self._reshapes[last.output] = last
        elif last.operator == "onnx.InstanceNormalization" and (reshape := self._reshapes.get(last.input(0))):
            inputs, attributes = (
                [*reshape.inputs, *last.inputs[1:]],
                {**reshape.attributes, **last.attributes},
            )
            nodes[-1] = Node("onnx.ReshapedInstanceNormalization", inputs, last.outputs, attributes)
        elif last.operator == "onnx.Sub":
            _gather_log_softmax(nodes)
        elif last.operator == "onnx.Squeeze":
            _gather_assignment(nodes)


def _gather_assignment(nodes: list[Node]) -> None:
    """Paddle hands a value on by adding zero to it, under one more axis. A loop must see that it stays."""
    if [(node.operator, len(node.operands)) for node in nodes[-3:]] != _ASSIGNMENT:
        return
    wider, added, narrower = nodes[-3:]
    there, zero, back = (node.input(1).data for node in nodes[-3:])
    if there is None or zero is None or back is None or not there.size or not np.array_equal(there, back):
        return
    chained = (added.input(0), narrower.input(0)) == (wider.output, added.output)
    if chained and zero.shape in ((), (1,)) and not zero.any():
        nodes[-1] = Node("onnx.Identity", wider.inputs[:1], narrower.outputs)


def _gather_log_softmax(nodes: list[Node]) -> None:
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
