"""The service's side of `devices=["service"]`."""

from __future__ import annotations

import hashlib
import os
from functools import partial

import numpy as np

from atoll.devices.protocol import Rhythm
from atoll.devices.service import messages
from atoll.devices.service.messages import CLIENT_SETTINGS, Header, field
from atoll.errors import DeviceError, Error, InputError
from atoll.runtime.request import priority_level
from atoll.service.errands import Errand
from atoll.service.store import ModelStore, Resources, Upload
from atoll.version import __version__

_MAX_NAME = 255
_NO_NET, _NO_CLAIM = (messages.encode({"missing": what}) for what in ("net", "claim"))


class NativeHandler:
    def __init__(self, resources: Resources) -> None:
        self._store = ModelStore(resources)
        self._claims: dict[str, Rhythm] = {}

    def urgency(self, header: Header) -> tuple[int, float | None]:
        timeout = header.get("timeout")
        if not isinstance(timeout, int | float | None):
            raise InputError("the message's 'timeout' is of the wrong type")
        return priority_level(header.get("priority", "medium")), timeout

    def answer(self, errand: Errand, header: Header, body: memoryview | None) -> bytes | None:
        if "net" in header:
            return self._run(errand, header, body)
        if "claim" in header:
            return self._claim(errand, header)
        return self._open(errand, header, body)

    def refuse(self, errand: Errand, error: Error) -> bytes:
        return messages.AGAIN if errand.displaced_at else messages.refusal(error)

    def _run(self, errand: Errand, header: Header, body: memoryview | None) -> bytes | None:
        if (resident := self._store.find(field(header, "net", str))) is None:
            return _NO_NET
        if header.get("claim") is not None:
            if (claim := self._claims.get(field(header, "claim", str))) is None:
                return _NO_CLAIM
            errand.request.rhythm = claim
        inputs = messages.unpack(body or memoryview(b""), resident.takes)
        return None if self._store.run(errand, resident, inputs, partial(_deliver, errand)) else _NO_NET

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
        resident = self._store.load(errand, key, name, uploads, choices)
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
