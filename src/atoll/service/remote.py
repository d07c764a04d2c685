"""The client's side of the protocol: a net that the service holds, and the time that is claimed for it."""

from __future__ import annotations

import os
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np

from atoll.compiler.source import Source
from atoll.devices.protocol import NEVER, Control
from atoll.errors import DeviceError, InputError
from atoll.runtime.request import Request
from atoll.service import messages
from atoll.service.connection import LOOK_SECONDS, acquire, exchange
from atoll.service.messages import Header, NetDescription, field
from atoll.service.wire import Wire

FIRST_PATIENCE = 2.0  # Seconds to wait for a service that has never answered,
RESTART_PATIENCE = 10.0  # and for one that has.
_MEDIUM = 1


class ServiceSession:
    """What all the shapes of one net share: the service, the files to send it, and the claim on its time."""

    def __init__(self, endpoint: str, files: Sequence[Source]) -> None:
        self.endpoint, self._files = endpoint, files
        self._answered = False
        # A claim lasts as long as its connection, and so as long as the timing that the net declared.
        self._claims: WeakKeyDictionary[object, tuple[Wire, str]] = WeakKeyDictionary()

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
            patience = RESTART_PATIENCE if self._answered else FIRST_PATIENCE
            wire, reply, state = acquire(self.endpoint, messages.encode(header), body, control, patience)
            self._answered = True
            if "missing" not in reply:
                return wire, cast(NetDescription, reply), state
        raise DeviceError("the service did not recognise the model that it was sent")

    def claim(self, request: Request, lost: str | None) -> str | None:
        """The key of the claim for a request's timing, if it has one. The service does not know `lost`."""
        if (schedule := request.schedule) is None:
            return None
        held = self._claims.get(schedule)
        if held is None or held[1] == lost or held[0].socket.fileno() < 0:  # A forked child makes its own.
            header = messages.encode({"claim": [schedule.frame, schedule.longest, schedule.tolerance]})
            wire, reply, _ = acquire(self.endpoint, header, None, request, RESTART_PATIENCE)
            if self._claims.get(schedule, held) is held:  # Else another thread was quicker.
                self._claims[schedule] = wire, field(reply, "claim", str)
        return self._claims[schedule][1]

    def close(self) -> None:
        self._files = ()
        for wire, _ in list(self._claims.values()):
            wire.hang_up()


class RemoteNet:
    """A model compiled in the service, for one set of input shapes. Any number of threads may run it."""

    def __init__(self, session: ServiceSession, settings: Header, control: Control) -> None:
        self._session, self._settings = session, settings
        self._wire: Wire | None
        self._wire, self.description, state = session.open(settings, _MEDIUM, control)
        self._reopening: _Reopening | None = None
        types = [(shape, np.dtype(dtype)) for _, shape, dtype in self.description["states"]]
        self.initial_state = messages.unpack(state, types)
        self._dtypes = [np.dtype(field(port, "dtype", str)) for port in self.description["outputs"]]
        self._dtypes += [dtype for _, dtype in types]

    def run(self, inputs: Sequence[np.ndarray], request: Request) -> list[np.ndarray]:
        """From the inputs and the state, the outputs and the new state, as views of one block of memory."""
        session, body, lost = self._session, messages.pack(inputs), None
        while True:
            last = self._reopening
            if last is not None and not last.ended:
                last.wait(request)
            claim = session.claim(request, lost)
            timeout = None if request.deadline == NEVER else max(0, request.deadline - monotonic_ns()) / 1e9
            header = messages.run_request(self.description["net"], claim, request.level, timeout)
            reply, data = exchange(session.endpoint, header, body, request, RESTART_PATIENCE)
            if not (missing := reply.get("missing")):
                return messages.unpack(data, zip(field(reply, "shapes", list), self._dtypes, strict=True))
            if missing == "claim":
                lost = claim
            else:  # The service has restarted, or needed the room.
                self._reopen(last, request)

    def _reopen(self, stale: _Reopening | None, request: Request) -> None:
        session, settings, level = self._session, self._settings, request.level
        reopening = self._reopening
        if reopening is stale or reopening is None:
            self._reopening = reopening = _Reopening(lambda stop: session.open(settings, level, stop)[0])
            self._wire = None
        reopening.wait(request)

    def close(self) -> None:
        wire, reopening = self._wire, self._reopening
        self._wire = self._reopening = None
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
        except Exception as error:
            self._failure = type(error), str(error)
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
