"""The compiled models that the service holds, their idle workspaces, and when each is let go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic

from atoll.devices.service.messages import Packing, TensorType
from atoll.runtime.net import Net
from atoll.runtime.stream import Stream
from atoll.service import nets
from atoll.service.errands import Errand
from atoll.service.ledger import Charge, Ledger
from atoll.service.meters import Meter, Meters
from atoll.store.source import Source

NET_BYTES = 500_000  # What a net keeps beside its weights.


class Resident:
    """A compiled model. Once it has been dropped, its `net` is closed and clients must send it again."""

    meter: Meter

    def __init__(self, key: str, name: str, net: Net, sources: list[Source], charge: Charge) -> None:
        self.key, self.name, self.net, self.sources, self.charge = key, name, net, sources, charge
        self.devices = list(dict.fromkeys(step.device for step in net.plan))
        self.initial = net.stream().state
        self.introduction = nets.introduction(key, net)
        self.takes = self.packing([port.shape for port in net.inputs])
        self.holders: Counter[Hashable] = Counter()  # How many connections of each client.
        self.idle: dict[Charge, Stream] = {}  # Each stream has one workspace.
        self.dropped, self.dynamic = False, any(port.dynamic for port in net.outputs)
        self.helpers: Sequence[Net] = ()  # Small nets that run before and after it.
        self.on_drop: Callable[[], object] | None = None
        self._file_bytes = sum(source.nbytes for source in sources)
        self.measure()

    def packing(self, shapes: Sequence[Sequence[int]]) -> Packing:
        """Of a request with inputs of these shapes."""
        ports: list[TensorType] = [
            (shape, port.dtype) for shape, port in zip(shapes, self.net.inputs, strict=True)
        ]
        return Packing([*ports, *((value.shape, value.dtype) for value in self.initial.values())])

    def measure(self) -> None:
        # A stream has two copies of the state, and a reply a third.
        state = 3 * sum(value.nbytes for value in self.initial.values())
        every = self.net, *self.helpers
        compiled = sum(NET_BYTES + nets.weight_bytes(net) for net in every)
        self.own_bytes = self._file_bytes + compiled + 2 * state
        self.run_bytes = sum(map(nets.workspace_bytes, every)) + state
        self.on_fallback = self.net.on_fallback


class Residence:
    """One endpoint's models. Each goes `linger` seconds after the last connection that holds it.

    The ledger's lock guards it. `hold` and `attach` take that themselves, and looking needs none.
    """

    def __init__(self, ledger: Ledger, name: str, linger: float) -> None:
        self.name, self.meters = name, Meters()
        self.freed = False  # The allocator may have memory to give back.
        self._ledger, self._linger = ledger, linger
        self._residents: dict[str, Resident] = {}
        self.find = self._residents.get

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

    def add(self, errand: Errand, resident: Resident, most: int) -> None:
        """Take in a model for the errand that compiled it, and keep to the `most` that there may be."""
        charge = resident.charge
        resident.meter = self.meters.named(resident.name, {each.meter for each in self._residents.values()})
        self._residents[resident.key] = resident
        charge.drop, charge.dear = partial(self._drop, resident), True
        self.hold(errand, resident)
        self._keep_to(most)
        charge.errands.clear()
        self._ledger.resize(charge, resident.own_bytes)

    def attach(self, resident: Resident, helpers: Sequence[Net], on_drop: Callable[[], object]) -> None:
        """Count these nets with a model, and have them let go with it."""
        with self._ledger.lock:
            if resident.dropped:
                on_drop()
            else:
                resident.helpers, resident.on_drop = helpers, on_drop
                self.recount(resident)

    def recount(self, resident: Resident) -> None:
        before = resident.own_bytes
        resident.measure()
        self._ledger.resize(resident.charge, resident.own_bytes)
        if resident.charge.drop is None:
            self._ledger.fixed += resident.own_bytes - before
        for charge in resident.idle:
            self._ledger.resize(charge, resident.run_bytes)

    def expire(self) -> None:
        for resident in self.residents():
            charge = resident.charge
            if not resident.holders and not charge.errands and monotonic() - charge.used_at >= self._linger:
                self._drop(resident)

    def _keep_to(self, count: int) -> None:
        """Drop models that nobody holds, and then those of the client that has most."""
        counts = Counter(resident.charge.client for resident in self._residents.values())
        idle = [each for each in self._residents.values() if each.charge.drop and not each.charge.errands]
        idle.sort(key=lambda each: (bool(each.holders), -counts[each.charge.client], each.charge.used_at))
        for resident in idle[: max(0, len(self._residents) - count)]:
            self._drop(resident)

    def shelve(self, resident: Resident, charge: Charge, stream: Stream | None) -> None:
        displaced = any(errand.displaced_at for errand in charge.errands)
        charge.errands.clear()
        charge.used_at = resident.charge.used_at = monotonic()
        if stream is not None:
            resident.idle[charge] = stream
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
        if stream := resident.idle.pop(charge, None):
            stream.close()
        self._ledger.release(charge)
        self.freed = True

    def _drop(self, resident: Resident) -> None:
        del self._residents[resident.key]
        resident.dropped = True
        for charge in list(resident.idle):
            self._drop_workspace(resident, charge)
        resident.net.close()
        resident.sources, resident.helpers = [], ()
        if resident.on_drop:
            resident.on_drop()
            resident.on_drop = None
        self._ledger.release(resident.charge)
        self.freed = True
