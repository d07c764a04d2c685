"""What a model's file says of a compiled net: its metadata, and the nodes behind its inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from atoll.errors import ModelError
from atoll.graph import Graph, Model, Node, Tensor
from atoll.system.once import once

if TYPE_CHECKING:
    from atoll.compiler.ports import Port
    from atoll.formats.tflite.metadata import TensorMetadata

# These change only the shape or the type of a tensor.
PASSIVE = frozenset({"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE", "CAST"})


def trained_shape(model: Model) -> tuple[int, ...] | None:
    """That of a model's one image, if its height and width are open and Ultralytics' exporter names them."""
    from atoll.formats.tflite import metadata

    pattern = model.inputs[0].signature if len(model.inputs) == 1 else None
    if not pattern or pattern[1:] not in ((3, -1, -1), (1, -1, -1), (-1, -1, 3)):
        return None
    try:
        size = metadata.read(model).ultralytics.get("imgsz")
    except ModelError:
        return None
    match size:
        case [int(height), int(width)] if min(height, width) > 1:
            return (1, height, width, 3) if pattern[3] == 3 else (1, pattern[1], height, width)
    return None


class ModelDescription:
    """`graph` is the whole model, and the ports are those of the net that was compiled from it."""

    specialised: Graph | None = None  # Stands in where the file's own nodes show too little.

    def __init__(
        self, graph: Model, inputs: Sequence[Port], outputs: Sequence[Port], signature: str | None = None
    ) -> None:
        from atoll.formats.tflite import metadata  # A warm start reads no model.

        self.inputs, self.outputs = inputs, outputs
        # A package does not say which signature it was saved with, but its inputs show it.
        graphs: dict[str | None, Graph] = {None: graph}
        graphs |= {key: entry.graph for key, entry in graph.signatures.items()}
        names = [port.name for port in inputs]
        fitting = (key for key, each in graphs.items() if [t.name for t in each.inputs] == names)
        self.signature = signature or next(fitting, None)
        self.graph = graphs[self.signature]  # The subgraph that runs.
        self.metadata = metadata.Metadata([], [])
        self._blank = metadata.TensorMetadata()
        self.fault: ModelError | None = None  # Why the metadata is blank, if it is damaged.
        if self.graph is graph:
            try:
                self.metadata = metadata.read(graph)
            except ModelError as error:
                self.fault = error

    @property
    def input_metadata(self) -> TensorMetadata:
        return next(iter(self.metadata.inputs), self._blank)

    @property
    def label_file(self) -> bytes | None:
        return self.metadata.label_file if self._gives_own_outputs else None

    @property
    def export(self) -> dict[str, object]:
        """What Ultralytics' exporter says of the outputs: "task", "names", "end2end" and so on."""
        return self.metadata.ultralytics if self._gives_own_outputs else {}

    @once
    def producers(self) -> dict[Tensor, Node]:
        return self.structure.producers()

    @property
    def structure(self) -> Graph:
        return self.specialised or self.graph

    def output(self, place: int) -> Tensor | None:
        return self.specialised.outputs[place] if self.specialised else self._stored_output(place)

    def _stored_output(self, place: int) -> Tensor | None:
        index = self.outputs[place].index
        name = self.outputs[place].name
        return next(
            (
                t
                for t in (*self.graph.outputs, *self.graph.tensors())
                if (t.name == name if index is None else t.index == index)
            ),
            None,
        )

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
        return any(self._stored_output(place) in self.graph.outputs for place in range(len(self.outputs)))
