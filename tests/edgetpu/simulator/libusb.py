"""libusb's C functions, in Python. The real `usb1` package runs on top of them."""

import ctypes
import itertools
import threading
import time

import usb1
from usb1 import _libusb1 as c

NO_DEVICE, NOT_FOUND, BUSY, ACCESS, TIMEOUT = (
    usb1.ERROR_NO_DEVICE,
    -5,
    usb1.ERROR_BUSY,
    -3,
    usb1.ERROR_TIMEOUT,
)


class _Unloaded:
    """Stands for the shared library where there is none, and cannot start."""

    def __getattr__(self, name):
        return lambda *arguments: usb1.ERROR_NOT_SUPPORTED


class Session:
    """A stick as one context sees it, until the stick next leaves the bus."""

    def __init__(self, stick, context):
        self.stick, self.context, self.life = stick, context, stick.life
        self.ids = stick.ids

    @property
    def gone(self):
        return self.life != self.stick.life or not self.stick.plugged


class Context(list):
    """Its transfers that have ended. As in a container, udev tells it nothing: its devices never change."""

    def __init__(self, sticks):
        ordered = sorted(sticks, key=lambda stick: stick.ports, reverse=True)
        self.sessions = [Session(stick, self) for stick in ordered if stick.answers_scan()]


class Transfer:
    def __init__(self, pointer, session):
        self.pointer, self.session, self.fields = pointer, session, pointer.contents
        self.data = bytearray()  # What a read has so far.

    def end(self, status=usb1.TRANSFER_COMPLETED, length=None):
        ctypes.memmove(self.fields.buffer, bytes(self.data), len(self.data))
        self.fields.status, self.fields.actual_length = status, len(self.data) if length is None else length
        self.session.context.append(self)


class Libusb:
    def __init__(self, patch):
        self.sticks, self.objects, self.numbers = [], {}, itertools.count(8, 8)
        self.contexts = {}  # Those that are open.
        self.transfers = set()  # The addresses of those that have not been freed.
        self.changed = threading.Condition()
        self.busy = 0.0  # Seconds spent being a device, which a benchmark takes off.
        usb1.loadLibrary(_Unloaded())
        for name in dir(self):
            if name.startswith("libusb_"):
                patch.setattr(c, name, getattr(self, name))

    def _point(self, pointer, thing):
        """Pointers here are only numbers, which stand for objects."""
        ctypes.c_void_p.from_buffer(pointer).value = number = next(self.numbers)
        self.objects[number] = thing
        return 0

    def _at(self, pointer):
        thing = self.objects[
            pointer if isinstance(pointer, int) else ctypes.c_void_p.from_buffer(pointer).value
        ]
        self.touched(getattr(thing, "context", thing))
        return thing

    def touched(self, context):
        """For a test to watch which contexts are used."""

    def _nothing(self, *arguments):
        return 0

    libusb_ref_device = libusb_unref_device = libusb_free_device_list = _nothing
    libusb_get_port_number = libusb_get_device_address = _nothing

    def libusb_init_context(self, reference, options, count):
        context = Context(self.sticks)
        self.contexts[id(context)] = context
        return self._point(reference._obj, context)

    def libusb_exit(self, context):
        del self.contexts[id(self._at(context))]

    def libusb_get_device_list(self, context, reference):
        sessions = self._at(context).sessions
        pointers = (c.libusb_device_p * (len(sessions) + 1))()
        for position, session in enumerate(sessions):
            self._point(c.libusb_device_p.from_buffer(pointers, 8 * position), session)
        reference._obj.contents = c.libusb_device_p.from_buffer(pointers)
        return len(sessions)

    def libusb_get_device_descriptor(self, device, reference):
        reference._obj.idVendor, reference._obj.idProduct = self._at(device).ids
        return 0

    def libusb_get_bus_number(self, device):
        return 2

    def libusb_get_port_numbers(self, device, ports, room):
        found = self._at(device).stick.ports
        ports[: len(found)] = found
        return len(found)

    def libusb_get_device_speed(self, device):
        return ["unknown", "low", "full", "high", "super"].index(self._at(device).stick.speed)

    def libusb_open(self, device, reference):
        session = self._at(device)
        if session.gone or session.stick.nodeless:
            return NO_DEVICE
        if session.stick.forbidden:
            return ACCESS
        return self._point(reference._obj, Session(session.stick, session.context))

    def libusb_close(self, handle):
        self.libusb_release_interface(handle, 0)

    def libusb_claim_interface(self, handle, interface):
        session = self._at(handle)
        if session.gone or session.stick.owned or session.stick.taken:
            return NO_DEVICE if session.gone else BUSY
        session.stick.owned = session
        return 0

    def libusb_release_interface(self, handle, interface):
        session = self._at(handle)
        if session.stick.owned is session:
            session.stick.owned = None
        return NO_DEVICE if session.gone else 0

    def libusb_reset_device(self, handle):
        session = self._at(handle)
        with self.changed:
            if not session.gone:
                session.stick.reset()
            return NOT_FOUND if session.gone else 0

    def libusb_control_transfer(self, handle, kind, request, value, index, data, length, timeout):
        session = self._at(handle)
        with self.changed:
            if session.gone or session.stick.wedged:
                return NO_DEVICE if session.gone else TIMEOUT
            session.stick.require(timeout, "a control transfer that could wait for ever")
            reply = session.stick.control(kind, request, value, index, length if kind & 0x80 else bytes(data))
        if isinstance(reply, int):
            return reply
        ctypes.memmove(data, reply, len(reply))
        return len(reply)

    def libusb_bulk_transfer(self, handle, endpoint, data, length, reference, timeout):
        session = self._at(handle)
        with self.changed:
            if session.gone or not session.stick.waiting[endpoint]:
                return NO_DEVICE if session.gone else TIMEOUT
            packet = session.stick.waiting[endpoint].popleft()
        ctypes.memmove(data, packet, len(packet))
        reference._obj.value = len(packet)
        return 0

    def libusb_alloc_transfer(self, packets):
        self.transfers.add(ctypes.addressof(transfer := c.libusb_transfer()))
        return ctypes.pointer(transfer)

    def libusb_free_transfer(self, pointer):
        self.transfers.remove(ctypes.addressof(pointer.contents))

    def libusb_submit_transfer(self, pointer):
        started = time.perf_counter()
        with self.changed:
            session = self._at(pointer.contents.dev_handle)
            if not session.gone:
                session.stick.submit(Transfer(pointer, session))
        self.busy += time.perf_counter() - started
        return NO_DEVICE if session.gone else 0

    def libusb_cancel_transfer(self, pointer):
        with self.changed:
            posted = self._at(pointer.contents.dev_handle).stick.posted[pointer.contents.endpoint]
            for transfer in posted:
                if transfer.pointer is pointer:
                    posted.remove(transfer)
                    transfer.end(usb1.TRANSFER_CANCELLED)
                    return 0
        return NOT_FOUND

    def libusb_handle_events(self, context):
        return self._handle(self._at(context), 0.1)

    def libusb_handle_events_timeout(self, context, reference):
        return self._handle(self._at(context), reference._obj.tv_sec + reference._obj.tv_usec / 1e6)

    def _handle(self, ended, seconds):
        started = time.perf_counter()
        with self.changed:
            for patient in (True, False):
                for stick in self.sticks:
                    stick.advance()
                if ended or not patient or not seconds:
                    break
                self.changed.wait(seconds)
            transfers, ended[:] = list(ended), []
        self.busy += time.perf_counter() - started
        for transfer in transfers:
            transfer.fields.callback(transfer.pointer)
        return 0
