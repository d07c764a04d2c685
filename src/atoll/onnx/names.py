"""The names of ONNX Runtime. Like `atoll.dropins.names`, this imports nothing heavy."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from atoll.dropins.names import OldNames
from atoll.onnx.real import VERSION, real_folder, real_module

_HOMES = {
    "onnxruntime": "atoll.onnx.interface",
    "onnxruntime.capi": "atoll.onnx.capi",
    "onnxruntime.capi.onnxruntime_inference_collection": "atoll.onnx.interface",
    "onnxruntime.capi.onnxruntime_pybind11_state": "atoll.onnx.capi.onnxruntime_pybind11_state",
}


class _RuntimeNames(OldNames):
    """Whatever the drop-in lacks, such as `onnxruntime.quantization`, is the real package's."""

    def home(self, name: str) -> str | None:
        return _HOMES.get(name)

    def find_spec(self, name: str, path: Sequence[str] | None = None, _: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "onnxruntime":
            return None
        folder, parts = real_folder(), name.split(".")
        if (spec := super().find_spec(name)) is None:
            if folder and len(parts) > 1 and path and PathFinder.find_spec(name, path):
                real_module()  # Its own modules must not find the drop-in where they expect its extension.
            return None
        if name in ("onnxruntime", "onnxruntime.capi"):
            spec.submodule_search_locations = [os.path.join(folder, *parts[1:])] if folder else []
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).update(__version__=VERSION, __getattr__=partial(_missing, module.__name__))
        for name in _HOMES:
            if name.rpartition(".")[0] == module.__name__:
                import_module(name)


def _missing(module: str, name: str) -> object:
    if name.startswith("__") or real_folder() is None:
        raise AttributeError(f"module {module!r}, which atoll supplies, has no attribute {name!r}")
    return getattr(real_module(module), name)


_NAMES = _RuntimeNames("onnx")


def install() -> None:
    """Make `onnxruntime` mean the drop-in from now on.

    It holds in this process and in the Python processes that it starts. Names that the program has
    already imported keep their meaning, so call it first.
    """
    _NAMES.install()
