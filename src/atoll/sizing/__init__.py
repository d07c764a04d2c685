"""What the compiler and the runtime say to each other about sizes that vary. All of it is plain data."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

from atoll.records import Record

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]
Free = tuple[int, int, int]  # An input's position, one of its axes, and the number of that size's symbol.
# ("=", value, 0), ("n", a symbol's number, 0), or an operation and the numbers of two earlier steps.
Formula = tuple[str, int, int]

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: a // max(b, 1),
    "min": min,
    "max": max,
}


class Room(Record):
    """Which sizes one program is to leave open. The capacities of the free ones are its input shapes."""

    free: Sequence[Free] = ()
    data: Sequence[tuple[int, int]] = ()  # The capacities of the data's symbols, which count from 0 here.
    shared: bool = False  # Other shapes are in use too, so weights are packed in a way that suits them all.


class Bounds(Record):
    """How to run a plan whose tensors have room for varying sizes. Each size is the number of a step."""

    free: Sequence[Free]
    capacities: Sequence[int]  # Of each symbol. Those of the inputs come first, and the rest are the data's.
    steps: Sequence[Formula]
    guards: Sequence[int]  # The plan serves only inputs for which none of these is negative,
    late_guards: Sequence[int]  # and these depend on the data.
    # For each axis of each output, the sizes that it is the product of, and the room that each takes.
    outputs: Sequence[Sequence[Sequence[tuple[int, int]]]]
    dynamic: Sequence[bool]  # Whether each output's shape depends on the data.
    reported: int  # The length of the report.

    @property
    def room(self) -> dict[int, int]:
        """The capacities of the data's symbols, which count from 0 here."""
        return dict(enumerate(self.capacities[len({number for _, _, number in self.free}) :]))


def evaluated(steps: Iterable[Formula], symbols: Sequence[int]) -> list[int]:
    values: list[int] = []
    for name, a, b in steps:
        values.append(
            a if name == "=" else symbols[a] if name == "n" else _OPERATIONS[name](values[a], values[b])
        )
    return values
