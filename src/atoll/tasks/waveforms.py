"""Cutting sound into the windows that a model takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from atoll.errors import InputError

if TYPE_CHECKING:
    from atoll.compiler.ports import Port

UNKNOWN_RATE = """\
nothing in the model says which sample rate it expects; say it with --sample-rate. The usual choices:
  --sample-rate 16000    speech and wake words, and YAMNet
  --sample-rate 22050    music, as for models that were trained with librosa
  --sample-rate 32000    Perch and PANNs
  --sample-rate 44100    Teachable Machine
  --sample-rate 48000    BirdNET"""

_LEAST_WINDOW = 16
_LEAST_TAIL = 0.1  # Of a window. A shorter end, padded with zeros, would only be reported as silence.


def takes_waveform(port: Port) -> bool:
    """Whether the input is one row of values whose range suits samples and not spectral features."""
    if not _LEAST_WINDOW <= math.prod(port.shape) == max(port.shape, default=0):
        return False
    if port.scale:
        return port.scale * np.iinfo(port.dtype).max <= 2
    return port.dtype.kind == "f" or port.dtype == np.int16


def windows(blocks: Iterable[np.ndarray], window: int, hop: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each window's start and samples. The last may be short, and comes before any error from `blocks`."""
    held = np.empty(0, np.float32)  # The samples from `start` up to `read`.
    start = read = covered = 0
    fault = None
    try:
        for block in blocks:
            held = np.concatenate([held, block[max(0, start - read) :]])
            read += len(block)
            while len(held) >= window:
                yield start, held[:window]
                covered, start, held = start + window, start + hop, held[hop:]
    except InputError as error:
        fault = error
    if (not covered and (read or not fault)) or read - max(start, covered) >= _LEAST_TAIL * window:
        yield start, held
    if fault:
        raise fault


def stored(port: Port, samples: np.ndarray) -> np.ndarray:
    """A window as the input holds it, padded with zeros."""
    real = np.zeros(port.shape, np.float32)
    real.reshape(-1)[: len(samples)] = samples
    if port.scale:
        return port.quantize(real)
    if port.dtype == np.int16:
        real = np.rint(real * 32768).clip(-32768, 32767)
    return real.astype(port.dtype, copy=False)
