"""One open Edge TPU, on either bus: it runs packages, tracks whose parameters it holds, and heals."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from atoll.devices.edgetpu.image import LinkedImage
from atoll.devices.edgetpu.options import HERTZ, EdgeTpuOptions
from atoll.devices.edgetpu.package import ChipExecutable, ChipPackage
from atoll.devices.edgetpu.pcie import PcieTransport
from atoll.devices.edgetpu.transport import Found, log
from atoll.devices.edgetpu.usb.streams import UsbTransport
from atoll.devices.protocol import Control, Unit
from atoll.errors import DeviceError

SLICE = 0.02  # The longest wait between looks at whether a run should end.
IDLE_POLL = 0.1
LONGEST_RETRY = 0.5  # Between attempts to reopen.
LONGEST_REST = 30.0  # Before reopening a chip that opens well and then fails every run.
PATIENCE = 6.0  # For one executable, when there is no watchdog.

_chips: weakref.WeakSet[Chip] = weakref.WeakSet()  # With those that are still opening, or already closing.


class Chip(Unit):
    """Runs happen on their callers' threads. A keeper thread minds the chip in between, and closes it."""

    def __init__(self, found: Found, options: EdgeTpuOptions, exclusive: bool) -> None:
        self.type, self.path, self.options, self.exclusive = found.type, found.path, options, exclusive
        self.name = f"edgetpu:{found.path}"
        self.watchdog = options.watchdog_timeout_ns / 1e9 or None
        self.max_scheduled_work = (
            None if options.max_scheduled_work_ns < 0 else options.max_scheduled_work_ns / 1e9
        )
        self.transport = (UsbTransport if found.type == "usb" else PcieTransport)(found.path, options)
        self.problem = ""  # Why it is not ready.
        self.closing = False
        self._users = 0
        self._counting = threading.RLock()  # The garbage collector may release a handle at any point.
        self._lock = threading.Lock()  # Over the transport, and all that follows.
        self._wake = threading.Event()
        self._images: weakref.WeakKeyDictionary[ChipPackage, dict[ChipExecutable, LinkedImage]] = (
            weakref.WeakKeyDictionary()
        )
        self._cached: weakref.WeakSet[ChipPackage] = weakref.WeakSet()
        self._token = 0
        self._work: Iterator[None] | None = None  # The run in progress, or one whose caller has given up.
        self._patience = 0.0
        self._strikes = 0  # Runs that have failed since one succeeded.
        _chips.add(self)
        try:
            self.transport.open()
        except BaseException:
            self._disconnect(failed=True)
            raise
        self.keeper = threading.Thread(target=self._keep, name=f"atoll {self.name}", daemon=True)
        self.keeper.start()
        log.info("opened %s at the clock level %s", self.path, options.performance_expectation)

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return not (self.problem or self.closing)

    def hold(self) -> bool:
        """Count one more user, unless it is too late."""
        with self._counting:
            self._users += 1
            return not self.closing

    def release(self) -> None:
        with self._counting:
            self._users -= 1
            self.closing = self.closing or not self._users
        if self.closing:
            self.close()

    def close(self) -> None:
        self.closing = True
        if self.keeper.is_alive():
            self._wake.set()
            if threading.current_thread() is not self.keeper:
                self.keeper.join(30)

    def abandon(self) -> None:
        self.closing = True
        self.problem = "it belongs to the parent of this forked process; open it after the fork"
        self._counting = threading.RLock()
        self.transport.abandon()

    def check(self) -> None:
        if problem := self.problem or (self.closing and "it is closed"):
            raise DeviceError(f"the Edge TPU at {self.path} is not ready: {problem}")

    def reset(self, reason: str) -> None:
        if not self.problem:
            self.problem = reason or "it was reset"
            log.warning("the Edge TPU at %s has failed, and will be reopened: %s", self.path, reason)
            self._wake.set()

    def holds(self, package: ChipPackage) -> bool:
        """Whether the package's main executable can run without its parameters being sent first."""
        return package.caching is None or (package.main.token == self._token and package in self._cached)

    def seconds(self, executable: ChipExecutable) -> float:
        """An estimate of one run, from the user's figures where there are any."""
        hertz, bandwidth = self.options.tpu_frequency_hz, self.options.host_to_tpu_bps
        seconds = executable.cycles / (hertz if hertz > 0 else HERTZ[self.options.performance_expectation])
        if bandwidth > 0 or hertz <= 0 or not executable.cycles:
            seconds += executable.traffic / (bandwidth if bandwidth > 0 else self.transport.bandwidth)
        return seconds

    def temperature(self) -> float | None:
        with contextlib.suppress(DeviceError):
            self._take(None)
            try:
                return self.transport.temperature()
            finally:
                self._lock.release()
        return None

    def run(
        self,
        package: ChipPackage,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
        control: Control | None,
    ) -> None:
        """Fill `outputs`. Each layer's array has a row of unsigned words for each element of the request."""
        self._take(control)
        try:
            if self._work:
                self._finish(control)
            main, caching = package.main, package.caching
            if not package.complete:
                self._execute(self._follow_chip(), control)
            for first in range(0, len(inputs[0]), main.batch):
                if not main.token or main.token != self._token:
                    self._evict()
                if caching and package not in self._cached:
                    self._execute(self.transport.play(self._image(package, caching)), control)
                    self._cached.add(package)
                    self._token = caching.token
                image = self._image(package, main)
                image.store(inputs, first)
                self._execute(self.transport.play(image), control)
                image.fetch(outputs, first)
            self._strikes = 0
        finally:
            self._lock.release()
            if self._work:
                self._wake.set()

    def _take(self, control: Control | None) -> None:
        while True:
            self.check()
            if self._lock.acquire(timeout=SLICE):
                if self.ready:
                    return
                self._lock.release()
            elif control is not None:
                control.check()

    def _follow_chip(self) -> Iterator[None]:
        if self.transport.follow_chip():
            self._evict()
        yield from ()

    def _evict(self) -> None:
        self._cached.clear()
        self._token = 0

    def _image(self, package: ChipPackage, executable: ChipExecutable) -> LinkedImage:
        try:
            return self._images[package][executable]
        except KeyError:
            image = self._images.setdefault(package, {})[executable] = self.transport.image(executable)
            return image

    def _execute(self, work: Iterator[None], control: Control | None) -> None:
        # The scheduler's watchdog comes first. This limit is for runs that it does not see.
        self._work, self._patience = work, self.watchdog + 1 if self.watchdog else PATIENCE
        self._finish(control)

    def _finish(self, control: Control | None) -> None:
        """Drive the run to its end. If `control` raises, the run is left for the next thread to finish."""
        while self._work:
            try:
                if next(self._work, self) is self:
                    self._work = None
                    return
                if self.problem:
                    raise DeviceError(self.problem)
                if self._patience < 0:
                    raise DeviceError("it has stalled")
                started = time.monotonic_ns()
                self.transport.wait(
                    SLICE if control is None else min(SLICE, max(control.attend_at - started, 0) / 1e9)
                )
                # Time for which this process was stopped is not the chip's fault.
                self._patience -= min((time.monotonic_ns() - started) / 1e9, 5 * SLICE)
            except BaseException as error:
                self._work = None
                self._strikes += 1
                self.reset(str(error) or "a run was interrupted")
                if isinstance(error, DeviceError):
                    raise DeviceError(f"the Edge TPU at {self.path} has failed: {error}") from None
                raise
            if control is not None:
                control.check()

    def _keep(self) -> None:
        while not self.closing:
            self._wake.wait(IDLE_POLL)
            self._wake.clear()
            if not self.closing and self._lock.acquire(blocking=not self.ready):
                try:
                    self._tend()
                    if self.problem:
                        self._heal()
                finally:
                    self._lock.release()
        with self._lock:
            with contextlib.suppress(DeviceError):
                self._finish(None)
            self._disconnect(failed=bool(self.problem))
            self._images.clear()
        log.info("closed %s", self.path)

    def _tend(self) -> None:
        """Notice an alarm or an unplugging while no run is there to notice it."""
        try:
            self._finish(None)
            if self.ready:
                self.transport.wait(0)
        except Exception as error:
            self.reset(str(error))

    def _heal(self) -> None:
        self._evict()
        pause = 0.0 if self._strikes < 3 else min(0.1 * 2 ** min(self._strikes - 3, 16), LONGEST_REST)
        while True:
            self._disconnect(failed=True)
            until = time.monotonic() + pause
            while not self.closing and (left := until - time.monotonic()) > 0:
                self._wake.wait(left)
                self._wake.clear()
            if self.closing:
                return
            try:
                self.transport.open()
            except Exception as error:
                if str(error) != self.problem:
                    log.info("cannot reopen %s yet: %s", self.path, error)
                self.problem, pause = str(error) or repr(error), min(2 * pause + 0.02, LONGEST_RETRY)
            else:
                log.warning("the Edge TPU at %s is back", self.path)
                self.problem = ""
                return

    def _disconnect(self, failed: bool) -> None:
        try:
            self.transport.close(failed)
        except Exception as error:
            log.info("%s did not close in good order: %s", self.path, error)


def _abandon_all() -> None:
    for chip in list(_chips):
        chip.abandon()
    _chips.clear()


os.register_at_fork(after_in_child=_abandon_all)
