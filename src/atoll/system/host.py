"""What the service asks of the operating system: memory, descriptors, turns, and who a client is."""

from __future__ import annotations

import ctypes
import os
import resource
import socket
import struct
from contextlib import suppress
from pathlib import Path, PurePosixPath

_CREDENTIALS = struct.Struct("iII")  # Process, user and group.
_libc = ctypes.CDLL(None)
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # Few C libraries wrap it.
_SCHEDULING = struct.Struct("IIQiIQQQ")  # Size, policy, flags, niceness, priority, slice, deadline, period.
_SHORTEST_SLICE = 100_000  # Nanoseconds.


def usable_memory(groups: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> int:
    """The machine's memory in bytes, or the limit of this process's container or unit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    folders = {PurePosixPath("/")}
    with suppress(OSError):
        for line in Path(groups).read_text().splitlines():
            folder = PurePosixPath(line.split(":", 2)[-1])
            folders |= {folder, *folder.parents}  # A parent's limit binds too.
    for folder in folders:
        for path in (
            f"{folder}/memory.max",
            f"{folder}/memory.high",
            f"/memory{folder}/memory.limit_in_bytes",
        ):
            with suppress(OSError, ValueError):
                limits.append(int(Path(root + path).read_text()))
    return min(limits)


def resident_memory() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def process_name(process: int) -> str:
    """The program's name, unless it is hidden from this process."""
    with suppress(OSError):
        return Path(f"/proc/{process}/comm").read_text(errors="replace").strip()
    return "unknown"


def take_short_turns() -> None:
    """Ask that this thread, and those that it starts, get the core sooner and for less long at a time.

    Their share stays the same. From Linux 6.12 it is heeded, and later versions need it, since there a
    thread that offers its core gives up the rest of its turn.
    """
    number = _SCHED_SETATTR.get(os.uname().machine)
    if number and os.sched_getscheduler(0) == os.SCHED_OTHER:
        niceness = os.getpriority(os.PRIO_PROCESS, 0)
        wanted = _SCHEDULING.pack(_SCHEDULING.size, os.SCHED_OTHER, 0, niceness, 0, _SHORTEST_SLICE, 0, 0)
        _libc.syscall(ctypes.c_long(number), ctypes.c_long(0), wanted, ctypes.c_long(0))


def usable_descriptors(wanted: int) -> int:
    """Raise the limit on open files towards this number, and say how far it reaches."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := min(wanted, hard), hard))
    return min(soft, wanted)


def origin(link: socket.socket) -> int | str:
    """The process at the other end. If that is on another machine or hidden from this one, where it is."""
    if link.family != socket.AF_UNIX:
        return str(link.getpeername()[0])
    process, user, _ = _CREDENTIALS.unpack(
        link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return process or f"user {user}"
