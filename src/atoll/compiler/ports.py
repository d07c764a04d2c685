"""A model's inputs and outputs, as callers see them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from atoll.records import Record

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

ALIGNMENT = 64
_OF_THE_TENSOR = 10  # How many of a port's fields say what it holds.
Shape = tuple[int, ...]


class Role(Record):
    """One use of a net's input or output by a step."""

    step: int  # Indexes `net.plan`.
    device: str
    kind: str  # "input" or "output", as the step sees it.
    position: int


class Port(Record):
    """An input or output: `name`, `shape`, `dtype`, and `scale` and `zero_point` if it is quantized."""

    name: str
    alias: str | None  # Its name in the signature, if it has one.
    index: int | None  # type: ignore[assignment]  # Its number in the model file.
    shape: Shape
    signature: Shape | None  # The shape with -1 for each dimension that the caller may choose.
    maximum: Shape | None
    dtype: np.dtype
    scale: float | None  # None unless it is quantized.
    zero_point: int | None
    dynamic: bool  # The shape depends on the data.
    # Known once the plan is loaded:
    roles: tuple[Role, ...] = ()
    alignment: int = ALIGNMENT  # In bytes, as the steps in `roles` prefer.
    padding: int = 1

    def __eq__(self, other: object) -> bool:
        """Ports are equal if their tensors are, wherever they run."""
        return isinstance(other, Port) and self[:_OF_THE_TENSOR] == other[:_OF_THE_TENSOR]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:_OF_THE_TENSOR])

    @property
    def steps(self) -> tuple[int, ...]:
        """The positions in `net.plan` of the steps that touch it."""
        return tuple(dict.fromkeys(role.step for role in self.roles))

    def runs_on(self, shape: Shape) -> bool:
        """Whether it is open-ended, as a frame's bytes are, and may be this long."""
        most = None if self.signature else self.maximum
        return most is not None and len(shape) == len(most) == 1 and self.shape <= shape <= most

    def quantize(self, values: ArrayLike) -> np.ndarray:
        """Real values as this tensor stores them: rounded to the nearest step, and clamped."""
        from atoll.graph.quantization import quantize

        if self.dtype.kind not in "iu":
            return np.asarray(values, self.dtype)
        return quantize(values, self.dtype, self.scale, self.zero_point or 0)

    def dequantize(self, stored: ArrayLike) -> np.ndarray:
        """The real values that an array of this tensor stands for."""
        from atoll.graph.quantization import dequantize

        return (
            dequantize(stored, self.dtype, self.scale, self.zero_point or 0)
            if self.scale
            else np.asarray(stored)
        )

    def __repr__(self) -> str:
        quantization = f", scale={self.scale:.6g}, zero_point={self.zero_point}" if self.scale else ""
        shape = "unknown" if self.dynamic else self.shape
        return f"Port({self.name!r}, shape={shape}, dtype={self.dtype}{quantization})"
