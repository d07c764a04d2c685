"""What tasks give. Positions are in the pixels of the frame, and times in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from atoll.tasks.geometry import Framing


class MaskCells(NamedTuple):
    """A mask at the model's resolution: those of `cells` that hold `value`, within the framing's bounds."""

    cells: np.ndarray
    value: int
    framing: Framing

    def over_frame(self) -> np.ndarray:
        left, top, width, height, (xmin, ymin, xmax, ymax), size = self.framing

        def nearest(first: int, last: int, start: float, extent: float, count: int) -> np.ndarray:
            return ((np.arange(first, last) + 0.5 - start) * (count / extent)).astype(int).clip(0, count - 1)

        rows = nearest(ymin, ymax, top, height, self.cells.shape[0])
        columns = nearest(xmin, xmax, left, width, self.cells.shape[1])
        mask = np.zeros(size, bool)
        mask[ymin:ymax, xmin:xmax] = (self.cells == self.value)[rows][:, columns]
        return mask


@dataclass(frozen=True)
class Finding:
    index: int
    label: str


@dataclass(frozen=True)
class Classification(Finding):
    score: float


@dataclass(frozen=True)
class Keypoint(Classification):
    x: int
    y: int


@dataclass(frozen=True)
class SoundEvent(Classification):
    start: float
    end: float


@dataclass(frozen=True)
class Detection(Classification):
    xmin: int
    ymin: int
    xmax: int
    ymax: int
    keypoints: tuple[Keypoint, ...] = field(default=(), repr=False)
    cells: MaskCells | None = field(default=None, repr=False, compare=False)

    @property
    def mask(self) -> np.ndarray | None:
        """Whether each of the frame's pixels belongs to the object, if a `Segmenter` found it."""
        return self.cells.over_frame() if self.cells else None


@dataclass(frozen=True)
class Segment(Finding):
    share: float  # Of the pixels.
    cells: MaskCells = field(repr=False, compare=False)

    @property
    def mask(self) -> np.ndarray:
        """Whether each of the frame's pixels is of this class."""
        return self.cells.over_frame()


def short(value: float) -> float:
    """Without the digits that widening a float32 adds."""
    return float(f"{value:.6g}")
