"""Frigate's `zmq` detector protocol: frames in, and the twenty best objects out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from atoll.devices.service import messages
from atoll.devices.service.messages import Header, field
from atoll.errors import DeviceError, InputError, ModelError
from atoll.service.store import Resident
from atoll.tasks import boxes, heads, pixels
from atoll.tasks.description import ModelDescription

ROWS = 20
DROPPED = "the model was dropped to make room; raise `atoll serve --max-memory`"
_FRAME_TYPES = {name: np.dtype(name) for name in ("uint8", "int8", "float32")}


class FrigateDefaults(NamedTuple):
    """What the service was told, for models that do not say it themselves."""

    scaling: pixels.Scaling | None = None
    head: str | None = None
    classes: int | None = None


class FrigateModel:
    def __init__(self, resident: Resident, run: heads.RunImage, defaults: FrigateDefaults) -> None:
        self.resident = resident
        self._net = net = resident.net
        shape = net.inputs[0].shape if len(net.inputs) == 1 else ()
        if len(shape) != 4 or (layout := pixels.image_layout(shape)) is None:
            raise ModelError(f"a detector takes one image, but this model takes {list(net.inputs)}")
        # The first run is the slow one, and it compiles the twin if the Coral is away.
        run(np.zeros(shape, net.inputs[0].dtype))
        if not (sources := resident.sources):
            raise DeviceError(DROPPED)
        model = ModelDescription(sources[0].model(), net.inputs, net.outputs)
        self._head = _head(model, run, layout, defaults)
        told = _preparation(model, layout, self._head, defaults)
        self._table = told and pixels.PixelTable(net.inputs[0], layout, told.scaling)

    def detect(self, header: Header, frame: memoryview, run: heads.RunImage) -> np.ndarray:
        head = self._head
        family = "ssd" if head and head.kind == "ssd" else "yologeneric"
        kind = header.get("model_type") or family
        if kind not in ("ssd", "yologeneric"):
            raise InputError(f"the model_type must be ssd or yologeneric, not {kind!r:.40}")
        if head is None or kind != family:
            raise boxes.misfit("ssd" if kind == "ssd" else "yolo", [port.shape for port in self._net.outputs])
        stored = run(self._input(header, frame))
        outputs = [port.dequantize(array) for port, array in zip(self._net.outputs, stored, strict=True)]
        # Frigate has its own threshold for an SSD's scores, and its own detectors apply this one to a YOLO's.
        found = boxes.decode(head, outputs, threshold=0 if kind == "ssd" else boxes.THRESHOLD, limit=ROWS)
        rows = np.zeros((ROWS, 6), np.float32)
        filled = rows[: len(found.scores)]
        filled[:, 0], filled[:, 1] = found.classes, found.scores
        filled[:, 2:] = np.fmin(np.fmax(found.boxes, 0), 1)
        return rows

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
            if self._table is None:
                raise InputError(f"{pixels.UNKNOWN_SCALING}\nGive them to `atoll serve`.")
            return self._table.convert(values)
        if dtype == np.int8 and port.dtype != np.int8:
            raise InputError(f"the model takes {port.dtype}, so send it uint8 or float32 frames, not int8")
        return values if dtype == port.dtype else port.quantize(values)


def _head(
    model: ModelDescription, run: heads.RunImage, layout: pixels.ImageLayout, defaults: FrigateDefaults
) -> heads.Head | None:
    """The model comes first, then the service's options, then what Frigate means by `yolo-generic`."""
    try:
        return heads.model_head(model, run, layout.size, heads.HeadHints(expected=True))
    except heads.UnknownHeadError:
        hints = heads.HeadHints(defaults.head, defaults.classes, expected=True, usual=True)
        return heads.model_head(model, run, layout.size, hints)


def _preparation(
    model: ModelDescription, layout: pixels.ImageLayout, head: heads.Head | None, defaults: FrigateDefaults
) -> pixels.Preparation | None:
    """The model comes first, then the service's options, then what Frigate's own detectors are given."""
    if told := pixels.preparation(model, layout, yolo=bool(head and head.unit_pixels)):
        return told
    if defaults.scaling:
        return pixels.Preparation(defaults.scaling, "the options")
    if model.inputs[0].dtype == np.uint8:
        return pixels.Preparation(None, "Frigate's bytes")
    # TensorFlow's SSDs, which end in its post-processing operator, are seldom trained on 0 to 1.
    if pixels.suits(model.inputs[0], pixels.UNIT) and heads.ssd_classes(model) is None:
        return pixels.Preparation(pixels.UNIT, "Frigate's floats")
    return None
