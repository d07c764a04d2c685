"""Which of a net's input sizes to leave open, and with how much room, going by the shapes that have come."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from atoll.sizing import Free, Shape, Shapes

Dimension = tuple[int, int]  # An input's position, and one of its axes.

# Room for a short sequence costs next to nothing, and saves the compiles on the way up.
_AMPLE, _AMPLE_BATCH, _AMPLE_BYTES = 64, 8, 1 << 20
_AMPLE_STEPS, _AMPLE_STEP_BYTES = 256, 16 << 20  # Likewise for a decoder's caches.
_SMALL_BYTES = 1 << 19  # Of an input, which then costs little to copy into its room.
_HEADROOM = 1 << 16  # The most that is added to a size from the data, for the runs to come.
_REMEMBERED = 64
# A size that passes its room by one, as a decoder's does, gives no hint of where it will end.
_STEPWISE_GROWTH = 4


def rounded(size: int) -> int:
    """One of a few capacities, so that other processes find the same programs in the cache."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if power >= 128 and size <= power * 3 // 4 else power


def _attempts(generous: Sequence[int], least: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """A model may not take every size, and a large one may pass a limit."""
    between = [(a + b) // 2 for a, b in zip(generous, least, strict=True)]
    return iter(dict.fromkeys(map(tuple, (generous, between, least))))


def more_room(room: Mapping[int, int], short: Mapping[int, int]) -> Iterator[dict[int, int]]:
    """Capacities for the data's sizes, the best first, now that some have needed so much."""
    generous = [
        _STEPWISE_GROWTH * room[n] if size == room[n] + 1 else max(size + min(size, _HEADROOM), 2 * room[n])
        for n, size in short.items()
    ]
    for sizes in _attempts([*map(rounded, generous)], [*short.values()]):
        yield {**room, **dict(zip(short, sizes, strict=True))}


def emptiness(shapes: Shapes) -> tuple[tuple[bool, ...], ...]:
    """An open size is at least 1, so only shapes that agree in this can share a program."""
    return tuple(tuple(size == 0 for size in shape) for shape in shapes)


class ShapeHistory:
    """Of shapes with one `emptiness`. A size is open once it has taken two values.

    Sizes that have always been equal share a symbol.
    """

    def __init__(self, ports: Sequence[tuple[int, Shape | None]]) -> None:
        """For each input, the bytes of an element and any bounds on its sizes."""
        self._itemsizes, self._maxima = [size for size, _ in ports], [most or () for _, most in ports]
        self._seen: deque[Shapes] = deque(maxlen=_REMEMBERED)
        self._fixed: set[Dimension] = set()
        self._capacities: dict[Dimension, int] = {}
        self._began_empty = False

    def begin(self, first: Shapes, shapes: Shapes) -> None:
        """Learn from the net's first shapes, now that these have come."""
        if emptiness(first) == emptiness(shapes):
            self.note(first)
        elif not self._seen and all(map(all, shapes)) and [*map(len, first)] == [*map(len, shapes)]:
            # An input that began empty is a decoder's cache, so what has grown will grow at every step.
            self.note(tuple(map(_a_step_before, first, shapes, self._itemsizes)))
            self._began_empty = True

    def note(self, shapes: Shapes) -> None:
        if shapes not in self._seen:
            self._seen.append(shapes)

    def fix(self, dimensions: Iterable[Dimension]) -> None:
        """The model needs a program for each value of these."""
        self._fixed.update(dimensions)

    def granted(self, free: Sequence[Free], shapes: Shapes) -> None:
        self._capacities.update(((position, axis), shapes[position][axis]) for position, axis, _ in free)

    def _values(self, shapes: Shapes, position: int, axis: int) -> tuple[int, ...]:
        return tuple(each[position][axis] for each in (*self._seen, shapes))

    def free(self, shapes: Shapes) -> list[Free]:
        symbols: dict[tuple[int, ...], int] = {}
        free = []
        for position, shape in enumerate(shapes):
            for axis in range(len(shape)):
                values = self._values(shapes, position, axis)
                if len(set(values)) > 1 and (position, axis) not in self._fixed:
                    free.append((position, axis, symbols.setdefault(values, len(symbols))))
        return free

    def choices(self, free: Sequence[Free], shapes: Shapes) -> Iterator[Shapes]:
        """Shapes with room for these, the best first."""
        least = list({number: shapes[position][axis] for position, axis, number in free}.values())
        generous, most = list(map(rounded, least)), [math.inf] * len(least)
        rises, growths = {}, dict[tuple[int, ...], int]()
        for position, axis, number in free:
            *earlier, size = values = self._values(shapes, position, axis)
            rises[number] = tuple(size - value for value in values)
            old = self._capacities.get((position, axis))
            if old and size > old:
                growths[rises[number]] = _STEPWISE_GROWTH if size == old + 1 else 2
            generous[number] = max(generous[number], old or rounded(max(earlier)))
            if len(maximum := self._maxima[position]) > axis and maximum[axis] >= 0:
                most[number] = min(most[number], maximum[axis])
        for position, axis, number in free:  # Sizes that rise together, as a mask and a cache do, grow so.
            grown = growths.get(rises[number], 1) * self._capacities.get((position, axis), 1)
            generous[number] = max(generous[number], rounded(grown))

        def widened(sizes: Sequence[int]) -> Shapes:
            found = {(position, axis): sizes[number] for position, axis, number in free}
            return tuple(
                tuple(found.get((position, axis), size) for axis, size in enumerate(shape))
                for position, shape in enumerate(shapes)
            )

        batches = {number for _, axis, number in free if axis == 0 and len(least) > 1}
        stepping = {*rises.values()} == {(1, 0)} and self._began_empty
        ample, budget = (_AMPLE_STEPS, _AMPLE_STEP_BYTES) if stepping else (_AMPLE, _AMPLE_BYTES)
        for room in (ample, ample // 2, ample // 4, ample // 8):
            sizes = [max(size, _AMPLE_BATCH if n in batches else room) for n, size in enumerate(generous)]
            wide, opened = widened(sizes), {position for position, _, _ in free}
            if sum(math.prod(wide[at]) * self._itemsizes[at] for at in opened) <= budget:
                generous = sizes
                break
        allowed = [
            int(max(min(size, top), low)) for size, top, low in zip(generous, most, least, strict=True)
        ]
        return map(widened, _attempts(allowed, least))


def _a_step_before(first: Shape, shape: Shape, itemsize: int) -> Shape:
    if math.prod(shape) * itemsize > _SMALL_BYTES:
        return shape
    return tuple(size - (size > max(old, 1)) for old, size in zip(first, shape, strict=True))
