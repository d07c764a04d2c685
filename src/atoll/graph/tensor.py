"""A tensor: its type, its quantization and, for a constant, its value."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]

# Stand-ins for the types that hold no numbers.
RESOURCE = np.dtype(object)  # A handle to a variable.
STRING = np.dtype("S")
VARIANT = np.dtype("V")
_NUMBERS = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
TYPES = {dtype.name: dtype for dtype in (*map(np.dtype, _NUMBERS.split()), RESOURCE, STRING, VARIANT)}
NARROW = {"int2": 2, "int4": 4, "uint4": 4, "bfloat16": 16}  # With the bits of each.


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair in all or one per index along `axis`."""

    scales: tuple[float, ...]  # Each is exactly a float32.
    zero_points: tuple[int, ...]  # As many as scales.
    axis: int = 0

    @classmethod
    def single(cls, scale: float, zero_point: int = 0) -> Quantization:
        return cls((float(np.float32(scale)),), (int(zero_point),))

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1


@dataclass(eq=False, repr=False)
class Tensor:
    """One value in a graph. Tensors compare and hash by identity."""

    name: str
    shape: Shape
    dtype: np.dtype
    quantization: Quantization | None = None
    data: np.ndarray | None = None  # A constant's value, never written to. Four-bit values are held as int8.
    signature: Shape | None = None  # The shape with -1 for each dimension that the caller may choose.
    maximum: Shape | None = None  # Bounds on those dimensions.
    dynamic: bool = False  # The shape depends on the data, so `shape` means nothing until the run.
    variable: bool = False  # A recurrent operator updates it in place. Specialising turns it into `State`.
    index: int | None = None  # The number by which users may name it, which is its file's.
    storage: str | None = (
        None  # The narrower type that its values fit, where NumPy has none: one of `NARROW`.
    )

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
    def quantized(self) -> bool:
        return self.quantization is not None and self.dtype.kind in "iu"

    @property
    def scale(self) -> float:
        return self.quantization.scales[0] if self.quantization else 1.0

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_points[0] if self.quantization else 0

    def __repr__(self) -> str:
        return f"{self.name!r} {self.dtype}{'[?]' if self.dynamic else list(self.shape)}"
