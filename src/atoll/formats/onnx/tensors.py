"""ONNX's element types and stored tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from atoll.errors import ModelError
from atoll.graph import Tensor, limits
from atoll.operators import require

LARGE = 1 << 16  # Bytes of a constant, from which it is worth not copying.
OWN_FILE = "\0"  # As a location of external data, it stands for the model's file. No other can have the name.

# The types that an input or output may have.
PORTS: dict[int, np.dtype] = {
    getattr(TensorProto, name): np.dtype({"FLOAT": "float32"}.get(name, name.lower()))
    for name in (
        "BOOL",
        "FLOAT16",
        "FLOAT",
        "DOUBLE",
        *(f"{u}INT{n}" for u in ("", "U") for n in (8, 16, 32, 64)),
    )
}
NARROW: dict[int, str] = {TensorProto.INT4: "int4", TensorProto.UINT4: "uint4"}
# What stands for each type inside a model.
COMPUTED: dict[int, np.dtype] = {
    **PORTS,
    TensorProto.FLOAT16: np.dtype(np.float32),
    TensorProto.BFLOAT16: np.dtype(np.float32),
    TensorProto.INT4: np.dtype(np.int8),
    TensorProto.UINT4: np.dtype(np.uint8),
}


class Unsupported(ModelError):
    """Something that is valid in ONNX, and that atoll lacks. The reader names them all in one error."""


@lru_cache(maxsize=64)
def type_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if known else f"number {code}"


def computed(code: int) -> np.dtype:
    if code not in COMPUTED:
        raise Unsupported(f"the type {type_name(code)}")
    return COMPUTED[code]


def text(given: str | bytes) -> str:
    """Protobuf hands over as bytes whatever is not UTF-8."""
    return given if isinstance(given, str) else given.decode(errors="replace")


def constant(proto: TensorProto, name: str, files: Mapping[str, memoryview]) -> Tensor:
    """float16 stays as it is stored."""
    code, shape = proto.data_type, tuple(proto.dims)
    dtype = PORTS.get(code) or computed(code)
    limits.check_shape(f"the constant {name!r:.80}", shape, dtype.itemsize, constant=True)
    raw = _external(proto, files) if is_external(proto) else None
    try:
        if raw is not None and code in PORTS:
            data = np.frombuffer(raw, dtype).reshape(shape)
        else:
            inside = proto if raw is None else TensorProto(dims=shape, data_type=code, raw_data=bytes(raw))
            data = numpy_helper.to_array(inside).astype(dtype, copy=False)
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"the file is damaged: the constant {name!r:.80} is not whole ({error})") from None
    if dtype == np.bool_:
        data = data.view(np.uint8) != 0
    elif data.nbytes < LARGE:
        data = np.require(data, requirements="A")
    return Tensor(name, shape, dtype, data=np.asarray(data), storage=NARROW.get(code))


def densified(proto: onnx.SparseTensorProto, name: str, files: Mapping[str, memoryview]) -> Tensor:
    values, indices = (np.asarray(constant(each, name, files).data) for each in (proto.values, proto.indices))
    shape = tuple(proto.dims)
    limits.check_shape(f"the constant {name!r:.80}", shape, values.itemsize)
    data = np.zeros(shape, values.dtype)
    try:
        data.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = (
            values
        )
    except (ValueError, TypeError, IndexError):
        raise ModelError(f"the file is damaged: the indices of {name!r:.80} do not fit it") from None
    return Tensor(name, shape, data.dtype, data=data)


def is_external(proto: TensorProto) -> bool:
    return proto.data_location == TensorProto.EXTERNAL


def location(proto: TensorProto) -> str:
    return _entries(proto).get("location", "")


def stored_in(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[TensorProto]:
    """Every tensor, those of attributes and subgraphs included."""
    sparse = []
    if isinstance(graph, onnx.GraphProto):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        if attribute.HasField("g"):
            yield from stored_in(attribute.g)
    for each in sparse:
        yield from (each.values, each.indices)


def _entries(proto: TensorProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in proto.external_data}


def stored_bytes(proto: TensorProto) -> int:
    bits = 4 if proto.data_type in NARROW else 8 * PORTS.get(proto.data_type, np.dtype("f2")).itemsize
    return -(-math.prod(proto.dims[: limits.MAX_RANK + 1]) * bits // 8)


def _external(proto: TensorProto, files: Mapping[str, memoryview]) -> memoryview:
    entries, name = _entries(proto), location(proto)
    require(name in files, f"the model keeps weights in the file {name!r:.200}, which is missing")
    offset, length = entries.get("offset") or "0", stored_bytes(proto)
    require(offset.isdecimal() and len(offset) < 20, f"the file is damaged: {offset!r:.40} is no offset")
    require(
        int(offset) + length <= len(files[name]),
        f"the file {name!r:.200}, which holds the model's weights, is cut short; copy or download it again",
    )
    return files[name][int(offset) : int(offset) + length]
