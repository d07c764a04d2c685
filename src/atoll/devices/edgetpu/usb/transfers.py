"""Asynchronous transfers, through usb1's bare bindings of libusb.

Its own classes keep count of transfers and of calls in Python, and wait for ever to close if Ctrl-C has split
a count. Its callback is Python too, where Ctrl-C would be swallowed together with the end of a transfer.
"""

from __future__ import annotations

import ctypes
from collections import deque
from typing import TYPE_CHECKING

from atoll.devices.edgetpu.usb.context import UsbContext, import_usb1

if TYPE_CHECKING:
    from usb1 import USBDeviceHandle

BULK, INTERRUPT = 2, 3  # libusb's types of transfer.


class UsbTransfer:
    """For one endpoint. It has no time limit: the run as a whole has."""

    def __init__(self, endpoint: int) -> None:
        usb1 = import_usb1()
        self.pointer = usb1.libusb1.libusb_alloc_transfer(0)
        if not self.pointer:
            raise usb1.USBErrorNoMem
        self.fields = self.pointer.contents
        self.endpoint = self.fields.endpoint = endpoint
        self.data = memoryview(b"")

    def point_at(self, data: memoryview) -> None:
        self.data = data
        self.fields.buffer = ctypes.addressof(ctypes.c_char.from_buffer(data))
        self.fields.length = len(data)


class UsbTransfers:
    """Those of one handle. Wherever its user was interrupted, `cancel` ends them all."""

    def __init__(self, context: UsbContext, handle: USBDeviceHandle) -> None:
        usb1 = import_usb1()
        self._libusb, self._check = usb1.libusb1, usb1.mayRaiseUSBError
        # usb1 has no call that gives these.
        self._context = vars(context.libusb)["_USBContext__context_p"]
        self._handle = vars(handle)["_USBDeviceHandle__handle"]
        self.ended: deque[ctypes._Pointer[ctypes.Structure]] = deque()
        self._callback = self._libusb.libusb_transfer_cb_fn_p(self.ended.append)  # It runs no bytecode.
        self._all: dict[int, UsbTransfer] = {}  # By address.
        self._spare: dict[int, list[UsbTransfer]] = {}  # By endpoint.
        self._in_flight: set[UsbTransfer] = set()
        self._latest: UsbTransfer | None = None  # It may be in flight, and not yet noted as such.

    def reserve(self, endpoint: int, kind: int, count: int) -> None:
        """Make as many as will ever be in flight at once."""
        for _ in range(count):
            transfer = UsbTransfer(endpoint)
            fields = transfer.fields
            fields.dev_handle, fields.type, fields.callback = self._handle, kind, self._callback
            self._all[ctypes.addressof(fields)] = transfer
            self._spare.setdefault(endpoint, []).append(transfer)

    def post(self, endpoint: int, data: memoryview | int) -> None:
        """Start a transfer of a buffer, or of so many bytes."""
        self._latest = transfer = self._spare[endpoint].pop()
        if not isinstance(data, int):
            transfer.point_at(data)
        elif data != len(transfer.data):
            transfer.point_at(memoryview(bytearray(data)))
        self._check(self._libusb.libusb_submit_transfer(transfer.pointer))
        self._in_flight.add(transfer)

    def wait(self, seconds: float) -> None:
        """Let libusb add to `ended`, for which it waits at most this long."""
        limit = self._libusb.timeval(*divmod(int(seconds * 1e6), 1_000_000))
        self._check(self._libusb.libusb_handle_events_timeout(self._context, ctypes.byref(limit)))

    def take(self) -> UsbTransfer:
        """The first of `ended`, which can be read until the next `post`."""
        transfer = self._all[ctypes.addressof(self.ended[0].contents)]
        self._in_flight.discard(transfer)
        self.ended.popleft()
        self._spare[transfer.endpoint].append(transfer)
        return transfer

    def cancel(self) -> None:
        for transfer in filter(None, {*self._in_flight, self._latest}):
            if self._libusb.libusb_cancel_transfer(transfer.pointer) == 0:
                self._in_flight.add(transfer)
        limit = self._libusb.timeval(0, 0)
        for _ in range(200):
            self._libusb.libusb_handle_events_timeout(self._context, ctypes.byref(limit))
            while self.ended:
                self.take()
            if not self._in_flight:
                break
            limit.tv_usec = 10_000

    def free(self) -> None:
        """After the handle has closed, when the kernel has let go of them, and before the context does."""
        while self._all:
            self._libusb.libusb_free_transfer(self._all.popitem()[1].pointer)
