"""Random operators. The reader adds the numbers that were drawn as a last input."""

from __future__ import annotations

from atoll.formats.onnx.mapping import maps
from atoll.formats.onnx.values import Traced
from atoll.operators import require

maps("Bernoulli")(lambda chance, numbers: numbers.cast(chance.dtype) < chance)
maps("Multinomial")(lambda logits, classes: classes)


@maps("RandomNormal", "RandomNormalLike")
def normal(like: Traced, numbers: Traced, *, mean: float = 0.0, scale: float = 1.0) -> Traced:
    return numbers if (mean, scale) == (0, 1) else numbers * scale + mean


@maps("RandomUniform", "RandomUniformLike")
def uniform(like: Traced, numbers: Traced, *, low: float = 0.0, high: float = 1.0) -> Traced:
    return numbers if (low, high) == (0, 1) else numbers * (high - low) + low


@maps("Dropout")
def dropout(
    x: Traced, ratio: Traced | None = None, training: Traced | None = None, *, seed: int = 0, outputs: int = 1
) -> list[Traced]:
    if training and training.number():
        require(ratio and ratio.number() == 0, "atoll does not have Dropout in training mode")
    return [x, x.writer.value(True, bool).broadcast(x.shape)] if outputs > 1 else [x]
