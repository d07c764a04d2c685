"""The cpu's rules for convolutions, fully connected layers and matrix products."""

from __future__ import annotations

from atoll.devices.cpu.generating.lowering import scaled
from atoll.devices.cpu.generating.lowering.context import CpuLowering, lowers
from atoll.devices.cpu.generating.lowering.layers import CpuLayer
from atoll.devices.cpu.generating.lowering.winograd import Winograd
from atoll.devices.fusion.lowering import products, transposed
from atoll.devices.fusion.lowering.windows import WindowNode
from atoll.graph import Node


@lowers("CONV_2D", "CONV_3D")
def convolution(low: CpuLowering, node: Node) -> None:
    layer = CpuLayer(low, node)
    layer.lift()
    if WindowNode.of(node).tile:
        return layer.finish(layer.biased(Winograd(layer, low.view(layer.x)).term()))
    products.convolution(layer)


@lowers("FULLY_CONNECTED")
def fully_connected(low: CpuLowering, node: Node) -> None:
    if scaled.suits_tile(node):
        return scaled.fully_connected(low, node)
    products.fully_connected(CpuLayer(low, products.with_float_weights(low, node)))


@lowers("BATCH_MATMUL", takes_expressions=True)
def batch_matmul(low: CpuLowering, node: Node) -> None:
    products.batch_matmul(CpuLayer(low, node))


@lowers("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transposed_convolution(low: CpuLowering, node: Node) -> None:
    transposed.transposed_convolution(CpuLayer(low, node))
