"""The USB transport. The host plays an executable's hints: messages out, a byte stream and events in."""

from __future__ import annotations

import bisect
import contextlib
import struct
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from atoll.devices.edgetpu.image import LinkedImage
from atoll.devices.edgetpu.options import EdgeTpuOptions
from atoll.devices.edgetpu.package import CHUNK, INPUT, OUTPUT, PARAMETERS, SCRATCH, ChipExecutable, Transfer
from atoll.devices.edgetpu.transport import log
from atoll.devices.edgetpu.usb import boot
from atoll.devices.edgetpu.usb.link import UsbLink
from atoll.devices.edgetpu.usb.power import Registers
from atoll.devices.edgetpu.usb.transfers import BULK, INTERRUPT, UsbTransfer
from atoll.errors import DeviceError

MESSAGES, DATA, EVENTS, REPORTS = 0x01, 0x81, 0x82, 0x83
TAGS = {CHUNK: 0, INPUT: 1, SCRATCH: 1, PARAMETERS: 2}  # Of messages.
TO_HOST, FINISHED = 3, 4  # Further tags, which only events carry.
HEADER, EVENT = struct.Struct("<IB3x"), struct.Struct("<QIB3x")
LONGEST, LONGEST_QUEUED = 1 << 20, 1 << 15
WRITES_IN_FLIGHT = 6
DRAIN_MS = 10

# libusb's statuses of a transfer.
COMPLETED, TIMED_OUT, NO_DEVICE = 0, 2, 5
FAILURES = {1: "failed", TIMED_OUT: "timed out", 3: "was cancelled", 4: "stalled", 6: "overflowed"}


class Exchange(NamedTuple):
    """The transfers of some messages, or else the places that the next bytes from the chip fill."""

    pieces: list[memoryview]
    incoming: int  # How many bytes. None are for messages.


class UsbImage(LinkedImage):
    base = 0x7F00 << 32  # The chip only echoes these addresses, so they are invented, like a process's own.
    lead = 64

    def __init__(self, executable: ChipExecutable) -> None:
        super().__init__(executable)
        self.script: list[Exchange | None] = []  # Neighbours that go the same way are one exchange.
        for hint in executable.hints:
            if hint and hint.to_host and not hint.size:
                continue
            exchange, last = hint and self.exchange(hint), self.script[-1] if self.script else None
            if exchange and last and bool(exchange.incoming) == bool(last.incoming):
                last.pieces.extend(exchange.pieces)
                self.script[-1] = Exchange(last.pieces, last.incoming + exchange.incoming)
            else:
                self.script.append(exchange)
        self.buffers = [buffer for buffer in self.offsets if executable.sizes[buffer]]
        self.starts = [self.address(buffer) for buffer in self.buffers]

    def exchange(self, transfer: Transfer) -> Exchange:
        data = self.bytes(transfer.buffer).data[transfer.offset :][: transfer.size]
        if transfer.to_host:
            return Exchange([data], len(data))
        header = HEADER.pack(len(data), TAGS[transfer.buffer.kind])
        pieces = [memoryview(bytearray(header))]
        if len(data) == self.executable.sizes[transfer.buffer]:  # Then the header can share its transfer.
            pieces, data = (
                [],
                self.memory.data[self.offsets[transfer.buffer] - HEADER.size :][: len(data) + HEADER.size],
            )
            data[: HEADER.size] = header
        return Exchange(
            [*pieces, *(data[start : start + LONGEST] for start in range(0, len(data), LONGEST))], 0
        )

    def resolve(self, address: int, size: int, tag: int) -> Transfer:
        """The transfer that an event asks for. The chip is trusted no more than the model."""
        buffer = self.buffers[bisect.bisect(self.starts, address) - 1]
        offset = address - self.address(buffer)
        allowed = buffer.kind in (OUTPUT, SCRATCH) if tag == TO_HOST else TAGS.get(buffer.kind) == tag
        if not allowed or not 0 <= offset <= self.executable.sizes[buffer] - size or not size:
            raise DeviceError(f"it asks for {size} bytes with tag {tag} at {address:#x}, outside its buffers")
        return Transfer(buffer, offset, size, tag == TO_HOST)


class UsbTransport(Registers):
    """Callbacks only note that a transfer has ended. `wait` does the rest, where it is safe to raise."""

    image = UsbImage

    def __init__(self, path: str, options: EdgeTpuOptions) -> None:
        super().__init__(path, options)
        self.follows_chip = options.descriptor_mode
        self.queued = options.enable_queued_bulk_in_requests
        self.capacity = options.bulk_in_queue_capacity if self.queued else 1
        self.resources = contextlib.ExitStack()
        self.started = False
        self._forget()

    def _forget(self) -> None:
        self.writes = self.reads = self.asked = 0  # In flight; `asked` is the reads' bytes.
        self.received = bytearray()
        self.events: deque[tuple[int, int, int]] = deque()  # Address, size and tag.

    def open(self) -> None:
        self.link = link = UsbLink(self.path)
        self.resources.callback(link.close)
        link.attach()
        if link.found.firmware:
            # This read comes first, since a stick that ignores it would vanish if its port were reset.
            if self.is_awake():  # It was not closed, and may hold an answer that nobody has read.
                self._drain()
            if not self.options.always_dfu:
                boot.reset(link)
        boot.boot(link, self.options.dfu_firmware, self.options.always_dfu)
        speed = link.found.speed
        if speed == "low" or (speed in ("full", "high") and self.options.fail_if_slower_than_superspeed):
            raise DeviceError(f"its link runs at {speed} speed, not SuperSpeed; use a USB 3 port and cable")
        self.bandwidth = {"full": 1e6, "high": 40e6}.get(speed, 320e6)
        self.chunk = 256 if speed == "high" and not self.options.force_largest_bulk_in_chunk_size else 1024
        self.packet = min(self.chunk, {"full": 64, "high": 512}.get(speed, 1024))
        # Chunks of 256 bytes are short packets, each of which ends a read.
        self.longest = 256 if self.chunk == 256 else LONGEST_QUEUED if self.queued else LONGEST
        self.start(self.follows_chip, self.chunk)
        self.transfers = link.stream()
        self.started = True
        self._post = self.transfers.post
        try:
            self.transfers.reserve(MESSAGES, BULK, WRITES_IN_FLIGHT)
            self.transfers.reserve(DATA, BULK, self.capacity)
            self.transfers.reserve(EVENTS, BULK, 1)
            self.transfers.reserve(REPORTS, INTERRUPT, 1)
            self._post(EVENTS, EVENT.size)
            self._post(REPORTS, 4)
            self._ask(int(self.queued))
        except link.usb1.USBError as error:
            raise link.explain(error) from None

    def close(self, failed: bool) -> None:
        started, self.started = self.started, False
        with self.resources:
            self._forget()
            if started:
                self.transfers.cancel()
                if not failed:
                    self.stop()

    def _drain(self) -> None:
        for endpoint in (DATA, EVENTS):
            with contextlib.suppress(self.link.usb1.USBError):
                for _ in range(1 << 12):
                    self.link.handle.bulkRead(endpoint, LONGEST_QUEUED, DRAIN_MS)

    def abandon(self) -> None:
        """A child disowns each of libusb's contexts by itself."""

    def follow_chip(self) -> None:
        # Nobody has shown that the mode can change while the core runs, so it is started afresh.
        log.info("restarting %s in descriptor mode, for a model with incomplete hints", self.path)
        self.follows_chip = True

    def _ask(self, missing: int) -> None:
        """Post reads for the bytes to come. One that reached a whole packet past them might never end."""
        while self.reads < self.capacity and self.asked < missing:
            size = min(self.longest, -((self.asked - missing) // self.packet) * self.packet)
            self._post(DATA, size)
            self.reads += 1
            self.asked += size

    def wait(self, seconds: float) -> None:
        usb1, ended = self.link.usb1, self.transfers.ended
        try:
            if not ended:
                self.transfers.wait(seconds)
            for _ in range(len(ended)):
                self._collect(self.transfers.take())
            if self.queued and not self.reads:  # As in Google's driver, a read is always posted.
                self._ask(1)
        except usb1.USBErrorInterrupted:
            pass
        except usb1.USBError as error:
            raise self.link.explain(error) from None

    def _collect(self, transfer: UsbTransfer) -> None:
        endpoint, asked = transfer.endpoint, len(transfer.data)
        status, length = transfer.fields.status, transfer.fields.actual_length
        if status == NO_DEVICE:
            raise DeviceError("it was unplugged")
        if endpoint == MESSAGES and status == COMPLETED and length == asked:
            self.writes -= 1
        elif endpoint == DATA and status in (COMPLETED, TIMED_OUT):
            self.reads -= 1
            self.asked -= asked
            self.received += transfer.data[:length]
        elif endpoint == EVENTS and (status, length) in ((COMPLETED, EVENT.size), (TIMED_OUT, 0)):
            if length:
                address, size, tag = EVENT.unpack_from(transfer.data)
                if 0 < tag & 15 <= FINISHED:  # The others are interrupts that need no answer.
                    self.events.append((address, size, tag & 15))
            self._post(EVENTS, asked)
        elif endpoint == REPORTS:
            if (status, length) == (COMPLETED, asked):
                self.answer(int.from_bytes(transfer.data[:length], "little"))
            self._post(REPORTS, asked)
        else:
            raise DeviceError(
                f"a transfer on endpoint {endpoint:#04x} {FAILURES.get(status, 'was cut short')}"
            )

    def play(self, image: LinkedImage) -> Iterator[None]:
        assert isinstance(image, UsbImage)
        self._expect_silence()
        try:
            for exchange in image.script:
                yield from self._do(exchange)
            yield from self._follow(image)
            yield from self._do(None)
        except self.link.usb1.USBError as error:
            raise self.link.explain(error) from None
        self._expect_silence()

    def _expect_silence(self) -> None:
        if self.received or self.events:  # Taken for the next run's, it would be a wrong answer.
            raise DeviceError("it sent more than the model produces")

    def _do(self, exchange: Exchange | None) -> Iterator[None]:
        """Start some messages, finish some reads, or for None finish all. So no write overtakes a read."""
        if exchange is None or (exchange.incoming and not self.options.enable_overlapping_bulk_in_and_out):
            while self.writes:
                yield
        if exchange is None:
            return
        if not exchange.incoming:
            for piece in exchange.pieces:
                while self.writes >= WRITES_IN_FLIGHT:
                    yield
                self._post(MESSAGES, piece)
                self.writes += 1
            return
        while (missing := exchange.incoming - len(self.received)) > 0:
            self._ask(missing)
            yield
        with memoryview(self.received) as received:
            start = 0
            for piece in exchange.pieces:
                piece[:] = received[start : start + len(piece)]
                start += len(piece)
        del self.received[:start]

    def _follow(self, image: UsbImage) -> Iterator[None]:
        """Wait for the end. In descriptor mode, do each transfer that the chip asks for and no hint did."""
        executable = image.executable
        done = (
            [hint for hint in executable.hints if hint and hint.size and hint.buffer.kind != CHUNK]
            if self.follows_chip
            else []
        )
        unmatched = deque(done)
        while True:
            while not self.events:
                yield
            address, size, tag = self.events.popleft()
            if tag == FINISHED:
                break
            transfer = image.resolve(address, size, tag)
            if not _match(unmatched, transfer):
                if executable.complete:
                    raise DeviceError("it asks for a transfer that the model does not list")
                done.append(transfer)
                yield from self._do(image.exchange(transfer))
        if not executable.complete:
            _check_outputs(executable, done)


def _tag(transfer: Transfer) -> int:
    return TO_HOST if transfer.to_host else TAGS[transfer.buffer.kind]


def _match(unmatched: deque[Transfer], transfer: Transfer) -> bool:
    """Tick off a hint. Those of one tag may be reported in any order."""
    for hint in unmatched:
        if hint == transfer:
            unmatched.remove(hint)
            return True
        if _tag(hint) != _tag(transfer):
            break
    return False


def _check_outputs(executable: ChipExecutable, done: list[Transfer]) -> None:
    """After a lost event, an output would still hold the run before."""
    needed = {(layer.name, i): layer.nbytes for layer in executable.outputs for i in range(executable.batch)}
    for transfer in done:
        if transfer.buffer.kind == OUTPUT:
            needed[transfer.buffer.name, transfer.buffer.number] -= transfer.size
    if any(missing > 0 for missing in needed.values()):
        raise DeviceError("it finished without sending all of its outputs")
