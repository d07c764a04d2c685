"""Branches and loops at live sizes. A value that grows has room for more, and carries its size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from atoll.graph import Graph, Node, Tensor
from atoll.graph.sizes import Size, product, smaller
from atoll.graph.tensor import Extent
from atoll.operators import require
from atoll.operators.control import subgraph
from atoll.passes.bounding import layout
from atoll.passes.bounding.padded import Factors, Padded
from atoll.passes.bounding.rules import call, teaches
from atoll.passes.bounding.scope import Scope, Untaught
from atoll.passes.simplifier import blank

_USUAL_TURNS = 256


class _Inner:
    """A subgraph. It cannot see the graph around it, so it is passed the value of each symbol too."""

    def __init__(self, outer: Scope, values: Sequence[Padded], sizes: dict[int, Tensor], own: int) -> None:
        self.scope = scope = Scope(outer.shared, own)
        self.values = [x._replace(tensor=blank(x.tensor)) for x in values]
        scope.values = {number: blank(tensor) for number, tensor in sizes.items()}
        self.inputs = [*(x.tensor for x in self.values), *scope.values.values()]

    def call(self, node: Node, role: str) -> list[Padded]:
        return call(self.scope, subgraph(node, role), self.values)

    def parameter(self, like: Tensor) -> Tensor:
        self.inputs.append(blank(like))
        return self.inputs[-1]

    def graph(self, outputs: Sequence[Tensor], name: str) -> Graph:
        return Graph(self.inputs, list(outputs), self.scope.nodes(outputs), name)

    def plain(self, node: Node, role: str) -> list[Padded]:
        """As `call`, where there is no way to report a size that does not fit."""
        results = self.call(node, role)
        if self.scope.needed or self.scope.checks:
            raise Untaught
        return results


def _flow(
    scope: Scope, node: Node, inputs: list[Tensor], like: Sequence[Tensor], **graphs: Graph
) -> list[Tensor]:
    attributes: dict[str, object] = {f"{role}_subgraph": graph for role, graph in graphs.items()}
    return scope.add(Node(node.operator, [*inputs], list(map(blank, like)), attributes, node.origins))


@teaches("IF", knows="then_subgraph else_subgraph")
def branch(scope: Scope, node: Node, condition: Padded, *given: Padded) -> list[Padded]:
    """Where the branches give an axis different sizes, it has room for either, and a symbol says which."""
    if condition.live:
        raise Untaught
    if (known := condition.tensor.data) is not None:
        return call(scope, subgraph(node, "then" if known.item() else "else"), given)
    if _guards_a_squeeze(scope, node, condition.tensor):
        return call(scope, subgraph(node, "else"), given)
    inputs = [condition.tensor, *(x.tensor for x in given), *scope.values.values()]
    first, lists = len(scope.shared.capacities), cast(Sequence[int], node.attributes.get("lists", ()))
    inners = {role: _Inner(scope, given, scope.values, first) for role in ("then", "else")}
    results = [inner.call(node, role) for role, inner in inners.items()]
    symbols: dict[tuple[Size, ...], Size] = {}
    for position, pair in enumerate(zip(*results, strict=True)):
        if pair[0].rank != pair[1].rank:
            if position not in lists:
                raise Untaught
            empty = int(pair[1].rank < pair[0].rank)  # The other has put a first row in it.
            results[empty][position] = _no_rows(scope, pair[empty], pair[1 - empty], first)
            pair = tuple(side[position] for side in results)
        axes = list(pair[0].axes)
        for axis in (axis for axis in range(len(axes)) if axes[axis] != pair[1].axes[axis]):
            if (sizes := tuple(x.shape[axis] for x in pair)) not in symbols:
                room = max(size.full for size in sizes)
                symbols[sizes] = symbol = scope.new_symbol(room, room, room)
                for inner, size in zip(inners.values(), sizes, strict=True):
                    inner.scope.values[min(symbol.symbols)] = inner.scope.scalar(size)
            axes[axis] = (symbols[sizes],)
        for inner, side in zip(inners.values(), results, strict=True):
            side[position] = _with_room(inner.scope, side[position], axes)
    # Each branch also gives the sizes that either takes from the data, and whether its checks have held.
    own = [number for inner in inners.values() for number in inner.scope.needed]
    checked = any(inner.scope.checks for inner in inners.values())
    graphs = {}
    for (role, inner), side in zip(inners.items(), results, strict=True):
        report = [inner.scope.needed.get(number) or scope.constant(0) for number in own]
        report += [inner.scope.all_of(inner.scope.checks)] * checked
        graphs[role] = inner.graph([*(x.tensor for x in side), *report], role)
    outputs = _flow(scope, node, inputs, [*node.outputs, *report], **graphs)
    scope.checks += outputs[len(node.outputs) + len(own) :]
    for number, value in zip(own, outputs[len(node.outputs) :], strict=False):
        scope.bind(Size.symbol(number, 0, scope.shared.capacities[number]), value)
    for sizes, symbol in symbols.items():
        truth = scope.op("RESHAPE", condition, np.zeros(0, np.int32))
        scope.bind(symbol, scope.select(truth, *map(scope.scalar, sizes)))
    return [scope.held(tensor, x.axes) for tensor, x in zip(outputs, results[0], strict=False)]


def _guards_a_squeeze(scope: Scope, node: Node, condition: Tensor) -> bool:
    """PyTorch squeezes an axis only if its size is 1. That changes the rank, so it is compiled apart."""
    maker = scope.makers.get(condition)
    if not maker or maker.operator != "EQUAL" or maker.input(0) not in scope.known:
        return False
    [size, *_], one = scope.known[maker.input(0)].flat, maker.input(1).data
    squeezes = any(each.operator == "SQUEEZE" for each in subgraph(node, "then").nodes)
    if not squeezes or one is None or one.item() != 1 or size.full < 2:
        return False
    scope.at_least(size, 2)
    return True


def _with_room(scope: Scope, x: Padded, axes: list[Factors]) -> Padded:
    if not x.tensor.size and list(x.axes) != axes:
        shape = [product(factors).full for factors in axes]
        zeros = np.broadcast_to(np.zeros((), x.tensor.dtype), shape)
        room = Tensor(x.tensor.name, zeros.shape, zeros.dtype, x.tensor.quantization, zeros)
        room.extents = (Extent(room.size, 1, scope.constant(0)),)
        return scope.held(room, axes)
    for axis, factors in enumerate(axes):
        if factors != x.axes[axis]:
            x = layout.refitted(scope, layout.compact(scope, x, axis), axis, factors[0])
    return x


@teaches("WHILE", knows="cond_subgraph body_subgraph")
def loop(scope: Scope, node: Node, *given: Padded) -> list[Padded]:
    """Each attempt at the body may show that more axes change, until they all have symbols."""
    shared, growing = scope.shared, set[tuple[int, int]]()
    own, guards, starts = len(shared.capacities), dict(shared.guards), list(given)
    while True:
        del shared.capacities[own:]
        shared.guards = dict(guards)
        values, symbols, sizes = list(starts), {}, dict(scope.values)
        for position, axis in sorted(growing):
            x = layout.compact(scope, values[position], axis)
            start = x.shape[axis]
            symbol = symbols[position, axis] = scope.new_symbol(_USUAL_TURNS, least=start.full)
            sizes[min(symbol.symbols)] = scope.scalar(start)
            values[position] = _with_room(scope, x, list(x.resized(axis, Size(symbol.full))))
        for (position, axis), symbol in symbols.items():  # Only now, since these have no values out here.
            values[position] = Padded(values[position].tensor, values[position].resized(axis, symbol))
        body = _Inner(scope, values, sizes, own)
        results = body.call(node, "body")
        if unlike := [at for at, x in enumerate(values) if x.rank != results[at].rank]:
            for at in unlike:
                starts[at] = _no_rows(scope, starts[at], results[at], own)
                growing.add((at, 0))
            continue
        changed = {
            (position, axis)
            for position, (before, after) in enumerate(zip(values, results, strict=True))
            for axis in range(before.rank)
            if before.axes[axis] != after.axes[axis]
        }
        if changed <= growing:
            return _closed(scope, node, body, values, results, symbols, sizes, own)
        growing |= changed


def _no_rows(scope: Scope, start: Padded, rows: Padded, own: int) -> Padded:
    """A list starts as an empty vector, and a turn shows the shape of its rows."""
    if start.tensor.shape != (0,) or rows.rank < 2 or max(product(rows.shape[1:]).symbols, default=-1) >= own:
        raise Untaught
    empty = np.empty((0, *rows.tensor.shape[1:]), rows.tensor.dtype)
    return Padded(scope.constant(empty, rows.tensor.quantization), (*start.axes, *rows.axes[1:]))


def _closed(
    scope: Scope,
    node: Node,
    body: _Inner,
    values: list[Padded],
    results: list[Padded],
    symbols: dict[tuple[int, int], Size],
    sizes: dict[int, Tensor],
    own: int,
) -> list[Padded]:
    """The loop also carries the most that each symbol has needed, and whether its checks have held."""
    inner = body.scope
    following, needed = dict(inner.values), dict(inner.needed)
    for (position, axis), symbol in symbols.items():
        x, [number] = layout.compact(inner, results[position], axis), symbol.symbols
        needed[number] = inner.scalar(x.shape[axis])
        size = smaller(x.shape[axis], symbol.full)
        following[number] = inner.scalar(size)
        size = size if size.full == symbol.full else Size(symbol.full)
        old, step, along = inner.appended.get(x.tensor, (None, x.tensor, None))
        if old is body.values[position].tensor and along == axis and step.shape[axis] < symbol.full:
            # In place, so that a turn does not copy all the steps. The new ones come with all their room.
            needed[number] = inner.scalar(symbol + step.shape[axis])
            corner = inner.op(
                "PACK", *(inner.scalar(symbol if each == axis else 0) for each in range(x.rank))
            )
            updated = inner.op("DYNAMIC_UPDATE_SLICE", old, step, corner)
            results[position] = Padded(updated, x.resized(axis, size))
        else:
            results[position] = layout.refitted(inner, x, axis, size)
    firsts = [*(scope.constant(0) for _ in needed), scope.constant(np.True_)]
    *peaks, well = map(body.parameter, firsts)
    outputs = [
        *(x.tensor for x in results),
        *(following[number] for number in sizes),
        *(inner.op("MAXIMUM", *pair) for pair in zip(peaks, needed.values(), strict=True)),
        inner.all_of([well, *inner.checks, *inner.fits(needed)]),
    ]
    condition = _Inner(scope, values, sizes, own)
    holds, well = condition.plain(node, "cond"), [*map(condition.parameter, firsts)][-1]
    require(len(holds) == 1 and not holds[0].live, "the condition must be one bool")
    inputs = [*(x.tensor for x in values), *sizes.values(), *firsts]
    graphs = {
        "cond": condition.graph([condition.scope.all_of([holds[0].tensor, well])], "cond"),
        "body": body.graph(outputs, "body"),
    }
    *finals, well = _flow(scope, node, inputs, [*node.outputs, *inputs[len(values) :]], **graphs)
    rest = iter(finals[len(values) :])
    scope.values = dict(zip(sizes, rest, strict=False)) | scope.values
    scope.needed.update(zip(needed, rest, strict=True))
    for symbol in symbols.values():  # Its last value is the one that counts, unless one did not fit.
        [number] = symbol.symbols
        short = scope.op("GREATER", scope.needed[number], symbol.full, dtype=np.bool_)
        scope.needed[number] = scope.select(short, scope.needed[number], scope.values[number])
    scope.checks.append(well)
    return [scope.held(tensor, x.axes) for tensor, x in zip(finals, values, strict=False)]
