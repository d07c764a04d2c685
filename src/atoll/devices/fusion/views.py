"""Where values lie in memory. Most moves change only a view, and so cost nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from atoll.graph import Shape


@dataclass(eq=False)
class Storage:
    """A block of memory. Unless it is a constant or has a `base`, the planner finds it a place."""

    nbytes: int
    data: np.ndarray | None = None  # A constant's bytes.
    base: int | None = None  # For an input, an output or the fault word, the device's number for it.
    local: bool = False  # Each thread has its own, which lasts for one task.
    name: str = ""
    layout: str = "flat"


def dense_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def merged_axes(axes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs that visit the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return merged


class View(NamedTuple):
    """Element `i` lies at `offset + sum(i * strides)`, all counted in elements."""

    buffer: Storage
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    zero: int | None = None  # For quantized values, what real zero is stored as.
    reach: int = 0  # If not 0, each element is the start of a table of this many, indexed at run time.

    @classmethod
    def new(
        cls, shape: Sequence[int], dtype: np.dtype, zero: int | None = None, base: int | None = None
    ) -> View:
        buffer = Storage(math.prod(shape) * dtype.itemsize, base=base)
        return cls(buffer, dtype, tuple(shape), dense_strides(shape), 0, zero)

    @classmethod
    def constant(cls, array: np.ndarray, zero: int | None = None, name: str = "", layout: str = "") -> View:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        buffer = Storage(
            data.size, data, name=name, layout=layout or ("row-major" if array.ndim > 1 else "flat")
        )
        return cls(buffer, array.dtype, array.shape, dense_strides(array.shape), 0, zero)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def array(self) -> np.ndarray:
        """A constant's values."""
        assert self.buffer.data is not None
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, self.buffer.data, self.offset * size, strides)

    def with_axes(self, axes: Sequence[tuple[int, int]], shift: int = 0) -> View:
        """The same memory through other (size, stride) pairs."""
        shape, strides = zip(*axes, strict=True) if axes else ((), ())
        return View(self.buffer, self.dtype, shape, strides, self.offset + shift, self.zero, self.reach)

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def spliced(self, axis: int, *axes: tuple[int, int], shift: int = 0) -> View:
        """With others in place of one axis."""
        before = self.axes
        return self.with_axes([*before[:axis], *axes, *before[axis + 1 :]], shift)

    def inserted(self, axis: int, *sizes: int) -> View:
        """With new axes along which it repeats."""
        return self.with_axes([*self.axes[:axis], *((size, 0) for size in sizes), *self.axes[axis:]])

    def slice(self, axis: int, start: int, count: int) -> View:
        buffer, dtype, shape, strides, offset, zero, reach = self
        shape = (*shape[:axis], count, *shape[axis + 1 :])
        return View(buffer, dtype, shape, strides, offset + start * strides[axis], zero, reach)

    def blocks(self, axis: int, start: int, count: int, width: int) -> View:
        """`count` blocks of `width` along an axis, as two axes."""
        stride = self.strides[axis]
        return self.spliced(axis, (count, width * stride), (width, stride), shift=start * stride)

    def transpose(self, order: Sequence[int]) -> View:
        """Axes past those of `order` stay last."""
        axes = self.axes
        return self.with_axes([*(axes[axis] for axis in order), *axes[len(order) :]])

    def broadcast(self, shape: Sequence[int]) -> View:
        axes = [(1, 0)] * (len(shape) - len(self.shape)) + self.axes
        return self.with_axes(
            [(new, stride * (old == new)) for new, (old, stride) in zip(shape, axes, strict=True)]
        )

    def runs(self) -> list[tuple[int, int]]:
        return merged_axes(self.axes)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """None if that would take a copy."""
        if self.shape == shape:
            return self
        runs, axes = self.runs(), []
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, stride = runs.pop()
            if left % size:
                return None
            axes.append((size, stride))
            left, stride = left // size, stride * size
        return self.with_axes(axes[::-1])

    def same(self, other: View) -> bool:
        return (self.buffer, self.offset, self.runs()) == (other.buffer, other.offset, other.runs())

    def extent(self) -> tuple[int, int]:
        """The first byte that it touches, and the one after the last."""
        low, high, _ = _measured(self.shape, self.strides)
        size = self.dtype.itemsize
        return (self.offset + low) * size, (self.offset + high + (self.reach or 1)) * size

    def footprint(self) -> int:
        """About how many bytes it touches."""
        low, high, distinct = _measured(self.shape, self.strides)
        return min(high - low + (self.reach or 1), distinct) * self.dtype.itemsize


@lru_cache(maxsize=4096)
def _measured(shape: Shape, strides: Shape) -> tuple[int, int, int]:
    """How far the first and the last element in memory lie from element zero, and how many there are."""
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    distinct = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0), distinct


def common_shape(views: Sequence[View], shape: Shape = ()) -> Shape | None:
    """The coarsest shape that views of one size can all take without a copy, and that refines `shape`."""
    cuts = {math.prod(shape), *dense_strides(shape)}
    for view in views:
        inner = 1
        for size, _ in reversed(view.runs()):
            inner *= size
            cuts.add(inner)
    ordered = sorted(cuts, reverse=True)
    if any(outer % inner for outer, inner in pairwise(ordered)):
        return None
    return tuple(outer // inner for outer, inner in pairwise(ordered)) or (1,)


def merged(views: Sequence[View], start: int, stop: int) -> list[View]:
    """Merge the axes from `start` to `stop`, which the views share, as far as all allow. One always stays."""
    parts = [view.with_axes(view.axes[start:stop]) for view in views]
    shape = common_shape(parts)
    assert shape is not None
    return [
        view.with_axes([*view.axes[:start], *reshaped(part, shape).axes, *view.axes[stop:]])
        for view, part in zip(views, parts, strict=True)
    ]


def reshaped(view: View, shape: Sequence[int]) -> View:
    """A reshape that is known to need no copy."""
    result = view.reshape(shape)
    assert result is not None, (view, shape)
    return result
