"""Google's FarmHash Fingerprint64, on many keys of one length at once. LSH_PROJECTION is defined by it."""

from __future__ import annotations

import numpy as np

_K0, _K1, _K2 = map(np.uint64, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))


def fingerprint64(keys: np.ndarray) -> np.ndarray:
    """Hash the last axis of an array of bytes. It needs four or more, and at least one other axis."""
    length = keys.shape[-1]
    if length > 64:
        return _long(keys)
    factor = _K2 + np.uint64(2 * length)
    if length < 8:
        return _merge(length + (_word(keys, 0, 4) << 3), _word(keys, length - 4, 4), factor)
    first, last = _word(keys, 0), _word(keys, length - 8)
    if length <= 16:
        first = first + _K2
        return _merge(_rotate(last, 37) * factor + first, (_rotate(first, 25) + last) * factor, factor)

    def stir(
        a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, salt: np.ndarray | np.uint64
    ) -> tuple[np.ndarray, np.ndarray]:
        half = _rotate(a + b, 43) + _rotate(c, 30) + d
        return half, _merge(half, a + _rotate(b + salt, 18) + c, factor)

    first = first * (_K1 if length <= 32 else _K2)
    half, result = stir(first, _word(keys, 8), last * factor, _word(keys, length - 16) * _K2, _K2)
    if length <= 32:
        return result
    tail = (half + _word(keys, length - 32)) * factor, (result + _word(keys, length - 24)) * factor
    return stir(_word(keys, 16) * factor, _word(keys, 24), *tail, first)[1]


def _long(keys: np.ndarray) -> np.ndarray:
    """Blocks of 64 bytes. The last one ends with the key, and is mixed in with other factors."""
    length = keys.shape[-1]
    seed = np.full(keys.shape[:-1], 81, np.uint64)
    x, y = seed * _K2 + _word(keys, 0), seed * _K1 + 113
    z = _shift_mix(y * _K2 + 113) * _K2
    v0 = v1 = w0 = w1 = np.zeros_like(seed)
    factor, boost = _K1, 1
    for start in range(0, length, 64):
        if start + 64 >= length:
            start, factor, boost = length - 64, _K1 + ((z & 255) << 1), 9
            w0 = w0 + (length - 1) % 64
            v0 = v0 + w0
            w0 = w0 + v0
        words = [_word(keys, start + offset) for offset in range(0, 64, 8)]
        x = (_rotate(x + y + v0 + words[1], 37) * factor) ^ (w1 * boost)
        y = _rotate(y + v1 + words[6], 42) * factor + v0 * boost + words[5]
        z = _rotate(z + w0, 33) * factor
        v0, v1 = _absorb(words[:4], v1 * factor, x + w0)
        w0, w1 = _absorb(words[4:], z + w1, y + words[2])
        x, z = z, x
    return _merge(_merge(v0, w0, factor) + _shift_mix(y) * _K0 + z, _merge(v1, w1, factor) + x, factor)


def _absorb(words: list[np.ndarray], a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    a = a + words[0]
    total = a + words[1] + words[2]
    return total + words[3], _rotate(b + a + words[3], 21) + _rotate(total, 44) + a


def _word(keys: np.ndarray, start: int, size: int = 8) -> np.ndarray:
    return keys[..., start : start + size].copy().view(f"<u{size}")[..., 0].astype(np.uint64)


def _rotate(x: np.ndarray, bits: int) -> np.ndarray:
    return (x >> bits) | (x << (64 - bits))


def _shift_mix(x: np.ndarray) -> np.ndarray:
    return x ^ (x >> 47)


def _merge(u: np.ndarray, v: np.ndarray, factor: np.ndarray | np.uint64) -> np.ndarray:
    return _shift_mix((v ^ _shift_mix((u ^ v) * factor)) * factor) * factor
