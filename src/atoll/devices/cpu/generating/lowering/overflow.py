"""Weights that the tile takes through a list of extra steps.

uint8 weights less their zero point take nine bits, and a product that first adds in 16 bits is exact only
for small weights. Either way it is the distribution's tail that does not fit. So the weights are clipped to
what does, and the rest becomes a few extra steps that read the same inputs again.

The same list serves weights that are mostly zero, as in a filter bank or a layer with dead channels.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from atoll.devices.cpu.generating.targets import Multiplier, Vectors
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import I8, I16, I32
from atoll.graph import Tensor

_SAMPLED_BLOCKS = 8
_EXTRA_STEP = 1.15  # Its cost, in ordinary steps that are not chained.
_RARE = 0.03
_SPARSE = 0.7  # The share of steps with any weight in them, below which it pays to list them.
_FEWEST_STEPS = 16


def _clipped(weights: np.ndarray, product: Multiplier, chain: int) -> np.ndarray:
    """The part of [..., step, channel, 4] that fits, where `chain` steps are added before widening."""
    result = np.minimum(np.maximum(weights, -128), 127)
    if product.budget:
        room = np.full((2, *result[..., ::chain, :, ::2].shape), product.budget, I16)
        for first in range(chain):
            for place in range(2):  # Each 16-bit sum takes two neighbours from each step.
                where = result[..., first::chain, :, place::2]
                up, down = room[..., : where.shape[-3], :, :]
                where[...] = part = np.minimum(
                    np.maximum(where.copy(), -down), up
                )  # NumPy is slow at strides.
                up -= np.maximum(part, 0)
                down += np.minimum(part, 0)
    return result


def _used(values: np.ndarray) -> np.ndarray:
    """`any` over the last two axes, which NumPy does slowly because they are short."""
    flags = (values != 0).reshape(*values.shape[:-2], math.prod(values.shape[-2:]))
    words = np.ascontiguousarray(flags).view(f"u{math.gcd(flags.shape[-1], 8)}")
    return functools.reduce(np.bitwise_or, np.moveaxis(words, -1, 0)) != 0


def split(
    weights: np.ndarray, product: Multiplier
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray] | None:
    """[group, block, tap, step, channel, group] as what the tile reads, extra steps, and which those are.

    Each block's list of steps starts with its length, and for floats goes on to those that it skips. The
    first part is None if the extra steps are all that is worth reading, and the whole is None if the weights
    need no splitting.
    """
    some = weights[:, :: ceiling(weights.shape[1], _SAMPLED_BLOCKS)]
    base, limited = None, product.weights == I8 and (weights.dtype != I8 or bool(product.budget))
    if _used(some).mean() > _SPARSE or math.prod(weights.shape[2:4]) < _FEWEST_STEPS:
        if not limited:
            return None
        base = _clipped(weights.astype(I16), product, product.chain)
    rest = (weights if base is None else weights - base).reshape(*weights.shape[:2], -1, *weights.shape[-2:])
    places, found = np.argwhere(_used(rest)), []
    rest = rest[tuple(places.T)]
    while len(places):
        part = _clipped(rest.astype(I16), product, 1) if limited else rest
        found.append((places, part))
        left = (rest != part).any((1, 2))
        places, rest = places[left], (rest - part)[left]
    if not found:
        return None
    places, parts = map(np.concatenate, zip(*found, strict=True))
    blocks = places[:, 0] * weights.shape[1] + places[:, 1]
    order, counts = (
        np.argsort(blocks, kind="stable"),
        np.bincount(blocks, minlength=weights.shape[0] * weights.shape[1]),
    )
    used = np.arange(counts.max()) < counts[:, None]
    extra, steps = (
        np.zeros((*used.shape, *parts.shape[1:]), parts.dtype),
        np.zeros((len(used), used.shape[1] + 1), I32),
    )
    extra[used], steps[:, 1:][used], steps[:, 0] = parts[order], places[order, 2], np.maximum(counts, 1)
    if weights.dtype.kind == "f":
        skipped = ~_used(weights).reshape(len(steps), -1)
        steps = np.hstack([steps[:, :1], np.argsort(skipped, axis=1, kind="stable").astype(I32)])
    return (
        base,
        extra.reshape(*weights.shape[:2], used.shape[1], -1),
        steps.reshape(*weights.shape[:2], -1),
    )


def byte_product(target: type[Vectors], w: Tensor, axis: int) -> Multiplier | None:
    """The fastest product for constant 8-bit weights with channels along `axis`, if that is one on bytes."""
    if w.data is None:
        return None
    if target.bytes or not target.small_bytes:
        return target.bytes
    rows = np.moveaxis(w.data, axis, 0)
    starts = sorted({*np.linspace(0, max(len(rows) - target.lanes, 0), _SAMPLED_BLOCKS).astype(int)})
    sample = np.stack([rows[start : start + target.lanes] for start in starts]).astype(I16) - w.zero_point
    sample = sample.reshape(*sample.shape[:2], -1)
    depth = sample.shape[2]
    sample = (
        np.pad(sample, [(0, 0), (0, 0), (0, -depth % 4)]).reshape(*sample.shape[:2], -1, 4).swapaxes(1, 2)
    )
    steps, single = (
        sample.shape[1],
        min(product.cycles for product in target.small_bytes if product.chain == 1),
    )
    choices: list[tuple[float, Multiplier | None]] = [
        (depth / target.shorts.group * target.shorts.cycles, None)
    ]
    for product in target.small_bytes:
        extra = _used(_clipped(sample, product, product.chain) - sample).sum(1).mean()
        # A step is repeated for a whole block if one of its channels needs it, so then blocks are narrow.
        chosen = product._replace(widest=1) if extra > _RARE * steps else product
        choices.append((steps * product.cycles + max(extra, 1) * _EXTRA_STEP * single, chosen))
    return min(choices, key=lambda choice: choice[0])[1]
