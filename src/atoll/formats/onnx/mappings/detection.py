"""Non-maximum suppression."""

from __future__ import annotations

import math

import numpy as np

from atoll.formats.onnx.mapping import maps
from atoll.formats.onnx.values import Traced, join, stack, varies
from atoll.graph.limits import MAX_CAPACITY


@maps("NonMaxSuppression")
def suppress(
    boxes: Traced,
    scores: Traced,
    most: Traced | None = None,
    overlap: Traced | None = None,
    least: Traced | None = None,
    *,
    center_point_box: bool = False,
) -> Traced:
    """Each class of each image is a set of its own. A row is an image, a class and a box."""
    count = MAX_CAPACITY if varies(boxes.shape[1]) else boxes.shape[1]
    limit = 0 if not most else count if most.data is None else min(most.integer(), count)
    if limit <= 0 or scores.empty:
        return boxes.writer.value(np.zeros((0, 3), np.int64))
    first, second = boxes.moveaxis(2, 1).unsqueeze(1).parts(2, 2)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = join([first.at_most(second), first.at_least(second)], 2)
    settings = stack([scores.beside(each).single() for each in (overlap or 0, least or -math.inf, 0)], 0)
    inputs = corners, scores.unsqueeze(2), settings
    numbers, _ = boxes.writer.several("SUPPRESS", inputs, [np.int32, np.float32], limit=limit)
    kept = numbers >= 0
    if most and most.data is None:
        kept &= most.arange(numbers.shape[2], np.int64) < most.single()
    places = kept.apply("WHERE", like=np.int64)
    chosen = numbers.apply("GATHER_ND", places).apply("EXPAND_DIMS", 1).cast(np.int64)
    return join([places.apply("SLICE", [0, 0], [-1, 2]), chosen], 1)
