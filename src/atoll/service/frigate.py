"""Frigate's `zmq` detector protocol: frames in, and the twenty best objects out."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from atoll import detections
from atoll.compiler.source import Source
from atoll.errors import DeviceError, Error, InputError, ModelError
from atoll.runtime.plan import printable
from atoll.service import messages
from atoll.service.errands import Errand, Peer
from atoll.service.messages import Header, field
from atoll.service.recent import Recent
from atoll.service.store import ModelStore, Resident, Resources, Upload

log = logging.getLogger("atoll.service")

ROWS = 20
YOLO_THRESHOLD = YOLO_OVERLAP = 0.4  # As in Frigate's own detectors.
# Frigate gives up much sooner unless configured otherwise. This only sheds frames that nobody awaits.
FRAME_TIMEOUT = 5.0
LINGER_SECONDS = 10.0  # After a timeout Frigate opens a new connection, and asks for its model again.
_HIGH, _MEDIUM = 0, 1
_REMEMBERED = 4096  # Names and complaints.
_MAX_NAME = 255
_FRAME_TYPES = {name: np.dtype(name) for name in ("uint8", "int8", "float32")}


class Detector:
    def __init__(self, resident: Resident, run: Callable[[np.ndarray], list[np.ndarray]]) -> None:
        self.resident = resident
        self._net = net = resident.net
        shape = net.inputs[0].shape if len(net.inputs) == 1 else ()
        if len(shape) != 4 or shape[0] != 1:
            raise ModelError(f"a detector takes one image, but this model takes {list(net.inputs)}")
        self._size = (shape[2], shape[3]) if shape[1] <= 3 < shape[3] else (shape[1], shape[2])
        # The first run is the slow one, and it compiles the twin if the Coral is away.
        outputs = run(np.zeros(shape, net.inputs[0].dtype))
        self._family = detections.family([output.shape for output in outputs], self._size)

    def detect(
        self, header: Header, frame: memoryview, run: Callable[[np.ndarray], list[np.ndarray]]
    ) -> np.ndarray:
        kind = header.get("model_type") or ("ssd" if self._family == "ssd" else "yologeneric")
        if kind not in ("ssd", "yologeneric"):
            raise InputError(f"the model_type must be ssd or yologeneric, not {kind!r:.40}")
        stored = run(self._input(header, frame))
        outputs = [port.dequantize(array) for port, array in zip(self._net.outputs, stored, strict=True)]
        if kind == "ssd":
            found = detections.decode_ssd(outputs, limit=ROWS)
        else:
            found = detections.decode_yolo(
                outputs,
                self._size,
                threshold=YOLO_THRESHOLD,
                overlap=YOLO_OVERLAP,
                limit=ROWS,
                across_classes=True,
            )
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
        pixels = messages.array(frame, port.shape, dtype)
        if dtype == port.dtype:
            return pixels
        if dtype.itemsize == port.dtype.itemsize == 1:
            return (pixels.view(np.uint8) ^ np.uint8(128)).view(port.dtype)  # The same 256 levels.
        if dtype == np.int8:
            raise InputError(f"the model takes {port.dtype}, so send it uint8 or float32 frames, not int8")
        return port.quantize(pixels / np.float32(255) if dtype == np.uint8 else pixels)


class FrigateHandler:
    """A frame does not name its model, so each connection keeps the one that it last asked for.

    Names are only keys in memory, and models are known by their content.
    """

    def __init__(self, resources: Resources, model: Path | None = None) -> None:
        self._store = ModelStore(resources, LINGER_SECONDS)
        self._detectors: Recent[Detector] = Recent(_REMEMBERED)
        self._names: Recent[str] = Recent(_REMEMBERED)
        self._clients: WeakKeyDictionary[Peer, Detector] = WeakKeyDictionary()
        self._complaints: Recent[bool] = Recent(_REMEMBERED)
        self._default = None
        if model is not None:
            source = Source(model)
            upload = Upload(source.digest, len(source.read()), source)
            self._default = self._detector(Errand(None, _MEDIUM), model.name, upload)

    def urgency(self, header: Header) -> tuple[int, float | None]:
        return (_MEDIUM, None) if header.get("model_data") else (_HIGH, FRAME_TIMEOUT)

    def answer(self, errand: Errand, header: Header, body: memoryview | None) -> bytes | None:
        assert errand.peer
        if header.get("model_request"):
            detector = self._detectors.get(self._names.get(_name(header)))
            # Frigate stops for good at a model that is available but not loaded.
            held = detector is not None and self._store.hold(errand, detector.resident)
            if detector and held:
                self._clients[errand.peer] = detector
            return messages.encode({"model_available": held, "model_loaded": held})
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
            self._complain(f"cannot load {name!r}: {error}")
            return {"model_saved": False, "model_loaded": False, "error": str(error)}
        self._names.put(name, upload.digest)
        log.info("Frigate: loaded %r", name)
        return {"model_saved": True, "model_loaded": True}

    def _detector(self, errand: Errand, name: str, upload: Upload) -> Detector:
        resident = self._store.load(errand, upload.digest, name, [upload], {})
        assert resident
        detector = self._detectors.get(upload.digest)
        if detector is None or detector.resident is not resident:
            detector = Detector(resident, partial(self._run, errand, resident))
            self._detectors.put(upload.digest, detector)
        return detector

    def _run(self, errand: Errand, resident: Resident, image: np.ndarray) -> list[np.ndarray]:
        results = self._store.run(errand, resident, [image, *resident.initial.values()], list)
        if results is None:
            raise DeviceError("the model was dropped to make room; raise `atoll serve --max-memory`")
        return results[: len(resident.net.outputs)]

    def _complain(self, message: str) -> None:
        """Log a fault once, though a camera repeats it many times a second."""
        if not self._complaints.get(message):
            self._complaints.put(message, True)
            log.warning("Frigate: %s", printable(message))


def _name(header: Header) -> str:
    name = field(header, "model_name", str)
    if len(name) > _MAX_NAME:
        raise InputError(f"a model's name has at most {_MAX_NAME} characters")
    return name
