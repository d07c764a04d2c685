"""The grids of cells over an image, from each of which a YOLO proposes boxes."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

Size = tuple[int, int]  # Height and width.

# The usual three levels, then those of the P6, P2 and tiny variants.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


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
