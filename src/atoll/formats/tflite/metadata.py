"""What a model says of its own inputs and outputs: labels, normalisation, sample rate and roles.

It comes from the TFLITE_METADATA entry and the appended archive. A model runs without it, so it is read
only on request.
"""

from __future__ import annotations

import ast
import io
import json
import math
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field

from atoll.errors import ModelError
from atoll.formats.flatbuffer import NO_MEMBER, Record, Schema
from atoll.graph import Model

MAX_FILE_BYTES = 16 << 20  # Of one attached file, once unpacked.
MAX_EXPORT_BYTES = 1 << 20  # Of Ultralytics' description, whose parsed form is far larger than its text.

# Enums are read as numbers, since later versions of this schema add members.
SCHEMA = Schema(
    tables={
        "ModelMetadata": "name:string description:string version:string subgraph_metadata:[SubGraphMetadata] "
        "author:string license:string",
        "SubGraphMetadata": "- - input_tensor_metadata:[TensorMetadata] "
        "output_tensor_metadata:[TensorMetadata]",
        "TensorMetadata": "name:string description:string - content:Content process_units:[ProcessUnit] - "
        "associated_files:[AssociatedFile]",
        "Content": "content_properties:ContentProperties",
        "BoundingBoxProperties": "index:[uint]",
        "AudioProperties": "sample_rate:uint channels:uint",
        "ProcessUnit": "options:ProcessUnitOptions",
        "NormalizationOptions": "mean:[float] std:[float]",
        "AssociatedFile": "name:string - type:byte",
    },
    enums={},
    unions={
        "ContentProperties": {
            1: "FeatureProperties",
            2: "ImageProperties",
            3: "BoundingBoxProperties",
            4: "AudioProperties",
        },
        "ProcessUnitOptions": {1: "NormalizationOptions"},
    },
)
_CONTENTS = {"ImageProperties": "image", "BoundingBoxProperties": "boxes", "AudioProperties": "audio"}
_LABEL_FILES = (2, 3)  # Labels of an axis, as for scores, and of values, as for a detector's classes.
_ULTRALYTICS_FILES = ("metadata.json", "temp_meta.txt", "meta.txt")


@dataclass
class TensorMetadata:
    name: str = ""  # Its role, such as "image", "probability", "location", "category" or "score".
    description: str = ""
    content: str | None = None  # "image", "audio" or "boxes".
    mean: tuple[float, ...] | None = None  # real = (raw - mean) / std, with one value or one a channel.
    std: tuple[float, ...] | None = None
    sample_rate: int | None = None
    channels: int | None = None
    box_order: tuple[int, ...] | None = None  # Where left, top, right and bottom are among a box's numbers.
    label_file: bytes | None = None  # For `atoll.labels.parse_labels`.


@dataclass
class Metadata:
    inputs: list[TensorMetadata]  # One for each of the graph's inputs, blank if the model says nothing.
    outputs: list[TensorMetadata]
    name: str = ""
    description: str = ""
    version: str = ""
    author: str = ""
    license: str = ""
    ultralytics: Record = field(default_factory=dict)  # Its exporter's "task", "names" and so on.

    @property
    def label_file(self) -> bytes | None:
        """The classes' names, from the first output that has any."""
        return next((output.label_file for output in self.outputs if output.label_file), None)


def read(graph: Model) -> Metadata:
    """The metadata of a model that `atoll.load` has read. Raises ModelError if it is damaged or too large."""
    metadata = Metadata([TensorMetadata() for _ in graph.inputs], [TensorMetadata() for _ in graph.outputs])
    try:
        archive = _Archive(graph.attachments)
        if raw := graph.metadata.get("TFLITE_METADATA"):
            _fill(metadata, SCHEMA.decode(memoryview(raw), "ModelMetadata"), archive)
        _fill_ultralytics(metadata, archive, graph.metadata)
        _fill_rfdetr(metadata, graph.metadata.get("rfdetr_inference", b""))
        texts = [name for name in archive.names if name.endswith(".txt")]
        if not raw and not metadata.label_file and len(texts) == len(metadata.outputs) == 1:
            metadata.outputs[0].label_file = archive.read(texts[0], MAX_FILE_BYTES)
    except ModelError as error:
        raise ModelError(f"the model's metadata cannot be read: {error}") from None
    return metadata


class _Archive:
    """zipfile reports damage through a dozen unrelated types of exception, so all are caught."""

    def __init__(self, data: bytes) -> None:
        self.allowance = 4 * MAX_FILE_BYTES  # Many outputs may name one file.
        try:
            self.files = zipfile.ZipFile(io.BytesIO(data), "r" if data else "w")
        except Exception:
            raise ModelError("its archive is damaged") from None
        self.names = set(self.files.namelist())

    def read(self, name: str, limit: int) -> bytes | None:
        # Tools that rewrite a model often keep the entry that names a file, and drop the archive.
        if name not in self.names:
            return None
        limit = min(limit, self.allowance)
        # The other methods unpack without bound, however little is asked for.
        if self.files.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ModelError(f"{name!r} is neither stored nor deflated")
        try:
            with self.files.open(name) as file:
                data = file.read(limit + 1)
        except Exception:
            raise ModelError(f"{name!r} is damaged") from None
        if len(data) > limit:
            raise ModelError(f"{name!r} is larger than the limit of {limit:,} bytes")
        self.allowance -= len(data)
        return data


def _fill(metadata: Metadata, model: Record, archive: _Archive) -> None:
    for name in ("name", "description", "version", "author", "license"):
        setattr(metadata, name, model[name] or "")
    for subgraph in (model["subgraph_metadata"] or [])[:1]:
        for side, tensors in (("input", metadata.inputs), ("output", metadata.outputs)):
            for tensor, record in zip(tensors, subgraph[f"{side}_tensor_metadata"] or (), strict=False):
                _fill_tensor(tensor, record, archive)


def _fill_tensor(tensor: TensorMetadata, record: Record, archive: _Archive) -> None:
    tensor.name, tensor.description = record["name"] or "", record["description"] or ""
    kind, properties = (record["content"] or {}).get("content_properties") or NO_MEMBER
    tensor.content = _CONTENTS.get(kind)
    tensor.sample_rate = properties.get("sample_rate") or None
    tensor.channels = properties.get("channels") or None
    if sorted(properties.get("index") or ()) == [0, 1, 2, 3]:
        tensor.box_order = properties["index"]
    for unit in record["process_units"] or ():
        options = (unit["options"] or NO_MEMBER)[1]
        mean, std = options.get("mean"), options.get("std")
        if mean and std and all(std) and math.isfinite(sum(mean) + sum(std)):
            tensor.mean, tensor.std = mean, std
    # Any further label files are translations of the first.
    names = [file["name"] for file in record["associated_files"] or () if file["type"] in _LABEL_FILES]
    if names and names[0] not in _ULTRALYTICS_FILES:
        tensor.label_file = archive.read(names[0], MAX_FILE_BYTES)


def _fill_rfdetr(metadata: Metadata, entry: bytes) -> None:
    """RF-DETR's exporter gives the scaling of pixels, and names the classes by their logits' places."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        export = json.loads(entry[:MAX_EXPORT_BYTES])
        mean, std = (tuple(each / export["pixel_scale"] for each in export[key]) for key in ("means", "stds"))
        metadata.inputs[0].content, metadata.inputs[0].mean, metadata.inputs[0].std = "image", mean, std
        names = {str(export["num_classes"]): "", **export["class_id_to_name"]}  # There is one logit to spare.
        metadata.outputs[0].label_file = json.dumps(names).encode()


def _literal(data: bytes) -> object:
    try:
        return ast.literal_eval(data.decode())
    except (ValueError, SyntaxError):
        return data.decode()


def _fill_ultralytics(metadata: Metadata, archive: _Archive, entries: dict[str, bytes]) -> None:
    """Ultralytics attaches one dict: as JSON, or in earlier releases as a Python literal.

    In other formats, each of its values is an entry of the model's.
    """
    for name in (*_ULTRALYTICS_FILES, None):
        data = archive.read(name, MAX_EXPORT_BYTES) if name else None
        if not (
            data or (not name and "stride" in entries and sum(map(len, entries.values())) < MAX_EXPORT_BYTES)
        ):
            continue
        try:
            if name and data:
                export = json.loads(data) if name.endswith(".json") else ast.literal_eval(data.decode())
            else:
                export = {key: _literal(value) for key, value in entries.items()}
            names = export["names"]
            classes = (
                sorted((int(k), v) for k, v in names.items()) if isinstance(names, dict) else enumerate(names)
            )
            lines = [f"{number} {' '.join(str(label).split())}" for number, label in classes]
        except (ValueError, TypeError, LookupError, SyntaxError, OverflowError, RecursionError, MemoryError):
            continue  # Some other tool's file of the same name.
        metadata.ultralytics = export
        for output in metadata.outputs[:1]:
            output.label_file = "\n".join(lines).encode(errors="replace")
        for image in metadata.inputs[:1]:
            image.content, image.mean, image.std = "image", (0.0,), (255.0,)
