"""The names of LiteRT and pycoral. Like `atoll.dropins.names`, this imports nothing heavy."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, cast

from atoll.dropins.names import OldNames

if TYPE_CHECKING:
    from importlib.abc import Loader

_INTERPRETERS = ("tflite_runtime.interpreter", "ai_edge_litert.interpreter")
# The releases whose interfaces the drop-ins follow.
_VERSIONS = {"tflite_runtime": "2.14.0", "ai_edge_litert": "2.4.1", "pycoral": "2.0.0"}


class _LiteNames(OldNames):
    def home(self, name: str) -> str | None:
        if name in _INTERPRETERS:
            return "atoll.tflite.interpreter"
        return name.replace("pycoral", "atoll.coral", 1) if name.startswith("pycoral.") else None

    def takes(self, name: str) -> bool:
        return name == "pycoral" or super().takes(name)

    def find_spec(self, name: str, path: Sequence[str] | None = None, _: object = None) -> ModuleSpec | None:
        if name not in _VERSIONS:
            return super().find_spec(name)
        # The rest of a real LiteRT stays within reach, for its schema and for the `delegate` device.
        real = name == "ai_edge_litert" and PathFinder.find_spec(name)
        return None if real else ModuleSpec(name, cast("Loader", self), is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if module.__name__ in _VERSIONS:
            vars(module)["__version__"] = _VERSIONS[module.__name__]


_NAMES = _LiteNames("tflite")


def install() -> None:
    """Make `tflite_runtime`, `ai_edge_litert` and `pycoral` mean the drop-ins from now on.

    It holds in this process and in the Python processes that it starts. Names that the program has
    already imported keep their meaning, so call it first.
    """
    _NAMES.install()
