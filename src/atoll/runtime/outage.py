"""A time in which a net's accelerator does not answer, and a spare instance does."""

from __future__ import annotations

import time
from _thread import allocate_lock
from collections.abc import Callable

from atoll import logs
from atoll.devices.protocol import Deadline
from atoll.runtime.instance import Instance
from atoll.runtime.request import Line, Request
from atoll.system.forks import survive_fork

WARNING_INTERVAL = 60.0  # A device that keeps failing and healing is not worth a warning each time.


class Outage:
    def __init__(self) -> None:
        self.lasts, self._warned_at = False, -float("inf")
        self.forget_threads()
        survive_fork(self)

    def forget_threads(self) -> None:
        self._compiling = Line()

    def begin(self, reason: str) -> None:
        lasted, self.lasts = self.lasts, True
        if not lasted and (now := time.monotonic()) - self._warned_at > WARNING_INTERVAL:
            self._warned_at, message = now, "%s; falling back to the CPU until the device is ready again"
            logs.logger("runtime").warning(message, reason)

    def end(self) -> None:
        self.lasts = False
        logs.logger("runtime").info("the device is answering again")

    def spare(
        self, failed: Instance, load: Callable[..., Instance], timeout: float, request: Request
    ) -> Instance:
        if failed.spare is None and failed.fallback:
            with (place := allocate_lock()):
                self._compiling.wait(place, request)
                # No deadline stops this, or a camera with a short one would never get its fallback.
                control, (source, options) = Deadline(timeout), failed.fallback
                spare = failed.spare or load(source, options, control)
                if spare.plan.bounds:  # A twin is another model, which this net could not give more room.
                    spare = load(source, options._replace(bounded=False), control)
                failed.spare = spare
        assert failed.spare is not None
        return failed.spare
