"""Operators that users define with a NumPy function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import numpy as np

from atoll.errors import InputError, ModelError
from atoll.graph import Node, Shape, Tensor
from atoll.operators.definition import Operator, require
from atoll.operators.registry import OPERATORS, describe, operator_of


def register_operator(
    name: str, function: Callable[..., Any], *, shapes: Callable[..., Any] | None = None
) -> None:
    """Run the custom operator `name` with `function`, in every net of this process.

    `function` takes one read-only array for each input, as it is stored, and returns an array, or a list or
    tuple with one for each output. `shapes` takes the inputs' shapes and returns a list with each output's,
    or None for one that depends on the data. Without it, the outputs have the shapes that the model declares.
    Either is also given the node's option bytes if it has a parameter called `options`.
    """
    if not isinstance(name, str) or not name:
        raise InputError(f"an operator's name must be a string, not {name!r}")
    if not callable(function) or not (shapes is None or callable(shapes)):
        raise InputError("an operator's function and shapes must be callable")
    if name in OPERATORS and not isinstance(OPERATORS[name], UserOperator):
        raise InputError(f"atoll has its own {name!r}, which cannot be replaced")
    OPERATORS[name] = UserOperator(function, shapes)


class UserOperator(Operator):
    """Defined by `atoll.register_operator`."""

    custom_options: bytes = b""
    foldable = False  # The function may be random, or keep state of its own.

    def __init__(self, function: Callable[..., Any], shapes: Callable[..., Any] | None) -> None:
        self._function = _with_options(function)
        self._shapes = shapes and _with_options(shapes)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        for tensor in node.outputs:
            require(tensor.dtype.kind in "biufc", f"{tensor} must hold numbers")
        if self._shapes is None:
            return [tensor.shape for tensor in node.outputs]
        shapes = self._shapes(node, *(tensor and tensor.shape for tensor in node.inputs))
        try:
            return [None if shape is None else tuple(map(index, shape)) for shape in shapes]
        except TypeError:
            raise ModelError(
                f"`shapes` must return a list with each output's shape, not {shapes!r}"
            ) from None

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        results = self._function(node, *(None if array is None else _read_only(array) for array in inputs))
        results = results if isinstance(results, list | tuple) else [results]
        try:
            require(
                len(results) == len(node.outputs), f"{len(results)} arrays for {len(node.outputs)} outputs"
            )
            return [_checked(np.asarray(result), t) for result, t in zip(results, node.outputs, strict=True)]
        except ModelError as error:
            raise ModelError(f"{describe(node)}: its function returned {error}") from None


def _with_options(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        wanted = "options" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # NumPy's ufuncs have no signature.
        wanted = False
    if wanted:
        return lambda node, *arguments: function(
            *arguments, options=operator_of(node, UserOperator).custom_options
        )
    return lambda node, *arguments: function(*arguments)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _checked(result: np.ndarray, tensor: Tensor) -> np.ndarray:
    """A copy in the output's type. Floats may be rounded to it, but integers must fit."""
    integers = result.dtype.kind in "iu" and tensor.dtype.kind in "iu"
    require(integers or np.can_cast(result.dtype, tensor.dtype, "same_kind"), f"{result.dtype} for {tensor}")
    require(
        tensor.dynamic or result.shape == tensor.shape,
        f"the shape {list(result.shape)} for {tensor}; if that is right, register it with `shapes`",
    )
    converted = result.astype(tensor.dtype)
    require(not integers or np.array_equal(converted, result), f"values that do not fit {tensor}")
    return converted
