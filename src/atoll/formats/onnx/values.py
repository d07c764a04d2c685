"""What mappings compute with: tensors that act like NumPy's arrays, but emit atoll's operators."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
from numpy.typing import DTypeLike

from atoll.errors import ModelError
from atoll.graph import Node, Quantization, Shape, Tensor
from atoll.operators import require
from atoll.operators.checks import MANY, axis_of
from atoll.operators.deferred import Site, Unsettled


class Transcriber:
    """Emits the nodes that stand for one node of the file."""

    def __init__(self, node: Node, site: Site) -> None:
        self.node, self.site = node, site
        self._name, self._count = node.output.name, 0

    def __call__(
        self, operator: str, *inputs: object, like: Traced | Tensor | DTypeLike, **attributes: object
    ) -> Traced:
        """One node, whose one output has this type, or the type and quantization of this value."""
        return self.several(operator, inputs, [like], **attributes)[0]

    def several(
        self,
        operator: str,
        inputs: Iterable[object],
        likes: Iterable[Traced | Tensor | DTypeLike],
        **attributes: object,
    ) -> list[Traced]:
        tensors = [None if each is None else self.value(each).tensor for each in inputs]
        node = Node(
            operator, tensors, list(map(self.tensor, likes)), attributes, self.node.origins, derived=True
        )
        return [Traced(self, tensor) for tensor in self.site.emit(node)]

    def value(self, given: object, dtype: DTypeLike | None = None) -> Traced:
        """Anything else becomes a constant. Python's whole numbers are int32, unless a type is given."""
        if isinstance(given, Traced):
            return given
        if not isinstance(given, np.ndarray | np.generic):
            dtype, items = np.int32 if dtype is None else dtype, np.asarray(given, object)
            if not all(isinstance(item, int | float | np.generic) for item in items.flat):
                return Traced(self, self.site.vector(items.ravel().tolist())).reshape(items.shape).cast(dtype)
        with np.errstate(all="ignore"):
            data = np.asarray(given, dtype)
        tensor = self.tensor(data.dtype)
        tensor.shape, tensor.data = data.shape, data
        return Traced(self, tensor)

    def tensor(self, like: Traced | Tensor | DTypeLike) -> Tensor:
        self._count += 1
        like = like.tensor if isinstance(like, Traced) else like
        kind = (like.dtype, like.quantization) if isinstance(like, Tensor) else (np.dtype(like),)
        return Tensor(f"{self._name}/{self._count}", (), *kind)


class Traced:
    """A number beside a value takes its type. Asking for what only a run can tell raises `Unsettled`."""

    __array_ufunc__ = None  # An array on the left hands the operation over.

    def __init__(self, writer: Transcriber, tensor: Tensor) -> None:
        self.writer, self.tensor = writer, tensor
        self.dtype, self.data = tensor.dtype, tensor.data

    @property
    def shape(self) -> Shape:
        return self.writer.site.shape(self.tensor)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def array(self) -> np.ndarray:
        if self.data is None:
            raise Unsettled
        return self.data

    def integers(self, within: Traced | None = None) -> list[int]:
        if self.dtype.kind not in "iu" or self.size > MANY:
            raise ModelError(f"{self.tensor} must hold a few integers")
        if self.data is None:
            return self.writer.site.integers(self.tensor, within.tensor if within else None)
        return self.data.ravel().tolist()

    def integer(self) -> int:
        return self.single().integers()[0]

    def number(self) -> float:
        return self.single().array().item()

    def single(self) -> Traced:
        require(self.size == 1, f"{self.tensor} must hold one value")
        return self.reshape([])

    def holds(self, number: float) -> bool:
        """Whether it is a constant with this value everywhere."""
        return self.data is not None and bool((self.data == number).all())

    def axis(self, axis: int) -> int:
        return axis_of(axis, self.rank)

    def apply(
        self, operator: str, *others: object, like: Traced | DTypeLike | None = None, **attributes: object
    ) -> Traced:
        return self.writer(operator, self, *others, like=self if like is None else like, **attributes)

    def beside(self, other: object) -> Traced:
        return self.writer.value(other, self.dtype)

    def _binary(self, operator: str, other: object, like: DTypeLike | None = None) -> Traced:
        return self.apply(operator, self.beside(other), like=like)

    def __add__(self, other: object) -> Traced:
        return self._binary("ADD", other)

    def __sub__(self, other: object) -> Traced:
        return self._binary("SUB", other)

    def __mul__(self, other: object) -> Traced:
        return self._binary("MUL", other)

    def __truediv__(self, other: object) -> Traced:
        """Integers are truncated."""
        return self._binary("DIV", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: object) -> Traced:
        return self.beside(other) - self

    def __rtruediv__(self, other: object) -> Traced:
        return self.beside(other) / self

    def __neg__(self) -> Traced:
        return self.apply("NEG")

    def __abs__(self) -> Traced:
        return self.apply("ABS")

    def __lt__(self, other: object) -> Traced:
        return self._binary("LESS", other, bool)

    def __le__(self, other: object) -> Traced:
        return self._binary("LESS_EQUAL", other, bool)

    def __gt__(self, other: object) -> Traced:
        return self._binary("GREATER", other, bool)

    def __ge__(self, other: object) -> Traced:
        return self._binary("GREATER_EQUAL", other, bool)

    def __and__(self, other: object) -> Traced:
        return self._binary("LOGICAL_AND", other)

    def __or__(self, other: object) -> Traced:
        return self._binary("LOGICAL_OR", other)

    def __invert__(self) -> Traced:
        return self.apply("LOGICAL_NOT")

    def equals(self, other: object) -> Traced:
        return self._binary("EQUAL", other, bool)

    def differs(self, other: object) -> Traced:
        return self._binary("NOT_EQUAL", other, bool)

    def at_least(self, other: object) -> Traced:
        return self._binary("MAXIMUM", other)

    def at_most(self, other: object) -> Traced:
        return self._binary("MINIMUM", other)

    def clip(self, low: object, high: object) -> Traced:
        return self.at_least(low).at_most(high)

    def choose(self, yes: object, no: object) -> Traced:
        """At least one of the two is a value."""
        like = yes if isinstance(yes, Traced) else no
        assert isinstance(like, Traced)
        return self.apply("SELECT_V2", like.beside(yes), like.beside(no), like=like)

    def exp(self) -> Traced:
        return self.apply("EXP")

    def log(self) -> Traced:
        return self.apply("LOG")

    def sqrt(self) -> Traced:
        return self.apply("SQRT")

    def floor(self) -> Traced:
        return self.apply("FLOOR")

    def tanh(self) -> Traced:
        return self.apply("TANH")

    def sigmoid(self) -> Traced:
        return self.apply("LOGISTIC")

    def cast(self, dtype: DTypeLike) -> Traced:
        return self if self.dtype == np.dtype(dtype) else self.apply("CAST", like=dtype)

    def labelled(self, quantization: Quantization | None) -> Traced:
        """The same stored values, with another meaning."""
        if quantization == self.tensor.quantization:
            return self
        label = replace(self.tensor, quantization=quantization)
        if self.data is not None:
            return Traced(self.writer, label)
        shape = self.apply("SHAPE", like=np.int32) if self.tensor.dynamic else list(self.shape)
        return self.writer("RESHAPE", self, shape, like=label)

    def reshape(self, shape: Sequence[int]) -> Traced:
        return self if self.shape == tuple(shape) else self.apply("RESHAPE", list(shape))

    def unsqueeze(self, axis: int) -> Traced:
        axis = axis_of(axis, self.rank + 1)
        return self.reshape([*self.shape[:axis], 1, *self.shape[axis:]])

    def squeeze(self, axis: int) -> Traced:
        return self.apply("SQUEEZE", squeeze_dims=(axis,))

    def along(self, axis: int, rank: int) -> Traced:
        """A vector, as it broadcasts along one axis of a tensor of this rank."""
        return self.reshape([self.size, *[1] * (rank - 1 - axis_of(axis, rank))])

    def transpose(self, *order: int) -> Traced:
        return self if order == tuple(range(self.rank)) else self.apply("TRANSPOSE", list(order))

    def moveaxis(self, source: int, destination: int) -> Traced:
        order = list(range(self.rank))
        order.insert(self.axis(destination), order.pop(self.axis(source)))
        return self.transpose(*order)

    def broadcast(self, shape: Sequence[int]) -> Traced:
        return self if self.shape == tuple(shape) else self.apply("BROADCAST_TO", list(shape))

    @property
    def empty(self) -> bool:
        """Whatever the sizes that vary are."""
        return any(isinstance(size, int) and size == 0 for size in self.shape)

    def full(self, shape: Sequence[int], number: float) -> Traced:
        """A new tensor of its type."""
        return self.beside(number).broadcast(shape)

    def arange(self, count: int, dtype: DTypeLike = np.int32) -> Traced:
        start, stop, step = (self.writer.value(n).cast(dtype) for n in (0, count, 1))
        return start.apply("RANGE", stop, step)

    def cut(self, axis: int, start: int, count: int, step: int = 1) -> Traced:
        """So many elements along one axis."""
        return self.cuts({self.axis(axis): (start, count, step)})

    def cuts(self, spans: dict[int, tuple[int, int, int]]) -> Traced:
        rows = [spans.get(axis, (0, size, 1)) for axis, size in enumerate(self.shape)]
        if rows == [(0, size, 1) for size in self.shape]:
            return self
        starts, counts, steps = zip(*rows, strict=True)
        if all(step == 1 for step in steps):
            return self.apply("SLICE", starts, counts)
        # A slice that runs backwards through the first element has no end that can be named.
        stops = [start + (count - 1) * step + (1 if step > 0 else -1) for start, count, step in rows]
        open_ends = sum(1 << axis for axis, step in enumerate(steps) if step < 0 and stops[axis] < 0)
        return self.apply("STRIDED_SLICE", starts, stops, steps, end_mask=open_ends)

    def pick(self, axis: int, index: int) -> Traced:
        return self.cut(axis, index, 1).squeeze(axis)

    def parts(self, axis: int, count: int) -> list[Traced]:
        size, left = divmod(self.shape[self.axis(axis)], count)
        require(not left, f"axis {axis} of {self.tensor} does not divide into {count} parts")
        return [self.cut(axis, part * size, size) for part in range(count)]

    def flip(self, *axes: int) -> Traced:
        return self.apply("REVERSE_V2", list(axes))

    def take(self, indices: object, axis: int = 0) -> Traced:
        return self.apply("GATHER", indices, axis=axis)

    def pad(self, margins: dict[int, tuple[int, int]], fill: Traced | float = 0) -> Traced:
        """A negative margin crops. Quantized values are padded with a real zero."""
        pairs = [[max(margin, 0) for margin in margins.get(axis, (0, 0))] for axis in range(self.rank)]
        x = self
        if any(varies(margin) or margin for pair in pairs for margin in pair):
            value = x.beside(fill).single()
            x = x.apply("PAD", pairs) if value.holds(0) else x.apply("PADV2", pairs, value)
        for axis, (before, after) in margins.items():
            if before < 0 or after < 0:
                x = x.cut(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        return x

    def reduce(self, operator: str, axes: Iterable[int], keep: bool = True) -> Traced:
        return self.apply(operator, list(axes), keep_dims=keep)

    def sum(self, *axes: int, keep: bool = True) -> Traced:
        return self.reduce("SUM", axes, keep)

    def mean(self, *axes: int, keep: bool = True) -> Traced:
        return self.reduce("MEAN", axes, keep)

    def __matmul__(self, other: object) -> Traced:
        return self.apply("BATCH_MATMUL", self.beside(other))


def varies(*sizes: int) -> bool:
    """Whether any is a stand-in. Asking one whether it is zero ties the program to the answer."""
    return not all(isinstance(size, int | np.integer) for size in sizes)


def join(values: Sequence[Traced], axis: int) -> Traced:
    first, *others = values
    return first.apply("CONCATENATION", *others, axis=axis) if others else first


def stack(values: Sequence[Traced], axis: int) -> Traced:
    return join([value.unsqueeze(axis) for value in values], axis)


def common(first: Sequence[int], second: Sequence[int]) -> list[int]:
    """The shape that two broadcast to. Broadcasting either to it checks that they do."""
    pairs = zip_longest(reversed(first), reversed(second), fillvalue=1)
    return [a if b == 1 else b for a, b in pairs][::-1]
