"""Non-maximum suppression: keep each box that overlaps no better one that was kept."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from atoll.errors import InputError
from atoll.graph import Node, Shape, Tensor
from atoll.operators import arithmetic, checks
from atoll.operators.compose import Composer
from atoll.operators.definition import Math, Numbers, Operator, require
from atoll.operators.registry import register

NEGATIVE_SIGMA = "soft_nms_sigma must not be negative"


def overlap(m: Math, first: Sequence[Numbers], second: Sequence[Numbers]) -> Numbers:
    """Intersection over union. A box is its top, left, bottom and right. Two empty ones give NaN."""
    height, width = (
        m.maximum(m.minimum(first[low + 2], second[low + 2]) - m.maximum(first[low], second[low]), 0)
        for low in range(2)
    )
    one, other = ((bottom - top) * (right - left) for top, left, bottom, right in (first, second))
    shared = height * width
    return shared / (one + other - shared)


@register
class Suppress(Operator):
    """From corners [..., 4, boxes], scores [..., classes, boxes] and settings, the best boxes and scores.

    The settings are the most overlap, a score that must be passed, and a sigma, which unless it is 0 lowers
    a score by each overlap. A box competes only within its class. Results are `class * boxes + box`, by
    falling score and then by that number, and are padded with -1 and scores of 0. The corners broadcast.
    """

    name = "SUPPRESS"
    internal = True
    kinds = (checks.FLOAT,)
    gives = ("int32", "float32")
    limit: int = 1
    class_limit: int | None = None
    reaching: bool = False  # Whether exactly the most overlap is too much.
    arity = (3, 3)
    results = 2

    @property
    def most_of_a_class(self) -> int:
        return self.limit if self.class_limit is None else min(self.class_limit, self.limit)

    def infer(self, node: Node) -> Sequence[Shape | None]:
        corners, scores, settings = node.operands
        checks.same_type(checks.expect(scores, self.kinds), corners, settings, node.outputs[1])
        checks.typed(node.output, "int32")
        checks.shaped(settings, (3,))
        sets, count = checks.at_least(scores, 2).shape[:-2], scores.shape[-1]
        fits = corners.shape[-2:] == (4, count) and checks.broadcast(corners.shape[:-2], sets) == sets
        require(fits, f"{corners} does not hold the corners for {scores}")
        return [(*sets, self.limit)] * 2

    def work(self, node: Node) -> int:
        scores = node.input(1)
        return scores.size * min(scores.shape[-1], self.limit)

    def evaluate(self, node: Node, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        corners, scores, settings = inputs
        if not settings[2] >= 0:
            raise InputError(NEGATIVE_SIGMA)
        corners = np.broadcast_to(corners, (*scores.shape[:-2], *corners.shape[-2:]))
        numbers, kept = np.full(node.output.shape, -1, np.int32), np.zeros(node.output.shape, np.float32)
        for place in np.ndindex(scores.shape[:-2]):
            for row, found in enumerate(self._choose(corners[place], scores[place], settings)):
                numbers[place][row], kept[place][row] = found
        return [numbers, kept]

    def _choose(
        self, corners: np.ndarray, scores: np.ndarray, settings: np.ndarray
    ) -> list[tuple[int, float]]:
        """A candidate meets the kept boxes when it comes to the top. If its score falls, it waits again."""
        (most, least, sigma), passing = settings, np.flatnonzero(scores > settings[1])
        pairs = zip((-scores.ravel()[passing]).tolist(), passing.tolist(), strict=True)
        heapq.heapify(waiting := [(negated, number, 0) for negated, number in pairs])
        kept: list[list[int]] = [[] for _ in scores]
        chosen: list[tuple[int, float]] = []
        while waiting and len(chosen) < self.limit:
            negated, number, met = heapq.heappop(waiting)
            (label, box), score = divmod(number, scores.shape[1]), np.float32(-negated)
            if len(kept[label]) >= self.most_of_a_class:
                continue
            shares = overlap(arithmetic.NUMPY, [*corners[:, kept[label][met:]]], [*corners[:, box, None]])
            if (shares >= most if self.reaching else shares > most).any():
                continue
            shares = shares[shares > 0]
            lowered = score * np.exp(np.float32(-0.5) / sigma * shares * shares).prod() if sigma else score
            if lowered == score:
                kept[label].append(box)
                chosen.append((number, float(score) + 0.0))
            elif lowered > least:
                heapq.heappush(waiting, (-float(lowered), number, len(kept[label])))
        return chosen


def real(add: Composer, x: Tensor) -> Tensor:
    """In float32."""
    if x.dtype == np.float32:
        return x
    return add("DEQUANTIZE" if x.quantized else "CAST", x, out=add.tensor(np.float32))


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

    def expand(self, node: Node) -> list[Node]:
        add, (boxes, scores, _, *given), limit = Composer(node), node.operands, node.output.size
        if not (limit and scores.size):
            for y in node.outputs:
                add("BROADCAST_TO", add.constant(arithmetic.zero(y), y.quantization), list(y.shape), out=y)
            return add.nodes
        # Either pair of opposite corners may describe a box.
        ends = add.split(add("TRANSPOSE", real(add, boxes), [1, 0]), 0, 2)
        corners = add("CONCATENATION", add("MINIMUM", *ends), add("MAXIMUM", *ends), axis=0)
        settings = [*(add("RESHAPE", real(add, each), [1]) for each in given), [0.0]][:3]
        numbers, kept = add.several(
            Suppress.name,
            corners,
            add("RESHAPE", real(add, scores), [1, scores.size]),
            add("CONCATENATION", *settings, axis=0),
            outputs=[add.tensor(np.int32), add.tensor(np.float32)],
            limit=limit,
            reaching=True,
        )
        add("MAXIMUM", numbers, 0, out=node.output)
        for tensor in node.outputs[1:-1]:
            add("QUANTIZE" if tensor.quantized else "CAST", kept, out=tensor)
        add("SUM", add("MINIMUM", add("ADD", numbers, 1), 1), [0], out=node.outputs[-1])
        return add.nodes


@register
class SoftNonMaxSuppression(NonMaxSuppression):
    """As V4, with the scores too, which a positive sigma lowers by each overlap."""

    name = "NON_MAX_SUPPRESSION_V5"
    gives = ("int32", "float32", "int32")
    arity = (6, 6)
    results = 3
