"""The service's side of `devices=["service"]`."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from functools import partial
from time import monotonic_ns

import numpy as np

from atoll.devices.protocol import Rhythm
from atoll.devices.service import messages
from atoll.devices.service.messages import CLIENT_SETTINGS, Header, field
from atoll.errors import DeviceError, Error, InputError, Unbounded
from atoll.runtime.request import priority_level
from atoll.service import nets
from atoll.service.errands import Errand, Peer
from atoll.service.meters import Meter
from atoll.service.resources import Resources
from atoll.service.store import ModelStore, Upload
from atoll.version import __version__

_MAX_NAME = 255
_TRANSIT = 50_000_000  # Nanoseconds by which a deadline may come sooner for the client, who set it earlier.
_NO_NET, _NO_CLAIM = (messages.encode({"missing": what}) for what in ("net", "claim"))


class NativeHandler:
    name, shares_memory = "atoll", True

    def __init__(self, resources: Resources, report: Callable[[], object]) -> None:
        self._store, self._report = ModelStore(resources, self.name), report
        self._claims: dict[str, Rhythm] = {}

    def urgency(self, header: Header) -> tuple[int, float | None]:
        timeout = header.get("timeout")
        if not isinstance(timeout, int | float | None):
            raise InputError("the message's 'timeout' is of the wrong type")
        return priority_level(header.get("priority", "medium")), timeout

    def meter(self, peer: Peer, header: Header) -> Meter | None:
        resident = self._store.find(key) if isinstance(key := header.get("net"), str) else None
        return resident.meter if resident else None

    def answer(self, errand: Errand, header: Header, body: memoryview | None) -> bytes | None:
        if "net" in header:
            return self._run(errand, header, body)
        if "claim" in header:
            return self._claim(errand, header)
        if "status" in header and errand.peer:
            errand.peer.observes = True
            return messages.encode(self._report())
        return self._open(errand, header, body)

    def refuse(self, errand: Errand, error: Error) -> bytes:
        if errand.displaced_at:
            errand.meter = None
            return messages.AGAIN
        return messages.refusal(error)

    def gave_up(self, errand: Errand) -> bool:
        return monotonic_ns() + _TRANSIT >= errand.request.deadline

    def _run(self, errand: Errand, header: Header, body: memoryview | None) -> bytes | None:
        if (resident := self._store.find(field(header, "net", str))) is None:
            return _NO_NET
        if header.get("claim") is not None:
            if (claim := self._claims.get(field(header, "claim", str))) is None:
                errand.meter = None  # It comes again.
                return _NO_CLAIM
            errand.request.rhythm = claim
        takes = resident.takes
        if (shapes := header.get("shapes")) is not None:
            takes = resident.packing(nets.input_shapes(resident.net, shapes))
        inputs = takes.views(body or memoryview(b""))
        if self._store.run(errand, resident, inputs, partial(_deliver, errand)):
            return None
        errand.meter = None
        return _NO_NET

    def _claim(self, errand: Errand, header: Header) -> bytes:
        timing = field(header, "claim", list)
        if len(timing) != 3 or not all(isinstance(time, int) and time >= 0 for time in timing):
            raise InputError("a claim is three whole numbers of nanoseconds")
        assert errand.peer
        key = os.urandom(16).hex()
        self._claims[key] = Rhythm(*timing)
        errand.peer.hold("claim", lambda: self._claims.pop(key).withdraw())
        return messages.encode({"claim": key})

    def _open(self, errand: Errand, header: Header, body: memoryview | None) -> bytes | None:
        if header.get("version") != messages.VERSION:
            raise DeviceError(f"the service is atoll {__version__}; give the client the same version")
        choices = field(header, "settings", dict)
        if unknown := choices.keys() - CLIENT_SETTINGS:
            raise InputError(f"a client cannot set {sorted(unknown)}")
        uploads = _uploads(field(header, "open", list), body)
        digests = [upload.digest for upload in uploads]
        key = hashlib.sha256(messages.encode([digests, choices])).hexdigest()
        name = field(header, "name", str)[:_MAX_NAME] or digests[0][:12]
        try:
            resident = self._store.load(errand, key, name, uploads, choices)
        except Unbounded as error:
            return messages.unbounded(error)
        if resident is None:
            return _NO_NET
        errand.reply(*resident.introduction)
        return None


def _deliver(errand: Errand, results: list[np.ndarray]) -> bool:
    errand.reply(messages.run_reply(*[array.shape for array in results]), messages.pack(results))
    return True


def _uploads(files: list[object], body: memoryview | None) -> list[Upload]:
    uploads, start = [], 0
    for file in files:
        match file:
            case [str(digest), int(size)] if size >= 0 and len(files) <= 2:
                data = None if body is None else body[start : start + size]
                if data is not None and (len(data), hashlib.sha256(data).hexdigest()) != (size, digest):
                    raise InputError("a file is not the one that the request names")
                uploads.append(Upload(digest, size, data))
                start += size
    if not 0 < len(uploads) == len(files):
        raise InputError("a request names a model and perhaps its twin, each by its digest and size")
    return uploads
