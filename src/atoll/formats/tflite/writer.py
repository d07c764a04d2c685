"""From a graph to the bytes of a .tflite file. The same graph always gives the same bytes."""

from __future__ import annotations

import json
import struct
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar, cast

import numpy as np

from atoll.errors import ModelError
from atoll.formats.flatbuffer import Record, Value
from atoll.formats.tflite import attachments, constants, options, schema
from atoll.graph import Graph, Model, Node, Signature, Tensor
from atoll.graph.tensor import BlockScales
from atoll.graph.verify import verify

T = TypeVar("T", bound=Hashable)

INLINE_BYTES = 3 << 29  # A flatbuffer ends at 2 GiB, so more constants than this are stored after it.
_ALIGNMENT = 64
_FIRST_VERSIONS = {"BROADCAST_TO": 2}  # Its version 1 was withdrawn. LiteRT takes 1 for every other.
_TYPE_NAMES = {dtype: name for name, dtype in reversed(schema.TYPES.items())}


def write(graph: Graph) -> bytes:
    """The model whose first graph this is. One that was read keeps its tensors' and graphs' numbers."""
    model = Model.of(graph)
    verify(model, *(signature.graph for signature in model.signatures.values()))
    return _Writer(model).model()


def custom_options(attributes: Mapping[str, Value]) -> bytes:
    """A custom operator's options: the bytes that it has, or else its attributes as a FlexBuffer map."""
    named = {k: v for k, v in attributes.items() if k not in ("custom_options", "intermediates")}
    if attributes.get("custom_options") or not named:
        return bytes(attributes.get("custom_options") or b"")
    from flatbuffers import flexbuffers

    plain = {k: v.tolist() if isinstance(v, np.ndarray | np.generic) else v for k, v in named.items()}
    try:
        return bytes(flexbuffers.Dumps(plain))
    except (TypeError, ValueError, RuntimeError):
        raise ModelError("a custom operator's attributes must be numbers, text or lists") from None


def builtin_options(node: Node) -> Record:
    """A builtin node's attributes as the schema has them, with graphs still in place of their numbers."""
    from atoll.operators import OPERATORS

    defaults = OPERATORS[node.operator].defaults if node.operator in OPERATORS else {}
    given = {name: value for name, value in node.attributes.items() if value is not None}
    attributes = {**defaults, **given, **_implied(node)}
    table = schema.OPTIONS.get(node.operator, ("", ""))[1]
    record, names = {}, []
    for _, field, kind, _ in schema.SCHEMA.fields(table):
        if field in schema.REFUSED_OPTIONS:
            continue
        names.append(name := field.removesuffix("_index"))
        value = attributes.get(name)
        if name.endswith("_subgraph"):
            fits = isinstance(value, Graph)
        elif value is None:
            continue
        else:
            if kind == "TensorType":
                value = _type_name(value)
            fits = schema.SCHEMA.holds(kind, value)
        if not fits:
            choices = schema.SCHEMA.enums.get(kind)
            wanted = f"one of {', '.join(choices)}" if choices else "a Graph" if name != field else kind
            raise ModelError(
                f"{node.operator}'s attribute {name} must be {wanted}, not {attributes.get(name)!r}"
            )
        record[field] = value
    for name in given.keys() - {*names, "intermediates"}:
        if name not in defaults or given[name] != defaults[name]:
            raise ModelError(
                f"a .tflite cannot say {node.operator}'s attribute {name!r}; save the net as a package"
            )
    return record


class _Numbering(Generic[T]):
    """Numbers things in the order in which they are first seen."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self.items = list(dict.fromkeys(items))
        self.numbers = {item: number for number, item in enumerate(self.items)}

    def __call__(self, item: T) -> int:
        if item not in self.numbers:
            self.numbers[item] = len(self.items)
            self.items.append(item)
        return self.numbers[item]


class _Writer:
    def __init__(self, main: Model) -> None:
        self.main = main
        signed = (signature.graph for signature in main.signatures.values())
        self.graphs: _Numbering[Graph] = _Numbering([main, *main.subgraphs[1:], *signed])
        self.codes: _Numbering[tuple[str, int]] = _Numbering()
        self.tensors: dict[Graph, _Numbering[Tensor]] = {}
        self.buffers: list[bytes | memoryview] = [b""]
        self.shared: dict[Hashable, int] = {}
        self.maxima: list[tuple[int, int, list[int]]] = []

    def model(self) -> bytes:
        subgraphs = [self.subgraph(graph) for graph in self.graphs.items]  # The list grows meanwhile.
        opaque = sorted({name for name, _ in self.codes.items if options.is_opaque(name)})
        if opaque:
            raise ModelError(f"the model has operators that atoll does not support: {', '.join(opaque)}")
        metadata = dict(self.main.metadata)
        if self.maxima:
            metadata[schema.MAXIMA] = json.dumps(self.maxima).encode()
        data = self.encode(
            {
                "version": schema.VERSION,
                "description": "atoll",
                "operator_codes": [_operator_code(*code) for code in self.codes.items],
                "subgraphs": subgraphs,
                "metadata": [{"name": name, "buffer": self.buffer(raw)} for name, raw in metadata.items()],
                "signature_defs": [self.signature(*entry) for entry in self.main.signatures.items()],
            }
        )
        if not self.main.attachments:
            return data
        try:
            return data + attachments.moved(self.main.attachments, len(data))
        except (ValueError, struct.error):
            raise ModelError("a model's attachments must be a zip archive that ends within 4 GiB") from None

    def encode(self, model: Record) -> bytes:
        total = sum(map(len, self.buffers))
        if total <= INLINE_BYTES:
            model["buffers"] = [{"data": raw or None} for raw in self.buffers]
            return schema.SCHEMA.encode(model, "Model", schema.IDENTIFIER, total)
        # The flatbuffer's size does not depend on the offsets' values, so a first pass measures it.
        model["buffers"] = [{"offset": 1, "size": len(raw)} if raw else {} for raw in self.buffers]
        end = len(schema.SCHEMA.encode(model, "Model", schema.IDENTIFIER))
        parts: list[bytes | memoryview] = []
        for record, raw in zip(model["buffers"], self.buffers, strict=True):
            if raw:
                parts += [bytes(-end % _ALIGNMENT), raw]
                record["offset"] = end + -end % _ALIGNMENT
                end = record["offset"] + len(raw)
        return b"".join([schema.SCHEMA.encode(model, "Model", schema.IDENTIFIER), *parts])

    def buffer(self, raw: bytes | memoryview) -> int:
        self.buffers.append(raw)
        return len(self.buffers) - 1

    def subgraph(self, graph: Graph) -> Record:
        number = self.tensors[graph] = _Numbering([*self.main.numbered.get(graph, ()), *graph.tensors()])
        operators = [self.operator(node, number) for node in graph.nodes]
        sparse = {tensor for node in graph.nodes if node.operator == "DENSIFY" for tensor in node.operands}
        bounded = ((tensor, tensor.maximum) for tensor in number.items if tensor.maximum is not None)
        self.maxima += [
            (self.graphs(graph), number(tensor), list(map(int, most))) for tensor, most in bounded
        ]
        return {
            "name": graph.name,
            # The list grows meanwhile, by the scales of blocks.
            "tensors": [self.tensor(tensor, tensor in sparse, number) for tensor in number.items],
            "inputs": [number(tensor) for tensor in graph.inputs],
            "outputs": [number(tensor) for tensor in graph.outputs],
            "operators": operators,
        }

    def tensor(self, tensor: Tensor, sparse: bool, number: _Numbering[Tensor]) -> Record:
        if tensor.dtype not in _TYPE_NAMES or (tensor.data is not None and tensor.dtype.kind not in "biufc"):
            raise ModelError(f"{tensor!r} has a type that atoll cannot write to a .tflite")
        record: Record = {
            "name": tensor.name,
            "shape": tensor.shape,
            "shape_signature": tensor.signature,
            "has_rank": not tensor.dynamic,
            "type": (tensor.storage or "").upper() or _TYPE_NAMES[tensor.dtype],
            "is_variable": tensor.variable,
        }
        if tensor.blocks:
            record["quantization"] = {"details": _block_details(tensor.name, tensor.blocks, number)}
        elif quantization := tensor.quantization:
            record["quantization"] = {
                "scale": quantization.scales,
                "zero_point": quantization.zero_points,
                "quantized_dimension": quantization.axis,
            }
        if (data := tensor.data) is not None and data.size:
            # Signatures often share their weights, which must not be stored once for each.
            key = (data.ctypes.data, data.shape, data.strides, record["type"])
            if key not in self.shared:
                self.shared[key] = self.buffer(constants.pack(tensor, data))
            record["buffer"] = self.shared[key]
        if sparse:  # LiteRT's DENSIFY insists on a sparse input, but every level of it may be dense.
            levels = [{"format": "DENSE", "dense_size": size} for size in tensor.shape]
            record["sparsity"] = {"traversal_order": range(tensor.rank), "dim_metadata": levels}
        return record

    def operator(self, node: Node, number: _Numbering[Tensor]) -> Record:
        intermediates = cast(tuple[Tensor, ...], node.attributes.get("intermediates") or ())
        version = self.main.versions.get(node) or _FIRST_VERSIONS.get(node.operator, 1)
        record: Record = {
            "opcode_index": self.codes((node.operator, version)),
            "inputs": [-1 if tensor is None else number(tensor) for tensor in node.inputs],
            "outputs": [number(tensor) for tensor in node.outputs],
            "intermediates": [number(tensor) for tensor in intermediates] or None,
        }
        if node.operator not in schema.CODES:
            record["custom_options"] = custom_options(node.attributes) or None
        elif fields := builtin_options(node):
            field, table = schema.OPTIONS[node.operator]
            record[field] = (
                table,
                {k: self.graphs(v) if isinstance(v, Graph) else v for k, v in fields.items()},
            )
        return record

    def signature(self, key: str, signature: Signature) -> Record:
        numbers = self.tensors[signature.graph].numbers
        record: Record = {"signature_key": key, "subgraph_index": self.graphs(signature.graph)}
        for side, tensors in (("inputs", signature.inputs), ("outputs", signature.outputs)):
            if any(tensor not in numbers for tensor in tensors.values()):
                raise ModelError(f"the signature {key!r} has {side} that are not in its graph")
            record[side] = [
                {"name": name, "tensor_index": numbers[tensor]} for name, tensor in tensors.items()
            ]
        return record


def _block_details(name: str, blocks: BlockScales, number: _Numbering[Tensor]) -> tuple[str, Record]:
    def constant(role: str, values: np.ndarray) -> int:
        return number(Tensor(f"{name}/{role}", values.shape, values.dtype, data=values))

    with np.errstate(over="ignore"):
        halves = blocks.scales.astype(np.float16)  # LiteRT's kernels take no other type.
    zeros = blocks.zero_points
    return "BlockwiseQuantization", {
        "scales": constant("scales", halves if np.array_equal(halves, blocks.scales) else blocks.scales),
        "zero_points": constant("zero_points", zeros.astype(np.int32)) if zeros.any() else -1,
        "block_size": blocks.shape[-1],
        "block_shape": blocks.shape if max(blocks.shape[:-1], default=1) > 1 else None,
    }


def _implied(node: Node) -> dict[str, int | np.dtype]:
    implied = options.implied(node)
    # Some of LiteRT's delegates read this one too, though converters have written it wrongly.
    if (
        implied
        and node.operator == "DEPTHWISE_CONV_2D"
        and [tensor.rank for tensor in node.operands[:2]] == [4, 4]
    ):
        implied["depth_multiplier"] = node.operands[1].shape[3] // max(node.operands[0].shape[3], 1)
    return implied


def _type_name(dtype: Value) -> str | None:
    try:
        return _TYPE_NAMES.get(np.dtype(dtype))
    except TypeError:
        return None


def _operator_code(operator: str, version: int) -> Record:
    code = schema.CODES.get(operator, schema.CODES["CUSTOM"])
    return {
        "builtin_code": code,
        "deprecated_builtin_code": min(code, schema.CODES["PLACEHOLDER_FOR_GREATER_OP_CODES"]),
        "custom_code": None if operator in schema.CODES else operator.removeprefix(schema.CUSTOM_PREFIX),
        "version": version,
    }
