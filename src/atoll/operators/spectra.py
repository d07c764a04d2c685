"""The Fourier transform and complex numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from atoll.graph import Node, Shape
from atoll.operators import checks
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.registry import register

_MOST_TWIDDLES = 1 << 22


@register
class Rfft2D(Operator):
    """The last two axes are cut or padded with zeros to the given lengths."""

    name = "RFFT2D"
    gives = ("complex64",)
    kinds = (checks.FLOAT, "float64")
    arity = (2, 2)
    results = 1
    parameters = (1,)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x = checks.at_least(checks.expect(node.input(0), self.kinds), 2)
        checks.typed(node.output, "complex64" if x.dtype == np.float32 else "complex128")
        if (lengths := checks.integers(node.input(1), 2)) is None:
            return [None]
        require(min(lengths) > 0, f"the lengths {lengths} must be positive")
        return [(*x.shape[:-2], lengths[0], lengths[1] // 2 + 1)]

    def expand(self, node: Node) -> list[Node] | None:
        """Each row's transform, and then the columns' as matrix products."""
        add, x, (height, width) = Composer(node), node.input(0), checks.values(node.input(1))
        rows, bins = min(x.shape[-2], height), width // 2 + 1
        if height == 1 or not x.size or height * rows > _MOST_TWIDDLES:
            return None
        used = add("SLICE", x, [0] * x.rank, [*x.shape[:-2], rows, -1])
        spectra = add(
            self.name, add("RESHAPE", used, [-1, 1, x.shape[-1]]), [1, width], out=add.like(node.output)
        )
        parts = add("RESHAPE", add("BITCAST", spectra, out=add.like(x)), [-1, rows, 2 * bins])
        angles = 2 * np.pi / height * (np.outer(np.arange(height), np.arange(rows)) % height)
        even, odd = (
            add("RESHAPE", add("BATCH_MATMUL", wave(angles).astype(np.float32), parts), [-1, 2])
            for wave in (np.cos, np.sin)
        )
        pairs = add("ADD", even, add("MUL", add("REVERSE_V2", odd, [1]), [1.0, -1.0]))
        add("RESHAPE", add("BITCAST", pairs, out=add.like(spectra)), list(node.output.shape), out=node.output)
        return add.nodes

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        height, width = checks.values(node.input(1))
        x = inputs[0][..., :height, :width].astype(np.float64)
        if x.size == 0:
            return [np.zeros(node.output.shape, node.output.dtype)]
        # Audio front ends transform single rows, which the second pass would only copy.
        result = np.fft.rfft(x, width) if height == 1 else np.fft.rfft2(x, (height, width))
        return [result.astype(node.output.dtype)]


class ComplexPart(Operator):
    kinds = checks.COMPLEX
    gives = ("float32",)
    arity = (1, 1)
    results = 1
    part: ClassVar[Any]

    def infer(self, node: Node) -> Sequence[Shape | None]:
        x = checks.expect(node.input(0), self.kinds)
        checks.typed(node.output, np.finfo(x.dtype).dtype.name)
        return [x.shape]

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [type(self).part(inputs[0])]


@register
class Real(ComplexPart):
    name = "REAL"
    part = np.real


@register
class Imag(ComplexPart):
    name = "IMAG"
    part = np.imag


@register
class ComplexAbs(ComplexPart):
    name = "COMPLEX_ABS"

    @staticmethod
    def part(x: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(x), x.real + x.imag, np.abs(x))  # An infinite part would hide a NaN.
