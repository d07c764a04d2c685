"""What generated code needs to know of a GPU. Nothing here needs LLVM or the driver."""

from typing import NamedTuple

# The compute capabilities that each add something of use: dp4a, 8-bit tensor cores, larger tiles on those,
# and kernels that start before the last has ended. Code for one runs on all later cards.
GENERATIONS = (61, 75, 80, 90)
OVERLAPPING = 90
WARP = 32  # Threads.
CHUNK = 16  # The bytes that a thread moves at once. Every array is padded to a multiple.


class Card(NamedTuple):
    generation: int
    multiprocessors: int


class Region:
    """The memory that a kernel's argument points into."""

    ARENA, WEIGHTS, TABLE = range(3)


class Slot:
    """Words of the table, which lies in the host's memory: a failed check, then each array's address."""

    FAULT, ARRAYS = range(2)


def generation_of(capability: int) -> int | None:
    return max((each for each in GENERATIONS if each <= capability), default=None)
