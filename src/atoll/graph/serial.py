"""A graph's own serial form: a description that JSON holds, and sections of bytes.

It says all that a graph can. Whatever comes back from it is as untrusted as any model.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Any, TypeVar

import numpy as np

from atoll.errors import ModelError
from atoll.graph import limits
from atoll.graph.graph import Graph, Node
from atoll.graph.model import Model, Signature
from atoll.graph.tensor import NARROW, STRING, TYPES, Quantization, Shape, Tensor

Description = Mapping[str, Any]
Sections = Mapping[str, np.ndarray]
Item = TypeVar("Item")

_TYPES = {**TYPES, "bytes8": STRING}  # The second is what NumPy makes of a string constant.


def serialise(graph: Graph) -> tuple[Description, Sections]:
    """The sections share memory with the graph's constants."""
    writer = _Describer(graph)
    return writer.model(Model.of(graph)), writer.sections


def deserialise(description: Description, sections: Sections) -> Model:
    """The constants share memory with the sections."""
    try:
        return _Rebuilder(description, sections).model()
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ModelError(f"the graph's description is damaged: {error!r:.200}") from None


class _Describer:
    """Numbers graphs, tensors and sections as it meets them."""

    def __init__(self, first: Graph) -> None:
        self.sections: dict[str, np.ndarray] = {}
        self._graphs, self._numbers = [first], {first: 0}
        self._tensors: dict[Tensor, int] = {}

    def model(self, model: Model) -> Description:
        signatures = {
            key: [self._number(way.graph), *({k: self._use(t) for k, t in side.items()} for side in sides)]
            for key, way in model.signatures.items()
            for sides in [(way.inputs, way.outputs)]
        }
        return {
            "subgraphs": list(map(self._number, model.subgraphs)),
            "signatures": signatures,
            "metadata": {name: self._section(bytes(data)) for name, data in model.metadata.items()},
            "attachments": self._section(bytes(model.attachments)),
            # This list grows as branches and loop bodies are met.
            "graphs": [self._graph(graph, model) for graph in self._graphs],
            "tensors": list(map(self._tensor, self._tensors)),
        }

    def _graph(self, graph: Graph, model: Model) -> Description:
        numbered = model.numbered.get(graph) or Model.of(graph).numbered.get(graph, [])
        return {
            "name": graph.name,
            "inputs": list(map(self._use, graph.inputs)),
            "outputs": list(map(self._use, graph.outputs)),
            "nodes": list(map(self._node, graph.nodes)),
            "numbered": list(map(self._use, numbered)),
        }

    def _node(self, node: Node) -> Description:
        return {
            "operator": node.operator,
            "inputs": list(map(self._use, node.inputs)),
            "outputs": list(map(self._use, node.outputs)),
            "attributes": {name: self._value(value) for name, value in node.attributes.items()},
            "origins": self._value(node.origins),
        }

    def _tensor(self, tensor: Tensor) -> Description:
        fields = {"name": tensor.name, "shape": self._value(tensor.shape), "type": tensor.dtype.name}
        for name in ("quantization", "signature", "maximum", "dynamic", "variable", "index", "storage"):
            if (value := getattr(tensor, name)) is not None and value is not False:
                fields[name] = self._value(value)
        if tensor.size_names is not None:
            fields["size_names"] = list(tensor.size_names)
        if (data := tensor.data) is None:
            return fields
        if (data.shape, data.dtype) != (tensor.shape, tensor.dtype):
            raise ModelError(f"the constant {tensor!r} holds {data.dtype}{list(data.shape)}")
        # No operator reads the value of a string or a list, but it must still count as a constant.
        return {**fields, "data": self._section(data if data.dtype.kind in "biufc" else b"")}

    def _value(self, value: object) -> object:
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if isinstance(value, Graph):
            return {"graph": self._number(value)}
        if isinstance(value, Tensor):
            return {"tensor": self._use(value)}
        if isinstance(value, Quantization) and (blocks := value.blocks):
            arrays = blocks.scales.astype("<f4"), blocks.zero_points.astype("<i2")
            return {"blocks": [list(blocks.shape), list(blocks.scales.shape), *map(self._section, arrays)]}
        if isinstance(value, Quantization):
            scales, zero_points = np.array(value.scales, "<f4"), np.array(value.zero_points, "<i8")
            return {"quantization": [self._section(scales), self._section(zero_points), int(value.axis)]}
        if isinstance(value, np.dtype):
            return {"type": value.name}
        if isinstance(value, bytes | memoryview):
            return {"bytes": self._section(bytes(value))}
        if isinstance(value, tuple | list):
            return list(map(self._value, value))
        if not isinstance(value, int | float | str | None):
            raise ModelError(f"a graph cannot hold {value!r:.80}")
        return value

    def _section(self, data: np.ndarray | bytes) -> str:
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.ascontiguousarray(data)
        self.sections[name := str(len(self.sections))] = array.reshape(-1).view(np.uint8)
        return name

    def _number(self, graph: Graph) -> int:
        if self._numbers.setdefault(graph, len(self._graphs)) == len(self._graphs):
            self._graphs.append(graph)
        return self._numbers[graph]

    def _use(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self._tensors.setdefault(tensor, len(self._tensors))


class _Rebuilder:
    def __init__(self, description: Description, sections: Sections) -> None:
        self._description, self._sections = description, sections
        self._first = Model([], [], [])
        self._graphs = [self._first, *(Graph([], [], []) for _ in description["graphs"][1:])]
        self._tensors = list(map(self._tensor, description["tensors"]))

    def model(self) -> Model:
        model, description, sections = self._first, self._description, self._sections
        for graph, fields in zip(self._graphs, description["graphs"], strict=True):
            graph.inputs, graph.outputs = self._used(fields["inputs"]), self._used(fields["outputs"])
            graph.name, graph.nodes = _of(str, fields["name"]), list(map(self._node, fields["nodes"]))
            if fields["numbered"]:
                model.numbered[graph] = self._used(fields["numbered"])
        model.subgraphs = [_at(self._graphs, number) for number in description["subgraphs"]]
        model.metadata = {name: sections[data].tobytes() for name, data in description["metadata"].items()}
        model.attachments = sections[description["attachments"]].tobytes()
        for key, (number, *sides) in description["signatures"].items():
            inputs, outputs = (dict(zip(side, self._used(side.values()), strict=True)) for side in sides)
            model.signatures[key] = Signature(_at(self._graphs, number), inputs, outputs)
        return model

    def _node(self, fields: Description) -> Node:
        inputs = [None if number is None else _at(self._tensors, number) for number in fields["inputs"]]
        attributes = {name: self._value(value) for name, value in fields["attributes"].items()}
        operator, origins = _of(str, fields["operator"]), _shape(fields["origins"])
        return Node(operator, inputs, self._used(fields["outputs"]), attributes, origins)

    def _tensor(self, fields: Description) -> Tensor:
        tensor = Tensor(_of(str, fields["name"]), _shape(fields["shape"]), _TYPES[fields["type"]])
        tensor.signature, tensor.maximum = (
            _shape(fields[name]) if name in fields else None for name in ("signature", "maximum")
        )
        tensor.dynamic, tensor.variable = "dynamic" in fields, "variable" in fields
        if "size_names" in fields:
            tensor.size_names = tuple(_of(str | None, name) for name in fields["size_names"])
        tensor.index = _of(int | None, fields.get("index"))
        tensor.storage = fields["storage"] if fields.get("storage") in NARROW else None
        if "blocks" in fields.get("quantization", ()):
            tensor.quantization = self._blocks(*fields["quantization"]["blocks"])
        elif "quantization" in fields:
            tensor.quantization = self._quantization(*fields["quantization"]["quantization"])
        if "data" in fields:
            limits.check_shape(tensor, tensor.shape, constant=True)
            if tensor.dtype.kind in "biufc":
                tensor.data = np.frombuffer(self._sections[fields["data"]], tensor.dtype).reshape(
                    tensor.shape
                )
            else:
                tensor.data = np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
                tensor.dtype = tensor.data.dtype
        return tensor

    def _quantization(self, scales: str, zero_points: str, axis: int) -> Quantization:
        lists = self._sections[scales].view("<f4").tolist(), self._sections[zero_points].view("<i8").tolist()
        return Quantization(tuple(lists[0]), tuple(lists[1]), _of(int, axis))

    def _blocks(self, block: list[int], counts: list[int], scales: str, zero_points: str) -> Quantization:
        arrays = self._sections[scales].view("<f4"), self._sections[zero_points].view("<i2")
        return Quantization.blockwise(_shape(block), *(array.reshape(_shape(counts)) for array in arrays))

    def _value(self, value: object) -> object:
        match value:
            case list() | tuple():
                return tuple(map(self._value, value))
            case {"graph": int(number)}:
                return _at(self._graphs, number)
            case {"tensor": int(number)}:
                return _at(self._tensors, number)
            case {"quantization": [str(scales), str(zero_points), int(axis)]}:
                return self._quantization(scales, zero_points, axis)
            case {"type": str(name)}:
                return _TYPES[name]
            case {"bytes": str(section)}:
                return self._sections[section].tobytes()
        return _of(int | float | str | None, value)

    def _used(self, numbers: Iterable[int]) -> list[Tensor]:
        return [_at(self._tensors, number) for number in numbers]


def _of(kind: type | UnionType, given: Item) -> Item:
    if not isinstance(given, kind):
        raise TypeError(f"{given!r:.40} is of the wrong type")
    return given


def _at(items: list[Item], number: int) -> Item:
    if number < 0:
        raise IndexError(number)
    return items[number]


def _shape(sizes: list[int]) -> Shape:
    return tuple(_of(int, size) for size in sizes)
