"""Non-maximum suppression: keep each box that overlaps no better one that was kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from atoll.errors import InputError
from atoll.graph import Node, Shape
from atoll.operators import checks
from atoll.operators.arithmetic import dequantize, quantize
from atoll.operators.definition import Operator, require
from atoll.operators.registry import register

FIRST_BATCH, LARGEST_BATCH = 48, 512

# Candidates, best first: each one's box by number, and its class, or None if all compete with each other.
Batch = tuple[np.ndarray, "np.ndarray | None"]


def best_first(scores: np.ndarray) -> np.ndarray:
    """Positions by falling score, with equal scores in their own order. NaN comes last."""
    return (-scores).argsort(kind="stable")


def batches(numbers: np.ndarray, classes: np.ndarray | None = None) -> Iterator[Batch]:
    """The first few candidates mostly settle the result, so batches start small."""
    start, size = 0, FIRST_BATCH
    while start < len(numbers):
        part = slice(start, start + size)
        yield numbers[part], None if classes is None else classes[part]
        start, size = start + size, min(2 * size, LARGEST_BATCH)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union of each with each. A box is a column: top, left, bottom, right."""
    sides = np.minimum(first[2:, :, None], second[2:, None])
    sides -= np.maximum(first[:2, :, None], second[:2, None])
    np.maximum(sides, np.zeros_like(sides), out=sides)
    shared = sides[0] * sides[1]
    areas = _areas(first)
    union = areas[:, None] + (areas if second is first else _areas(second))
    union -= shared
    shared /= union  # Two empty boxes give NaN, which passes no threshold.
    return shared


def _areas(boxes: np.ndarray) -> np.ndarray:
    sides = boxes[2:] - boxes[:2]
    return sides[0] * sides[1]


def suppress(
    candidates: Iterable[Batch], corners: np.ndarray, threshold: float, limit: int, class_limit: int = 0
) -> tuple[list[int], list[int]]:
    """The numbers and classes of the boxes that are kept."""
    numbers: list[int] = []
    labels: list[int] = []
    counts: Counter[int] = Counter()
    for batch, classes in candidates:
        if numbers:
            kept, boxes = corners.take(numbers, axis=1), corners.take(batch, axis=1)
            clear = ~_conflicts(kept, boxes, threshold, np.array(labels), classes).any(axis=0)
            batch, classes = batch[clear], None if classes is None else classes[clear]
        boxes = corners.take(batch, axis=1)
        # Each row becomes the bits of one Python integer, so that the greedy choice costs no NumPy calls.
        rows = np.packbits(_conflicts(boxes, boxes, threshold, classes, classes), axis=1, bitorder="little")
        bits, width, undecided = rows.tobytes(), rows.shape[1], (1 << len(batch)) - 1
        while undecided and len(numbers) < limit:
            lowest = undecided & -undecided
            i = lowest.bit_length() - 1
            undecided ^= lowest
            if classes is not None:
                label = classes.item(i)
                counts[label] += 1
                if counts[label] > class_limit:
                    continue
                labels.append(label)
            numbers.append(batch.item(i))
            undecided &= ~int.from_bytes(bits[i * width : (i + 1) * width], "little")
        if len(numbers) == limit:
            break
    return numbers, labels


def _conflicts(first: np.ndarray, second: np.ndarray, threshold: float, classes: Any, others: Any) -> Any:
    conflicts = overlaps(first, second) > np.float32(threshold)
    return conflicts if others is None else conflicts & (classes[:, None] == others)


@register
class NonMaxSuppression(Operator):
    """The numbers of the boxes that are kept, padded with zeros, and how many there are."""

    name = "NON_MAX_SUPPRESSION_V4"
    gives: ClassVar[tuple[str | None, ...]] = ("int32", "int32")
    kinds = checks.REALS
    arity = (5, 5)
    results = 2
    parameters = (2,)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        boxes, scores, count, *settings = node.operands
        checks.expect(scores, checks.REALS, 1)
        checks.shaped(checks.expect(boxes, checks.REALS), (scores.size, 4))
        for tensor in settings:
            require(checks.expect(tensor, checks.REALS).size == 1, f"{tensor} must be one value")
        checks.typed(node.output, "int32")
        checks.typed(node.outputs[-1], "int32")
        for tensor in node.outputs[1:-1]:
            checks.expect(tensor, checks.REALS)
        limit = checks.integers(count, 1)
        return [*[None if limit is None else tuple(limit)] * (len(node.outputs) - 1), ()]

    def work(self, node: Node) -> int:
        return node.input(1).size * min(node.input(1).size, node.output.size)

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        boxes, scores, _, *settings = (
            dequantize(array, tensor).astype(np.float32)
            for array, tensor in zip(inputs, node.operands, strict=True)
        )
        most_overlap, least_score, sigma = (*(setting.ravel()[0] for setting in settings), 0)[:3]
        if not sigma >= 0:
            raise InputError(f"soft_nms_sigma must not be negative, but is {sigma}")
        # Either pair of opposite corners may describe a box.
        corners = np.concatenate(
            (np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])), 1
        ).T
        limit = inputs[2].item()
        if sigma > 0:
            numbers = _suppress_softly(corners, scores, most_overlap, least_score, sigma, limit)
        else:
            order = best_first(scores)[: np.count_nonzero(scores > least_score)]
            threshold = np.nextafter(most_overlap, np.float32(-1))  # Here, reaching it is too much.
            numbers = suppress(batches(order), corners, threshold, limit)[0]
        padding = (0, limit - len(numbers))
        kept = [quantize(np.pad(scores[numbers], padding), tensor) for tensor in node.outputs[1:-1]]
        return [np.pad(np.array(numbers, np.int32), padding), *kept, np.array(len(numbers), np.int32)]


@register
class SoftNonMaxSuppression(NonMaxSuppression):
    """As V4, with the scores too, which a positive sigma lowers by each overlap."""

    name = "NON_MAX_SUPPRESSION_V5"
    gives = ("int32", "float32", "int32")
    arity = (6, 6)
    results = 3


def _suppress_softly(
    corners: np.ndarray, scores: np.ndarray, most_overlap: float, least_score: float, sigma: float, limit: int
) -> list[int]:
    """The boxes that are kept. `scores` is lowered in place."""
    numbers: list[int] = []
    remaining = np.flatnonzero(scores > least_score)
    while remaining.size and len(numbers) < limit:
        numbers.append(remaining.item(scores[remaining].argmax()))
        remaining = remaining[remaining != numbers[-1]]
        overlap = np.nan_to_num(overlaps(corners[:, numbers[-1:]], corners[:, remaining])[0])
        scores[remaining] *= np.exp(np.float32(-0.5 / sigma) * overlap * overlap)
        remaining = remaining[(overlap < most_overlap) & (scores[remaining] > least_score)]
    return numbers
