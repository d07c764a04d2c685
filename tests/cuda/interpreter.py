"""Running PTX in NumPy, with all of a grid's threads side by side, as NVIDIA's PTX manual defines it.

It knows only what LLVM writes for atoll's kernels, and is stricter than a GPU: every access must be aligned
and inside an allocation, and nothing that kernels write may be touched before `griddepcontrol.wait`.
"""

import operator
import re

import numpy as np

_KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_TOGETHER = ("bar", "barrier", "shfl", "mma")
_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(a.dtype),
}


def _type(name):
    return np.dtype(bool) if name == "pred" else np.dtype(f"{_KINDS[name[0]]}{int(name[1:]) // 8}")


def _wider(dtype):
    return np.dtype(object) if dtype.itemsize == 8 else np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _bytes(words, signed):
    return np.stack(words, -1).astype(np.uint32).view(np.int8 if signed else np.uint8).astype(np.int32)


class Function:
    def __init__(self, ptx, name):
        head, body = re.search(rf"\.entry {name}\((.*?)\n\{{\n(.*?)\n\}}", ptx, re.S).groups()
        self.parameters = re.findall(rf"{name}_param_\d+", head)
        self.most_threads = int(re.search(r"\.maxntid (\d+)", head)[1])
        self.overlaps = "griddepcontrol" in body
        self.shared, self.shared_bytes, self.labels, self.code = {}, 0, {}, []
        for statement in re.sub(r"//.*", "", body).split(";")[:-1]:
            *labels, statement = re.split(r"(\$\w+):", statement)
            self.labels.update(dict.fromkeys(labels[1::2], len(self.code)))
            guard, opcode, rest = re.match(r"[\s{}]*(?:@(\S+))?\s*(\S+)\s*(.*)", statement, re.S).groups()
            if opcode == ".shared":
                symbol, size = re.search(r"(\S+)\[(\d+)\]", rest).groups()
                self.shared[symbol], self.shared_bytes = self.shared_bytes, self.shared_bytes + int(size)
            elif not opcode.startswith("."):
                operands = re.findall(r"\{.*?\}|[^,\s]+", rest)
                lists = [re.findall(r"[^{},\s]+", each) if each[0] == "{" else each for each in operands]
                self.code.append((guard, opcode.split("."), lists))


class Launch:
    def __init__(self, function, blocks, threads, arguments, memory):
        assert (
            0 < threads <= function.most_threads and threads % 32 == 0 and function.shared_bytes <= 48 << 10
        )
        self.function, self.memory, self.count = function, memory, blocks * threads
        self.arguments = dict(zip(function.parameters, arguments, strict=True))
        block, thread = np.divmod(np.arange(self.count, dtype=np.uint64), np.uint64(threads))
        self.registers = {"%ctaid.x": block, "%tid.x": thread}
        self.shared = np.full(blocks * function.shared_bytes, 0xFF, np.uint8)
        self.waited = not function.overlaps

    def run(self):
        """The threads that are furthest behind go first, and all meet where any work together."""
        code, waiting = self.function.code, {0: np.arange(self.count)}
        while waiting:
            place = min(waiting, key=lambda place: (code[place][1][0] in _TOGETHER, place))
            threads = np.sort(waiting.pop(place))
            while True:
                guard, (name, *modes), operands = code[place]
                self.active = slice(None) if threads.size == self.count else threads
                assert name not in _TOGETHER or threads.size == self.count, "some threads miss a meeting"
                place += 1
                if name == "ret":
                    assert self.waited, "the next kernel could pass the one before this"
                    break
                if name == "bra":
                    taken = np.ones(threads.size, bool) if guard is None else self.get(guard, _type("pred"))
                    for target, some in (self.function.labels[operands[0]], taken), (place, ~taken):
                        if some.any():
                            waiting[target] = np.concatenate(
                                [waiting.get(target, threads[:0]), threads[some]]
                            )
                    break
                assert guard is None
                self.size = threads.size
                with np.errstate(all="ignore"):
                    self.execute(name, modes, *operands)
                if waiting and (place in waiting or code[place][1][0] in _TOGETHER):
                    waiting[place] = np.concatenate([waiting.get(place, threads[:0]), threads])
                    break

    def get(self, operand, dtype):
        if operand[0] == "!":
            return ~self.get(operand[1:], dtype)
        if operand in self.registers:
            bits = self.registers[operand][self.active]
        elif operand[0] == "%":  # LLVM's undefined value.
            bits = np.full(self.size, 0xBADBADBADBAD, np.uint64)
        else:
            number = self.function.shared.get(operand)
            if number is None:
                number = int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)
            bits = np.full(self.size, number % 2**64, np.uint64)
        return bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, register, values):
        if register not in self.registers:
            self.registers[register] = np.zeros(self.count, np.uint64)
        bits = values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values
        self.registers[register][self.active] = bits.astype(np.uint64)

    def execute(self, name, modes, *operands):
        types = [_type(mode) for mode in modes if re.fullmatch(r"[busf]\d+|pred", mode)]
        if special := getattr(self, f"_{name}", None):
            return special(modes, types, *operands)
        [dtype], (target, *sources) = types, operands
        if dtype.kind == "f" and name in ("add", "sub", "mul", "div", "sqrt", "rcp", "fma"):
            assert modes[:-1] == ["rn"], "the driver would be free to round otherwise"
        values = [self.get(source, dtype) for source in sources]
        if name in ("mul", "mad") and modes[0] in ("wide", "hi"):
            result = values[0].astype(_wider(dtype)) * values[1].astype(_wider(dtype))
            result = (result >> 8 * dtype.itemsize).astype(dtype) if modes[0] == "hi" else result
        elif name in ("mul", "mad"):
            result = values[0] * values[1]
        elif name == "div":
            result = np.divide(*values) if dtype.kind == "f" else (values[0] - np.fmod(*values)) // values[1]
        else:
            result = _PLAIN[name](*values)
        self.put(target, result + self.get(sources[2], result.dtype) if name == "mad" else result)

    def _places(self, modes, dtype, address, count, writes):
        """The elements that an access picks from, and each thread's first."""
        base, _, offset = address[1:-1].partition("+")
        addresses, nbytes = self.get(base, np.dtype(np.int64)) + int(offset or 0), count * dtype.itemsize
        assert not (addresses % nbytes).any(), "misaligned address"
        if "shared" in modes:
            size = self.function.shared_bytes
            assert addresses.min() >= 0 and addresses.max() + nbytes <= size, "outside shared memory"
            starts = self.get("%ctaid.x", np.dtype(np.int64)) * size + addresses
            return self.shared.view(dtype), starts // dtype.itemsize
        assert "nc" not in modes, "that cache may be stale while kernels overlap"
        starts = self.memory.reach(addresses, nbytes, writes, self.waited)
        return self.memory.bytes.view(dtype), starts // dtype.itemsize

    def _ld(self, modes, types, targets, address):
        if "param" in modes:
            return self.put(targets, np.full(self.size, self.arguments[address[1:-1]], np.uint64))
        targets = targets if isinstance(targets, list) else [targets]
        elements, starts = self._places(modes, types[0], address, len(targets), False)
        for place, target in enumerate(targets):
            self.put(target, elements[starts + place])

    def _st(self, modes, types, address, sources):
        sources = sources if isinstance(sources, list) else [sources]
        elements, starts = self._places(modes, types[0], address, len(sources), True)
        for place, source in enumerate(sources):
            elements[starts + place] = self.get(source, types[0])

    def _mov(self, modes, types, target, source):
        if isinstance(source, list):
            part = np.dtype(f"u{types[0].itemsize // len(source)}")
            self.put(target, np.stack([self.get(each, part) for each in source], 1).view(types[0])[:, 0])
        elif isinstance(target, list):
            parts = self.get(source, types[0]).view(f"u{types[0].itemsize // len(target)}")
            for place, each in enumerate(target):
                self.put(each, parts[place :: len(target)])
        else:
            self.put(target, self.get(source, types[0]))

    def _cvta(self, modes, types, target, source):
        assert "global" in modes
        self._mov(modes, types, target, source)

    def _cvt(self, modes, types, target, source):
        (wanted, given), rounding = types, _ROUNDINGS.get(modes[0], np.asarray)
        values = rounding(self.get(source, given))
        if given.kind == "f" and wanted.kind != "f":
            values = np.clip(
                np.nan_to_num(values).astype(np.longdouble),
                *map(np.longdouble, (np.iinfo(wanted).min, np.iinfo(wanted).max)),
            )
        self.put(target, values.astype(wanted))

    def _setp(self, modes, types, target, *sources):
        a, b = (self.get(source, types[0]) for source in sources)
        unordered = (a != a) | (b != b)
        if modes[0] in ("nan", "num"):
            return self.put(target, unordered == (modes[0] == "nan"))
        self.put(target, np.where(unordered, modes[0].endswith("u"), _COMPARISONS[modes[0][:2]](a, b)))

    def _selp(self, modes, types, target, a, b, condition):
        self.put(
            target, np.where(self.get(condition, _type("pred")), self.get(a, types[0]), self.get(b, types[0]))
        )

    def _shl(self, modes, types, target, source, count):
        self.put(
            target,
            self.get(source, types[0]) << np.minimum(self.get(count, _type("u32")), 64).astype(types[0]),
        )

    def _shr(self, modes, types, target, source, count):
        self.put(
            target,
            self.get(source, types[0]) >> np.minimum(self.get(count, _type("u32")), 64).astype(types[0]),
        )

    def _bfe(self, modes, types, target, source, start, length):
        spare = 8 * types[0].itemsize - int(length)
        self.put(target, self.get(source, types[0]) << spare - int(start) >> spare)

    def _prmt(self, modes, types, target, low, high, selector):
        assert modes == ["b32"]
        held = _bytes([self.get(each, types[0]) for each in (low, high)], signed=True)
        nibbles = self.get(selector, types[0])[:, None].astype(np.int64) >> [0, 4, 8, 12] & 15
        picked = np.take_along_axis(held, nibbles & 7, 1)
        self.put(target, np.where(nibbles & 8, picked >> 7, picked).astype(np.uint8).view(np.uint32)[:, 0])

    def _dp4a(self, modes, types, target, *sources):
        a, b = (
            _bytes([self.get(each, dtype)], dtype.kind == "i")
            for each, dtype in zip(sources, types, strict=False)
        )
        self.put(target, (a * b).sum(1, np.int32) + self.get(sources[2], _type("s32")))

    def _shfl(self, modes, types, target, source, distance, last, members):
        assert modes[:2] == ["sync", "bfly"] and (last, members) == ("31", "-1")
        self.put(target, self.get(source, types[0])[np.arange(self.count) ^ int(distance)])

    def _mma(self, modes, types, targets, rows, columns, sums):
        """Thread 4 g + t holds row g or g + 8 of A and column g of B, from depth 4 t or 4 t + 16."""
        halves = {"m16n8k32": 2, "m8n8k16": 1}[modes[2]]
        a, b = (
            _bytes([self.get(each, _type("u32")) for each in words], dtype.kind == "i")
            for words, dtype in ((rows, types[1]), (columns, types[2]))
        )
        products = np.einsum(
            "wgtkhb,wntkb->wgnh", a.reshape(-1, 8, 4, halves, halves, 4), b.reshape(-1, 8, 4, halves, 4)
        )
        # It holds the sums of those rows in columns 2 t and 2 t + 1.
        held = products.reshape(self.count, 2, halves).swapaxes(1, 2).reshape(self.count, -1)
        results = [held[:, place] + self.get(each, _type("s32")) for place, each in enumerate(sums)]
        for target, result in zip(targets, results, strict=True):
            self.put(target, result)

    def _bar(self, modes, types, number):
        """All threads are here already."""

    def _griddepcontrol(self, modes, types):
        self.waited |= modes == ["wait"]
