"""From frames to the inputs of a model that takes an image."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from atoll.errors import InputError
from atoll.tasks import geometry, pixels
from atoll.tasks.frames import AnyFrame, planes_of
from atoll.tasks.heads import Head
from atoll.tasks.model import TaskModel
from atoll.tasks.pixels import ImageLayout, Preparation, Scaling
from atoll.tasks.settings import TaskSettings
from atoll.tasks.stored import PortKind

if TYPE_CHECKING:
    from atoll.graph import Graph


def told_preparation(model: TaskModel, layout: ImageLayout, head: Head | None) -> Preparation | None:
    """What the model says of its pixels."""
    usual = head and head.scaling
    told = model.remember(["pixels", usual], lambda: pixels.preparation(model.description, layout, usual))
    return Preparation(told[0] and Scaling(*map(tuple, told[0])), told[1]) if told else None


def scaler(
    model: TaskModel, layout: ImageLayout, scaling: Scaling | None
) -> Callable[[np.ndarray], np.ndarray]:
    """From uint8 pixels that already have the input's shape to its values."""
    port = model.net.inputs[0]
    pixels.check_scaling(port, layout, scaling)
    if scaling is None and port.dtype == np.uint8:
        return np.asarray
    key = PortKind.of(port), layout, scaling

    def build() -> Graph:
        from atoll.tasks.preparing import from_pixels

        return from_pixels(*key)

    net = model.helper(("pixels", key), build)
    return lambda given: net.run(given)[0]


class ImageInput:
    def __init__(
        self, model: TaskModel, layout: ImageLayout, head: Head | None, settings: TaskSettings
    ) -> None:
        given = Scaling.of(settings.mean, settings.std)
        told = Preparation(given, "the options") if given else told_preparation(model, layout, head)
        if told is None:
            raise InputError(pixels.UNKNOWN_SCALING)
        port, *others = model.net.inputs
        pixels.check_scaling(port, layout, told.scaling)
        self.preparation, self._sizes = told, pixels.own_sizes(others, layout)
        # Ultralytics trains its classifiers on the middle square.
        fit = settings.fit or (
            head.fit if head else "crop" if model.outline["task"] == "classify" else "stretch"
        )
        colours = "grey" if layout.channels == 1 else settings.colours or (head.colours if head else "rgb")
        # Detectors are trained on plain bilinear samples, and most other models on smoothed ones.
        smooth = head is None if settings.smooth is None else bool(settings.smooth)
        self.sampling = geometry.Sampling(layout.size, colours, fit, smooth)
        key = PortKind.of(port), layout, told.scaling

        def build() -> Graph:
            from atoll.tasks.preparing import from_frame

            return from_frame(*key)

        self._net = model.helper(("frame", key), build)

    def prepare(
        self, frame: AnyFrame, form: str = "rgb", region: Iterable[float] | None = None
    ) -> tuple[Sequence[np.ndarray], geometry.Framing]:
        """The model's inputs, which share no memory with the frame, and where they lie in it."""
        planes, layout = planes_of(frame, form)
        tables, framing = geometry.tables(layout, geometry.region_of(region, layout), self.sampling)
        return self._net.run(*planes, *tables) + self._sizes, framing
