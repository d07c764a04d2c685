"""Moving products out of loops.

A decoder's attention multiplies the same keys in every turn, which is here done once. A recurrent layer
multiplies one row of its input in each turn, and so reads all the weights for each row. Here one product
takes every row.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from atoll.graph import Graph, Node, Tensor
from atoll.graph.graph import live
from atoll.passes.rewrites import alike
from atoll.passes.simplifier import blank

# Each format's product, and its way to pick a row. This pass meets them before they have shapes.
_PICKS = {"FULLY_CONNECTED": "GATHER", "onnx.MatMul": "onnx.Gather"}
_PRODUCTS = {*_PICKS, "BATCH_MATMUL", "CONV_2D", "onnx.Gemm", "onnx.Conv"}
# What may lead up to one. No value makes these fail, which matters if the loop has no turns.
_HARMLESS = {"DEQUANTIZE", "TRANSPOSE", "onnx.Identity", "onnx.Transpose", "onnx.Unsqueeze"}


def hoist_products(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        condition, body = (node.attributes.get(f"{role}_subgraph") for role in ("cond", "body"))
        if node.operator == "WHILE" and isinstance(condition, Graph) and isinstance(body, Graph):
            yield from _hoisted(node, condition, body)
        else:
            yield node


def _hoisted(loop: Node, condition: Graph, body: Graph) -> Iterator[Node]:
    kept = zip(body.inputs, body.outputs, loop.inputs, strict=False)
    outer = {before: given for before, after, given in kept if before is after and given}
    makers, early, nodes, products = body.producers(), [], [], {}
    for node in body.nodes:
        given = [each and outer.get(each, each) for each in node.inputs]
        pick = makers.get(node.operands[0]) if node.operands else None
        rows = outer.get(pick.input(0)) if pick and _takes_a_row(node, pick, given[1:]) else None
        if _is_steady(node, outer):
            outer[node.output] = whole = _unnumbered(node.output)
            early.append(replace(node, inputs=given, outputs=[whole], origins=loop.origins))
            if node.operator in _PRODUCTS:
                products[node.output] = whole
                continue
        # A table of constants, or one that is read at computed places, may have far more rows than are used.
        elif pick and rows and rows.data is None and all(each in body.inputs for each in pick.operands):
            settings = node.attributes | ({"keep_num_dims": True} if pick.operator == "GATHER" else {})
            whole, parameter = _unnumbered(node.output), _unnumbered(node.output)
            early.append(Node(node.operator, [rows, *given[1:]], [whole], settings, loop.origins))
            products[parameter] = whole
            node = replace(pick, inputs=[parameter, pick.input(1)], outputs=node.outputs)
        nodes.append(node)
    if products:
        yield from live(early, list(products.values()))
        condition = Graph([*condition.inputs, *map(blank, products)], condition.outputs, condition.nodes)
        body = Graph([*body.inputs, *products], [*body.outputs, *products], nodes)
        inputs, outputs = [*loop.inputs, *products.values()], [*loop.outputs, *map(_unnumbered, products)]
        settings = loop.attributes | {"cond_subgraph": condition, "body_subgraph": body}
        loop = replace(loop, inputs=inputs, outputs=outputs, attributes=settings)
    yield loop


def _unnumbered(tensor: Tensor) -> Tensor:
    return replace(blank(tensor), index=None)


def _is_steady(node: Node, outer: dict[Tensor, Tensor]) -> bool:
    """Whether it gives the same in every turn, and may do so before the first."""

    def stays(tensor: Tensor) -> bool:
        if tensor in outer:  # It is the body that says what the stored values mean.
            return tensor.quantization == outer[tensor].quantization
        return tensor.data is not None and not tensor.variable

    named = node.operator in _PRODUCTS or node.operator in _HARMLESS
    return named and len(node.outputs) == 1 and all(map(stays, node.operands))


def _takes_a_row(product: Node, pick: Node, weights: list[Tensor | None]) -> bool:
    if _PICKS.get(product.operator) != pick.operator or len(pick.operands) != 2 or len(product.outputs) != 1:
        return False
    if not weights or not weights[0] or any(each and each.data is None for each in weights):
        return False
    (rows, index), matrix = pick.operands, weights[0]
    if pick.attributes.get("axis") or pick.attributes.get("batch_dims") or matrix.rank != 2:
        return False
    # A fully connected layer may flatten its input, which must then be a matrix already.
    flat = rows.rank == 3 and rows.shape[2] == matrix.shape[1] and not index.rank and alike(rows, pick.output)
    return flat or product.operator != "FULLY_CONNECTED"
