"""The state of the running service, as `atoll status` and the metrics give it."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from time import monotonic

from atoll.devices.manager import list_devices
from atoll.devices.protocol import PRIORITIES
from atoll.devices.registry import kind_of
from atoll.devices.service import reports
from atoll.service.errands import Peer
from atoll.service.listener import Listener
from atoll.service.meters import Meter
from atoll.service.residents import Resident
from atoll.service.resources import Resources
from atoll.system import host
from atoll.version import __version__

_SURVEY_SECONDS = 10.0  # Looking for devices reads many files.


class Observer:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self.listeners: dict[str, Listener] = {}
        self._started = monotonic()
        self._found: tuple[float, list[str]] = -math.inf, []

    def report(self) -> reports.ServiceReport:
        resources = self._resources
        peers = {name: listener.peers() for name, listener in list(self.listeners.items())}
        with resources.ledger.lock:
            usage = resources.ledger.usage()
            plans = [each.devices for store in resources.residences for each in store.residents()]
        return {
            "version": __version__,
            "pid": os.getpid(),
            "uptime_seconds": monotonic() - self._started,
            "endpoints": {name: self.listeners[name].endpoint for name in peers},
            "devices": self._devices(plans),
            "models": [_model(*each) for each in self.meters()],
            "clients": [each for name in peers for each in _clients(name, peers[name], usage)],
            "queues": _queues([peer for each in peers.values() for peer in each]),
            "memory": {
                "resident_bytes": host.resident_memory(),
                "used_bytes": resources.ledger.used + resources.inbox.used,
                "limit_bytes": resources.max_bytes,
            },
        }

    def meters(self) -> list[tuple[str, Meter, list[Resident]]]:
        """Each with its endpoint, and the models of its name that are loaded."""
        with self._resources.ledger.lock:
            return [
                (store.name, meter, [each for each in store.residents() if each.meter is meter])
                for store in self._resources.residences
                for meter in store.meters.values()
            ]

    def _devices(self, plans: Sequence[Sequence[str]]) -> list[reports.DeviceReport]:
        if monotonic() > self._found[0] + _SURVEY_SECONDS:
            self._found = monotonic(), self._resources.settings.devices or [d.name for d in list_devices()]
        counts = Counter(kind for devices in plans for kind in set(map(kind_of, devices)))
        return [{"name": name, "models": counts[kind_of(name)]} for name in self._found[1]]


def _model(endpoint: str, meter: Meter, residents: Sequence[Resident]) -> reports.ModelReport:
    rate, latencies = meter.latest()
    outcomes = meter.outcomes
    return {
        "name": meter.name,
        "endpoint": endpoint,
        "loaded": len(residents),
        "devices": sorted({device for each in residents for device in each.devices}),
        "memory_bytes": sum(each.own_bytes + len(each.idle) * each.run_bytes for each in residents),
        "answered": outcomes["answered"],
        "missed": outcomes["missed"],
        "cancelled": outcomes["cancelled"],
        "failed": outcomes["failed"],
        "fallbacks": meter.fallbacks,
        "on_fallback": any(each.net.on_fallback for each in residents),
        "rate": rate,
        "latency_seconds": {
            f"p{rank}": latencies[math.ceil(len(latencies) * rank / 100) - 1] if latencies else None
            for rank in reports.PERCENTILES
        },
    }


def _clients(endpoint: str, peers: Sequence[Peer], usage: Counter[Hashable]) -> list[reports.ClientReport]:
    """One that has only asked for this report is none."""
    groups: dict[Hashable, list[Peer]] = {}
    for peer in peers:
        groups.setdefault(peer.client, []).append(peer)
    return [
        {
            # Any other is known by where it is, and by a mark of its own choice.
            "name": host.process_name(client) if isinstance(client, int) else _place(client),
            "pid": client if isinstance(client, int) else None,
            "endpoint": endpoint,
            "connections": len(own),
            "requests": sum(peer.errand is not None for peer in own),
            "memory_bytes": usage[client],
        }
        for client, own in groups.items()
        if not all(peer.observes for peer in own)
    ]


def _place(client: Hashable) -> str:
    return str(client[0] if isinstance(client, tuple) else client)


def _queues(peers: Sequence[Peer]) -> list[reports.QueueReport]:
    errands = [errand for peer in peers if (errand := peer.errand) and errand.meter]
    counts = Counter((each.request.rank, each.has_workspace and each.request.allowed) for each in errands)
    return [
        {"priority": name, "running": counts[rank, True], "waiting": counts[rank, False]}
        for rank, name in enumerate(PRIORITIES)
    ]
