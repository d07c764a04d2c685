"""The real ONNX Runtime, which may be installed behind the drop-in. This imports nothing heavy."""

from __future__ import annotations

import os
from _thread import RLock
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType

from atoll.dropins.names import set_aside

VERSION = "1.32.0"  # The release whose interface the drop-in follows.

_importing = RLock()
_modules: dict[str, ModuleType] = {}


def real_folder() -> str | None:
    """Where its package is, if it is installed."""
    spec = PathFinder.find_spec("onnxruntime")
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def real_module(name: str = "onnxruntime") -> ModuleType:
    """One of its modules, whether or not the drop-in has taken that name."""
    with _importing:
        if name not in _modules:
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It would report to its maker.
            with set_aside("onnx"):
                _modules[name] = import_module(name)
        return _modules[name]
