"""Telling detectors' heads apart: by the metadata, then the graph's structure, then the outputs' values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Sized
from functools import cache

import numpy as np

from atoll.errors import InputError
from atoll.tasks.description import ModelDescription
from atoll.tasks.grids import ANCHORS, Size, anchor_grid, anchors_per_cell, ssd_anchors
from atoll.tasks.heads import (
    BINS,
    COCO_KEYPOINT_COLUMNS,
    MOST_ROWS,
    TABLES,
    Head,
    HeadHints,
    Sample,
    Shape,
    UnknownHeadError,
)
from atoll.tasks.model import TaskModel
from atoll.tasks.pixels import UNIT, ImageLayout, Scaling, own_sizes
from atoll.tasks.tables import SELECTED_ROWS, HeadTable

RunModel = Callable[..., Sequence[np.ndarray]]

_SELECTORS = ("TOPK_V2", "SUPPRESS", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
_SSD_OPERATOR = "TFLite_Detection_PostProcess"


def find_head(
    model: TaskModel, layout: ImageLayout, hints: HeadHints, run: RunModel | None = None
) -> Head | None:
    """A model's head, or None if it is no detector. The model may be run once, on a blank image."""
    (image, *others), ports = model.net.inputs, model.net.outputs

    @cache
    def blank_outputs() -> list[np.ndarray]:
        stored = (run or model.net.run)(image.quantize(np.full(image.shape, 0.5)), *own_sizes(others, layout))
        if run is None:
            model.net.reset()
        return [port.dequantize(array) for port, array in zip(ports, stored, strict=True)]

    def look() -> Head | None:
        if not any(port.dynamic for port in ports):
            return recognise(
                [port.shape for port in ports], layout.size, hints, blank_outputs, model.description
            )
        shapes = [each.shape for each in blank_outputs()]
        head = recognise(shapes, layout.size, hints, blank_outputs, model.description)
        if head is None or head.suppresses or head.masks:
            return head and head._replace(shapes=tuple(shapes[place] for place in head.places))
        return head._replace(
            shapes=tuple(_with_room(head, shapes[place], n) for n, place in enumerate(head.places))
        )

    told = model.remember(["head", hints], look)
    if told is None:
        return None
    head = Head(*map(_frozen, told))  # type: ignore[arg-type]
    return head._replace(scaling=head.scaling and Scaling(*head.scaling))


def _with_room(head: Head, shape: Shape, position: int) -> Shape:
    """The shape of an output that has a row for each object, with as many rows as may come."""
    if head.kind == "flat":
        return MOST_ROWS, shape[1]
    return shape if (head.kind, position) == ("ssd", 0) else (1, MOST_ROWS, *shape[2:])


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def recognise(
    shapes: Sequence[Shape],
    size: Size,
    hints: HeadHints,
    sample: Sample,
    model: ModelDescription | None = None,
) -> Head | None:
    """`sample` gives the real outputs for some image, and is called only if all else leaves a doubt."""
    if hints.kind not in (None, *TABLES):
        raise InputError(f"a head is one of {', '.join(TABLES)}, not {hints.kind!r}")
    if places := ssd_places(shapes):
        whole = [
            p
            for p in places[1:3]
            if model and model.outputs[p].dtype.kind == "i" and not model.outputs[p].scale
        ]
        if len(whole) == 1:  # TensorFlow's classes are floats. Rows past the count have no score to speak of.
            [scores] = set(places[1:3]) - set(whole)
            return Head("counted", size, hints.classes, (places[3], scores, *whole))
        return Head("ssd", size, ssd_classes(model) if model else None, tuple(places))
    if model and (head := _beside_boxes(shapes, size, hints, sample, model)):
        return head
    if (hints.expected or hints.anchors) and (head := _grids(shapes, size, hints, sample)):
        return head
    export = model.export if model else {}
    tables = [place for place, shape in enumerate(shapes) if len(shape) == 3 and shape[0] == 1 and all(shape)]
    # Beside their table, earlier YOLOv5s give the grids that it was made from.
    others = [shape for place, shape in enumerate(shapes) if place not in tables and len(shape) != 5]
    masks = _mask_count(others[0], size) if len(others) == 1 else 0
    if not tables or (others and not masks):
        return None

    def masked(head: Head | None) -> Head | None:
        if not (head and masks) or (head.kind == "split" and len(head.places) < 3):
            return head
        last = others[0][3] == masks and _mask_count((1, *others[0][1:3], 1), size) == 1
        return head._replace(places=(*head.places, shapes.index(others[0])), masks=masks, masks_last=last)

    names = export.get("names")
    classes = hints.classes or (len(names) if isinstance(names, Sized) else None)
    if len(tables) > 1:
        return masked(_split(shapes, tables, size, classes, masks, sample))
    [place] = tables
    shape = shapes[place]
    dense = any(anchors_per_cell(size, count) for count in shape[1:]) and min(shape[1:]) > 4
    selects = bool(model and any(node.operator in _SELECTORS for node in model.structure.nodes))
    expected = hints.expected or hints.kind or hints.classes or export or (selects and shape[2] == 6 + masks)
    selected = shape[1] == SELECTED_ROWS and shape[2] - 6 in (masks, COCO_KEYPOINT_COLUMNS)
    if not (dense or selected or expected) or max(shape) <= 4:
        return None
    with np.errstate(all="ignore"):  # A sample may hold infinities.
        return masked(HeadTable(shape, place, size, hints, sample, model).head(classes, masks, selects))


def _beside_boxes(
    shapes: Sequence[Shape],
    size: Size,
    hints: HeadHints,
    sample: Sample,
    model: ModelDescription,
) -> Head | None:
    """The heads that have an output of boxes alone, and the one that is a list of rows."""
    if len(shapes) == 1 and shapes[0][1:] == (7,) and (model.outputs[0].dynamic or hints.expected):
        return Head("flat", size, hints.classes, (0,))
    boxed = [place for place, shape in enumerate(shapes) if len(shape) == 3 and shape[::2] == (1, 4)]
    if not boxed or len(shapes) not in (2, 3):
        return None
    boxes, count = boxed[0], shapes[boxed[0]][1]
    if len(boxed) == 2:  # There are four classes, and only their scores may be negative or end in a scorer.
        boxes = max(boxed, key=lambda place: sample()[place].mean())
    rest = sorted(set(range(len(shapes))) - {boxes}, key=lambda place: model.outputs[place].dtype.kind != "f")
    if [shapes[place] for place in rest] == [(1, count)] * 2:
        listed = [model.outputs[place].dtype.kind for place in rest] == ["f", "i"]
        return Head("listed", size, hints.classes, (boxes, *rest), scaling=UNIT) if listed else None
    rest = [place for place in rest if shapes[place][:-2] != (1, count)]  # RF-DETR may add a mask for each.
    if len(rest) != 1 or shapes[rest[0]][:-1] != (1, count):
        return None
    classes, last = shapes[rest[0]][2], model.last_node(rest[0])
    logits = not (last and last.operator in ("LOGISTIC", "SOFTMAX")) and bool(sample()[rest[0]].min() < 0)
    head = Head("paired", size, classes, (boxes, rest[0]), logits=logits)
    if classes > 1 and ssd_anchors(size, count) is not None:
        return head._replace(kind="anchored", classes=classes - 1)
    if anchors_per_cell(size, count) == 1:
        return head if sample()[boxes].max() > 4 else None
    values, scores = sample()[boxes], sample()[rest[0]]
    if not (count <= MOST_ROWS and logits and values.min() > -0.5 and values.max() < 1.5):
        return None
    if scores[..., -1].mean() < 0:
        return head._replace(kind="queries")
    # The first DETRs take a softmax whose last class is "nothing", and that one wins on a blank image.
    nothing = classes > 1 and (scores.argmax(-1) == classes - 1).mean() > 0.5
    return head._replace(kind="queries", classes=classes - 1, softmax=True) if nothing else None


def _grids(shapes: Sequence[Shape], size: Size, hints: HeadHints, sample: Sample) -> Head | None:
    """The anchors are in the code that decodes such a head, and not in its file."""
    grids = {grid: place for place, shape in enumerate(shapes) if (grid := anchor_grid(shape, size))}
    widths = {grid.columns for grid in grids}
    if not 1 < len(grids) == len(shapes) or len(widths) > 1:
        return None
    if len(hints.anchors) != 6 * len(grids):
        raise UnknownHeadError(
            f"the model gives {len(grids)} grids, but not the sizes of their anchors; give {6 * len(grids)} "
            "numbers with --anchors (in Python, anchors=), as in the YAML file that it was trained from"
            + f", or {' or '.join(ANCHORS)} for that family's own"
            * (len(grids) == 3)
        )
    places, logits = tuple(map(grids.__getitem__, sorted(grids))), bool(sample()[0].min() < 0)
    return Head("grids", size, widths.pop() - 5, places, scaling=UNIT, logits=logits, anchors=hints.anchors)


def ssd_places(shapes: Sequence[Shape]) -> list[int] | None:
    """The positions of the count, the two vectors in their own order, and the boxes."""
    if len(shapes) != 4:
        return None
    places = sorted(range(4), key=lambda place: (math.prod(shapes[place]), len(shapes[place])))
    count, first, second, boxes = (shapes[place] for place in places)
    fits = math.prod(count) == 1 and first == second == (1, math.prod(first)) and boxes == (*first, 4)
    return places if fits else None


def ssd_classes(model: ModelDescription) -> int | None:
    """How many classes an SSD's post-processing operator tells apart, if the model ends in that."""
    from flatbuffers import flexbuffers

    node = model.last_node(0)
    if node is None or node.operator != _SSD_OPERATOR:
        return None
    return int(flexbuffers.GetRoot(node.attributes["custom_options"]).AsMap["num_classes"].AsInt)


def _mask_count(shape: Shape, size: Size) -> int:
    """How many prototype masks an output holds, with its channels first or last."""
    for height, width, count in (shape[1:], (*shape[2:], shape[1])) if len(shape) == 4 else ():
        if any((height * stride, width * stride) == size for stride in (4, 8, 2, 1)):
            return count
    return 0


def _split(
    shapes: Sequence[Shape],
    places: list[int],
    size: Size,
    classes: int | None,
    masks: int,
    sample: Sample,
) -> Head | None:
    """As cut for the Coral: binned distances, class logits, and perhaps each cell's best logit or extras."""
    cells, widths = shapes[places[0]][1], {place: shapes[place][2] for place in places}
    binned = [place for place in places if widths[place] == 4 * BINS]
    if not binned or anchors_per_cell(size, cells) != 1 or any(shapes[place][1] != cells for place in places):
        return None
    # Where two shapes are alike, class logits are the lower: few cells hold an object.
    bins = binned[0] if len(binned) == 1 else max(binned, key=lambda place: sample()[place].mean())
    rest = sorted((place for place in places if place != bins), key=widths.__getitem__)
    if weights := [place for place in rest if widths[place] == masks]:
        weights = weights if len(weights) == 1 else [max(weights, key=lambda place: sample()[place].mean())]
        rest.remove(weights[0])
    if classes:
        rest = [place for place in rest if widths[place] == classes][:1]
    elif len(rest) == 2 and widths[rest[0]] == 1 and widths[rest[1]] != COCO_KEYPOINT_COLUMNS:
        rest = rest[1:]
    if len(rest) != 1:
        given = ", ".join(str(list(shape)) for shape in shapes)
        raise UnknownHeadError(
            f"cannot tell which of the outputs {given} holds classes, and not keypoints or mask weights; "
            "say how many classes the model has with --classes (in Python, classes=)"
        )
    return Head("split", size, widths[rest[0]], (bins, rest[0], *weights), scaling=UNIT)
