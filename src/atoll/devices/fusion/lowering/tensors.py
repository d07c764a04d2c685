"""How the model's tensors look to generated code, and what NumPy's view of a move says about memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from atoll.devices.fusion.language import F16, I8, I16, U8
from atoll.devices.fusion.views import View
from atoll.graph import Node, Tensor
from atoll.operators import Assembly, Selection, operator_of

# Stand-ins lie at addresses that no process can have, one in each such span, starting from its middle.
_FIRST, _SPAN = 1 << 60, 1 << 40


def carrier(tensor: Tensor) -> np.dtype:
    """The type that holds its elements. float16 and complex numbers are only moved, as integers."""
    return np.dtype(f"i{tensor.dtype.itemsize}") if tensor.dtype in (F16, np.complex64) else tensor.dtype


def zero_point(tensor: Tensor) -> int | None:
    """None unless its values travel as levels."""
    found = tensor.quantization
    return tensor.zero_point if found and not found.per_channel and tensor.dtype in (I8, U8, I16) else None


def zero_as(tensor: Tensor, dtype: np.dtype) -> int:
    """Its zero point once its levels are moved to start at the lowest value of `dtype`."""
    return tensor.zero_point - np.iinfo(tensor.dtype).min + np.iinfo(dtype).min


def held_as(tensor: Tensor, dtype: np.dtype | None = None, base: int | None = None) -> View:
    """New memory for a tensor: in its own type, or for an 8-bit one in either 8-bit type or int16."""
    zero, own = zero_point(tensor), carrier(tensor)
    if zero is None or dtype is None or own == I16:
        return View.new(tensor.shape, own, zero, base)
    return View.new(tensor.shape, dtype, 0 if dtype == I16 else zero_as(tensor, dtype))


def _stand_in(view: View, dtype: np.dtype, number: int) -> np.ndarray:
    interface = {
        "shape": view.shape,
        "strides": tuple(stride * dtype.itemsize for stride in view.strides),
        "typestr": dtype.str,
        "data": (_FIRST + number * _SPAN + _SPAN // 2, False),
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _found(array: np.ndarray, views: Sequence[View | None]) -> tuple[int, View] | None:
    """Which stand-in an array is a view of, and the same view of what that stands for."""
    number, offset = divmod(array.__array_interface__["data"][0] - _FIRST, _SPAN)
    if number < 0:
        return None
    view, size = views[number], array.itemsize
    assert view is not None
    axes = [(length, stride // size) for length, stride in zip(array.shape, array.strides, strict=True)]
    return number, view.with_axes(axes, (offset - _SPAN // 2) // size)


def selected(node: Node, source: View) -> list[View]:
    """The outputs of a `Selection`."""
    operator = operator_of(node, Selection)
    arrays = operator.views(node, _stand_in(source, node.input(operator.source).dtype, 0))
    return [found[1] for array in arrays if (found := _found(array, [source]))]


def pieces(
    node: Node, out: View, inputs: Sequence[View | None]
) -> Iterator[tuple[View, int, View | np.ndarray]]:
    """The copies of an `Assembly`: where to, from which input, and which part of it or else what value."""
    operator = operator_of(node, Assembly)
    views = [out, *inputs]
    arrays: list = [
        None if view is None or tensor is None else _stand_in(view, tensor.dtype, number)
        for number, (view, tensor) in enumerate(zip(views, (node.output, *node.inputs), strict=True))
    ]
    for target, source in operator.pieces(node, *arrays):
        if target.size and (place := _found(target, views)):
            number, part = _found(np.asarray(source), views) or (0, np.asarray(source))
            yield place[1], number - 1, part
