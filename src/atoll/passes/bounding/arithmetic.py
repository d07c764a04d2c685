"""Following a model's own shape arithmetic, so that the values of small tensors are known as sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from atoll import operators
from atoll.graph import Node, Tensor
from atoll.graph.sizes import Size, as_size, larger, smaller
from atoll.operators.definition import Assembly, Selection
from atoll.operators.moves import Move
from atoll.operators.reductions import Reducer
from atoll.operators.selections import Relabel
from atoll.passes.bounding.fractions import ROUNDINGS, rounded
from atoll.passes.bounding.padded import Padded
from atoll.passes.bounding.scope import LARGEST, USUAL_ROOM, Scope, Untaught

_SMALL = 64  # Elements.
_LONGEST = 2000  # Characters of a size, which otherwise could double with each node.
# The first room for a total of counts, which saves a speech model a second compile.
_EACH_COUNT, _MOST_GUESSED, _DEEPEST = 4, 2048, 12
_EXACT_FLOAT = 2**24
_DERIVED_STEPS = 8
_EXACT: dict[str, Callable[..., Size]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "NEG": operator.neg,
    "MINIMUM": smaller,
    "MAXIMUM": larger,
    **dict.fromkeys(("CAST", "FLOOR", "CEIL", "ROUND"), as_size),
}
_QUOTIENTS = {"FLOOR_DIV": operator.floordiv, "DIV": operator.floordiv, "FLOOR_MOD": operator.mod}
_COMPARISONS = {
    "EQUAL": operator.eq,
    "NOT_EQUAL": operator.ne,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
}

Sizes = np.ndarray  # Of `Size` objects.


def array_of(sizes: Sequence[Size], shape: Sequence[int]) -> Sizes:
    array = np.empty(len(sizes), object)
    array[:] = sizes
    return array.reshape(shape)


def vector_of(scope: Scope, sizes: Sequence[Size], dtype: DTypeLike) -> Tensor:
    tensor = scope.cast(scope.op("PACK", *map(scope.scalar, sizes)), dtype)
    scope.known[tensor] = array_of(sizes, (len(sizes),))
    return tensor


def follow(scope: Scope, node: Node, tensor: Tensor) -> Tensor:
    """Learn a node's result if sizes alone settle it. One that proves fixed comes back as a constant."""
    follows = node.operator in ROUNDINGS or any(each in scope.known for each in node.operands)
    if not follows or tensor.data is not None:
        return tensor
    found = _result(scope, node, tensor, lambda each: _known(scope, each))
    if found is None:
        return tensor
    if not any(size.symbols for size in found.flat):
        data = np.array([size.full for size in found.flat], tensor.dtype).reshape(tensor.shape)
        return replace(tensor, data=data)
    scope.known[tensor] = found
    return tensor


def sizes_in(scope: Scope, x: Padded, usual: int = USUAL_ROOM) -> list[Size]:
    """The values of a parameter. Each that comes from the data becomes a symbol, of about this capacity."""
    if x.live or x.tensor.size > _SMALL:
        raise Untaught
    return list(_from_data(scope, x.tensor, usual).flat)


def shape_in(scope: Scope, x: Padded, usual: int = USUAL_ROOM) -> list[Size]:
    """As `sizes_in`, where they become the sizes of axes."""
    return list(map(scope.shared.roomy, sizes_in(scope, x, usual)))


def _derived(scope: Scope, tensor: Tensor, depth: int = _DERIVED_STEPS) -> Sizes | None:
    """What `follow` would have found, if the data had had its symbols by then."""
    node = scope.makers.get(tensor)
    if (found := _known(scope, tensor)) is None and depth and node and len(node.outputs) == 1:
        found = _result(scope, node, tensor, lambda each: _derived(scope, each, depth - 1))
    return found


def _from_data(scope: Scope, tensor: Tensor, usual: int) -> Sizes:
    if (found := _derived(scope, tensor)) is not None:
        return found
    if not _is_integer(tensor) or tensor.data is not None:
        raise Untaught
    if (node := scope.makers.get(tensor)) is not None and _builds_a_shape(scope, node):
        found = _result(scope, node, tensor, lambda each: _from_data(scope, each, usual))
    if found is None:
        flat, sizes = scope.op("RESHAPE", tensor, [-1]), _of_an_expansion(scope, tensor, usual)
        usual = max(usual, min(_EACH_COUNT * _counts_added(scope, tensor), _MOST_GUESSED))
        for place in (place for place in range(tensor.size) if place not in sizes):
            sizes[place] = scope.from_data(scope.op("SLICE", flat, [place], [1]), usual)
        found = array_of([sizes[place] for place in range(tensor.size)], tensor.shape)
    scope.known[tensor] = found
    return found


def _of_an_expansion(scope: Scope, tensor: Tensor, usual: int) -> dict[int, Size]:
    """PyTorch's `expand` replaces each -1 in its shape. One size from the data must not hide the others."""
    choice = scope.makers.get(tensor)
    test = scope.makers.get(choice.input(0)) if choice and choice.operator == "SELECT_V2" else None
    if not (choice and test and test.operator == "EQUAL" and test.input(0) is choice.input(2)):
        return {}
    unset, others, shape = test.input(1).data, _known(scope, choice.input(1)), choice.input(2)
    if unset is None or others is None or (unset != -1).any() or shape.shape != tensor.shape:
        return {}
    pairs = zip(_from_data(scope, shape, usual).flat, np.broadcast_to(others, shape.shape).flat, strict=True)
    return {
        place: other if size == -1 else size
        for place, (size, other) in enumerate(pairs)
        if size == -1 or size.bounds[0] >= 0
    }


def _counts_added(scope: Scope, tensor: Tensor) -> int:
    """If it is a total, as a length is of predicted durations, how many terms that has. Otherwise 0."""
    for _ in range(_DEEPEST):
        if (node := scope.makers.get(tensor)) is None:
            break
        if node.operator in ("SUM", "CUMSUM"):
            return node.input(0).size
        tensor = next((each for each in node.operands if each.data is None), tensor)
    return 0


def _builds_a_shape(scope: Scope, node: Node) -> bool:
    """Whether to look through a node, and not take its result as data. Each symbol costs a capacity."""
    if len(node.outputs) > 1 or not all(_is_integer(t) and t.size <= _SMALL for t in node.operands):
        return False
    found = operators.lookup(node.operator)
    if isinstance(found, Selection) and not isinstance(found, Relabel):
        for _ in range(_DEEPEST):  # PyTorch reverses and transposes the margins of a pad.
            if not isinstance(found, Selection) or not (maker := scope.makers.get(node.input(found.source))):
                break
            node, found = maker, operators.lookup(maker.operator)
        return isinstance(found, Assembly)
    return isinstance(found, Assembly | Relabel) or node.operator in ("ADD", "SUB", "MUL", "NEG", "CAST")


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype in (np.int32, np.int64) and not tensor.quantized


def _known(scope: Scope, tensor: Tensor) -> Sizes | None:
    data = tensor.data
    if data is None or data.size > _SMALL or tensor.quantized or data.dtype.kind not in "bif":
        return scope.known.get(tensor)
    whole = data.dtype.kind != "f" or bool(np.all((np.abs(data) < _EXACT_FLOAT) & (data == np.floor(data))))
    return array_of([Size(int(value)) for value in data.flat], data.shape) if whole else None


def _single(scope: Scope, tensor: Tensor) -> Size | None:
    return None if (sizes := _known(scope, tensor)) is None else sizes.item()


def _result(scope: Scope, node: Node, tensor: Tensor, read: Callable[[Tensor], Sizes | None]) -> Sizes | None:
    found, name = operators.operator_of(node), node.operator
    plain = _is_integer(tensor) or tensor.dtype in (np.float32, np.float64) or name in _COMPARISONS
    if not plain or tensor.size > _SMALL or found.activation != "NONE":
        return None
    given = [each for each in map(read, node.operands) if each is not None]
    if len(given) < len(node.operands):
        size = rounded(scope, node, partial(_single, scope)) if name in ROUNDINGS else None
        return None if size is None else array_of([size], tensor.shape)
    if isinstance(found, Move) and (isinstance(found, Selection | Assembly) or name == "GATHER"):
        result = _moved(node, found, given, tensor)
    elif name in ("REDUCE_PROD", "SUM") and isinstance(found, Reducer) and node.input(1).data is not None:
        result = (np.prod if name == "REDUCE_PROD" else np.sum)(given[0], found.axes(node))
    elif (function := _function(scope, node, tensor)) is not None:
        result = np.frompyfunc(function, len(given), 1)(*given)
    else:
        return None
    sizes = list(np.asarray(result, object).flat)
    if any(size is None for size in sizes):
        return None
    sizes, most = list(map(as_size, sizes)), _EXACT_FLOAT if tensor.dtype.kind == "f" else LARGEST
    if any(max(map(abs, size.bounds)) > most or len(repr(size)) > _LONGEST for size in sizes):
        return None
    return array_of(sizes, tensor.shape)


def _function(scope: Scope, node: Node, tensor: Tensor) -> Callable[..., Size | None] | None:
    name = node.operator

    def quotient(a: Size, b: Size) -> Size | None:
        if b.full < 1 or (name == "DIV" and scope.shared.usual(a) < 0):
            return None
        scope.at_least(b, 1)
        if name == "DIV":  # It rounds towards zero.
            scope.at_least(a)
        return _QUOTIENTS[name](a, b)

    def compared(a: Size, b: Size) -> Size | None:
        low, high = (a - b).bounds
        outcomes = {_COMPARISONS[name](each, 0) for each in (low, high, min(max(low, 0), high))}
        return Size(int(outcomes.pop())) if len(outcomes) == 1 else None

    if name in _QUOTIENTS and _is_integer(tensor):
        return quotient
    if name == "SELECT_V2" or (name == "SELECT" and tensor.rank < 2):
        return lambda condition, a, b: None if condition.symbols else a if condition.full else b
    return compared if name in _COMPARISONS else _EXACT.get(name)


def _moved(node: Node, move: Move, given: Sequence[Sizes], tensor: Tensor) -> Sizes | None:
    """A move does not look at its values, so it can be run on their places in a list."""
    if len(node.outputs) > 1 and tensor not in node.outputs:
        return None
    table, inputs = [Size(0)], list[Tensor | None]()
    for position, (operand, sizes) in enumerate(zip(node.operands, given, strict=True)):
        if move.sources is None or position in move.sources:
            places = np.arange(len(table), len(table) + sizes.size).astype(operand.dtype)
            operand, table = replace(operand, data=places.reshape(sizes.shape)), [*table, *sizes.flat]
        elif operand.data is None:
            return None
        inputs.append(operand)
    results = operators.evaluate(replace(node, inputs=inputs), [each and each.data for each in inputs])
    moved = results[node.outputs.index(tensor) if len(results) > 1 else 0]
    return array_of([table[int(place)] for place in moved.flat], moved.shape)
