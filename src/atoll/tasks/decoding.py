"""The nodes that come after a detector: decoding its boxes, and choosing among them.

Every tensor here has a column for each box. A box is left, top, right and bottom, as shares of the image.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.graph import Graph, Tensor
from atoll.tasks.grids import anchor_grid, cell_centres, ssd_anchors
from atoll.tasks.heads import BINS, Head
from atoll.tasks.nodes import Sketch
from atoll.tasks.stored import PortKind

_SSD_SCALES = np.array([[10], [10], [5], [5]])  # Of TensorFlow's box coder.


class _Candidates(NamedTuple):
    boxes: Tensor
    scores: Tensor
    classes: Tensor
    rest: Tensor | None = None  # Keypoints or mask weights, as they are stored.


def findings_graph(head: Head, kinds: Sequence[PortKind], limit: int, filled: bool = False) -> Graph:
    """Takes the outputs at `head.places`, and the `limits`: a score to pass, an overlap that is too much, and
    1 if only boxes of one class compete.

    Gives how many boxes pass, and a row for each of the best: its class, its score and its box. Then come
    its keypoints or its mask, if the head has them. If `filled`, it gives only `limit` rows as Frigate takes
    them: each box is top, left, bottom and right within the image, and zeros follow the last.
    """
    b = Sketch("findings")
    outputs, limits = list(map(b.stored, kinds)), b.input("limits", (3,))
    least, overlap, apart = (b.reshape(b.rows(limits, n), ()) for n in range(3))
    found = _READERS.get(head.kind, _table)(b, head, outputs)
    finite = b.node("EQUAL", b.sum(b.multiply(found.boxes, 0.0), 0, keep_dims=True), 0.0)
    passing = b.node("LOGICAL_AND", finite, b.node("GREATER", found.scores, least))
    scores = b.reshape(b.where(passing, found.scores, -math.inf), (-1,))
    boxes, rows, limit = found.boxes, limit, min(limit, scores.size)
    if head.kind not in ("ssd", "split", "anchored", "queries", "grids"):
        boxes = _in_shares(b, head, boxes, finite, passing)
    if head.suppresses:
        # Each class's boxes are moved to a place of their own, where no other's can overlap them.
        near = b.node("MINIMUM", b.node("MAXIMUM", boxes, -1.0), 2.0)
        moved = b.transpose(b.add(near, b.multiply(found.classes, b.multiply(apart, 4.0))), (1, 0))
        numbers, count = b.several("NON_MAX_SUPPRESSION_V4", moved, scores, limit, overlap, least)
    else:
        numbers, count = b.several("TOPK_V2", scores, limit)[1], b.sum(b.cast(passing, "int32"))

    def chosen(x: Tensor) -> Tensor:
        return b.transpose(b.gather(x, numbers, axis=1), (1, 0))

    if filled:
        inside = b.node("MINIMUM", b.node("MAXIMUM", b.reordered(boxes, (1, 0, 3, 2)), 0.0), 1.0)
        table = chosen(b.concatenate([found.classes, found.scores, inside], axis=0))
        table = b.where(b.node("LESS", np.arange(limit, dtype=np.int32)[:, None], count), table, 0.0)
        return b.build(b.node("PAD", table, [[0, rows - limit], [0, 0]]))
    results = [count, chosen(b.concatenate([found.classes, found.scores, boxes], axis=0))]
    if found.rest is not None:
        rest = b.real(chosen(found.rest))
        results.append(_masks(b, head, rest, outputs[-1]) if head.masks else _keypoints(b, head, rest))
    return b.build(results)


def _columns(b: Sketch, x: Tensor, transposed: bool = False) -> Tensor:
    """From an output that has a row for each box, unless it is `transposed`."""
    table = b.reshape(x, x.shape[-2:])
    return table if transposed else b.transpose(table, (1, 0))


def _best(b: Sketch, scores: Tensor, logits: bool = False) -> tuple[Tensor, Tensor]:
    """Each box's best score and its class. Only that one score need be dequantized."""
    best = b.real(b.greatest(scores, [0]))
    return b.sigmoid(best) if logits else best, b.best_row(scores)


def _corners(b: Sketch, centres: Tensor, sizes: Tensor) -> Tensor:
    halves = b.multiply(sizes, 0.5)
    return b.concatenate([b.subtract(centres, halves), b.add(centres, halves)], axis=0)


def _grid(head: Head, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's centre as x and y, and its stride."""
    cells = cell_centres(head.size, count)
    assert cells is not None
    return cells[1::-1], cells[2:]


def _sides(head: Head) -> np.ndarray:
    return np.array(head.size[::-1] * 2, np.float32)[:, None]


def _in_shares(b: Sketch, head: Head, boxes: Tensor, finite: Tensor, passing: Tensor) -> Tensor:
    """Exporters give pixels or shares. No box in shares starts far out, and none that passes ends there."""
    starts = b.greatest(b.where(finite, b.rows(boxes, 0, 2), 0.0), [0, 1])
    ends = b.greatest(b.where(passing, boxes, 0.0), [0, 1])
    in_pixels = b.node("LOGICAL_OR", b.node("GREATER", starts, 2.0), b.node("GREATER", ends, 4.0))
    return b.divide(boxes, b.where(in_pixels, _sides(head), 1.0))


def _fractional(b: Sketch, x: Tensor) -> Tensor:
    """Whether a row holds any number that is not whole, and so is not of classes."""
    between = b.node("GREATER", x, b.node("FLOOR", x))
    return b.node("REDUCE_ANY", between, [1], keep_dims=True)


def _table(b: Sketch, head: Head, outputs: Sequence[Tensor]) -> _Candidates:
    table = _columns(b, outputs[0], head.transposed)
    if head.kind == "flat":  # Each row starts with the number of its image.
        table = b.rows(table, 1, 6)
    boxes = b.real(b.rows(table, 0, 4))
    if head.kind in ("selected", "flat"):
        scores, classes = b.real(b.rows(table, 4)), b.real(b.rows(table, 5))
        if head.kind == "flat":  # YOLO-NAS puts the score first, and YOLOv7 the class.
            swapped = _fractional(b, classes)
            scores, classes = b.where(swapped, classes, scores), b.where(swapped, scores, classes)
        classes = b.node("ROUND", classes)
    else:
        assert head.classes
        first = 4 + (head.kind in ("objectness", "offsets"))
        scores, classes = _best(b, b.rows(table, first, head.classes))
        scores = b.multiply(scores, b.real(b.rows(table, 4))) if first == 5 else scores
    if head.queried or head.kind in ("centres", "objectness", "offsets"):
        centres, sizes = b.rows(boxes, 0, 2), b.rows(boxes, 2, 2)
        if head.kind == "offsets":
            cells, strides = _grid(head, table.shape[1])
            centres = b.multiply(b.add(centres, cells - 0.5), strides)
            sizes = b.multiply(b.node("EXP", sizes), strides)
        boxes = _corners(b, centres, sizes)
    more = head.masks or math.prod(head.keypoints)
    return _Candidates(boxes, scores, classes, b.rows(table, table.shape[0] - more, more) if more else None)


def _split(b: Sketch, head: Head, outputs: Sequence[Tensor]) -> _Candidates:
    """Each side's distance from a cell's centre is the mean of a softmax over its bins."""
    bins, logits = outputs[:2]
    weights = b.softmax(b.real(b.reshape(bins, (-1, 4, BINS))))
    distances = _columns(b, b.sum(b.multiply(weights, np.arange(BINS)), 2))
    cells, strides = _grid(head, distances.shape[1])
    corners = b.add(b.multiply(distances, [[-1], [-1], [1], [1]]), np.tile(cells, (2, 1)))
    boxes = b.multiply(corners, strides / _sides(head))
    return _Candidates(
        boxes, *_best(b, _columns(b, logits), True), _columns(b, outputs[2]) if head.masks else None
    )


def _grids(b: Sketch, head: Head, outputs: Sequence[Tensor]) -> _Candidates:
    """A centre lies up to half a cell outside its own, and a size is up to four times its anchor's."""
    levels = []
    for x, anchors in zip(outputs, np.reshape(head.anchors, (-1, 3, 2)), strict=True):
        grid = anchor_grid(x.shape, head.size)
        assert grid
        cells = np.indices([side // grid.stride for side in head.size]).reshape(2, -1)[::-1]
        lengths = {"a": 3, "c": grid.columns, "p": cells.shape[1]}
        ordered = b.transpose(
            b.reshape(x, [lengths[axis] for axis in grid.axes]), [*map(grid.axes.index, "cap")]
        )
        table = b.reshape(ordered, (grid.columns, -1))
        first = b.real(b.rows(table, 0, 5))
        first = b.sigmoid(first) if head.logits else first
        places, spans = (b.multiply(b.rows(first, start, 2), 2.0) for start in (0, 2))
        centres = b.multiply(b.add(places, np.tile(cells, 3) - 0.5), float(grid.stride))
        sizes = b.multiply(b.multiply(spans, spans), anchors.T.repeat(cells.shape[1], axis=1))
        scores, classes = _best(b, b.rows(table, 5, grid.columns - 5), head.logits)
        boxes = b.divide(_corners(b, centres, sizes), _sides(head))
        levels.append((boxes, b.multiply(scores, b.rows(first, 4)), classes))
    return _Candidates(*(b.concatenate(parts, axis=1) for parts in zip(*levels, strict=True)))


def _ssd(b: Sketch, head: Head, outputs: Sequence[Tensor]) -> _Candidates:
    count, first, second = (b.reshape(b.real(x), (1, -1)) for x in outputs[:3])
    # Classes are whole numbers. If the scores are too, go by the exporter: TensorFlow 1 puts the boxes
    # first and the classes before the scores, and TensorFlow 2 does neither.
    swapped = _fractional(b, first)
    if head.places[3]:
        swapped = b.node("LOGICAL_OR", swapped, b.node("LOGICAL_NOT", _fractional(b, second)))
    used = b.node("LESS_EQUAL", np.arange(1, first.size + 1, dtype=np.float32)[None], count)
    scores = b.where(used, b.where(swapped, first, second), -math.inf)
    boxes = b.reordered(b.real(_columns(b, outputs[3])), (1, 0, 3, 2))
    return _Candidates(boxes, scores, b.where(swapped, second, first))


def _anchored(b: Sketch, head: Head, outputs: Sequence[Tensor]) -> _Candidates:
    """An SSD that ends before its post-processing. Its first score is the background's."""
    codes, scores = (_columns(b, x) for x in outputs)
    anchors = ssd_anchors(head.size, codes.shape[1])
    assert anchors is not None
    codes = b.divide(b.reordered(b.real(codes), (1, 0, 3, 2)), _SSD_SCALES)
    centres = b.add(b.multiply(b.rows(codes, 0, 2), anchors[2:]), anchors[:2])
    sizes = b.multiply(b.node("EXP", b.rows(codes, 2, 2)), anchors[2:])
    return _Candidates(
        _corners(b, centres, sizes), *_best(b, b.rows(scores, 1, scores.shape[0] - 1), head.logits)
    )


def _paired(b: Sketch, head: Head, outputs: Sequence[Tensor]) -> _Candidates:
    """Boxes, and a score for each class. A DETR's queries give centres and sizes, and YOLO-NAS corners."""
    boxes = b.real(_columns(b, outputs[0]))
    if head.kind == "queries":
        boxes = _corners(b, b.rows(boxes, 0, 2), b.rows(boxes, 2, 2))
    if head.softmax:
        scores = _columns(b, b.softmax(b.real(outputs[1])))
        return _Candidates(boxes, *_best(b, b.rows(scores, 0, scores.shape[0] - 1)))
    return _Candidates(boxes, *_best(b, _columns(b, outputs[1]), head.logits))


def _listed(b: Sketch, head: Head, outputs: Sequence[Tensor]) -> _Candidates:
    boxes, scores, classes = map(b.real, outputs)
    return _Candidates(_columns(b, boxes), scores, classes)


_READERS = {
    "ssd": _ssd,
    "split": _split,
    "anchored": _anchored,
    "paired": _paired,
    "queries": _paired,
    "listed": _listed,
    "counted": _listed,
    "grids": _grids,
}


def _keypoints(b: Sketch, head: Head, values: Tensor) -> Tensor:
    """[boxes, points, 2 or 3]: x and y as shares, and perhaps a score. Their unit may not be the boxes'."""
    points = b.reshape(values, (-1, *head.keypoints))
    in_pixels = b.node("GREATER", b.greatest(points, [0, 1, 2]), 4.0)
    units = np.array([*head.size[::-1], 1], np.float32)[: head.keypoints[1]]
    return b.divide(points, b.where(in_pixels, units, 1.0))


def _masks(b: Sketch, head: Head, weights: Tensor, prototypes: Tensor) -> Tensor:
    """[boxes, height, width]: whether each cell belongs to the object, if it also lies in its box."""
    x = b.reshape(b.real(prototypes), prototypes.shape[1:])
    x = b.transpose(x, (2, 0, 1)) if head.masks_last else x
    logits = b.matmul(weights, b.reshape(x, (head.masks, -1)))
    return b.reshape(b.node("GREATER", logits, 0.0), (-1, *x.shape[1:]))
