"""Ed25519 keys, and the signatures of packages."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable

from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from atoll import pem
from atoll.errors import PackageError
from atoll.store.container import Container
from atoll.store.sections import Bytes, chunks

# So that a signature made for another purpose with the same key is never one of a package.
_PURPOSE = b"atoll package\0"
_MAX_KEY_BYTES = 1 << 16

Key = bytes | str | os.PathLike[str]


def generate_keys() -> tuple[bytes, bytes]:
    """A new private key and its public key, as PEM."""
    key = SigningKey.generate()
    return pem.encode("PRIVATE", bytes(key)), pem.encode("PUBLIC", bytes(key.verify_key))


def signer(private_key: Key) -> Callable[[Iterable[Bytes]], bytes]:
    key = SigningKey(_load(private_key, "private"))
    return lambda pieces: key.sign(_message(pieces)).signature


def verify(file: Container, public_key: Key) -> bytes:
    """Refuse a file that this key did not sign. The result is the key's own 32 bytes."""
    key = _load(public_key, "public")
    if not file.signature:
        raise PackageError("a public key was given, but the package is not signed")
    try:
        VerifyKey(key).verify(_message(chunks(file.data[: file.signed_bytes])), bytes(file.signature))
    except CryptoError:
        raise PackageError(
            "the package was changed after it was signed, or signed with another key"
        ) from None
    return key


def pem_of(key: Key) -> bytes:
    """The text of a key that is given as that, or as a path."""
    if isinstance(key, bytes | bytearray | memoryview):
        return bytes(key)
    if isinstance(key, str) and "-----BEGIN" in key:
        return key.encode()
    if not isinstance(key, str | os.PathLike):
        raise PackageError(f"a key is PEM bytes or the path of a PEM file, not {type(key).__name__}")
    try:
        with open(key, "rb") as file:
            return file.read(_MAX_KEY_BYTES)
    except OSError as error:
        raise PackageError(f"cannot read the key {os.fspath(key)!r}: {error.strerror}") from None


def _load(given: Key, role: str) -> bytes:
    try:
        return pem.decode(role.upper(), pem_of(given))
    except ValueError:
        raise PackageError(
            f"the {role} key is not an unencrypted Ed25519 {role} key in PEM; `atoll keygen` makes a pair"
        ) from None


def _message(pieces: Iterable[Bytes]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return _PURPOSE + digest.digest()
