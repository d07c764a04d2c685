"""Which reader suits a model's outputs."""

from __future__ import annotations

import math

from atoll.tasks.findings import Finding
from atoll.tasks.heads import Head, HeadHints
from atoll.tasks.model import TaskModel
from atoll.tasks.names import Labels
from atoll.tasks.pixels import ImageLayout, layout_of
from atoll.tasks.readers import (
    COCO_KEYPOINTS,
    SCORERS,
    ClassReader,
    KeypointReader,
    ObjectReader,
    OutputReader,
    SegmentReader,
    map_layout,
)
from atoll.tasks.recognition import find_head
from atoll.tasks.settings import TaskSettings, anchor_sizes

_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "edgetpu-custom-op")


def head_of(model: TaskModel, settings: TaskSettings, expected: bool) -> Head | None:
    layout = layout_of(model.net.inputs)
    hints = HeadHints(settings.head, settings.classes, expected, anchors=anchor_sizes(settings.anchors))
    return layout and find_head(model, layout, hints)


def choose(
    model: TaskModel, wanted: str | None, labels: Labels, settings: TaskSettings
) -> OutputReader[Finding] | None:
    """The reader for "classify", "detect", "segment" or "pose", or else the first that plainly suits."""
    layout, shapes = layout_of(model.net.inputs), [port.shape for port in model.net.outputs]
    if wanted != "classify" and (head := head_of(model, settings, wanted == "detect")):
        if wanted == "detect":
            return ObjectReader(model, head.boxes_only(), labels, settings)
        suits = wanted is None or (head.masks if wanted == "segment" else head.keypoints[0])
        return ObjectReader(model, head, labels, settings) if suits else None
    if settings.head or settings.classes or settings.anchors is not None or wanted == "detect":
        return None
    if layout and wanted in (None, "pose") and is_one_person(shapes):
        return KeypointReader(model, labels, settings)
    # Among several outputs, or after an operator that says nothing, only the user or labels can tell.
    told, lasts = bool(wanted or labels.classes or settings.activation), model.outline["last_operators"]
    places = range(len(shapes) if told or len(shapes) == 1 else 0)
    maps = [place for place in places if layout and _is_map(shapes[place], layout)]
    if layout and maps and wanted in (None, "segment"):
        port, channels = model.net.outputs[maps[0]], map_layout(shapes[maps[0]], layout).channels
        chosen = channels == 1 and port.dtype.kind in "iu" and not port.scale
        # One or three channels may as well be a depth map or a picture.
        if chosen or told or channels not in (1, 3) or lasts[maps[0]] in SCORERS:
            return SegmentReader(model, maps[0], layout, labels, settings)
    rows = [place for place in places if is_row(shapes[place])]
    if rows and wanted in (None, "classify"):
        place = min(rows, key=lambda place: abs(math.prod(shapes[place]) - labels.classes) > 1)
        if told or lasts[place] in (SCORERS + _LAYERS if layout else SCORERS):
            return ClassReader(model, place, labels, settings)
    return None


def is_one_person(shapes: list[tuple[int, ...]]) -> bool:
    return shapes == [(1, 1, len(COCO_KEYPOINTS), 3)]


def is_row(shape: tuple[int, ...]) -> bool:
    return 0 < math.prod(shape) == max(shape, default=1)


def _is_map(shape: tuple[int, ...], layout: ImageLayout) -> bool:
    """Whether the output covers the image, at no less than a sixteenth of its resolution."""
    if len(shape) not in (3, 4) or shape[0] != 1:
        return False
    height, width = map_layout(shape, layout).size
    alike = math.isclose(height * layout.width, width * layout.height, rel_tol=0.1)
    return alike and height >= max(2, layout.height / 16)
