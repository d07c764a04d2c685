"""How an image lies in a model's input, and which values the model expects for its pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from atoll.errors import InputError
from atoll.tasks.description import PASSIVE, ModelDescription

if TYPE_CHECKING:
    from atoll.compiler.ports import Port


class ImageLayout(NamedTuple):
    height: int
    width: int
    channels: int
    planar: bool = False  # Channels come first.

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width


def image_layout(shape: tuple[int, ...]) -> ImageLayout | None:
    match shape:
        case (1, height, width, 1 | 3 | 4 as channels):
            layout = ImageLayout(height, width, channels)
        case (1, 1 | 3 as channels, height, width):
            layout = ImageLayout(height, width, channels, planar=True)
        case (1, height, width):
            layout = ImageLayout(height, width, 1)
        case (height, width, 1 | 3 as channels):
            layout = ImageLayout(height, width, channels)
        case _:
            return None
    return layout if min(layout.size) > 1 else None


def layout_of(inputs: Sequence[Port]) -> ImageLayout | None:
    """That of a model's image. It may also take the size in which to give boxes, as D-FINE does."""
    sized = len(inputs) == 2 and inputs[1].shape == (1, 2) and inputs[1].dtype.kind == "i"
    takes_one = (len(inputs) == 1 or sized) and inputs[0].dtype.kind in "iuf"
    return image_layout(inputs[0].shape) if takes_one else None


def own_sizes(ports: Sequence[Port], layout: ImageLayout) -> list[np.ndarray]:
    """For the inputs after the image, so that boxes come in its pixels."""
    return [np.array([[layout.width, layout.height]], port.dtype) for port in ports]


class Scaling(NamedTuple):
    """real = (pixel - mean) / std, with one value in all or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: object, std: object) -> Scaling | None:
        """From numbers or lists of them. None if neither is given."""
        if mean is None and std is None:
            return None
        try:
            parts = [
                np.array(value, float).ravel()
                for value in (0 if mean is None else mean, 1 if std is None else std)
            ]
        except (TypeError, ValueError):
            parts = [np.array(np.nan)]
        if not all(np.isfinite(part).all() for part in parts):
            raise InputError(f"mean and std must be numbers or lists of them, not {mean!r} and {std!r}")
        return cls(*(tuple(part.tolist()) for part in parts))

    @property
    def ends(self) -> np.ndarray:
        """The real values of black and of white, as [2, channels]."""
        return (np.array([[0], [255]]) - self.mean) / self.std

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in self)
        return "pixels 0 to 255" if self == PLAIN else f"(pixel - {mean}) / {std}"


PLAIN = Scaling((0.0,), (1.0,))
CENTRED = Scaling((128.0,), (1.0,))
UNIT = Scaling((0.0,), (255.0,))
SIGNED = Scaling((127.5,), (127.5,))
IMAGENET = Scaling((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))

UNKNOWN_SCALING = """\
nothing in the model says which values it expects for pixels; say it with --mean and --std \
(in Python, mean= and std=). The usual choices:
  --mean 127.5 --std 127.5    -1 to 1, as for TensorFlow's MobileNets and SSDs
  --std 255                   0 to 1, as for YOLOs and many of Keras' models
  --std 1                     0 to 255
  --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375    ImageNet's, as for most of PyTorch's models"""


class Preparation(NamedTuple):
    scaling: Scaling | None  # None stores pixels as they are, less 128 in an int8.
    source: str  # What says so.


def preparation(
    model: ModelDescription, layout: ImageLayout, usual: Scaling | None = None
) -> Preparation | None:
    """What the model says of its pixels, or None if it says nothing. `usual` is what its head implies."""
    port, told = model.inputs[0], model.input_metadata
    if port.dtype.kind != "f" and not port.scale:
        return Preparation(None, "the input's type")
    if told.mean and told.std:
        stated = Scaling(told.mean, told.std)
        # By TensorFlow's convention a uint8 input takes plain pixels, so its metadata is often careless.
        careless = port.dtype == np.uint8 and not (_per_channel(stated, layout) and suits(port, stated))
        return Preparation(None if careless else _unless_stored(port, stated), "the model's metadata")
    if scaling := _undone_by_first_nodes(model, layout):
        return Preparation(_unless_stored(port, scaling), "the model's first nodes")
    # Before the range, since a common converter calibrates YOLOs on images that it scales as ImageNet's.
    if usual and suits(port, usual):
        return Preparation(_unless_stored(port, usual), "the model's kind of head")
    # Calibration leaves the range of the real inputs in the quantization. Wider types are symmetric about 0.
    for usual in _usual(layout) if port.scale and port.dtype.itemsize == 1 else ():
        if np.allclose(
            _range(port), [usual.ends.min(), usual.ends.max()], rtol=0, atol=8 * (port.scale or 0)
        ):
            return Preparation(_unless_stored(port, usual), "the input's range")
    return None


def suits(port: Port, scaling: Scaling) -> bool:
    """Whether the input holds nearly all of these values, and tells enough of them apart."""
    if not port.scale:
        return port.dtype.kind == "f"
    (least, most), low, high = _range(port), scaling.ends.min(), scaling.ends.max()
    return bool(min(high, most) - max(low, least) >= max(0.8 * (high - low), 16 * port.scale))


def check_scaling(port: Port, layout: ImageLayout, scaling: Scaling | None) -> None:
    if scaling and not (_per_channel(scaling, layout) and all(scaling.std)):
        raise InputError(
            f"cannot scale as {scaling}: give --mean and a non-zero --std "
            f"one value each, or one for each of the model's {layout.channels} channels"
        )
    if scaling and port.dtype.kind != "f" and not port.scale:
        raise InputError(f"the model takes plain {port.dtype} pixels, so leave out --mean and --std")


def _usual(layout: ImageLayout) -> list[Scaling]:
    return [scaling for scaling in (PLAIN, UNIT, SIGNED, CENTRED, IMAGENET) if _per_channel(scaling, layout)]


def _per_channel(scaling: Scaling, layout: ImageLayout) -> bool:
    return {len(scaling.mean), len(scaling.std)} <= {1, layout.channels}


def _range(port: Port) -> np.ndarray:
    limits = np.iinfo(port.dtype)
    return port.dequantize(np.array([limits.min, limits.max], port.dtype))


def _levels(port: Port, scaling: Scaling) -> np.ndarray:
    """What is stored for each value of a pixel, as [256, channels]."""
    real = ((np.arange(256)[:, None] - np.array(scaling.mean)) / scaling.std).astype(np.float32)
    return port.quantize(real)


def _unless_stored(port: Port, scaling: Scaling) -> Scaling | None:
    """None if the input's quantization is this scaling, but for the rounding of its zero point."""
    if port.dtype.itemsize > 1 or len(scaling.mean) > 1 or len(scaling.std) > 1:
        return scaling
    stored = np.arange(256)[:, None] + np.iinfo(port.dtype).min
    return None if np.abs(_levels(port, scaling) - stored).max() <= 1 else scaling


def _undone_by_first_nodes(model: ModelDescription, layout: ImageLayout) -> Scaling | None:
    """The usual scaling that the model's own arithmetic turns into another, as 0 to 255 into -1 to 1."""
    consumers, tensor = model.structure.consumers(), model.structure.inputs[0]
    gain, shift, usual = np.ones(1), np.zeros(1), _usual(layout)
    while len(consumers[tensor]) == 1:
        [node] = consumers[tensor]
        if node.operator in ("ADD", "SUB", "MUL", "DIV"):
            first = node.input(0) is tensor
            values = model.constant(node.input(1 if first else 0))
            if values is None or values.size not in (1, layout.channels) or not values.all():
                break
            if not first and node.operator in ("SUB", "DIV"):
                break
            values = values.reshape(-1)
            if node.operator in ("MUL", "DIV"):
                factor = values if node.operator == "MUL" else 1 / values
                gain, shift = gain * factor, shift * factor
            else:
                shift = shift + (values if node.operator == "ADD" else -values)
            for before in usual[:3]:
                ends = before.ends * gain + shift
                if any(after != before and _alike(ends, after) for after in usual):
                    return before
        elif node.operator not in PASSIVE | {"TRANSPOSE"}:
            break
        tensor = node.output
    return None


def _alike(ends: np.ndarray, scaling: Scaling) -> bool:
    """Roughly, since each data set has its own mean."""
    return bool((np.abs(ends - scaling.ends) < 0.12 * np.ptp(scaling.ends, axis=0)).all())
