"""Listing and opening devices. A net opens what it needs by itself; a handle is for options and health."""

from __future__ import annotations

import os
import threading
import weakref
from functools import partial
from typing import NamedTuple

from atoll import logs
from atoll.devices import registry
from atoll.devices.edgetpu import chips, options
from atoll.devices.edgetpu.chip import Chip, ChipLease
from atoll.devices.edgetpu.package import RUNTIME_VERSION
from atoll.devices.protocol import HOST, Unit
from atoll.errors import InputError
from atoll.version import __version__

BUSES = ("usb", "pci")


class DeviceInfo(NamedTuple):
    name: str  # For `open_device`, and for `devices=`.
    type: str  # "usb" or "pci" for an Edge TPU, and otherwise the name.
    path: str = ""  # It stays the same when other devices come and go.


def version() -> str:
    """In the form that clients of libedgetpu parse."""
    return f"BuildLabel(atoll {__version__}), RuntimeVersion({RUNTIME_VERSION})"


def list_devices(kind: str | None = None) -> list[DeviceInfo]:
    """The devices of this machine, open or not, or those of a kind such as "edgetpu", "usb" or "pci"."""
    devices = []
    if kind in (None, "edgetpu", *BUSES):
        for bus in [kind] if kind in BUSES else reversed(BUSES):
            devices += [DeviceInfo(f"edgetpu:{bus}:{i}", bus, f.path) for i, f in enumerate(chips.find(bus))]
        if kind:
            return devices
    from importlib.metadata import entry_points

    plugged = entry_points(group=registry.ENTRY_POINTS).names
    others = dict.fromkeys([*registry.HOST, *registry.default_names()[1:], *sorted(plugged)])
    return [DeviceInfo(name, name) for name in others if kind in (None, name)] + devices


class DeviceHandle:
    """One reference to an open device, which closes with its last handle and its last net."""

    closed = False

    def __init__(self, info: DeviceInfo, unit: Unit, lease: object) -> None:
        """The device is open while anything refers to its `lease`, so Ctrl-C cannot upset a count."""
        self.name, self.type, self.path = info
        self._unit, self._lease = unit, lease

    @property
    def ready(self) -> bool:
        """False from a failure until the device is back."""
        return not self.closed and self._unit.ready

    @property
    def exclusive(self) -> bool:
        return False

    @property
    def options(self) -> dict[str, object]:
        """All the options in force, defaults included."""
        watchdog, work = self._unit.watchdog or 0, self._unit.max_scheduled_work
        return {
            "watchdog_timeout_ns": round(watchdog * 1e9),
            "max_scheduled_work_ns": -1 if work is None else round(work * 1e9),
        }

    @property
    def temperature(self) -> float | None:
        """Degrees Celsius, or None if the device cannot tell."""
        return None

    @property
    def realtime(self) -> bool:
        """Whether requests are admitted by the timings of `net.set_timing`. It can be set."""
        return self._unit.realtime

    @realtime.setter
    def realtime(self, on: bool) -> None:
        self._unit.realtime = bool(on)

    def close(self) -> None:
        if self._lease:
            self.closed, self._lease = True, None

    def __enter__(self) -> DeviceHandle:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceHandle) and (self.name, self._unit) == (other.name, other._unit)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{self.name}, {'closed' if self.closed else 'ready' if self.ready else 'not ready'}>"


class EdgeTpuHandle(DeviceHandle):
    _unit: Chip

    def __init__(self, chip: Chip, lease: ChipLease | None) -> None:
        super().__init__(DeviceInfo(chip.name, chip.type, chip.path), chip, lease)

    def close(self) -> None:
        super().close()
        if self.closed:
            self._unit.settle()

    def __del__(self) -> None:
        if hasattr(self, "_lease"):  # Ctrl-C may have ended `__init__`.
            self.close()

    @property
    def exclusive(self) -> bool:
        return self._unit.exclusive

    @property
    def options(self) -> dict[str, object]:
        return self._unit.options._asdict()

    @property
    def public_key(self) -> bytes | None:
        """The key that it was opened with, which a package for it must be signed by."""
        return self._unit.options.public_key

    @property
    def temperature(self) -> float | None:
        return self._unit.temperature() if self.ready else None

    def __str__(self) -> str:
        """The name by which `devices=` reaches this chip, even while it is exclusive."""
        return self.name + chips.EXCLUSIVE * self.exclusive


class _UnitLease:
    """Shared by the handles on a device that is no Edge TPU."""

    def __init__(self, unit: Unit, under: _UnitLease | None = None) -> None:
        self.unit, self.under = unit, under


_lock = threading.RLock()
_others: dict[str, weakref.ref[_UnitLease]] = {}  # By name.
_host: weakref.ref[_UnitLease] | None = None  # It lies under the leases of all the host's devices.
_HOST_DEFAULTS = {name: getattr(HOST, name) for name in ("watchdog", "max_scheduled_work", "realtime")}


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def open_device(
    device: str | int | os.PathLike[str] | DeviceInfo | None = None,
    *,
    index: int | None = None,
    path: str | os.PathLike[str] | None = None,
    exclusive: bool = False,
    **settings: object,
) -> DeviceHandle:
    """Open a device by name, or an Edge TPU by bus, index or path: "usb", "pci:1", 0, "/dev/apex_0".

    With no arguments it is any Edge TPU. `settings` are its options, in either spelling.
    """
    if isinstance(device, DeviceInfo):
        device = device.path or device.name
    name = "" if device is None else os.fspath(device) if isinstance(device, os.PathLike) else str(device)
    given = options.parse(settings)
    if given.get("verbosity", -1) >= 0:
        logs.set_verbosity(given["verbosity"])
    kind, _, rest = name.partition(":")
    if kind.lower() in ("", "edgetpu", "default", "pcie", *BUSES) or name[0] in "/-0123456789":
        selector = chips.Selector.parse(rest if kind == "edgetpu" else name)
        if index is not None:
            selector = selector._replace(number=chips.Selector.parse(f":{index}").number)
        if path not in (None, "", "default"):
            selector = selector._replace(path=os.fspath(path or ""))
        lease = chips.acquire_first(selector, given, exclusive)
        return EdgeTpuHandle(lease.chip, lease)
    if exclusive or index or path:
        raise InputError(f"{name!r} cannot be opened exclusively, by index or by path; only an Edge TPU can")
    return _open_other(name, given)


def _open_other(name: str, given: options.GivenOptions) -> DeviceHandle:
    registry.make_device(name)
    known = {
        "verbosity",
        *(("watchdog_timeout_ns", "max_scheduled_work_ns") if name in registry.HOST else ()),
    }
    if unknown := sorted(given.keys() - known):
        raise InputError(f"{name!r} has no option {unknown[0]!r}; it has {', '.join(sorted(known))}")
    with _lock:
        lease = _others[name]() if name in _others else None
        if lease is None:
            lease = _UnitLease(HOST, _host_lease()) if name in registry.HOST else _UnitLease(Unit())
            _others[name] = weakref.ref(lease)
        unit = lease.unit
        if "watchdog_timeout_ns" in given:
            unit.watchdog = given["watchdog_timeout_ns"] / 1e9 or None
        if (work := given.get("max_scheduled_work_ns")) is not None:
            unit.max_scheduled_work = None if work < 0 else work / 1e9
        return DeviceHandle(DeviceInfo(name, name), unit, lease)


def _host_lease() -> _UnitLease:
    global _host
    lease = _host() if _host else None
    if lease is None:
        lease = _UnitLease(HOST)
        # The callback restores the defaults without running any bytecode, so Ctrl-C cannot stop it.
        _host = weakref.ref(lease, partial(next, map(vars(HOST).update, [_HOST_DEFAULTS])))
    return lease


def opened_devices() -> list[DeviceHandle]:
    """The shared devices that handles or nets hold. These handles only watch: they keep nothing open."""
    others = {name: lease.unit for name, held in _others.copy().items() if (lease := held())}
    return [
        *(DeviceHandle(DeviceInfo(name, name), unit, None) for name, unit in others.items()),
        *(EdgeTpuHandle(chip, None) for chip in chips.opened() if not chip.exclusive),
    ]


def devices_of_segment(position: int) -> list[str] | None:
    """With several Corals, each segment of a pipeline is kept on one of them, counting round."""
    corals = len(list_devices("edgetpu"))
    return [f"edgetpu:{position % corals}", *registry.HOST] if corals > 1 else None
