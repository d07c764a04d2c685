"""Which function gives each operator's meaning at live sizes. An operator with none needs fixed sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from atoll import operators
from atoll.graph import Graph, Node, Tensor
from atoll.graph.sizes import Size
from atoll.operators import require
from atoll.operators.registry import describe
from atoll.passes.bounding.arithmetic import follow
from atoll.passes.bounding.padded import Padded
from atoll.passes.bounding.scope import Scope, Untaught
from atoll.passes.simplifier import blank

# It is given a node of the graph with varying shapes, and a value for each of its inputs that is there.
Teaching = Callable[..., "Padded | Sequence[Padded]"]
Function = TypeVar("Function", bound=Teaching)

# These say how values are computed, never where they lie.
_NUMERIC = frozenset(("fused_activation_function", "asymmetric_quantize_inputs"))


class Lesson(NamedTuple):
    apply: Teaching
    knows: frozenset[str] | None  # The attributes that it allows for. None is all.


_LESSONS: dict[str | type, Lesson] = {}


def teaches(*keys: str | type, knows: str | None = "") -> Callable[[Function], Function]:
    """Register a rule. It is not used where a node sets an attribute beside those that it `knows`."""

    def register(function: Function) -> Function:
        known = None if knows is None else _NUMERIC.union(knows.split())
        _LESSONS.update(dict.fromkeys(keys, Lesson(function, known)))
        return function

    return register


def fixed(*sizes: Size) -> list[int]:
    if any(size.symbols for size in sizes):
        raise Untaught(*sizes)
    return [size.full for size in sizes]


def integers(x: Padded) -> list[int]:
    """The values of a parameter that must be constant."""
    if x.tensor.data is None or x.live:
        raise Untaught
    return [int(value) for value in x.tensor.data.flat]


def in_rows(count: int, *lists: list[Size]) -> list[tuple[Size, ...]]:
    require(all(len(each) == count for each in lists), f"each list must hold {count} values")
    return list(zip(*lists, strict=True))


def call(scope: Scope, graph: Graph, arguments: Sequence[Padded]) -> list[Padded]:
    """Add a graph's nodes to a scope, and give its outputs."""
    values: dict[Tensor, Padded] = dict(zip(graph.inputs, arguments, strict=True))
    for node in graph.nodes:
        given = [values.get(tensor) or Padded.whole(tensor) for tensor in node.operands]
        scope.origins = node.origins
        try:
            values.update(zip(node.outputs, results_of(scope, node, given), strict=True))
        except Untaught as error:
            error.symbols = error.symbols or error.symbols.union(*(x.symbols for x in given))
            error.where = error.where or describe(node)
            raise
    return [values.get(tensor) or Padded.whole(tensor) for tensor in graph.outputs]


def inputs_of(node: Node, given: Sequence[object]) -> list[object]:
    """Values for the inputs that are there, with None for those that were left out."""
    values = iter(given)
    return [None if tensor is None else next(values) for tensor in node.inputs]


def results_of(scope: Scope, node: Node, given: list[Padded]) -> Sequence[Padded]:
    if not any(x.live for x in given) and (plain := _unchanged(scope, node, given)) is not None:
        return plain
    operator = operators.lookup(node.operator)
    keys: tuple[str | type, ...] = (node.operator, *type(operator).__mro__)
    lesson = next((_LESSONS[key] for key in keys if key in _LESSONS), None)
    changed = {name for name, value in operator.defaults.items() if node.attributes[name] != value}
    if lesson is None or (lesson.knows is not None and changed - lesson.knows):
        raise Untaught
    results = lesson.apply(scope, node, *given)
    return [results] if isinstance(results, Padded) else results


def _unchanged(scope: Scope, node: Node, given: list[Padded]) -> list[Padded] | None:
    """The node as it is, if its results have fixed shapes."""
    if any(tensor.dynamic for graph in node.subgraphs for tensor in graph.tensors()):
        return None
    tensors = iter(x.tensor for x in given)
    inputs = [None if tensor is None else next(tensors) for tensor in node.inputs]
    outputs = [blank(tensor) for tensor in node.outputs]
    copy = Node(node.operator, inputs, outputs, dict(node.attributes), node.origins, node.derived)
    operators.infer(copy)
    if any(tensor.dynamic for tensor in outputs):
        return None
    return [Padded.whole(follow(scope, copy, tensor)) for tensor in scope.add(copy)]
