"""A PCIe card and the apex module. Mapped buffers are bounced, so only a driver that syncs them is right."""

import ctypes
import errno
import fcntl
import os
import select
import shutil
import struct
import threading
import time

from atoll.devices.edgetpu import pcie
from atoll.devices.edgetpu.package import CHUNK
from tests.edgetpu.simulator.coral import Coral

COHERENT = 0x1000000
TAIL, COUNT = 0x485A8, 0x486D0
FAULTS = ("unplug", "hang", "fatal", "lost")


class Kernel:
    def __init__(self, patch, folder):
        self.cards, self.folder = [], folder
        self.busy = 0.0  # Seconds spent being a device, which a benchmark takes off.
        real_open, real_close, real_ioctl = os.open, os.close, fcntl.ioctl

        def open_node(path, flags, *rest, **named):
            if not (isinstance(path, str) and path.startswith("/dev/apex_")):
                return real_open(path, flags, *rest, **named)
            return self.cards[int(path.removeprefix("/dev/apex_"))].open()

        def close(descriptor):
            if card := self.owner(descriptor):
                card.close()
            real_close(descriptor)

        def ioctl(descriptor, request, *rest):
            card = self.owner(descriptor)
            return self.timed(card.ioctl, request, *rest) if card else real_ioctl(descriptor, request, *rest)

        patch.setattr(os, "open", open_node)
        patch.setattr(os, "close", close)
        patch.setattr(fcntl, "ioctl", ioctl)
        patch.setattr(pcie, "CLASS", str(folder))
        # The mappings are real, of a file in memory. Python cannot trap a store, so the view is replaced.
        patch.setattr(pcie, "words", lambda mapping: Window(self, *struct.unpack_from("<QQ", mapping)))

    def timed(self, call, *arguments):
        started = time.perf_counter()
        try:
            return call(*arguments)
        finally:
            self.busy += time.perf_counter() - started

    def owner(self, descriptor):
        return next((card for card in self.cards if card.owned == descriptor), None)


class Window:
    def __init__(self, kernel, number, offset):
        self.kernel, self.card, self.offset = kernel, kernel.cards[number], offset

    def __getitem__(self, index):
        self.card.require(not self.card.gated, "a read while the clock is gated")
        return self.card.read(self.offset + 8 * index) if self.card.plugged else 2**64 - 1

    def __setitem__(self, index, value):
        self.card.require(not self.card.gated, "a write while the clock is gated")
        if self.card.plugged:
            self.kernel.timed(self.card.write, self.offset + 8 * index, value)

    def release(self):
        pass


class Card(Coral):
    bus = "pci"

    def __init__(self, library, kernel, number, **state):
        super().__init__(library, **state)
        self.number, self.path, self.folder = number, f"/dev/apex_{number}", kernel.folder / f"apex_{number}"
        self.owned, self.lock, self.eventfds = None, threading.RLock(), {}
        self.taken = self.forbidden = self.gated = False
        self.refused = set()  # ioctls that an old module lacks.
        self.program, self.unanswered = iter(()), None
        kernel.cards.append(self)
        self.replug()

    def replug(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.plugged = True

    def unplug(self):
        self.plugged, self.faulted = False, True
        shutil.rmtree(self.folder)

    def open(self):
        for error, applies in (
            (errno.ENOENT, not self.plugged),
            (errno.EACCES, self.forbidden),
            (errno.EPERM, self.taken),
        ):
            if applies:
                raise OSError(error, os.strerror(error))
        self.require(not self.owned, "a second open")
        self.log.append(("open",))
        descriptor = os.memfd_create("apex")
        os.ftruncate(descriptor, COHERENT + 0x4000)
        for offset in pcie.WINDOWS:
            os.pwrite(descriptor, struct.pack("<QQ", self.number, offset), offset)
        self.restart()
        self.registers, self.mappings, self.gated = dict(self.initial), {}, False
        self.head, self.unanswered, self.program, self.owned = 0, None, self._program(), descriptor
        return descriptor

    def close(self):
        with self.lock:
            self.require(not self.mappings, "a mapping that was left behind")
            self.owned, self.program, self.eventfds = None, iter(()), {}

    def ioctl(self, request, argument, mutate=True):
        if not self.plugged or request in self.refused:
            raise OSError(errno.ENOTTY, "Inappropriate ioctl for device")
        self.require(len(argument) == request >> 16 & 0x3FFF, "an ioctl of the wrong size")
        fields = struct.unpack("<I" if len(argument) == 4 else f"<{len(argument) // 8}Q", argument)
        self.log.append(("ioctl", request, fields))
        if request == 0x40107F00:
            self.gated = bool(fields[0])
        elif request == 0x4010DC01:
            self.eventfds[fields[0]] = fields[1]
        elif request == 0xC020DC0B and fields[1]:
            struct.pack_into("<Q", argument, 24, COHERENT)
        elif request in (0x4020DC08, 0x4028DC0C):
            _, size, host, address, way = (*fields, 0)[:5]
            self.require(size and not (size | host | address) % 4096, "a mapping of part of a page")
            clashes = [
                a
                for a, (_, _, held) in self.mappings.items()
                if a < address + size and address < a + len(held)
            ]
            self.require(not clashes, "mappings that overlap")
            self.mappings[address] = host, way, bytearray(size if way == 4 else ctypes.string_at(host, size))
        elif request == 0x4020DC09 and fields[3] in self.mappings:  # The module skips pages not in use.
            host, way, held = self.mappings.pop(fields[3])
            self.require((len(held), host) == fields[1:3], "an unmapping of something else")
            if way != 2 and fields[3] >> 63:
                ctypes.memmove(host, bytes(held), len(held))
        return 0

    def _memory(self, address, size, forbidden):
        for start, (_, way, held) in self.mappings.items():
            if start <= address <= start + len(held) - size and way != forbidden:
                return memoryview(held)[address - start :][:size]
        self.require(False, "a page fault")
        return memoryview(bytearray(size))

    def _coherent(self, register):
        return self.mappings[self.registers[register]][0]

    def write(self, register, value):
        with self.lock:
            super().write(register, value)
            if (register, self.unanswered) in ((0x485C8, 0), (0x486A8, 4)):
                self.unanswered = None
            self.advance()

    def resume(self):
        with self.lock:
            self.held = False
            self.advance()

    def advance(self):
        """Go on to the next interrupt, once the last has been answered."""
        if not self.held and self.unanswered is None and (number := next(self.program, None)) is not None:
            self.unanswered, fault = number, self.next_fault()
            if fault == "unplug":
                self.unplug()
            elif fault == "fatal":
                self.fail()
            elif fault == "lost":
                self.unanswered = None
                self.advance()
            elif fault is None and not (self.drops_events and number == 4):
                self.signal(number)

    def signal(self, number):
        os.eventfd_write(self.eventfds[number], 1)

    def is_signalling(self):
        with self.lock:
            poller = select.poll()
            for descriptor in self.eventfds.values():
                poller.register(descriptor, select.POLLIN)
            return any(events == select.POLLIN for _, events in poller.poll(0))

    def fail(self):
        self.registers[0x486F0] = self.registers[0x48700] = 2
        self.faulted = True
        self.signal(12)

    def _fetch(self):
        while not self.registers.get(0x48568) or self.head == self.registers.get(TAIL, 0):
            yield None
        address, size, zero = struct.unpack(
            "<QII", ctypes.string_at(self._coherent(0x48590) + 16 * self.head, 16)
        )
        self.require(not zero, "a descriptor's reserved word")
        self.head = (self.head + 1) % 256
        ctypes.memmove(self._coherent(0x48598), struct.pack("<I", self.head), 4)
        chunk = bytes(self._memory(address, size, 4))
        yield 0
        return chunk

    def _program(self):
        while True:
            run, reply = self.execute((yield from self._fetch())), None
            while True:
                try:
                    action, reply = run.send(reply), None
                except StopIteration:
                    break
                hint, address = action or (None, None)
                if hint and hint.buffer.kind == CHUNK:
                    reply = yield from self._fetch()
                elif hint and hint.to_host:
                    self._memory(address, hint.size, 2)[:] = self.outgoing
                elif hint:
                    reply = bytes(self._memory(address, hint.size, 4))
            self.registers[COUNT] = self.registers.get(COUNT, 0) + 1 & 0xFFFF
            yield 4
