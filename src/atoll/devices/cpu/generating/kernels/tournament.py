"""Taking the greatest of many keys again and again, in a time that the keys hardly change."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import BOOL, I32, I64, Index, Pointer, Value
from atoll.devices.fusion.language.code import suffix


def key_type(dtype: np.dtype) -> np.dtype:
    return I64 if dtype.itemsize == 8 else I32


def keys_of(v: Vectors, x: Value) -> Value:
    """Signed integers in the order of the values. NaN is the greatest, and the two zeros are equal."""
    dtype = key_type(x.dtype)
    if x.dtype.kind == "f":
        return v.where(x != x, np.iinfo(dtype).max, _mirrored((x + 0.0).view(dtype)))
    if x.dtype.kind == "u" and x.dtype.itemsize >= 4:
        return x.view(dtype) ^ np.iinfo(dtype).min
    return x.to(dtype)


def float_of(key: Value, dtype: np.dtype) -> Value:
    return _mirrored(key).view(dtype)


def _mirrored(bits: Value) -> Value:
    """With the order of the negative ones turned round."""
    return bits ^ (bits >> 8 * bits.dtype.itemsize - 1) & np.iinfo(bits.dtype).max


def group_size(lanes: int, count: int) -> int:
    return min(4 * lanes, 32, max(1 << (count - 1).bit_length(), 8))


def level_sizes(lanes: int, count: int) -> list[int]:
    """The keys in each level of the tree, from the leaves, in whole groups."""
    group, sizes = group_size(lanes, count), list[int]()
    while not sizes or count > 1:
        count = ceiling(count, group)
        sizes.append(count * group)
    return sizes


def cycles_to_build(lanes: int, count: int) -> float:
    return 30 + 4 * count / lanes


def cycles_to_take(lanes: int, count: int) -> float:
    return 45 * len(level_sizes(lanes, count))


class Tournament:
    """A tree in which each key is the greatest of a group below it. A group is a few vectors.

    The least integer stands for no key. Of equal keys the first wins.
    """

    def __init__(self, v: Vectors, memory: Pointer, count: int) -> None:
        self.v, self.count, self.dtype = v, count, memory.dtype
        self.group, self.sizes = group_size(v.lanes, count), level_sizes(v.lanes, count)
        self.levels = [memory + start for start in accumulate(self.sizes[:-1], initial=0)]
        self.absent = np.iinfo(self.dtype).min
        self._root = v.reserve(self.dtype, 1)

    @property
    def greatest(self) -> Value:
        return self._root.load()

    def build(self, keys: Callable[[Index, int], Value]) -> None:
        """`keys` gives a group from a start. Only so many of them are real."""
        v, group, count = self.v, self.group, self.count
        for level, above in zip(self.levels, [*self.levels[1:], self._root], strict=True):
            for start, used in v.tiles(count, group):
                values = keys(start, used) if level is self.levels[0] else (level + start).load(group)
                if used < group:
                    real = v.constants([lane < used for lane in range(group)], BOOL)
                    values = v.where(real, values, self.absent)
                (level + start).store(values)
                above[start >> group.bit_length() - 1] = self._best_of(values)
            count = ceiling(count, group)

    def winner(self) -> Value:
        """The place of the greatest key."""
        v, key, place = self.v, self.greatest, self.v.value(0)
        for level in reversed(self.levels):
            place *= self.group
            place += v.first_lane((level + place).load(self.group) == key)
        return place

    def replace(self, place: Value, key: Value | int) -> None:
        v, group, best = self.v, self.group, self.v.value(key, self.dtype)
        for level in self.levels:
            # A whole group is stored, since a vector that is loaded over a fresh scalar must wait for it.
            start, here = (
                place & -group,
                v.constants(range(group), self.dtype) == (place & group - 1).to(self.dtype),
            )
            values = v.where(here, best, (level + start).load(group))
            (level + start).store(values)
            best, place = self._best_of(values), place >> group.bit_length() - 1
        self._root.store(best)

    def _best_of(self, keys: Value) -> Value:
        return self.v.intrinsic(f"llvm.vector.reduce.smax.{suffix(keys.dtype, keys.lanes)}", keys, lanes=1)
