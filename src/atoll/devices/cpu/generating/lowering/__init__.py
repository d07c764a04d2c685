"""From a graph's nodes to kernels on views, fusing as it goes."""

from __future__ import annotations

# Importing these registers their rules.
from atoll.devices.cpu.generating.lowering import (  # noqa: F401
    complexes,
    control,
    depthwise,
    frames,
    functions,
    listings,
    products,
    rankings,
    scans,
    scatters,
    spectra,
)
from atoll.devices.cpu.generating.lowering.graphs import lower_into, refusal
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.cpu.running.interface import Base
from atoll.devices.fusion.language import I64
from atoll.devices.fusion.lowering.context import Shared
from atoll.devices.fusion.lowering.tensors import held_as
from atoll.devices.fusion.views import View
from atoll.devices.protocol import Control, Options
from atoll.graph import Graph

__all__ = ["lower", "refusal"]


def lower(graph: Graph, target: type[Vectors], options: Options, watch: Control) -> Shared:
    fault = View.new((1,), I64, base=Base.FAULT)
    shared, count = Shared(target, options.fuse, watch, fault), len(graph.inputs)
    arrays = [
        held_as(tensor, base=base) for base, tensor in enumerate([*graph.inputs, *graph.outputs], Base.ARRAYS)
    ]
    lower_into(shared, graph, arrays[:count], arrays[count:], bool(options.room and options.room.shared))
    return shared
