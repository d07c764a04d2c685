"""A recurrent layer that is written as a loop multiplies one row of its input in each turn.

That reads all the weights for each row. Here one product takes every row, before the loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from atoll.graph import Graph, Node, Tensor
from atoll.passes.rewrites import alike
from atoll.passes.simplifier import blank

# Each format's product, and its way to pick a row. This pass meets them before they have shapes.
_PICKS = {"FULLY_CONNECTED": "GATHER", "onnx.MatMul": "onnx.Gather"}


def hoist_row_products(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        condition, body = (node.attributes.get(f"{role}_subgraph") for role in ("cond", "body"))
        if node.operator == "WHILE" and isinstance(condition, Graph) and isinstance(body, Graph):
            yield from _hoisted(node, condition, body)
        else:
            yield node


def _hoisted(loop: Node, condition: Graph, body: Graph) -> Iterator[Node]:
    kept = zip(body.inputs, body.outputs, loop.inputs, strict=False)
    outer = {before: given for before, after, given in kept if before is after and given}
    makers, nodes, products = body.producers(), [], {}
    for node in body.nodes:
        weights = [each and outer.get(each, each) for each in node.inputs[1:]]
        pick = makers.get(node.operands[0]) if node.operands else None
        rows = outer.get(pick.input(0)) if pick and _takes_a_row(node, pick, weights) else None
        # A table of constants, or one that is read at computed places, may have far more rows than are used.
        if pick and rows and rows.data is None and pick.input(1) in body.inputs:
            settings = node.attributes | ({"keep_num_dims": True} if pick.operator == "GATHER" else {})
            whole, parameter = (replace(blank(node.output), index=None) for _ in range(2))
            yield Node(node.operator, [rows, *weights], [whole], settings, loop.origins)
            products[parameter] = whole
            node = replace(pick, inputs=[parameter, pick.input(1)], outputs=node.outputs)
        nodes.append(node)
    if products:
        condition = Graph([*condition.inputs, *map(blank, products)], condition.outputs, condition.nodes)
        body = Graph([*body.inputs, *products], [*body.outputs, *products], nodes)
        inputs, outputs = [*loop.inputs, *products.values()], [*loop.outputs, *map(blank, products)]
        settings = loop.attributes | {"cond_subgraph": condition, "body_subgraph": body}
        loop = replace(loop, inputs=inputs, outputs=outputs, attributes=settings)
    yield loop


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
