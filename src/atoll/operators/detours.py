"""What any operator may be asked, and none has code for: float16 activations, and a fused TANH.

Such a node is checked, expanded and evaluated as a plain one with other nodes around it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from atoll.graph import Node, Quantization, Tensor
from atoll.operators.definition import Activated, Operator

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_BEFORE_TANH = Quantization.single(2**-12)  # As int16 it reaches 8, where tanh is 1 to six places.


def detour(operator: Operator, node: Node) -> list[Node] | None:
    """The nodes that stand for this one, not yet inferred. None if its operator does all itself."""
    if _computes_in_halves(operator, node):
        return _in_float32(node)
    if isinstance(operator, Activated) and operator.activation == "TANH":
        return _then_tanh(operator, node)
    return None


def _computes_in_halves(operator: Operator, node: Node) -> bool:
    tensors = (*node.operands, *node.outputs)
    if not any(tensor.dtype == _HALF for tensor in tensors) or not operator.computes_floats:
        return False
    return all(
        tensor.dtype == _HALF for tensor in tensors if tensor.data is None and tensor.dtype.kind == "f"
    )


def _in_float32(node: Node) -> list[Node]:
    """So sums lose nothing on their way, and each result is rounded once."""
    wide = {
        tensor: Tensor(tensor.name, tensor.shape, _SINGLE)
        for tensor in (*node.operands, *node.outputs)
        if tensor.dtype == _HALF
    }
    for tensor in wide:
        if tensor.data is not None and tensor.size == 1:  # It may be a parameter, which must stay a constant.
            wide[tensor].data = tensor.data.astype(_SINGLE)
    cast = [each for each in dict.fromkeys(node.operands) if each in wide and wide[each].data is None]
    inputs = [tensor and wide.get(tensor, tensor) for tensor in node.inputs]
    outputs = [wide.get(tensor, tensor) for tensor in node.outputs]
    return [
        *(_step(node, "CAST", each, wide[each]) for each in cast),
        replace(node, inputs=inputs, outputs=outputs, derived=True),
        *(_step(node, "CAST", wide[each], each) for each in node.outputs if each in wide),
    ]


def _then_tanh(operator: Operator, node: Node) -> list[Node]:
    y, x = node.output, node.input(operator.typed_like)
    before = Tensor(y.name, y.shape, y.dtype)
    if y.quantized and operator.keeps_range:  # A pool, whose results are stored as its input is.
        before.quantization = x.quantization
    elif y.quantized and y.dtype.itemsize <= 2:
        before.dtype, before.quantization = np.dtype(np.int16), _BEFORE_TANH
    attributes = node.attributes | {"fused_activation_function": "NONE"}
    return [
        replace(node, outputs=[before], attributes=attributes, derived=True),
        _step(node, "TANH", before, y),
    ]


def _step(node: Node, operator: str, x: Tensor, y: Tensor) -> Node:
    return Node(operator, [x], [y], {}, node.origins, derived=True)
