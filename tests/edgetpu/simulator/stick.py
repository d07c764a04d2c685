"""A USB stick: its boot loader, its control endpoint and its four streams."""

import ctypes
import struct
from collections import defaultdict, deque

import usb1

from atoll.devices.edgetpu.package import CHUNK, PARAMETERS
from tests.edgetpu.simulator.coral import POWER, Coral

CONFIGURATION = bytes.fromhex("09021b0001010080700904000000fe010200092107ff0000011001")
STATUSES = {
    "error": usb1.TRANSFER_ERROR,
    "halt": usb1.TRANSFER_STALL,
    "timeout": usb1.TRANSFER_TIMED_OUT,
    "overflow": usb1.TRANSFER_OVERFLOW,
}
FAULTS = (*STATUSES, "unplug", "hang", "fatal", "lost", "short", "repeated")


class Stick(Coral):
    bus = "usb"

    def __init__(self, library, libusb, ports, speed="super", mode="application", ragged=0, **state):
        super().__init__(library, **state)
        self.libusb, self.ports, self.speed, self.ragged = libusb, ports, speed, ragged
        self.path = f"/sys/bus/usb/devices/2-{'.'.join(map(str, ports))}"
        self.running = self.runs_after_reset = mode == "application"
        self.life, self.owned, self.image = 0, None, b""
        self.taken = self.forbidden = self.wedged = False  # By another process; by udev; until power-cycled.
        self.nodeless = False  # On the bus, but not in this container's /dev/bus/usb.
        self.slowness = self.away = 0  # For how many scans it stays away each time it leaves, and this time.
        self.control_faults = deque()
        self.posted = defaultdict(deque)
        self.waiting = defaultdict(deque)  # Packets for the host.
        self.most_reads = self.overlaps = 0
        self.restart()
        libusb.sticks.append(self)

    @property
    def ids(self):
        return (0x18D1, 0x9302) if self.running else (0x1A6E, 0x089A)

    def restart(self):
        super().restart()
        self.produced = self.delivered = 0
        self.inbox, self.program = bytearray(), self._program()

    def answers_scan(self):
        away, self.away = self.away, max(self.away - 1, 0)
        return self.plugged and not away

    def _leave(self):
        self.life, self.owned, self.away = self.life + 1, None, self.slowness
        self.end_all(usb1.TRANSFER_NO_DEVICE)

    def end_all(self, status):
        with self.libusb.changed:
            for posted in self.posted.values():
                while posted:
                    posted.popleft().end(status)
            self.libusb.changed.notify_all()

    def reset(self):
        self.log.append(("reset",))
        self.require(not self.wedged, "a reset that makes a wedged stick vanish")
        self.require(not self.taken, "a reset of another process's stick")
        if self.running != self.runs_after_reset:
            self._leave()
        self.running, self.registers = self.runs_after_reset, dict(self.initial)
        self.waiting.clear()
        self.restart()

    def unplug(self):
        with self.libusb.changed:
            self.plugged = False
            self._leave()

    def replug(self, mode="application"):
        with self.libusb.changed:
            self.wedged, self.runs_after_reset, self.image = False, mode == "application", b""
            self.reset()
            self.plugged = True

    def resume(self):
        with self.libusb.changed:
            self.held = False
            self.libusb.changed.notify_all()

    def signal(self, report):
        with self.libusb.changed:
            self.waiting[0x83].append(report.to_bytes(4, "little"))
            self.libusb.changed.notify_all()

    def fail(self):
        self.registers[0x486F0] = self.registers[0x48700] = 2
        self.faulted, self.program = True, iter(())
        self.signal(1)

    def control(self, kind, request, value, index, data):
        """`data` is the length, for a read. The result is its bytes, or what libusb returns."""
        self.require(not self.taken or kind == 0x80, "a request to another process's stick")
        if self.control_faults and (error := self.control_faults.popleft()):
            return error
        if kind == 0x80:
            return CONFIGURATION
        if kind & 0x60 == 0x20:
            return self._dfu(kind, request, value, index, data)
        register, width = index << 16 | value, 4 if request else 8
        self.require(self.running, "a register of the boot loader")
        self.require(
            width == (4 if register < 0x40000 else 8) == (data if kind & 0x80 else len(data)), "a width"
        )
        self.require(width == 4 or not self.registers[POWER] & 0x300, "a register of a sleeping core")
        if kind & 0x80:
            return self.read(register).to_bytes(width, "little")
        self.write(register, int.from_bytes(data, "little"))
        if register == POWER and self.registers[POWER] & 0x300:
            self.restart()  # What the core has sent stays in the USB controller.
        return width

    def _dfu(self, kind, request, value, index, data):
        setup = struct.pack("<BBHHH", kind, request, value, index, data if kind & 0x80 else len(data))
        self.log.append(("dfu", setup, b"" if kind & 0x80 else data))
        if request == 0:
            self.runs_after_reset, self.image = False, b""
        elif request == 1:
            self.image = self.image[: 256 * value] + data
            self.runs_after_reset = not data
        elif request == 2:
            return self.image.ljust(32768, b"\0")[256 * value :][:data]
        elif request == 3:
            return bytes([0, 1, 0, 0, 2 if self.runs_after_reset else 5, 0])
        return len(data)

    def submit(self, transfer):
        endpoint, writes = transfer.fields.endpoint, self.posted[1]
        if endpoint == 1:
            transfer.sent = ctypes.string_at(transfer.fields.buffer, transfer.fields.length)
            transfer.after = self.delivered, len(writes)
            self.log.append(("out", transfer.sent))
        self.posted[endpoint].append(transfer)
        if endpoint == 0x81:
            self.most_reads = max(self.most_reads, len(self.posted[endpoint]))
        self.overlaps += bool(writes and self.posted[0x81])

    @property
    def packet(self):
        return 512 if self.speed == "high" else 1024

    def advance(self):
        while self.plugged:
            for endpoint in (0x81, 0x82, 0x83):
                self._deliver(endpoint)
            if self.held or self.waiting[0x81] or self.waiting[0x82] or not next(self.program, False):
                return

    def _deliver(self, endpoint):
        packets, posted = self.waiting[endpoint], self.posted[endpoint]
        while packets and posted:
            transfer, packet = posted[0], packets.popleft()
            room = transfer.fields.length - len(transfer.data)
            if not self.require(len(packet) <= room, "a read too short for a packet"):
                posted.popleft().end(usb1.TRANSFER_OVERFLOW)
                continue
            transfer.data += packet
            self.delivered += len(packet) if endpoint == 0x81 else 0
            if len(packet) == room or len(packet) < self.packet:
                fault = self.next_fault() if endpoint != 0x83 else None
                if fault == "lost":
                    transfer.data.clear()
                    continue
                if fault == "repeated":
                    packets.appendleft(packet)
                if fault == "short" or fault in STATUSES:
                    del transfer.data[len(transfer.data) // 2 :]
                if self._survives(fault):
                    posted.popleft().end(STATUSES.get(fault, usb1.TRANSFER_COMPLETED))

    def _survives(self, fault):
        if fault == "unplug":
            self.unplug()
        elif fault in ("hang", "fatal"):
            self.waiting.clear()
            self.program = iter(())
            if fault == "fatal":
                self.fail()
        return fault not in ("unplug", "hang", "fatal")

    def _take(self, size):
        """Each of these generators yields whether it has got anywhere."""
        while len(self.inbox) < size:
            while not self.posted[1]:
                yield False
            fault, transfer = self.next_fault(), self.posted[1][0]
            self.after = transfer.after
            if self._survives(fault):
                length = len(transfer.sent) // (2 if fault == "short" or fault in STATUSES else 1)
                self.inbox += transfer.sent[: 0 if fault == "lost" else length]
                self.posted[1].popleft().end(STATUSES.get(fault, usb1.TRANSFER_COMPLETED), length)
            yield True
        data = bytes(self.inbox[:size])
        del self.inbox[:size]
        return data

    def _message(self, tag, size=None, fenced=False):
        length, found = struct.unpack("<II", (yield from self._take(8)))
        delivered, in_flight = self.after
        self.require(delivered >= self.produced, "a write before an earlier output was read")
        self.require(not (fenced and in_flight), "a write that passes a fence")
        while (
            not self.require(found == tag and size in (None, length), "a message out of order")
            and self.faulted
        ):
            yield False
        data = yield from self._take(length)
        self.require(not self.inbox, "two messages in one transfer")
        return data

    def _event(self, tag, address=0, size=0):
        if not self.drops_events:
            self.waiting[0x82].append(struct.pack("<QII", address, size, tag))

    def _program(self):
        while True:
            run, reply, fenced, announced = self.execute((yield from self._message(0))), None, False, False
            while True:
                try:
                    action, reply = run.send(reply), None
                except StopIteration as end:
                    if not end.value:
                        return
                    break
                if action is None:
                    fenced = True
                    continue
                hint, address = action
                tag = 3 if hint.to_host else {CHUNK: 0, PARAMETERS: 2}.get(hint.buffer.kind, 1)
                if tag and self.registers[0x4C148] == 0xFF:
                    self._event(tag, address, hint.size)
                    yield True
                if not hint.to_host:
                    reply = yield from self._message(tag, hint.size, fenced)
                else:
                    if announced := self.ragged and hint is self.last_output:
                        self._event(4)
                        yield True
                    size = self.ragged or min(self.packet, 8 * self.registers[0x4C058])
                    self.waiting[0x81] += (self.outgoing[i : i + size] for i in range(0, hint.size, size))
                    self.produced += hint.size
                    yield True
                fenced = False
            if not announced:
                self._event(4)
            yield True
