"""A model as the caller gave it, held so that it can be compiled any number of times."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar, cast

from atoll.devices.protocol import Artifact
from atoll.errors import DeviceError, InputError, PackageError
from atoll.store.cache import Cache
from atoll.store.held import LARGE, HeldFile, Origin, is_package
from atoll.store.sections import joined

if TYPE_CHECKING:
    from atoll.graph import Graph, Model
    from atoll.keys import Key
    from atoll.store.package import Label, Package

Value = TypeVar("Value")

SMALL = 1 << 20
FACTS = "atoll/facts.json"  # Among the files of an ONNX model's package.


class Source:
    """A model's file with those that it names, or a package, or a `Graph`, which is held as a package."""

    choices: Mapping[str, object] = {}  # The options that a package was saved with.
    shipped: tuple[Artifact, ...] = ()  # Its plans, if their code may be run.
    withheld: str | None = None  # Why the code that it has may not be run.
    notice: str | None = None  # Why a net did not use its code, once the user has been told.
    signer: bytes | None = None
    public_key: bytes | None = None  # As PEM, if the package was verified.
    _given_twin: Source | None = None
    _packaged_twin: Source | None = None

    def __init__(
        self,
        origin: Origin | Graph,
        cache: object = True,
        cache_token: str | bytes | None = None,
        public_key: Key | None = None,
    ) -> None:
        if not isinstance(cache_token, str | bytes | None):
            raise InputError(f"cache_token must be text or bytes, not {cache_token!r}")
        self.cache = cache if isinstance(cache, Cache) else Cache(cache)
        # A token says nothing of the bytes, and with a key all of them must be verified.
        token = None if cache_token is None or public_key is not None else os.fsencode(cache_token)
        file = _serial_form(cast("Graph", origin)) if hasattr(origin, "nodes") else origin
        self._file = HeldFile(file, self.cache, token)
        self.path = self._file.path
        self.facts: dict[str, object] = {}  # All that `remember` has given.
        self._companions: dict[str, HeldFile] = {}
        self.is_package = is_package(self._file.data)
        if self.is_package or public_key is not None:
            self._unpack(public_key)
        else:
            self._hold_companions()

    def _hold_companions(self) -> None:
        file = self._file
        if "companions" in file.notes and not file.notes["companions"]:
            return
        from atoll import formats

        file.notes = {"companions": (names := formats.companions(file.data))}
        for name in names:
            token = file.token and [file.token, name]
            self._companions[name] = HeldFile(
                formats.beside(self.path, name), self.cache, token, is_model=False
            )

    def _unpack(self, public_key: Key | None) -> None:
        from atoll.store import package

        if public_key is not None:
            from atoll.keys import pem_of

            self.public_key = pem_of(public_key)
        if not self.is_package:
            raise PackageError(
                "a public key was given, but this is no signed package; `atoll compile` makes one"
            )
        contents = package.read(self._file.data, self.public_key)
        if contents.plans and self._file.settle():
            # The cache's copy is as private as the one in memory was, and processes share its pages.
            contents = package.read(self._file.data, self.public_key)
        self.choices, self.shipped, self.signer = contents.choices, contents.plans, contents.signer
        self.withheld = contents.withheld
        if (twin := contents.fallback) is not None:
            self._packaged_twin = Source(_packed(twin._replace(plans=())), self.cache)
            self._packaged_twin.shipped = twin.plans

    def verified(self, public_key: Key) -> Source:
        from atoll.keys import pem_of

        return (
            self
            if self.public_key == pem_of(public_key)
            else Source(self.read(), self.cache, None, public_key)
        )

    def with_twin(self, twin: Source) -> Source:
        from copy import copy

        paired = copy(self)
        paired._given_twin = twin
        return paired

    def label(self) -> Label | None:
        """What it says of itself, if it is a package."""
        from atoll.store.package import describe

        return describe(self._file.read()) if self.is_package else None

    @property
    def twin(self) -> Source | None:
        """The model that answers while this one's devices cannot."""
        return self._given_twin or self._packaged_twin

    @property
    def nbytes(self) -> int:
        return sum(len(file.data) for file in (self._file, *self._companions.values()))

    @property
    def digest(self) -> str:
        """The SHA-256 of what `read` gives."""
        return HeldFile(self.read(), Cache(False)).digest if self._companions else self._file.digest

    def read(self) -> memoryview:
        """All of it as one file, read-only. Several files become a package."""
        return _packed(self.contents()) if self._companions else self._file.read()

    def contents(self) -> Package:
        """The model, as a package with no code would hold it."""
        from atoll.store.package import Package, read

        data = self._file.read()
        if self.is_package:
            return Package(*read(data)[:2])
        return Package(data, {name: file.read() for name, file in self._companions.items()})

    def model(self) -> Model:
        from atoll import formats

        if self.nbytes > LARGE:  # Mapped, only the part that is being packed needs to be in memory.
            self.settle()
        model, files, *_ = self.contents()
        if isinstance(model, Artifact):
            from atoll.graph.serial import deserialise
            from atoll.graph.verify import verify

            graphs = (whole := deserialise(*model)).graphs()
            verify(*graphs)
            whole.subgraphs = whole.subgraphs or graphs
            if any("." in node.operator for graph in graphs for node in graph.nodes):
                formats.register_operators()
            return whole
        # Garbage that points into a copy does not keep the cache's file open.
        return formats.read(bytes(model) if len(model) < SMALL else model, files)

    def recall(self, key: object, *, lean: bool = False) -> Artifact | None:
        """What the cache keeps for this content under a key."""
        return self.cache.get([self._identity(), key], lean=lean) if self.cache.shelf.keeps else None

    def keep(self, key: object, artifact: Artifact) -> None:
        if self.cache.shelf.keeps:
            self.cache.put([self._identity(), key], artifact)
            self.settle()

    def remember(self, key: object, compute: Callable[[], Value]) -> Value:
        """What `compute` gives, as JSON would give it back, through the cache."""
        if (kept := self.recall(key)) is None:
            import json

            try:
                fresh: object = compute()
            except DeviceError:  # The small wheel cannot read ONNX.
                if (fresh := self._packaged_facts().get(ascii(key), self)) is self:
                    raise
            self.keep(key, kept := Artifact({"value": json.loads(json.dumps(fresh))}, {}))
        self.facts[ascii(key)] = value = kept.description["value"]
        return value

    def _packaged_facts(self) -> dict[str, object]:
        import json

        text = self.contents().files.get(FACTS) if self.signer else None
        return {} if text is None else json.loads(bytes(text))

    def settle(self) -> None:
        """Move the bytes from memory to the cache, now that they have proved to be of use."""
        for file in (self._file, *self._companions.values()):
            file.settle()

    def _identity(self) -> object:
        # A cache that holds no copy cannot remember a token's digest.
        if self._file.token is not None and not self.cache.shelf.shares:
            return self._file.token
        return [file.digest for file in (self._file, *self._companions.values())]

    def __reduce__(self) -> tuple[object, ...]:
        arguments = bytes(self.read()), self.cache.shelf.setting, None, self.public_key
        return Source, arguments, {"_given_twin": self._given_twin}


def _serial_form(graph: Graph) -> memoryview:
    from atoll.graph.serial import serialise
    from atoll.store.package import Package

    return _packed(Package(Artifact(*serialise(graph))))


def _packed(contents: Package) -> memoryview:
    from atoll.store.package import pack

    pieces = pack(contents)
    return joined(pieces, sum(map(len, pieces)))
