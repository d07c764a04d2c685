"""Where a model's image lies in a frame, and the tables by which SAMPLE_FRAME reads it from there.

Positions are worked out in whole numbers, so that they are the same on every machine.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from atoll.errors import InputError
from atoll.graph.sampling import MATRIX_BITS, MAX_TAPS, WINDOW, Column, Row
from atoll.tasks.frames import ByteLayout
from atoll.tasks.grids import Size

Region = tuple[int, int, int, int]  # xmin, ymin, xmax and ymax, in pixels.

FITS = ("stretch", "letterbox", "corner", "crop")
_GREY = 114  # What YOLOs are padded with in training.
_LUMA = {"601": (0.299, 0.587, 0.114), "709": (0.2126, 0.7152, 0.0722)}


class Framing(NamedTuple):
    """The model's image, with any padding, in the frame's pixels."""

    left: float
    top: float
    width: float
    height: float
    bounds: Region  # What the model saw.
    size: Size  # Of the frame.

    @classmethod
    def whole(cls, size: Size) -> Framing:
        return cls(0, 0, size[1], size[0], (0, 0, size[1], size[0]), size)

    def point(self, x: float, y: float) -> tuple[int, int]:
        """From shares of the model's image to the nearest pixel that it saw."""
        xmin, ymin, xmax, ymax = self.bounds
        return (
            round(min(xmax, max(xmin, self.left + x * self.width))),
            round(min(ymax, max(ymin, self.top + y * self.height))),
        )


class Sampling(NamedTuple):
    """What the model is to be given."""

    size: Size
    colours: str  # "rgb", "bgr" or "grey".
    fit: str
    smooth: bool  # Whether to average over the pixels that shrinking would otherwise skip.


def region_of(region: Iterable[float] | None, layout: ByteLayout) -> Region:
    """The whole pixels of the frame that a region covers."""
    if region is None:
        return 0, 0, layout.width, layout.height
    try:
        xmin, ymin, xmax, ymax = (round(float(value)) for value in region)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"a region is xmin, ymin, xmax and ymax in pixels, not {region!r}") from None
    inside = max(xmin, 0), max(ymin, 0), min(xmax, layout.width), min(ymax, layout.height)
    if inside[0] >= inside[2] or inside[1] >= inside[3]:
        raise InputError(
            f"the region {(xmin, ymin, xmax, ymax)} holds no pixel of the {layout.width}x{layout.height} "
            "frame; give xmin, ymin, xmax and ymax in pixels"
        )
    return inside


@lru_cache(maxsize=64)
def tables(layout: ByteLayout, region: Region, wanted: Sampling) -> tuple[list[np.ndarray], Framing]:
    height, width = wanted.size
    down, across = _spans(region, wanted)

    rows = np.zeros((height, MAX_TAPS, Row.COUNT), np.int32)
    rows[:, 0, Row.FRACTION] = -1
    top, bottom, fraction, nearest = down.taps(wanted.smooth)
    fields = top * layout.stride, bottom * layout.stride, fraction
    chroma = (nearest // 2 * stride for stride in layout.chroma_strides)
    rows[down.places, : top.shape[1]] = np.stack([*fields, *chroma], axis=2)

    columns = np.zeros((MAX_TAPS, Column.COUNT, width), np.int32)
    columns[0, Column.FRACTION] = -1
    left, right, fraction, nearest = (each.T for each in across.taps(wanted.smooth))
    start = np.minimum(left * layout.step, layout.row_bytes - WINDOW)
    shifts = (8 * (side * layout.step - start) for side in (left, right))
    filled = [start, *shifts, fraction, nearest // 2 * layout.chroma_step]
    columns[: len(left), :, across.places] = np.stack(filled, axis=1)

    taps = top.shape[1], len(left)
    matrix = _matrix(layout.colours, wanted.colours, taps[0] * taps[1])
    settings = np.array([*taps, layout.chroma_step > 0, _GREY, *matrix], np.int32)
    (x, x_extent), (y, y_extent) = across.covered(width), down.covered(height)
    bounds = across.first, down.first, across.first + across.length, down.first + down.length
    return [rows, columns, settings], Framing(x, y, x_extent, y_extent, bounds, (layout.height, layout.width))


class _AxisSpan(NamedTuple):
    """On one axis, `length` of the frame's pixels from `first` become `pixels` of the image's from `at`."""

    first: int
    length: int
    at: int
    pixels: int

    @property
    def places(self) -> slice:
        return slice(self.at, self.at + self.pixels)

    def taps(self, smooth: bool) -> tuple[np.ndarray, ...]:
        """Each [pixels, taps]: the pixels on either side, the weight of the second, and the nearer."""
        each = min(-(-self.length // (2 * self.pixels)), MAX_TAPS) if smooth else 1
        total = self.pixels * each
        centres = np.arange(1, 2 * total, 2, dtype=np.int64).reshape(-1, each)
        positions = (centres * (256 * self.length) + total) // (2 * total) - 128
        positions = np.minimum(np.maximum(positions, 0), 256 * (self.length - 1)) + 256 * self.first
        return positions >> 8, positions + 255 >> 8, positions & 255, positions + 128 >> 8

    def covered(self, size: int) -> tuple[float, float]:
        """Where all `size` of the image's pixels would start in the frame, and how far they would reach."""
        scale = self.length / self.pixels
        return self.first - self.at * scale, size * scale


def _spans(region: Region, wanted: Sampling) -> list[_AxisSpan]:
    firsts, lengths = (region[1], region[0]), (region[3] - region[1], region[2] - region[0])
    scales = [size / length for size, length in zip(wanted.size, lengths, strict=True)]
    spans = []
    for first, length, size in zip(firsts, lengths, wanted.size, strict=True):
        kept = max(1, round(size / max(scales))) if wanted.fit == "crop" else length
        pixels = max(1, round(length * min(scales))) if wanted.fit in ("letterbox", "corner") else size
        at = (size - pixels) // 2 if wanted.fit == "letterbox" else 0
        spans.append(_AxisSpan(first + (length - kept) // 2, kept, at, pixels))
    return spans


@lru_cache(maxsize=64)
def _matrix(given: str, wanted: str, taps: int) -> list[int]:
    """From the sums of so many taps to the model's channels, rounded."""
    rows = _to_rgb(given)
    if wanted == "grey":
        rows = [
            [math.fsum(w * row[n] for w, row in zip(_LUMA["601"], rows, strict=True)) for n in range(4)]
        ] * 3
    return [
        round(value * (1 << MATRIX_BITS))
        for *factors, constant in (rows[::-1] if wanted == "bgr" else rows)
        for value in (*(factor / taps for factor in factors), constant + 0.5)
    ]


def _to_rgb(colours: str) -> list[list[float]]:
    if colours in ("rgb", "bgr", "grey"):
        order = {"rgb": (0, 1, 2), "bgr": (2, 1, 0), "grey": (0, 0, 0)}[colours]
        return [[float(n == channel) for n in range(4)] for channel in order]
    standard, _, full = colours.partition("-")
    red, green, blue = _LUMA[standard]
    black, gain, spread = (0, 1.0, 2.0) if full else (16, 255 / 219, 255 / 112)
    u, v = spread * (1 - blue), spread * (1 - red)
    pairs = (0, v), (-u * blue / green, -v * red / green), (u, 0)
    return [[gain, a, b, -black * gain - 128 * (a + b)] for a, b in pairs]
