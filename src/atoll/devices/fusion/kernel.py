"""What all kernels share: their operands, and how the scheduler sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from atoll.devices.fusion.language import Index, Pointer
from atoll.devices.fusion.needs import Need, Stop
from atoll.devices.fusion.vectors import Vectors
from atoll.devices.fusion.views import View
from atoll.graph import Shape


class Layout(NamedTuple):
    """All of a view that code depends on. Kernels with equal layouts are generated once."""

    dtype: np.dtype
    shape: Shape
    strides: Shape
    zero: int | None
    indexed: bool
    local: bool
    reach: int = 0  # If not 0, what indexes it may be stale, and must be kept below this.
    stops: tuple[int, ...] = ()  # For the output, the axes along which the run says where to stop.

    @classmethod
    def of(cls, view: View) -> Layout:
        strides = tuple(stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True))
        return cls(view.dtype, view.shape, strides, view.zero, view.reach > 0, view.buffer.local)


class Operand(NamedTuple):
    pointer: Pointer
    shape: Shape
    strides: Shape
    zero: int | None
    indexed: bool
    reach: int = 0
    stops: Mapping[int, Index] = {}

    def end(self, axis: int) -> Index:
        """How many indices along a free axis matter, which is at least one. Going further does no harm."""
        return self.stops.get(axis, self.shape[axis])

    def inner_ends(self) -> dict[int, Index]:
        """Stops along axes that only the inputs have. These may be 0, and no term past one may count."""
        return {axis: end for axis, end in self.stops.items() if axis >= len(self.shape)}

    def at(self, position: Sequence[Index]) -> Operand:
        return self._replace(pointer=self.pointer.at(position, self.strides))


@dataclass(frozen=True)
class Kernel:
    """A loop nest over static shapes. Its last operand is the output.

    All operands start with the same `free` axes, along which the work is independent. So the scheduler can
    cut it into tasks by moving pointers, and knows nothing else about it.
    """

    free: int
    # Whether it may be told where to stop, by `Operand.end`. It must then write only its output, read no more
    # than its views say, and be safe on any bits: what earlier kernels skipped holds whatever was there.
    stops_early: ClassVar[bool] = False
    # Whether each element that it changes depends on no other of the output, though it never stops early.
    amends: ClassVar[bool] = False

    @property
    def stopping_axes(self) -> int:
        """Along how many of the output's first axes it can stop."""
        return self.free

    def stop_in(self, place: int, stop: Stop) -> Stop | None:
        """For a stop along one of the output's axes past the free ones, how far it then reads an operand."""
        return None

    def with_another_axis(self) -> Kernel | None:
        """The same kernel for operands in which a free axis has been divided in two, if it can be had."""
        return None

    def cycles(self, target: type[Vectors], views: Sequence[View]) -> float:
        """An estimate, with everything in the nearest cache."""
        raise NotImplementedError

    @property
    def erratic(self) -> bool:
        """Whether some data makes it take many times its estimate."""
        return False

    def multiplies_floats(self, operands: Sequence[Operand]) -> bool:
        """Whether it is a long float layer. Dead channels fill those with subnormal numbers."""
        return False

    def emit(self, v: Vectors, operands: Sequence[Operand]) -> None:
        raise NotImplementedError


class Launch(NamedTuple):
    """A kernel and the memory that it works on."""

    kernel: Kernel
    views: Sequence[View]
    label: str
    origins: tuple[int, ...]
    jumps_to: object = None  # If its kernel says so, the run goes on at the launch that `lands` this.
    lands: object = None
    turns: int = 0  # Of the loop that its jump closes, if they are known.
    needs: tuple[Need, ...] = ()  # What matters of the output's buffer.
    stops: tuple[Stop, ...] = ()
    wholes: tuple[View, ...] = ()  # Its first operands, with the edges that it leaves to later launches.
    rereads: tuple[int, ...] = ()  # Operands of which it needs no more than an earlier launch's stops allow.
    stale: bool = False  # Launches of its program stop early, so some of its operands may be any bits.
    packs: bool = False  # It only copies an operand into a better order, and may do so early.


def ceiling(count: int, size: int) -> int:
    return -(-count // size)


def placed(rank: int, indices: dict[int, Index]) -> list[Index]:
    """A position from the indices of some axes."""
    return [indices.get(axis, 0) for axis in range(rank)]
