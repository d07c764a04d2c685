"""What a bus must provide, and the register sequences that are the same on both."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from atoll.devices.edgetpu.image import LinkedImage
from atoll.devices.edgetpu.options import EdgeTpuOptions
from atoll.errors import DeviceError

log = logging.getLogger("atoll.edgetpu")

SCALAR_CORE_RUN_CONTROL = 0x44018
CORE_RUN_CONTROLS = (SCALAR_CORE_RUN_CONTROL, 0x44158, 0x44198, 0x441D8, 0x44218)
TILE_RUN_CONTROLS = (0x400C0, 0x40150, 0x40110, 0x40250, 0x40298, 0x402E0, 0x40328, 0x40190, 0x401D0, 0x40210)
TILE_CONFIG, ALL_TILES = 0x48788, 0x7F
ERROR_STATUS, FIRST_ERROR_STATUS = 0x486F0, 0x48700
RUN, HALT = 1, 2
POLL_SECONDS = 2.0

_QUEUES = ("instruction", "input", "parameter", "output")
ERRORS = (
    "inbound page fault",
    "extended page fault",
    "register parity error",
    "bad bus response to a write",
    "bad bus response to a read",
    *(f"badly configured {queue} queue" for queue in _QUEUES),
    *(f"invalid {queue} queue" for queue in _QUEUES),
    "transfer of length 0",
    "unreadable page table",
)


class BusyError(DeviceError):
    """Someone else holds the device."""


class ForbiddenError(DeviceError):
    """This user may not open the device."""

    def __init__(
        self, message: str = "permission denied; `atoll doctor` prints the udev rule for it"
    ) -> None:
        super().__init__(message)


class Found(NamedTuple):
    """An Edge TPU that is attached."""

    type: str  # "usb" or "pci".
    path: str
    firmware: bool = True  # False while a USB stick is in its boot loader.
    speed: str = ""  # Of a USB link.


def attempts(seconds: float, longest: float = 0.05) -> Iterator[None]:
    """Yield at once, and then after ever longer pauses that come to `seconds` in all."""
    pause = 1e-4
    while seconds > 0:
        yield
        time.sleep(pause)
        seconds, pause = seconds - pause, min(2 * pause, longest)
    yield


class Transport:
    """One chip on one bus, for one thread at a time. Failures are raised as `DeviceError`.

    Signals never interrupt `open` and `close`. They may end `play` and `wait` anywhere, and `close` follows.
    """

    image: ClassVar[type[LinkedImage]]
    bandwidth: float  # Bytes a second to reckon with, until a run has been measured.
    follows_chip = True  # Whether it can play executables whose hints are incomplete.

    def __init__(self, path: str, options: EdgeTpuOptions) -> None:
        self.path, self.options = path, options

    def open(self) -> None:
        """Bring the chip up. Whether or not it succeeds, `close` follows."""
        raise NotImplementedError

    def close(self, failed: bool) -> None:
        """Let go of everything, even if that raises."""
        raise NotImplementedError

    def abandon(self) -> None:
        """In a forked child: let go without disturbing the parent, which still drives the chip."""
        raise NotImplementedError

    def follow_chip(self) -> None:
        """While it is closed: turn `follows_chip` on."""
        raise NotImplementedError

    def play(self, image: LinkedImage) -> Iterator[None]:
        """Run an executable, yielding whenever nothing can be done before a `wait`."""
        raise NotImplementedError

    def wait(self, seconds: float) -> None:
        """Attend to what the chip has signalled, after waiting at most this long for anything."""
        raise NotImplementedError

    def temperature(self) -> float | None:
        raise NotImplementedError

    def read(self, register: int) -> int:
        raise NotImplementedError

    def write(self, register: int, value: int) -> None:
        raise NotImplementedError

    def poll(self, register: int, value: int, mask: int = -1) -> None:
        started = time.monotonic()
        for tries, _ in enumerate(attempts(POLL_SECONDS)):
            if (found := self.read(register) & mask) == value:
                return
            if tries > 2 and time.monotonic() - started > 2 * POLL_SECONDS:  # The reads themselves are slow.
                break
        raise DeviceError(f"register {register:#x} stays at {found:#x} and never reaches {value:#x}")

    def select_all_tiles(self) -> None:
        self.write(TILE_CONFIG, ALL_TILES)
        self.poll(TILE_CONFIG, ALL_TILES)

    def run_control(self, state: int) -> None:
        for register in CORE_RUN_CONTROLS:
            self.write(register, state)
        self.select_all_tiles()
        for register in TILE_RUN_CONTROLS:
            self.write(register, state)

    def check_errors(self) -> None:
        if status := self.read(ERROR_STATUS):
            first = self.read(FIRST_ERROR_STATUS) or status
            causes = ", ".join(cause for bit, cause in enumerate(ERRORS) if first >> bit & 1)
            raise DeviceError(f"the chip reports a fatal error, {status:#x} ({causes or 'of no known kind'})")
