"""Ed25519 keys, and the signatures of packages."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from atoll.errors import PackageError
from atoll.store.container import Container
from atoll.store.sections import Bytes, chunks

# So that a signature made for another purpose with the same key is never one of a package.
_PURPOSE = b"atoll package\0"
_MAX_KEY_BYTES = 1 << 16

Key = bytes | str | os.PathLike[str]


def generate_keys() -> tuple[bytes, bytes]:
    """A new private key and its public key, as PEM."""
    key = Ed25519PrivateKey.generate()
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    return private, key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)


def signer(private_key: Key) -> Callable[[Iterable[Bytes]], bytes]:
    key = _load(
        private_key, "private", Ed25519PrivateKey, lambda pem: serialization.load_pem_private_key(pem, None)
    )
    return lambda pieces: key.sign(_message(pieces))


def verify(file: Container, public_key: Key) -> bytes:
    """Refuse a file that this key did not sign. The result is the key's own 32 bytes."""
    key = _load(public_key, "public", Ed25519PublicKey, serialization.load_pem_public_key)
    if not file.signature:
        raise PackageError("a public key was given, but the package is not signed")
    try:
        key.verify(file.signature, _message(chunks(file.data[: file.signed_bytes])))
    except InvalidSignature:
        raise PackageError(
            "the package was changed after it was signed, or signed with another key"
        ) from None
    return key.public_bytes_raw()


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


def _load(given: Key, role: str, kind: type, parse: Callable[[bytes], object]) -> Any:
    try:
        key = parse(pem_of(given).removeprefix(b"\xef\xbb\xbf"))
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, kind):
        raise PackageError(
            f"the {role} key is not an unencrypted Ed25519 {role} key in PEM; `atoll keygen` makes a pair"
        )
    return key


def _message(pieces: Iterable[Bytes]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return _PURPOSE + digest.digest()
