"""The three nested FlatBuffers that Google's compiler writes, and the FlexBuffer around them."""

from __future__ import annotations

import struct
from itertools import islice

from atoll.errors import ModelError
from atoll.formats.flatbuffer import Schema, unknown

# Enums here are two bytes wide, so they are read as numbers. A `long` in a shape is two ints: first and last.
SCHEMA = Schema(
    tables={
        "Package": "min_runtime_version:int executables:bytes - - - virtual_chip_id:int",
        "MultiExecutable": "executables:[bytes]",
        "Executable": """- - - batch_size:int scratch_size:int chunks:[Chunk] parameters:bytes hints:Hints
            inputs:[Layer] outputs:[Layer] - - - type:ushort token:ulong - cycles:long""",
        "Chunk": "bits:bytes fields:[Field]",
        "Field": "meta:Meta bit:int",
        "Meta": "kind:ushort batch:int name:string high:ushort",
        "Hints": "hints:[Hint] complete:bool",
        "Hint": "hint:AnyHint to_host:ushort",
        "DataHint": "meta:Meta offset:int size:int",
        "ChunkHint": "index:int",
        "InterruptHint": "number:ushort",
        "FenceHint": "",
        "Layer": "name:string size:int y:int x:int z:int - type:ushort role:Role count:int=1 - shape:Shape",
        "OutputLayer": "tiles:Tiles - slices:Slices",
        "InputLayer": "",
        "Tiles": "tile_y:[int] tile_x:[int] tile_start:[int] local_x:[int] local_y:[int] row_size:[int]",
        "Slices": "layouts:[Slice] offsets:[int]",
        "Slice": "shape:Shape strides:[int]",
        "Shape": "ranges:[long]",
    },
    enums={},
    unions={
        "AnyHint": {1: "DataHint", 2: "ChunkHint", 3: "InterruptHint", 4: "FenceHint"},
        "Role": {1: "OutputLayer", 2: "InputLayer"},
    },
)

# "4" is the package and "7" any further ones. The rest are a version, obsolete names and hints for Android.
_KEYS = frozenset("1234567")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(
            f"the Edge TPU package is damaged or unsupported: {problem}; compile the model again"
        )


def unwrap(custom_options: bytes) -> bytes:
    """The package in an operator's options."""
    from flatbuffers import flexbuffers

    try:
        table = flexbuffers.GetRoot(bytes(custom_options)).AsMap
        fields = {key.AsKey: table[i] for i, key in enumerate(islice(table.Keys, len(_KEYS) + 1))}
        package = bytes(fields["4"].AsStringBytes)
        further = len(fields["7"].AsVector) if "7" in fields else 0
    except (LookupError, ValueError, TypeError, OverflowError, struct.error):
        fields, package, further = {}, b"", 0
    require(package, "the operator's options do not hold one")
    if strange := fields.keys() - _KEYS:
        raise unknown(f"the Edge TPU's operator has the option {min(strange)[:80]!r}")
    require(not further, "it is made for several chips at once")
    return package
