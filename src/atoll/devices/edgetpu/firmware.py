"""The firmware that a USB stick needs after each power-up. It is Google's, so it is fetched, not bundled."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from atoll.errors import DeviceError
from atoll.system.files import user_folder, write_whole

NAME = "apex_latest_single_ep.bin"
URL = f"https://github.com/google-coral/libedgetpu/raw/e35aed18fea2e2d25d98352e5a5bd357c170bd4d/driver/usb/{NAME}"
SHA256 = "3b07311b174b81fd14fd2c887f40d646c0ebf2f140cc5ee5cf8befa0f3e3dc7f"
MAX_BYTES = 1 << 16
REMEDY = "run `atoll firmware` once to fetch it, or name a file with the option dfu_firmware"


def kept() -> Path:
    """Where `fetch` keeps it. That is not the cache, which may be emptied when there is no network."""
    if folder := user_folder("XDG_DATA_HOME", ".local/share"):
        return Path(folder, NAME)
    raise DeviceError("this user has no home folder for the firmware; set XDG_DATA_HOME or ATOLL_FIRMWARE")


def load(named: str = "") -> bytes:
    """The file that the user named, here or in ATOLL_FIRMWARE, or else the published one."""
    named = named or os.environ.get("ATOLL_FIRMWARE", "")
    path = named or str(kept())
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DeviceError(f"cannot read the firmware at {path!r} ({error.strerror}); {REMEDY}") from None
    if not 0 < len(data) <= MAX_BYTES or not (named or _is_published(data)):
        raise DeviceError(f"{path!r} is damaged, or is not Edge TPU firmware; {REMEDY}")
    return data


def fetch(source: str = URL) -> Path:
    """Take the published firmware from a URL or a file, check it and keep it."""
    import http.client
    import urllib.request

    try:
        with urllib.request.urlopen(source, timeout=30) if "://" in source else open(source, "rb") as file:
            data = file.read(MAX_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DeviceError(
            f"cannot fetch {source!r} ({error}); without a network, download {URL} elsewhere "
            "and run `atoll firmware FILE`"
        ) from None
    if not _is_published(data):
        raise DeviceError(
            f"{source!r} is not the published {NAME}, whose SHA-256 is {SHA256}; nothing was kept"
        )
    path = kept()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(str(path), [data], 0o644, durable=True)
    return path


def _is_published(data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == SHA256
