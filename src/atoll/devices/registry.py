"""Devices by name. Each is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

from atoll.devices.protocol import Device
from atoll.errors import DeviceError, InputError
from atoll.system import nvidia

ENTRY_POINTS = "atoll.devices"
# These compute in this process, so they are always there, and the rest fall back to them.
HOST = ("cpu", "reference")

# Nothing can stand in for these, and what they compile depends only on atoll and the options.
SETTLED = ("edgetpu", *HOST)

# A factory is called with the text after the first colon of the device's name, if there is any.
Factory = Callable[..., Device]

_BUILT_IN = {
    "cpu": "CpuDevice",
    "reference": "ReferenceDevice",
    "edgetpu": "EdgeTpuDevice",
    "cuda": "CudaDevice",
    "delegate": "DelegateDevice",
    "service": "ServiceDevice",
}
_registered: dict[str, Factory] = {}
_defaults: dict[str, None] = {}


def register_device(name: str, factory: Factory, *, default: bool = False) -> None:
    """Make a device known by name. With `default`, models that list no devices may use it too."""
    if name in _BUILT_IN or ":" in name:
        raise InputError(f"a new device cannot be named {name!r}")
    _registered[name] = factory
    _defaults.pop(name, None)
    if default:
        _defaults[name] = None


def _offers_gpu() -> bool:
    """Whether the cuda device is worth asking. This loads neither its driver nor its bindings."""
    if not nvidia.has_gpu():
        return False
    from importlib.util import find_spec

    return bool(find_spec("cuda") and find_spec("cuda.bindings"))


def default_names() -> list[str]:
    return ["edgetpu", *_defaults, *["cuda"] * _offers_gpu(), *HOST]


def names() -> list[str]:
    """Every kind of device that is installed."""
    from importlib.metadata import entry_points

    return list(dict.fromkeys((*_BUILT_IN, *_registered, *sorted(entry_points(group=ENTRY_POINTS).names))))


def kind_of(name: str) -> str:
    """A device's name without its argument: "edgetpu" for "edgetpu:usb:0"."""
    return name.partition(":")[0]


def make_device(wanted: str | Device) -> Device:
    """The device for a name, or for itself."""
    if isinstance(wanted, Device):
        return wanted
    kind, _, argument = wanted.partition(":")
    if argument and kind in HOST:
        raise DeviceError(f"the device {kind!r} takes no argument, but was named {wanted!r}")
    factory = _factory(kind)
    return factory(argument) if argument else factory()


def _factory(kind: str) -> Factory:
    if kind in _BUILT_IN:
        return getattr(import_module(f"atoll.devices.{kind}"), _BUILT_IN[kind])
    if kind in _registered:
        return _registered[kind]
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    if kind not in installed.names:
        raise DeviceError(f"there is no device named {kind!r}; the devices are {', '.join(names())}")
    try:
        return installed[kind].load()
    except Exception as error:
        raise DeviceError(f"the package that provides the device {kind!r} does not load: {error}") from error
