"""What the service says of itself. `atoll status --json` prints it as it is."""

from __future__ import annotations

from typing import TypedDict

PERCENTILES = (50, 90, 99)


class DeviceReport(TypedDict):
    name: str
    models: int


class ModelReport(TypedDict):
    name: str
    endpoint: str
    loaded: int  # How many nets of this name there are now.
    devices: list[str]
    memory_bytes: int
    answered: int
    missed: int
    cancelled: int
    failed: int
    fallbacks: int
    on_fallback: bool
    rate: float
    latency_seconds: dict[str, float | None]


class ClientReport(TypedDict):
    name: str
    pid: int | None
    endpoint: str
    connections: int
    requests: int  # In progress.
    memory_bytes: int


class QueueReport(TypedDict):
    priority: str
    running: int
    waiting: int


class MemoryReport(TypedDict):
    resident_bytes: int
    used_bytes: int
    limit_bytes: int


class ServiceReport(TypedDict):
    version: str
    pid: int
    uptime_seconds: float
    endpoints: dict[str, str]
    devices: list[DeviceReport]
    models: list[ModelReport]
    clients: list[ClientReport]
    queues: list[QueueReport]
    memory: MemoryReport
