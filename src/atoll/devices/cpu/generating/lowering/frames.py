"""Sampling a frame."""

from __future__ import annotations

from atoll.devices.cpu.generating.kernels.sampler import Sampler
from atoll.devices.cpu.generating.lowering.context import CpuLowering, lowers
from atoll.devices.cpu.running.interface import Base, Frame
from atoll.devices.fusion.language import I64, U8
from atoll.devices.fusion.views import View, dense_strides
from atoll.graph import Node, Tensor
from atoll.operators import operator_of
from atoll.operators.frames import OUTSIDE, SampleFrame


@lowers(SampleFrame.name)
def sample_frame(low: CpuLowering, node: Node) -> None:
    views = [view if _is_dense(view) else low.dense(view) for view in map(low.view, node.operands)]
    planes, (rows, columns, settings) = views[:3], views[3:]
    home = low.placement.place(node.output)
    out = home if _is_dense(home) else View.new(home.shape, U8)
    _, *axes = out.axes
    order = (1, 0, 2) if operator_of(node, SampleFrame).planar else (0, 2, 1)

    def shared(view: View) -> View:
        """The same table for every row."""
        return view.with_axes([(rows.shape[0], 0)])._replace(reach=view.size)

    low.shared.faults.append(OUTSIDE)
    lengths = [_length(low, node.input(n), plane) for n, plane in enumerate(planes)]
    tables = [*map(shared, (*planes, *lengths)), rows, *map(shared, (columns, settings, low.shared.fault))]
    low.launch(Sampler(1, len(low.shared.faults)), [*tables, out.with_axes([axes[axis] for axis in order])])
    low.define(node.output, out)


def _length(low: CpuLowering, tensor: Tensor, plane: View) -> View:
    """If a plane is all of an input, its length is that of the caller's array, which the entry has noted."""
    position = (plane.buffer.base or 0) - Base.ARRAYS
    if tensor.open_ended and 0 <= position < Frame.MOST_OPEN and plane.size == plane.buffer.nbytes:
        return low.shared.fault._replace(offset=Frame.LENGTHS - Frame.FAULT + position)
    return low.constant(I64.type(plane.size), shape=(1,))


def _is_dense(view: View) -> bool:
    return all(size == 1 or a == b for (size, a), b in zip(view.axes, dense_strides(view.shape), strict=True))
