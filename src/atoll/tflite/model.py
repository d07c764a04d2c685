"""What an interpreter's subgraphs share: the file, its description, the settings and the variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from atoll.dropins.settings import public_key
from atoll.store.source import Source
from atoll.system.once import once

if TYPE_CHECKING:
    from atoll.graph import Model, Tensor
    from atoll.runtime.stream import Stream

    # Only for the checker, since making these classes would lengthen every start.
    class TensorOutline(TypedDict):
        name: str
        shape: list[int]
        signature: list[int]
        dtype: str
        scales: Sequence[float]
        zero_points: Sequence[int]
        axis: int

    class SubgraphOutline(TypedDict):
        count: int  # Of its tensors, which the rest give by their numbers.
        inputs: list[int]
        outputs: list[int]
        records: list[tuple[int, TensorOutline]]
        variables: list[tuple[int, str]]

    class SignatureOutline(TypedDict):
        subgraph: int
        inputs: dict[str, int]
        outputs: dict[str, int]


def describe(tensor: Tensor) -> TensorOutline:
    """A tensor in the types of JSON."""
    quantization = tensor.quantization
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "signature": list(tensor.signature or ()),
        "dtype": tensor.dtype.str,
        "scales": quantization.scales if quantization else (),
        "zero_points": quantization.zero_points if quantization else (),
        "axis": quantization.axis if quantization else 0,
    }


def _outline(model: Model) -> dict[str, object]:
    """All that the usual calls need to know, so that a warm start does not parse the model."""
    from atoll.passes.variables import Variables

    variables = Variables(model)
    subgraphs = [
        {
            "count": len(model.numbered[graph]),
            "inputs": [tensor.index for tensor in graph.inputs],
            "outputs": [tensor.index for tensor in graph.outputs],
            "records": [(tensor.index, describe(tensor)) for tensor in (*graph.inputs, *graph.outputs)],
            "variables": [(t.index, variables.name(t)) for t in graph.tensors() if t.variable],
        }
        for graph in model.subgraphs
    ]
    signatures = {
        key: {
            "subgraph": model.subgraphs.index(signature.graph),
            "inputs": {name: signature.inputs[name].index for name in sorted(signature.inputs)},
            "outputs": {name: signature.outputs[name].index for name in sorted(signature.outputs)},
        }
        for key, signature in sorted(model.signatures.items())
    }
    operators = sorted({node.operator for graph in model.subgraphs for node in graph.nodes})
    return {"subgraphs": subgraphs, "signatures": signatures, "operators": operators}


class SharedModel:
    """Each subgraph and shape is a net of its own, but all have the same variables.

    The stream that ran last holds its variables itself, so that running it again copies nothing.
    """

    def __init__(self, origin: str | memoryview, settings: dict[str, object]) -> None:
        self.source = Source(origin, public_key=public_key())
        outline: dict = self.source.remember("interpreter", lambda: _outline(self.source.model()))
        self.subgraphs: list[SubgraphOutline] = outline["subgraphs"]
        self.signatures: dict[str, SignatureOutline] = outline["signatures"]
        self.operators: list[str] = outline["operators"]
        self.settings = settings
        self.holder: Stream | None = None
        self._variables: dict[str, np.ndarray] = {}

    @once
    def graph(self) -> Model:
        return self.source.model()

    def variables(self) -> dict[str, np.ndarray]:
        """The variables by name, to read or change. One that is absent has its initial value."""
        if self.holder is not None:
            self._variables.update(self.holder.state)
            self.holder = None
        return self._variables

    def lend(self, stream: Stream, initial: dict[str, np.ndarray]) -> None:
        """Put the variables into a stream that is about to run."""
        known = self.variables()
        stream.state = {
            name: known[name] if name in known and known[name].shape == value.shape else value
            for name, value in initial.items()
        }
        self.holder = stream
