"""Ed25519 keys in the files that OpenSSL writes. RFC 8410 gives each a fixed start, and then 32 bytes."""

from __future__ import annotations

import binascii
import re

_KEY_BYTES = 32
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
