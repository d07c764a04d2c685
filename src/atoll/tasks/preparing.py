"""The nodes that come before a model: sampling a frame, then scaling and quantizing its pixels."""

from __future__ import annotations

import numpy as np

from atoll.graph import Graph, Tensor
from atoll.graph.sampling import MAX_TAPS, Column, Row, Setting
from atoll.tasks.frames import MAX_FRAME_BYTES
from atoll.tasks.nodes import Sketch
from atoll.tasks.pixels import ImageLayout, Scaling
from atoll.tasks.stored import PortKind


def from_frame(wanted: PortKind, layout: ImageLayout, scaling: Scaling | None) -> Graph:
    """Takes three planes of any length, and the tables of `geometry`."""
    b = Sketch("frame")
    planes = [b.input(f"plane_{number}", (1,), "uint8") for number in range(3)]
    rows = b.input("rows", (layout.height, MAX_TAPS, Row.COUNT), "int32")
    columns = b.input("columns", (MAX_TAPS, Column.COUNT, layout.width), "int32")
    settings = b.input("settings", (Setting.COUNT,), "int32")
    form = {"channels": layout.channels, "planar": layout.planar}
    pixels = b.node("SAMPLE_FRAME", *planes, rows, columns, settings, **form)
    graph = b.build(_scaled(b, pixels, wanted, layout, scaling))
    for plane in graph.inputs[:3]:
        plane.maximum = (MAX_FRAME_BYTES,)  # With no signature, that makes it open-ended.
    return graph


def from_pixels(wanted: PortKind, layout: ImageLayout, scaling: Scaling | None) -> Graph:
    """Takes pixels that already have the input's shape."""
    b = Sketch("pixels")
    return b.build(_scaled(b, b.input("pixels", wanted.shape, "uint8"), wanted, layout, scaling))


def _scaled(b: Sketch, x: Tensor, wanted: PortKind, layout: ImageLayout, scaling: Scaling | None) -> Tensor:
    if scaling is None:
        x = b.subtract(b.cast(x, "int32"), 128) if wanted.dtype == "int8" else x
    else:
        mean, std = (np.array(values).reshape((-1, 1, 1) if layout.planar else -1) for values in scaling)
        x = b.subtract(b.real(x), mean) if mean.any() else b.real(x)
        x = b.divide(x, std) if (std != 1).any() else x
        if wanted.scale:
            x = b.quantize(x, wanted.dtype, scale=wanted.scale, zero_point=wanted.zero_point)
    return b.reshape(x if x.dtype == wanted.dtype else b.cast(x, wanted.dtype), wanted.shape)
