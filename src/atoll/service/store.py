"""Compiling and running an endpoint's models. Whatever that takes is first charged to a ledger."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from atoll.devices.service.messages import Header
from atoll.service import nets
from atoll.service.errands import Errand
from atoll.service.ledger import Charge
from atoll.service.residents import Residence, Resident
from atoll.service.resources import Resources
from atoll.store.source import Source

COMPILE_BYTES = 30_000_000  # What compiling takes beside the weights.
FILE_COPIES = 3  # Until a file has been read, it is taken to need this many times its size.

Outcome = TypeVar("Outcome")


class Upload(NamedTuple):
    """A file that a client names by its SHA-256, with its bytes if it has sent them."""

    digest: str
    size: int
    data: memoryview | Source | None


def _opened(upload: Upload) -> Source:
    assert upload.data is not None
    return upload.data if isinstance(upload.data, Source) else Source(upload.data)


class ModelStore(Residence):
    def __init__(self, resources: Resources, name: str, linger: float = 0.0) -> None:
        super().__init__(resources.ledger, name, linger)
        self._resources = resources
        self._sources: WeakValueDictionary[str, Source] = WeakValueDictionary()  # Each lives with its nets.
        resources.residences.append(self)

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
            self.freed = True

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
            errand.request.offers_core = resources.is_outranked(errand.level, nets.is_long(resident.net))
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
                    self.shelve(resident, charge, stream)
                ledger.changed()
            resources.runs.leave(line, errand)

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
            self.add(errand, resident, settings.max_models)
        return resident

    def _grow(self, errand: Errand, resident: Resident, extras: list[Charge], nbytes: int) -> None:
        if (more := nbytes - sum(extra.nbytes for extra in extras)) > 0:
            what = f"running the model {resident.name!r} on these inputs"
            self._ledger.check(what, resident.own_bytes + resident.run_bytes + nbytes)
            extras.append(self._ledger.take(errand, more))

    def _recount(self, resident: Resident, charge: Charge, results: list[np.ndarray]) -> None:
        """Only a run shows how large some outputs are, and what a fallback takes."""
        if resident.net.on_fallback > resident.on_fallback:
            with self._ledger.lock:
                self.recount(resident)
        nbytes = resident.run_bytes + resident.dynamic * sum(result.nbytes for result in results)
        self._ledger.check(f"the reply of the model {resident.name!r}", resident.own_bytes + nbytes)
        self._ledger.resize(charge, nbytes)
