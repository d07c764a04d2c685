"""If, Loop and Scan as atoll's IF and WHILE. What a subgraph reads from outside becomes an argument."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from onnx import AttributeProto, GraphProto, TensorProto

from atoll.formats.onnx.scopes import Namespace, Typed, literal
from atoll.formats.onnx.tensors import Unsupported
from atoll.graph import Graph, Node
from atoll.operators import require

# Reads a subgraph into a scope, given its inputs, and gives its outputs.
ReadGraph = Callable[[GraphProto, Namespace, Sequence[Typed]], list[Typed]]
Attributes = Mapping[str, AttributeProto]
BOOL, INT64 = TensorProto.BOOL, TensorProto.INT64


def branch(
    read: ReadGraph, scope: Namespace, inputs: list[Typed | None], attributes: Attributes
) -> list[Typed]:
    [condition] = _present(inputs[:1] or [None])
    scopes = {role: scope.inner() for role in ("then", "else")}
    results = {role: read(attributes[f"{role}_branch"].g, inner, []) for role, inner in scopes.items()}
    outer = list(dict.fromkeys(value for inner in scopes.values() for value in inner.captured))
    graphs: dict[str, object] = {
        f"{role}_subgraph": _graph(role, inner, [*map(inner.capture, outer)], results[role])
        for role, inner in scopes.items()
    }
    ports = enumerate(attributes["then_branch"].g.output)
    graphs |= {
        "lenient": True,
        "lists": tuple(at for at, port in ports if port.type.HasField("sequence_type")),
    }
    return _add(scope, "IF", [condition, *outer], results["then"], graphs)


def loop(
    read: ReadGraph, scope: Namespace, inputs: list[Typed | None], attributes: Attributes
) -> list[Typed]:
    trips, condition, *rest = [*inputs, None, None][: max(len(inputs), 2)]
    initial, body = _present(rest), scope.inner()
    first = [literal(0), scope.add("onnx.Scalar", [condition or literal(True, BOOL)]), *initial]
    carried = [value.fresh() for value in first]
    results = read(attributes["body"].g, body, carried)
    require(len(results) > len(initial), "its body has too few outputs")
    goes_on = body.add("onnx.Scalar", results[:1]) if condition else carried[1]
    after = [goes_on, *results[1 : len(initial) + 1]]
    return _repeat(scope, body, trips, first, carried, after, results[len(initial) + 1 :])


def scan(
    read: ReadGraph, scope: Namespace, inputs: list[Typed | None], attributes: Attributes
) -> list[Typed]:
    if scope.opsets["onnx"] >= 9:
        return _scan(read, scope, inputs, attributes)
    # Its first form has a batch axis, which is scanned in turn.
    if inputs and inputs[0] is not None:
        raise Unsupported("Scan with sequence_lens")
    own = {"scan_input_directions" if k == "directions" else k: v for k, v in attributes.items()}
    batch = {"body": attributes["body"], "num_scan_inputs": AttributeProto(i=len(inputs) - 1)}
    return _scan(lambda _, inner, row: _scan(read, inner, [*row], own), scope, inputs[1:], batch)


def _scan(
    read: ReadGraph, scope: Namespace, inputs: list[Typed | None], attributes: Attributes
) -> list[Typed]:
    given, body = _present(inputs), scope.inner()
    states = len(given) - attributes["num_scan_inputs"].i
    require(0 <= states < len(given), "num_scan_inputs does not fit its inputs")

    def oriented(side: str, values: list[Typed]) -> list[Typed]:
        names = f"scan_{side}_axes", f"scan_{side}_directions"
        axes, ways = (attributes[name].ints if name in attributes else [0] * len(values) for name in names)
        require(len(axes) == len(ways) == len(values), f"it needs an axis and a direction for each {side}")
        return [
            scope.add("onnx.Oriented", [value], axis=axis, backwards=way, leading=side == "input")
            for value, axis, way in zip(values, axes, ways, strict=True)
        ]

    sequences = oriented("input", given[states:])
    trips = scope.add("onnx.Shape", sequences[:1], INT64, end=1)
    first = [literal(0), literal(True, BOOL), *given[:states]]
    carried = [value.fresh() for value in first]
    elements = [body.add("onnx.Gather", [body.capture(each), carried[0]]) for each in sequences]
    results = read(attributes["body"].g, body, [*carried[2:], *elements])
    require(len(results) >= states, "its body has too few outputs")
    final = _repeat(scope, body, trips, first, carried, [carried[1], *results[:states]], results[states:])
    return [*final[:states], *oriented("output", final[states:])]


def _repeat(
    scope: Namespace,
    body: Namespace,
    trips: Typed | None,
    first: list[Typed],
    carried: list[Typed],
    after: list[Typed],
    rows: list[Typed],
) -> list[Typed]:
    """A loop that carries a counter, a condition and the states. It gives the states and the stacked rows."""
    limit = None if trips is None else body.capture(trips)
    lists = [row.fresh() for row in rows]
    longer = [body.add("onnx.Append", [*pair, carried[0]]) for pair in zip(lists, rows, strict=True)]
    # What a turn only hands on must be seen to be the same, or constant weights would seem to vary.
    copies = {node.output: node.input(0) for node in body.nodes if node.operator == "onnx.Identity"}
    after = [
        old if copies.get(new.tensor) is old.tensor else new
        for old, new in zip(carried[1:], after, strict=True)
    ]
    passed = list(body.captured.values())
    taken = [*carried, *lists, *passed]
    given = [body.add("onnx.Add", [carried[0], literal(1)]), *after, *longer, *passed]

    test, tested = scope.inner(), [value.fresh() for value in taken]
    holds = tested[1]
    if limit is not None:
        bound = tested[taken.index(limit)] if limit in taken else limit
        holds = test.add("onnx.And", [holds, test.add("onnx.Less", [tested[0], bound], BOOL)])
    graphs: dict[str, object] = {
        "cond_subgraph": _graph("cond", test, tested, [holds]),
        "body_subgraph": _graph("body", body, taken, given),
        "lists": tuple(range(len(carried), len(carried) + len(lists))),
    }
    arguments = [*first, *(literal([], row.code) for row in rows), *body.captured]
    return _add(scope, "WHILE", arguments, taken, graphs)[2 : len(carried) + len(rows)]


def _present(inputs: Sequence[Typed | None]) -> list[Typed]:
    require(None not in inputs, "an input is missing")
    return [each for each in inputs if each is not None]


def _graph(name: str, scope: Namespace, inputs: list[Typed], outputs: list[Typed]) -> Graph:
    return Graph([each.tensor for each in inputs], [each.tensor for each in outputs], scope.nodes, name)


def _add(
    scope: Namespace, operator: str, inputs: list[Typed], like: list[Typed], graphs: dict[str, object]
) -> list[Typed]:
    results = [each.fresh() for each in like]
    tensors = [each.tensor for each in results]
    scope.nodes.append(Node(operator, [each.tensor for each in inputs], tensors, graphs))
    return results


CONTROL = {"If": branch, "Loop": loop, "Scan": scan}
