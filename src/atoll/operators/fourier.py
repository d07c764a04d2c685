"""The Fourier transform of any length in either type of float, from plain arithmetic.

Each value is a pair of tensors [outer, length, inner], its real and imaginary parts.
"""

from __future__ import annotations

import numpy as np

from atoll.graph import Tensor
from atoll.operators.compose import Composer

Pair = tuple[Tensor, Tensor]
_RADIX, _MOST_DIRECT = 8, 64


def _each(add: Composer, operator: str, z: Pair, *others: object) -> Pair:
    return add(operator, z[0], *others), add(operator, z[1], *others)


def _times(add: Composer, z: Pair, factors: np.ndarray) -> Pair:
    (a, b), (c, d) = z, (add.constant(part.astype(z[0].dtype)) for part in (factors.real, factors.imag))
    return add("SUB", add("MUL", a, c), add("MUL", b, d)), add("ADD", add("MUL", a, d), add("MUL", b, c))


def _turns(rows: int, columns: int, turn: int) -> np.ndarray:
    return np.exp(-2j * np.pi / turn * np.outer(np.arange(rows), np.arange(columns)))[..., None]


def resized(add: Composer, z: Pair, length: int) -> Pair:
    """Cut, or padded with zeros."""
    if length < z[0].shape[1]:
        return _each(add, "SLICE", z, [0, 0, 0], [-1, length, -1])
    return _each(add, "PAD", z, [[0, 0], [0, length - z[0].shape[1]], [0, 0]])


def transformed(add: Composer, z: Pair) -> Pair:
    """With n = rest * a + b and k = p + radix * q, it sums first over a, and then over b."""
    outer, length, inner = z[0].shape
    tried = (*range(_RADIX, 1, -1), *range(_RADIX + 1, _MOST_DIRECT), *[1] * (length == 1))
    if (radix := next((each for each in tried if length % each == 0), None)) is None:
        return _by_convolution(add, z)
    rest = length // radix
    z = _times(add, _each(add, "RESHAPE", z, [outer, 1, radix, -1]), _turns(radix, radix, radix))
    z = _each(add, "SUM", z, [2])
    if rest > 1:
        z = _times(add, _each(add, "RESHAPE", z, [outer, radix, rest, inner]), _turns(radix, rest, length))
        z = transformed(add, _each(add, "RESHAPE", z, [outer * radix, rest, inner]))
        z = _each(add, "TRANSPOSE", _each(add, "RESHAPE", z, [outer, radix, rest, inner]), [0, 2, 1, 3])
    return _each(add, "RESHAPE", z, [outer, length, inner])


def _by_convolution(add: Composer, z: Pair) -> Pair:
    """Bluestein's way: since 2 n k = n^2 + k^2 - (k - n)^2, it is a convolution with a chirp."""
    length = z[0].shape[1]
    size, places = 1 << (2 * length - 2).bit_length(), np.arange(length)
    chirp, response = np.exp(-1j * np.pi / length * (places**2 % (2 * length))), np.zeros(size, complex)
    response[places] = response[-places] = chirp.conj()
    spectrum = transformed(add, resized(add, _times(add, z, chirp[:, None]), size))
    real, imaginary = _times(add, spectrum, np.fft.fft(response)[:, None] / size)
    imaginary, real = transformed(add, (imaginary, real))  # With its parts exchanged, it runs backwards.
    return _times(add, resized(add, (real, imaginary), length), chirp[:, None])
