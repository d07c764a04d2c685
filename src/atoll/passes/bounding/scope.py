"""Growing one graph of fixed shapes that stands for a graph of varying ones."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from atoll.errors import ModelError
from atoll.graph import Node, Quantization, Tensor
from atoll.graph.graph import live
from atoll.graph.limits import MAX_CAPACITY
from atoll.graph.sizes import Size, as_size, product
from atoll.graph.tensor import Extent, Filling
from atoll.operators import arithmetic, lookup, require
from atoll.operators.moves import Move
from atoll.passes.bounding.padded import Factors, Padded
from atoll.passes.bounding.symbols import Symbols
from atoll.passes.levels import is_paired
from atoll.passes.rewrites import REWRITES
from atoll.passes.simplifier import Budget, Simplifier, blank

USUAL_ROOM = 64  # The first capacity of a size from the data.
_EARLY = 1 << 16  # Elements that may be made long before they are used.
LARGEST = 2**31 - 1
_OPERATORS = {"+": "ADD", "*": "MUL", "//": "FLOOR_DIV", "min": "MINIMUM", "max": "MAXIMUM"}


class Untaught(Exception):
    """No rule covers a node while these symbols vary. With none given, they are those of its inputs."""

    def __init__(self, *sizes: Size) -> None:
        self.symbols = frozenset[int]().union(*(size.symbols for size in sizes))
        self.where = ""


class _Watched(Simplifier):
    """It notes every tensor that it hands out, since merged nodes may share one that they see differently."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget, REWRITES)
        self.handed: list[Tensor] = []

    def _add_inferred(self, node: Node) -> list[Tensor]:
        results = super()._add_inferred(node)
        self.handed += results
        return results


class Scope:
    def __init__(self, shared: Symbols, own: int | None = None) -> None:
        """In a subgraph, the symbols from `own` on may differ from turn to turn, so it checks them itself."""
        self.shared, self.simplifier, self._own = shared, _Watched(shared.budget), own
        self.values: dict[int, Tensor] = {}  # Of each symbol, within its capacity.
        self.needed: dict[int, Tensor] = {}  # For each symbol from the data, what its capacity should be.
        self.checks: list[Tensor] = []  # The graph is right if all are true.
        self.known: dict[Tensor, np.ndarray] = {}  # The values of small tensors, as sizes.
        self.makers: dict[Tensor, Node] = {}
        self.appended: dict[Tensor, tuple[Tensor, Tensor, int]] = {}  # What is two tensors along an axis.
        self.origins: tuple[int, ...] = ()
        self._scalars: dict[Size, Tensor] = {}
        self._extents: dict[Tensor, tuple[Extent, ...]] = {}

    @property
    def inner(self) -> bool:
        return self._own is not None

    # Sizes.

    def new_symbol(self, usual: int = USUAL_ROOM, most: int = MAX_CAPACITY, least: int = 1) -> Size:
        return self.shared.new(usual, most, least)

    def from_data(self, value: Tensor, usual: int) -> Size:
        """An integer of the graph as a size. It is presumed not to be negative."""
        if not self.shared.wary:
            self.shared.presumed = True
            return self.bind(self.new_symbol(usual), value)
        above = self.op("MAXIMUM", value := self.clamped(self.cast(value, np.int64), -LARGEST, LARGEST), 0)
        below = self.op("SUB", above, value)
        return self.bind(self.new_symbol(usual), above) - self.bind(self.new_symbol(usual), below)

    def bind(self, symbol: Size, value: Tensor) -> Size:
        """Have an integer of the graph be a symbol's value. Where it does not fit, the run is repeated."""
        [number], value = symbol.symbols, self.op("RESHAPE", value, np.zeros(0, np.int32))
        if value.dtype != np.int32:
            value = self.cast(self.clamped(self.cast(value, np.int64), -1, LARGEST), np.int32)
        self.needed[number], self.values[number] = value, self.clamped(value, 0, symbol.full)
        if self.inner:
            self.checks.append(self.op("GREATER_EQUAL", value, 0, dtype=np.bool_))
        return symbol

    def at_least(self, size: Size, least: Size | int = 0) -> None:
        """Rely on this. A run in which it does not hold goes to a program for its exact shapes."""
        low, high = (margin := size - least).bounds
        if high < 0:
            self.shared.widen_for(margin)
        require(high >= 0, f"{size} is less than {least}")
        if low >= 0:
            return
        if self._own is not None and max(margin.symbols) >= self._own:
            self.checks.append(self.op("GREATER_EQUAL", self.scalar(margin), 0, dtype=np.bool_))
        else:
            self.shared.guards[margin] = None

    def presumes(self, *margins: Size) -> bool:
        """Whether a rule that also has a slower way may rely on none of these being negative."""
        doubts = [each for each in margins if each.bounds[0] < 0 and self.shared.of_data(each)]
        if (doubts and self.shared.wary) or any(each.bounds[1] < 0 for each in margins):
            return False
        for margin in margins:
            self.at_least(margin)
        self.checks += [self.op("GREATER_EQUAL", self.scalar(each), 0, dtype=np.bool_) for each in doubts]
        self.shared.presumed |= bool(doubts)
        return True

    def fits(self, needed: Mapping[int, Tensor]) -> list[Tensor]:
        """Whether each of these symbols has the room that it needs."""
        capacities = self.shared.capacities
        return [self.op("LESS_EQUAL", value, capacities[n], dtype=np.bool_) for n, value in needed.items()]

    def equal(self, a: Size, b: Size | int) -> None:
        self.at_least(a, b)
        self.at_least(as_size(b), a)

    def scalar(self, size: Size | int) -> Tensor:
        """A size as an int32 of the graph."""
        size = as_size(size)
        if size not in self._scalars:
            if max(map(abs, size.bounds)) > LARGEST:
                raise Untaught(size)
            self._scalars[size] = size.computed(self.constant, self.values.__getitem__, self._applied)
        return self._scalars[size]

    def _applied(self, operation: str, a: Tensor, b: Tensor) -> Tensor:
        return self.op(_OPERATORS[operation], a, self.op("MAXIMUM", b, 1) if operation == "//" else b)

    def counts(self) -> list[Tensor]:
        """The scalars that tell devices where to stop."""
        return list(dict.fromkeys(each.size for extents in self._extents.values() for each in extents))

    # Nodes.

    def nodes(self, outputs: Sequence[Tensor]) -> list[Node]:
        """Those that the outputs need, with all that follows from sizes alone as early as it can be.

        A kernel can stop only at a size that is worked out before it.
        """
        places = dict.fromkeys(self.values.values(), -1)  # For each such tensor, the node that it follows.
        keys = {}
        for place, node in enumerate(live(self.simplifier.nodes, list(outputs))):
            given = [tensor for tensor in node.operands if tensor.data is None]
            if given and all(t in places for t in given) and sum(t.size for t in node.outputs) <= _EARLY:
                keys[node] = max(places[tensor] for tensor in given), place
                places.update(dict.fromkeys(node.outputs, keys[node][0]))
            else:
                keys[node] = place, place
                places.update((tensor, place) for tensor in node.outputs if tensor in places)
        return sorted(keys, key=keys.__getitem__)

    def emit(
        self, node: Node, inputs: Sequence[object], *axes: Sequence[Factors], **attributes: object
    ) -> list[Padded]:
        """Add a node like this one, on other inputs. `axes` are the live shapes of its outputs."""
        extents = [self.extents_of(each) for each in axes]
        copy = Node(
            node.operator,
            [self._tensor(each) for each in inputs],
            [blank(tensor) for tensor in node.outputs],
            node.attributes | attributes,
            self.origins,
            node.derived,
        )
        results = self.add(copy, extents)
        return [self.held(*pair) for pair in zip(results, axes, strict=True)]

    def move(
        self, operator: str, x: Padded, *others: object, axes: Sequence[Factors], **named: object
    ) -> Padded:
        """Add a node whose result is of the same type as its first input."""
        node = Node(operator, [], [self._new(x.tensor.dtype, x.tensor.quantization)], derived=True)
        return self.emit(node, [x, *others], axes, **named)[0]

    def op(
        self,
        operator: str,
        *inputs: object,
        dtype: DTypeLike | None = None,
        like: Tensor | None = None,
        axes: Sequence[Factors] | None = None,
        **attributes: object,
    ) -> Tensor:
        """Add a node whose whole result counts, unless it has live `axes`.

        A Python number takes the type of the first input.
        """
        first = self._tensor(inputs[0])
        assert first is not None
        tensors = [self._tensor(first.dtype.type(x) if type(x) is int else x) for x in inputs[1:]]
        like = like or first
        output = self._new(like.dtype, like.quantization) if dtype is None else self._new(dtype)
        node = Node(operator, [first, *tensors], [output], attributes, self.origins, True)
        return self.add(node, [] if axes is None else [self.extents_of(axes)])[0]

    def add(self, node: Node, extents: Sequence[tuple[Extent, ...]] = ()) -> list[Tensor]:
        self.simplifier.handed.clear()
        results = self.simplifier.add(node)
        claims = [*zip(results, extents, strict=False)]
        claims += [(each, ()) for each in self.simplifier.handed if not (extents and each in results)]
        for tensor, claim in claims:
            self.claim(tensor, claim)
        for tensor in results:
            self.makers.setdefault(tensor, node)
        return results

    def claim(self, tensor: Tensor, extents: tuple[Extent, ...]) -> None:
        """Nothing past these matters to one user of a tensor. Only what all of them agree on is kept."""
        agreed = tuple(each for each in self._extents.get(tensor, extents) if each in extents)
        if tensor.data is None:
            tensor.extents = self._extents[tensor] = agreed

    def held(self, tensor: Tensor, axes: Iterable[Factors]) -> Padded:
        """A tensor as the holder of a value of this live shape."""
        x = Padded(tensor, tuple(axes))
        if tensor.dynamic:
            raise Untaught
        if tensor.shape != tuple(size.full for size in x.shape):
            raise ModelError(f"{tensor} has no room for {x.shape}")
        for size in (size for factors in x.axes for size in factors if size.symbols):
            if size.full < 1:
                self.shared.widen_for(size - 1)
            require(size.full > 0, f"there is no room for {size}")
            self.at_least(size)
            self.at_least(as_size(size.full), size)
        return x

    def extents_of(self, axes: Sequence[Factors], only: Collection[int] | None = None) -> tuple[Extent, ...]:
        sizes = [size for factors in axes for size in factors]
        owners = [axis for axis, factors in enumerate(axes) for _ in factors]
        return tuple(
            Extent(size.full, product(sizes[place + 1 :]).full, self.scalar(size))
            for place, size in enumerate(sizes)
            if size.symbols and (only is None or owners[place] in only)
        )

    def _new(self, dtype: DTypeLike, quantization: Quantization | None = None) -> Tensor:
        return Tensor(f"sizes/{len(self.simplifier.nodes)}", (), np.dtype(dtype), quantization)

    def _tensor(self, given: object) -> Tensor | None:
        if given is None or isinstance(given, Tensor):
            return given
        return given.tensor if isinstance(given, Padded) else self.constant(given)

    def constant(self, value: object, quantization: Quantization | None = None) -> Tensor:
        """Python's numbers, and lists of them, become int32."""
        data = np.asarray(value, None if isinstance(value, np.ndarray | np.generic) else np.int32)
        return Tensor("sizes/constant", data.shape, data.dtype, quantization, data)

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        return x if x.dtype == dtype else self.op("CAST", x, dtype=dtype)

    def clamped(self, x: Tensor, low: int, high: int) -> Tensor:
        return self.op("MINIMUM", self.op("MAXIMUM", x, low), high)

    def select(self, condition: Tensor, a: Tensor, b: object) -> Tensor:
        return self.op("SELECT_V2", condition, a, np.array(b, a.dtype) if type(b) is int else b, like=a)

    def all_of(self, truths: Iterable[Tensor]) -> Tensor:
        listed = list(dict.fromkeys(truths)) or [self.constant(np.True_)]
        return reduce(lambda a, b: self.op("LOGICAL_AND", a, b), listed)

    def counting(self, count: int) -> Tensor:
        """0, 1, 2 and so on."""
        require(count <= MAX_CAPACITY, f"a capacity of {count:,} passes the limit of {MAX_CAPACITY:,}")
        return self.constant(np.arange(count, dtype=np.int32))

    # Masks.

    def inside(self, x: Padded, axes: Iterable[int]) -> Tensor:
        """Whether each element is live along these axes, in a shape that broadcasts to the tensor's."""
        truths = []
        for axis in axes:
            sizes, step = x.axes[axis], 1
            places = self.counting(x.tensor.shape[axis]).data
            assert places is not None
            for size in reversed(sizes):
                along = (places // step % size.full).reshape(-1, *[1] * (x.rank - axis - 1))
                if size.symbols:
                    truths.append(self.op("LESS", along, self.scalar(size), dtype=np.bool_))
                step *= size.full
        return self.all_of(truths)

    def masked(
        self, x: Padded, axes: Iterable[int] | None = None, fill: float | Tensor = 0, fused: bool = False
    ) -> Padded:
        """With a value past the live size of these axes, or of all. An infinity is the type's last value.

        Unless it is `fused`, whatever computes the tensor may still stop at the live size.
        """
        chosen = [axis for axis in x.live if axes is None or axis in axes]
        if not chosen:
            return x
        if isinstance(fill, Tensor) or fill != 0:
            self.refuse_pairs(x)
        x.tensor.masked |= not fused
        x = x._replace(tensor=self.select(self.inside(x, chosen), x.tensor, self.filler(x.tensor, fill)))
        return x if isinstance(fill, Tensor) else self.filled(x, chosen, fill)

    def filled(self, x: Padded, axes: Collection[int], value: float) -> Padded:
        """Let devices know that it has this value past the live size of these axes."""
        if x.tensor.data is None:
            fillings = (Filling(each, value) for each in self.extents_of(x.axes, axes))
            x.tensor.fillings = tuple(dict.fromkeys((*x.tensor.fillings, *fillings)))
        return x

    def refuse_pairs(self, x: Padded) -> None:
        """At a fixed size, a reader of dequantized values may take the integers, and round otherwise."""
        maker = self.makers.get(x.tensor)
        while maker is not None and isinstance(found := lookup(maker.operator), Move):
            maker = self.makers.get(maker.input(found.sources[0] if found.sources else 0))
        if maker is not None and is_paired(maker):
            raise Untaught(*x.shape)

    def filler(self, like: Tensor, fill: float | Tensor) -> Tensor:
        if isinstance(fill, Tensor):
            return fill
        if fill == 0:
            stored = np.asarray(arithmetic.zero(like), like.dtype)
        elif math.isinf(fill) and like.dtype.kind in "iu":
            limits = np.iinfo(like.dtype)
            stored = np.array(limits.max if fill > 0 else limits.min, like.dtype)
        else:
            stored = np.array(fill > 0 if like.dtype.kind == "b" else fill, like.dtype)
        return self.constant(stored, like.quantization)
