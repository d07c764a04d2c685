"""Telling detectors' heads apart: by the metadata, then the graph's structure, then the outputs' values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Sized
from functools import cache
from typing import NamedTuple

import numpy as np

from atoll.errors import InputError, ModelError
from atoll.tasks import columns
from atoll.tasks.description import ModelDescription
from atoll.tasks.grids import Size, anchors_per_cell, ssd_anchors
from atoll.tasks.model import TaskModel
from atoll.tasks.pixels import PLAIN, UNIT, ImageLayout, Scaling, own_sizes

Shape = tuple[int, ...]
RunModel = Callable[..., Sequence[np.ndarray]]

BINS = 16  # Of each side's distance, in a YOLO head that leaves its boxes undecoded.
# What a row holds, in each kind of head that is one table. Keypoints or mask weights may follow.
TABLES = {
    "centres": "centre, size and class scores, as YOLOv8 and 11",
    "corners": "two corners and class scores, as YOLOv10 and 26 without their selection",
    "objectness": "centre, size, a score for any object and class scores, as YOLOv5 and 7",
    "offsets": "as objectness, but with boxes that are still relative to their cells, as YOLOX",
    "selected": "two corners, a score and a class, as end-to-end exports",
}
# The other kinds of head, which their outputs' shapes tell apart.
SEVERAL = {
    "ssd": "a count, classes, scores and boxes, as TensorFlow's post-processing gives them",
    "anchored": "an SSD's box codes and class scores",
    "split": "binned distances and class logits, as a YOLO that is cut for the Coral",
    "paired": "corners and class scores, as YOLO-NAS",
    "flat": "a row of image, corners, score and class for each object, as YOLO-NAS with its suppression",
    "queries": "centres and sizes, and class logits, as RF-DETR",
    "listed": "corners, scores and classes, as D-FINE",
}
MOST_ROWS = 1024  # Of queries, or in an output whose length depends on the data.
_COCO_KEYPOINT_COLUMNS = 17 * 3
_SELECTED_ROWS = 300  # Ultralytics' default.
_SELECTORS = ("TOPK_V2", "SUPPRESS", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
_SSD_OPERATOR = "TFLite_Detection_PostProcess"


class UnknownHeadError(ModelError):
    """The outputs are a detector's, but nothing says how to read them."""


class Head(NamedTuple):
    kind: str  # One of `TABLES` or of `SEVERAL`.
    size: Size
    classes: int | None = None
    places: tuple[int, ...] = ()  # The outputs that are read, in the order that `decoding` takes them.
    transposed: bool = False  # The table has a column for each box.
    scaling: Scaling | None = None  # Of pixels, if every model with such a head was trained on the same.
    logits: bool = False  # The scores have yet to go through the logistic function.
    keypoints: tuple[int, int] = (0, 0)  # How many end each row, and the numbers in each.
    masks: int = 0  # How many weights end each row. The last place then holds their prototypes,
    masks_last: bool = False  # perhaps with their channels last.
    shapes: tuple[Shape, ...] = ()  # Room for each place, if its shape depends on the data.

    @property
    def suppresses(self) -> bool:
        """Whether repeated boxes are still to be dropped."""
        return self.kind not in ("ssd", "selected", "flat", "listed", "queries")

    @property
    def fit(self) -> str:
        """How frames were fitted to its image in training."""
        if self.kind in ("ssd", "anchored", "listed", "queries"):
            return "stretch"
        return "corner" if self.kind == "offsets" else "letterbox"

    @property
    def colours(self) -> str:
        return "bgr" if self.kind == "offsets" else "rgb"

    def boxes_only(self) -> Head:
        unread = (2 if self.kind == "split" else 1) if self.masks else 0
        return self._replace(places=self.places[: len(self.places) - unread], keypoints=(0, 0), masks=0)


class HeadHints(NamedTuple):
    """What the caller knows."""

    kind: str | None = None  # One of `TABLES`.
    classes: int | None = None
    expected: bool = False  # This is a detector, however unusual its shapes.
    usual: bool = False  # A table holds centres and sizes, unless the model shows otherwise.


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
    sample: Callable[[], Sequence[np.ndarray]],
    model: ModelDescription | None = None,
) -> Head | None:
    """`sample` gives the real outputs for some image, and is called only if all else leaves a doubt."""
    if hints.kind not in (None, *TABLES):
        raise InputError(f"a head is one of {', '.join(TABLES)}, not {hints.kind!r}")
    if places := ssd_places(shapes):
        return Head("ssd", size, ssd_classes(model) if model else None, tuple(places))
    if model and (head := _beside_boxes(shapes, size, hints, sample, model)):
        return head
    export = model.export if model else {}
    tables = [place for place, shape in enumerate(shapes) if len(shape) == 3 and shape[0] == 1 and all(shape)]
    others = [shape for place, shape in enumerate(shapes) if place not in tables]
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
    selected = shape[1] == _SELECTED_ROWS and shape[2] - 6 in (masks, _COCO_KEYPOINT_COLUMNS)
    if not (dense or selected or expected) or max(shape) <= 4:
        return None
    with np.errstate(all="ignore"):  # A sample may hold infinities.
        return masked(_Table(shape, place, size, hints, sample, model).head(classes, masks, selects))


def _beside_boxes(
    shapes: Sequence[Shape],
    size: Size,
    hints: HeadHints,
    sample: Callable[[], Sequence[np.ndarray]],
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
    # The first DETRs take a softmax whose last class is "nothing", and that one wins on a blank image.
    queried = (
        count <= MOST_ROWS
        and logits
        and values.min() > -0.5
        and values.max() < 1.5
        and scores[..., -1].mean() < 0
    )
    return head._replace(kind="queries") if queried else None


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
    sample: Callable[[], Sequence[np.ndarray]],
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
    elif len(rest) == 2 and widths[rest[0]] == 1 and widths[rest[1]] != _COCO_KEYPOINT_COLUMNS:
        rest = rest[1:]
    if len(rest) != 1:
        given = ", ".join(str(list(shape)) for shape in shapes)
        raise UnknownHeadError(
            f"cannot tell which of the outputs {given} holds classes, and not keypoints or mask weights; "
            "say how many classes the model has with --classes (in Python, classes=)"
        )
    return Head("split", size, widths[rest[0]], (bins, rest[0], *weights), scaling=UNIT)


class _Table:
    """The evidence on a head whose boxes and scores are in one output."""

    def __init__(
        self,
        shape: Shape,
        place: int,
        size: Size,
        hints: HeadHints,
        sample: Callable[[], Sequence[np.ndarray]],
        model: ModelDescription | None,
    ) -> None:
        self._shape, self._place, self._size, self._hints = shape, place, size, hints
        self._sample, self._model, self._export = sample, model, model.export if model else {}
        self._values: np.ndarray | None = None
        short, long = sorted(shape[1:])
        few = short <= 4 or (anchors_per_cell(size, short) and not anchors_per_cell(size, long))
        rows, self._width = (short, long) if few else (long, short)
        self._transposed, self._anchors = shape[2] == rows, anchors_per_cell(size, rows)

    def head(self, classes: int | None, masks: int, selects: bool) -> Head:
        if self._export.get("task") == "obb":
            raise self._unread("rotated boxes")
        if self._export.get("head") == "RTDETRDecoder":
            raise self._unread("a DETR's queries")
        kind = self._hints.kind
        if kind == "selected" or (kind is None and self._is_selected(masks, selects)):
            if self._shape[2] < 6:
                raise self._unread("too few columns for a box, a score and a class")
            points = self._keypoints(self._shape[2] - 6 - masks)
            return Head("selected", self._size, classes, (self._place,), scaling=UNIT, keypoints=points)
        makers: columns.Makers = [None] * self._width
        if self._model and (tensor := self._model.output(self._place)):
            makers = columns.makers(self._model, tensor, self._width)
        runs, scores = columns.score_runs(makers), self._width - 4 - masks - self._keypoint_columns()
        # One lone score before the classes' scores says whether there is an object at all.
        lone = scores == classes + 1 if classes else len(runs) > 1 and runs[0] == 1 and sum(runs) == scores
        if kind is None and scores > 1 and (self._anchors == 3 or (lone and not self._hints.classes)):
            kind = "objectness"
        form = columns.box_form_by_nodes(self._model, makers) if self._model else None
        if not self._hints.kind and kind and form == "undecoded" and self._anchors == 1:
            kind = "offsets"
        elif not self._hints.kind and (kind is None or form == "undecoded"):
            kind = self._box_form(form, bool(kind))
        assert kind is not None
        if kind == "offsets" and self._anchors != 1:
            raise self._doubt("its rows are not one for each cell of the usual grids")
        first = 4 + (kind in ("objectness", "offsets"))
        room = scores + 4 - first
        classes = classes or self._class_count(runs, first, room)
        if not 0 < classes <= room:
            raise self._doubt(f"its table has room for {max(0, room)} classes, not {classes}")
        if self._anchors == 1 and kind == "centres" and room == classes + 1 and not self._hints.classes:
            raise self._unread("one more column, as rotated boxes do")
        # YOLOX, which takes 0 to 255, is the one with a score for any object but no anchors.
        scaling = PLAIN if kind == "offsets" else UNIT if first == 4 or self._anchors == 3 else None
        points = self._keypoints(self._width - first - classes - masks)
        return Head(kind, self._size, classes, (self._place,), self._transposed, scaling, keypoints=points)

    def _is_selected(self, masks: int, selects: bool) -> bool:
        """Whether the model has itself chosen its best boxes, each with its class."""
        arguments, width = self._export.get("args"), self._shape[2]
        told = self._export.get("end2end") or self._export.get("nms")
        told = told or (isinstance(arguments, dict) and arguments.get("nms"))
        extra = width - 6 - masks
        if extra < 0 or (self._anchors and self._transposed):
            return False
        if (told or selects) and self._keypoint_columns() == extra > 0:
            return True
        if told and not self._anchors:
            return True
        if not (selects or told or self._shape[1] == _SELECTED_ROWS or not (self._anchors or extra)):
            return False
        # Two classes' scores would take the same room, but no score is a class's number.
        table = self._sample()[self._place][0]
        step = (self._model and self._model.outputs[self._place].scale) or 0
        whole = (np.abs(table[:, 5] - np.rint(table[:, 5])) <= step).all() and (table[:, 5] >= -step).all()
        ordered = columns.box_form_by_values(table, self._size) != "centres"
        shown = selects or told or self._shape[1] == _SELECTED_ROWS or table[:, 5].max() > 1.5
        return bool(whole and ordered and shown)

    def _box_form(self, by_nodes: str | None, objectness: bool) -> str:
        if by_nodes == "undecoded" and (objectness or not self._hints.usual):
            raise self._doubt("no grid is added to its boxes, so they seem not to be decoded")
        if by_nodes in ("corners", "centres"):
            return by_nodes
        if self._export.get("end2end") is True:
            return "corners"
        form = None if by_nodes else columns.box_form_by_values(self._table(), self._size)
        if form is None and not (self._hints.usual or self._export.get("end2end") is False):
            raise self._doubt("nothing says whether its boxes are corners, or centres and sizes")
        return form or "centres"

    def _class_count(self, runs: list[int], first: int, room: int) -> int:
        """Of the `room` columns that neither prototypes nor the metadata account for."""
        scored = sum(runs) + 4 - first
        if scored > 0 and (scored < room or len(runs) <= first - 3):
            return min(scored, room)
        table = self._table()
        if keypoint := columns.first_keypoint(table, self._size):
            return keypoint - first
        scores = table[:, first : first + room]
        if room == 1 + _COCO_KEYPOINT_COLUMNS or scores.min(initial=0) < -0.1 or scores.max(initial=0) > 1.1:
            raise UnknownHeadError(
                f"cannot tell whether the last columns of the output {list(self._shape)} are classes, or "
                "keypoints or mask weights; say how many classes the model has with --classes "
                "(in Python, classes=)"
            )
        return room

    def _keypoint_columns(self) -> int:
        return math.prod(self._keypoints(None))

    def _keypoints(self, spare: int | None) -> tuple[int, int]:
        """How many the metadata names, or else COCO's, provided that they just fill the `spare` columns."""
        match self._export.get("kpt_shape"):
            case [int(points), 2 | 3 as numbers] if points > 0 and spare in (None, points * numbers):
                return points, numbers
        return (17, 3) if spare == _COCO_KEYPOINT_COLUMNS else (0, 0)

    def _table(self) -> np.ndarray:
        if self._values is None:
            values = self._sample()[self._place][0]
            self._values = values.T if self._transposed else values
        return self._values

    def _doubt(self, reason: str) -> UnknownHeadError:
        choices = "".join(f"\n  --head {kind:<12}{meaning}" for kind, meaning in TABLES.items())
        return UnknownHeadError(
            f"cannot tell how to read the detector's output {list(self._shape)}: {reason}. "
            f"Say what a row holds with --head (in Python, head=), or take the output raw:{choices}"
        )

    def _unread(self, what: str) -> ModelError:
        return ModelError(
            f"the detector's output {list(self._shape)} holds {what}, which atoll does not read; "
            "take the output as it is (on the command line, --task raw)"
        )
