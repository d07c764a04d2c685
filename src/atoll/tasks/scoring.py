"""The nodes that come after a classifier, a segmenter or an embedder."""

from __future__ import annotations

from atoll.graph import Graph
from atoll.tasks.nodes import Sketch
from atoll.tasks.stored import PortKind


def best_classes(kind: PortKind, activation: str | None, count: int) -> Graph:
    """Gives the best scores, their classes, and the least score of all."""
    b = Sketch("classes")
    scores = b.real(b.stored(kind))
    if activation:
        scores = b.sigmoid(scores) if activation == "sigmoid" else b.softmax(scores)
    return b.build([*b.several("TOPK_V2", scores, count), b.node("REDUCE_MIN", scores, [0])])


def best_of_each_pixel(kind: PortKind, channels: int, planar: bool, threshold: float) -> Graph:
    b = Sketch("segments")
    scores = b.stored(kind)
    if channels == 1:
        return b.build(b.cast(b.node("GREATER", b.real(scores), threshold), "int32"))
    return b.build(b.argmax(scores, 1 if planar else 3, dtype="int32", output_type="int32"))


def unit_vector(kind: PortKind) -> Graph:
    b = Sketch("vector")
    return b.build(b.node("L2_NORMALIZATION", b.reshape(b.real(b.stored(kind)), (-1,))))
