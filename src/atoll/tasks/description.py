"""What a model's file says of a compiled net: its metadata, and the nodes behind its inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from atoll.errors import ModelError
from atoll.formats.tflite import metadata
from atoll.graph import Graph, Model, Node, Tensor

if TYPE_CHECKING:
    from atoll.compiler.ports import Port

# These change only the shape or the type of a tensor.
PASSIVE = frozenset({"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE", "CAST"})


class ModelDescription:
    """`graph` is the whole model, and the ports are those of the net that was compiled from it."""

    def __init__(
        self, graph: Model, inputs: Sequence[Port], outputs: Sequence[Port], signature: str | None = None
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        # A package does not say which signature it was saved with, but its inputs show it.
        graphs: dict[str | None, Graph] = {None: graph}
        graphs |= {key: entry.graph for key, entry in graph.signatures.items()}
        names = [port.name for port in inputs]
        fitting = (key for key, each in graphs.items() if [t.name for t in each.inputs] == names)
        self.signature = signature or next(fitting, None)
        self.graph = graphs[self.signature]  # The subgraph that runs.
        self.metadata = metadata.Metadata([], [])
        self.fault: ModelError | None = None  # Why the metadata is blank, if it is damaged.
        if self.graph is graph:
            try:
                self.metadata = metadata.read(graph)
            except ModelError as error:
                self.fault = error

    @property
    def input_metadata(self) -> metadata.TensorMetadata:
        return next(iter(self.metadata.inputs), metadata.TensorMetadata())

    @property
    def label_file(self) -> bytes | None:
        return self.metadata.label_file if self._gives_own_outputs else None

    @property
    def export(self) -> dict[str, object]:
        """What Ultralytics' exporter says of the outputs: "task", "names", "end2end" and so on."""
        return self.metadata.ultralytics if self._gives_own_outputs else {}

    @cached_property
    def producers(self) -> dict[Tensor, Node]:
        return self.graph.producers()

    def output(self, place: int) -> Tensor | None:
        index = self.outputs[place].index
        return next((tensor for tensor in self.graph.tensors() if tensor.index == index), None)

    def last_node(self, place: int) -> Node | None:
        """The node that computes an output, past those that only change its shape or type."""
        tensor = self.output(place)
        node = self.producers.get(tensor) if tensor else None
        while node and node.operator in PASSIVE:
            node = self.producers.get(node.input(0))
        return node

    def constant(self, tensor: Tensor) -> np.ndarray | None:
        """A constant's real values, also where they are stored in a narrower type."""
        while (node := self.producers.get(tensor)) and node.operator in PASSIVE:
            tensor = node.input(0)
        if tensor.data is None:
            return None
        values = tensor.data.astype(np.float64)
        return (values - tensor.zero_point) * tensor.scale if tensor.quantized else values

    @property
    def _gives_own_outputs(self) -> bool:
        """The metadata does not describe inner tensors."""
        return any(self.output(place) in self.graph.outputs for place in range(len(self.outputs)))
