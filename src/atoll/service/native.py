"""The service's side of `devices=["service"]`."""

from __future__ import annotations

import hashlib
import os
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from atoll.errors import DeviceError, Error, InputError
from atoll.runtime.request import priority_level
from atoll.service import messages, nets
from atoll.service.errands import Errand
from atoll.service.messages import Header, NetDescription, field
from atoll.service.store import ModelStore, Resident, Resources, Upload
from atoll.version import __version__

if TYPE_CHECKING:
    from atoll.runtime.admission import Schedule

# None of these names a file, a library or a device.
CLIENT_SETTINGS = frozenset(
    "input_shapes outputs signature preference threads target loop_timeout fuse reuse_buffers".split()  # noqa: SIM905
)
_MAX_NAME = 255
_NO_NET, _NO_CLAIM = (messages.encode({"missing": what}) for what in ("net", "claim"))


class NativeHandler:
    def __init__(self, resources: Resources) -> None:
        self._store = ModelStore(resources)
        self._claims: dict[str, Schedule] = {}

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
            errand.request.schedule = claim
        inputs = messages.unpack(body or memoryview(b""), resident.takes)
        return None if self._store.run(errand, resident, inputs, partial(_deliver, errand)) else _NO_NET

    def _claim(self, errand: Errand, header: Header) -> bytes:
        timing = field(header, "claim", list)
        if len(timing) != 3 or not all(isinstance(time, int) and time >= 0 for time in timing):
            raise InputError("a claim is three whole numbers of nanoseconds")
        assert errand.peer
        key = os.urandom(16).hex()
        self._claims[key] = nets.new_claim(*timing)
        errand.peer.hold("claim", lambda: nets.end_claim(self._claims.pop(key)))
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
        errand.reply(messages.encode(_describe(resident)), messages.pack(resident.initial.values()))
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


def _describe(resident: Resident) -> NetDescription:
    net = resident.net
    inputs, outputs = (
        [{**port._asdict(), "dtype": port.dtype.str} for port in side] for side in (net.inputs, net.outputs)
    )
    return {
        "net": resident.key,
        "inputs": inputs,
        "outputs": outputs,
        "states": [(name, value.shape, value.dtype.str) for name, value in resident.initial.items()],
        "steps": [
            {
                "device": step.device,
                "operators": step.operators,
                "origins": step.origins,
                "dynamic": step.dynamic,
            }
            for step in net.plan
        ],
        "nodes": resident.nodes,
        "from_cache": net.from_cache,
    }
