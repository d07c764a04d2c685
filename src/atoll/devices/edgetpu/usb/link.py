"""Finding a stick through libusb, holding it, and talking to its control endpoint."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from atoll.devices.edgetpu.transport import BusyError, ForbiddenError, Found
from atoll.devices.edgetpu.usb.context import UsbContext, between_forks, import_usb1
from atoll.devices.edgetpu.usb.transfers import UsbTransfers
from atoll.errors import DeviceError

if TYPE_CHECKING:
    from usb1 import USBDevice, USBDeviceHandle

T = TypeVar("T")

BOOT_LOADER, APPLICATION = (0x1A6E, 0x089A), (0x18D1, 0x9302)
SPEEDS = {1: "low", 2: "full", 3: "high", 4: "super", 5: "super", 6: "super"}  # By libusb's numbers.
TRIES = 5
TIMEOUT_MS = 1000
UDEV_RULES = tuple(
    f'SUBSYSTEM=="usb", ATTRS{{idVendor}}=="{vendor:04x}", ATTRS{{idProduct}}=="{product:04x}", '
    'MODE="0660", GROUP="plugdev"'
    for vendor, product in (BOOT_LOADER, APPLICATION)
)


def find() -> list[Found]:
    """The sticks in the order of their ports, which loading firmware does not change."""
    usb1 = import_usb1()
    with between_forks(), contextlib.closing(UsbContext()) as context:
        try:
            return [found for found, _ in _sticks(context)]
        except usb1.USBError as error:
            raise DeviceError(f"libusb cannot list devices ({error})") from None


def _sticks(context: UsbContext) -> list[tuple[Found, USBDevice]]:
    devices = context.libusb.getDeviceList(skip_on_error=True)
    ours = [d for d in devices if (d.getVendorID(), d.getProductID()) in (BOOT_LOADER, APPLICATION)]
    sticks = []
    for device in sorted(ours, key=lambda device: (device.getBusNumber(), device.getPortNumberList())):
        path = (
            f"/sys/bus/usb/devices/{device.getBusNumber()}-{'.'.join(map(str, device.getPortNumberList()))}"
        )
        running = device.getVendorID() == APPLICATION[0]
        sticks.append((Found("usb", path, running, SPEEDS.get(device.getDeviceSpeed(), "")), device))
    return sticks


class UsbLink:
    """The stick at one port, through the resets that make it a new device to the system."""

    def __init__(self, path: str) -> None:
        self.usb1 = import_usb1()
        self.found = Found("usb", path)
        self.context: UsbContext | None = None
        self.handle: USBDeviceHandle = None
        self.transfers: UsbTransfers | None = None
        self.interface = self.block = 0  # The one that is claimed, and the boot loader's transfer size.
        self.claimed = False

    def attach(self) -> None:
        """Claim the stick. That comes before anything else, so that another process's work goes on."""
        self.detach()
        with between_forks():
            context = self.context = UsbContext()
            try:
                sticks = {found.path: (found, context.own(device)) for found, device in _sticks(context)}
                if self.found.path not in sticks:
                    raise DeviceError("it is not plugged in")
                self.found, device = sticks[self.found.path]
                self.handle = context.own(device.open())
            except self.usb1.USBErrorNoDevice:
                raise DeviceError(
                    "it was unplugged, or has no node in /dev/bus/usb; a container needs that whole folder "
                    "mounted, since a stick gets a new node when it restarts"
                ) from None
            except self.usb1.USBError as error:
                raise self.explain(error) from None
        self.interface, self.block = (0, 0) if self.found.firmware else self._boot_interface()
        self._retry(self.handle.claimInterface, self.interface)
        self.claimed = True

    def _boot_interface(self) -> tuple[int, int]:
        data, interface, block = self.get(0x80, 6, 0x0200, 0, 521), None, 0
        while len(data) >= 7 and data[0]:
            if data[1] == 4 and data[4:7] == b"\x00\xfe\x01" and interface is None:
                interface = data[2]
            elif data[1] == 0x21:
                [block] = struct.unpack_from("<H", data, 5)
            data = data[data[0] :]
        if interface is None or not block:
            raise DeviceError("its boot loader has no interface for firmware")
        return interface, block

    def detach(self, reset: bool = False) -> None:
        handle, claimed, self.handle, self.claimed = self.handle, self.claimed, None, False
        if claimed:
            with contextlib.suppress(self.usb1.USBError):
                handle.releaseInterface(self.interface)
        if reset:
            with contextlib.suppress(self.usb1.USBError):  # It fails if the stick comes back with other ids.
                handle.resetDevice()
        if self.transfers is not None:
            with between_forks():
                handle.close()
                self.transfers.free()
            self.transfers = None
        if self.context is not None:
            self.context.close()
            self.context = None

    def close(self) -> None:
        self.detach()

    def stream(self) -> UsbTransfers:
        """Asynchronous transfers, which last until the stick is detached."""
        assert self.context is not None
        self.transfers = UsbTransfers(self.context, self.handle)
        return self.transfers

    def get(self, kind: int, request: int, value: int, index: int, length: int) -> bytes:
        return bytes(self._retry(self.handle.controlRead, kind, request, value, index, length, TIMEOUT_MS))

    def put(self, kind: int, request: int, value: int, index: int, data: bytes) -> None:
        if self._retry(self.handle.controlWrite, kind, request, value, index, data, TIMEOUT_MS) != len(data):
            raise DeviceError("a control transfer was cut short")

    def _retry(self, call: Callable[..., T], *arguments: int | bytes) -> T:
        for _ in range(TRIES - 1):
            with contextlib.suppress(self.usb1.USBError):
                return call(*arguments)
        try:
            return call(*arguments)
        except self.usb1.USBError as error:
            raise self.explain(error) from None

    def explain(self, error: Exception) -> DeviceError:
        usb1 = self.usb1
        if isinstance(error, usb1.USBErrorBusy):
            return BusyError("it is busy: another process holds it")
        if isinstance(error, usb1.USBErrorAccess):
            return ForbiddenError()
        if isinstance(error, usb1.USBErrorNoDevice):
            return DeviceError("it was unplugged")
        if isinstance(error, usb1.USBErrorTimeout):
            return DeviceError("it does not answer; unplug it and plug it in again")
        return DeviceError(f"libusb reports {error}")
