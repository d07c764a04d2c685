"""Values and pointers of generated code, with NumPy's types and Python's operators."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, Union

import numpy as np

from atoll.devices.fusion.language.ir import ADDRESS, VOID, Function, Term, listed

BOOL, U8, I8, I16, I32, U32, I64, U64, F16, F32, F64 = map(
    np.dtype, ("?", "u1", "i1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")
)
Index = Union[int, "Value"]


@functools.cache
def ir_type(dtype: np.dtype, lanes: int = 1) -> str:
    if lanes > 1:
        return f"<{lanes} x {ir_type(dtype)}>"
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return f"i{1 if dtype == BOOL else 8 * dtype.itemsize}"


def ir_constant(number: float, dtype: np.dtype, lanes: int) -> Term:
    return _constant(number, dtype, lanes, math.copysign(1, number))


@functools.lru_cache(maxsize=4096)
def _constant(number: float, dtype: np.dtype, lanes: int, sign: float) -> Term:
    """The two zeros are equal as keys, which is why it takes the sign."""
    if lanes > 1 and not number and sign > 0:
        return Term(ir_type(dtype, lanes), "zeroinitializer")
    if lanes > 1:
        return ir_vector([ir_constant(number, dtype, 1)] * lanes)
    if dtype.kind == "f":  # Whatever its type, it is spelt as the bits of a double.
        return Term(ir_type(dtype), f"0x{struct.pack('>d', float(dtype.type(number))).hex()}")
    return Term(ir_type(dtype), str(int(number)))


def ir_vector(lanes: Sequence[Term]) -> Term:
    return Term(f"<{len(lanes)} x {lanes[0].type}>", f"<{listed(lanes)}>")


@functools.cache
def _mask(indices: tuple[int, ...]) -> str:
    if not any(indices):
        return str(ir_constant(0, I32, len(indices)))
    return str(ir_vector([ir_constant(index, I32, 1) for index in indices]))


@functools.cache
def _whole_words(indices: tuple[int, ...], unit: int) -> tuple[int, ...]:
    """The same picks in units of so many lanes, or nothing if they split any."""
    words = tuple(index // unit for index in indices[::unit])
    return words if indices == tuple(word * unit + lane for word in words for lane in range(unit)) else ()


def _paired(a: Value, b: object) -> tuple[Value, Value]:
    """As `Code.alike`, and quick in the usual cases."""
    if isinstance(b, int | float):
        return a, a.code.constant(b, a.dtype, a.lanes)
    if isinstance(b, Value) and b.lanes == a.lanes and b.dtype is a.dtype:
        return a, b
    a, b = a.code.alike(a, b)
    return a, b


def _arithmetic(floating: str, signed: str, unsigned: str = "", identity: int | None = None) -> Any:
    names = {"f": floating, "i": signed, "b": signed, "u": unsigned or signed}

    def apply(a: Value, b: object, swap: bool = False) -> Value:
        kind = a.dtype.kind
        if kind != "f" and not swap and isinstance(b, int) and b == identity:
            return a
        a, b = _paired(a, b)
        x, y = (b.ir, a.ir) if swap else (a.ir, b.ir)
        result = a.code.function.compute(x.type, f"{names[kind]} {x.type} {x.name}, {y.name}")
        return Value(a.code, result, a.dtype, a.lanes)

    return apply


def _reflected(apply: Callable[..., Value]) -> Any:
    return lambda a, b: apply(a, b, True)


def _comparison(name: str) -> Any:
    ordering = name not in ("eq", "ne")
    signed, unsigned = f"icmp {'s' * ordering}{name}", f"icmp {'u' * ordering}{name}"
    names = {"f": "fcmp une" if name == "ne" else f"fcmp o{name}", "i": signed, "u": unsigned, "b": unsigned}

    def compare(a: Value, b: object) -> Value:
        a, b = _paired(a, b)
        result = a.code.function.compute(ir_type(BOOL, a.lanes), f"{names[a.dtype.kind]} {a.ir}, {b.ir.name}")
        return Value(a.code, result, BOOL, a.lanes)

    return compare


class Owner(Protocol):
    """What a value needs of the `Code` that it belongs to."""

    aligned: ClassVar[bool]
    function: Function

    def constant(self, number: float, dtype: np.dtype, lanes: int = 1) -> Value: ...
    def value(self, value: object, dtype: np.dtype = I64) -> Value: ...
    def alike(self, *values: object) -> list[Value]: ...


class Value:
    """A scalar (one lane) or a vector. Beside a vector, a scalar or a number fills every lane."""

    __slots__ = ("code", "dtype", "ir", "lanes")
    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to these operators.

    def __init__(self, code: Owner, value: Term, dtype: np.dtype, lanes: int = 1) -> None:
        self.code, self.ir, self.dtype, self.lanes = code, value, dtype, lanes

    def like(self, value: Term) -> Value:
        return Value(self.code, value, self.dtype, self.lanes)

    def computed(self, instruction: str) -> Value:
        """The result of an instruction, which is of this one's type."""
        return self.like(self.code.function.compute(self.ir.type, instruction))

    __add__ = __radd__ = _arithmetic("fadd", "add", identity=0)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", identity=1)
    __sub__ = _arithmetic("fsub", "sub", identity=0)
    __truediv__ = _arithmetic("fdiv", "sdiv", "udiv", identity=1)  # Integers truncate.
    __mod__ = _arithmetic("", "srem", "urem")
    __and__ = __rand__ = _arithmetic("", "and")
    __or__ = __ror__ = _arithmetic("", "or")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl", identity=0)
    __rshift__ = _arithmetic("", "ashr", "lshr", identity=0)
    __rsub__, __rtruediv__ = _reflected(__sub__), _reflected(__truediv__)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_comparison, ("eq", "ne"))

    def __neg__(self) -> Value:
        return self.computed(f"fneg {self.ir}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known until the run; use `when` or `where`")

    def to(self, dtype: np.dtype) -> Value:
        """Convert each lane, as C does. A float must be in the integer's range."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        have, want = self.dtype, dtype
        if have.kind == "f":
            wider = "fpext" if want.itemsize > have.itemsize else "fptrunc"
            name = {"f": wider, "i": "fptosi", "u": "fptoui"}[want.kind]
        elif want.kind == "f":
            name = "sitofp" if have.kind == "i" else "uitofp"
        elif want.itemsize > have.itemsize or have == BOOL:
            name = "sext" if have.kind == "i" else "zext"
        else:
            name = "trunc"
        result = self.code.function.convert(name, self.ir, ir_type(dtype, self.lanes))
        return Value(self.code, result, dtype, self.lanes)

    def view(self, dtype: np.dtype) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        result = self.code.function.convert("bitcast", self.ir, ir_type(dtype, lanes))
        return Value(self.code, result, dtype, lanes)

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes of this vector, followed by those of `other`."""
        function, indices = self.code.function, tuple(indices)
        if other is None and len(indices) == self.lanes and indices == tuple(range(self.lanes)):
            return self
        unit = 4 // self.dtype.itemsize if self.dtype != BOOL else 0
        if unit > 1 and self.lanes % unit == 0 and (words := _whole_words(indices, unit)):
            # Arm has no register for four bytes as such, and would move them one by one.
            return self.view(I32).shuffle(words, None if other is None else other.view(I32)).view(self.dtype)
        if len(indices) == 1:
            source = other if other is not None and indices[0] >= self.lanes else self
            if source.lanes == 1:
                return source
            lane = f"extractelement {source.ir}, i32 {indices[0] % self.lanes}"
            return Value(self.code, function.compute(ir_type(self.dtype), lane), self.dtype)
        first = self._vector()
        second = f"{first.type} undef" if other is None else other._vector()
        picked = f"shufflevector {first}, {second}, {_mask(indices)}"
        result = function.compute(ir_type(self.dtype, len(indices)), picked)
        return Value(self.code, result, self.dtype, len(indices))

    def _vector(self) -> Term:
        if self.lanes > 1:
            return self.ir
        return self.code.function.convert("bitcast", self.ir, f"<1 x {self.ir.type}>")

    def part(self, start: int, count: int) -> Value:
        return self.shuffle(range(start, start + count))

    def parts(self, lanes: int) -> list[Value]:
        return [self.part(start, lanes) for start in range(0, self.lanes, lanes)]

    def padded(self, lanes: int) -> Value:
        """Longer, with zeros after."""
        if lanes == self.lanes:
            return self
        zeros = self.code.constant(0, self.dtype, self.lanes)
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], zeros)

    def splat(self, lanes: int) -> Value:
        return self if lanes == self.lanes else self.shuffle([0] * lanes)

    def pointer(self, dtype: np.dtype = I64) -> Pointer:
        """This integer as an address."""
        return Pointer(self.code, self.code.function.convert("inttoptr", self.ir, ADDRESS), dtype)


class Pointer:
    """An address of elements. Constant offsets are kept aside, to end up inside the instructions."""

    __slots__ = ("base", "code", "dtype", "offset")

    def __init__(self, code: Owner, base: Term, dtype: np.dtype, offset: int = 0) -> None:
        self.code, self.base, self.dtype, self.offset = code, base, dtype, offset

    def __add__(self, elements: Index) -> Pointer:
        if not isinstance(elements, Value):
            return Pointer(self.code, self.base, self.dtype, self.offset + elements * self.dtype.itemsize)
        step = f"getelementptr i{8 * self.dtype.itemsize}, {self.base}, {elements.to(I64).ir}"
        base = self.code.function.compute(ADDRESS, step)
        return Pointer(self.code, base, self.dtype, self.offset)

    def at(self, position: Sequence[Index], strides: Sequence[int]) -> Pointer:
        pointer = self
        for index, stride in zip(position, strides, strict=False):
            if stride:
                pointer += index * stride
        return pointer

    def view(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.code, self.base, dtype, self.offset)

    @property
    def ir(self) -> Term:
        if not self.offset:
            return self.base
        return self.code.function.compute(ADDRESS, f"getelementptr i8, {self.base}, i64 {self.offset}")

    def address(self) -> Value:
        return Value(self.code, self.code.function.convert("ptrtoint", self.ir, "i64"), I64)

    def _alignment(self, known: int) -> int:
        """Unless it is known, it is that of one element."""
        return (known or self.dtype.itemsize) if self.code.aligned else 1

    def load(self, lanes: int = 1, alignment: int = 0) -> Value:
        kind = ir_type(self.dtype, lanes)
        load = f"load {kind}, ptr {self.ir.name}, align {self._alignment(alignment)}"
        return Value(self.code, self.code.function.compute(kind, load), self.dtype, lanes)

    def store(self, value: Value, alignment: int = 0) -> None:
        assert value.dtype.itemsize == self.dtype.itemsize, (value.dtype, self.dtype)
        self.code.function.compute(VOID, f"store {value.ir}, {self.ir}, align {self._alignment(alignment)}")

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Index) -> None:
        (self + index).store(self.code.value(value, self.dtype))

    def read(self) -> Value:
        """Load what another thread writes."""
        kind = ir_type(self.dtype)
        load = f"load atomic {kind}, {self.ir} seq_cst, align {self.dtype.itemsize}"
        return Value(self.code, self.code.function.compute(kind, load), self.dtype)

    def update(self, operation: str, value: Index) -> Value:
        """Atomically "add" or "xchg", and give what was there."""
        operand = self.code.value(value, self.dtype)
        return operand.computed(f"atomicrmw {operation} {self.ir}, {operand.ir} seq_cst")

    def swap(self, expected: Index, value: Index) -> Value:
        """Atomically store `value` if `expected` is there, and give whether it was."""
        old, new = (self.code.value(each, self.dtype).ir for each in (expected, value))
        compute = self.code.function.compute
        result = compute(f"{{{old.type}, i1}}", f"cmpxchg {self.ir}, {old}, {new} seq_cst seq_cst")
        return Value(self.code, compute("i1", f"extractvalue {result}, 1"), BOOL)
