"""A tensor: its type, its quantization and, for a constant, its value."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]

# Stand-ins for the types that hold no numbers.
RESOURCE = np.dtype(object)  # A handle to a variable.
STRING = np.dtype("S")
VARIANT = np.dtype("V")
_NUMBERS = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
TYPES = {dtype.name: dtype for dtype in (*map(np.dtype, _NUMBERS.split()), RESOURCE, STRING, VARIANT)}
NARROW = {"int2": 2, "int4": 4, "uint4": 4, "bfloat16": 16}  # With the bits of each.


@dataclass(frozen=True, eq=False)
class BlockScales:
    """A scale and a zero point for each block of a constant. The last block along an axis may be short.

    They are arrays of the constant's rank, since there may be millions, and so they compare by identity.
    """

    shape: Shape  # Of one block.
    scales: np.ndarray  # float32, of either sign.
    zero_points: np.ndarray  # Integers, in the shape of the scales.

    def spread(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """From a value for each block, one for each element of a constant of this shape."""
        for axis, (size, block) in enumerate(zip(shape, self.shape, strict=True)):
            if 1 < values.shape[axis] < size:
                values = values.take(np.arange(size) // block, axis)
        return np.broadcast_to(values, shape)


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair in all, per index along `axis`, or per block."""

    scales: tuple[float, ...]  # Each is exactly a float32.
    zero_points: tuple[int, ...]  # As many as scales.
    axis: int = 0
    blocks: BlockScales | None = None  # Only for 8-bit constants. The lists above are then empty.

    @classmethod
    def single(cls, scale: float, zero_point: int = 0) -> Quantization:
        return cls((float(np.float32(scale)),), (int(zero_point),))

    @classmethod
    def blockwise(cls, shape: Shape, scales: np.ndarray, zero_points: np.ndarray | int = 0) -> Quantization:
        """For DEQUANTIZE, and the weights of FULLY_CONNECTED and EMBEDDING_LOOKUP."""
        scales = np.asarray(scales, np.float32)
        blocks = BlockScales(tuple(map(int, shape)), scales, np.broadcast_to(zero_points, scales.shape))
        return cls((), (), blocks=blocks)

    @property
    def per_channel(self) -> bool:
        """Whether the scale varies at all."""
        return len(self.scales) > 1 or self.blocks is not None


class Extent(NamedTuple):
    """With a tensor seen as [outer, capacity, inner], only the first `size` along the middle matter."""

    capacity: int
    inner: int
    size: Tensor  # An int32 scalar.


class Filling(NamedTuple):
    """Every element more than `margin` past an extent has one value, so a fold may leave those out."""

    extent: Extent
    value: float  # For an integer, an infinity is the type's last value.
    margin: int = 0


@dataclass(eq=False, repr=False)
class Tensor:
    """One value in a graph. Tensors compare and hash by identity."""

    name: str
    shape: Shape
    dtype: np.dtype
    quantization: Quantization | None = None
    data: np.ndarray | None = None  # A constant's value, never written to. Four-bit values are held as int8.
    signature: Shape | None = None  # The shape with -1 for each dimension that the caller may choose.
    size_names: tuple[str | None, ...] | None = None  # What its file calls each of those dimensions.
    maximum: Shape | None = None  # Bounds on those dimensions.
    dynamic: bool = False  # The shape depends on the data, so `shape` means nothing until the run.
    variable: bool = False  # A recurrent operator updates it in place. Specialising turns it into `State`.
    index: int | None = None  # The number by which users may name it, which is its file's.
    # The narrower type that its values fit, where NumPy has none: one of `NARROW`.
    storage: str | None = None
    # For a float constant that a paired DEQUANTIZE made, the same in integers. A copy of it has none.
    levels: Tensor | None = field(default=None, init=False)
    # These three only let a device save work, and a copy of the tensor has none. No result depends on what
    # lies past an extent.
    extents: tuple[Extent, ...] = field(default=(), init=False)
    masked: bool = field(default=False, init=False)  # A reader puts other values there.
    fillings: tuple[Filling, ...] = field(default=(), init=False)

    def filled_with(self, value: float) -> list[Filling]:
        return [each for each in self.fillings if each.value == value]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def open_ended(self) -> bool:
        """Whether it is a row with a maximum but no signature: an input that may go on past its shape.

        No length costs a compile, since only SAMPLE_FRAME reads on, and checks where it does.
        """
        return self.signature is None and self.maximum is not None and self.rank == 1

    @property
    def quantized(self) -> bool:
        return self.quantization is not None and self.dtype.kind in "iu"

    @property
    def blocks(self) -> BlockScales | None:
        return self.quantization.blocks if self.quantization else None

    @property
    def scale(self) -> float:
        return self.quantization.scales[0] if self.quantization and self.quantization.scales else 1.0

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_points[0] if self.quantization and self.quantization.zero_points else 0

    def __repr__(self) -> str:
        return f"{self.name!r} {_spelt(self.dtype)}{'[?]' if self.dynamic else list(self.shape)}"


# Checks make their messages before they know that they pass, and NumPy is slow to spell a type.
_spelt = cache(np.dtype.__str__)
