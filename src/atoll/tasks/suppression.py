"""Non-maximum suppression of the few boxes that a head has found, in as few NumPy calls as it takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

FIRST_BATCH, LARGEST_BATCH = 48, 512

# Candidates, best first: each one's box by number, and its class, or None if all compete with each other.
Batch = tuple[np.ndarray, "np.ndarray | None"]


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


def _conflicts(
    first: np.ndarray,
    second: np.ndarray,
    threshold: float,
    classes: np.ndarray | None,
    others: np.ndarray | None,
) -> np.ndarray:
    conflicts = overlaps(first, second) > np.float32(threshold)
    return conflicts if classes is None or others is None else conflicts & (classes[:, None] == others)
