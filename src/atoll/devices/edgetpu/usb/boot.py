"""From whatever state a stick is in to one that runs its firmware, by USB's standard DFU requests."""

from __future__ import annotations

import contextlib

from atoll.devices.edgetpu import firmware
from atoll.devices.edgetpu.transport import BusyError, attempts, log
from atoll.devices.edgetpu.usb.link import UsbLink
from atoll.errors import DeviceError

TO_DEVICE, TO_HOST = 0x21, 0xA1
DETACH, DOWNLOAD, UPLOAD, GET_STATUS = range(4)
IDLE, DOWNLOAD_IDLE = 2, 5
REAPPEAR_SECONDS = 10.0


def boot(link: UsbLink, named: str, always: bool) -> None:
    """Send the firmware to a stick in its boot loader, or `always`. A named file is checked in any case."""
    wanted = always or not link.found.firmware
    data = firmware.load(named) if wanted or named else b""
    if not wanted:
        return
    if link.found.firmware:
        with contextlib.suppress(DeviceError):  # It may leave the bus before it answers.
            link.put(TO_DEVICE, DETACH, 100, 0, b"")
        reset(link, running=False)
    log.info("sending %d bytes of firmware to %s", len(data), link.found.path)
    _download(link, data)
    _verify(link, data)
    reset(link, running=True)


def reset(link: UsbLink, running: bool | None = None) -> None:
    """Reset the port, and claim the stick as soon as it is back, with firmware `running` or not."""
    link.detach(reset=True)
    for _ in attempts(REAPPEAR_SECONDS):
        try:
            link.attach()
        except BusyError:
            raise
        except DeviceError as error:  # Also for permissions: udev needs a moment to grant them.
            problem = str(error)
        else:
            if running in (None, link.found.firmware):
                return
            problem = "it stays in its boot loader" if running else "it does not enter its boot loader"
    raise DeviceError(f"after a reset, {problem}")


def _download(link: UsbLink, data: bytes) -> None:
    blocks = [data[start : start + link.block] for start in range(0, len(data), link.block)]
    for number, block in enumerate([*blocks, b""]):
        link.put(TO_DEVICE, DOWNLOAD, number, link.interface, block)
        status = link.get(TO_HOST, GET_STATUS, 0, link.interface, 6)
        if len(status) != 6 or (status[0], status[4]) != (0, DOWNLOAD_IDLE if block else IDLE):
            raise DeviceError(f"it refused block {number} of the firmware; unplug it and plug it in again")


def _verify(link: UsbLink, data: bytes) -> None:
    held = bytearray()
    for number in range(1 << 16):
        held += (block := link.get(TO_HOST, UPLOAD, number, link.interface, link.block))
        if len(block) < link.block:
            break
    if not held.startswith(data):
        raise DeviceError("the firmware that it holds is not what was sent; try another cable or port")
