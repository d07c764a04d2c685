"""Why atoll cannot work on a system, if it cannot. This much of atoll can be imported anywhere."""

from __future__ import annotations

import os
import sys

from atoll.errors import DeviceError

ARCHITECTURES = ("x86_64", "aarch64")
_PYTHON_HEADER = 16  # Bytes before an object's own fields, which generated code assumes.
_SYSTEMS = {"darwin": ("macOS", "a Linux container"), "win32": ("Windows", "WSL 2")}


def require_linux() -> None:
    if sys.platform != "linux":
        name, instead = _SYSTEMS.get(sys.platform, (sys.platform, "a virtual machine"))
        raise DeviceError(f"atoll needs Linux, and this is {name}; run it in {instead}")


def obstacle() -> str | None:
    """Why this Python can run no generated code. It may still generate some for another machine."""
    machine = os.uname().machine
    if sys.maxsize < 1 << 32:  # Raspberry Pi OS has a 64-bit kernel even then, so `machine` does not tell.
        return "this is a 32-bit system, and atoll needs a 64-bit one, such as the 64-bit Raspberry Pi OS"
    if machine not in ARCHITECTURES:
        return f"this processor is {machine}, and atoll needs x86-64 or 64-bit Arm"
    if sys.implementation.name != "cpython":
        return f"this Python is {sys.implementation.name}, and atoll needs CPython"
    if "t" in sys.abiflags:
        return "this Python is a free-threaded build, and atoll needs the usual one, with the GIL"
    if object.__basicsize__ != _PYTHON_HEADER:
        return "this Python is a debugging build that traces references, and atoll needs the usual one"
    return None
