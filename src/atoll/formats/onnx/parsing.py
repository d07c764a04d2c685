"""Parsing a file with protobuf, but for its large tensors' bytes, of which that would make two more copies.

Those are cut out first, and become external data that lies in the file itself. So all that is done here is to
step over fields. Whatever is unusual or damaged is left for protobuf to judge.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto

from atoll.errors import ModelError
from atoll.formats.onnx import tensors

_DEEPEST = 30  # Messages within one another.
# The fields through which a tensor is reached.
_WAYS: dict[type, tuple[str, ...]] = {
    onnx.ModelProto: ("graph",),
    onnx.GraphProto: ("initializer", "node"),
    onnx.NodeProto: ("attribute",),
    onnx.AttributeProto: ("t", "g"),
    TensorProto: ("raw_data", "float_data"),
}
_PLAIN = ("dims", "data_type", "name", "doc_string", "data_location", "metadata_props")
_NUMBER, _SIZED = 0, 2  # Wire types.
_FIXED_BYTES = {1: 8, 5: 4}


class _Field(NamedTuple):
    name: str
    start: int
    content: int
    end: int


def parsed(data: bytes | memoryview) -> onnx.ModelProto:
    model = onnx.ModelProto()
    with suppress(DecodeError):
        _merge(model, memoryview(data), 0, len(data), 0)
        if model.HasField("graph") and model.opset_import:
            return model
    raise ModelError("the ONNX file is damaged or cut short; copy or download it again")


def _merge(message: Message, data: memoryview, start: int, end: int, depth: int) -> None:
    """Parsing a message in parts, one after another, gives the same as parsing it whole."""
    fields = list(_large_fields(message, data[:end], start)) if depth < _DEEPEST else []
    if isinstance(message, TensorProto):
        if len(fields) == 1 and (tensor := _pointing_to(fields[0], data, start, end)):
            return message.MergeFrom(tensor)
        fields = []
    for field in fields:
        message.MergeFromString(data[start : field.start])
        inner = getattr(message, field.name)
        _merge(
            inner if isinstance(inner, Message) else inner.add(), data, field.content, field.end, depth + 1
        )
        start = field.end
    message.MergeFromString(data[start:end])
    message.SetInParent()


def _pointing_to(field: _Field, data: memoryview, start: int, end: int) -> TensorProto | None:
    """The tensor with this field's place for its content, if the field holds all its values and no more."""
    tensor = TensorProto.FromString(b"".join([data[start : field.start], data[field.end : end]]))
    unusual = tensors.is_external(tensor) or any(each.name not in _PLAIN for each, _ in tensor.ListFields())
    typed = field.name == "raw_data" or tensor.data_type == TensorProto.FLOAT
    if unusual or not typed or tensors.stored_bytes(tensor) != field.end - field.content:
        return None
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=tensors.OWN_FILE)
    tensor.external_data.add(key="offset", value=str(field.content))
    return tensor


def _large_fields(message: Message, data: memoryview, place: int) -> Iterator[_Field]:
    known = message.DESCRIPTOR.fields_by_name
    names = {known[name].number << 3 | _SIZED: name for name in _WAYS[type(message)]}
    with suppress(IndexError, KeyError):
        while len(data) - (start := place) >= tensors.LARGE:
            tag, place = _number(data, place)
            if tag & 7 not in (_NUMBER, _SIZED):
                place += _FIXED_BYTES[tag & 7]
                continue
            size, content = _number(data, place)
            place = content + size * (tag & 7 == _SIZED)
            if size >= tensors.LARGE and tag in names and place <= len(data):
                yield _Field(names[tag], start, content, place)


def _number(data: memoryview, place: int) -> tuple[int, int]:
    """Seven bits to a byte, lowest first. Gives where it ends too."""
    value = 0
    for shift in range(0, 64, 7):
        value |= ((byte := data[place]) & 0x7F) << shift
        place += 1
        if byte < 0x80:
            return value, place
    raise IndexError
