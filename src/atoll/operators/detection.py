"""The last stage of an SSD detector: from box encodings, class scores and anchors to a list of detections."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from atoll.graph import Node, Shape, Tensor
from atoll.operators import checks
from atoll.operators.compose import Composer
from atoll.operators.definition import require
from atoll.operators.options import Optioned
from atoll.operators.registry import operator_of, register
from atoll.operators.suppression import Suppress, real

UNROLLED_DETECTIONS = 100


class DetectorSettings(NamedTuple):
    """The keys of the node's FlexBuffers map. One that is absent reads as zero, unless it has a default."""

    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    use_regular_nms: int = 0
    num_classes: int = 0
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0

    @property
    def per_box(self) -> int:
        return max(self.max_classes_per_detection, 1)

    @property
    def shapes(self) -> list[Shape]:
        rows = self.max_detections * self.per_box
        return [(1, rows, 4), (1, rows), (1, rows), (1,)]


def _settings_of(node: Node) -> DetectorSettings:
    return DetectorSettings._make(
        operator_of(node, Optioned).options(**DetectorSettings._field_defaults).values()
    )


@register
class DetectionPostProcess(Optioned):
    """Boxes, classes, scores and their count, by fast or regular suppression. Unused rows are zero.

    Plain nodes decode the boxes and find each one's best score. For a few detections of one class each
    they do the rest too, so that a GPU can.
    """

    name = "TFLite_Detection_PostProcess"
    kinds = (checks.FLOAT, checks.QUANTIZED)
    gives = ("float32",) * 4
    arity = (3, 3)
    results = 4

    def infer(self, node: Node) -> Sequence[Shape | None]:
        settings = _settings_of(node)
        encodings, scores = (checks.expect(node.input(position), self.kinds, 3) for position in (0, 1))
        count = encodings.shape[1]
        require(encodings.shape[0] == 1, f"takes one image at a time, not {encodings.shape[0]}")
        require(count > 0 and encodings.shape[2] >= 4, f"{encodings} must have 4 or more values for each box")
        checks.shaped(checks.expect(node.input(2), self.kinds), (count, 4))
        checks.shaped(scores, (1, count, scores.shape[2]))
        require(
            settings.num_classes > 0 and scores.shape[2] - settings.num_classes in (0, 1),
            f"{scores} must score {settings.num_classes} classes, and at most a background before them",
        )
        each = (
            settings.detections_per_class if settings.use_regular_nms else settings.max_classes_per_detection
        )
        require(settings.max_detections >= 0 and each > 0, "its limits on detections must be positive")
        require(0 < settings.nms_iou_threshold <= 1, "nms_iou_threshold must be above 0 and at most 1")
        require(all(0 < abs(scale) < math.inf for scale in settings[-4:]), "its four scales must not be zero")
        for tensor in node.outputs:
            # Some converters declare the type of the inputs here, but the results are always floats.
            tensor.dtype, tensor.quantization = np.dtype(np.float32), None
        return settings.shapes

    def expand(self, node: Node) -> list[Node]:
        add, settings = Composer(node), _settings_of(node)
        corners = _decoded(add, node.input(0), node.input(2), settings)
        scores = add("RESHAPE", node.input(1), list(node.input(1).shape[1:]))
        scores = add("SLICE", scores, [0, scores.shape[1] - settings.num_classes], [-1, -1])
        if not settings.max_detections:
            for output in node.outputs:
                add("BROADCAST_TO", 0.0, list(output.shape), out=output)
            return add.nodes
        best = real(add, add("REDUCE_MAX", scores, [1]))
        one_class = not settings.use_regular_nms and settings.max_classes_per_detection == 1
        if one_class and settings.max_detections <= UNROLLED_DETECTIONS:
            numbers, tops = _suppressed(add, corners, best, settings)
            found = add("GREATER", tops, -math.inf, out=add.tensor(bool))
            classes = _best_place(add, add("GATHER", scores, numbers), 1)
        else:
            found, numbers, classes, tops = _selected(add, corners, scores, best, settings)

        rows = settings.max_detections
        boxes = add("TRANSPOSE", add("GATHER", corners, numbers, axis=1), [1, 0])
        used = add("RESHAPE", found, [rows, 1, 1])
        results = boxes, add("CAST", classes, out=add.like(tops)), tops
        for values, output, width in zip(results, node.outputs, (4, 1, 1), strict=False):
            values = add("RESHAPE", values, [rows, -1, width])
            each = classes.size // rows  # How many classes a detection has.
            if values.shape[1] < each:
                values = add("BROADCAST_TO", values, [rows, each, width])
            values = add("SELECT_V2", used, values, 0.0, out=add.like(tops))
            # Regular suppression leaves its spare rows at the end, and the fast kind after each box's.
            spare = output.size // width - rows * each
            if spare:
                margins = [[0, spare], [0, 0]] if settings.use_regular_nms else [[0, 0], [0, spare // rows]]
                values = add("PAD", values, [*margins, [0, 0]])
            add("RESHAPE", values, list(output.shape), out=output)
        add("SUM", add("CAST", found, out=add.like(tops)), [0], keep_dims=True, out=node.outputs[3])
        return add.nodes


def _decoded(add: Composer, encodings: Tensor, anchors: Tensor, settings: DetectorSettings) -> Tensor:
    """Each box as a column: top, left, bottom, right."""
    encodings = add("RESHAPE", add("SLICE", encodings, [0, 0, 0], [-1, -1, 4]), [-1, 4])
    encodings, anchors = (real(add, add("TRANSPOSE", each, [1, 0])) for each in (encodings, anchors))
    shifts, growths = add.split(add("DIV", encodings, [[scale] for scale in settings[-4:]]), 0, 2)
    places, sizes = add.split(anchors, 0, 2)
    centres = add("ADD", add("MUL", shifts, sizes), places)
    halves = add("MUL", add("EXP", growths), add("MUL", sizes, 0.5))
    return add("CONCATENATION", add("SUB", centres, halves), add("ADD", centres, halves), axis=0)


def _suppressed(
    add: Composer, corners: Tensor, best: Tensor, settings: DetectorSettings
) -> tuple[Tensor, Tensor]:
    """The numbers and scores of the boxes that are kept. When no box is left, the score is minus infinity.

    Each round takes the best box and strikes out those that it overlaps, in the same time for any scores.
    """

    def test(operator: str, a: Any, b: Any) -> Tensor:
        return add(operator, a, b, out=add.tensor(bool))

    def shared(low: Tensor, high: Tensor, number: Tensor) -> Tensor:
        ends = (
            add("MINIMUM", high, add("GATHER", high, number)),
            add("MAXIMUM", low, add("GATHER", low, number)),
        )
        return add("SUB", *ends, fused_activation_function="RELU")

    top, left, bottom, right = (add("RESHAPE", row, [-1]) for row in add.split(corners, 0, 4))
    areas = add("MUL", add("SUB", bottom, top), add("SUB", right, left))
    positions = add.constant(np.arange(best.size, dtype=np.int32))
    struck = add("LOGICAL_NOT", test("GREATER_EQUAL", best, settings.nms_score_threshold))
    numbers, scores = [], []
    for _ in range(settings.max_detections):
        best = add("SELECT_V2", struck, -math.inf, best, out=add.like(best))
        numbers.append(number := _best_place(add, best, 0))
        scores.append(add("GATHER", best, number))
        inside = add("MUL", shared(top, bottom, number), shared(left, right, number))
        overlap = add("DIV", inside, add("SUB", add("ADD", areas, add("GATHER", areas, number)), inside))
        covered = test("GREATER", overlap, settings.nms_iou_threshold)
        struck = add("LOGICAL_OR", covered, test("EQUAL", positions, number))
    return add("PACK", *numbers, values_count=len(numbers)), add("PACK", *scores, values_count=len(scores))


def _best_place(add: Composer, x: Tensor, axis: int) -> Tensor:
    return add("ARG_MAX", x, axis, out=add.tensor(np.int32), output_type=np.dtype(np.int32))


def _selected(
    add: Composer, corners: Tensor, scores: Tensor, best: Tensor, settings: DetectorSettings
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Whether each detection is used, its box's number, its classes and their scores."""
    count, regular = scores.shape[0], settings.use_regular_nms
    least = np.nextafter(np.float32(settings.nms_score_threshold), np.float32(-np.inf))
    pairs, tops = add.several(
        Suppress.name,
        corners,
        real(add, add("TRANSPOSE", scores, [1, 0])) if regular else add("RESHAPE", best, [1, count]),
        np.array([settings.nms_iou_threshold, least, 0], np.float32),
        outputs=[add.tensor(np.int32), add.tensor(np.float32)],
        limit=settings.max_detections,
        class_limit=settings.detections_per_class if regular else None,
    )
    found, pairs = add("GREATER_EQUAL", pairs, 0, out=add.tensor(bool)), add("MAXIMUM", pairs, 0)
    if regular:
        classes = add("FLOOR_DIV", pairs, count)
        return found, add("SUB", pairs, add("MUL", classes, count)), classes, tops
    rows, taken = real(add, add("GATHER", scores, pairs)), min(settings.per_box, settings.num_classes)
    tops, classes = add.several("TOPK_V2", rows, taken, outputs=[add.like(rows), add.tensor(np.int32)])
    return found, pairs, classes, tops
