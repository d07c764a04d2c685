"""What a model's outputs mean. Each reader turns those of one run into findings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from atoll.errors import InputError
from atoll.tasks import boxes
from atoll.tasks.findings import Classification, Detection, Finding, Keypoint, MaskCells, Segment, short
from atoll.tasks.geometry import Framing
from atoll.tasks.heads import Head
from atoll.tasks.model import TaskModel
from atoll.tasks.names import Labels, fit
from atoll.tasks.pixels import ImageLayout
from atoll.tasks.settings import TaskSettings, check_share
from atoll.tasks.stored import PortKind

if TYPE_CHECKING:
    from atoll.graph import Graph

Found = TypeVar("Found", bound=Finding, covariant=True)

SCORERS = ("SOFTMAX", "LOGISTIC", "LOG_SOFTMAX")
_JOINTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_KEYPOINTS = ("nose", *(f"{side} {joint}" for joint in _JOINTS for side in ("left", "right")))


class OutputReader(Generic[Found]):
    labels: dict[int, str]

    def read(self, outputs: Sequence[np.ndarray], framing: Framing) -> list[Found]:
        raise NotImplementedError

    def label(self, index: int) -> str:
        return self.labels.get(index) or f"class {index}"


def _check_threshold(model: TaskModel, place: int, settings: TaskSettings) -> None:
    """Refuse one that every score, or none, would pass."""
    port, threshold = model.net.outputs[place], settings.threshold
    if threshold is None:
        return
    if settings.activation or model.outline["last_operators"][place] in ("SOFTMAX", "LOGISTIC"):
        check_share(threshold, "the threshold")
    elif port.scale:
        least, most = port.dequantize([np.iinfo(port.dtype).min, np.iinfo(port.dtype).max])
        if not least - port.scale <= threshold <= most + port.scale:
            raise InputError(f"the threshold must be from {least:.4g} to {most:.4g}, not {threshold:g}")


class ClassReader(OutputReader[Classification]):
    """One row of scores."""

    def __init__(self, model: TaskModel, place: int, labels: Labels, settings: TaskSettings) -> None:
        port = model.net.outputs[place]
        if settings.activation and model.outline["last_operators"][place] in ("SOFTMAX", "LOGISTIC"):
            raise InputError("the model's scores are probabilities already, so leave out the activation")
        _check_threshold(model, place, settings)
        self._place, self._classes = place, math.prod(port.shape)
        self._threshold = None if settings.threshold is None else float(np.float32(settings.threshold))
        self._drops_zeros = settings.threshold is None and settings.top is None
        self.labels = labels.fitted(self._classes, settings.label_offset, model.notify)
        key = PortKind.of(port, (self._classes,)), settings.activation, min(settings.top or 5, self._classes)

        def build() -> Graph:
            from atoll.tasks.scoring import best_classes

            return best_classes(*key)

        self._net = model.helper(("classes", key), build)

    def read(self, outputs: Sequence[np.ndarray], framing: Framing | None = None) -> list[Classification]:
        row = outputs[self._place]
        if row.size != self._classes:
            raise InputError(f"the model gave {list(row.shape)}, not one row of scores; try --task raw")
        scores, indices, least = (each.tolist() for each in self._net.run(row.reshape(-1)))
        pairs = list(zip(indices, scores, strict=True))
        if self._threshold is not None:
            pairs = [pair for pair in pairs if pair[1] >= self._threshold]
        elif self._drops_zeros and least == 0 < scores[0]:
            pairs = [pair for pair in pairs if pair[1] > 0]  # The order among zeros would mean nothing.
        return [Classification(index, self.label(index), short(score)) for index, score in pairs]


class ObjectReader(OutputReader[Detection]):
    """A detector's head, with its keypoints or masks."""

    def __init__(self, model: TaskModel, head: Head, labels: Labels, settings: TaskSettings) -> None:
        threshold = boxes.THRESHOLD if settings.threshold is None else settings.threshold
        self._limits = boxes.box_limits(
            threshold, boxes.OVERLAP if settings.overlap is None else settings.overlap
        )
        self.head, self.labels = head, labels.fitted(head.classes, settings.label_offset, model.notify)
        self._decoder = boxes.BoxDecoder.of(model, head, settings.top or 100)

    def read(self, outputs: Sequence[np.ndarray], framing: Framing) -> list[Detection]:
        rows, *more = self._decoder.rows(outputs, self._limits)
        found = []
        for number, (kind, score, left, top, right, bottom) in enumerate(rows.tolist()):
            index, box = (
                int(kind) if math.isfinite(kind) else -1,
                (*framing.point(left, top), *framing.point(right, bottom)),
            )
            cells = (
                MaskCells(more[0][number], True, framing._replace(bounds=box)) if self.head.masks else None
            )
            points = _keypoints(more[0][number].tolist(), framing) if more and not cells else ()
            found.append(Detection(index, self.label(index), short(score), *box, points, cells))
        return found


def _keypoints(rows: Sequence[Sequence[float]], framing: Framing) -> tuple[Keypoint, ...]:
    """From x and y as shares, and a score if the model gives one."""
    names = COCO_KEYPOINTS if len(rows) == len(COCO_KEYPOINTS) else [f"point {n}" for n in range(len(rows))]
    return tuple(
        Keypoint(index, name, short(row[2]) if len(row) > 2 else 1.0, *framing.point(row[0], row[1]))
        for index, (name, row) in enumerate(zip(names, rows, strict=True))
    )


class KeypointReader(OutputReader[Keypoint]):
    """One person's keypoints, as MoveNet gives them: y, x and a score."""

    def __init__(self, model: TaskModel, labels: Labels, settings: TaskSettings) -> None:
        check_share(threshold := settings.threshold or 0, "the threshold")
        self._port, self._threshold, self.labels = (
            model.net.outputs[0],
            threshold,
            dict(enumerate(COCO_KEYPOINTS)),
        )
        if labels.names:
            self.labels = (
                labels.fitted(len(COCO_KEYPOINTS), settings.label_offset, model.notify) or self.labels
            )

    def read(self, outputs: Sequence[np.ndarray], framing: Framing) -> list[Keypoint]:
        rows = np.nan_to_num(self._port.dequantize(outputs[0])).reshape(-1, 3).tolist()
        return [
            Keypoint(index, self.label(index), short(score), *framing.point(x, y))
            for index, (y, x, score) in enumerate(rows)
            if score >= self._threshold
        ]


class PersonReader(OutputReader[Detection]):
    """The same keypoints as one object, with a box around those that pass the threshold."""

    def __init__(self, model: TaskModel, settings: TaskSettings) -> None:
        self._threshold = 0.3 if settings.threshold is None else settings.threshold
        check_share(self._threshold, "the threshold")
        self._points, self.labels = KeypointReader(model, Labels({}), TaskSettings()), {}

    def read(self, outputs: Sequence[np.ndarray], framing: Framing) -> list[Detection]:
        points = tuple(self._points.read(outputs, framing))
        # A face alone has five keypoints, and is enough to show a person.
        score = sum(sorted(point.score for point in points)[-5:]) / 5
        seen = [(point.x, point.y) for point in points if point.score >= self._threshold]
        if not seen or score < self._threshold:
            return []
        xs, ys = zip(*seen, strict=True)
        return [Detection(0, "person", short(score), min(xs), min(ys), max(xs), max(ys), points)]


class SegmentReader(OutputReader[Segment]):
    """A class, or scores, for each pixel."""

    def __init__(
        self, model: TaskModel, place: int, layout: ImageLayout, labels: Labels, settings: TaskSettings
    ) -> None:
        port = model.net.outputs[place]
        height, width, channels, planar = map_layout(port.shape, layout)
        chosen = channels == 1 and port.dtype.kind in "iu" and not port.scale
        _check_threshold(model, place, settings)
        self._place, self._top, self._size = place, settings.top, (height, width)
        if channels == 1 and not chosen:  # One score a pixel: the thing, or not.
            names = list(labels.names.values()) or ["foreground"]
            both = dict(enumerate(["background"] * (len(names) == 1) + names))
            self.labels = fit(both, 2, labels.source, settings.label_offset, model.notify)
        else:
            classes = model.outline["choices"][place] if chosen else channels
            self.labels = labels.fitted(classes or None, settings.label_offset, model.notify)
        key = (
            PortKind.of(port),
            channels,
            planar,
            0.5 if settings.threshold is None else float(settings.threshold),
        )

        def build() -> Graph:
            from atoll.tasks.scoring import best_of_each_pixel

            return best_of_each_pixel(*key)

        self._net = None if chosen else model.helper(("pixels' classes", key), build)

    def read(self, outputs: Sequence[np.ndarray], framing: Framing) -> list[Segment]:
        given = outputs[self._place]
        cells = (self._net.run(given)[0] if self._net else given).reshape(self._size)
        (xmin, ymin, xmax, ymax), (height, width) = framing.bounds, self._size
        rows = (round((y - framing.top) / framing.height * height) for y in (ymin, ymax))
        columns = (round((x - framing.left) / framing.width * width) for x in (xmin, xmax))
        seen = cells[slice(*rows), slice(*columns)]  # Without a letterbox's padding.
        present, counts = np.unique(seen, return_counts=True)
        order = np.argsort(-counts, kind="stable")[: self._top]
        return [
            Segment(index, self.label(index), short(count / seen.size), MaskCells(cells, index, framing))
            for index, count in zip(present[order].tolist(), counts[order].tolist(), strict=True)
        ]


def map_layout(shape: tuple[int, ...], image: ImageLayout) -> ImageLayout:
    """That of an output with three or four axes. It may have its channels first if the image does."""
    if len(shape) == 3:
        return ImageLayout(shape[1], shape[2], 1)
    if image.planar and shape[3] != 1:
        return ImageLayout(shape[2], shape[3], shape[1], planar=True)
    return ImageLayout(shape[1], shape[2], shape[3])
