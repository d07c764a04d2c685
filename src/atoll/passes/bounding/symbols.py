"""The symbols of one graph with their capacities, and the room that a size made of them needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from atoll.graph.limits import MAX_CAPACITY
from atoll.graph.sizes import Size
from atoll.passes.simplifier import Budget

_PROBE_BITS, _CONVINCING = 11, 32
_OPERATIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "+": np.add,
    "*": np.multiply,
    "//": lambda a, b: a // np.maximum(b, 1),
    "min": np.minimum,
    "max": np.maximum,
}


class Cramped(Exception):
    """No run would fit the capacities of the data's symbols, but some would fit these."""

    def __init__(self, room: dict[int, int]) -> None:
        self.room = room


@dataclass
class Symbols:
    """What a graph and its subgraphs share. The symbols of the inputs come first, then those of the data.

    The data's first is no size. At first it has room for 1, and rules presume what is usual: that a place is
    not negative, or that a window lies inside its axis. A run that shows otherwise outgrows that room, and so
    gets a graph that is *wary*.
    """

    budget: Budget
    capacities: list[int]
    inputs: int
    room: dict[int, int]  # The capacities that earlier runs or attempts have shown to be needed.
    wary: bool
    presumed: bool = False
    guards: dict[Size, None] = field(default_factory=dict)  # The graph is right if none is negative.
    _values: dict[Size, np.ndarray] = field(default_factory=dict)

    def new(self, usual: int, most: int, least: int) -> Size:
        capacities = self.capacities
        if len(capacities) == self.inputs:
            capacities.append(self.room.get(self.inputs, 1))
        capacities.append(max(min(self.room.get(len(capacities), usual), most), least, 1))
        return Size.symbol(len(capacities) - 1, 0, capacities[-1])

    def of_data(self, size: Size) -> bool:
        return max(size.symbols, default=-1) >= self.inputs

    def roomy(self, size: Size) -> Size:
        """As the size of an axis. A difference such as `end - start` is not greatest at the capacities."""
        room = max(self.most(size), 1)
        return size.with_room(room) if size.symbols and room > size.full else size

    def usual(self, size: Size) -> int:
        """A value to go by. The inputs' capacities lie near their sizes, but the data's may lie far above."""
        return most if self.of_data(size) and (most := self.most(size)) > 0 else size.full

    def most(self, size: Size) -> int:
        """The greatest value at many probes. It is no proof, but `bounds` often lie far too wide."""
        if size.bounds[1] <= size.full:
            return size.full
        return max(int(self._probed(size).max()), size.full)

    def agree(self, a: Size, b: Size) -> bool:
        """Whether they are equal at all of many probes that pass the guards so far. It is no proof either."""
        if a == b or a.full != b.full:
            return a == b
        passing = np.ones(1, np.bool_)
        for guard in self.guards:
            passing = passing & (self._probed(guard) >= 0)
        passing, differences = np.broadcast_arrays(passing, self._probed(a - b))
        return passing.sum() >= _CONVINCING and not differences[passing].any()

    def _probed(self, size: Size) -> np.ndarray:
        if size not in self._values:
            self._values[size] = _at(size, self._probes)
        return self._values[size]

    def _probes(self, number: int) -> np.ndarray:
        """With other symbols' they make all corners, every value near the top, and some all the way down."""
        top, places = self.capacities[number], np.arange(1 << _PROBE_BITS)
        span, mixed = top - (number < self.inputs), places * (2 * number + 1) % places.size
        corners = places >> number % _PROBE_BITS & 1
        return top - np.concatenate([corners * span, mixed % (span + 1), mixed * span >> _PROBE_BITS])

    def widen_for(self, margin: Size) -> None:
        """Start again, if more room for the data would keep this from being negative."""
        own = {number: self.capacities[number] for number in margin.symbols if number >= self.inputs}
        if any(self.room.get(number, 0) > capacity for number, capacity in own.items()):
            return  # It has been asked for, and can hold no more.
        while own and max(own.values()) <= MAX_CAPACITY // 2:
            own = {number: 2 * capacity for number, capacity in own.items()}
            values = dict(enumerate(self.capacities)) | own
            if _at(margin, lambda number: np.array(values[number])) >= 0:  # noqa: B023
                raise Cramped(own)


def _at(size: Size, symbol: Callable[[int], np.ndarray]) -> np.ndarray:
    return size.computed(np.array, symbol, lambda name, a, b: _OPERATIONS[name](a, b))
