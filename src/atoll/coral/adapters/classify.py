"""The results of a classifier."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from atoll.tflite.interpreter import Interpreter


class Class(NamedTuple):
    id: int
    score: float


def num_classes(interpreter: Interpreter) -> int:
    return math.prod(interpreter.get_output_details()[0]["shape"].tolist())


def get_scores(interpreter: Interpreter) -> np.ndarray:
    """The first output, flat and dequantized."""
    details = interpreter.get_output_details()[0]
    stored = interpreter.get_tensor(details["index"]).ravel()
    scale, zero_point = details["quantization"]
    return (stored.astype(np.float64) - zero_point) * scale if scale and stored.dtype.kind in "iu" else stored


def get_classes_from_scores(
    scores: np.ndarray, top_k: float = math.inf, score_threshold: float = -math.inf
) -> list[Class]:
    """The best `top_k` classes that reach the threshold, best first."""
    values = np.asarray(scores, np.float64)
    best = np.argsort(-values, kind="stable")[: int(min(top_k, len(values)))]
    return [Class(int(number), scores[number]) for number in best[values[best] >= score_threshold]]


def get_classes(
    interpreter: Interpreter, top_k: float = math.inf, score_threshold: float = -math.inf
) -> list[Class]:
    return get_classes_from_scores(get_scores(interpreter), top_k, score_threshold)
