"""Where the service listens, and who may reach it."""

from __future__ import annotations

import os
import socket
import stat
import warnings

from atoll.devices.service.wire import OwnedSocket
from atoll.errors import DeviceError, InputError
from atoll.system import files, systemd

SYSTEM_FOLDER = "/run/atoll"  # That of the unit which atoll ships. Only root can make it.


def resolve(endpoint: str | None, *, own: bool = False) -> str:
    """The endpoint that a user means: theirs, else `ATOLL_SERVICE`'s, else the usual one.

    `own` is for the service, which makes the socket. Clients look for one.
    """
    endpoint = endpoint or os.environ.get("ATOLL_SERVICE", "")
    if endpoint in ("", "0", "1"):
        return f"ipc://{_usual_folder(own)}/service"
    if "/" in endpoint and "://" not in endpoint:
        return f"ipc://{os.path.abspath(endpoint)}"
    if not endpoint.startswith(("ipc://", "tcp://")):
        raise InputError(f"{endpoint!r} is not an endpoint; write ipc:///path/to/socket or tcp://host:port")
    return endpoint


def socket_file(endpoint: str) -> str | None:
    """The file whose permissions guard an endpoint. TCP and abstract sockets have none."""
    scheme, _, path = endpoint.partition("://")
    return path if scheme == "ipc" and not path.startswith("@") else None


def address(endpoint: str) -> tuple[socket.AddressFamily, str | tuple[str, int]]:
    scheme, _, place = endpoint.partition("://")
    if scheme == "ipc":
        return socket.AF_UNIX, socket_file(endpoint) or f"\0{place[1:]}"
    host, _, port = place.rpartition(":")
    if not host or not (port == "*" or (port.isdecimal() and int(port) < 1 << 16)):
        raise InputError(f"{endpoint!r} is not an endpoint; write tcp://host:port")
    number = 0 if port == "*" else int(port)
    if host.startswith("["):
        return socket.AF_INET6, (host.strip("[]"), number)
    return socket.AF_INET, ("0.0.0.0" if host == "*" else host, number)


def listen(endpoint: str, mode: int) -> tuple[socket.socket, str]:
    """A socket whose file has the permissions `mode` before anyone can connect, and its exact endpoint."""
    family, place = address(endpoint)
    path = socket_file(endpoint)
    listener = OwnedSocket(family)
    try:
        if path:
            _clear(path)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(place)
        if path:
            os.chmod(path, mode)
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise DeviceError(f"cannot listen on {endpoint}: {error.strerror or error}") from None
    if family != socket.AF_UNIX:
        endpoint = f"{endpoint.rpartition(':')[0]}:{listener.getsockname()[1]}"
    return listener, endpoint


def _clear(path: str) -> None:
    """Remove what lies at a path, which must be no more than a dead service's socket."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise DeviceError(f"{path} exists and is not a socket; choose another endpoint")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise DeviceError(f"a service is already listening on {path}; stop it or choose another endpoint")
    os.unlink(path)


def _usual_folder(own: bool) -> str:
    """The unit's, else the user's. A client that finds a socket in neither turns to the machine's service."""
    # A client may be a unit too, whose folder is for something else.
    unit = systemd.unit_folder("RUNTIME_DIRECTORY")
    if unit and (own or os.path.exists(f"{unit}/service")):
        return unit
    import platformdirs

    with warnings.catch_warnings():  # It warns when it turns to a temporary folder, which is checked below.
        warnings.simplefilter("ignore")
        folder = platformdirs.user_runtime_dir("atoll")
    if not own and os.path.isdir(SYSTEM_FOLDER) and not os.path.exists(f"{folder}/service"):
        return SYSTEM_FOLDER
    os.makedirs(folder, 0o700, exist_ok=True)
    # Whoever could put a socket there would receive the clients' models and inputs.
    if not files.is_private(os.lstat(folder)):
        raise DeviceError(f"others can write to {folder}; remove it, or name an endpoint in ATOLL_SERVICE")
    return folder
