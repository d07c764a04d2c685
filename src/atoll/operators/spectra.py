"""The Fourier transform and complex numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.operators import checks, fourier
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.registry import register

_MOST_TWIDDLES = 1 << 22


def factors(length: int) -> tuple[int, int]:
    """The two that are nearest to each other, the greater first."""
    inner = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    return length // inner, inner


def _rotations(steps: np.ndarray, turn: int) -> np.ndarray:
    """Matrices of exp(-2 pi i steps / turn), with a real block of two by two in place of each element."""
    angles = 2 * np.pi / turn * (steps % turn)
    cosines, sines = np.cos(angles), np.sin(angles)
    blocks = np.stack([np.stack([cosines, sines], -1), np.stack([-sines, cosines], -1)], -3)
    return blocks.reshape(*steps.shape[:-2], 2 * steps.shape[-2], -1).astype(np.float32)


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
        """Each row's transform, and then the columns' in two rounds of small matrix products.

        With n = inner * a + b and k = p + outer * q, the first sums over a and the second over b.
        """
        add, x, (height, width) = Composer(node), node.input(0), checks.values(node.input(1))
        (outer, inner), rows, bins = factors(height), min(x.shape[-2], height), width // 2 + 1
        (first, second), down = factors(width), 4 * (outer * outer + height * inner)
        if x.size and (x.dtype != np.float32 or max(down, first**2 + 2 * width * second) > _MOST_TWIDDLES):
            return self._plainly(add, x, height, width)
        if height == 1 or not x.size:
            return None
        used = add("RESHAPE", add("SLICE", x, [0] * x.rank, [*x.shape[:-2], rows, -1]), [-1, 1, x.shape[-1]])
        spectra = add(self.name, used, [1, width], out=add.like(node.output))
        z = add("RESHAPE", add("BITCAST", spectra, out=add.like(x)), [-1, rows, bins, 2])
        if rows < height:
            z = add("PAD", z, [[0, 0], [0, height - rows], [0, 0], [0, 0]])
        p, b = np.arange(outer)[:, None], np.arange(inner)
        z = add("TRANSPOSE", add("RESHAPE", z, [-1, outer, inner, bins, 2]), [0, 1, 4, 2, 3])
        z = add("BATCH_MATMUL", _rotations(p * p.T, outer), add("RESHAPE", z, [-1, 2 * outer, inner * bins]))
        blocks = _rotations((p + outer * b)[:, :, None] * b, height).reshape(outer, 2 * inner, inner, 2)
        matrices = blocks.swapaxes(2, 3).reshape(outer, 2 * inner, 2 * inner)
        z = add("BATCH_MATMUL", matrices, add("RESHAPE", z, [-1, outer, 2 * inner, bins]))
        z = add("TRANSPOSE", add("RESHAPE", z, [-1, outer, inner, 2, bins]), [0, 2, 1, 4, 3])
        add("RESHAPE", add("BITCAST", z, out=add.like(spectra)), list(node.output.shape), out=node.output)
        return add.nodes

    def _plainly(self, add: Composer, x: Tensor, height: int, width: int) -> list[Node]:
        """For float64, which has no matrix product, and for lengths whose matrices would be too large."""
        y, rows, bins = add.node.output, min(x.shape[-2], height), width // 2 + 1
        used = add("RESHAPE", add("SLICE", x, [0] * x.rank, [*x.shape[:-2], rows, -1]), [-1, x.shape[-1], 1])
        z = used, add("BROADCAST_TO", np.zeros((), x.dtype), list(used.shape))
        z = fourier.resized(add, fourier.transformed(add, fourier.resized(add, z, width)), bins)
        if height > 1:
            z = add("RESHAPE", z[0], [-1, rows, bins]), add("RESHAPE", z[1], [-1, rows, bins])
            z = fourier.transformed(add, fourier.resized(add, z, height))
        add("RESHAPE", add("BITCAST", add("PACK", *z, axis=3), out=add.like(y)), list(y.shape), out=y)
        return add.nodes

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        height, width = checks.values(node.input(1))
        x = inputs[0][..., :height, :width].astype(np.float64)
        if x.size == 0:
            return [np.zeros(node.output.shape, node.output.dtype)]
        return [np.fft.rfft(x, width).astype(node.output.dtype)]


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
