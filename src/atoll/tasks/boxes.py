"""Turning a detector's outputs into boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from atoll.devices.registry import HOST
from atoll.errors import InputError, ModelError
from atoll.runtime.compile import compile
from atoll.runtime.net import Net
from atoll.tasks.grids import Size
from atoll.tasks.heads import MOST_ROWS, Head, HeadHints
from atoll.tasks.model import TaskModel
from atoll.tasks.recognition import recognise, ssd_places
from atoll.tasks.settings import AnyAnchors, anchor_sizes, check_share
from atoll.tasks.stored import PortKind

if TYPE_CHECKING:
    from atoll.graph import Graph

THRESHOLD = OVERLAP = 0.4  # As in Frigate's own detectors.

MakeNet = Callable[[object, Callable[[], "Graph"]], Net]


class Detections(NamedTuple):
    """Objects, best first."""

    classes: np.ndarray  # int64 [n]
    scores: np.ndarray  # float32 [n]
    boxes: np.ndarray  # float32 [n, 4]: ymin, xmin, ymax, xmax as shares of the image, not clipped to it.


def box_limits(threshold: float, overlap: float = OVERLAP, across_classes: bool = False) -> np.ndarray:
    """As the graph takes them. A score may equal the threshold, and an overlap its limit."""
    check_share(threshold, "a detector's threshold")
    check_share(overlap, "the overlap")
    given = np.array([threshold, overlap, not across_classes], np.float32)
    return np.nextafter(given, np.array([-1, 2, given[2]], np.float32))


class BoxDecoder:
    """Runs the nodes of `decoding` for one head."""

    def __init__(
        self, head: Head, kinds: Sequence[PortKind], limit: int, make_net: MakeNet, filled: bool = False
    ) -> None:
        """`kinds` are those of the outputs at the head's places."""

        def build() -> Graph:
            from atoll.tasks.decoding import findings_graph

            return findings_graph(head, kinds, limit, filled)

        self.head, self._net = head, make_net(("findings", head, kinds, limit, filled), build)

    @classmethod
    def of(cls, model: TaskModel, head: Head, limit: int, filled: bool = False) -> BoxDecoder:
        ports = [model.net.outputs[place] for place in head.places]
        kinds = [PortKind.of(port, head.shapes[n] if head.shapes else None) for n, port in enumerate(ports)]
        return cls(head, kinds, limit, model.helper, filled)

    def run(self, outputs: Sequence[np.ndarray], limits: np.ndarray) -> list[np.ndarray]:
        read = [outputs[place] for place in self.head.places]
        if self.head.shapes:
            read = [_padded(array, port.shape) for array, port in zip(read, self._net.inputs, strict=False)]
        return self._net.run(*read, limits)

    def rows(self, outputs: Sequence[np.ndarray], limits: np.ndarray) -> list[np.ndarray]:
        """For each object, its class, score, xmin, ymin, xmax and ymax; then any keypoints or masks."""
        count, *results = self.run(outputs, limits)
        return [result[: count.item()] for result in results]

    def detections(self, outputs: Sequence[np.ndarray], limits: np.ndarray) -> Detections:
        rows = self.rows(outputs, limits)[0]
        return Detections(rows[:, 0].astype(np.int64), rows[:, 1], rows[:, [3, 2, 5, 4]])


def _padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The rows that are added hold NaN, which passes no threshold."""
    room = np.full(shape, np.nan if array.dtype.kind == "f" else 0, array.dtype)
    if array.size > room.size:
        raise InputError(f"the model gave more than {MOST_ROWS} boxes; export it with a lower limit")
    room.reshape(-1)[: array.size] = array.reshape(-1)
    return room


def decode_ssd(
    outputs: Sequence[np.ndarray], *, threshold: float = 0.0, limit: int | None = None
) -> Detections:
    """Read the boxes, classes, scores and count of an SSD's post-processing, in whatever order they come."""
    places = ssd_places([output.shape for output in outputs])
    if places is None:
        raise misfit("ssd", [output.shape for output in outputs])
    limits = np.nextafter(np.array([threshold, 0, 0], np.float32), np.float32(-np.inf))
    head = Head("ssd", (0, 0), places=tuple(places))
    return _decoded(head, outputs, limits, outputs[places[1]].size if limit is None else limit)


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
    anchors: AnyAnchors | None = None,
) -> Detections:
    """Decode a YOLO head for an input of `size` (height, width), and suppress repeated boxes.

    A box is dropped if its intersection over union with a better one of its class (of any class, with
    `across_classes`) is above `overlap`. The kind of head and its number of classes are read from the
    outputs, unless `head` and `classes` give them. Undecoded grids need their `anchors`.
    """
    shapes = [output.shape for output in outputs]
    hints = HeadHints(head, classes, expected=True, usual=True, anchors=anchor_sizes(anchors))
    found = recognise(shapes, (size[0], size[1]), hints, lambda: outputs)
    if found is None or found.kind == "ssd":
        raise misfit("yolo", shapes)
    return _decoded(found.boxes_only(), outputs, box_limits(threshold, overlap, across_classes), limit)


def _decoded(head: Head, outputs: Sequence[np.ndarray], limits: np.ndarray, limit: int) -> Detections:
    real = [np.asarray(output, np.float32) for output in outputs]
    if limit <= 0 or not all(real[place].size for place in head.places):
        return Detections(np.empty(0, np.int64), np.empty(0, np.float32), np.empty((0, 4), np.float32))
    return _decoder(head, tuple(PortKind(real[place].shape) for place in head.places), limit).detections(
        real, limits
    )


@lru_cache(maxsize=8)
def _decoder(head: Head, kinds: tuple[PortKind, ...], limit: int) -> BoxDecoder:
    devices = HOST if find_spec("llvmlite") else ("reference",)  # The small wheel generates no code.
    return BoxDecoder(head, kinds, limit, lambda _, build: compile(build(), devices=devices, threads=1))


def misfit(family: str, shapes: Sequence[tuple[int, ...]]) -> ModelError:
    wanted = {
        "ssd": "an SSD detector gives boxes [1, N, 4], classes [1, N], scores [1, N] and a count",
        "yolo": "a YOLO detector gives [1, 4 + classes, N] or its transpose, or [1, N, 64] and class logits",
    }
    return ModelError(f"{wanted[family]}, but this model gives {', '.join(str(list(s)) for s in shapes)}")
