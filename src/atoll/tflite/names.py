"""Lets unchanged programs import the drop-ins under the names of LiteRT and pycoral.

This runs as each worker process starts, so it imports nothing heavy. NumPy above all must wait, since
programs set its thread counts in the environment before they import it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from importlib.abc import Loader

_INTERPRETERS = ("tflite_runtime.interpreter", "ai_edge_litert.interpreter")
# The releases whose interfaces the drop-ins follow.
_VERSIONS = {"tflite_runtime": "2.14.0", "ai_edge_litert": "2.4.1", "pycoral": "2.0.0"}
_HERE = os.path.dirname(os.path.abspath(__file__))
_STARTUP = os.path.join(_HERE, "startup")


def _home(name: str) -> str | None:
    """The module of ours that stands for an old one."""
    if name in _INTERPRETERS:
        return "atoll.tflite.interpreter"
    return name.replace("pycoral", "atoll.coral", 1) if name.startswith("pycoral.") else None


class _OldNames:
    """A finder and loader. Each old name is a module of its own that holds our objects."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None = None, _: object = None) -> ModuleSpec | None:
        loader = cast("Loader", cls)
        if name in _VERSIONS:
            # The rest of a real LiteRT stays within reach, for its schema and for the `delegate` device.
            real = name == "ai_edge_litert" and PathFinder.find_spec(name)
            return None if real else ModuleSpec(name, loader, is_package=True)
        if (home := _home(name)) and (ours := find_spec(home)):
            is_package = ours.submodule_search_locations is not None
            spec = ModuleSpec(name, loader, origin=ours.origin, is_package=is_package)
            spec.has_location = True
            return spec
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        if home := _home(module.__name__):
            names = vars(import_module(home))
            vars(module).update({name: names[name] for name in names if not name.startswith("__")})
        else:
            vars(module)["__version__"] = _VERSIONS[module.__name__]


def install() -> None:
    """Make `tflite_runtime`, `ai_edge_litert` and `pycoral` mean the drop-ins from now on.

    It holds in this process and in the Python processes that it starts. Names that the program has
    already imported keep their meaning, so call it first.
    """
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if paths[:1] != [_STARTUP]:
        os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *paths])
    if _OldNames in sys.meta_path:
        return
    sys.meta_path.insert(0, _OldNames)
    for name in [name for name in sys.modules if name == "pycoral" or _home(name)]:
        del sys.modules[name]
        package, _, attribute = name.rpartition(".")
        if package in sys.modules:
            vars(sys.modules[package]).pop(attribute, None)
