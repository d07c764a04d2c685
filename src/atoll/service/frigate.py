"""Frigate's `zmq` detector protocol: frames in, and the twenty best objects out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.devices.service import messages
from atoll.devices.service.messages import Header, field
from atoll.errors import InputError, ModelError
from atoll.service.residents import Resident
from atoll.tasks import boxes, heads, images, pixels, recognition
from atoll.tasks.grids import ANCHORS
from atoll.tasks.model import TaskModel

ROWS = 20
DROPPED = "the model was dropped to make room; raise `atoll serve --max-memory`"
# The kinds of head that each of Frigate's types may have.
_MODEL_TYPES = {
    "ssd": ("ssd", "anchored"),
    "yologeneric": ("centres", "corners", "objectness", "selected", "split", "grids"),
    "yolox": ("offsets", "objectness"),
    "yolonas": ("flat", "paired", "counted"),
    "rfdetr": ("queries",),
    "dfine": ("listed", "queries"),
}
_FRAME_TYPES = {name: np.dtype(name) for name in ("uint8", "int8", "float32")}


class FrigateDefaults(NamedTuple):
    """What the service was told, for models that do not say it themselves."""

    scaling: pixels.Scaling | None = None
    head: str | None = None
    classes: int | None = None
    anchors: tuple[float, ...] = ()


class FrigateModel:
    def __init__(self, resident: Resident, run: recognition.RunModel, defaults: FrigateDefaults) -> None:
        self.resident = resident
        self._net = net = resident.net
        if (layout := pixels.layout_of(net.inputs)) is None or len(net.inputs[0].shape) != 4:
            raise ModelError(f"a detector takes one image, but this model takes {list(net.inputs)}")
        self._sizes = pixels.own_sizes(net.inputs[1:], layout)
        # The first run is the slow one, and it compiles the twin if the Coral is away.
        run(np.zeros(net.inputs[0].shape, net.inputs[0].dtype), *self._sizes)
        model = TaskModel(net)
        head = _head(model, run, layout, defaults)
        self._decoder = head and boxes.BoxDecoder.of(model, head.boxes_only(), ROWS, filled=True)
        # Frigate has its own threshold for an SSD's scores, and its own detectors apply this one to others.
        self._limits = boxes.box_limits(0 if head and head.kind == "ssd" else boxes.THRESHOLD)
        told = _preparation(model, layout, head, defaults)
        self._scale = told and images.scaler(model, layout, told.scaling)
        self.helpers = model.helpers

    def inputs(self, header: Header, frame: memoryview) -> list[np.ndarray]:
        """The model's, from a request."""
        kind, head = header.get("model_type"), self._decoder.head if self._decoder else None
        if kind and not (isinstance(kind, str) and kind in _MODEL_TYPES):
            raise InputError(f"the model_type must be one of {', '.join(_MODEL_TYPES)}, not {kind!r:.40}")
        if head is None or (isinstance(kind, str) and kind and head.kind not in _MODEL_TYPES[kind]):
            gives = ", ".join(str(list(port.shape)) for port in self._net.outputs)
            suited = [name for name, kinds in _MODEL_TYPES.items() if head and head.kind in kinds]
            remedy = f"set Frigate's model_type to {suited[0]}" if suited else "give Frigate a detector"
            raise ModelError(f"a model that gives {gives} is no {kind or 'known'} detector; {remedy}")
        return [self._input(header, frame), *self._sizes]

    def reply(self, header: Header, outputs: Sequence[np.ndarray]) -> bytes:
        assert self._decoder
        [rows] = self._decoder.run(outputs, self._limits)
        if header.get("model_type") == "rfdetr":  # Frigate's labels for it start at the second class.
            kept = rows[rows[:, 0] > 0] - np.array([1, 0, 0, 0, 0, 0], np.float32)
            return kept.tobytes().ljust(rows.nbytes, b"\0")
        return rows.tobytes()

    def _input(self, header: Header, frame: memoryview) -> np.ndarray:
        port = self._net.inputs[0]
        if header.get("shape") != list(port.shape):
            raise InputError(
                f"the model takes frames of shape {list(port.shape)}, not {header.get('shape')!r:.60}; "
                "set Frigate's width, height and input_tensor to match"
            )
        if (dtype := _FRAME_TYPES.get(field(header, "dtype", str))) is None:
            raise InputError(f"a frame's dtype must be one of {', '.join(_FRAME_TYPES)}")
        values = messages.array(frame, port.shape, dtype)
        if dtype == np.uint8:
            if self._scale is None:
                raise InputError(f"{pixels.UNKNOWN_SCALING}\nGive them to `atoll serve`.")
            return self._scale(values)
        if dtype == np.int8 and port.dtype != np.int8:
            raise InputError(f"the model takes {port.dtype}, so send it uint8 or float32 frames, not int8")
        return values if dtype == port.dtype else port.quantize(values)


def _head(
    model: TaskModel, run: recognition.RunModel, layout: pixels.ImageLayout, defaults: FrigateDefaults
) -> heads.Head | None:
    """The model comes first, then the service's options, then what Frigate means by `yolo-generic`."""
    try:
        return recognition.find_head(model, layout, heads.HeadHints(expected=True), run)
    except heads.UnknownHeadError:
        hints = heads.HeadHints(
            defaults.head,
            defaults.classes,
            expected=True,
            usual=True,
            anchors=defaults.anchors or ANCHORS["yolov7"],
        )
        return recognition.find_head(model, layout, hints, run)


def _preparation(
    model: TaskModel, layout: pixels.ImageLayout, head: heads.Head | None, defaults: FrigateDefaults
) -> pixels.Preparation | None:
    """The model comes first, then the service's options, then what Frigate's own detectors are given."""
    if told := images.told_preparation(model, layout, head):
        return told
    if defaults.scaling:
        return pixels.Preparation(defaults.scaling, "the options")
    if model.net.inputs[0].dtype == np.uint8:
        return pixels.Preparation(None, "Frigate's bytes")
    # TensorFlow's SSDs, which end in its post-processing operator, are seldom trained on 0 to 1.
    of_tensorflow = head and head.kind in ("ssd", "anchored") and head.classes
    if pixels.suits(model.net.inputs[0], pixels.UNIT) and not of_tensorflow:
        return pixels.Preparation(pixels.UNIT, "Frigate's floats")
    return None
