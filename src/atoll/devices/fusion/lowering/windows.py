"""Padding, settled before anything is lowered so that no kernel needs an edge case.

Dense convolutions and pools read an image that really is padded, which its producer writes in place. A
kernel that pads for itself absorbs a PAD before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from atoll.devices.fusion.views import View, dense_strides
from atoll.graph import Graph, Node, Tensor
from atoll.graph.tensor import Extent, Filling
from atoll.operators import arithmetic, operator_of
from atoll.operators.assemblies import Pad
from atoll.operators.compose import Composer
from atoll.operators.definition import Elementwise
from atoll.operators.geometry import Axis
from atoll.operators.pools import Pool
from atoll.operators.products import Product
from atoll.operators.windows import Windowed

_WINDOWED = ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D")


@dataclass(eq=False)
class WindowNode(Node):
    """A windowed node once its padding is settled. Its own attributes no longer say where the windows lie."""

    axes: tuple[Axis, ...] = ()
    tile: tuple[int, ...] = ()
    rectified: bool = False  # Its input is known not to be negative.

    @staticmethod
    def of(node: Node) -> WindowNode:
        assert isinstance(node, WindowNode)
        return node


def settle_padding(
    graph: Graph,
    best_tile: Callable[[Node, Sequence[Axis]], tuple[int, ...]] = lambda node, axes: (),
    pads_itself: Callable[[Node, Sequence[Axis]], bool] = lambda node, axes: False,
) -> Graph:
    """Each windowed node gets its `axes`, a `tile` of outputs and, unless it pads itself, a padded input."""
    producers, consumers, returned = graph.producers(), graph.consumers(), set(graph.outputs)
    nodes: dict[Node, None] = {}
    padded: dict[object, Tensor] = {}
    for node in graph.nodes:
        if node.operator in _WINDOWED:
            x, axes, origins = node.input(0), list(operator_of(node, Windowed).axes(node)), node.origins
            before = producers.get(x)
            rectified, on_image = _rectifies(before), _through_padding(before, axes)
            tile = best_tile(node, on_image or axes) if node.operator == "CONV_2D" else ()
            tiled = [
                axis._replace(outputs=axis.outputs + -axis.outputs % size)
                for axis, size in zip(axes, tile, strict=False)
            ]
            margins = ((0, 0), *((axis.before, axis.after) for axis in tiled or axes), (0, 0))
            if pads_itself(node, axes):
                if before and on_image and len(consumers[x]) == 1 and x not in returned:
                    del nodes[before]
                    x, axes, origins = before.input(0), on_image, before.origins + origins
            elif any(map(any, margins)):
                fill = _least(x) if node.operator == "MAX_POOL_2D" and not rectified else arithmetic.zero(x)
                if (key := (x, margins, fill.item())) not in padded:
                    add = Composer(node)
                    padded[key] = add(
                        "PADV2", x, np.array(margins, np.int32), add.constant(fill, x.quantization)
                    )
                    if fill == arithmetic.zero(x):
                        padded[key].fillings = tuple(_zeros_after(x, padded[key], margins))
                    nodes.update(dict.fromkeys(add.nodes))
                x = padded[key]
            if on_image and node.operator in ("CONV_2D", "CONV_3D"):  # It may then pass over those zeros too.
                axes = on_image
            inputs = [x, *node.inputs[1:]]
            node = WindowNode(
                node.operator,
                inputs,
                node.outputs,
                node.attributes,
                origins,
                axes=tuple(axes),
                tile=tile,
                rectified=rectified,
            )
        nodes[node] = None
    return replace(graph, nodes=list(nodes))


def _zeros_after(x: Tensor, padded: Tensor, margins: Sequence[tuple[int, int]]) -> Iterator[Filling]:
    """Zeros past a live size are still there once more are put around them."""
    for extent, value, margin in x.filled_with(0):
        for axis, (old, new) in enumerate(
            zip(dense_strides(x.shape), dense_strides(padded.shape), strict=True)
        ):
            if (extent.capacity, extent.inner) == (x.shape[axis], old):
                yield Filling(Extent(padded.shape[axis], new, extent.size), value, margin + margins[axis][0])


def _rectifies(node: Node | None) -> bool:
    """Whether it gives floats of which none is below zero."""
    if node is None or node.outputs[0].dtype.kind != "f":
        return False
    clamps = isinstance(operator := operator_of(node), Elementwise | Product | Pool)
    return clamps and bool({operator.activation, node.operator} & {"RELU", "RELU6"})


def _least(tensor: Tensor) -> np.ndarray:
    return np.array(-np.inf if tensor.dtype.kind == "f" else np.iinfo(tensor.dtype).min, tensor.dtype)


def _through_padding(node: Node | None, axes: Sequence[Axis]) -> list[Axis] | None:
    """Windows on a node's result as they lie on its input, if it only puts zeros around an image."""
    if node is None or node.operator != "PAD" or node.optional(2) is not None:
        return None
    batch, *around, channels = operator_of(node, Pad).margins(node)
    sides = zip(axes, node.input(0).shape[1:-1], around, strict=True)
    moved = [axis._replace(size=size, before=axis.before + more) for axis, size, (more, _) in sides]
    return None if any((*batch, *channels)) else moved


def windows(image: View, axes: Sequence[Axis]) -> View:
    """A padded image as [batch, *outputs, channel, *taps]."""
    pairs = list(zip(axes, image.strides[1:-1], strict=True))
    outputs = [(axis.outputs, axis.stride * stride) for axis, stride in pairs]
    taps = [(axis.taps, axis.dilation * stride) for axis, stride in pairs]
    return image.with_axes([image.axes[0], *outputs, image.axes[-1], *taps])
