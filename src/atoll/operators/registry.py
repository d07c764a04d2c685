"""The table of operators, and the calls that apply an operator's definition to a node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from typing import TypeVar, overload

import numpy as np

from atoll.errors import InputError, ModelError
from atoll.graph import Node, Shape, Tensor
from atoll.graph.limits import MAX_WORK, check_shape
from atoll.operators import attributes
from atoll.operators.definition import Kind, Operator, require
from atoll.operators.detours import detour

OPERATORS: dict[str, Operator] = {}

_COMMON_HINTS = ("custom_options", "intermediates")  # A file may give these to any node.
_DYNAMIC = attrgetter("dynamic")

Definition = TypeVar("Definition", bound=type[Operator])


def register(definition: Definition) -> Definition:
    """A class decorator that makes an operator known by its `name`."""
    OPERATORS[definition.name] = definition()
    return definition


def lookup(name: str) -> Operator:
    if name not in OPERATORS:
        raise ModelError(f"atoll has no operator {name!r}")
    return OPERATORS[name]


@overload
def operator_of(node: Node) -> Operator: ...
@overload
def operator_of(node: Node, kind: type[Kind]) -> Kind: ...
def operator_of(node: Node, kind: type[Operator] = Operator) -> Operator:
    """A node's operator with its attributes, which must have been checked. It is known to be of this kind."""
    operator = lookup(node.operator)
    assert isinstance(operator, kind), f"{node.operator} is no {kind.__name__}"
    return operator.having(node.attributes)


def check_attributes(node: Node) -> Operator:
    """Give each attribute its declared type, or else its default, and refuse any that is unknown."""
    operator = lookup(node.operator)
    values = dict(operator.defaults)
    for name, value in node.attributes.items():
        if name in operator.defaults:
            values[name] = values[name] if value is None else attributes.checked(type(operator), name, value)
        elif name in operator.hints or name in _COMMON_HINTS:
            values[name] = value
        elif value is not None:
            known = ", ".join((*operator.defaults, *operator.hints)) or "none"
            raise ModelError(f"{node.operator} has no attribute {name!r:.80}; it has {known}")
    node.attributes = values
    return operator.having(values)


def infer(node: Node) -> None:
    """Fill in the node's default attributes, check it, and set its outputs' shapes."""
    lookup(node.operator)
    try:
        operator = check_attributes(node)
        _check_counts(operator, node)
    except ModelError as error:
        raise type(error)(f"{describe(node)}: {error}") from None
    if _inferred_detour(operator, node) is None:
        _infer_shapes(operator, node)


def _inferred_detour(operator: Operator, node: Node) -> list[Node] | None:
    parts = detour(operator, node)
    for part in parts or ():
        infer(part)
    return parts


def _infer_shapes(operator: Operator, node: Node) -> None:
    try:
        shapes: Sequence[Shape | None] = [None] * len(node.outputs)
        if operator.accepts_dynamic or not any(tensor.dynamic for tensor in node.operands):
            shapes = operator.infer(node)
        require(len(shapes) == len(node.outputs), f"needs {len(shapes)} outputs, not {len(node.outputs)}")
        for tensor, shape in zip(node.outputs, shapes, strict=True):
            tensor.dynamic = shape is None
            if shape is not None:
                shape = tuple(map(int, shape))
                _check_result(shape, tensor.dtype.itemsize)
                tensor.shape = shape
        if not _is_dynamic(node) and operator.work(node) > MAX_WORK:
            raise ModelError(f"needs more than the limit of {MAX_WORK:,} operations")
    except ModelError as error:
        raise type(error)(f"{describe(node)}: {error}") from None


@lru_cache(maxsize=1024)
def _check_result(shape: Shape, itemsize: int) -> None:
    check_shape(f"a result of {list(shape[:16])}", shape, itemsize)


def expand(node: Node) -> list[Node] | None:
    """Simpler nodes, already inferred, that take the place of an inferred node; None if it stays whole."""
    operator = operator_of(node)
    return _inferred_detour(operator, node) or (
        None if _awaits_data(operator, node) else operator.expand(node)
    )


def is_static(node: Node) -> bool:
    """Whether every shape and parameter is known before the run, as `views`, `pieces` and `axes` need."""
    return not _is_dynamic(node) and not _awaits_data(lookup(node.operator), node)


def fold(node: Node) -> list[np.ndarray] | None:
    """An inferred node's outputs, if static shapes alone settle them."""
    operator = operator_of(node)
    values = None if _is_dynamic(node) else operator.fold(node)
    return None if values is None else list(values)


def work(node: Node) -> int:
    """What an inferred node costs, in multiply-adds or else elements. Nothing is known of dynamic tensors."""
    return 0 if _is_dynamic(node) else operator_of(node).work(node)


def evaluate(node: Node, arrays: Sequence) -> list[np.ndarray]:
    """Run an inferred node in NumPy. `arrays` match `node.inputs`, and may share memory with the results."""
    operator = operator_of(node)
    if _awaits_data(operator, node):
        node = settled(node, arrays)
    if node.outputs and not operator.accepts_dynamic and not any(tensor.size for tensor in node.outputs):
        return [np.empty(tensor.shape, tensor.dtype) for tensor in node.outputs]
    parts = _inferred_detour(operator, node) or operator.expand(node)
    if parts is not None:
        values = dict(zip(node.inputs, arrays, strict=True))
        for part in parts:
            operands = [None if t is None else values.get(t, t.data) for t in part.inputs]
            values.update(zip(part.outputs, evaluate(part, operands), strict=True))
        return [np.asarray(values[tensor]) for tensor in node.outputs]
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(result, order="C") for result in operator.evaluate(node, *arrays)]
    except InputError as error:
        raise InputError(f"{describe(node)}: {error}") from None


def describe(node: Node) -> str:
    """The node as errors name it."""
    where = f"node {node.origins[0]}" if node.origins else "node"
    name = node.operator if node.operator.isidentifier() else repr(node.operator)
    return f"{where} ({name}, writing {node.output.name[:80]!r})" if node.outputs else f"{where} ({name})"


def _check_counts(operator: Operator, node: Node) -> None:
    if operator.arity is not None:
        least, most = operator.arity
        count = len(node.inputs)
        wanted = f"at least {least}" if count < least else f"at most {most}"
        require(least <= count <= most, f"takes {wanted} inputs, not {count}")
        for position in range(least):
            node.input(position)
    if operator.results is not None:
        count = len(node.outputs)
        require(count == operator.results, f"needs {operator.results} outputs, not {count}")


def _is_dynamic(node: Node) -> bool:
    return any(map(_DYNAMIC, filter(None, (*node.inputs, *node.outputs))))


def _awaits_data(operator: Operator, node: Node) -> bool:
    """Whether something that `infer` checks is known only at run time."""
    if operator.accepts_dynamic:
        return False
    parameters = (node.optional(position) for position in operator.parameters)
    return _is_dynamic(node) or any(tensor is not None and tensor.data is None for tensor in parameters)


def settled(node: Node, arrays: Sequence[np.ndarray | None]) -> Node:
    """A copy of the node, checked with this run's arrays as its constants."""
    inputs: list[Tensor | None] = [
        None
        if tensor is None or array is None
        else replace(tensor, shape=array.shape, data=array, dynamic=False)
        for tensor, array in zip(node.inputs, arrays, strict=True)
    ]
    copy = replace(node, inputs=inputs, outputs=[replace(tensor) for tensor in node.outputs])
    try:
        infer(copy)
    except ModelError as error:
        raise InputError(f"with these inputs, {error}") from None
    return copy
