"""A drop-in for LiteRT's `ai_edge_litert.interpreter`, and for `tflite_runtime.interpreter` before it."""

from importlib import import_module
from typing import TYPE_CHECKING

from atoll.tflite.names import install

if TYPE_CHECKING:
    from atoll.tflite.interpreter import (
        Delegate,
        Interpreter,
        OpResolverType,
        SignatureRunner,
        experimental,
        load_delegate,
    )

__all__ = [
    "Delegate",
    "Interpreter",
    "OpResolverType",
    "SignatureRunner",
    "experimental",
    "install",
    "load_delegate",
]


def __getattr__(name: str) -> object:
    # On first use, so that `install` does not import NumPy.
    if name not in (*__all__, "interpreter"):
        raise AttributeError(f"module 'atoll.tflite' has no attribute {name!r}")
    module = import_module("atoll.tflite.interpreter")
    globals()[name] = value = module if name == "interpreter" else getattr(module, name)
    return value
