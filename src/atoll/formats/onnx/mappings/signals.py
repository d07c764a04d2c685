"""Fourier transforms and their filter banks. A complex number is a last axis of two."""

from __future__ import annotations

import numpy as np

from atoll.formats.onnx.mapping import maps
from atoll.formats.onnx.values import Traced, stack
from atoll.graph.limits import check_shape
from atoll.operators import require

Parts = tuple[Traced, Traced]  # Real and imaginary.
_SHORT = 32  # Below this, the error of `_chirp_transform` is a few millionths.


def _half_spectrum(x: Traced, length: int) -> Parts:
    spectrum = x.unsqueeze(-2).apply("RFFT2D", [1, length], like=np.result_type(x.dtype, np.complex64))
    return spectrum.apply("REAL", like=x).squeeze(-2), spectrum.apply("IMAG", like=x).squeeze(-2)


def _mirrored(half: Parts, length: int) -> Parts:
    """The whole spectrum of a real signal, from its first half."""
    bins = half[0].arange(length)
    places = bins.at_most(length - bins)
    real, imaginary = (each.take(places, -1) for each in half)
    return real, (places < bins).choose(-imaginary, imaginary)


def _spectrum(parts: list[Traced], length: int, onesided: bool) -> Parts:
    """Along the last axis, of a signal with one part or two."""
    require(len(parts) in (1, 2), "the last axis must hold a real number or a complex one")
    halves = [_half_spectrum(part, length) for part in parts]
    (real, imaginary), *other = halves if onesided else [_mirrored(half, length) for half in halves]
    return (real - other[0][1], imaginary + other[0][0]) if other else (real, imaginary)


@maps("DFT")
def fourier(
    x: Traced,
    dft_length: Traced | None = None,
    axis: Traced | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
    version: int = 20,
) -> Traced:
    along = x.axis(axis.integer() if axis else 1 if version < 20 else -2)
    require(x.shape[-1] <= 2, "the last axis must hold a real number or a complex one")
    parts, size = [x.pick(-1, part).moveaxis(along, -1) for part in range(x.shape[-1])], x.shape[along]
    length = dft_length.integer() if dft_length else 2 * (size - 1) if inverse and onesided else size
    if not inverse:
        result = list(_spectrum(parts, length, onesided))
    else:
        if onesided:
            real, imaginary = (each.pad({each.rank - 1: (0, length // 2 + 1 - size)}) for each in parts)
            parts = list(_mirrored((real, imaginary), length))
        real, imaginary = _spectrum([parts[0], *(-each for each in parts[1:])], length, False)
        result = [real / length] if onesided else [real / length, -imaginary / length]
    return stack([each.moveaxis(-1, along) for each in result], -1)


def _chirp_transform(length: int) -> np.ndarray:
    """The matrix of Bluestein's transform, with every angle rounded to float32 as ONNX Runtime rounds it.

    Vocoders feed on the phase of bins that are zero but for this error, so it decides their waveform.
    """
    size, pi = 1 << (2 * length - 2).bit_length(), np.float32(np.pi)
    n, k = np.arange(length, dtype=np.float32), np.arange(size)
    chirp = np.exp(1j * (-pi * n * n / np.float32(length)).astype(float))
    turns = np.exp(1j * (k.astype(np.float32) * (-2 * pi / np.float32(size))).astype(float))
    rounds = [np.where(k[:, None] & bit, turns[k * bit % size], 1) for bit in 1 << k[: size.bit_length() - 1]]
    radix_two = np.prod(rounds, 0)
    taps = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    filtered = (chirp[:, None] * radix_two[:length] * (taps @ radix_two)) @ radix_two / size
    return filtered[:, -k[:length]] * chirp


@maps("STFT")
def short_time_fourier(
    x: Traced,
    frame_step: Traced,
    window: Traced | None = None,
    frame_length: Traced | None = None,
    *,
    onesided: bool = True,
) -> Traced:
    x, step = x.unsqueeze(-1) if x.rank == 2 else x, frame_step.integer()
    length = frame_length.integer() if frame_length else window.size if window else x.shape[1]
    require(step > 0 and 0 < length <= x.shape[1] and x.shape[2] <= 2, f"its frames do not fit {x.tensor}")
    places = (x.arange((x.shape[1] - length) // step + 1) * step).unsqueeze(1) + x.arange(length)
    frames = [x.pick(2, part).take(places, 1) for part in range(x.shape[2])]
    frames = [each * window if window else each for each in frames]
    if length < _SHORT and length.bit_count() > 1 and len(frames) == 1 and x.dtype == np.float32:
        matrix = _chirp_transform(length)[:, : length // 2 + 1 if onesided else length]
        parts = frames[0] @ np.ascontiguousarray(matrix, np.complex64).view(np.float32)
        return parts.reshape([*parts.shape[:2], matrix.shape[1], 2])
    return stack(_spectrum(frames, length, onesided), -1)


@maps("MelWeightMatrix")
def mel_weights(count: Traced, dft_length: Traced, rate: Traced, lowest: Traced, highest: Traced) -> Traced:
    """Triangles whose corners are whole bins, evenly spaced in mels."""
    bands, length = int(count.number()), int(dft_length.number())
    check_shape("the matrix", (length // 2 + 1, bands), 8)
    low, high = (np.log1p(each.number() / 700) for each in (lowest, highest))
    hertz = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False))
    corners, bins = (length + 1) * hertz // rate.number(), np.arange(length // 2 + 1)[:, None]
    left, top, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < top, (bins - left) / (top - left), (right - bins) / (right - top))
    return count.writer.value(np.where(bins == top, 1, np.fmax(slopes, 0)))
