"""The compiled models that the service holds, and their workspaces. All of it is charged to a ledger."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from atoll.devices.service.messages import Header, Packing, TensorType
from atoll.runtime.net import Net
from atoll.runtime.stream import Stream
from atoll.service import nets
from atoll.service.errands import Errand, Turns
from atoll.service.ledger import Charge, Ledger
from atoll.service.meters import Meter, Meters
from atoll.service.settings import ServiceSettings
from atoll.store.source import Source
from atoll.system import host, processor

INBOX_SHARE = 0.2  # Requests have memory of their own, or those that wait could leave none to run in.
IDLE_BYTES = 256_000_000  # Workspaces beyond this are kept only while they are in constant use.
IDLE_SECONDS = 1.0
COMPILE_BYTES, NET_BYTES = 30_000_000, 500_000  # What compiling takes, and a net keeps, beside the weights.
FILE_COPIES = 3  # Until a file has been read, it is taken to need this many times its size.
MAX_COMPILES = 2  # Of one client at a time.

Outcome = TypeVar("Outcome")


class Upload(NamedTuple):
    """A file that a client names by its SHA-256, with its bytes if it has sent them."""

    digest: str
    size: int
    data: memoryview | Source | None


def _opened(upload: Upload) -> Source:
    assert upload.data is not None
    return upload.data if isinstance(upload.data, Source) else Source(upload.data)


class Resources:
    """What all the endpoints share."""

    def __init__(self, settings: ServiceSettings, max_bytes: int) -> None:
        self.settings, self.max_bytes = settings, max_bytes
        self.inbox, self.ledger = Ledger(max_bytes, INBOX_SHARE), Ledger(max_bytes, 1 - INBOX_SHARE)
        # The scheduler runs all requests of one priority at once, so a flood would take the cores by number.
        self.runs = Turns(max(4, processor.usable_cores()))
        self.compiles, self.loads = Turns(MAX_COMPILES), Turns(1)
        self.stores: list[ModelStore] = []
        self.idle: set[Charge] = set()  # Of workspaces.
        self.freed = False  # The allocator may have memory to give back.
        self.littered = False  # A compile that failed has left cycles, which hold copies of its weights.

    def trim(self, unused_for: float = 0.0) -> None:
        """Drop the largest idle workspaces, until the rest are within `IDLE_BYTES`."""
        with self.ledger.lock:
            excess, now = sum(charge.nbytes for charge in self.idle) - IDLE_BYTES, monotonic()
            for charge in sorted(self.idle, key=lambda charge: -charge.nbytes):
                if excess > 0 and charge.drop and now - charge.used_at >= unused_for:
                    excess -= charge.nbytes
                    charge.drop()

    def sweep(self) -> None:
        """Let go of what has lain idle for too long. Call it about once a second."""
        self.trim(IDLE_SECONDS)
        with self.ledger.lock:
            for store in self.stores:
                store.expire()
            self.ledger.changed()
        if self.littered:
            self.littered = False
            gc.collect()
        if self.freed:
            self.freed = False
            host.return_freed_memory()


class Resident:
    """A compiled model. Once it has been dropped, its `net` is closed and clients must send it again."""

    meter: Meter

    def __init__(self, key: str, name: str, net: Net, sources: list[Source], charge: Charge) -> None:
        self.key, self.name, self.net, self.sources, self.charge = key, name, net, sources, charge
        self.devices = list(dict.fromkeys(step.device for step in net.plan))
        self.initial = net.stream().state
        self.introduction = nets.introduction(key, net)
        ports: list[TensorType] = [(port.shape, port.dtype) for port in net.inputs]
        self.takes = Packing([*ports, *((value.shape, value.dtype) for value in self.initial.values())])
        self.holders: Counter[Hashable] = Counter()  # How many connections of each client.
        self.idle: dict[Charge, Stream] = {}  # Each stream has one workspace.
        self.dropped, self.dynamic = False, any(port.dynamic for port in net.outputs)
        self._file_bytes = sum(source.nbytes for source in sources)
        self.measure()

    def measure(self) -> None:
        # A stream has two copies of the state, and a reply a third.
        state = 3 * sum(value.nbytes for value in self.initial.values())
        self.own_bytes = NET_BYTES + self._file_bytes + nets.weight_bytes(self.net) + 2 * state
        self.run_bytes = nets.workspace_bytes(self.net) + state
        self.on_fallback = self.net.on_fallback


class ModelStore:
    """One endpoint's models. Each goes `linger` seconds after the last connection that holds it."""

    def __init__(self, resources: Resources, name: str, linger: float = 0.0) -> None:
        self.name, self.meters = name, Meters()
        self._resources, self._ledger, self._linger = resources, resources.ledger, linger
        self._residents: dict[str, Resident] = {}
        self._sources: WeakValueDictionary[str, Source] = WeakValueDictionary()  # Each lives with its nets.
        resources.stores.append(self)

    def find(self, key: str) -> Resident | None:
        return self._residents.get(key)

    def residents(self) -> list[Resident]:
        return list(self._residents.values())

    def hold(self, errand: Errand, resident: Resident) -> bool:
        """Keep a model for the errand's connection, in place of any other. False if it has been dropped."""
        with self._ledger.lock:
            if resident.dropped:
                return False
            resident.holders[errand.client] += 1
            if resident.charge.client is None:
                resident.charge.client = errand.client
            if errand.peer:
                errand.peer.hold(self, partial(self._let_go, resident, errand.client))
            else:
                resident.charge.drop = None  # It is the service's own, and nobody could send it again.
                self._ledger.fixed += resident.own_bytes
            return True

    def load(
        self, errand: Errand, key: str, name: str, uploads: Sequence[Upload], choices: Header
    ) -> Resident | None:
        """Hold a model and perhaps its twin, compiled once however many ask. None if a file is needed."""
        resources = self._resources
        if (resident := self.find(key)) and self.hold(errand, resident):
            return resident
        if errand.peer:
            for upload in uploads:
                resources.settings.check_size(upload.size)
        sizes = sum(upload.size for upload in uploads)
        what = f"compiling the model {name!r}"
        self._ledger.check(what, least := COMPILE_BYTES + FILE_COPIES * sizes)
        known = [self._sources.get(upload.digest) for upload in uploads]
        if any(source is None and upload.data is None for source, upload in zip(known, uploads, strict=True)):
            return None
        charge = None
        try:
            resources.compiles.enter(errand.client, errand)
            resources.loads.enter(key, errand)
            if (resident := self.find(key)) and self.hold(errand, resident):
                return resident
            charge = self._ledger.take(errand, least)
            # With no key to verify it by, a package's native code is never run.
            sources = [source or _opened(upload) for source, upload in zip(known, uploads, strict=True)]
            needed = COMPILE_BYTES + sizes + sum(map(nets.compiling_bytes, sources))
            if needed > least:
                self._ledger.check(what, needed)
                self._ledger.release(charge)  # Two that each waited for more could wait for ever.
                charge = self._ledger.take(errand, needed)
            resident = self._compile(errand, key, name, sources, choices, charge)
            charge = None
            return resident
        finally:
            resources.loads.leave(key, errand)
            resources.compiles.leave(errand.client, errand)
            if charge:
                self._ledger.release(charge)
                resources.littered = True
            resources.freed = True

    def run(
        self,
        errand: Errand,
        resident: Resident,
        inputs: Sequence[np.ndarray],
        deliver: Callable[[list[np.ndarray]], Outcome],
    ) -> Outcome | None:
        """From the inputs and the state, deliver the outputs and the new state. None if the model has gone.

        The results are counted until `deliver` returns, so a reply that nobody reads is too.
        """
        resources, ledger, line = self._resources, self._ledger, (errand.client, errand.level)
        charge = stream = None
        extras: list[Charge] = []
        try:
            resources.runs.enter(line, errand)
            with ledger.lock:
                if resident.dropped:
                    return None
                resident.charge.join(errand)
                if resident.idle:
                    charge, stream = resident.idle.popitem()
                    resources.idle.remove(charge)
                    charge.join(errand)
            if charge is None or stream is None:
                ledger.check(f"running the model {resident.name!r}", resident.own_bytes + resident.run_bytes)
                charge = ledger.take(errand, resident.run_bytes)
                resources.trim()
                stream = resident.net.stream(0)
            count = len(resident.net.inputs)
            if resident.initial:
                stream.state = dict(zip(resident.initial, inputs[count:], strict=True))
            errand.request.reserve = partial(self._grow, errand, resident, extras)
            errand.has_workspace = True
            results = nets.run_stream(stream, inputs[:count], errand.request)
            errand.on_fallback = resident.net.on_fallback
            if resident.initial:
                results += stream.state.values()
            if resident.dynamic or resident.net.on_fallback > resident.on_fallback:
                self._recount(resident, charge, results)
            return deliver(results)
        finally:
            with ledger.lock:
                resident.charge.errands.discard(errand)
                errand.request.reserve = None
                for extra in extras:
                    ledger.release(extra)
                if charge:
                    self._shelve(resident, charge, stream)
                ledger.changed()
            resources.runs.leave(line, errand)

    def expire(self) -> None:
        for resident in self.residents():
            charge = resident.charge
            if not resident.holders and not charge.errands and monotonic() - charge.used_at >= self._linger:
                self._drop(resident)

    def _compile(
        self,
        errand: Errand,
        key: str,
        name: str,
        sources: list[Source],
        choices: Header,
        charge: Charge,
    ) -> Resident:
        settings = self._resources.settings
        twin = sources[1] if len(sources) > 1 else None
        net = nets.compile_net(errand.request, sources[0], twin, settings.limited(choices))
        try:
            resident = Resident(key, name, net, sources, charge)
            self._ledger.check(f"running the model {name!r}", resident.own_bytes + resident.run_bytes)
            self._resources.inbox.check(f"a request to the model {name!r}", resident.takes.nbytes)
        except BaseException:
            net.close()
            raise
        with self._ledger.lock:
            for source in sources:
                self._sources.setdefault(source.digest, source)
            resident.meter = self.meters.named(name, {each.meter for each in self._residents.values()})
            self._residents[key] = resident
            charge.drop, charge.dear = partial(self._drop, resident), True
            self.hold(errand, resident)
            self._keep_to(settings.max_models)
            charge.errands.clear()
            self._ledger.resize(charge, resident.own_bytes)
        return resident

    def _keep_to(self, count: int) -> None:
        """Drop models that nobody holds, and then those of the client that has most."""
        counts = Counter(resident.charge.client for resident in self._residents.values())
        idle = [each for each in self._residents.values() if each.charge.drop and not each.charge.errands]
        idle.sort(key=lambda each: (bool(each.holders), -counts[each.charge.client], each.charge.used_at))
        for resident in idle[: max(0, len(self._residents) - count)]:
            self._drop(resident)

    def _grow(self, errand: Errand, resident: Resident, extras: list[Charge], nbytes: int) -> None:
        if (more := nbytes - sum(extra.nbytes for extra in extras)) > 0:
            what = f"running the model {resident.name!r} on these inputs"
            self._ledger.check(what, resident.own_bytes + resident.run_bytes + nbytes)
            extras.append(self._ledger.take(errand, more))

    def _recount(self, resident: Resident, charge: Charge, results: list[np.ndarray]) -> None:
        """Only a run shows how large some outputs are, and what a fallback takes."""
        if resident.net.on_fallback > resident.on_fallback:
            resident.measure()
            self._ledger.resize(resident.charge, resident.own_bytes)
        nbytes = resident.run_bytes + resident.dynamic * sum(result.nbytes for result in results)
        self._ledger.check(f"the reply of the model {resident.name!r}", resident.own_bytes + nbytes)
        self._ledger.resize(charge, nbytes)

    def _shelve(self, resident: Resident, charge: Charge, stream: Stream | None) -> None:
        displaced = any(errand.displaced_at for errand in charge.errands)
        charge.errands.clear()
        charge.used_at = resident.charge.used_at = monotonic()
        if stream is not None:
            resident.idle[charge] = stream
            self._resources.idle.add(charge)
        if stream is None or displaced or not resident.holders:
            self._drop_workspace(resident, charge)
            self.expire()
        elif charge.drop is None:
            charge.drop = partial(self._drop_workspace, resident, charge)

    def _let_go(self, resident: Resident, client: Hashable) -> None:
        with self._ledger.lock:
            resident.holders -= Counter([client])
            if resident.charge.client not in resident.holders:
                resident.charge.client = next(iter(resident.holders), None)
            if not resident.holders:
                resident.charge.used_at = monotonic()
                for charge in list(resident.idle):
                    self._drop_workspace(resident, charge)
                self.expire()
            self._ledger.changed()

    def _drop_workspace(self, resident: Resident, charge: Charge) -> None:
        self._resources.idle.discard(charge)
        if stream := resident.idle.pop(charge, None):
            stream.close()
        self._ledger.release(charge)
        self._resources.freed = True

    def _drop(self, resident: Resident) -> None:
        del self._residents[resident.key]
        resident.dropped = True
        for charge in list(resident.idle):
            self._drop_workspace(resident, charge)
        resident.net.close()
        resident.sources = []
        self._ledger.release(resident.charge)
        self._resources.freed = True
