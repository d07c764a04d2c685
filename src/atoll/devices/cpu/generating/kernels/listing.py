"""The kernels that list what they find in a vector: its true places, or where each value first appears.

Both write one row of int32, which starts as zeros: how many they found, and then the first `room` places. One
more word takes any others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Kernel, Operand
from atoll.devices.fusion.language import I32, I64, U64
from atoll.devices.fusion.views import View

_GOLDEN = 0x9E3779B97F4A7C15  # A product with it spreads even runs of keys over its high bits.


@dataclass(frozen=True)
class TruthListing(Kernel):
    """Operands: the truths as bytes, and the row."""

    room: int

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        return 2.0 * views[0].size

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        truths, row = operands
        places = row.pointer + 1
        with v.loop(truths.shape[0], [v.value(0)]) as loop:
            [count] = loop.values
            # A place that is not true is written over by the next, which costs less than a branch.
            places[v.minimum(count, self.room)] = v.value(loop.index).to(I32)
            loop.values = [count + (truths.at([loop.index]).pointer.load() != 0).to(I64)]
        [count] = loop.values
        places[v.minimum(count, self.room)], row.pointer[0] = v.constant(0, I32), count.to(I32)


@dataclass(frozen=True)
class KeyListing(Kernel):
    """Operands: integer keys, how many of them count, and the row.

    The row goes on with the number of each key's value, and a hash table of each first place plus one.
    """

    room: int

    @staticmethod
    def slots(keys: int) -> int:
        return 2 << keys.bit_length()

    @property
    def erratic(self) -> bool:
        return True

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        return 20.0 * views[0].size

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        keys, live, row = operands
        size, places = keys.shape[0], row.pointer + 1
        numbers, slots = places + (self.room + 1), self.slots(size)
        table, slot = numbers + size, v.local(0)
        with v.each(0, v.minimum(live.pointer.load().to(I64), size)) as place:
            key = keys.at([place]).pointer.load()
            hashed = key.to(I64).to(U64) * v.constant(_GOLDEN, U64)
            slot[0] = (hashed >> 65 - slots.bit_length()).to(I64)
            with v.forever() as leave:
                first = table[slot[0]].to(I64) - 1
                leave(first < 0)
                leave(keys.at([first]).pointer.load() == key)
                slot[0] = slot[0] + 1 & slots - 1
            first = table[slot[0]].to(I64) - 1
            with v.when(first >= 0):
                numbers[place] = numbers[first]
            with v.when(first < 0):
                count = row.pointer[0]
                table[slot[0]], numbers[place] = place.to(I32) + 1, count
                places[v.minimum(count.to(I64), self.room)], row.pointer[0] = place.to(I32), count + 1
