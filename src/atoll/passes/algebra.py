"""Rewrites that give float products, and the steps around them, fewer values. Only rounding changes.

Devices that fuse ask for these themselves, so that `reference` still computes what the model says.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from atoll.graph import Graph, Node, Tensor
from atoll.operators import operator_of
from atoll.operators.assemblies import Concatenation
from atoll.operators.compose import Composer
from atoll.passes.rewrites import in_place_of

_RESIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")


def multiply_fewer_values(graph: Graph) -> Graph:
    consumers, returned = graph.consumers(), set(graph.outputs)
    # The nodes that exist only for one reader, which may therefore replace them.
    private = {
        t: node for t, node in graph.producers().items() if len(consumers[t]) == 1 and t not in returned
    }
    nodes: dict[Node, None] = {}
    for node in graph.nodes:
        add, before = Composer(node), private.get(node.input(0)) if _is_pointwise(node) else None
        replaced = before and (
            _before_enlarging(add, node, before) or _once_an_image(add, node, before, private)
        )
        if node.operator == "BATCH_MATMUL" and node.input(1) in private:
            replaced = _scale_the_smaller(add, node, private[node.input(1)])
        for old in replaced or ():
            nodes.pop(old, None)
        for new in add.nodes if replaced else ():
            new.origins = (*(origin for old in replaced or () for origin in old.origins), *node.origins)
        nodes.update(dict.fromkeys(add.nodes if replaced else [node]))
    return replace(graph, nodes=list(nodes))


def _scale_the_smaller(add: Composer, node: Node, scaling: Node) -> list[Node]:
    """Exporters scale attention's keys, though one token's query would do."""
    x, plain = node.input(0), all(t.dtype == np.float32 for t in (*node.operands, *scaling.operands))
    if scaling.operator != "MUL" or operator_of(scaling).activation != "NONE" or not plain:
        return []
    w, factor = sorted(scaling.operands, key=lambda tensor: tensor.size == 1)
    if factor.data is None or factor.size > 1 or w.shape != scaling.output.shape or 2 * x.size > w.size:
        return []
    if not 2.0**-16 < abs(factor.data.item()) <= 1:  # Or the other side might overflow, or vanish.
        return []
    add.again(
        node, add("MUL", x, factor.data.reshape(()), out=in_place_of(add.like(x), x)), w, out=node.output
    )
    return [scaling]


def _is_pointwise(node: Node) -> bool:
    if node.operator != "CONV_2D" or any(tensor.dtype != np.float32 for tensor in node.operands):
        return False
    x, w = node.input(0), node.input(1)
    return w.data is not None and w.shape[1:] == (1, 1, x.shape[3]) and node.output.shape[:3] == x.shape[:3]


def _finish(add: Composer, node: Node, result: Tensor) -> None:
    if (activation := operator_of(node).activation) == "NONE":
        add("RESHAPE", result, list(result.shape), out=node.output)
    else:
        add(activation, result, out=node.output)


def _before_enlarging(add: Composer, node: Node, resize: Node) -> list[Node]:
    """Interpolation is linear and its weights sum to 1, so it can come after the convolution and its bias."""
    if resize.operator not in _RESIZES or resize.input(0).size * 2 > resize.output.size:
        return []
    small = add("CONV_2D", resize.input(0), *node.inputs[1:])
    _finish(add, node, add.again(resize, small, *resize.inputs[1:]))
    return [resize]


def _once_an_image(add: Composer, node: Node, join: Node, private: dict[Tensor, Node]) -> list[Node]:
    """Where one of two joined tensors is a single pixel spread over the image, it adds one row of sums."""
    if (
        join.operator != "CONCATENATION"
        or len(join.inputs) != 2
        or operator_of(join, Concatenation).axis % 4 != 3
    ):
        return []
    matrices = np.split(np.asarray(node.input(1).data), [join.input(0).shape[3]], axis=3)
    for place in range(2):
        spread = private.get(join.input(place))
        if spread and spread.operator in _RESIZES and spread.input(0).shape[1:3] == (1, 1):
            row = add("CONV_2D", spread.input(0), matrices[place], *node.inputs[2:])
            _finish(add, node, add("ADD", add("CONV_2D", join.input(1 - place), matrices[1 - place]), row))
            return [spread, join]
    return []
