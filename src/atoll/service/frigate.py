"""Frigate's `zmq` detector protocol: frames in, and the twenty best objects out."""

from __future__ import annotations

import hashlib
import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from atoll.devices.service import messages
from atoll.devices.service.messages import Header, field
from atoll.errors import DeviceError, Error, InputError, ModelError
from atoll.logs import printable
from atoll.service.errands import Errand, Peer
from atoll.service.recent import Recent
from atoll.service.store import ModelStore, Resident, Resources, Upload
from atoll.store.source import Source
from atoll.tasks import boxes, heads, pixels
from atoll.tasks.description import ModelDescription

log = logging.getLogger("atoll.service")

ROWS = 20
# Frigate gives up much sooner unless configured otherwise. This only sheds frames that nobody awaits.
FRAME_TIMEOUT = 5.0
LINGER_SECONDS = 10.0  # After a timeout Frigate opens a new connection, and sends its model again.
_HIGH, _MEDIUM = 0, 1
_REMEMBERED = 4096  # Complaints.
_MAX_NAME = 255
_DROPPED = "the model was dropped to make room; raise `atoll serve --max-memory`"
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
            raise DeviceError(_DROPPED)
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


class FrigateHandler:
    """A frame does not name its model, so each connection keeps the one that it last sent.

    Models are known by their content. A name stays the same when its file is replaced, so it is only logged.
    """

    def __init__(
        self, resources: Resources, model: Path | None = None, defaults: FrigateDefaults | None = None
    ) -> None:
        self._defaults = defaults or FrigateDefaults()
        self._store = ModelStore(resources, LINGER_SECONDS)
        self._detectors: Recent[FrigateModel] = Recent(resources.settings.max_models + 1)
        self._clients: WeakKeyDictionary[Peer, FrigateModel | None] = WeakKeyDictionary()
        self._complaints: Recent[bool] = Recent(_REMEMBERED)
        self._default = None
        if model is not None:
            source = Source(model)
            upload = Upload(source.digest, source.nbytes, source)
            self._default = self._detector(Errand(None, _MEDIUM), model.name, upload)

    def urgency(self, header: Header) -> tuple[int, float | None]:
        return (_MEDIUM, None) if header.get("model_data") else (_HIGH, FRAME_TIMEOUT)

    def answer(self, errand: Errand, header: Header, body: memoryview | None) -> bytes | None:
        assert errand.peer
        if header.get("model_request"):
            _name(header)
            # Frigate then sends the file, which costs only a hash if that content is compiled already.
            return messages.encode({"model_available": False, "model_loaded": False})
        if body is None:
            raise InputError("a model or a frame comes as two frames, not 1")
        if header.get("model_data"):
            return messages.encode(self._load(errand, _name(header), body))
        field(header, "shape", list)
        detector = self._clients.get(errand.peer, self._default)
        # Without an answer Frigate times out and offers its model again. With one, it would stay blind.
        if detector is None or detector.resident.dropped:
            return None
        return detector.detect(header, body, partial(self._run, errand, detector.resident)).tobytes()

    def refuse(self, errand: Errand, error: Error) -> bytes:
        """Frigate logs a reply of the wrong size, and takes it for no objects."""
        self._complain(str(error))
        reply = messages.refusal(error)
        return reply + b" " if len(reply) == ROWS * 6 * 4 else reply

    def _load(self, errand: Errand, name: str, data: memoryview) -> Header:
        assert errand.peer
        upload = Upload(hashlib.sha256(data).hexdigest(), len(data), data)
        try:
            self._clients[errand.peer] = self._detector(errand, name, upload)
        except Error as error:
            self._clients[errand.peer] = None  # No earlier model is to answer in its place.
            self._complain(f"cannot load {name!r}: {error}")
            return {"model_saved": False, "model_loaded": False, "error": str(error)}
        log.info("Frigate: loaded %r", name)
        return {"model_saved": True, "model_loaded": True}

    def _detector(self, errand: Errand, name: str, upload: Upload) -> FrigateModel:
        resident = self._store.load(errand, upload.digest, name, [upload], {})
        assert resident
        detector = self._detectors.get(upload.digest)
        if detector is None or detector.resident is not resident:
            detector = FrigateModel(resident, partial(self._run, errand, resident), self._defaults)
            self._detectors.put(upload.digest, detector)
        return detector

    def _run(self, errand: Errand, resident: Resident, image: np.ndarray) -> list[np.ndarray]:
        results = self._store.run(errand, resident, [image, *resident.initial.values()], list)
        if results is None:
            raise DeviceError(_DROPPED)
        return results[: len(resident.net.outputs)]

    def _complain(self, message: str) -> None:
        """Log a fault once, though a camera repeats it many times a second."""
        if not self._complaints.get(message):
            self._complaints.put(message, True)
            log.warning("Frigate: %s", "\n  ".join(map(printable, message.split("\n"))))


def _name(header: Header) -> str:
    name = field(header, "model_name", str)
    if len(name) > _MAX_NAME:
        raise InputError(f"a model's name has at most {_MAX_NAME} characters")
    return name
