"""The input and outputs of a model that takes one image."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from atoll.tflite.interpreter import Interpreter

Picture = TypeVar("Picture", bound="ArrayLike")


def input_details(interpreter: Interpreter, key: str) -> Any:
    return interpreter.get_input_details()[0][key]


def input_size(interpreter: Interpreter) -> tuple[int, int]:
    """The width and the height."""
    shape = input_details(interpreter, "shape")
    if len(shape) != 4:
        raise ValueError(f"the input's shape is {shape.tolist()}, not [batch, height, width, channels]")
    return int(shape[2]), int(shape[1])


def input_tensor(interpreter: Interpreter) -> np.ndarray:
    """A live view of the input, without its batch dimension."""
    return interpreter.tensor(input_details(interpreter, "index"))()[0]


def output_tensor(interpreter: Interpreter, i: int) -> np.ndarray:
    """A live view of the output at position `i`."""
    return interpreter.tensor(interpreter.get_output_details()[i]["index"])()


def set_input(interpreter: Interpreter, data: ArrayLike) -> None:
    input_tensor(interpreter)[...] = data


def set_resized_input(
    interpreter: Interpreter, size: tuple[int, int], resize: Callable[[tuple[int, int]], Picture]
) -> tuple[Picture, tuple[float, float]]:
    """Fit an image of `size` into the input's top left, keeping its proportions and padding with zeros.

    `resize` is given the new width and height. Returns its image, and the scale along each axis.
    """
    scale = min(room / extent for room, extent in zip(input_size(interpreter), size, strict=True))
    width, height = (int(extent * scale) for extent in size)
    image = resize((width, height))
    # No view is given a name, since the traceback of an error or of Ctrl-C would keep it, and bar every run.
    pixels = np.reshape(image, (height, width, input_details(interpreter, "shape")[-1]))
    input_tensor(interpreter)[...] = 0
    input_tensor(interpreter)[:height, :width] = pixels
    return image, (scale, scale)
