"""The last stage of an SSD detector: from box encodings, class scores and anchors to a list of detections."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from atoll.errors import ModelError
from atoll.graph import Node, Shape, Tensor
from atoll.operators import checks
from atoll.operators.arithmetic import dequantize
from atoll.operators.compose import Composer
from atoll.operators.definition import Operator, require
from atoll.operators.registry import operator_of, register
from atoll.operators.suppression import FIRST_BATCH, Batch, batches, best_first, suppress

UNROLLED_DETECTIONS = 100
MAX_OPTIONS = 64


class _Optioned(Operator):
    custom_options: bytes = b""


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


@lru_cache(maxsize=64)
def _settings(options: bytes) -> DetectorSettings:
    from flatbuffers import flexbuffers

    values: dict[str, Any] = {}
    try:
        table = flexbuffers.GetRoot(options).AsMap
        keys = [key.AsKey for key in islice(table.Keys, MAX_OPTIONS + 1)]
        for key, default in DetectorSettings._field_defaults.items():
            try:
                entry = table[key]
            except KeyError:
                continue
            if not entry.IsNull:
                values[key] = entry.AsInt if isinstance(default, int) else float(np.float32(entry.AsFloat))
    except Exception:  # The library has no error of its own for damaged bytes.
        raise ModelError("its options are not a FlexBuffers map of numbers") from None
    require(len(keys) <= MAX_OPTIONS, f"has more than {MAX_OPTIONS} options")
    for key in keys:  # TensorFlow's notes on a node, such as `_output_types`, come along with its options.
        known = key in DetectorSettings._fields or key in ("name", "device") or key.startswith("_")
        require(known, f"has the option {key[:80]!r}, which atoll does not know")
    return DetectorSettings(**values)


def _settings_of(node: Node) -> DetectorSettings:
    return _settings(operator_of(node, _Optioned).custom_options)


@register
class DetectionPostProcess(_Optioned):
    """Boxes, classes, scores and their count, by fast or regular suppression. Unused rows are zero.

    Plain nodes decode the boxes and find each one's best score. In the usual case they do the rest too.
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
        background = scores.shape[1] - settings.num_classes
        best = _real(add, add("REDUCE_MAX", add("SLICE", scores, [0, background], [-1, -1]), [1]))
        one_class = not settings.use_regular_nms and settings.max_classes_per_detection == 1
        if not one_class or not 0 < settings.max_detections <= UNROLLED_DETECTIONS:
            add.several(SelectDetections.name, corners, scores, best, outputs=node.outputs, **node.attributes)
            return add.nodes

        numbers, tops = _suppressed(add, corners, best, settings)
        found = add("GREATER", tops, -math.inf, out=add.tensor(bool))
        rows = add("SLICE", add("GATHER", scores, numbers), [0, background], [-1, -1])
        classes = add("CAST", _best_place(add, rows, 1), out=add.like(tops))
        boxes = add("TRANSPOSE", add("GATHER", corners, numbers, axis=1), [1, 0])
        for values, output in zip((boxes, classes, tops), node.outputs, strict=False):
            used = add("RESHAPE", found, [-1, 1]) if values is boxes else found
            add(
                "RESHAPE",
                add("SELECT_V2", used, values, 0.0, out=add.like(tops)),
                list(output.shape),
                out=output,
            )
        add("SUM", add("CAST", found, out=add.like(tops)), [0], keep_dims=True, out=node.outputs[3])
        return add.nodes


def _decoded(add: Composer, encodings: Tensor, anchors: Tensor, settings: DetectorSettings) -> Tensor:
    """Each box as a column: top, left, bottom, right."""
    encodings = add("RESHAPE", add("SLICE", encodings, [0, 0, 0], [-1, -1, 4]), [-1, 4])
    encodings, anchors = (_real(add, add("TRANSPOSE", each, [1, 0])) for each in (encodings, anchors))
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


def _real(add: Composer, x: Tensor) -> Tensor:
    return add("DEQUANTIZE", x, out=add.tensor(np.float32)) if x.quantized else x


@register
class SelectDetections(_Optioned):
    """From corners, scores and each box's best score: regular suppression, or fast with many results."""

    name = "SELECT_DETECTIONS"
    internal = True
    arity = (3, 3)
    results = 4

    def infer(self, node: Node) -> Sequence[Shape | None]:
        settings, (corners, scores, best) = _settings_of(node), node.operands
        count, columns = checks.expect(scores, DetectionPostProcess.kinds, 2).shape
        require(
            0 < settings.num_classes <= columns and settings.max_detections >= 0, "its options do not fit"
        )
        checks.same_type(checks.typed(checks.shaped(corners, (4, count)), "float32"), best, *node.outputs)
        checks.shaped(best, (count,))
        return settings.shapes

    def work(self, node: Node) -> int:
        scores = node.input(1)
        return scores.size * min(_settings_of(node).max_detections, scores.shape[0])

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        settings, (corners, stored, best) = _settings_of(node), inputs

        def scores(numbers: Any) -> np.ndarray:
            return dequantize(stored[numbers, -settings.num_classes :], node.input(1))

        least = np.float32(settings.nms_score_threshold)
        order = best_first(best)[: np.count_nonzero(best >= least)]
        regular, stride = settings.use_regular_nms, 1 if settings.use_regular_nms else settings.per_box
        candidates = _pairs(scores, best, order, least) if regular else batches(order)
        limits = settings.nms_iou_threshold, settings.max_detections, settings.detections_per_class
        numbers, labels = suppress(candidates, corners, *limits)
        rows = scores(numbers)
        classes = np.array(labels, np.intp)[:, None] if regular else best_first(rows)[:, :stride]

        results = []
        for values in (corners.T[numbers, None], classes, np.take_along_axis(rows, classes, 1)):
            result = np.zeros((node.output.shape[1] // stride, stride, *values.shape[2:]), np.float32)
            result[: len(numbers), : classes.shape[1]] = values
            results.append(result.reshape(1, -1, *values.shape[2:]))
        return [*results, np.array([len(numbers)], np.float32)]


def _pairs(
    scores: Callable[[Any], np.ndarray], best: np.ndarray, order: np.ndarray, least: Any
) -> Iterator[Batch]:
    """Each box with each class, by falling score, then by class, then by box.

    They are sorted a band at a time: a score above the best of all later boxes belongs to an earlier one.
    """
    count, ceiling = FIRST_BATCH, None
    while True:
        floor = best[order[count]] if count < len(order) else None
        numbers = np.sort(order[:count])
        block = scores(numbers).T
        inside = block >= least if floor is None else block > floor
        classes, columns = np.nonzero(inside if ceiling is None else inside & (block <= ceiling))
        ranking = best_first(block[classes, columns])
        yield from batches(numbers[columns[ranking]], classes[ranking])
        if floor is None:
            return
        count, ceiling = 4 * count, floor
