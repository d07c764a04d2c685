"""The results of an SSD-style detector."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from atoll.coral.adapters import common
from atoll.detections import decode_ssd

if TYPE_CHECKING:
    from atoll.tflite.interpreter import Interpreter


class BBox(NamedTuple):
    xmin: float
    ymin: float
    xmax: float
    ymax: float

    @property
    def width(self) -> float:
        return self.xmax - self.xmin

    @property
    def height(self) -> float:
        return self.ymax - self.ymin

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def valid(self) -> bool:
        return min(self.width, self.height) >= 0

    def scale(self, sx: float, sy: float) -> BBox:
        return BBox(self.xmin * sx, self.ymin * sy, self.xmax * sx, self.ymax * sy)

    def translate(self, dx: float, dy: float) -> BBox:
        return BBox(self.xmin + dx, self.ymin + dy, self.xmax + dx, self.ymax + dy)

    def map(self, f: Callable[[float], float]) -> BBox:
        return BBox(*(f(coordinate) for coordinate in self))

    @staticmethod
    def intersect(a: BBox, b: BBox) -> BBox:
        """The overlap, which is not `valid` if there is none."""
        return BBox(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))

    @staticmethod
    def union(a: BBox, b: BBox) -> BBox:
        """The smallest box that holds both."""
        return BBox(*map(min, a[:2], b[:2]), *map(max, a[2:], b[2:]))

    @staticmethod
    def iou(a: BBox, b: BBox) -> float:
        """Intersection over union, from 0 for boxes apart to 1 for the same box."""
        overlap = BBox.intersect(a, b)
        shared = overlap.area if overlap.valid else 0
        return shared / (a.area + b.area - shared) if shared else 0.0


class Object(NamedTuple):
    id: int
    score: float
    bbox: BBox


def get_objects(
    interpreter: Interpreter,
    score_threshold: float = -math.inf,
    image_scale: tuple[float, float] = (1.0, 1.0),
) -> list[Object]:
    """The objects that reach the threshold, best first.

    Boxes are in whole pixels of the original image, which was scaled by `image_scale` to make the input.
    """
    outputs = [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]
    found = decode_ssd(outputs, threshold=score_threshold)
    width, height = common.input_size(interpreter)
    scale = width / image_scale[0], height / image_scale[1]
    return [
        Object(number, score, BBox(left, top, right, bottom).scale(*scale).map(int))
        for number, score, (top, left, bottom, right) in zip(*(part.tolist() for part in found), strict=True)
    ]
