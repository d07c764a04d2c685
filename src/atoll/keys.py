"""Ed25519 keys in the files that OpenSSL writes. RFC 8410 gives each a fixed start, and then 32 bytes."""

from __future__ import annotations

import binascii
import os
import re

from atoll.errors import PackageError

Key = bytes | str | os.PathLike[str]

_KEY_BYTES, _MAX_FILE_BYTES = 32, 1 << 16
_STARTS = {"PUBLIC": "302a300506032b6570032100", "PRIVATE": "302e020100300506032b657004220420"}


def encode(role: str, key: bytes) -> bytes:
    """`role` is "PUBLIC" or "PRIVATE"."""
    body = binascii.b2a_base64(bytes.fromhex(_STARTS[role]) + key).decode()
    return f"-----BEGIN {role} KEY-----\n{body}-----END {role} KEY-----\n".encode()


def decode(role: str, text: bytes) -> bytes:
    """The key's own bytes. Any other kind of key, or an encrypted one, is a `ValueError`."""
    block = re.search(f"-----BEGIN {role} KEY-----([^-]*)-----END {role} KEY-----".encode(), text)
    data = binascii.a2b_base64(block[1]) if block else b""
    if data[:-_KEY_BYTES].hex() != _STARTS[role]:
        raise ValueError(f"not an Ed25519 {role.lower()} key")
    return data[-_KEY_BYTES:]


def generate_keys() -> tuple[bytes, bytes]:
    """A new private key and its public key, as PEM."""
    from nacl.signing import SigningKey

    key = SigningKey.generate()
    return encode("PRIVATE", bytes(key)), encode("PUBLIC", bytes(key.verify_key))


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
            return file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise PackageError(f"cannot read the key {os.fspath(key)!r}: {error.strerror}") from None


def loaded(given: Key, role: str) -> bytes:
    try:
        return decode(role.upper(), pem_of(given))
    except ValueError:
        raise PackageError(
            f"the {role} key is not an unencrypted Ed25519 {role} key in PEM; `atoll keygen` makes a pair"
        ) from None
