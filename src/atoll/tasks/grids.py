"""The grids of cells over an image, from each of which a detector proposes boxes."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

Size = tuple[int, int]  # Height and width.

# The usual three levels, then those of the P6, P2 and tiny variants.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
# For strides of 8, 16 and 32, the width and height of three anchors.
ANCHORS = {
    "yolov5": (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326),
    "yolov7": (12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401),
}


class AnchorGrid(NamedTuple):
    """An output that holds a box, a score for any object and class scores, for three anchors to a cell."""

    stride: int
    columns: int
    axes: str  # The order of its anchors, columns and places.


def anchor_grid(shape: tuple[int, ...], size: Size) -> AnchorGrid | None:
    for stride in (4, 8, 16, 32, 64):
        cells = size[0] / stride, size[1] / stride
        if shape[:-1] == (1, 3, *cells) and shape[-1] > 5:
            return AnchorGrid(stride, shape[-1], "apc")
        for axes, place in ("acp", 1), ("pac", 3):
            if shape[:place] + shape[place + 1 :] == (1, *cells) and len(shape) == 4:
                columns, rest = divmod(shape[place], 3)
                if columns > 5 and not rest:
                    return AnchorGrid(stride, columns, axes)
    return None


@lru_cache(maxsize=16)
def cell_centres(size: Size, count: int) -> np.ndarray | None:
    """[3, count]: each cell's y and x in cells, and its stride. None if no usual grids have so many."""
    for strides in _STRIDES:
        grids = [(-(-size[0] // stride), -(-size[1] // stride), stride) for stride in strides]
        if sum(rows * columns for rows, columns, _ in grids) == count:
            return np.hstack(
                [
                    np.vstack([np.indices((rows, columns)).reshape(2, -1) + 0.5, [stride] * (rows * columns)])
                    for rows, columns, stride in grids
                ]
            )
    return None


def anchors_per_cell(size: Size, rows: int) -> int:
    """One, or three as in YOLOv5, or 0 if a table of so many rows covers no usual grids."""
    fitting = (each for each in (1, 3) if rows % each == 0 and cell_centres(size, rows // each) is not None)
    return next(fitting, 0)


@lru_cache(maxsize=16)
def ssd_anchors(size: Size, count: int) -> np.ndarray | None:
    """[4, count]: x, y, width and height as shares, for the six layers of TensorFlow's mobile SSDs.

    None if those would not have so many.
    """
    grids = [(-(-size[0] // stride), -(-size[1] // stride)) for stride in (16, 32, 64, 128, 256, 512)]
    if count != sum(rows * columns * (6 if layer else 3) for layer, (rows, columns) in enumerate(grids)):
        return None
    scales, layers = [*(0.2 + 0.15 * layer for layer in range(6)), 1.0], []
    for layer, (rows, columns) in enumerate(grids):
        scale = scales[layer]
        shapes = [(scale, 1.0) if layer else (0.1, 1.0), (scale, 2.0), (scale, 0.5)]
        shapes += [(scale, 3.0), (scale, 1 / 3), (math.sqrt(scale * scales[layer + 1]), 1.0)] * (layer > 0)
        sizes = [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for side, ratio in shapes]
        centres = [((x + 0.5) / columns, (y + 0.5) / rows) for y in range(rows) for x in range(columns)]
        layers += [(*centre, *each) for centre in centres for each in sizes]
    anchors = np.array(layers).T
    anchors[2:] *= min(size) / np.array([[size[1]], [size[0]]])
    return anchors
