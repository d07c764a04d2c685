"""Turning a detector's outputs into boxes. Outputs are real values: dequantize them first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.errors import InputError, ModelError
from atoll.tasks import columns
from atoll.tasks.grids import Size, cell_centres
from atoll.tasks.heads import BINS, Head, HeadHints, recognise, ssd_places
from atoll.tasks.suppression import batches, suppress

THRESHOLD = OVERLAP = 0.4  # As in Frigate's own detectors.


class Detections(NamedTuple):
    """Objects, best first."""

    classes: np.ndarray  # int64 [n]
    scores: np.ndarray  # float32 [n]
    boxes: np.ndarray  # float32 [n, 4]: ymin, xmin, ymax, xmax as shares of the image, not clipped to it.


def decode(
    head: Head,
    outputs: Sequence[np.ndarray],
    *,
    threshold: float = THRESHOLD,
    overlap: float = OVERLAP,
    limit: int = 100,
    across_classes: bool = False,
) -> Detections:
    """The objects that a head has found. Repeated boxes are suppressed, unless the model has done that."""
    check_share(threshold, "a detector's threshold")
    if head.kind == "ssd":
        return decode_ssd(outputs, threshold=threshold, limit=limit)
    check_share(overlap, "the overlap")
    tables = [outputs[place][0] for place in head.places]
    if head.kind == "split":
        found = _split(tables[0], tables[1], head.size, threshold)
    else:
        found = _joined(head, tables[0].T if head.transposed else tables[0], threshold)
    kept = np.flatnonzero(np.isfinite(found.boxes).all(axis=1))
    if head.kind != "selected" and limit > 0:
        candidates = batches(kept, None if across_classes else found.classes[kept])
        with np.errstate(all="ignore"):
            kept = np.array(suppress(candidates, found.boxes.T, overlap, limit, limit)[0], np.intp)
    return Detections(*(column[kept[:limit]] for column in found))


def decode_ssd(
    outputs: Sequence[np.ndarray], *, threshold: float = 0.0, limit: int | None = None
) -> Detections:
    """Read the boxes, classes, scores and count of an SSD's post-processing, in whatever order they come."""
    places = ssd_places([output.shape for output in outputs])
    if places is None:
        raise misfit("ssd", [output.shape for output in outputs])
    count, classes, scores, boxes = (outputs[place].reshape(-1) for place in places)
    # Classes are whole numbers. If the scores are too, go by the exporter: TensorFlow 1 puts the boxes
    # first and the classes before the scores, and TensorFlow 2 does neither.
    if not _whole(classes) or (places[3] != 0 and _whole(scores)):
        classes, scores = scores, classes
    used = int(min(count[0], len(scores))) if count[0] > 0 else 0
    kept = _passing(scores[:used], threshold)[:limit]
    return _detections(classes[kept], scores[kept], boxes.reshape(-1, 4)[kept])


def decode_yolo(
    outputs: Sequence[np.ndarray],
    size: Size,
    *,
    threshold: float = 0.25,
    overlap: float = 0.45,
    limit: int = 100,
    across_classes: bool = False,
    head: str | None = None,
    classes: int | None = None,
) -> Detections:
    """Decode a YOLO head for an input of `size` (height, width), and suppress repeated boxes.

    A box is dropped if its intersection over union with a better one of its class (of any class, with
    `across_classes`) is above `overlap`. The kind of head and its number of classes are read from the
    outputs, unless `head` and `classes` give them.
    """
    shapes, hints = [output.shape for output in outputs], HeadHints(head, classes, expected=True, usual=True)
    found = recognise(shapes, (size[0], size[1]), hints, lambda: outputs)
    if found is None or found.kind == "ssd":
        raise misfit("yolo", shapes)
    return decode(
        found, outputs, threshold=threshold, overlap=overlap, limit=limit, across_classes=across_classes
    )


def check_share(value: float, what: str) -> None:
    if not 0 <= value <= 1:
        hint = f"; for {value:g}%, give {value / 100:g}" if 1 < value <= 100 else ""
        raise InputError(f"{what} must be from 0 to 1, not {value:g}{hint}")


def misfit(family: str, shapes: Sequence[tuple[int, ...]]) -> ModelError:
    wanted = {
        "ssd": "an SSD detector gives boxes [1, N, 4], classes [1, N], scores [1, N] and a count",
        "yolo": "a YOLO detector gives [1, 4 + classes, N] or its transpose, or [1, N, 64] and class logits",
    }
    return ModelError(f"{wanted[family]}, but this model gives {', '.join(str(list(s)) for s in shapes)}")


def _joined(head: Head, table: np.ndarray, threshold: float) -> Detections:
    """A row for each box."""
    if head.kind == "selected":
        kept = _passing(best := table[:, 4], threshold)
        classes = np.rint(table[kept, 5])
    else:
        first = 4 + (head.kind == "objectness")
        scores = table[:, first:][:, : head.classes]
        best = scores.max(axis=1) * table[:, 4] if first == 5 else scores.max(axis=1)
        kept = _passing(best, threshold)
        classes = scores[kept].argmax(axis=1)
    boxes = table[kept][:, [1, 0, 3, 2]]
    # A lone box may start at the image's corner, so the best one's far corner is a witness too.
    in_pixels = columns.in_pixels(table) or (boxes[:1] > 4).any()
    if head.kind in ("centres", "objectness"):
        centres, halves = boxes[:, :2], boxes[:, 2:] / 2
        boxes = np.hstack([centres - halves, centres + halves])
    return _detections(
        classes, best[kept], boxes / np.array(head.size * 2, np.float32) if in_pixels else boxes
    )


def _split(bins: np.ndarray, logits: np.ndarray, size: Size, threshold: float) -> Detections:
    """Each side's distance from a cell's centre is the mean of a softmax over its bins."""
    best = (1 + np.tanh(logits.max(axis=1) / 2)) / 2  # The logistic function, without overflow.
    kept = _passing(best, threshold)
    sides = bins[kept].reshape(-1, 4, BINS)
    weights = np.exp(sides - sides.max(axis=2, keepdims=True))
    left, top, right, bottom = (weights @ np.arange(BINS) / weights.sum(axis=2)).T
    cells = cell_centres(size, len(bins))
    assert cells is not None
    y, x, stride = cells[:, kept]
    boxes = (np.stack([y - top, x - left, y + bottom, x + right]) * stride).T / (size * 2)
    return _detections(logits[kept].argmax(axis=1), best[kept], boxes)


def _passing(scores: np.ndarray, threshold: float) -> np.ndarray:
    """The positions of the scores that reach the threshold, best first."""
    passed = np.flatnonzero(scores >= threshold)
    return passed[np.argsort(-scores[passed], kind="stable")]


def _whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _detections(classes: np.ndarray, scores: np.ndarray, boxes: np.ndarray) -> Detections:
    return Detections(classes.astype(np.int64), scores.astype(np.float32), boxes.astype(np.float32))
