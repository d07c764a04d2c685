"""The matrices of Winograd's convolution along one axis, and how a long filter is cut to suit them."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from atoll.devices.cpu.generating.kernels.transform import Side, Stages

# For so many points, those above zero. For floats they are the ones that round least, and the longer sets
# have so few bits that their matrices are exact. Ten points along one axis round about twice as much as six
# along each of two, and more would be worse.
_FLOAT_POINTS = {
    4: (1,),
    6: (math.sqrt(0.5), math.sqrt(2)),
    8: (0.5, 1, 2),
    10: (7 / 16, 13 / 16, 5 / 4, 9 / 4),
}
_INTEGER_POINTS = {4: (1,), 6: (1, 2)}  # With more, or with more than three taps, int16 would overflow.
MOST_OUTPUTS = 6


class Scheme(NamedTuple):
    inputs: Stages
    filters: np.ndarray  # [point, piece, tap of the whole filter]
    outputs: Stages
    scale: int  # What the results come out multiplied by.
    recovery: Stages = ()  # From a transformed float filter of three taps back to those.


@functools.cache
def side_of(window: int, outputs: int, integer: bool) -> Side | None:
    """The way with the fewest multiplications, if there is one. For one output it is the direct sum."""
    if outputs == 1:
        return Side(1, 1, window)
    sides = []
    for points in _INTEGER_POINTS if integer else _FLOAT_POINTS:
        taps = points - outputs + 1
        # The guard against outliers needs two inputs of which every window holds one.
        if min(window, 3) <= taps <= window and outputs <= window + 1 and (taps == 3 or not integer):
            sides.append(Side(outputs, taps, window))
    return min(sides, key=lambda side: side.pieces * side.points, default=None)


def _cutting(side: Side) -> np.ndarray:
    """[tap of a piece, piece, tap of the filter]. Where pieces overlap, the earlier one takes the tap."""
    matrix = np.zeros((side.taps, side.pieces, side.window))
    for tap in range(side.window):
        piece = tap // side.taps
        matrix[tap - min(piece * side.taps, side.window - side.taps), piece, tap] = 1
    return matrix


def _stages(*matrices: np.ndarray) -> Stages:
    return tuple(tuple(map(tuple, matrix.round(12).tolist())) for matrix in matrices)


@functools.cache
def scheme(side: Side, integer: bool) -> Scheme:
    """At zero, at pairs of opposite points and at infinity.

    Filtering is the transpose of multiplying two polynomials. Those of `m` and of `r` coefficients have a
    product of `n = m + r - 1`, which is settled by its values at as many points. So with `V` for
    Vandermonde's matrices at those points,

        outputs = V[m].T @ ((V[r] @ filter) * (inverse(V[n]).T @ inputs))

    takes `n` multiplications for `m * r`. The inverse's divisors move to the filter, which is constant.
    Opposite points share their even and odd parts, so each side is written as two sparser stages.
    """
    count = side.points
    if count == 1:
        return Scheme((), _cutting(side), (), 1)
    positive = (_INTEGER_POINTS if integer else _FLOAT_POINTS)[count]
    points = np.array([0, *(sign * point for point in positive for sign in (1, -1))])

    def values(size: int) -> np.ndarray:
        return np.vstack([np.vander(points, size, increasing=True), np.eye(size, dtype=points.dtype)[-1]])

    def vanishing(power: int, but: float = 0) -> np.ndarray:
        """A power of x times the polynomial that is zero at all the pairs but one."""
        polynomial = np.eye(count, dtype=points.dtype)[power]
        for point in positive:
            if point != but:
                polynomial = np.convolve(polynomial, [-point * point, 0, 1])[:count]
        return polynomial

    halves = [
        vanishing(0),
        *(vanishing(power, point) for point in positive for power in (2, 1)),
        vanishing(1),
    ]
    joined, paired = np.eye(count, dtype=points.dtype), np.eye(count, dtype=int)
    filters, powers = values(side.taps), values(side.outputs).T
    for place, point in zip(range(1, count, 2), positive, strict=False):
        joined[place : place + 2, place : place + 2] = [[1, point], [1, -point]]
        # Outputs of even order take the sum of each opposite pair, and those of odd order the difference.
        paired[place : place + 2, place : place + 2] = [[1, 1], [1, -1]]
        powers[1::2, place + 1], powers[1::2, place], powers[::2, place + 1] = powers[1::2, place], 0, 0
    divisors = np.array([*(math.prod(p - q for q in points if q != p) for p in points), 1])
    # Integer weights take each divisor's sign and as much of its size as int16 holds.
    scale = math.lcm(*divisors.tolist()) if integer else 1
    if integer and count == 6:
        filters, powers = filters * np.sign(divisors)[:, None], powers * (scale // np.abs(divisors))
    else:
        filters = filters * (scale / divisors)[:, None]
    recovery: Stages = ()
    if side.window == 3:
        # The outer taps are the filter at zero and at infinity, and the middle one is the odd part of a pair.
        differences = np.array([[1, 0, 0, 0], [0, 1, -1, 0], [0, 0, 0, 1]])
        recovery = _stages(differences, np.diag(1 / np.diag(differences @ filters[[0, 1, 2, -1]])))
    pieces = np.tensordot(filters, _cutting(side), 1)
    return Scheme(_stages(np.array(halves), joined), pieces, _stages(paired, powers), scale, recovery)
