"""The result of a segmentation model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from atoll.tflite.interpreter import Interpreter


def get_output(interpreter: Interpreter) -> np.ndarray:
    """The first output without its batch dimension, as bytes: a class for each pixel, or class scores."""
    output = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    return output[0].astype(np.uint8)
