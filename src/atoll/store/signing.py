"""The signatures of packages."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable

from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from atoll.errors import PackageError
from atoll.keys import Key, loaded
from atoll.store.container import Container
from atoll.store.sections import Bytes, chunks

# So that a signature made for another purpose with the same key is never one of a package.
_PURPOSE = b"atoll package\0"


def signer(private_key: Key) -> Callable[[Iterable[Bytes]], bytes]:
    key = SigningKey(loaded(private_key, "private"))
    return lambda pieces: key.sign(_message(pieces)).signature


def verify(file: Container, public_key: Key) -> bytes:
    """Refuse a file that this key did not sign. The result is the key's own 32 bytes."""
    key = loaded(public_key, "public")
    if not file.signature:
        raise PackageError("a public key was given, but the package is not signed")
    try:
        VerifyKey(key).verify(_message(chunks(file.data[: file.signed_bytes])), bytes(file.signature))
    except CryptoError:
        raise PackageError(
            "the package was changed after it was signed, or signed with another key"
        ) from None
    return key


def _message(pieces: Iterable[Bytes]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return _PURPOSE + digest.digest()
