"""Giving every size that varies a capacity, so that one graph of fixed shapes serves all the sizes below it.

Each value lies at the start of a tensor with room for more. An operator's rule sees to it that the rest of
the room never reaches a live result, by masks and indices that are ordinary nodes. So the graph is right on
any device, and what the tensors' `extents` allow a device to skip only makes it faster.

The graph gains an input, with the value of each symbol of the inputs, and an output, its *report*: whether
its own checks held, and then the value that each symbol of the data needed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from atoll.errors import ModelError, Unbounded
from atoll.graph import Graph, Tensor
from atoll.graph.sizes import Size
from atoll.graph.verify import verify

# Importing these registers their rules.
from atoll.passes.bounding import (  # noqa: F401
    assemblies,
    blocks,
    flow,
    folds,
    images,
    layers,
    moves,
    recipes,
    scatters,
    searches,
    sequences,
)
from atoll.passes.bounding.padded import Padded, axes_of
from atoll.passes.bounding.rules import call
from atoll.passes.bounding.scope import Scope, Untaught
from atoll.passes.bounding.symbols import Cramped, Symbols
from atoll.passes.simplifier import Budget
from atoll.passes.tracer import FOLDED_BYTES, allowance, named_outputs
from atoll.sizing import Bounds, Formula, Room


class Bounder:
    """The pass. Afterwards `bounds` says how to run its graph, unless it has left the graph as it was."""

    bounds: Bounds | None = None

    def __init__(self, room: Room | None, attend: Callable[[], None] | None = None) -> None:
        self.room, self._budget = room, Budget(FOLDED_BYTES, attend)

    def __call__(self, graph: Graph) -> Graph:
        room = self.room
        if room is None or not (room.free or any(tensor.dynamic for tensor in graph.tensors())):
            return graph
        symbols = None
        try:
            return self._with_enough_room(graph, room)
        except Untaught as error:
            reason, symbols = f"{error.where or 'the state'} needs fixed sizes", error.symbols
        except ModelError as error:
            reason = str(error)
        if room.free or room.data:
            raise Unbounded(reason, symbols)
        return graph

    def _with_enough_room(self, graph: Graph, room: Room) -> Graph:
        count = len({number for _, _, number in room.free})
        wishes = {count + number: size for number, size in room.data}
        wary = wishes.get(count, 1) > 1
        while True:
            self._budget.folded_bytes = allowance(graph)  # Recipes have yet to lay out their weights.
            try:
                return self._bounded(graph, room, wishes, wary)
            except Cramped as more:
                wishes |= more.room
            except (Untaught, ModelError):
                if not wary:
                    raise
                wary = False  # The usual runs must keep their generated code.

    def _bounded(self, graph: Graph, room: Room, wishes: dict[int, int], wary: bool) -> Graph:
        count = len(graph.inputs) - len(graph.states)
        capacities = {number: graph.inputs[position].shape[axis] for position, axis, number in room.free}
        symbols = [Size.symbol(number, 1, capacities[number]) for number in range(len(capacities))]
        scope = Scope(Symbols(self._budget, [symbol.full for symbol in symbols], len(symbols), wishes, wary))
        given = Tensor("sizes", (max(len(symbols), 1),), np.dtype(np.int32))
        for number, symbol in enumerate(symbols):
            scope.values[number] = scope.clamped(scope.op("GATHER", given, number), 0, symbol.full)
        free = {(position, axis): symbols[number] for position, axis, number in room.free}
        arguments = [
            Padded(
                replace(tensor, dynamic=False),
                axes_of(free.get((position, axis), size) for axis, size in enumerate(tensor.shape)),
            )
            for position, tensor in enumerate(graph.inputs)
        ]
        for x in arguments:
            scope.claim(x.tensor, scope.extents_of(x.axes))
        results = call(scope, graph, arguments)
        kept = len(results) - len(graph.states)
        if any(x.live for x in results[kept:]):
            raise Untaught(*(size for x in results[kept:] for size in x.shape))
        data = range(len(symbols), len(scope.shared.capacities))
        if data:
            scope.needed[data[0]] = _wariness(scope)
        # The scalars that extents name are outputs only so that they are computed and kept.
        well = scope.cast(scope.all_of(scope.checks), np.int32)
        report = scope.op("PACK", well, *(scope.needed[number] for number in data), *scope.counts())
        outputs = named_outputs(scope.simplifier, [x.tensor for x in results[:kept]], graph.outputs[:kept])
        outputs += [report, *(x.tensor for x in results[kept:])]
        inputs = [x.tensor for x in arguments]
        inputs.insert(count, given)
        bounded = Graph(inputs, outputs, scope.nodes(outputs), graph.name, graph.states)
        verify(bounded)
        self.bounds = _bounds(scope.shared, results[:kept], room, report.size)
        return bounded


def _wariness(scope: Scope) -> Tensor:
    """2 if a run has failed though it had all the room that it needed, and otherwise 0."""
    if not scope.shared.presumed:
        return scope.constant(0)
    needed, capacities = scope.op("PACK", *scope.needed.values()), scope.shared.capacities
    rooms = [capacities[number] for number in scope.needed]
    fits, signs = (
        scope.op("REDUCE_ALL", scope.op(name, needed, bound, dtype=np.bool_), [0])
        for name, bound in (("LESS_EQUAL", rooms), ("GREATER_EQUAL", 0))
    )
    failed = scope.op("LOGICAL_NOT", scope.all_of([signs, *scope.checks]))
    return scope.select(scope.all_of([fits, failed]), scope.constant(2), 0)


def _bounds(shared: Symbols, results: list[Padded], room: Room, reported: int) -> Bounds:
    steps: dict[Formula, int] = {}

    def step(operation: str, a: int, b: int = 0) -> int:
        return steps.setdefault((operation, a, b), len(steps))

    def number(size: Size) -> int:
        return size.computed(lambda value: step("=", value), lambda symbol: step("n", symbol), step)

    return Bounds(
        free=room.free,
        capacities=shared.capacities,
        guards=[number(size) for size in shared.guards if not shared.of_data(size)],
        late_guards=[number(size) for size in shared.guards if shared.of_data(size)],
        outputs=[[[(number(size), size.full) for size in axis] for axis in x.axes] for x in results],
        dynamic=[any(shared.of_data(size) for axis in x.axes for size in axis) for x in results],
        reported=reported,
        steps=list(steps),
    )
