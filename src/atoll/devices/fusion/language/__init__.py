"""A small typed vector language over LLVM IR. Python's loops unroll; `Code.loop` stays a loop."""

from atoll.devices.fusion.language.code import Code
from atoll.devices.fusion.language.values import (
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U32,
    U64,
    Index,
    Pointer,
    Value,
)

__all__ = [
    "BOOL",
    "F16",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "U8",
    "U32",
    "U64",
    "Code",
    "Index",
    "Pointer",
    "Value",
]
