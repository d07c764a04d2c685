"""The .atoll package: a model, and code compiled from it for some targets. See docs/package-format.md."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, NamedTuple

from atoll.devices.protocol import Artifact
from atoll.errors import PackageError
from atoll.store import container
from atoll.store.container import Container, Manifest
from atoll.store.sections import Bytes, as_bytes
from atoll.system.files import write_whole
from atoll.version import __version__

if TYPE_CHECKING:
    from atoll.keys import Key

CHOICES = ("input_shapes", "outputs", "signature")


class Package(NamedTuple):
    model: memoryview | Artifact  # The model's file, or a graph in its serial form.
    files: Mapping[str, memoryview] = {}  # Those that the model's file names.
    choices: Mapping[str, object] = {}  # What was compiled of it, as `CHOICES` names the options.
    plans: tuple[Artifact, ...] = ()  # When read, none unless their code may be run.
    fallback: Package | None = None
    signer: bytes | None = None  # The raw public key that it was verified against.
    withheld: str | None = None  # Why `plans` is empty, if the file has some.


class Label(NamedTuple):
    """What a package says of itself. Nothing is verified against a key."""

    version: int
    signed: bool
    targets: list[str]
    has_fallback: bool


def pack(package: Package, private_key: Key | None = None) -> list[Bytes]:
    sign = None
    if private_key is not None:
        from atoll.store.signing import signer

        sign = signer(private_key)
    return container.pack({"generator": __version__, **_manifest(package)}, sign)


def write(package: Package, file: str | os.PathLike[str] | IO[bytes], private_key: Key | None = None) -> None:
    """Write to a path, atomically, or to an open binary file."""
    pieces = pack(package, private_key)
    if isinstance(file, str | os.PathLike):
        # A pipe's name, such as /dev/stdout, may be a link that leads nowhere.
        path = (
            os.fspath(file) if os.path.exists(file) and not os.path.isfile(file) else os.path.realpath(file)
        )
        return write_whole(path, pieces, 0o666, durable=True)
    for piece in pieces:
        while piece:  # An unbuffered file may take only a part.
            written = file.write(piece)
            piece = piece[len(piece) if written is None else written :]


def read(data: memoryview, public_key: Key | None = None) -> Package:
    """What a package holds. `data` must be a private copy, since it is verified once and then used."""
    file, signer = Container(data), None
    if public_key is None:
        file.check()
    else:
        from atoll.store.signing import verify

        signer = verify(file, public_key)
    manifest = file.manifest()
    distrust = _distrust(file, signer)
    trusted, withheld = not distrust, distrust if manifest.get("plans") else None
    twin = manifest.get("fallback")
    fallback = None if twin is None else _package(twin, trusted)
    return _package(manifest, trusted)._replace(fallback=fallback, signer=signer, withheld=withheld)


def _distrust(file: Container, signer: bytes | None) -> str | None:
    if file.version == 1:  # Its plans were for the very source that made them.
        return "it is in version 1 of the format; make it again"
    if not file.signature:
        return "it is not signed; make it with `atoll compile --sign`"
    if signer is None:
        return "no key was given to verify it: public_key=, --public-key, or ATOLL_PUBLIC_KEY for a drop-in"
    return None


def describe(data: memoryview) -> Label:
    package, file = read(data), Container(data)
    try:
        targets = [str(plan["target"]) for plan in file.manifest()["plans"] if plan["target"]]
    except (KeyError, TypeError):
        raise PackageError("the package's manifest is damaged: its plans are not a list of plans") from None
    return Label(file.version, bool(file.signature), targets, package.fallback is not None)


def _manifest(package: Package) -> Manifest:
    def stored(artifact: Artifact) -> Manifest:
        return {**artifact.description, "sections": dict(artifact.sections)}

    model = (
        {"graph": stored(package.model)} if isinstance(package.model, Artifact) else {"model": package.model}
    )
    rest = {
        "plans": list(map(stored, package.plans)),
        "fallback": package.fallback and _manifest(package.fallback),
    }
    return {**model, "files": package.files, **{name: package.choices.get(name) for name in CHOICES}, **rest}


def _package(manifest: object, trusted: bool) -> Package:
    if not isinstance(manifest, dict) or not (
        "graph" in manifest or isinstance(manifest.get("model"), memoryview)
    ):
        raise PackageError("the package's manifest is damaged: it has no model")
    model = _artifact(manifest["graph"]) if "graph" in manifest else manifest["model"]
    plans = tuple(map(_artifact, manifest["plans"])) if trusted else ()
    return Package(
        model, _sections(manifest.get("files", {})), {name: manifest.get(name) for name in CHOICES}, plans
    )


def _artifact(stored: object) -> Artifact:
    description = dict(stored) if isinstance(stored, dict) else {}
    sections = _sections(description.pop("sections", None))
    return Artifact(description, {name: as_bytes(data) for name, data in sections.items()})


def _sections(stored: object) -> dict[str, memoryview]:
    if not isinstance(stored, dict) or not all(isinstance(data, memoryview) for data in stored.values()):
        raise PackageError("the package's manifest is damaged: a table of sections holds something else")
    return stored
