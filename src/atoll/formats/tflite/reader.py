"""From the bytes of a .tflite file to a verified graph."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from atoll.errors import ModelError
from atoll.formats.flatbuffer import OUTSIDE, UNKNOWN_TAG, Record, unknown
from atoll.formats.marks import format_of
from atoll.formats.tflite import attachments, constants, options, schema
from atoll.formats.tflite.cases import as_composite
from atoll.formats.tflite.saving import SavableModel
from atoll.graph import Graph, Node, Quantization, Signature, Tensor, limits
from atoll.graph.tensor import NARROW
from atoll.graph.verify import verify

if TYPE_CHECKING:
    from mmap import mmap

T = TypeVar("T")

_LONGEST_OPERATOR = 1024  # Each node repeats its name in messages and plans.


def read(data: bytes | bytearray | memoryview | mmap) -> SavableModel:
    """The model in `data`. Constants are views of that buffer."""
    view = memoryview(data).toreadonly().cast("B")
    if format_of(bytes(view[:8])) != "tflite":
        raise ModelError("the file is not a .tflite model: it looks like ONNX")
    if len(view) > limits.MAX_FILE_BYTES:
        raise ModelError(f"the file is larger than the limit of {limits.MAX_FILE_BYTES:,} bytes")
    return _Reader(view).model()


def _pick(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"the file is damaged: it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _operator_name(record: Record) -> str:
    # Codes up to 127 were once kept in a byte, and older converters fill in only that.
    code = max(record["builtin_code"], record["deprecated_builtin_code"])
    if code != schema.CODES["CUSTOM"]:
        return schema.BUILTINS[code] if 0 <= code < len(schema.BUILTINS) else f"BUILTIN_{code}"
    name = record["custom_code"] or "CUSTOM"
    if len(name) > _LONGEST_OPERATOR:
        raise ModelError(f"the file is damaged: an operator's name has {len(name):,} characters")
    if not name.isprintable():  # Operators' names go into messages and plans as they are.
        name = repr(name)[1:-1]
    return schema.CUSTOM_PREFIX + name if name in schema.CODES else name


def _quantization(record: Record | None, tensor: Tensor) -> Quantization | None:
    # A range without a scale is a note from training, which no runtime uses.
    if not record or not record["scale"]:
        return None
    scales, axis = record["scale"], record["quantized_dimension"]
    if scales == (0.0,) and (tensor.data is None or tensor.dtype.itemsize > 2):
        return None  # Some converters say "not quantized" this way.
    zero_points = record["zero_point"] or (0,)
    if len(zero_points) == 1:
        zero_points *= len(scales)
    # Older converters give a depthwise bias its filter's axis, 3.
    if not 0 <= axis < tensor.rank and (tensor.rank == 1 or len(scales) == 1):
        axis = 0
    return Quantization(scales, zero_points, axis)


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.record = record = schema.SCHEMA.decode(data, "Model")
        if record["version"] != schema.VERSION:
            raise ModelError(
                f"the file has schema version {record['version']}; only {schema.VERSION} is read"
            )
        self.buffers = [
            self.outside(buffer["offset"], buffer["size"]) or buffer["data"] or data[:0]
            for buffer in record["buffers"] or ()
        ]
        self.operators = [(_operator_name(code), code["version"]) for code in record["operator_codes"] or ()]
        names = [each["name"] or "" for each in record["subgraphs"] or ()]
        if not names:
            raise ModelError("the file holds no graph")
        self.main = SavableModel([], [], [], names[0])
        self.graphs = [self.main, *(Graph([], [], [], name) for name in names[1:])]
        self.values: dict[tuple[int, str, int], np.ndarray] = {}
        self.allowance = limits.MAX_EXPANSION * len(data) + limits.FREE_EXPANSION

    def model(self) -> SavableModel:
        if any(entry["name"] == schema.COMPRESSION for entry in self.record["metadata"] or ()):
            raise unknown(f"the file's weights are compressed by its {schema.COMPRESSION}")
        for graph, record in zip(self.graphs, self.record["subgraphs"], strict=True):
            self.fill(graph, record)
        main = self.main
        main.subgraphs = self.graphs
        fed = {graph: set(graph.inputs) for graph in self.graphs}
        for entry in self.record["signature_defs"] or ():
            # Tools that rewrite a model's inputs may leave its signature behind. It runs without one.
            with suppress(ModelError):
                signature = self.signature(entry)
                if fed[signature.graph].issuperset(signature.inputs.values()):
                    main.signatures[entry["signature_key"] or ""] = signature
        for entry in self.record["metadata"] or ():
            if entry["buffer"] < len(self.buffers):  # A model runs without it, so a stray entry is no error.
                main.metadata[entry["name"] or ""] = self.copy(self.buffers[entry["buffer"]])
        main.attachments = attachments.extract(self.data)
        self.bound(main.metadata.pop(schema.MAXIMA, b"[]"))
        verify(*self.graphs)
        return main

    def outside(self, offset: int, size: int) -> memoryview | None:
        """Bytes stored after the flatbuffer, as in files over 2 GiB. Offsets 0 and 1 mean none."""
        if offset <= 1:
            return None
        if offset + size > len(self.data):
            raise ModelError(OUTSIDE)
        return self.data[offset : offset + size]

    def spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise ModelError(f"the file unpacks to more than {limits.MAX_EXPANSION} times its size")

    def copy(self, raw: memoryview) -> bytes:
        # Copies are charged at a rate that lets them add up to a few times the file's size.
        self.spend(len(raw) * limits.MAX_EXPANSION // 4)
        return bytes(raw)

    def fill(self, graph: Graph, record: Record) -> None:
        entries, operators = record["tensors"] or (), record["operators"] or ()
        # Converters sometimes leave data in tensors that get their value in the run.
        written = {*(record["inputs"] or ()), *(i for each in operators for i in each["outputs"] or ())}
        tensors = [self.tensor(each, i, i in written) for i, each in enumerate(entries)]
        self.main.numbered[graph] = tensors
        for tensor, entry in zip(tensors, entries, strict=True):
            if entry["quantization"] and entry["quantization"]["details"]:
                self.blockwise(tensor, tensors, *entry["quantization"]["details"])
        graph.inputs = [_pick(tensors, i, "tensor") for i in record["inputs"] or ()]
        graph.outputs = [_pick(tensors, i, "tensor") for i in record["outputs"] or ()]
        graph.nodes = [self.node(each, i, tensors) for i, each in enumerate(operators)]

    def tensor(self, record: Record, index: int, written: bool) -> Tensor:
        name, shape, kind = record["name"] or "", record["shape"] or (), record["type"]
        signature = record["shape_signature"] or shape
        if len(signature) != len(shape):
            signature = shape
        tensor = Tensor(
            name,
            tuple(1 if size == -1 else size for size in shape) if -1 in shape else shape,
            options.dtype(kind, f"tensor {name!r}"),
            variable=record["is_variable"],
            index=index,
            storage=kind.lower() if kind.lower() in NARROW else None,
        )
        if -1 in signature:
            tensor.signature = tuple(
                -1 if n == -1 else m for n, m in zip(signature, tensor.shape, strict=True)
            )
        limits.check_shape(f"tensor {name!r}", tensor.shape, tensor.dtype.itemsize, constant=True)
        if record["external_buffer"]:
            raise ModelError(
                f"{tensor!r} is in another file (external_buffer); export the model with its weights inside"
            )
        if not written:
            tensor.data = self.constant(tensor, record)
        elif record["sparsity"]:
            raise ModelError(f"tensor {name!r} has a sparsity, which only constants may have")
        elif tensor.storage and tensor.dtype.kind != "f":
            raise ModelError(f"tensor {name!r} is computed in {kind}, which only constants may have")
        if tensor.variable and tensor.data is not None:
            self.spend(tensor.nbytes)
            if tensor.dtype.kind not in "biuf" or tensor.data.any():
                raise ModelError(f"the variable {tensor!r} has an initial value, but state starts at zero")
            tensor.data = None
        tensor.quantization = _quantization(record["quantization"], tensor)
        return tensor

    def constant(self, tensor: Tensor, record: Record) -> np.ndarray | None:
        raw = _pick(self.buffers, record["buffer"], "buffer") if record["buffer"] else self.data[:0]
        if tensor.dtype.kind not in "biufc":
            # No operator takes these, but they must count as constants for it to be named as the cause.
            opaque = np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
            tensor.dtype = opaque.dtype if raw else tensor.dtype
            return opaque if raw else None
        if record["sparsity"]:
            self.spend(tensor.nbytes + 4 * tensor.size)
            values = constants.densify(tensor, raw, record["sparsity"])
        elif not raw and tensor.size:
            return None
        else:
            key = (record["buffer"], record["type"], tensor.size)
            if key not in self.values:
                self.values[key] = constants.unpack(tensor, raw, tensor.size)
                self.spend(tensor.nbytes if self.values[key].flags.writeable else 0)
            values = self.values[key]
        values.flags.writeable = False
        return values.reshape(tensor.shape)

    def blockwise(self, tensor: Tensor, tensors: list[Tensor], scheme: str, details: Record) -> None:
        if scheme != "BlockwiseQuantization":
            raise unknown(f"{tensor!r} has {scheme or f'QuantizationDetails of type {details[UNKNOWN_TAG]}'}")
        scales = _pick(tensors, details["scales"], "tensor")
        zero_points = None if (index := details["zero_points"]) < 0 else _pick(tensors, index, "tensor")
        self.spend(6 * scales.size)
        block = details["block_shape"] or (*[1] * (tensor.rank - 1), details["block_size"])
        tensor.quantization = constants.blockwise(tensor, block, scales, zero_points)

    def node(self, record: Record, position: int, tensors: list[Tensor]) -> Node:
        operator, version = _pick(self.operators, record["opcode_index"], "operator code")
        inputs = [None if i == -1 else _pick(tensors, i, "tensor") for i in record["inputs"] or ()]
        outputs = [_pick(tensors, i, "tensor") for i in record["outputs"] or ()]
        where = f"node {position} ({operator})"
        options.check_version(operator, version, where)
        attributes = self.attributes(operator, record, where)
        if record["intermediates"]:
            attributes["intermediates"] = tuple(_pick(tensors, i, "tensor") for i in record["intermediates"])
        node = Node(operator, inputs, outputs, attributes, (position,))
        if operator == "STABLEHLO_CASE":
            numbers = attributes.get("branch_subgraph_indices", ())
            node = as_composite(node, [_pick(self.graphs, each, "subgraph") for each in numbers], where)
        self.main.versions[node] = version
        options.check_implied(node, where)
        return node

    def attributes(self, operator: str, record: Record, where: str) -> Record:
        if operator not in schema.CODES:
            large = self.outside(record["large_custom_options_offset"], record["large_custom_options_size"])
            return {"custom_options": self.copy(large or record["custom_options"] or self.data[:0])}
        table, fields = options.stored(operator, record, where)
        attributes: Record = {}
        for _, name, kind, _ in schema.SCHEMA.fields(table):
            value = fields[name]
            if name.endswith("_subgraph_index"):
                attributes[name.removesuffix("_index")] = _pick(self.graphs, value, "subgraph")
            elif kind == "TensorType":
                attributes[name] = options.dtype(value, f"the {name} of {where}")
            elif value is not None:
                attributes[name] = self.copy(value) if kind == "bytes" else value
        return attributes

    def signature(self, record: Record) -> Signature:
        graph = _pick(self.graphs, record["subgraph_index"], "subgraph")
        inputs, outputs = (
            {
                each["name"] or "": _pick(self.main.numbered[graph], each["tensor_index"], "tensor")
                for each in side or ()
            }
            for side in (record["inputs"], record["outputs"])
        )
        return Signature(graph, inputs, outputs)

    def bound(self, entry: bytes) -> None:
        try:
            for graph, index, maximum in json.loads(entry):
                tensor = _pick(self.main.numbered[_pick(self.graphs, graph, "subgraph")], index, "tensor")
                tensor.maximum = tuple(int(size) for size in maximum)
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise ModelError(f"the file is damaged: its metadata {schema.MAXIMA!r} is unreadable") from None
