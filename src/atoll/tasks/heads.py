"""The kinds of head that a detector may end in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from atoll.errors import ModelError
from atoll.tasks.grids import Size
from atoll.tasks.pixels import Scaling

Shape = tuple[int, ...]
Sample = Callable[[], Sequence[np.ndarray]]  # Gives the real outputs for some image.

BINS = 16  # Of each side's distance, in a YOLO head that leaves its boxes undecoded.
# What a row holds, in each kind of head that is one table. Keypoints or mask weights may follow.
TABLES = {
    "centres": "centre, size and class scores, as YOLOv8 and 11",
    "corners": "two corners and class scores, as YOLOv10 and 26 without their selection",
    "objectness": "centre, size, a score for any object and class scores, as YOLOv5 and 7",
    "offsets": "as objectness, but with boxes that are still relative to their cells, as YOLOX",
    "selected": "two corners, a score and a class, as end-to-end exports",
}
# The other kinds of head, which their outputs' shapes tell apart.
SEVERAL = {
    "ssd": "a count, classes, scores and boxes, as TensorFlow's post-processing gives them",
    "anchored": "an SSD's box codes and class scores",
    "split": "binned distances and class logits, as a YOLO that is cut for the Coral",
    "paired": "corners and class scores, as YOLO-NAS",
    "flat": "a row of image, corners, score and class for each object, as YOLO-NAS or 7 with suppression",
    "queries": "centres and sizes, and class logits, as DETR and RF-DETR",
    "listed": "corners, scores and classes, as D-FINE",
    "counted": "a count beside corners, scores and classes, as YOLO-NAS exports by default",
    "grids": "for each stride, a grid with three anchors to a cell, as YOLOv5 and 7 before their decoding",
}
MOST_ROWS = 1024  # Of queries, or in an output whose length depends on the data.
COCO_KEYPOINT_COLUMNS = 17 * 3


class UnknownHeadError(ModelError):
    """The outputs are a detector's, but nothing says how to read them."""


class Head(NamedTuple):
    kind: str  # One of `TABLES` or of `SEVERAL`.
    size: Size
    classes: int | None = None
    places: tuple[int, ...] = ()  # The outputs that are read, in the order that `decoding` takes them.
    transposed: bool = False  # The table has a column for each box.
    scaling: Scaling | None = None  # Of pixels, if every model with such a head was trained on the same.
    logits: bool = False  # The scores have yet to go through the logistic function.
    keypoints: tuple[int, int] = (0, 0)  # How many end each row, and the numbers in each.
    masks: int = 0  # How many weights end each row. The last place then holds their prototypes,
    masks_last: bool = False  # perhaps with their channels last.
    shapes: tuple[Shape, ...] = ()  # Room for each place, if its shape depends on the data.
    queried: bool = False  # The table's rows are a DETR's queries, whose boxes are centres and sizes.
    anchors: tuple[float, ...] = ()  # The width and height of each, from the finest of the grids.
    softmax: bool = False  # The logits go through that instead, and the last of them is for "nothing".

    @property
    def suppresses(self) -> bool:
        """Whether repeated boxes are still to be dropped."""
        return not self.queried and self.kind not in (
            "ssd",
            "selected",
            "flat",
            "listed",
            "counted",
            "queries",
        )

    @property
    def fit(self) -> str:
        """How frames were fitted to its image in training."""
        if self.queried or self.kind in ("ssd", "anchored", "listed", "queries"):
            return "stretch"
        return "corner" if self.kind == "offsets" else "letterbox"

    @property
    def colours(self) -> str:
        return "bgr" if self.kind == "offsets" else "rgb"

    def boxes_only(self) -> Head:
        unread = (2 if self.kind == "split" else 1) if self.masks else 0
        return self._replace(places=self.places[: len(self.places) - unread], keypoints=(0, 0), masks=0)


class HeadHints(NamedTuple):
    """What the caller knows."""

    kind: str | None = None  # One of `TABLES`.
    classes: int | None = None
    expected: bool = False  # This is a detector, however unusual its shapes.
    usual: bool = False  # A table holds centres and sizes, unless the model shows otherwise.
    anchors: tuple[float, ...] = ()
