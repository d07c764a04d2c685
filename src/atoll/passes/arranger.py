"""Writing a graph again with its tensors' axes in other orders."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from atoll import operators
from atoll.graph import Node, Shape, Tensor
from atoll.graph.graph import live
from atoll.graph.tensor import Extent
from atoll.operators import Composer
from atoll.operators.selections import Relabel
from atoll.passes.frames import AxisFrame, Order, induced
from atoll.passes.rewrites import alike


def plain(rank: int) -> Order:
    return tuple(range(rank))


class Arranger:
    """Takes nodes in order. The model's transposes vanish, and one is made where a reader needs it."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._held: dict[Tensor, tuple[Tensor, Order]] = {}  # What stands for a tensor, and in which order.
        self._transposed: dict[tuple[Tensor, Order], Tensor] = {}
        self._unshaped: dict[Tensor, Tensor] = {}  # What each result of a reshape was made from.
        self._origins: dict[Tensor, tuple[int, ...]] = {}

    def add(self, node: Node) -> None:
        """A node that takes and gives its tensors as the model says."""
        inputs = [tensor and self._in_order(tensor, plain(tensor.rank)) for tensor in node.inputs]
        self._nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))
        self._origins.update(dict.fromkeys(node.outputs, node.origins))

    def add_in_order(self, frame: AxisFrame, order: Order) -> None:
        node, result = frame.node, induced(frame.result, order)
        if node.operator == "TRANSPOSE":
            stored, held = self._stored(node.input(0))
            self._held[node.output] = stored, induced(frame.result, held)
        elif isinstance(operators.lookup(node.operator), Relabel):
            x = self._in_order(node.input(0), induced(frame.operands[0], order))
            self._held[node.output] = self._reshaped(x, _arranged(node.output, result), node.origins), result
        elif order == plain(frame.rank):
            self.add(node)
        else:
            self._add_changed(frame, order, result)
        for tensor in node.outputs:  # What stands for it may have been made before its mask was known of.
            self._stored(tensor)[0].masked |= tensor.masked
        self._origins.update(dict.fromkeys(node.outputs, node.origins))

    def finish(self, outputs: list[Tensor]) -> list[Node]:
        found = {tensor: self._in_order(tensor, plain(tensor.rank)) for tensor in outputs}
        for tensor, stored in found.items():
            if stored is not tensor:
                self._move("RESHAPE", stored, tensor.shape, tensor, self._origins[tensor])
        return live(self._nodes, outputs)

    def _add_changed(self, frame: AxisFrame, order: Order, result: Order) -> None:
        node = frame.node
        inputs, attributes = list(node.inputs), dict(node.attributes)
        for position, tensor in enumerate(node.inputs):
            if tensor is None:
                continue
            spans = frame.operands.get(position)
            own = plain(tensor.rank) if spans is None else induced(spans, order)
            if frame.broadcasts and spans is not None and tensor.rank < frame.rank and tensor.size != 1:
                shape = (1,) * (frame.rank - tensor.rank) + tensor.shape
                spread = replace(_arranged(tensor, own, new=True), shape=tuple(shape[i] for i in order))
                inputs[position] = self._reshaped(self._in_order(tensor, own), spread, node.origins)
            else:
                inputs[position] = self._in_order(tensor, own)
        for key, value in frame.changes(order).items():
            if isinstance(key, str):
                attributes[key] = value
            else:
                inputs[key] = Composer(node).constant(value)
        outputs = [_arranged(tensor, result) for tensor in node.outputs]
        operators.infer(changed := replace(node, inputs=inputs, outputs=outputs, attributes=attributes))
        self._nodes.append(changed)
        self._held.update((old, (new, result)) for old, new in zip(node.outputs, outputs, strict=True))

    def _stored(self, tensor: Tensor) -> tuple[Tensor, Order]:
        return self._held.get(tensor) or (tensor, plain(tensor.rank))

    def _in_order(self, tensor: Tensor, order: Order) -> Tensor:
        stored, held = self._stored(tensor)
        if order == held:
            return stored
        turn = tuple(map(held.index, order))
        if (stored, turn) not in self._transposed:
            out, origins = _arranged(tensor, order), self._origins.get(tensor, ())
            wide = [axis for axis in turn if stored.shape[axis] != 1]
            if wide == sorted(wide):
                out = self._reshaped(stored, out, origins)
            elif stored.data is not None:
                out = replace(out, data=np.ascontiguousarray(stored.data.transpose(turn)))
            else:
                self._move("TRANSPOSE", stored, turn, out, origins)
            self._transposed[stored, turn] = out
        return self._transposed[stored, turn]

    def _reshaped(self, x: Tensor, out: Tensor, origins: tuple[int, ...]) -> Tensor:
        if x.data is not None:
            return replace(out, data=x.data.reshape(out.shape))
        first = self._unshaped.get(x, x)
        for each in (first, x):
            if each.shape == out.shape and alike(each, out):
                return each
        if alike(first, out):
            self._unshaped[out] = first
        return self._move("RESHAPE", first, out.shape, out, origins)

    def _move(self, operator: str, x: Tensor, listed: Shape, out: Tensor, origins: tuple[int, ...]) -> Tensor:
        node = Node(operator, [x], [out], origins=origins)
        node.inputs.append(Composer(node).constant(list(listed)))
        operators.infer(node)
        self._nodes.append(node)
        return out


def _arranged(tensor: Tensor, order: Order, new: bool = False) -> Tensor:
    """A tensor to hold this one's values in an order. In the model's order, that is the tensor itself."""
    if order == plain(tensor.rank) and not new:
        return tensor
    shape = tuple(tensor.shape[axis] for axis in order)
    arranged = Tensor(
        f"{tensor.name}/arranged", shape, tensor.dtype, tensor.quantization, storage=tensor.storage
    )

    def moved(extent: Extent) -> Iterator[Extent]:
        for place, axis in enumerate(order):
            old, now = math.prod(tensor.shape[axis + 1 :]), math.prod(shape[place + 1 :])
            if extent.inner % old == 0 and old * shape[place] % (extent.inner * extent.capacity) == 0:
                yield extent._replace(inner=extent.inner // old * now)

    arranged.extents = tuple(new for each in tensor.extents for new in moved(each))
    arranged.fillings = tuple(
        each._replace(extent=new) for each in tensor.fillings for new in moved(each.extent)
    )
    arranged.masked = tensor.masked
    return arranged
