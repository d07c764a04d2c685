"""Half the multiplications for filters that read the same backwards, or the same but for their sign.

A Fourier transform that is written as a convolution has such filters, as has any bank of linear phase.
The two inputs that meet one weight are first added, or subtracted.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from atoll.devices.cpu.generating.lowering.sums import Sums
from atoll.devices.fusion import steps
from atoll.devices.fusion.language import F32
from atoll.devices.fusion.lowering.layers import Weights
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.views import View

_FEWEST_TAPS, _FEWEST_FILTERS = 32, 16
_ROUNDING = (
    2.0**-23
)  # Of a filter's largest weight. Two that differ by less were one before they were stored.
_NOISE = 2.0**-36  # Of the largest of all. Float64 leaves so much of a sine that should be zero.


class Mirror(NamedTuple):
    skipped: int  # Taps at the start that have no partner. A periodic window has one.
    signs: tuple[int, ...]  # For each of some equal runs of filters, 1 if they are even and -1 if odd.
    weights: Weights


def _mirror(weights: Weights, filters: np.ndarray) -> Mirror | None:
    def fits(rows: np.ndarray, sign: int) -> bool:
        sizes = np.abs(rows).max(1)
        allowed = np.maximum(_ROUNDING * sizes, _NOISE * sizes.max())
        return bool((np.abs(rows - sign * rows[:, ::-1]).max(1) <= allowed).all())

    for skipped in (0, 1):
        for signs in ((1,), (-1,), (1, -1), (-1, 1))[: 4 - len(filters) % 2 * 2]:
            runs = filters.reshape(len(signs), -1, filters.shape[1])
            samples = runs[:, :2, skipped:], runs[:, :, skipped:]  # Most show at once that they do not fit.
            if all(all(map(fits, each, signs)) for each in samples) and np.isfinite(filters).all():
                pairs, middle = divmod(filters.shape[1] - skipped, 2)
                halves = runs[:, :, : skipped + pairs + middle].astype(F32)
                halves[:, :, skipped + pairs :] /= 2  # The middle input is its own partner.
                return Mirror(
                    skipped, signs, Weights(halves, weights.bias.reshape(len(signs), -1), weights.name)
                )
    return None


def mirrored(sums: Sums, weights: Weights) -> Sums | None:
    """The same sums in the same order, if their filters allow. It launches what pairs the inputs."""
    low, rank, x = sums.low, sums.rank, sums.inputs
    few = sums.depth < _FEWEST_TAPS or sums.channels < _FEWEST_FILTERS
    if few or sums.taps or sums.product.sums != F32 or len(weights.values) > 1:
        return None
    with np.errstate(all="ignore"):
        filters = weights.values.reshape(sums.channels, -1)
        mirror = low.once((id(weights), "mirror"), lambda: _mirror(weights, filters))
    if mirror is None:
        return None
    skipped, count = mirror.skipped, mirror.weights.values.shape[2] - mirror.skipped
    paired = View.new((*x.shape[:rank], len(mirror.signs), skipped + count), F32)
    if skipped:
        low.store(x.slice(rank + 1, 0, 1).broadcast((*paired.shape[:-1], 1)), paired.slice(rank + 1, 0, 1))
    ends = x.slice(rank + 1, skipped, count), x.spliced(rank + 1, (count, -1), shift=sums.depth - 1)
    for place, sign in enumerate(mirror.signs):
        joined = apply(steps.add if sign > 0 else steps.subtract, *ends)
        low.store(joined, paired.slice(rank, place, 1).slice(rank + 1, skipped, count))
    return Sums(low, sums.product, paired, rank, mirror.weights)
