"""Branches, loops and resource variables."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from atoll.errors import InputError, ModelError
from atoll.graph import Graph, Node, Shape, Tensor
from atoll.graph.tensor import RESOURCE
from atoll.operators.checks import ANY
from atoll.operators.definition import Operator, ResultType, require
from atoll.operators.interpreter import Evaluator, Nested, Watch
from atoll.operators.registry import describe, register

_EVALUATORS: WeakKeyDictionary[Graph, Evaluator] = WeakKeyDictionary()


def subgraph(node: Node, role: str) -> Graph:
    if not isinstance(graph := node.attributes.get(f"{role}_subgraph"), Graph):
        raise ModelError(f"{node.operator} has no {role} subgraph; give it a Graph as {role}_subgraph")
    return graph


def _outputs_of(node: Node, role: str) -> list[ResultType]:
    return [ResultType(tensor.dtype, tensor.quantization) for tensor in subgraph(node, role).outputs]


def check_condition(tensors: Sequence[Tensor]) -> None:
    require(
        len(tensors) == 1 and tensors[0].dtype == np.bool_ and (tensors[0].dynamic or tensors[0].size == 1),
        f"the condition must be one bool, not {list(tensors)}",
    )


def check_types(what: str, given: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
    require(len(given) == len(wanted), f"{what} must be {len(wanted)} tensors, not {len(given)}")
    for a, b in zip(given, wanted, strict=True):
        if a.dtype != b.dtype:
            require(False, f"{what} must have {b.dtype} in place of {a}")


def common_shape(*tensors: Tensor) -> Shape | None:
    """The shape that all are sure to have, if there is one."""
    same = all(not tensor.dynamic and tensor.shape == tensors[0].shape for tensor in tensors)
    return tensors[0].shape if same else None


def _call(node: Node, role: str, inputs: Sequence[np.ndarray], watch: Watch) -> list[np.ndarray]:
    graph = subgraph(node, role)
    if graph not in _EVALUATORS:
        _EVALUATORS[graph] = Evaluator(graph)
    return _EVALUATORS[graph].run(inputs, watch)


def _holds(node: Node, condition: np.ndarray) -> bool:
    if condition.size != 1:
        raise InputError(f"{describe(node)}: the condition has {condition.size} values instead of one")
    return bool(condition.item())


class _Flow(Nested):
    kinds = ANY
    accepts_dynamic = True
    foldable = False  # Its work has no bound.


@register
class If(_Flow):
    """One of two subgraphs. With a constant condition, that one is inlined."""

    name = "IF"
    then_subgraph: Graph | None = None
    else_subgraph: Graph | None = None
    # That a branch need not fit the shapes unless it is taken, and which results are lists of rows.
    hints = ("lenient", "lists")

    def result_types(self, node: Node) -> Sequence[ResultType]:
        return _outputs_of(node, "then")

    def infer(self, node: Node) -> Sequence[Shape | None]:
        check_condition([node.input(0)])
        branches = subgraph(node, "then"), subgraph(node, "else")
        for branch in branches:
            check_types("the inputs", node.operands[1:], branch.inputs)
            check_types("a branch's outputs", branch.outputs, node.outputs)
        return [common_shape(*pair) for pair in zip(*(branch.outputs for branch in branches), strict=True)]

    def run(self, node: Node, watch: Watch, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return _call(node, "then" if _holds(node, inputs[0]) else "else", inputs[1:], watch)


@register
class While(_Flow):
    """A loop. A short one whose condition does not depend on the inputs is unrolled."""

    name = "WHILE"
    cond_subgraph: Graph | None = None
    body_subgraph: Graph | None = None
    # Which values start empty and gain a row in each turn. The body can also fill them in at full length.
    hints = ("lists",)

    def result_types(self, node: Node) -> Sequence[ResultType]:
        return _outputs_of(node, "body")

    def infer(self, node: Node) -> Sequence[Shape | None]:
        condition, body = subgraph(node, "cond"), subgraph(node, "body")
        check_condition(condition.outputs)
        for tensors in (condition.inputs, body.inputs, body.outputs, node.outputs):
            check_types("the loop's values", tensors, node.operands)
        return [common_shape(*each) for each in zip(node.operands, body.inputs, body.outputs, strict=True)]

    def run(self, node: Node, watch: Watch, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        values, watch = list(inputs), watch.in_loop()
        while _holds(node, _call(node, "cond", values, watch)[0]):
            watch.check()
            values = _call(node, "body", values, watch)
        return values


class Resolved(Operator):
    """Specialising replaces it, so no device meets it. Until then its outputs keep their declared shapes."""

    kinds = ANY
    accepts_dynamic = True

    def infer(self, node: Node) -> Sequence[Shape | None]:
        return [tensor.shape for tensor in node.outputs]


@register
class VarHandle(Resolved):
    """Names a resource variable, which becomes state."""

    name = "VAR_HANDLE"
    container: str = ""
    shared_name: str = ""
    gives = (RESOURCE.name,)
    arity = (0, 0)
    results = 1


@register
class ReadVariable(Resolved):
    """A resource variable's value."""

    name = "READ_VARIABLE"
    gives = ("float32",)
    arity = (1, 1)
    results = 1


@register
class AssignVariable(Resolved):
    """Sets a resource variable."""

    name = "ASSIGN_VARIABLE"
    gives = ()
    arity = (2, 2)
    results = 0


@register
class CallOnce(Resolved):
    """Gives resource variables their first values. It runs at compile time."""

    name = "CALL_ONCE"
    init_subgraph: Graph | None = None
    gives = ()
    arity = (0, 0)
    results = 0


@register
class Composite(Resolved):
    """A named group of operators. The subgraph that defines it is inlined."""

    name = "STABLEHLO_COMPOSITE"
    decomposition_subgraph: Graph | None = None
    hints = ("name", "version", "composite_attributes", "composite_attributes_format")

    def result_types(self, node: Node) -> Sequence[ResultType]:
        return _outputs_of(node, "decomposition")
