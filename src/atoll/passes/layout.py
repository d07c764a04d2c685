"""Choosing the order of each tensor's axes, so that transposes cancel.

Most nodes can work in any order (`frames`), and those that share tensors form a region. The nodes around a
region, such as convolutions, each want one order. Those wishes spread inwards, through the largest tensors
first, and a transpose is left wherever two of them meet. Unless that is cheaper, a region keeps the
model's orders.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count

from atoll.graph import Graph, Node, Tensor
from atoll.operators import lookup
from atoll.operators.resizes import Resize
from atoll.operators.windows import Windowed
from atoll.passes.absorbing import takes_any_order
from atoll.passes.arranger import Arranger, plain
from atoll.passes.frames import Order, Spans, frame_of, induced

Orders = dict[Node, Order]
# Who wishes for an order. Among tensors of one size, the wish with the lowest number spreads first.
_IMAGES, _OTHERS, _CALLER = range(3)
_PRIORITIES: list[Callable[[int, int], tuple[int, int]]] = [
    lambda wisher, size: (-size, wisher),
    lambda wisher, size: (wisher, -size),
    lambda wisher, size: (-size, -wisher),
]
# What a transpose costs for each element: if rows stay whole, if a formula or slice reads it, and otherwise.
_ROWS, _FUSED, _COPY = 1, 3, 4
_LAUNCH = 64  # And what it costs in any case.


def cancel_transposes(graph: Graph) -> list[Node]:
    if all(node.operator != "TRANSPOSE" for node in graph.nodes):
        return graph.nodes
    regions = _Regions(graph)
    orders: Orders = {}
    for region in regions:
        if any(node.operator == "TRANSPOSE" for node in region.nodes):
            choices = [{}, *(region.spread(priority) for priority in _PRIORITIES)]
            best = min(choices, key=region.cost)
            orders.update((node, region.order(node, best)) for node in region.nodes)
    arranger = Arranger()
    for node in graph.nodes:
        if node in orders:
            arranger.add_in_order(regions.frames[node], orders[node])
        else:
            arranger.add(node)
    return arranger.finish(graph.outputs)


class _Regions:
    def __init__(self, graph: Graph) -> None:
        self.frames = {node: frame for node in graph.nodes if (frame := frame_of(node))}
        # For each tensor: the nodes with frames that touch it, and who else does.
        self.touches: dict[Tensor, list[tuple[Node, Spans]]] = {}
        self.readers = dict.fromkeys(graph.outputs, _CALLER)
        self.writers = dict.fromkeys(graph.inputs, _CALLER)
        self.flattened = {node.input(0) for node in graph.nodes if takes_any_order(node)}
        for node in graph.nodes:
            frame = self.frames.get(node)
            for tensor, spans in frame.ports() if frame else ():
                if tensor.data is None:
                    self.touches.setdefault(tensor, []).append((node, spans))
            wisher = _IMAGES if isinstance(lookup(node.operator), Windowed | Resize) else _OTHERS
            for position, read in enumerate(node.inputs):
                if read is not None and (frame is None or position not in frame.operands):
                    self.readers[read] = min(wisher, self.readers.get(read, wisher))
            if frame is None:
                self.writers.update(dict.fromkeys(node.outputs, wisher))

    def __iter__(self) -> Iterator[_Region]:
        left = dict(self.frames)
        while left:
            nodes: list[Node] = [left.popitem()[0]]
            tensors: dict[Tensor, None] = {}
            for node in nodes:
                for tensor, _ in self.frames[node].ports():
                    if tensor in self.touches and tensor not in tensors:
                        tensors[tensor] = None
                        nodes += [other for other, _ in self.touches[tensor] if left.pop(other, None)]
            yield _Region(self, nodes, list(tensors))


class _Region:
    def __init__(self, whole: _Regions, nodes: list[Node], tensors: list[Tensor]) -> None:
        self.whole, self.nodes, self.tensors = whole, nodes, tensors

    def order(self, node: Node, orders: Orders) -> Order:
        return orders.get(node) or plain(self.whole.frames[node].rank)

    def spread(self, priority: Callable[[int, int], tuple[int, int]]) -> Orders:
        """Each node follows the first wish that reaches it and that it can follow."""
        whole, turn = self.whole, count()
        wishes = [
            (priority(ends[tensor], tensor.size), side, next(turn), ends[tensor], tensor, plain(tensor.rank))
            # Writers go first, so that a formula stays beside the kernel that it can finish.
            for side, ends in enumerate((whole.writers, whole.readers))
            for tensor in self.tensors
            if tensor in ends
        ]
        heapify(wishes)
        orders: Orders = {}
        heard: set[tuple[Tensor, Order]] = set()
        while wishes:
            _, side, _, wisher, tensor, held = heappop(wishes)
            if (tensor, held) in heard:
                continue
            heard.add((tensor, held))
            for node, spans in whole.touches[tensor]:
                frame = whole.frames[node]
                if node in orders or (order := frame.following(tensor, spans, held)) is None:
                    continue
                orders[node] = order
                for other, own in frame.ports():
                    if other.data is None:
                        rank = priority(wisher, other.size)
                        heappush(wishes, (rank, side, next(turn), wisher, other, induced(own, order)))
        return orders

    def cost(self, orders: Orders) -> int:
        total = 0
        for tensor in self.tensors:
            written = _wide(tensor, plain(tensor.rank))
            wanted = {written: _COPY} if tensor in self.whole.readers else {}
            for node, spans in self.whole.touches[tensor]:
                order = _wide(tensor, induced(spans, self.order(node, orders)))
                if tensor in node.outputs:
                    written = order
                else:
                    wanted[order] = max(wanted.get(order, 0), self._reading(node))
            for order, cost in wanted.items():
                if order != written:
                    total += _LAUNCH + tensor.size * (_ROWS if order[-1] == written[-1] else cost)
        return total

    def _reading(self, node: Node) -> int:
        if node.operator == "RESHAPE" and node.output in self.whole.flattened and node.output.rank == 2:
            return _ROWS  # A later pass can reorder the weights instead.
        slices = node.operator in ("SLICE", "STRIDED_SLICE")
        return _FUSED if slices or self.whole.frames[node].broadcasts else _COPY


def _wide(tensor: Tensor, order: Order) -> Order:
    """Where an axis of length 1 lies makes no difference to memory."""
    return tuple(axis for axis in order if tensor.shape[axis] != 1)
