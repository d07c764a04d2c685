"""A step's kernels and weights on a GPU, and the graphs that launch them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from atoll.devices.cuda.cards import OVERLAPPING
from atoll.devices.cuda.running.gpu import Gpu, checked, driver
from atoll.devices.protocol import Artifact


class LoadedStep:
    def __init__(self, gpu: Gpu, artifact: Artifact) -> None:
        self.gpu, self.description = gpu, artifact.description
        weights = artifact.sections["weights"]
        with gpu:
            modules = [self._module(artifact, place) for place in range(self.description["modules"])]
            self._kernels = [
                checked(driver.cuModuleGetFunction(modules[launch["module"]], launch["kernel"].encode()))
                for launch in self.description["launches"]
            ]
            self.weights = gpu.memory(self, weights.size)
            gpu.copy(self.weights, weights.ctypes.data, weights.size)

    def _module(self, artifact: Artifact, place: int) -> object:
        """Machine code suits only the card that it was made for, and drivers no older. PTX suits any."""
        native = artifact.sections.get(f"cubin{place}")
        loaded = None if native is None else driver.cuModuleLoadData(native.ctypes.data)
        if loaded is None or loaded[0]:
            loaded = driver.cuModuleLoadData(artifact.sections[f"ptx{place}"].ctypes.data)
        return self.gpu.own(self, driver.cuModuleUnload, checked(loaded))

    def graph(self, holder: object, regions: Sequence[int], events: Sequence[object] = ()) -> object:
        """All the launches in a row, on this memory. With `events`, one is recorded around each."""
        graph = checked(driver.cuGraphCreate(0))
        try:
            nodes = [self._node(graph, place, regions) for place in range(len(self._kernels))]
            overlaps = self.description["generation"] >= OVERLAPPING and not events
            if events:
                marks = [checked(driver.cuGraphAddEventRecordNode(graph, [], 0, event)) for event in events]
                nodes = [*itertools.chain(*zip(marks, nodes, strict=False)), marks[-1]]
            for before, after in itertools.pairwise(nodes):
                _connect(graph, before, after, overlaps)
            return self.gpu.own(
                holder, driver.cuGraphExecDestroy, checked(driver.cuGraphInstantiate(graph, 0))
            )
        finally:
            driver.cuGraphDestroy(graph)

    def _node(self, graph: object, place: int, regions: Sequence[int]) -> object:
        launch, node = self.description["launches"][place], driver.CUDA_KERNEL_NODE_PARAMS()
        values = np.array([regions[region] + offset for region, offset in launch["arguments"]], np.int64)
        pointers = values.ctypes.data + values.itemsize * np.arange(values.size)
        node.func, node.kernelParams = self._kernels[place], pointers.ctypes.data
        node.gridDimX, node.gridDimY, node.gridDimZ = launch["blocks"], 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = launch["threads"], 1, 1
        return checked(driver.cuGraphAddKernelNode(graph, [], 0, node))


def _connect(graph: object, before: object, after: object, overlaps: bool) -> None:
    edge = driver.CUgraphEdgeData()
    if overlaps:
        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    # In CUDA 13 the function that takes an edge's data took over the plain name.
    if not hasattr(driver, "cuGraphAddDependencies_v2"):
        checked(driver.cuGraphAddDependencies(graph, [before], [after], [edge], 1))
    elif overlaps:
        checked(driver.cuGraphAddDependencies_v2(graph, [before], [after], [edge], 1))
    else:
        checked(driver.cuGraphAddDependencies(graph, [before], [after], 1))
