"""Frigate's connections: the model that each has sent, and how long Frigate waits for what."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from weakref import WeakKeyDictionary

import numpy as np

from atoll.devices.service import messages
from atoll.devices.service.messages import Header, field
from atoll.errors import DeviceError, Error, InputError
from atoll.logs import printable
from atoll.service.errands import Errand, Peer
from atoll.service.frigate import DROPPED, ROWS, FrigateDefaults, FrigateModel
from atoll.service.meters import Meter
from atoll.service.recent import Recent
from atoll.service.residents import Resident
from atoll.service.resources import Resources
from atoll.service.store import ModelStore, Upload
from atoll.store.source import Source

log = logging.getLogger("atoll.service")

# Frigate does not send its `request_timeout_ms`. When that has passed it hangs up, which stops the frame.
USUAL_TIMEOUT = 0.2
FRAME_TIMEOUT = 5.0
# Frigate waits 30 s for its model to load. If that passes, it detects nothing until it is restarted.
LOAD_PATIENCE = 20.0
LINGER_SECONDS = 10.0  # After a timeout Frigate opens a new connection, and sends its model again.
REMINDER_SECONDS = 60.0
_HIGH, _MEDIUM = 0, 1
_REMEMBERED = 4096  # Complaints.
_MAX_NAME = 255
_LOADED = messages.encode({"model_saved": True, "model_loaded": True})


class FrigateHandler:
    """A frame does not name its model, so each connection keeps the one that it last sent.

    Models are known by their content. A name stays the same when its file is replaced, so it is only shown.
    """

    name, shares_memory = "frigate", False

    def __init__(
        self, resources: Resources, model: Source | None = None, defaults: FrigateDefaults | None = None
    ) -> None:
        self._defaults = defaults or FrigateDefaults()
        self._store = ModelStore(resources, self.name, LINGER_SECONDS)
        self._detectors: dict[Resident, FrigateModel] = {}
        self._clients: WeakKeyDictionary[Peer, FrigateModel | None] = WeakKeyDictionary()
        self._complaints: Recent[bool] = Recent(_REMEMBERED)
        self._loading: dict[str, Errand] = {}  # The first to ask for each content.
        self._awaited = model
        self._default: FrigateModel | None = None

    def load_default(self, name: str) -> None:
        """Compile the service's own model. Frigate is answered meanwhile, and its frames wait."""
        if source := self._awaited:
            upload = Upload(source.digest, source.nbytes, source)
            self._default = self._detector(Errand(None, _MEDIUM), name, upload)
            self._awaited = None

    def urgency(self, header: Header) -> tuple[int, float | None]:
        return (_MEDIUM, None) if header.get("model_data") else (_HIGH, FRAME_TIMEOUT)

    def meter(self, peer: Peer, header: Header) -> Meter | None:
        detector = self._clients.get(peer, self._default)
        return detector.resident.meter if detector and "shape" in header else None

    def answer(self, errand: Errand, header: Header, body: memoryview | None) -> bytes | None:
        assert errand.peer
        if header.get("model_request"):
            _name(header)
            # Frigate then sends the file, which costs only a hash if that content is compiled already.
            return messages.encode({"model_available": False, "model_loaded": False})
        if body is None:
            raise InputError("a model or a frame comes as two frames, not 1")
        if header.get("model_data"):
            return self._load_in_time(errand, _name(header), body)
        field(header, "shape", list)
        while self._awaited and errand.peer not in self._clients:
            errand.wait(0.02)
        detector = self._clients.get(errand.peer, self._default)
        # Without an answer Frigate times out and offers its model again. With one, it would stay blind.
        if detector is None or detector.resident.dropped:
            errand.lost = True
            return None
        resident = detector.resident

        def deliver(results: list[np.ndarray]) -> bool:
            errand.reply(detector.reply(header, results))
            return True

        if not self._store.run(
            errand, resident, [*detector.inputs(header, body), *resident.initial.values()], deliver
        ):
            raise DeviceError(DROPPED)
        return None

    def refuse(self, errand: Errand, error: Error) -> bytes:
        """Frigate logs a reply of the wrong size, and takes it for no objects."""
        self._complain(str(error))
        reply = messages.refusal(error)
        return reply + b" " if len(reply) == ROWS * 6 * 4 else reply

    def gave_up(self, errand: Errand) -> bool:
        """Frigate itself says nothing of such a frame."""
        meter = errand.meter
        if meter and monotonic() >= meter.remind_at:
            meter.remind_at = monotonic() + REMINDER_SECONDS
            log.warning(
                "Frigate: it gave up on a frame for %r, and so saw nothing in it; if `atoll status` counts "
                "many as missed, raise the detector's request_timeout_ms or use a smaller model",
                meter.name,
            )
        return True

    def _load_in_time(self, errand: Errand, name: str, data: memoryview) -> bytes | None:
        """A model that takes too long is called loaded. Frigate's frames then time out until it is."""
        upload = Upload(hashlib.sha256(data).hexdigest(), len(data), data)
        first, promised = self._loading.setdefault(upload.digest, errand) is errand, threading.Event()

        def promise() -> None:
            errand.outlives_peer = first  # Frigate is about to hang up, and its next upload waits for this.
            promised.set()
            log.warning("Frigate: %r is still compiling, so frames are lost for now", name)
            with suppress(OSError):
                errand.reply(_LOADED)

        timer = threading.Timer(LOAD_PATIENCE, promise)
        timer.daemon = True
        try:
            timer.start()
            try:
                reply = self._load(errand, name, upload)
            finally:
                timer.cancel()
                timer.join()
        finally:
            if first:
                del self._loading[upload.digest]
        return None if promised.is_set() else reply

    def _load(self, errand: Errand, name: str, upload: Upload) -> bytes:
        assert errand.peer
        try:
            self._clients[errand.peer] = self._detector(errand, name, upload)
        except Error as error:
            self._clients[errand.peer] = None  # No earlier model is to answer in its place.
            self._complain(f"cannot load {name!r}: {error}")
            return messages.encode({"model_saved": False, "model_loaded": False, "error": str(error)})
        return _LOADED

    def _detector(self, errand: Errand, name: str, upload: Upload) -> FrigateModel:
        resident = self._store.load(errand, upload.digest, name, [upload], {})
        assert resident
        if (detector := self._detectors.get(resident)) is None:
            run = partial(self._run, errand, resident)
            detector = FrigateModel(resident, run, self._defaults)
            self._detectors[resident] = detector
            self._store.attach(resident, detector.helpers, partial(self._detectors.pop, resident, None))
            _announce(name, partial(run, *(np.zeros(port.shape, port.dtype) for port in resident.net.inputs)))
        return detector

    def _run(self, errand: Errand, resident: Resident, *inputs: np.ndarray) -> list[np.ndarray]:
        results = self._store.run(errand, resident, [*inputs, *resident.initial.values()], list)
        if results is None:
            raise DeviceError(DROPPED)
        return results[: len(resident.net.outputs)]

    def _complain(self, message: str) -> None:
        """Log a fault once, though a camera repeats it many times a second."""
        if not self._complaints.get(message):
            self._complaints.put(message, True)
            log.warning("Frigate: %s", "\n  ".join(map(printable, message.split("\n"))))


def _announce(name: str, run: Callable[[], object]) -> None:
    """Say that a model is loaded, and whether it leaves a frame too little time to spare."""
    enough = 0.75 * USUAL_TIMEOUT
    if (seconds := _timed(run)) > enough:
        seconds = min(seconds, _timed(run))  # Other work may have held the first one up.
    log.info("Frigate: loaded %r, which takes %.1f ms a frame", name, seconds * 1e3)
    if seconds > enough:
        log.warning(
            "Frigate: %r is too slow for its default of %d ms, after which it silently gives up on a frame; "
            "set the detector's request_timeout_ms to %d or more, or use a smaller model",
            name,
            USUAL_TIMEOUT * 1e3,
            round(2e3 * seconds, -2) + 100,
        )


def _timed(run: Callable[[], object]) -> float:
    start = monotonic()
    run()
    return monotonic() - start


def _name(header: Header) -> str:
    name = field(header, "model_name", str)
    if len(name) > _MAX_NAME:
        raise InputError(f"a model's name has at most {_MAX_NAME} characters")
    return name
