"""Operators that a file writes out as several, where the one is more exact or takes more."""

from __future__ import annotations

from atoll.graph import Node, Tensor

_LOG_SOFTMAX = [f"onnx.{name}" for name in ("ReduceMax", "Sub", "Exp", "ReduceSum", "Log", "Sub")]


class Idioms:
    def __init__(self) -> None:
        self._splits: dict[Tensor, Node] = {}
        self._reshapes: dict[Tensor, Node] = {}

    def note(self, nodes: list[Node]) -> None:
        """The last node is new, and is replaced if it ends an idiom. The others are left for dead."""
        last = nodes[-1]
        if last.operator == "onnx.SplitToSequence" and len(last.operands) == 2:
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
