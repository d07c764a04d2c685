"""From a camera's frame to a model's image: cropping, resizing, letterboxing and colours in one step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.errors import InputError
from atoll.graph import Node, Shape
from atoll.graph.sampling import MATRIX_BITS, MAX_TAPS, WINDOW, Column, Row, Setting
from atoll.operators import checks
from atoll.operators.definition import Operator, require
from atoll.operators.registry import register

OUTSIDE = "a sampled pixel lies outside the frame"


@register
class SampleFrame(Operator):
    """An image from three planes of bytes, by tables of rows and columns. See `graph/sampling.py`."""

    name = "SAMPLE_FRAME"
    internal = True
    arity = (6, 6)
    results = 1

    channels: int = 3  # Grey, three colours, or those and an opaque alpha.
    planar: bool = False

    def infer(self, node: Node) -> Sequence[Shape | None]:
        *planes, rows, columns, settings = node.operands
        require(not any(t.quantized for t in (*node.operands, node.output)), "takes nothing quantized")
        require(self.channels in (1, 3, 4), "gives 1, 3 or 4 channels")
        for plane in planes:
            require(checks.typed(plane, "uint8").rank == 1, f"{plane} must be a row of bytes")
        require(rows.rank == columns.rank == 3, "its tables must have three axes")
        height, width = rows.shape[0], columns.shape[2]
        require(height > 0 and width > 1, "the image must be two pixels wide or more")
        checks.shaped(checks.typed(rows, "int32"), (height, MAX_TAPS, Row.COUNT))
        checks.shaped(checks.typed(columns, "int32"), (MAX_TAPS, Column.COUNT, width))
        checks.shaped(checks.typed(settings, "int32"), (Setting.COUNT,))
        checks.typed(node.output, "uint8")
        return [(1, self.channels, height, width) if self.planar else (1, height, width, self.channels)]

    def work(self, node: Node) -> int:
        return 16 * node.output.size

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        *planes, rows, columns, settings = inputs
        used = rows[:, 0, Row.FRACTION] >= 0
        down, across = settings[[Setting.TAPS_DOWN, Setting.TAPS_ACROSS]].clip(1, MAX_TAPS)
        sums = np.zeros((np.count_nonzero(used), columns.shape[2], 3), np.int32)
        for row in rows[used].view(np.uint32).astype(np.int64).transpose(1, 2, 0)[:down]:
            for column in columns.view(np.uint32).astype(np.int64)[:across]:
                sums += _tap(planes, row[..., None], column, bool(settings[Setting.CHROMA]))
        matrix = settings[Setting.MATRIX :].reshape(3, 4)
        colours = ((sums @ matrix[:, :3].T + matrix[:, 3]) >> MATRIX_BITS).clip(0, 255)
        image = np.full((len(rows), columns.shape[2], 4), settings[Setting.FILL] & 255, np.uint8)
        inside = columns[0, Column.FRACTION, :, None] >= 0
        image[used, :, :3] = np.where(inside, colours, image[used, :, :3])
        image[..., 3] = 255
        image = image[None, ..., : self.channels]
        return [image.transpose(0, 3, 1, 2) if self.planar else image]


def _tap(planes: Sequence[np.ndarray], row: np.ndarray, column: np.ndarray, chroma: bool) -> np.ndarray:
    """[rows, columns, 3]: one bilinear sample for each pixel."""
    starts = column[Column.START]
    top, bottom = (_read(planes[0], row[side] + starts, WINDOW) for side in (Row.TOP, Row.BOTTOM))
    window = _blend(top, bottom, row[Row.FRACTION]).astype(np.uint8).view("<u8")[..., 0]
    left, right = (
        (window >> (column[side] & 56).astype(np.uint64))[..., None].view(np.uint8)[..., :3]
        for side in (Column.LEFT, Column.RIGHT)
    )
    values = _blend(left, right, column[Column.FRACTION])
    for channel, side in ((1, Row.SECOND), (2, Row.THIRD)) if chroma else ():
        values[..., channel] = _read(planes[channel], row[side] + column[Column.CHROMA], 1)[..., 0]
    return values


def _read(plane: np.ndarray, starts: np.ndarray, count: int) -> np.ndarray:
    if starts.size and starts.max() + count > plane.size:
        raise InputError(OUTSIDE)
    return plane[starts[..., None] + np.arange(count)]


def _blend(a: np.ndarray, b: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    weight = (fraction[..., None] & 255).astype(np.int32)
    return np.ascontiguousarray((a * (256 - weight) + b * weight + 128) >> 8)
