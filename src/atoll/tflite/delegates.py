"""LiteRT's delegates and atoll's environment variables, as settings for `atoll.compile`."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import atoll
from atoll.dropins.settings import from_environment, uses_service
from atoll.errors import Error

if TYPE_CHECKING:
    from atoll.devices.delegate import DelegateDevice
    from atoll.devices.manager import DeviceHandle

_EDGETPU_LIBRARIES = ("libedgetpu.", "edgetpu.dll")


class Delegate:
    """A device for an interpreter. libedgetpu's names mean atoll's own driver, and nothing is loaded."""

    def __init__(self, library: str | os.PathLike[str], options: Mapping[str, object] | None = None) -> None:
        library = os.fspath(library)
        settings = {str(key): str(value) for key, value in (options or {}).items()}
        self.is_edgetpu = os.path.basename(library).startswith(_EDGETPU_LIBRARIES)
        try:
            self.device = _edgetpu(settings) if self.is_edgetpu else _plugin(library, settings)
        except Error as error:
            raise ValueError(f"Failed to load delegate from {library}\n{error}") from error


def _edgetpu(options: dict[str, str]) -> DeviceHandle | str:
    if uses_service():
        return "service"
    which = options.pop("device", "")
    try:
        return atoll.open_device(which, **options)  # type: ignore[arg-type]
    except atoll.DeviceError:
        if not os.environ.get("ATOLL_FALLBACK"):
            raise
        return f"edgetpu:{which}" if which else "edgetpu"  # The twin answers until a Coral comes.


def _plugin(library: str, options: dict[str, str]) -> DelegateDevice:
    from atoll.devices.delegate import DelegateDevice

    # Programs try a delegate and turn to the CPU on an error, so it must come now.
    ctypes.CDLL(library).tflite_plugin_create_delegate  # noqa: B018
    return DelegateDevice(library, options)


def load_delegate(library: str | os.PathLike[str], options: Mapping[str, object] | None = None) -> Delegate:
    """A delegate to pass to `Interpreter`. Raises `ValueError` if its device is not there."""
    return Delegate(library, options)


def settings_for(delegates: Sequence[Delegate], threads: int | None) -> dict[str, object]:
    # LiteRT's default is one thread, and programs that start a worker for each core count on it.
    settings = {"threads": threads or 1, **from_environment()}
    devices = [delegate.device for delegate in delegates]
    if "service" in devices:
        settings["devices"] = ["service"]
    elif devices:
        settings["devices"] = [*devices, "cpu", "reference"]
    return settings
