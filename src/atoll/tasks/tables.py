"""Reading a head whose boxes and scores are in one output, by the evidence on each of its columns."""

from __future__ import annotations

import math

import numpy as np

from atoll.errors import ModelError
from atoll.tasks import columns
from atoll.tasks.description import ModelDescription
from atoll.tasks.grids import Size, anchors_per_cell
from atoll.tasks.heads import COCO_KEYPOINT_COLUMNS, TABLES, Head, HeadHints, Sample, Shape, UnknownHeadError
from atoll.tasks.pixels import PLAIN, UNIT

SELECTED_ROWS = 300  # Ultralytics' default.


class HeadTable:
    """The evidence on a head whose boxes and scores are in one output."""

    def __init__(
        self,
        shape: Shape,
        place: int,
        size: Size,
        hints: HeadHints,
        sample: Sample,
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
        makers: columns.Makers = [None] * self._width
        if self._model and (tensor := self._model.output(self._place)):
            makers = columns.makers(self._model, tensor, self._width)
        kind = self._hints.kind
        # Only a DETR's boxes come straight from the logistic function.
        squashed = not self._anchors and all(node and node.operator == "LOGISTIC" for node in makers[:4])
        if kind is None and (squashed or self._export.get("head") == "RTDETRDecoder"):
            return self._queries(classes, makers)
        if kind == "selected" or (kind is None and self._is_selected(masks, selects)):
            if self._shape[2] < 6:
                raise self._unread("too few columns for a box, a score and a class")
            points = self._keypoints(self._shape[2] - 6 - masks)
            return Head("selected", self._size, classes, (self._place,), scaling=UNIT, keypoints=points)
        runs, scores = columns.score_runs(makers), self._width - 4 - masks - self._keypoint_columns()
        # YOLOv6 has no score for any object, and puts ones in its place.
        ones = not (runs or self._export) and self._anchors == 1 and scores > 1
        ones = ones and bool((np.abs(self._table()[:, 4] - 1) < 0.01).all())
        # One lone score before the classes' scores says whether there is an object at all.
        lone = scores == classes + 1 if classes else len(runs) > 1 and runs[0] == 1 and sum(runs) == scores
        if kind is None and scores > 1 and (self._anchors == 3 or ones or (lone and not self._hints.classes)):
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
        scaling = PLAIN if kind == "offsets" else UNIT if first == 4 or ones or self._anchors == 3 else None
        points = self._keypoints(self._width - first - classes - masks)
        return Head(kind, self._size, classes, (self._place,), self._transposed, scaling, keypoints=points)

    def _queries(self, classes: int | None, makers: columns.Makers) -> Head:
        """Ultralytics' RT-DETR gives every class's score, or in later releases the best and its class."""
        head = Head("centres", self._size, self._shape[2] - 4, (self._place,), scaling=UNIT, queried=True)
        if self._shape[2] != 6 or sum(columns.score_runs(makers)) == 2:
            return head
        last = self._sample()[self._place][0, :, 5]
        return head._replace(kind="selected", classes=classes) if (last == np.rint(last)).all() else head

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
        if not (selects or told or self._shape[1] == SELECTED_ROWS or not (self._anchors or extra)):
            return False
        # Two classes' scores would take the same room, but no score is a class's number.
        table = self._sample()[self._place][0]
        step = (self._model and self._model.outputs[self._place].scale) or 0
        whole = (np.abs(table[:, 5] - np.rint(table[:, 5])) <= step).all() and (table[:, 5] >= -step).all()
        ordered = columns.box_form_by_values(table, self._size) != "centres"
        shown = selects or told or self._shape[1] == SELECTED_ROWS or table[:, 5].max() > 1.5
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
        if room == 1 + COCO_KEYPOINT_COLUMNS or scores.min(initial=0) < -0.1 or scores.max(initial=0) > 1.1:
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
        return (17, 3) if spare == COCO_KEYPOINT_COLUMNS else (0, 0)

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
