"""A drop-in for `onnxruntime`."""

from importlib import import_module
from typing import TYPE_CHECKING

from atoll.onnx.names import install
from atoll.onnx.real import VERSION

if TYPE_CHECKING:
    from atoll.onnx.interface import *  # noqa: F403

__version__ = VERSION


def __getattr__(name: str) -> object:
    # On first use, so that `install` does not import NumPy.
    if name == "__all__" or not name.startswith("_"):
        interface = import_module("atoll.onnx.interface")
        globals().update({each: getattr(interface, each) for each in interface.__all__})
        globals()["__all__"] = [*interface.__all__, install.__name__]
    if name not in globals():
        raise AttributeError(f"module 'atoll.onnx' has no attribute {name!r}")
    return globals()[name]
