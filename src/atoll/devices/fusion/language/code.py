"""One function being written: its constants, loops, branches and calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from atoll.devices.fusion.language import ir
from atoll.devices.fusion.language.values import I64, Index, Pointer, Value, ir_constant, ir_type, ir_vector

_SHORT_LOOP = 2_000  # Instructions in all of its turns.


@dataclass
class Loop:
    """The body reads `values` and sets them for the next turn. After the loop they are the last turn's."""

    index: Any
    values: list[Value]


class Code:
    """A function whose parameters and result are all 64-bit words."""

    __hash__: ClassVar[Any]  # Tells mypy that the class itself can key a cache.
    aligned: ClassVar[bool] = False  # Whether memory is read faster when its alignment is stated.

    def __init__(self, module: ir.Module, name: str, parameters: int) -> None:
        self.function = self._declared(module, name, parameters)
        self.parameters = [Value(self, argument, I64) for argument in self.function.arguments]
        # If it is set, each turn of a long loop ends by giving it the number of instructions in that turn.
        self.spend: Callable[[int], None] | None = None
        self._repeated = 0  # Instructions in the later turns of short loops.

    def _declared(self, module: ir.Module, name: str, parameters: int) -> ir.Function:
        function = ir.Function(module, name, "i64", ["i64"] * parameters)
        function.attributes = "nounwind alignstack(64)"  # No spilled vector may straddle two cache lines.
        return function

    def constant(self, number: Any, dtype: np.dtype, lanes: int = 1) -> Value:
        return Value(self, ir_constant(number, dtype, lanes), dtype, lanes)

    def constants(self, numbers: Sequence[Any], dtype: np.dtype) -> Value:
        lanes = [ir_constant(number, dtype, 1) for number in numbers]
        return Value(self, ir_vector(lanes), dtype, len(lanes))

    def value(self, value: Any, dtype: np.dtype = I64) -> Value:
        if isinstance(value, Pointer):
            return value.address()
        return value if isinstance(value, Value) else self.constant(value, dtype)

    def alike(self, *values: Any) -> list[Value]:
        """Values of one type and length, from values and numbers."""
        known = [value for value in values if isinstance(value, Value)]
        dtype, lanes = known[0].dtype, max(value.lanes for value in known)
        assert all(value.dtype == dtype for value in known), [value.dtype for value in known]
        return [v.splat(lanes) if isinstance(v, Value) else self.constant(v, dtype, lanes) for v in values]

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        a, b = self.alike(a, b)
        lanes = max(condition.lanes, a.lanes)
        a, b = a.splat(lanes), b.splat(lanes)
        return a.computed(f"select {condition.ir}, {a.ir}, {b.ir}")

    def join(self, values: Sequence[Value]) -> Value:
        """Vectors end to end."""
        if len(values) == 1:
            return values[0]
        half = (len(values) + 1) // 2
        a, b = self.join(values[:half]), self.join(values[half:])
        lanes = max(a.lanes, b.lanes)
        return a.padded(lanes).shuffle([*range(a.lanes), *range(lanes, lanes + b.lanes)], b.padded(lanes))

    def gathered(self, scalars: Sequence[Value], lanes: int) -> Value:
        """A vector from scalars, with zeros after them."""
        vector = self.constant(0, scalars[0].dtype, lanes)
        for lane, scalar in enumerate(scalars):
            vector = vector.computed(f"insertelement {vector.ir}, {scalar.ir}, i64 {lane}")
        return vector

    def intrinsic(self, name: str, *arguments: Any, dtype: np.dtype | None = None, lanes: int = 0) -> Value:
        """Call one of LLVM's functions. Its result is like its first argument unless told otherwise."""
        dtype, lanes = dtype or arguments[0].dtype, lanes or arguments[0].lanes
        return Value(self, self._call_named(name, ir_type(dtype, lanes), arguments), dtype, lanes)

    def overloaded(self, name: str, *arguments: Value) -> Value:
        """Call a function that LLVM has for every type."""
        return self.intrinsic(f"{name}.{suffix(arguments[0].dtype, arguments[0].lanes)}", *arguments)

    def effect(self, name: str, *arguments: Any) -> None:
        self._call_named(name, ir.VOID, arguments)

    def _call_named(self, name: str, result: str, arguments: Sequence[Value | Pointer]) -> ir.Term:
        return self.function.call_named(result, name, [argument.ir for argument in arguments])

    def call(self, callee: Code | Value, *arguments: Any) -> Value:
        """Call a generated function, or whatever lies at an address, with words."""
        address = callee.function.address if isinstance(callee, Code) else callee.pointer().ir
        words = [self.value(each).ir for each in arguments]
        return Value(self, self.function.call("i64", address.name, words), I64)

    def address_of(self, callee: Code) -> Value:
        callee.function.linkage = "internal"  # Or the address would come from a table that a loader fills.
        return Pointer(self, callee.function.address, I64).address()

    def reserve(self, dtype: np.dtype, count: int) -> Pointer:
        """Room on the stack."""
        return Pointer(self, self.function.allocate(ir_type(dtype), count), dtype)

    def local(self, *initial: Index) -> Pointer:
        """Words on the stack."""
        pointer = self.reserve(I64, len(initial))
        for position, value in enumerate(initial):
            pointer[position] = value
        return pointer

    def hidden(self, index: Index) -> Index:
        """The same index, which LLVM cannot follow.

        Otherwise it keeps a running address for every operand in every outer loop, which is slow to compile
        and takes more registers than there are.
        """
        if not isinstance(index, Value):
            return index
        return index.like(self.function.assembly("", "=r,0", [index.ir], index.ir.type))

    def finish(self, result: Any = 0) -> None:
        self.function.end(f"ret {self.value(result).ir}")

    def when(self, condition: Value, rarely: bool = False) -> AbstractContextManager[None]:
        return self.function.when(condition.ir, rarely)

    def amended(
        self, rarely: Value, values: Sequence[Value], amend: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """The values, or if the condition holds others, whose code lies out of the way."""
        function, before = self.function, self.function.block
        with self.when(rarely, rarely=True):
            others, inside = amend(), function.block
        return self._either(values, before, others, inside)

    def _either(
        self, some: Sequence[Value], one: ir.Block, others: Sequence[Value], other: ir.Block
    ) -> list[Value]:
        """The values of whichever block led here."""
        results = [value.like(self.function.phi(value.ir, one)) for value in some]
        for result, value in zip(results, others, strict=True):
            self.function.also(result.ir, value.ir, other)
        return results

    def any(self, condition: Value) -> Value:
        """Whether it holds in some lane."""
        if condition.lanes == 1:
            return condition
        return self.intrinsic(f"llvm.vector.reduce.or.v{condition.lanes}i1", condition, lanes=1)

    @contextmanager
    def _turn(self, stop: Index | None = None, start: Index = 0, step: int = 1) -> Iterator[None]:
        """The body of a loop."""
        before = self._repeated + self.function.length
        yield
        if self.spend:
            size = self._repeated + self.function.length - before + 3
            turns = len(range(start, stop, step)) if isinstance(start, int) and isinstance(stop, int) else 0
            if 0 < turns * size <= _SHORT_LOOP:
                self._repeated += (turns - 1) * size
            else:
                self.spend(size)

    @contextmanager
    def forever(self) -> Iterator[Any]:
        """A loop with no count. It yields a function that leaves the loop if its condition holds."""
        body, after = self.function.new_block(), self.function.new_block()

        def leave(condition: Value) -> None:
            with self.when(condition):
                self.function.jump(after)

        self.function.jump(body)
        self.function.block = body
        with self._turn():
            yield leave
        self.function.jump(body)
        self.function.block = after

    @contextmanager
    def each(self, start: Index, stop: Index) -> Iterator[Value]:
        """A loop whose count is not known until the run, and may be zero."""
        with self.loop(self.value(stop), start=start, may_skip=True) as loop:
            yield loop.index

    @contextmanager
    def loop(
        self,
        stop: Index,
        carry: Sequence[Value] = (),
        start: Index = 0,
        step: int = 1,
        may_skip: bool = False,
    ) -> Iterator[Loop]:
        """A loop that hands `carry` from each turn to the next. Unless it `may_skip`, it has at least one."""
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            assert start < stop
            yield Loop(start, list(carry))
            return
        function, before = self.function, self.function.block
        body = function.new_block()
        if skipped := function.new_block() if may_skip and isinstance(stop, Value) else None:
            function.branch((self.value(start) < stop).ir, body, skipped)
        else:
            function.jump(body)
        function.block = body
        phis = [value.like(function.phi(value.ir, before)) for value in (self.value(start), *carry)]
        loop = Loop(phis[0], phis[1:])
        with self._turn(stop, start, step):
            yield loop
        following = phis[0] + step
        for phi, later in zip(phis, (following, *loop.values), strict=True):
            function.also(phi.ir, later.ir, function.block)
        after = skipped or function.new_block()
        function.branch((following < stop).ir, body, after)
        last, function.block = function.block, after
        if skipped:
            loop.values = self._either(carry, before, loop.values, last)

    @contextmanager
    def loops(
        self,
        shape: Sequence[Index],
        carry: Sequence[Value] = (),
        may_skip: bool = False,
        starts: Sequence[Index] = (),
    ) -> Iterator[Loop]:
        """Nested loops, whose `index` is a tuple. Those that have no start begin at 0."""
        if not shape:
            yield Loop((), list(carry))
            return
        with self.loop(shape[0], carry, starts[0] if starts else 0, may_skip=may_skip) as outer:
            index = self.hidden(outer.index)
            with self.loops(shape[1:], outer.values, may_skip, starts[1:]) as inner:
                whole = Loop((index, *inner.index), inner.values)
                yield whole
                inner.values = whole.values
            outer.values = inner.values
        whole.values = outer.values

    def tiles(
        self, count: int, size: int, overlap: bool = False, end: Index | None = None
    ) -> Iterator[tuple[Index, int]]:
        """Cover `count` items, yielding a tile's start and size once for each piece of code needed.

        With `overlap` the last tile moves back and repeats some work, in place of being a shorter copy.
        Tiles that start at or past `end` are left out.
        """
        size = min(size, count)
        rest = 0 if overlap else count % size
        whole = count - rest
        stop = self.where(end < whole, end, whole) if isinstance(end, Value) and whole > size else whole
        with self.loop(stop, step=size) as loop:
            yield self.within(loop.index, whole, size), size
        if rest:
            with self.when(end > whole) if isinstance(end, Value) else nullcontext():
                yield whole, rest

    def within(self, start: Value, count: int, size: int) -> Index:
        """The start of a tile, moved back if it would end past `count` items."""
        return self.hidden(self.where(start < count - size, start, count - size) if count % size else start)


def suffix(dtype: np.dtype, lanes: int) -> str:
    """How the name of an overloaded function of LLVM spells a type."""
    return f"{f'v{lanes}' if lanes > 1 else ''}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
