"""Which of a net's input sizes to leave open, and with how much room, going by the shapes that have come."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from atoll.compiler.ports import Port
from atoll.runtime.instance import Shapes
from atoll.sizing import Free

Dimension = tuple[int, int]  # An input's position, and one of its axes.

# Room for a short sequence costs next to nothing, and saves the compiles on the way up.
_AMPLE, _AMPLE_BATCH, _AMPLE_BYTES = 64, 8, 1 << 20
_REMEMBERED = 64
# A size that passes its room by one, as a decoder's does, gives no hint of where it will end.
STEPWISE_GROWTH = 4


def rounded(size: int) -> int:
    """One of a few capacities, so that other processes find the same programs in the cache."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if power >= 128 and size <= power * 3 // 4 else power


def attempts(generous: Sequence[int], least: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """A model may not take every size, and a large one may pass a limit."""
    between = [(a + b) // 2 for a, b in zip(generous, least, strict=True)]
    return iter(dict.fromkeys(map(tuple, (generous, between, least))))


class ShapeHistory:
    """A size is open once it has taken two values. Sizes that have always been equal share a symbol."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self._ports = ports
        self._seen: deque[Shapes] = deque(maxlen=_REMEMBERED)
        self._fixed: set[Dimension] = set()
        self._capacities: dict[Dimension, int] = {}

    def note(self, shapes: Shapes) -> None:
        if shapes not in self._seen and all(map(all, shapes)):
            self._seen.append(shapes)

    def fix(self, dimensions: Iterable[Dimension]) -> None:
        """The model needs a program for each value of these."""
        self._fixed.update(dimensions)

    def granted(self, free: Sequence[Free], shapes: Shapes) -> None:
        self._capacities.update(((position, axis), shapes[position][axis]) for position, axis, _ in free)

    def free(self, shapes: Shapes) -> list[Free]:
        seen = [*(each for each in self._seen if list(map(len, each)) == list(map(len, shapes))), shapes]
        symbols: dict[tuple[int, ...], int] = {}
        free = []
        for position, shape in enumerate(shapes):
            for axis in range(len(shape)):
                values = tuple(each[position][axis] for each in seen)
                if len(set(values)) > 1 and (position, axis) not in self._fixed:
                    free.append((position, axis, symbols.setdefault(values, len(symbols))))
        return free

    def choices(self, free: Sequence[Free], shapes: Shapes) -> Iterator[Shapes]:
        """Shapes with room for these, the best first."""
        least = list({number: shapes[position][axis] for position, axis, number in free}.values())
        generous, most = list(map(rounded, least)), [math.inf] * len(least)
        for position, axis, number in free:
            earlier = (each[position][axis] for each in self._seen if len(each[position]) > axis)
            old = self._capacities.get((position, axis)) or rounded(max(earlier, default=1))
            doubles = least[number] > old and (position, axis) in self._capacities
            growth = STEPWISE_GROWTH if least[number] == old + 1 else 2
            generous[number] = max(generous[number], rounded(growth * old) if doubles else old)
            maximum = self._ports[position].maximum or ()
            if len(maximum) > axis and maximum[axis] >= 0:
                most[number] = min(most[number], maximum[axis])

        def widened(sizes: Sequence[int]) -> Shapes:
            found = {(position, axis): sizes[number] for position, axis, number in free}
            return tuple(
                tuple(found.get((position, axis), size) for axis, size in enumerate(shape))
                for position, shape in enumerate(shapes)
            )

        batches = {number for _, axis, number in free if axis == 0 and len(least) > 1}
        for ample in (_AMPLE, _AMPLE // 2, _AMPLE // 4, _AMPLE // 8):
            sizes = [max(size, _AMPLE_BATCH if n in batches else ample) for n, size in enumerate(generous)]
            wide, opened = widened(sizes), {position for position, _, _ in free}
            if sum(math.prod(wide[at]) * self._ports[at].dtype.itemsize for at in opened) <= _AMPLE_BYTES:
                generous = sizes
                break
        allowed = [
            int(max(min(size, top), low)) for size, top, low in zip(generous, most, least, strict=True)
        ]
        return map(widened, attempts(allowed, least))
