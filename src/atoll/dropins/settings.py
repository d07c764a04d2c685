"""An unchanged program cannot pass atoll's own options, so they come from the environment."""

import os


def uses_service() -> bool:
    return os.environ.get("ATOLL_SERVICE", "") not in ("", "0")


def from_environment() -> dict[str, object]:
    """Keywords for `atoll.compile`."""
    settings: dict[str, object] = {"devices": ["service"]} if uses_service() else {}
    if priority := os.environ.get("ATOLL_PRIORITY"):
        settings["priority"] = priority
    return settings


def public_key() -> str | None:
    return os.environ.get("ATOLL_PUBLIC_KEY") or None
