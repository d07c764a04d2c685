"""Turning float operators between DEQUANTIZE and QUANTIZE into integer ones, where the model means that.

Only a DEQUANTIZE that is `paired` says so. After any other, float operators keep their own rounding.
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np

from atoll.errors import ModelError
from atoll.graph import Graph, Node, Quantization, Tensor
from atoll.graph.graph import live
from atoll.operators import Composer, Selection, is_static, operator_of
from atoll.operators.arithmetic import CLAMPS
from atoll.operators.definition import Activated
from atoll.operators.elementwise import Formula
from atoll.operators.moves import Move
from atoll.operators.products import Product
from atoll.passes.levels import is_paired
from atoll.passes.rewrites import alike, in_place_of

_COPIES = ("CONCATENATION", "GATHER", "MAX_POOL_2D", "MIRROR_PAD", "PACK", "PAD", "RESIZE_NEAREST_NEIGHBOR")
_BLENDS = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")  # On integers they round to their input's steps.
_ROUNDING_ONCE = ("MEAN", "SOFTMAX", "SUM")
_DEEPEST = 2**31 // 255**2 // 2  # Sums of so many products fit 32 bits, with as much left for the bias.


def fold_pairs(graph: Graph) -> list[Node]:
    if not any(map(is_paired, graph.nodes)):
        return graph.nodes
    folder = _Folder(graph)
    for node in graph.nodes:
        folder.add(node)
    return live(folder.nodes, graph.outputs)


class _Folder:
    """What it replaces stays among its nodes, for any reader that still needs the floats."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._levels: dict[Tensor, Tensor] = {}  # The integers that a float tensor is exactly.
        self._producers: dict[Tensor, Node] = {}
        self._uses = Counter((*graph.outputs, *(tensor for node in graph.nodes for tensor in node.operands)))

    def add(self, node: Node) -> None:
        made, add = [node], Composer(node)
        # An operator's own checks say whether it takes these integers.
        with suppress(ModelError):
            if is_static(node) and (
                self._product(add, node) or self._copy(add, node) or self._end(add, node)
            ):
                made = add.nodes
        for each in made:
            if is_paired(each) and _is_bytes(each.input(0)):
                self._levels[each.output] = each.input(0)
            self._producers.update(dict.fromkeys(each.outputs, each))
        self.nodes += made

    def _stored(self, tensor: Tensor) -> Tensor | None:
        found = self._levels.get(tensor) or tensor.levels
        return found if found is not None and _is_bytes(found) else None

    def _copy(self, add: Composer, node: Node) -> bool:
        """Move the integers, and dequantize afterwards."""
        operator = operator_of(node)
        if node.operator == "SELECT_V2" and node.derived:
            return self._mask(add, node)
        if not isinstance(operator, Move) or not (
            isinstance(operator, Selection) or node.operator in _COPIES
        ):
            return False
        places = range(len(node.inputs)) if operator.sources is None else operator.sources
        stored = {place: self._stored(tensor) for place in places if (tensor := node.optional(place))}
        first, *others = stored.values()
        if (
            first is None
            or not all(each and alike(first, each) for each in others)
            or operator.activation != "NONE"
        ):
            return False
        inputs = [stored.get(place, tensor) for place, tensor in enumerate(node.inputs)]
        moved = add.several(
            node.operator, *inputs, outputs=[add.like(first) for _ in node.outputs], **node.attributes
        )
        for integers, out in zip(moved, node.outputs, strict=True):
            add("DEQUANTIZE", in_place_of(integers, out), out=out, paired=True)
        return True

    def _mask(self, add: Composer, node: Node) -> bool:
        """Zeros past a live size must not keep a product from the integers that it has at a fixed one."""
        inside, real, fill = node.operands
        if (stored := self._stored(real)) is None or fill.data is None or fill.size != 1 or fill.data.any():
            return False
        zero = add.constant(np.array(stored.zero_point, stored.dtype), stored.quantization)
        stored.masked = real.masked
        masked = in_place_of(add("SELECT_V2", inside, stored, zero, out=add.like(stored)), node.output)
        masked.fillings = node.output.fillings
        add("DEQUANTIZE", masked, out=node.output, paired=True)
        return True

    def _product(self, add: Composer, node: Node) -> bool:
        """Multiply the integers, and scale their sums to floats."""
        operator = operator_of(node)
        if not isinstance(operator, Product):
            return False
        real, weights, bias = operator.operands(node)
        x, w = self._stored(real), self._levels.get(weights) or weights.levels
        if x is None or w is None or w.dtype.itemsize > 1 or w.blocks or operator.activation != "NONE":
            return False
        if operator.work(node) > _DEEPEST * node.output.size:
            return False
        w = w if w.dtype == np.int8 or (w.dtype == x.dtype and w.data is None) else _as_type(add, w, np.int8)
        whole = None if bias is None else _whole_bias(bias, x, w)
        operands = dict(zip(operator.positions, (x, w, whole), strict=True))
        inputs = [operands.get(place, tensor) for place, tensor in enumerate(node.inputs)]
        if bias is None or whole is not None:
            add.again(node, *inputs, out=node.output)
        else:
            sums = in_place_of(add.again(node, *inputs), node.output)
            add("ADD", sums, add("RESHAPE", bias, [-1]), out=node.output)
        return True

    def _end(self, add: Composer, node: Node) -> bool:
        """Have the node before a QUANTIZE give integers itself. Moves and one clamp may lie between them."""
        if node.operator != "QUANTIZE" or node.input(0).dtype != np.float32 or not _is_bytes(node.output):
            return False
        if (stored := self._levels.get(node.input(0))) is not None:
            if alike(stored, node.output):
                return bool(add("RESHAPE", stored, list(stored.shape), out=node.output))
            return bool(add("QUANTIZE", stored, out=node.output))
        y, moves, clamps = node.output, list[Node](), list[Node]()
        source = node
        while True:
            x = source.input(0)
            if self._uses[x] != 1 or x not in self._producers:
                return False
            source = self._producers[x]
            if source.operator in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE") and is_static(
                source
            ):
                moves.append(source)
            elif source.operator in CLAMPS and not clamps and source.input(0) not in self._levels:
                clamps.append(source)
            else:
                break
        if source.operator == "CONCATENATION" and not moves and not clamps:
            return self._joined(add, source, y)
        inputs = self._integer_inputs(source, y) if is_static(source) else None
        if inputs is None or (clamps and not isinstance(operator_of(source), Activated)):
            return False
        attributes = dict(source.attributes)
        if clamps:
            if operator_of(source).activation != "NONE":
                return False
            attributes["fused_activation_function"] = clamps[0].operator
        # An operator gives the type that it takes. The other type of 8 bits only has another zero point.
        result = _shifted(y, (inputs[operator_of(source).typed_like] or y).dtype)
        [result] = add.several(
            source.operator, *inputs, outputs=[in_place_of(result, source.output)], **attributes
        )
        add.nodes[0].origins = tuple(
            dict.fromkeys(o for each in (source, *clamps, node) for o in each.origins)
        )
        if result.dtype != y.dtype:
            result = add("QUANTIZE", result, out=in_place_of(add.like(y), result))
        for move in reversed(moves):
            result = add.again(move, result, *move.inputs[1:], out=in_place_of(add.like(y), move.output))
        add.nodes[-1].outputs = [y]
        return True

    def _joined(self, add: Composer, join: Node, y: Tensor) -> bool:
        """Pieces with steps of their own take the result's, each as it is made."""
        stored = [self._stored(piece) for piece in join.operands]
        if None in stored or not is_static(join):
            return False
        pieces = [
            x if alike(x, y) else add("QUANTIZE", x, out=in_place_of(add.like(y), real))
            for x, real in zip(filter(None, stored), join.operands, strict=True)
        ]
        return bool(add.again(join, *pieces, out=y))

    def _integer_inputs(self, node: Node, y: Tensor) -> list[Tensor | None] | None:
        operator = operator_of(node)
        if isinstance(operator, Product):
            x = operator.operands(node)[0]
            return node.inputs if x.quantized else None
        if isinstance(operator, Formula) and node.operator not in ("CAST", "DEQUANTIZE"):
            stored = [self._stored(tensor) for tensor in node.operands]
            # Devices take an inexact formula from a table, which has room for one input.
            return stored if None not in stored and (operator.exact or len(stored) == 1) else None
        first = self._stored(node.input(0)) if node.operator in _ROUNDING_ONCE + _BLENDS else None
        if first is None or (node.operator in _BLENDS and not alike(first, y)):
            return None
        return [first, *node.inputs[1:]]


def _is_bytes(tensor: Tensor) -> bool:
    """Whether it has 8 bits and one scale."""
    return (
        tensor.quantization is not None and not tensor.quantization.per_channel and tensor.dtype.itemsize == 1
    )


def _shifted(tensor: Tensor, dtype: np.dtype) -> Tensor:
    """A new tensor of this 8-bit type, for the same real values."""
    found, shift = tensor.quantization, int(np.iinfo(dtype).min) - int(np.iinfo(tensor.dtype).min)
    assert found is not None
    zeros = tuple(zero + shift for zero in found.zero_points)
    return Tensor(
        f"{tensor.name}/{dtype}", tensor.shape, dtype, Quantization(found.scales, zeros, found.axis)
    )


def _as_type(add: Composer, tensor: Tensor, kind: type) -> Tensor:
    out = _shifted(tensor, np.dtype(kind))
    if tensor.data is None:
        return add("QUANTIZE", tensor, out=in_place_of(out, tensor))
    return replace(out, data=(tensor.data ^ tensor.dtype.type(128)).view(kind))


def _whole_bias(bias: Tensor, x: Tensor, w: Tensor) -> Tensor | None:
    """The bias in steps of the sums, if it is a whole number of those. Another is added as a float."""
    assert w.quantization is not None
    if bias.data is None or len(w.quantization.scales) not in (1, bias.size):
        return None
    with np.errstate(all="ignore"):
        steps = bias.data.ravel() / (x.scale * np.array(w.quantization.scales))
        whole = np.rint(steps)
        fits = (np.abs(steps - whole) <= 1e-6 * np.abs(whole)) & (np.abs(whole) < 2**30)
    return (
        Tensor(bias.name, whole.shape, np.dtype(np.int32), data=whole.astype(np.int32))
        if fits.all()
        else None
    )
