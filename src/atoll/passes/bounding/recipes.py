"""Following the recipes of deferred operators, such as ONNX's, with stand-ins for the sizes that vary."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn, cast

import numpy as np

from atoll import operators
from atoll.graph import Node, Shape, Tensor
from atoll.graph.sizes import Size
from atoll.operators import deferred
from atoll.passes.bounding.arithmetic import sizes_in, vector_of
from atoll.passes.bounding.padded import Padded
from atoll.passes.bounding.rules import results_of, teaches
from atoll.passes.bounding.scope import USUAL_ROOM, Scope, Untaught


def _arithmetic(
    function: Callable[[Size, Size], Size], reflected: bool = False
) -> Callable[[StandIn, object], int]:
    def method(self: StandIn, other: object) -> int:
        if (size := _size(other)) is None:
            return self.refuse() if isinstance(other, float | np.generic) else cast(int, NotImplemented)
        a, b = (size, self.size) if reflected else (self.size, size)
        if function in (operator.floordiv, operator.mod):
            self.scope.at_least(b, 1)
        return _handed(self.scope, function(a, b))

    return method


def _comparison(sign: int, margin: int) -> Callable[[StandIn, object], bool]:
    """The answer for the usual sizes is the answer, and a run with another gets a program of its own."""

    def method(self: StandIn, other: object) -> bool:
        if (size := _size(other)) is None:
            return self.refuse() if isinstance(other, float | np.generic) else cast(bool, NotImplemented)
        ahead = (self.size - size) * sign - margin
        usual = self.size.full if size.symbols else self.scope.shared.usual(self.size)
        holds = (usual - size.full) * sign >= margin
        self.scope.at_least(ahead if holds else -ahead - 1)
        return holds

    return method


class StandIn:
    """It computes as a whole number does. Whatever needs its value makes it a fixed size."""

    __array_ufunc__ = None

    def __init__(self, scope: Scope, size: Size) -> None:
        self.scope, self.size = scope, size

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __lt__, __le__ = _comparison(-1, 1), _comparison(-1, 0)
    __gt__, __ge__ = _comparison(1, 1), _comparison(1, 0)

    def refuse(self, *_: object) -> NoReturn:
        raise Untaught(self.size)

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = bit_length = refuse

    def __divmod__(self, other: object) -> tuple[int, int]:
        return self // other, self % other

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return self * (1 if self >= 0 else -1)

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __eq__(self, other: object) -> bool:
        """Zero often has a meaning of its own, so a recipe that was told otherwise must never meet it."""
        size = _size(other)
        return not self if size == 0 else size == self.size

    def __hash__(self) -> int:
        return hash(self.size)

    def __repr__(self) -> str:
        return repr(self.size)


def _size(value: object) -> Size | None:
    if isinstance(value, StandIn):
        return value.size
    whole = isinstance(value, int | np.integer) or (isinstance(value, float | np.floating) and value % 1 == 0)
    return Size(int(cast(int, value))) if whole else None


def _handed(scope: Scope, size: Size) -> int:
    return cast(int, StandIn(scope, size)) if size.symbols else size.full


class LiveSite(deferred.Site):
    def __init__(self, scope: Scope) -> None:
        super().__init__(self._emit)
        self._scope, self._values = scope, dict[Tensor, Padded]()

    def shown(self, x: Padded) -> Tensor:
        """A recipe must take neither a capacity for a shape, nor padded values for a constant."""
        tensor = replace(x.tensor, data=None, dynamic=True) if x.live else x.tensor
        self._values[tensor] = x
        return tensor

    def value(self, tensor: Tensor) -> Padded:
        return self._values.get(tensor) or Padded.whole(tensor)

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(_handed(self._scope, size) for size in self.value(tensor).shape)

    def integers(self, tensor: Tensor, within: Tensor | None) -> list[int]:
        room = max((USUAL_ROOM, *(within.shape if within else ())))
        return [_handed(self._scope, size) for size in sizes_in(self._scope, self.value(tensor), room)]

    def vector(self, sizes: Sequence[int]) -> Tensor:
        found = [size for size in map(_size, sizes) if size is not None]
        if len(found) < len(sizes):
            raise Untaught(*found)
        return vector_of(self._scope, found, np.int32)

    def _emit(self, node: Node) -> list[Tensor]:
        operators.check_attributes(node)
        return list(map(self.shown, results_of(self._scope, node, list(map(self.value, node.operands)))))


@teaches(deferred.Deferred, knows=None)
def recipe(scope: Scope, node: Node, *given: Padded) -> list[Padded]:
    site = LiveSite(scope)
    shown = iter(map(site.shown, given))
    results = deferred.written(replace(node, inputs=[each and next(shown) for each in node.inputs]), site)
    if results is None:
        raise Untaught
    return list(map(site.value, results))
