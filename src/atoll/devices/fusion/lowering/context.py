"""The state of one lowering: what each tensor is so far, and the kernels already launched."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from atoll.devices.fusion.expressions import Expression, Producer, Recipe, Term, flatten, producer, weight
from atoll.devices.fusion.kernel import Kernel, Launch
from atoll.devices.fusion.language import F32
from atoll.devices.fusion.lowering.placement import Placement
from atoll.devices.fusion.lowering.tensors import carrier, zero_point
from atoll.devices.fusion.needs import Stop, live_part
from atoll.devices.fusion.vectors import Vectors
from atoll.devices.fusion.views import View, common_shape, reshaped
from atoll.devices.protocol import Control
from atoll.graph import Node, Shape, Tensor
from atoll.graph.tensor import Extent

_HEAVIEST = 64  # Steps and leaves in one expression, which bounds each kernel's code and compile time.
_SHARED_BYTES = 1 << 18  # Constants up to this size are compared, and kept once.
Result = TypeVar("Result")


@dataclass
class Shared:
    """What a graph and its subgraphs have in common."""

    target: type[Vectors]
    fuse: bool
    control: Control
    fault: View  # The word in which a failed check leaves its number.
    launches: list[Launch] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # What to say for each check that generated code makes.


class Lowering:
    any_shape = False  # Programs for other shapes share its weights, whose layout must suit them all.
    distant_weights = False  # Its weights are too many for a core's own caches to keep from run to run.

    def __init__(self, shared: Shared, placement: Placement) -> None:
        self.shared, self.target, self.placement = shared, shared.target, placement
        self.values: dict[Tensor, Term] = {}
        self.tables: dict[Tensor, Any] = {}  # For a tensor not yet stored, its `elementwise.Chain`.
        self._made: dict[Hashable, Any] = {}
        self._nodes: dict[Tensor, dict[Node, None]] = {}  # Those whose work an unstored tensor still holds.
        self._current: dict[Node, None] = {}

    @contextmanager
    def working_on(self, *nodes: Node) -> Iterator[None]:
        """Kernels launched meanwhile are reported under these nodes and under those that they take in."""
        outer, self._current = self._current, dict.fromkeys(nodes)
        yield
        self._current = outer

    def launch(
        self,
        kernel: Kernel,
        views: Sequence[View],
        turns: int = 0,
        jumps_to: object = None,
        lands: object = None,
        stops: Sequence[Stop] = (),
        wholes: tuple[View, ...] = (),
        rereads: tuple[int, ...] = (),
    ) -> None:
        nodes = sorted(self._current, key=lambda node: node.origins)
        label = " + ".join(dict.fromkeys(node.operator for node in nodes)) or "copy"
        origins = tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))
        launch = Launch(kernel, views, label, origins, jumps_to, lands, turns, stops=tuple(stops))
        self.shared.launches.append(launch._replace(wholes=wholes, rereads=rereads))

    def compute(self, recipe: Recipe, views: list[View]) -> None:
        """Launch the device's kernel for one expression of each element. The last view is the output."""
        raise NotImplementedError

    def reduce(
        self, body: Recipe, fold: str, dtype: np.dtype, last: Recipe, views: list[View], stops: Sequence[Stop]
    ) -> None:
        """Launch its kernel for a fold. The views of `body` come first, and have inner axes at their end.

        Past the `stops` along those, no term changes the result.
        """
        raise NotImplementedError

    def once(self, key: Hashable, make: Callable[[], Result]) -> Result:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(
        self, value: Any, zero: int | None = None, shape: Sequence[int] | None = None, name: str = ""
    ) -> View:
        """A Python float becomes float32. With a `shape`, the value is broadcast to it."""
        array = np.asarray(value, F32 if isinstance(value, float) else None)
        if array.nbytes > _SHARED_BYTES:
            view = View.constant(array, zero, name)
        else:
            key = array.dtype, array.shape, array.tobytes()
            view = self.once(key, lambda: View.constant(array, name=name))._replace(zero=zero)
        return view if shape is None else view.broadcast(shape)

    def term(self, tensor: Tensor) -> Term:
        """The tensor as it stands, to become part of the current node's work."""
        if tensor not in self.values:
            assert tensor.data is not None, tensor
            self.values[tensor] = self.constant(
                tensor.data.view(carrier(tensor)), zero_point(tensor), name=tensor.name
            )
        self._current.update(self._nodes.get(tensor, {}))
        return self.values[tensor]

    def view(self, tensor: Tensor) -> View:
        """The tensor in memory, in its own shape."""
        if tensor in self._nodes:
            with self.working_on(*self._nodes.pop(tensor)):
                self._settle(tensor, self.values[tensor])
        term = self.term(tensor)
        assert isinstance(term, View)
        self.values[tensor] = view = self.fit(term, tensor.shape)
        return view

    def plain(self, tensor: Tensor) -> Term:
        """The tensor with no kernel of its own still to come, so that another kernel can compute it."""
        return self.view(tensor) if self.pending(tensor) else self.term(tensor)

    def pending(self, tensor: Tensor) -> Producer | None:
        """The kernel that the tensor still waits for."""
        return producer(self.values[tensor]) if tensor in self.values else None

    def broadcast(self, tensor: Tensor, shape: Shape) -> Term:
        return self.term(tensor) if tensor.size == math.prod(shape) else self.view(tensor).broadcast(shape)

    def define(self, tensor: Tensor, term: Term) -> None:
        if isinstance(term, View) and self.placement.fuse:
            self.values[tensor] = term
        # A kernel that applied a mask as its last step would have to go on past the live size.
        elif (
            tensor in self.placement.inlined
            and weight(term) < _HEAVIEST
            and not (tensor.masked and (source := producer(term)) and not source.slight)
        ):
            self.values[tensor], self._nodes[tensor] = term, dict(self._current)
        else:
            self._settle(tensor, term)

    def _settle(self, tensor: Tensor, term: Term) -> None:
        self.tables.pop(tensor, None)
        with self.filling(tensor, out := self.placement.place(tensor)):
            self.values[tensor] = self.store(term, out)

    def count(self, extent: Extent) -> View | None:
        """Where kernels find a live size."""
        found = self.values.get(extent.size)
        return found if isinstance(found, View) and found.buffer.data is None else None

    @contextmanager
    def filling(
        self, tensor: Tensor, out: View, sizes: Mapping[Tensor, Term] | None = None
    ) -> Iterator[None]:
        """Kernels that write a tensor's memory meanwhile are told how much of it matters."""
        needs, launches = [], self.shared.launches
        for extent in tensor.extents:
            count = (self.values if sizes is None else sizes).get(extent.size)
            if isinstance(count, View) and count.buffer.data is None:
                needs.append(live_part(out, extent.capacity, extent.inner, count))
        first = len(launches)
        yield
        for place in range(first, len(launches)) if any(needs) else ():
            if launches[place].views[-1].buffer is out.buffer:
                launches[place] = launches[place]._replace(needs=tuple(filter(None, needs)))

    def store(self, term: Term, out: View) -> View:
        """No element may be given two different values in one run, since neighbouring tasks overlap."""
        if source := producer(term):
            source.emit(term, out)
        elif not (isinstance(term, View) and term.same(out) and term.zero == out.zero):
            shape = common_shape([*flatten(term)[1], out]) or out.shape
            recipe, views = flatten(self.fitted(term, shape))
            self.compute(recipe, [*views, reshaped(out, shape)])
        return out

    def clear(self, out: View) -> None:
        """Fill with real zero."""
        if out.size:
            self.store(self.constant(np.array(out.zero or 0, out.dtype), out.zero, out.shape), out)

    def temporary(
        self, term: Term, shape: Sequence[int], dtype: np.dtype = F32, zero: int | None = None
    ) -> View:
        return self.store(term, View.new(shape, dtype, zero))

    def dense(self, view: View) -> View:
        """A row-major copy."""
        if view.buffer.data is not None:
            return self.constant(view.array(), view.zero)
        return self.temporary(view, view.shape, view.dtype, view.zero)

    def fit(self, view: View, shape: Sequence[int]) -> View:
        """A reshape, by a copy if need be."""
        shape = tuple(shape)
        if found := view.reshape(shape):
            return found
        # A constant that repeats is written out only along the axes where the new shape cuts across that.
        fine = common_shape([view], shape)
        if view.buffer.data is None or fine is None:
            return reshaped(self.dense(view), shape)
        axes, kept, small = reshaped(view, fine).axes, [], []
        for size in shape:
            group: list[tuple[int, int]] = []
            while math.prod(length for length, _ in group) < size:
                group.append(axes.pop(0))
            varies = any(stride for _, stride in group)
            kept += group * varies
            small.append(size if varies else 1)
        return self.constant(view.with_axes(kept).array().reshape(small), view.zero, shape)

    def fitted(self, term: Term, shape: Sequence[int]) -> Term:
        """An expression whose leaves all have one shape."""
        done: dict[Term, Term] = {}

        def visit(term: Term) -> Term:
            if term in done:
                return done[term]
            result = term
            if isinstance(term, View):
                result = self.fit(term, shape)
            elif isinstance(term, Expression):
                table = term.arguments[0]
                if isinstance(table, View) and table.reach and not table.reshape(tuple(shape)):
                    result = reshaped(self.temporary(term, table.shape, table.dtype, table.zero), shape)
                else:
                    result = Expression(term.function, *map(visit, term.arguments), settings=term.settings)
            done[term] = result
            return result

        return visit(term)

    def writable(self, out: View, shape: Sequence[int], write: Callable[[View], None]) -> None:
        """Have `write` fill `out` in another shape, through a copy if need be."""
        direct = out.reshape(tuple(shape))
        target = direct or View.new(shape, out.dtype, out.zero)
        write(target)
        if not direct:
            self.store(target, out)
