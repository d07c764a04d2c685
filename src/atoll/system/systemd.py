"""What systemd gives a unit and wants to hear from it, as systemd.exec(5) and sd_notify(3) have it."""

from __future__ import annotations

import math
import os
from contextlib import suppress


def unit_folder(variable: str) -> str | None:
    """The first of the folders that a variable such as CACHE_DIRECTORY lists."""
    folder = os.environ.get(variable, "").partition(":")[0]
    return folder if os.path.isabs(folder) else None


def notify(state: str) -> None:
    """Outside a unit this does nothing, and a notice that cannot be sent never stops the service."""
    import socket

    address = os.environ.get("NOTIFY_SOCKET", "")
    if address.startswith(("/", "@")):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.settimeout(1)
            link.sendto(state.encode(), f"\0{address[1:]}" if address[0] == "@" else address)


def watchdog_seconds() -> float:
    """How long systemd waits for a sign of life from this process."""
    time, process = os.environ.get("WATCHDOG_USEC", ""), os.environ.get("WATCHDOG_PID", str(os.getpid()))
    return (time.isdecimal() and process == str(os.getpid()) and int(time) / 1e6) or math.inf
