"""The PCIe transport, through the apex module. The host queues instructions, and the chip moves the data."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import select
import struct
from collections.abc import Iterator

import numpy as np

from atoll.devices.edgetpu.image import LinkedImage
from atoll.devices.edgetpu.options import LEVELS, EdgeTpuOptions
from atoll.devices.edgetpu.package import CHUNK, OUTPUT, PAGE, SCRATCH, ChipBuffer, ChipExecutable
from atoll.devices.edgetpu.transport import HALT, RUN, BusyError, ForbiddenError, Found, Transport, log
from atoll.errors import DeviceError

CLASS = "/sys/class/apex"
UDEV_RULE = 'SUBSYSTEM=="apex", MODE="0660", GROUP="apex"'

# ioctls, each with the layout of its argument.
SET_EVENTFD = (0x4010DC01, "<2Q")
PARTITION_PAGE_TABLE = (0x4020DC07, "<4Q")
MAP_BUFFER, UNMAP_BUFFER, MAP_BUFFER_FLAGS = (0x4020DC08, "<4Q"), (0x4020DC09, "<4Q"), (0x4028DC0C, "<4QI4x")
CONFIG_COHERENT_ALLOCATOR = (0xC020DC0B, "<4Q")
GATE_CLOCK, PERFORMANCE_EXPECTATION = (0x40107F00, "<2Q"), (0x40047F01, "<I")
BOTH_WAYS, TO_CHIP, TO_HOST = 0, 2, 4

WINDOWS = (0x40000, 0x44000, 0x48000)
QUEUE_CONTROL, QUEUE_STATUS, DESCRIPTOR_SIZE = 0x48568, 0x48570, 0x48578
QUEUE_BASE, STATUS_BLOCK_BASE, QUEUE_SIZE, QUEUE_TAIL = 0x48590, 0x48598, 0x485A0, 0x485A8
QUEUE_INTERRUPT, CORE_INTERRUPTS, FATAL_INTERRUPT = 0x485C0, 0x486A0, 0x486C0  # Each one's status follows it.
RUN_COUNT, DMA_PAUSE, DMA_PAUSED = 0x486D0, 0x486D8, 0x486E0
STATUS_BLOCK_UPDATE, BURST_LIMITER = 0x486E8, 0x487A8

QUEUE, FINISHED, FATAL = 0, 4, 12  # Interrupts.
ALARMS = {8: "a thermal shutdown", 9: "a bus error", 10: "a memory self-test", 11: "a thermal warning"}
SIMPLE_PAGES, COHERENT_BYTES, RING_ADDRESS, SLOTS = 6144, 0x4000, 0x1000000, 256
DESCRIPTOR, STATUS_BLOCK = struct.Struct("<QI4x"), struct.Struct("<II")


def find() -> list[Found]:
    try:
        names = [name for name in os.listdir(CLASS) if name.startswith("apex")]
    except OSError:
        return []
    return [Found("pci", f"/dev/{name}") for name in sorted(names, key=lambda name: (len(name), name))]


def attribute(path: str, name: str) -> int | None:
    """A number that the kernel publishes about a device."""
    try:
        with open(f"{CLASS}/{os.path.basename(path)}/{name}") as file:
            return int(file.read())
    except (OSError, ValueError):
        return None


def open_node(path: str) -> int:
    # The kernel lets root open a device that is taken, which would wreck the owner's work.
    if owner := attribute(path, "device_owner"):
        raise BusyError(f"it is busy: process {owner} holds it")
    try:
        return os.open(path, os.O_RDWR)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EBUSY):
            raise BusyError("it is busy: another process holds it") from None
        raise ForbiddenError() if error.errno == errno.EACCES else explain(error) from None


def explain(error: OSError) -> DeviceError:
    return DeviceError(f"the apex module reports: {error.strerror or error}")


def words(window: mmap.mmap) -> memoryview:
    """Registers, for which each access must be one aligned 64-bit load or store."""
    return memoryview(window).cast("Q")


def _address(buffer: mmap.mmap) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


class PcieImage(LinkedImage):
    base = 1 << 63  # Nothing stays mapped between runs, so every image has the extended addresses to itself.

    def __init__(self, executable: ChipExecutable) -> None:
        super().__init__(executable)
        size, scratch = len(self.memory), self.offsets[ChipBuffer(SCRATCH)]
        outputs = min(
            (start for buffer, start in self.offsets.items() if buffer.kind == OUTPUT), default=size
        )
        spans = ((0, scratch, TO_CHIP), (scratch, outputs, BOTH_WAYS), (outputs, size, TO_HOST))
        host = self.memory.ctypes.data
        self.mappings = [
            (end - start, host + start, self.base + start, way) for start, end, way in spans if end > start
        ]
        self.descriptors = [
            DESCRIPTOR.pack(self.address(ChipBuffer(CHUNK, "", number)), len(chunk))
            for number, chunk in enumerate(executable.chunks)
        ]


class PcieTransport(Transport):
    image = PcieImage
    bandwidth = 400e6

    def __init__(self, path: str, options: EdgeTpuOptions) -> None:
        super().__init__(path, options)
        self.resources = contextlib.ExitStack()
        self.mapped: list[tuple[int, int, int]] = []  # Size, host address and device address.
        self.windows: dict[int, memoryview] = {}
        self.started = self.gated = False
        self.has_flags = True

    def read(self, register: int) -> int:
        return self.windows[register & -PAGE][register % PAGE >> 3]

    def write(self, register: int, value: int) -> None:
        self.windows[register & -PAGE][register % PAGE >> 3] = value

    def _ioctl(self, call: tuple[int, str], *fields: int) -> bytearray:
        argument = bytearray(struct.pack(call[1], *fields))
        try:
            fcntl.ioctl(self.node, call[0], argument)
        except OSError as error:
            raise explain(error) from None
        return argument

    def _gate(self, on: bool) -> None:
        self._ioctl(GATE_CLOCK, on, 0)
        self.gated = on

    def _map(self, size: int, host: int, address: int, way: int) -> None:
        # Noted first and struck off last, since the kernel lets pages be unmapped that are not mapped.
        self.mapped.append((size, host, address))
        if self.has_flags:
            try:
                self._ioctl(MAP_BUFFER_FLAGS, 0, size, host, address, way)
            except DeviceError:  # Old modules lack it.
                self.has_flags = False
        if not self.has_flags:
            self._ioctl(MAP_BUFFER, 0, size, host, address)

    def _unmap(self, keep: int = 0) -> None:
        while len(self.mapped) > keep:
            self._ioctl(UNMAP_BUFFER, 0, *self.mapped[keep])
            del self.mapped[keep]

    def _keep(self, descriptor: int) -> int:
        self.resources.callback(os.close, descriptor)
        return descriptor

    def _mmap(self, offset: int, size: int, flags: int = 0) -> mmap.mmap:
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        mapping = mmap.mmap(self.node, size, flags=mmap.MAP_SHARED | flags, prot=protection, offset=offset)
        self.resources.callback(mapping.close)
        return mapping

    def open(self) -> None:
        if mmap.PAGESIZE != PAGE:
            raise DeviceError(
                f"the apex module needs pages of 4 KB, and this kernel's are {mmap.PAGESIZE >> 10} KB; "
                "on a Raspberry Pi 5, put `kernel=kernel8.img` in config.txt"
            )
        self.node = self._keep(open_node(self.path))
        try:
            for offset in WINDOWS:
                self.windows[offset] = words(self._mmap(offset, PAGE))
                self.resources.callback(self.windows[offset].release)
            self._start()
        except OSError as error:
            raise explain(error) from None

    def _start(self) -> None:
        self._gate(False)
        try:
            self._ioctl(PERFORMANCE_EXPECTATION, LEVELS.index(self.options.performance_expectation))
        except DeviceError as error:
            log.warning("cannot set the clock of %s: %s", self.path, error)
        self.check_errors()
        self.write(BURST_LIMITER, 0)
        self._ioctl(PARTITION_PAGE_TABLE, 0, SIMPLE_PAGES, 0, 0)
        self._start_queue()
        self.tail = self.head = 0
        self.counted = self.read(RUN_COUNT) & 0xFFFF
        self.run_control(RUN)
        self.write(STATUS_BLOCK_UPDATE, 0)
        self.poller, self.interrupts = select.poll(), {}
        for number in (QUEUE, *range(FINISHED, FATAL + 1)):
            descriptor = self._keep(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
            self._ioctl(SET_EVENTFD, number, descriptor)
            self.poller.register(descriptor, select.POLLIN)
            self.interrupts[descriptor] = number
        for register, value in ((CORE_INTERRUPTS, 0xF), (QUEUE_INTERRUPT, 1), (FATAL_INTERRUPT, 1)):
            self.write(register, value)
        self.started = True
        self._gate(True)

    def _start_queue(self) -> None:
        if self.read(DESCRIPTOR_SIZE) != DESCRIPTOR.size:
            raise DeviceError("its instruction queue is of an unknown kind")
        reply = self._ioctl(CONFIG_COHERENT_ALLOCATOR, 0, 1, COHERENT_BYTES, 0)
        offset = struct.unpack(CONFIG_COHERENT_ALLOCATOR[1], reply)[3]
        self.resources.callback(self._ioctl, CONFIG_COHERENT_ALLOCATOR, 0, 0, COHERENT_BYTES, offset)
        self.ring = self._mmap(offset, COHERENT_BYTES, getattr(mmap, "MAP_LOCKED", 0x2000))
        self.resources.callback(self.mapped.clear)
        self.resources.callback(self._unmap)
        for page in (0, PAGE):  # The ring, then the status block.
            self._map(PAGE, _address(self.ring) + page, RING_ADDRESS + page, BOTH_WAYS)
        self.write(QUEUE_BASE, RING_ADDRESS)
        self.write(STATUS_BLOCK_BASE, RING_ADDRESS + PAGE)
        self.write(QUEUE_SIZE, SLOTS)
        self.write(QUEUE_CONTROL, 0b101)
        self.poll(QUEUE_STATUS, 1)

    def close(self, failed: bool) -> None:
        started, self.started = self.started, False
        with self.resources:  # The last close makes the kernel reset the chip, whatever else has failed.
            if not started:
                return
            self._gate(False)
            self.write(DMA_PAUSE, 1)
            self.poll(DMA_PAUSED, 1)
            self.run_control(HALT)
            for register in (FATAL_INTERRUPT, QUEUE_INTERRUPT, CORE_INTERRUPTS, QUEUE_CONTROL):
                self.write(register, 0)
            if not failed:
                self.poll(QUEUE_STATUS, 0)
            for register in (QUEUE_TAIL, QUEUE_BASE, STATUS_BLOCK_BASE):
                self.write(register, 0)

    def abandon(self) -> None:
        # A child that kept the node open would keep the parent from ever resetting or reopening the chip.
        self.mapped.clear()
        self.node = -1
        with contextlib.suppress(ValueError):  # From the ioctl that would free the parent's ring.
            self.resources.close()

    def play(self, image: LinkedImage) -> Iterator[None]:
        assert isinstance(image, PcieImage)
        self._gate(False)
        finished = self.counted + 1 & 0xFFFF
        for start in range(0, len(image.descriptors), SLOTS - 1):
            descriptors = image.descriptors[start : start + SLOTS - 1]
            for slot, descriptor in enumerate(descriptors, self.tail):
                self.ring[slot % SLOTS * 16 : slot % SLOTS * 16 + 16] = descriptor
            # Python has no memory barrier. The kernel's, as it writes to the chip in these calls, keeps
            # the descriptors ahead of the tail. Mapping also flushes the caches.
            if start:
                self._gate(False)
            for mapping in () if start else image.mappings:
                self._map(*mapping)
            for _ in descriptors:
                self.tail = (self.tail + 1) % SLOTS
                self.write(QUEUE_TAIL, self.tail)
            while self.head != self.tail:
                yield
        while self.counted == finished - 1 & 0xFFFF:
            yield
        if self.counted != finished:
            raise DeviceError("it has lost count of its runs, or has left the bus")
        self._unmap(keep=2)
        self._gate(True)

    def wait(self, seconds: float) -> None:
        signalled = sorted((self.interrupts[fd], fd) for fd, _ in self.poller.poll(seconds * 1000))
        gated = self.gated and bool(signalled)
        if gated:
            self._gate(False)
        for number, descriptor in signalled:
            for _ in range(min(os.eventfd_read(descriptor), SLOTS)):
                self._answer(number)
        if gated:
            self._gate(True)

    def _answer(self, number: int) -> None:
        if number == QUEUE:
            self.head, fatal = STATUS_BLOCK.unpack(self.ring[PAGE : PAGE + STATUS_BLOCK.size])
            self.write(QUEUE_INTERRUPT + 8, 0)
            if fatal:
                raise DeviceError(f"its instruction queue reports a fatal error, {fatal:#x}")
        elif number in ALARMS:
            log.warning("the Edge TPU at %s reports %s", self.path, ALARMS[number])
        elif number == FATAL:
            self.write(FATAL_INTERRUPT, 0)
            self.write(FATAL_INTERRUPT + 8, 0)
            self.check_errors()
            raise DeviceError("the chip reports a fatal error")
        else:
            self.write(CORE_INTERRUPTS + 8, 0xF ^ 1 << number - FINISHED)
            if number == FINISHED:
                self.counted = self.read(RUN_COUNT) & 0xFFFF

    def temperature(self) -> float | None:
        thousandths = attribute(self.path, "temp")
        return None if thousandths is None else thousandths / 1000
