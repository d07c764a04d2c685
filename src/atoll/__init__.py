"""A fast runtime for neural networks on edge machines."""

from importlib import import_module
from typing import TYPE_CHECKING

from atoll.errors import DeadlineError, DeviceError, Error, InputError, ModelError, PackageError
from atoll.system import forks as _forks  # noqa: F401 (Its hooks must be in place before any late import.)
from atoll.version import __version__

if TYPE_CHECKING:
    from atoll.builder import Builder
    from atoll.devices.manager import list_devices, open_device, opened_devices
    from atoll.devices.registry import register_device
    from atoll.formats import load
    from atoll.graph import Graph
    from atoll.logs import set_verbosity
    from atoll.operators.custom import register_operator
    from atoll.runtime.compile import compile
    from atoll.runtime.net import Net
    from atoll.runtime.pipeline import Pipeline
    from atoll.runtime.stream import Stream

# Imported on first use, so that a process that runs a cached model pays only for the runtime.
_HOMES = {
    "Builder": "atoll.builder",
    "Graph": "atoll.graph",
    "Net": "atoll.runtime.net",
    "Pipeline": "atoll.runtime.pipeline",
    "Stream": "atoll.runtime.stream",
    "register_operator": "atoll.operators.custom",
    "set_verbosity": "atoll.logs",
    "list_devices": "atoll.devices.manager",
    "load": "atoll.formats",
    "open_device": "atoll.devices.manager",
    "opened_devices": "atoll.devices.manager",
    "compile": "atoll.runtime.compile",
    "register_device": "atoll.devices.registry",
}

__all__ = [
    "Builder",
    "DeadlineError",
    "DeviceError",
    "Error",
    "Graph",
    "InputError",
    "ModelError",
    "Net",
    "PackageError",
    "Pipeline",
    "Stream",
    "__version__",
    "compile",
    "list_devices",
    "load",
    "open_device",
    "opened_devices",
    "register_device",
    "register_operator",
    "set_verbosity",
]


def __getattr__(name: str) -> object:
    if name == "tasks":
        return import_module("atoll.tasks")
    if name not in _HOMES:
        raise AttributeError(f"module 'atoll' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
