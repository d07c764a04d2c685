"""How an Edge TPU is opened: the driver's options, in their own names and in those of `edgetpu.h`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from atoll.errors import InputError

LEVELS = ("Low", "Medium", "High", "Max")
HERTZ = dict(zip(LEVELS, (62.5e6, 125e6, 250e6, 500e6), strict=True))

# As a user gave it. Each reader tries what it needs of it, and `parse` reports whatever that raises.
Value = Any
GivenOptions = Mapping[str, Value]


class EdgeTpuOptions(NamedTuple):
    version: int = 1
    verbosity: int = -1
    performance_expectation: str = "High"
    public_key: bytes | None = None
    watchdog_timeout_ns: int = 5_000_000_000
    tpu_frequency_hz: int = -1
    max_scheduled_work_ns: int = 0
    host_to_tpu_bps: int = -1
    dfu_firmware: str = ""
    always_dfu: bool = False
    fail_if_slower_than_superspeed: bool = False
    force_largest_bulk_in_chunk_size: bool = False
    enable_overlapping_bulk_in_and_out: bool = True
    enable_queued_bulk_in_requests: bool = True
    bulk_in_queue_capacity: int = 32
    descriptor_mode: bool = False


def raw_key(pem: bytes) -> bytes:
    from atoll.keys import decode

    return decode("PUBLIC", pem)


def _key(value: Value) -> bytes | None:
    if not value:
        return None
    pem = value.encode() if isinstance(value, str) else value
    if not (isinstance(pem, bytes) and b"-----BEGIN" in pem):
        with open(os.fspath(value), "rb") as file:
            pem = file.read(1 << 16)
    raw_key(pem)
    return pem


def _flag(value: Value) -> bool:
    return {"true": True, "false": False, "1": True, "0": False}[str(value).lower()]


def _level(value: Value) -> str:
    return LEVELS[LEVELS.index(value.capitalize())]


Reader = tuple[Callable[[Value], object], str]  # What reads a value, and what it wants, in words.


def _whole(least: int, most: float = math.inf) -> Reader:
    def read(value: Value) -> int:
        if isinstance(value, bool) or int(value) != float(value) or not least <= int(value) <= most:
            raise ValueError
        return int(value)

    return read, f"a whole number from {least}" + (f" to {most}" if most < math.inf else " up")


_FLAG = (_flag, "True or False")
_READERS: dict[str, Reader] = {
    **{name: _FLAG for name, default in EdgeTpuOptions._field_defaults.items() if isinstance(default, bool)},
    "version": (_whole(1, 1)[0], "1"),
    "verbosity": _whole(-1, 10),
    "performance_expectation": (_level, "one of " + ", ".join(LEVELS)),
    "public_key": (_key, "an Ed25519 public key, as PEM or the path of a file that can be read"),
    "watchdog_timeout_ns": _whole(0),
    "tpu_frequency_hz": _whole(-1),
    "max_scheduled_work_ns": _whole(-1),
    "host_to_tpu_bps": _whole(-1),
    "dfu_firmware": (lambda value: (value and os.path.abspath(os.fsdecode(value))) or "", "a path"),
    "bulk_in_queue_capacity": _whole(0, 256),
}
_SPELLINGS = {
    "Performance": "performance_expectation",
    "performance": "performance_expectation",
    "Usb.AlwaysDfu": "always_dfu",
    "Usb.MaxBulkInQueueLength": "bulk_in_queue_capacity",
}


def parse(given: Mapping[str, object]) -> GivenOptions:
    """The options that were given, checked and under their own names."""
    options: dict[str, Value] = {}
    for key, value in given.items():
        name = _SPELLINGS.get(key, key.removeprefix("usb."))
        if name not in _READERS:
            known = ", ".join([*EdgeTpuOptions._fields, *_SPELLINGS])
            raise InputError(f"an Edge TPU has no option {key!r}; it has {known}")
        read, wanted = _READERS[name]
        try:
            options[name] = read(value)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, OSError):
            raise InputError(f"{key} must be {wanted}, not {value!r:.80}") from None
        if key == "Usb.MaxBulkInQueueLength":
            options["enable_queued_bulk_in_requests"] = options[name] > 0
    whole = EdgeTpuOptions(**options)
    if whole.enable_queued_bulk_in_requests and not (
        whole.enable_overlapping_bulk_in_and_out and whole.bulk_in_queue_capacity
    ):
        raise InputError(
            "queued reads need enable_overlapping_bulk_in_and_out and a bulk_in_queue_capacity above 0; "
            "to do without them, also set enable_queued_bulk_in_requests=False"
        )
    return options


def complete(options: GivenOptions, bus: str) -> EdgeTpuOptions:
    """Fill in the defaults. At Max a USB stick can burn a hand, while the kernel throttles a PCIe card."""
    defaults: GivenOptions = {
        "performance_expectation": "High" if bus == "usb" else "Max",
        "descriptor_mode": os.environ.get("USB_ENABLE_BULK_DESCRIPTORS_FROM_DEVICE") == "1",
    }
    return EdgeTpuOptions(**{**defaults, **options})
