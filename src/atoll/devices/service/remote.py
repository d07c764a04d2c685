"""The client's side of the protocol: a net that the service holds, and the time that is claimed for it."""

from __future__ import annotations

import os
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import cast
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from atoll.devices.protocol import NEVER, Control, ModelFile, Rhythm
from atoll.devices.service import messages
from atoll.devices.service.connection import LOOK_SECONDS, acquire, exchange
from atoll.devices.service.messages import Header, NetDescription, field
from atoll.devices.service.wire import Wire
from atoll.errors import DeviceError, InputError, Unbounded

FIRST_PATIENCE = 2.0  # Seconds to wait for a service that has never answered,
RESTART_PATIENCE = 10.0  # and for one that has.
_MEDIUM = 1

_served: WeakSet[ModelFile] = WeakSet()  # Those that a service has answered for.
# A claim lasts as long as its connection, and so as long as the rhythm that the net declared.
_claims: WeakKeyDictionary[Rhythm, tuple[Wire, str]] = WeakKeyDictionary()


class ServiceSession:
    """A service, and the files to send it."""

    def __init__(self, endpoint: str, files: Sequence[ModelFile]) -> None:
        self.endpoint, self._files = endpoint, files

    def open(self, settings: Header, level: int, control: Control) -> tuple[Wire, NetDescription, memoryview]:
        """Have the service hold a net while the wire lasts. The files are sent only if it lacks them."""
        files = self._files
        if not files:
            raise InputError("the net is closed")
        contents = [file.read() for file in files]
        header = {
            "version": messages.VERSION,
            "open": [(file.digest, len(data)) for file, data in zip(files, contents, strict=True)],
            "name": os.path.basename(files[0].path or ""),
            "settings": settings,
            "priority": level,
        }
        for body in (None, contents):
            patience = RESTART_PATIENCE if files[0] in _served else FIRST_PATIENCE
            wire, reply, state = acquire(self.endpoint, messages.encode(header), body, control, patience)
            _served.add(files[0])
            if "missing" not in reply:
                return wire, cast(NetDescription, reply), state
        raise DeviceError("the service did not recognise the model that it was sent")

    def claim(self, request: Control, lost: str | None) -> str | None:
        """The key of the claim for a request's rhythm, if it has one. The service does not know `lost`."""
        if (rhythm := request.rhythm) is None or rhythm.withdrawn:
            return None
        held = _claims.get(rhythm)
        if held is None or held[1] == lost or held[0].socket.fileno() < 0:  # A forked child makes its own.
            header = messages.encode({"claim": [rhythm.frame, rhythm.longest, rhythm.tolerance]})
            wire, reply, _ = acquire(self.endpoint, header, None, request, RESTART_PATIENCE)
            if _claims.get(rhythm, held) is held:  # Else another thread was quicker.
                _claims[rhythm] = wire, field(reply, "claim", str)
                rhythm.on_withdrawal[:] = [wire.hang_up]
        return _claims[rhythm][1]

    def close(self) -> None:
        self._files = ()


class RemoteNet:
    """A model compiled in the service, for some input shapes. Any number of threads may run it."""

    def __init__(self, session: ServiceSession, settings: Header, control: Control) -> None:
        self._session, self._settings = session, settings
        self._wire: Wire | None
        self._wire, self.description, state = session.open(settings, _MEDIUM, control)
        self._reopening: _Reopening | None = None
        sizes = dict(self.description["sections"])
        sections = messages.Packing(((size,), np.dtype(np.uint8)) for size in sizes.values()).views(state)
        self.sections = dict(zip(sizes, sections, strict=True))
        self._dtypes = list(map(np.dtype, self.description["gives"]))
        self._last: tuple[object, messages.Packing] = None, messages.Packing(())  # The latest shapes.

    def run(self, inputs: Sequence[np.ndarray], request: Control) -> list[np.ndarray]:
        """From the inputs and the state, the outputs and the new state, as views of one block of memory."""
        session, body, lost = self._session, messages.pack(inputs), None
        shapes = tuple([each.shape for each in inputs]) if self.description["plan"]["bounds"] else None
        while True:
            last = self._reopening
            if last is not None and not last.ended:
                last.wait(request)
            claim = session.claim(request, lost)
            timeout = None if request.deadline == NEVER else max(0, request.deadline - monotonic_ns()) / 1e9
            header = messages.run_request(self.description["net"], claim, request.level, timeout, shapes)
            reply, data = exchange(session.endpoint, header, body, request, RESTART_PATIENCE)
            if not (missing := reply.get("missing")):
                known, packing = self._last
                if known != reply["shapes"]:
                    packing = messages.Packing(zip(field(reply, "shapes", list), self._dtypes, strict=True))
                    self._last = reply["shapes"], packing
                return packing.views(data)
            if missing == "claim":
                lost = claim
            else:  # The service has restarted, or needed the room.
                self._reopen(last, request)

    def _reopen(self, stale: _Reopening | None, request: Control) -> None:
        session, settings, level = self._session, self._settings, request.level
        reopening = self._reopening
        if reopening is stale or reopening is None:
            self._reopening = reopening = _Reopening(lambda stop: session.open(settings, level, stop)[0])
            self._wire = None
        reopening.wait(request)

    def close(self) -> None:
        wire, reopening = self._wire, self._reopening
        self._wire = self._reopening = None
        self._session.close()
        if wire:
            wire.hang_up()
        if reopening:
            reopening.close()


class _UntilClosed(Control):
    def attend(self) -> None:
        raise InputError("the net is closed")


class _Reopening:
    """Sends a model again, on a thread of its own.

    That is the net's work, not a request's: a camera with a short timeout would never see it finish.
    """

    def __init__(self, work: Callable[[Control], Wire]) -> None:
        self.ended = False
        self._wire: Wire | None = None
        self._failure: tuple[type[Exception], str] | None = None
        self._control, self._process = _UntilClosed(attend_at=NEVER), os.getpid()
        self._running = allocate_lock()  # Only spares the first to wait a delay. `ended` decides.
        self._running.acquire()
        start_new_thread(self._perform, (work,))  # One step, which an interrupt cannot split.

    def _perform(self, work: Callable[[Control], Wire]) -> None:
        try:
            self._wire = work(self._control)
        except Exception as error:  # The service may have come back with devices that leave no sizes open.
            self._failure = DeviceError if isinstance(error, Unbounded) else type(error), str(error)
        self.ended = True
        self._running.release()

    def wait(self, control: Control) -> None:
        while not self.ended and self._process == os.getpid():
            control.check()
            self._running.acquire(timeout=LOOK_SECONDS / 4)
        if self._failure:
            raise self._failure[0](self._failure[1])

    def close(self) -> None:
        self._control.attend_at = 0
        if self._wire:
            self._wire.hang_up()
