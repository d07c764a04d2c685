"""One open Edge TPU, on either bus: it runs packages, tracks whose parameters it holds, and heals.

Ctrl-C can end the main thread's work anywhere, clean-up included, so nothing has to be given back.
The chip is open while its lease exists, and a thread drives it while that thread holds a lock of its own.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from _thread import LockType, allocate_lock
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue

import numpy as np

from atoll.devices.edgetpu.image import LinkedImage
from atoll.devices.edgetpu.options import HERTZ, EdgeTpuOptions
from atoll.devices.edgetpu.package import ChipExecutable, ChipPackage
from atoll.devices.edgetpu.pcie import PcieTransport
from atoll.devices.edgetpu.transport import Found, attempts, log
from atoll.devices.edgetpu.usb.streams import UsbTransport
from atoll.devices.protocol import Control, Unit
from atoll.errors import DeviceError

SLICE = 0.02  # The longest wait between looks at whether a run should end.
IDLE_POLL = 0.1
LONGEST_CLOSE = 30.0
LONGEST_RETRY = 0.5  # Between attempts to reopen.
LONGEST_REST = 30.0  # Before reopening a chip that opens well and then fails every run.
PATIENCE = 6.0  # For one executable, when there is no watchdog.

_chips: weakref.WeakSet[Chip] = weakref.WeakSet()  # With those that are still opening, or already closing.


class ChipLease:
    """Keeps a chip open. Its users share one, and after dropping it each calls `Chip.settle`."""

    chip: Chip


class Chip(Unit):
    """Runs happen on their callers' threads. A keeper thread minds the chip in between, and closes it."""

    def __init__(self, found: Found, options: EdgeTpuOptions, exclusive: bool, lease: ChipLease) -> None:
        """For a thread that signals do not reach."""
        self.type, self.path, self.options, self.exclusive = found.type, found.path, options, exclusive
        self.name = f"edgetpu:{found.path}"
        self.watchdog = options.watchdog_timeout_ns / 1e9 or None
        self.max_scheduled_work = (
            None if options.max_scheduled_work_ns < 0 else options.max_scheduled_work_ns / 1e9
        )
        self.transport = (UsbTransport if found.type == "usb" else PcieTransport)(found.path, options)
        self.problem = ""  # Why it is not ready.
        self._endings: list[object] = []
        self.lease = weakref.ref(lease, self._endings.append)  # A callback in C cannot be interrupted.
        self._closed = False
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._choosing = allocate_lock()  # Over the choice of the driver.
        self._driver = allocate_lock()  # Whoever holds it has the transport, and all that follows.
        self._torn = False  # A step on the transport has begun and not ended. Only a restart mends that.
        self._must_follow = False  # A run waits for a restart with `follows_chip`.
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
        return not (self.problem or self._endings)

    @property
    def closing(self) -> bool:
        return bool(self._endings)

    def settle(self) -> None:
        """If it is closing, wait until it is free."""
        if self.closing and not self._closed and threading.get_ident() != self.keeper.ident:
            self._wake.put(None)
            for _ in attempts(LONGEST_CLOSE, longest=0.002):
                if self._closed:
                    break

    def close(self) -> None:
        self._endings.append(None)
        self.settle()

    def abandon(self) -> None:
        self._closed = True
        self._endings.append(None)
        self.problem = "it belongs to the parent of this forked process; open it after the fork"
        self.transport.abandon()

    def check(self) -> None:
        if problem := self.problem or (self._endings and "it is closed"):
            raise DeviceError(f"the Edge TPU at {self.path} is not ready: {problem}")

    def reset(self, reason: str) -> None:
        if not self.problem:
            self.problem = reason or "it was reset"
            self._wake.put(None)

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
        with contextlib.suppress(DeviceError), (presence := allocate_lock()):
            self._take(presence, None)
            return self.transport.temperature()
        return None

    def run(
        self,
        package: ChipPackage,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
        control: Control | None,
    ) -> None:
        """Fill `outputs`. Each layer's array has a row of unsigned words for each element of the request."""
        if not (package.complete or self.transport.follows_chip):
            self._must_follow = True
        with (presence := allocate_lock()):
            self._take(presence, control)
            if self._work:
                self._finish(control)
            main, caching = package.main, package.caching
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

    def _take(self, presence: LockType, control: Control | None) -> None:
        """Become the driver, for as long as `presence` is held. Any restart that is due comes first."""
        pause = 5e-5
        while True:
            self.check()
            with self._choosing:
                if not self._driver.locked():
                    if not (self._torn or self._must_follow or self.problem or self._endings):
                        self._driver = presence
                        return
                    self._wake.put(None)
            if control is not None:
                control.check()
            time.sleep(pause)
            pause = min(1.25 * pause, 0.002)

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
        """Drive the run to its end. If `control` raises, the run is left for the next driver to finish."""
        while self._work:
            self._torn = True
            try:
                self._step(self._work, control)
            except DeviceError as error:
                self._strikes += 1
                self.reset(str(error))
                raise DeviceError(f"the Edge TPU at {self.path} has failed: {error}") from None
            self._torn = False
            if self._work and control is not None:
                control.check()

    def _step(self, work: Iterator[None], control: Control | None) -> None:
        if next(work, self) is self:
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

    def _keep(self) -> None:
        while not self._closed:
            self._doze(0.002 if self.problem or self.closing else IDLE_POLL)
            with (presence := allocate_lock()):
                with self._choosing:
                    if self._driver.locked():
                        continue
                    self._driver = presence
                self._tend()
                if self.problem:
                    log.warning(
                        "the Edge TPU at %s has failed, and will be reopened: %s", self.path, self.problem
                    )
                    self._heal()
                if self.closing:
                    self._disconnect(failed=bool(self.problem) or self._torn)
                    self._images.clear()
                    log.info("closed %s", self.path)
                    self._closed = True

    def _doze(self, seconds: float) -> None:
        with contextlib.suppress(Empty):
            self._wake.get(timeout=seconds)
            while True:
                self._wake.get_nowait()

    def _tend(self) -> None:
        """Take up what the last driver left, and notice an alarm or an unplugging while no run does."""
        try:
            if not self._torn:
                self._finish(None)
            if self.ready and (self._torn or self._must_follow):
                self._restart()
            if self.ready:
                self.transport.wait(0)
        except Exception as error:
            self.reset(str(error))

    def _restart(self) -> None:
        """The chip has not failed, so it stays `ready`, and runs wait for this."""
        if self._torn or not self.transport.follows_chip:
            self._disconnect(failed=self._torn)
            if self._must_follow and not self.transport.follows_chip:
                self.transport.follow_chip()
            self.transport.open()
        if self.transport.follows_chip:
            self._must_follow = False

    def _heal(self) -> None:
        pause = 0.0 if self._strikes < 3 else min(0.1 * 2 ** min(self._strikes - 3, 16), LONGEST_REST)
        while True:
            self._disconnect(failed=True)
            until = time.monotonic() + pause
            while not self.closing and (left := until - time.monotonic()) > 0:
                self._doze(min(left, IDLE_POLL))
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
        self._evict()
        self._work, self._torn = None, False


def _abandon_all() -> None:
    for chip in list(_chips):
        chip.abandon()
    _chips.clear()


os.register_at_fork(after_in_child=_abandon_all)
