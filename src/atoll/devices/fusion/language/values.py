"""Values and pointers of generated code, with NumPy's types and Python's operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, Union

import numpy as np
from llvmlite import ir

BOOL, U8, I8, I16, I32, U32, I64, U64, F16, F32, F64 = map(
    np.dtype, ("?", "u1", "i1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")
)
ADDRESS = ir.PointerType()
Index = Union[int, "Value"]


@functools.cache
def ir_type(dtype: np.dtype, lanes: int = 1) -> ir.Type:
    if lanes > 1:
        return ir.VectorType(ir_type(dtype), lanes)
    if dtype.kind == "f":
        return {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    return ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)


def ir_constant(number: Any, dtype: np.dtype, lanes: int) -> ir.Constant:
    return _constant(number, dtype, lanes, math.copysign(1, number))


@functools.lru_cache(maxsize=4096)
def _constant(number: float, dtype: np.dtype, lanes: int, sign: float) -> ir.Constant:
    """The two zeros are equal as keys, which is why it takes the sign."""
    if lanes > 1:
        return ir.Constant(ir_type(dtype, lanes), [ir_constant(number, dtype, 1)] * lanes)
    return ir.Constant(ir_type(dtype), float(dtype.type(number)) if dtype.kind == "f" else int(number))


@functools.cache
def _mask(indices: tuple[int, ...]) -> ir.Constant:
    return ir.Constant(ir.VectorType(ir_type(I32), len(indices)), [ir_constant(i, I32, 1) for i in indices])


@functools.cache
def _whole_words(indices: tuple[int, ...], unit: int) -> tuple[int, ...]:
    """The same picks in units of so many lanes, or nothing if they split any."""
    words = tuple(index // unit for index in indices[::unit])
    return words if indices == tuple(word * unit + lane for word in words for lane in range(unit)) else ()


def _arithmetic(floating: str, signed: str, unsigned: str = "", identity: int | None = None) -> Any:
    def apply(a: Value, b: Any, swap: bool = False) -> Value:
        if a.dtype.kind != "f" and not swap and isinstance(b, int) and b == identity:
            return a
        a, b = a.code.alike(*((b, a) if swap else (a, b)))
        name = floating if a.dtype.kind == "f" else unsigned if unsigned and a.dtype.kind == "u" else signed
        return a.like(getattr(a.code.builder, name)(a.ir, b.ir))

    return apply


def _reflected(apply: Callable[..., Value]) -> Any:
    return lambda a, b: apply(a, b, True)


def _comparison(symbol: str) -> Any:
    def compare(a: Value, b: Any) -> Value:
        a, b = a.code.alike(a, b)
        builder = a.code.builder
        if a.dtype.kind == "f":
            emit = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            emit = builder.icmp_signed if a.dtype.kind == "i" else builder.icmp_unsigned
        return Value(a.code, emit(symbol, a.ir, b.ir), BOOL, a.lanes)

    return compare


class Owner(Protocol):
    """What a value needs of the `Code` that it belongs to."""

    aligned: ClassVar[bool]
    builder: ir.IRBuilder

    def constant(self, number: float, dtype: np.dtype, lanes: int = 1) -> Value: ...
    def value(self, value: object, dtype: np.dtype = I64) -> Value: ...
    def alike(self, *values: object) -> list[Value]: ...


class Value:
    """A scalar (one lane) or a vector. Beside a vector, a scalar or a number fills every lane."""

    __slots__ = ("code", "dtype", "ir", "lanes")
    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to these operators.

    def __init__(self, code: Owner, value: ir.Value, dtype: np.dtype, lanes: int = 1) -> None:
        self.code, self.ir, self.dtype, self.lanes = code, value, dtype, lanes

    def like(self, value: ir.Value) -> Value:
        return Value(self.code, value, self.dtype, self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add", identity=0)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", identity=1)
    __sub__ = _arithmetic("fsub", "sub", identity=0)
    __truediv__ = _arithmetic("fdiv", "sdiv", "udiv", identity=1)  # Integers truncate.
    __mod__ = _arithmetic("", "srem", "urem")
    __and__ = __rand__ = _arithmetic("", "and_")
    __or__ = __ror__ = _arithmetic("", "or_")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl", identity=0)
    __rshift__ = _arithmetic("", "ashr", "lshr", identity=0)
    __rsub__, __rtruediv__ = _reflected(__sub__), _reflected(__truediv__)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> Value:
        return self.like(self.code.builder.fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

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
        result = getattr(self.code.builder, name)(self.ir, ir_type(dtype, self.lanes))
        return Value(self.code, result, dtype, self.lanes)

    def view(self, dtype: np.dtype) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(self.code, self.code.builder.bitcast(self.ir, ir_type(dtype, lanes)), dtype, lanes)

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes of this vector, followed by those of `other`."""
        builder = self.code.builder
        if other is None and list(indices) == list(range(self.lanes)):
            return self
        unit = 4 // self.dtype.itemsize if self.dtype != BOOL else 0
        if unit > 1 and self.lanes % unit == 0 and (words := _whole_words(tuple(indices), unit)):
            # Arm has no register for four bytes as such, and would move them one by one.
            return self.view(I32).shuffle(words, None if other is None else other.view(I32)).view(self.dtype)
        if len(indices) == 1:
            source = other if other is not None and indices[0] >= self.lanes else self
            if source.lanes == 1:
                return source
            lane = ir_constant(indices[0] % self.lanes, I32, 1)
            return Value(self.code, builder.extract_element(source.ir, lane), self.dtype)
        first = self._vector()
        second = ir.Constant(first.type, ir.Undefined) if other is None else other._vector()
        result = builder.shuffle_vector(first, second, _mask(tuple(indices)))
        return Value(self.code, result, self.dtype, len(indices))

    def _vector(self) -> ir.Value:
        if self.lanes > 1:
            return self.ir
        return self.code.builder.bitcast(self.ir, ir.VectorType(self.ir.type, 1))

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
        return Pointer(self.code, self.code.builder.inttoptr(self.ir, ADDRESS), dtype)


class Pointer:
    """An address of elements. Constant offsets are kept aside, to end up inside the instructions."""

    __slots__ = ("base", "code", "dtype", "offset")

    def __init__(self, code: Owner, base: ir.Value, dtype: np.dtype, offset: int = 0) -> None:
        self.code, self.base, self.dtype, self.offset = code, base, dtype, offset

    def __add__(self, elements: Index) -> Pointer:
        if not isinstance(elements, Value):
            return Pointer(self.code, self.base, self.dtype, self.offset + elements * self.dtype.itemsize)
        element = ir.IntType(8 * self.dtype.itemsize)
        base = self.code.builder.gep(self.base, [elements.to(I64).ir], source_etype=element)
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
    def ir(self) -> ir.Value:
        if not self.offset:
            return self.base
        return self.code.builder.gep(self.base, [ir_constant(self.offset, I64, 1)], source_etype=ir_type(U8))

    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.ir, ir_type(I64)), I64)

    def _alignment(self, known: int) -> int:
        """Unless it is known, it is that of one element."""
        return (known or self.dtype.itemsize) if self.code.aligned else 1

    def load(self, lanes: int = 1, alignment: int = 0) -> Value:
        loaded = self.code.builder.load(
            self.ir, align=self._alignment(alignment), typ=ir_type(self.dtype, lanes)
        )
        return Value(self.code, loaded, self.dtype, lanes)

    def store(self, value: Value, alignment: int = 0) -> None:
        assert value.dtype.itemsize == self.dtype.itemsize, (value.dtype, self.dtype)
        self.code.builder.store(value.ir, self.ir, align=self._alignment(alignment))

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Index) -> None:
        (self + index).store(self.code.value(value, self.dtype))

    def read(self) -> Value:
        """Load what another thread writes."""
        size, element = self.dtype.itemsize, ir_type(self.dtype)
        return Value(
            self.code, self.code.builder.load_atomic(self.ir, "seq_cst", size, typ=element), self.dtype
        )

    def update(self, operation: str, value: Index) -> Value:
        """Atomically "add" or "xchg", and give what was there."""
        operand = self.code.value(value, self.dtype)
        return operand.like(self.code.builder.atomic_rmw(operation, self.ir, operand.ir, "seq_cst"))

    def swap(self, expected: Index, value: Index) -> Value:
        """Atomically store `value` if `expected` is there, and give whether it was."""
        old, new = (self.code.value(each, self.dtype).ir for each in (expected, value))
        result = self.code.builder.cmpxchg(self.ir, old, new, "seq_cst")
        return Value(self.code, self.code.builder.extract_value(result, 1), BOOL)
