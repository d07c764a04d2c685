"""Cutting sound into the windows that a model takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from atoll.errors import InputError

if TYPE_CHECKING:
    from soxr import ResampleStream

    from atoll.compiler.ports import Port
    from atoll.tasks.model import TaskModel
    from atoll.tasks.settings import TaskSettings

UNKNOWN_RATE = """\
nothing in the model says which sample rate it expects; say it with --sample-rate \
(in Python, sample_rate=). The usual choices:
  --sample-rate 16000    speech and wake words, and YAMNet
  --sample-rate 22050    music, as for models that were trained with librosa
  --sample-rate 32000    Perch and PANNs
  --sample-rate 44100    Teachable Machine
  --sample-rate 48000    BirdNET"""

MOST_CHANNELS = 64
_LEAST_WINDOW = 16
_LEAST_TAIL = 0.1  # Of a window. A shorter end, padded with zeros, would only be reported as silence.


def takes_waveform(port: Port) -> bool:
    """Whether the input is one row of values whose range suits samples and not spectral features."""
    if not _LEAST_WINDOW <= math.prod(port.shape) == max(port.shape, default=0):
        return False
    if port.scale:
        return port.scale * np.iinfo(port.dtype).max <= 2
    return port.dtype.kind == "f" or port.dtype == np.int16


class SoundInput(NamedTuple):
    port: Port
    rate: int
    window: int  # In samples,
    hop: int  # as is this.

    @classmethod
    def of(cls, model: TaskModel, settings: TaskSettings) -> SoundInput:
        if not (rate := settings.sample_rate or model.outline["sample_rate"]):
            raise InputError(UNKNOWN_RATE)
        window = math.prod(model.net.inputs[0].shape)
        return cls(
            model.net.inputs[0], rate, window, max(1, round(settings.hop * rate)) if settings.hop else window
        )

    def times(self, first: int, samples: np.ndarray) -> tuple[float, float]:
        return round(first / self.rate, 4), round((first + len(samples)) / self.rate, 4)


class Windows:
    """Cuts blocks of samples into windows, and gives each with the number of its first sample."""

    def __init__(self, window: int, hop: int) -> None:
        self._window, self._hop = window, hop
        self._held = np.empty(0, np.float32)  # The samples from `_start` up to `read`.
        self._start = self._covered = self.read = 0

    def add(self, block: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        self._held = np.concatenate([self._held, block[max(0, self._start - self.read) :]])
        self.read += len(block)
        while len(held := self._held) >= self._window:
            start = self._start
            self._covered, self._start, self._held = (
                start + self._window,
                start + self._hop,
                held[self._hop :],
            )
            yield start, held[: self._window]

    def rest(self) -> Iterator[tuple[int, np.ndarray]]:
        """A last, short window, unless it would add too little."""
        if not self._covered or self.read - max(self._start, self._covered) >= _LEAST_TAIL * self._window:
            yield self._start, self._held


def windows(blocks: Iterable[np.ndarray], window: int, hop: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each window's start and samples. The last may be short, and comes before any error from `blocks`."""
    cutter = Windows(window, hop)
    try:
        for block in blocks:
            yield from cutter.add(block)
    except InputError:
        if cutter.read:
            yield from cutter.rest()
        raise
    yield from cutter.rest()


def resampler(given: int, wanted: int) -> ResampleStream | None:
    if given == wanted:
        return None
    from soxr import ResampleStream

    return ResampleStream(given, wanted, 1, dtype="float32")


def mono(stored: np.ndarray) -> np.ndarray:
    """From [length, channels] of floats or of integers at their type's full scale."""
    samples, channels = stored.astype(np.float32), stored.shape[1]
    full = 1 if stored.dtype.kind == "f" else 1 << (8 * stored.itemsize - 1)
    if stored.dtype.kind == "u":
        samples -= full
    return samples @ np.full(channels, 1 / (channels * full), np.float32)


def stored(port: Port, samples: np.ndarray) -> np.ndarray:
    """A window as the input holds it, padded with zeros."""
    real = np.zeros(port.shape, np.float32)
    real.reshape(-1)[: len(samples)] = samples
    if port.scale:
        return port.quantize(real)
    if port.dtype == np.int16:
        real = np.rint(real * 32768).clip(-32768, 32767)
    return real.astype(port.dtype, copy=False)
