"""Moving work from the nodes around a product into its constants. Integers keep their bits."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from atoll.graph import Graph, Node, Tensor
from atoll.graph.graph import live
from atoll.operators import Composer, is_static, lookup, operator_of
from atoll.operators.checks import values
from atoll.operators.convolutions import Conv2D
from atoll.operators.products import Product
from atoll.passes.rewrites import alike, in_place_of

_AFFINE = ("ADD", "SUB", "MUL", "DIV")


def absorb_into_products(graph: Graph) -> list[Node]:
    uses = Counter((*graph.outputs, *(tensor for node in graph.nodes for tensor in node.operands)))
    private: dict[
        Tensor, Node
    ] = {}  # The nodes that exist only for one reader, which may therefore replace them.
    nodes: list[Node] = []
    for node in graph.nodes:
        add = Composer(node)
        if node.operator in _AFFINE and node.output.dtype == np.float32:
            _scale_and_shift(add, node, private, uses)
        elif takes_any_order(node) and uses[node.input(1)] == 1:
            _reorder_columns(add, node, private)
        elif node.operator in ("CONV_2D", "DEPTHWISE_CONV_2D") and is_static(node):
            _drop_idle_taps(add, node, private)
        for each in add.nodes or [node]:
            nodes.append(each)
            if len(each.outputs) == 1 and uses[each.output] <= 1 and is_static(each):
                private[each.output] = each
    return live(nodes, graph.outputs)


def takes_any_order(node: Node) -> bool:
    """Whether it could take the elements of each row in any order, given other weights."""
    return node.operator == "FULLY_CONNECTED" and node.input(1).data is not None and not node.input(1).blocks


def _unshaped(tensor: Tensor, private: dict[Tensor, Node]) -> Node | None:
    """The node that made a tensor's values, with at most one reshape since."""
    node = private.get(tensor)
    if node is not None and node.operator in ("RESHAPE", "SQUEEZE") and alike(node.input(0), tensor):
        return private.get(node.input(0))
    return node


def _scale_and_shift(add: Composer, node: Node, private: dict[Tensor, Node], uses: Counter[Tensor]) -> None:
    """A bias or a batch normalisation after a float product."""
    y, constant = node.operands if node.input(0).data is None else node.operands[::-1]
    product = _unshaped(y, private)
    if constant.data is None or product is None or not isinstance(lookup(product.operator), Product):
        return
    operator, channels = operator_of(product, Product), product.output.shape[-1]
    x, w, bias = operator.operands(product)
    by_channel = constant.size == 1 or constant.shape[-1] == constant.size == channels == y.shape[-1]
    reversed_order = y is node.input(1) and node.operator in ("SUB", "DIV")
    if not by_channel or reversed_order or y.size != node.output.size or operator.activation != "NONE":
        return
    if product.operator == "BATCH_MATMUL" or x.dtype != np.float32 or w.dtype != np.float32 or w.data is None:
        return
    offsets = np.zeros(channels, np.float32) if bias is None else bias.data
    if offsets is None:
        return
    combine = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide}[node.operator]
    numbers, inputs = constant.data.ravel(), [*product.inputs, None][: operator.positions[2] + 1]
    with np.errstate(all="ignore"):
        changed = {2: combine(offsets.ravel(), numbers)}
        if node.operator in ("MUL", "DIV"):
            # Weights that others share, or that fit half floats, would take more memory than the step costs.
            if uses[w] > 1 or np.array_equal(w.data.astype(np.float16), w.data):
                return
            changed[1] = combine(
                w.data, numbers.reshape(-1, *[1] * (w.rank - 1 - operator.channel_axis(product)))
            )
    if not all(np.isfinite(each).all() for each in changed.values()):
        return
    for place, data in changed.items():
        inputs[operator.positions[place]] = replace(
            add.constant(data), name=w.name if place == 1 else constant.name
        )
    settings = product.attributes | {"fused_activation_function": operator_of(node).activation}
    direct = product.output.shape == node.output.shape
    [result] = add.several(
        product.operator,
        *inputs,
        outputs=[node.output if direct else in_place_of(add.like(y), node.output)],
        **settings,
    )
    add.nodes[0].origins = (*product.origins, *node.origins)
    if not direct:
        add("RESHAPE", result, list(node.output.shape), out=node.output)


def _reorder_columns(add: Composer, node: Node, private: dict[Tensor, Node]) -> None:
    """An image that was turned only to be flattened for a fully connected layer."""
    x, w, transpose = node.input(0), node.input(1), _unshaped(node.input(0), private)
    if (
        transpose is None
        or transpose.operator != "TRANSPOSE"
        or not alike(transpose.input(0), transpose.output)
    ):
        return
    shape, order = (
        transpose.output.shape,
        [axis % transpose.output.rank for axis in values(transpose.input(1))],
    )
    kept = next((axis for axis, source in enumerate(order) if axis != source), len(order))
    block = int(np.prod(shape[kept:]))  # The transpose moves elements only within blocks of so many.
    if w.shape[1] % block:
        return
    columns = np.asarray(w.data).reshape(-1, *shape[kept:]).transpose(0, *np.argsort(order[kept:]) + 1)
    weights = replace(w, data=np.ascontiguousarray(columns).reshape(w.shape))
    add.again(
        node, add("RESHAPE", transpose.input(0), list(x.shape)), weights, *node.inputs[2:], out=node.output
    )


def _drop_idle_taps(add: Composer, node: Node, private: dict[Tensor, Node]) -> None:
    """On a short input, the outer taps of a filter meet nothing but padding."""
    x, w, pad = node.input(0), node.input(1), private.get(node.input(0))
    around = np.zeros((4, 2), int)
    if pad is not None and pad.operator == "PAD" and pad.optional(2) is None and alike(pad.input(0), x):
        around = np.reshape(values(pad.input(1)), (4, 2))
        x = pad.input(0)
    kept, margins, reaches = [slice(None)], [(0, 0)], []
    for axis, (before, _), size in zip(
        operator_of(node, Conv2D).axes(node), around[1:3], x.shape[1:3], strict=True
    ):
        before += axis.before
        travel = (axis.outputs - 1) * axis.stride
        first = min(-(min(travel - before, 0) // axis.dilation), before // axis.dilation, axis.taps - 1)
        last = max(min((before + size - 1) // axis.dilation, axis.taps - 1), first)
        kept.append(slice(first, last + 1))
        reaches.append(travel + (last - first) * axis.dilation + 1)
        margins.append(
            (before - first * axis.dilation, max(travel + last * axis.dilation + 1 - before - size, 0))
        )
    if w.data is None or around[[0, 3]].any() or not 0 < w.data[tuple(kept)].size < w.size:
        return
    if not np.isfinite(w.data).all() or not x.size:
        return
    data = np.ascontiguousarray(w.data[tuple(kept)])
    padded = add("PAD", x, np.array([*margins, (0, 0)], np.int32)) if np.any(margins) else x
    strides = operator_of(node, Conv2D).strides()
    if (np.subtract(padded.shape[1:3], reaches) >= strides).any():  # Fewer taps fit in more places.
        if w.quantized != x.quantized:  # All of the image counts in the range by which it is quantized.
            return add.nodes.clear()
        padded = add("SLICE", padded, [0] * 4, [x.shape[0], *reaches, x.shape[3]])
    weights, settings = replace(w, shape=data.shape, data=data), node.attributes | {"padding": "VALID"}
    add(node.operator, padded, weights, *node.inputs[2:], out=node.output, **settings)
