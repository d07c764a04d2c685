"""The chip itself, whatever its bus: registers, cached parameters, and answers by formula."""

import hashlib

from atoll.devices.edgetpu.package import CHUNK, INPUT, OUTPUT, SCRATCH, ChipBuffer, ChipPackage, Transfer

POWER = 0x1A318
REGISTERS = {
    0x1A30C: 0xF0059, 0x1A314: 0x110000, POWER: 0xC5025C, 0x1A0D4: 1, 0x1A704: 0x70007F, 0x1A33C: 0xC003F,
    0x48578: 16,
}  # fmt: skip


def stream(label, size):
    return hashlib.shake_128(label.encode()).digest(size)


def label(buffer):
    kind = ("output", "input", "parameters", "scratch")[buffer.kind]
    return f"{kind}/{buffer.number}/{buffer.name}" if buffer.kind in (INPUT, OUTPUT) else kind


def unlink(chunk, fields):
    """The chunk with its address fields zeroed, and the address that they gave each buffer."""
    bits, addresses = bytearray(chunk), {}
    for bit, buffer, high in fields:
        window = slice(bit // 8, bit // 8 + 5)
        value = int.from_bytes(bits[window], "little")
        half = value >> bit % 8 & 0xFFFFFFFF
        bits[window] = (value ^ half << bit % 8).to_bytes(len(bits[window]), "little")
        addresses[buffer] = addresses.get(buffer, 0) | half << 32 * high
    return bytes(bits), addresses


class Library:
    """The packages that the chips can recognise, which are those that the driver has loaded."""

    def __init__(self):
        self.packages = {}

    def learn(self, data):
        if bytes(data) not in self.packages:
            self.packages[bytes(data)] = ChipPackage(memoryview(bytes(data)))
        return ChipPackage(data)

    def recognise(self, chunk):
        for package in reversed(list(self.packages.values())):
            for executable in filter(None, (package.caching, package.main)):
                first = bytes(executable.chunks[0])
                if len(first) == len(chunk) and unlink(chunk, executable.links[0])[0] == first:
                    return package, executable
        return None, None


def by_run(coral, buffer, size):
    """What the device of the recordings returns."""
    if buffer.kind == SCRATCH:
        return stream(f"scratch/{coral.runs}", size)
    return stream(f"output/{coral.runs}/{buffer.number}/{buffer.name}", size)


def by_input(coral, buffer, size):
    """An answer that is the same whenever the question is, so that a stale or mixed one shows."""
    return hashlib.shake_128(label(buffer).encode() + b"".join(coral.inputs.values())).digest(size)


class Coral:
    def __init__(self, library, registers=None, stale_power_reads=0, answer=by_input):
        self.library, self.answer, self.stale_power_reads = library, answer, stale_power_reads
        self.initial = REGISTERS | {int(k, 16): int(v, 16) for k, v in (registers or {}).items()}
        self.registers, self.stale = dict(self.initial), []
        self.log = []  # Tuples of what happened.
        self.broken = []  # Rules that the driver broke.
        self.runs = self.cachings = 0
        self.held = self.drops_events = self.faulted = False
        self.plugged = True
        self.fault = None  # (how many transfers or interrupts go well first, what happens then)
        self.transfers = 0

    def restart(self):
        self.cached, self.faulted, self.drops_events = set(), False, False

    def require(self, condition, rule):
        if not condition and not self.faulted:
            self.broken.append(rule)
        return condition

    def next_fault(self):
        self.transfers += 1
        if not self.fault:
            return None
        left, kind = self.fault
        self.fault = (left - 1, kind) if left else None
        self.faulted |= not left
        return None if left else kind

    def read(self, register):
        if register == POWER and self.stale:
            return self.registers[POWER] & ~0x3FF | self.stale.pop()
        return self.registers.get({0x48570: 0x48568, 0x486E0: 0x486D8}.get(register, register), 0) & (
            1 if register == 0x48570 else -1
        )

    def write(self, register, value):
        self.log.append(("write", register, value))
        if register == POWER:
            self.stale = [self.registers[POWER] & 0x3FF] * self.stale_power_reads
            value = value & ~0x3FF | (0x25C if value >> 22 & 3 == 3 else 0x004)
        elif register == 0x1A0DC:
            cleared = value & 3 << 28
            value &= ~(cleared | cleared << 2)
        self.registers[register] = value

    def execute(self, chunk):
        """Yield what the chip does next: a transfer and its address, or None for a fence.

        A transfer to the chip is sent its bytes. One to the host finds them in `self.outgoing`.
        """
        package, executable = self.library.recognise(chunk)
        if not self.require(executable, "unknown instructions"):
            return False
        if executable is package.caching:
            self.cached = {p for p in self.cached if p.main.token == executable.token}
        else:
            self.require(not package.caching or package in self.cached, "a run without its parameters")
            self.cached = {p for p in self.cached if p.main.token == executable.token}
        hints, addresses, produced = list(executable.hints), {}, {}
        self.inputs = {}
        if not executable.complete:
            scratch = [ChipBuffer(SCRATCH)] if executable.sizes[ChipBuffer(SCRATCH)] else []
            outputs = [
                ChipBuffer(OUTPUT, out.name, i) for out in executable.outputs for i in range(executable.batch)
            ]
            order = (
                [(b, True) for b in scratch] + [(b, False) for b in scratch] + [(b, True) for b in outputs]
            )
            hints += [Transfer(buffer, 0, executable.sizes[buffer], to_host) for buffer, to_host in order]
        self.last_output = next((h for h in reversed(hints) if h and h.to_host), None)
        for hint in hints:
            if hint is None:
                yield None
            elif hint.buffer.kind == CHUNK:
                chunk = chunk or (yield hint, None)
                bits, found = unlink(chunk, executable.links[hint.buffer.number])
                self.log.append(("chunk", bits))
                for buffer, address in found.items():
                    self.require(
                        addresses.setdefault(buffer, address) == address, "two addresses for a buffer"
                    )
                chunk = None
            elif hint.to_host:
                if hint.buffer not in produced:
                    produced[hint.buffer] = self.answer(self, hint.buffer, executable.sizes[hint.buffer])
                self.outgoing = produced[hint.buffer][hint.offset : hint.offset + hint.size]
                yield hint, addresses.get(hint.buffer, 0) + hint.offset
            else:
                data = yield hint, addresses.get(hint.buffer, 0) + hint.offset
                self.log.append(("data", label(hint.buffer), hint.offset, data))
                if hint.buffer.kind == INPUT:
                    whole = self.inputs.setdefault(hint.buffer, bytearray(executable.sizes[hint.buffer]))
                    whole[hint.offset : hint.offset + hint.size] = data
        if executable is package.caching:
            self.cached.add(package)
            self.cachings += 1
        else:
            self.runs += 1
        return True

    def logged(self, kind):
        return [entry[1:] for entry in self.log if entry[0] == kind]
