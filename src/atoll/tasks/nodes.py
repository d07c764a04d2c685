"""Short ways to write the graphs that run before and after a model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.builder import Builder
from atoll.builder.core import Operand
from atoll.graph import Tensor
from atoll.tasks.stored import PortKind


class Sketch(Builder):
    def stored(self, kind: PortKind) -> Tensor:
        """An input that takes a model's output as the model gives it."""
        name = f"output_{len(self._inputs)}"
        return self.input(name, kind.shape, kind.dtype, scale=kind.scale, zero_point=kind.zero_point)

    def real(self, x: Tensor) -> Tensor:
        if x.quantized:
            return self.dequantize(x)
        return x if x.dtype == np.float32 else self.cast(x, "float32")

    def rows(self, x: Tensor, start: int, count: int = 1) -> Tensor:
        return self.node("SLICE", x, [start, *[0] * (x.rank - 1)], [count, *x.shape[1:]])

    def reordered(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.concatenate([self.rows(x, row) for row in order], axis=0)

    def greatest(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.node("REDUCE_MAX", x, list(axes), keep_dims=True)

    def best_row(self, x: Tensor) -> Tensor:
        """For each column, as a row of floats."""
        places = self.argmax(x, 0, dtype="int32", output_type="int32")
        return self.reshape(self.real(places), (1, -1))

    def where(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        return self.node("SELECT_V2", condition, a, b, dtype="float32")
