"""A value whose shape is not known until the run, held in a tensor that is laid out for a capacity."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from atoll.graph import Tensor
from atoll.graph.sizes import Size, as_size, product

# One axis, outermost first. A reshape leaves memory as it is, so where it joins a live axis to one before it,
# the new axis has gaps. Each factor takes the room that it needs when every symbol is at its capacity.
Factors = tuple[Size, ...]


class Padded(NamedTuple):
    """What the tensor holds outside the live shape means nothing, and may be any bits."""

    tensor: Tensor
    axes: tuple[Factors, ...]

    @classmethod
    def whole(cls, tensor: Tensor) -> Padded:
        return cls(tensor, axes_of(tensor.shape))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> list[Size]:
        return [product(factors) for factors in self.axes]

    @property
    def live(self) -> list[int]:
        """The axes whose sizes vary."""
        return [axis for axis, factors in enumerate(self.axes) if factors[-1].symbols]

    @property
    def symbols(self) -> frozenset[int]:
        return frozenset().union(*(size.symbols for factors in self.axes for size in factors))

    def resized(self, axis: int, size: Size) -> tuple[Factors, ...]:
        return (*self.axes[:axis], (size,), *self.axes[axis + 1 :])


def axes_of(shape: Iterable[Size | int]) -> tuple[Factors, ...]:
    return tuple((as_size(size),) for size in shape)


def joined(factors: Iterable[Size]) -> Factors:
    """The fewest factors for the same memory. A fixed size leaves no gap, so it joins the one before."""
    found: list[Size] = []
    for size in factors:
        if found and (not size.symbols or found[-1] == 1):
            found[-1] *= size
        else:
            found.append(size)
    return tuple(found) or (Size(1),)
