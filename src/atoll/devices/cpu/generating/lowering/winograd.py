"""Winograd's convolution: a filter of three taps a side with as little as a quarter of the multiplications.

Tiles of the input and the filter are evaluated as polynomials at a few points, multiplied there by the
common dot product, and interpolated back. For integers every step is exact: the fractions are scaled away,
the sums may wrap, and the scale comes off at the end by a modular inverse and a shift. For floats the
transforms of `kernels.outliers` keep a tile's rounding errors from swamping its smaller outputs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from atoll.devices.cpu.generating.kernels.outliers import Mending, Surveying, verdict_words
from atoll.devices.cpu.generating.kernels.tile import best_rows
from atoll.devices.cpu.generating.kernels.transform import Stages, Transform, operations
from atoll.devices.cpu.generating.lowering.sums import Blocks, Sums, best_blocks
from atoll.devices.cpu.generating.targets import Multiplier, Vectors
from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Producer, Recipe, Term, flatten
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32, I16
from atoll.devices.fusion.lowering.layers import Layer, Weights, largest_sum
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.views import View, reshaped
from atoll.graph import Node
from atoll.operators.geometry import Axis

_WORTHWHILE = 0.85  # Of the direct cycles, since it also takes more memory and longer to compile.
# For tiles of up to so many points. Larger ones gain less for each byte that they add.
_MOST_WEIGHT_BYTES = {16: 20 << 20, 24: 8 << 20, 36: 4 << 20}
_WEIGHT_BYTES_A_CYCLE = 6
_TRANSFORMS_A_CYCLE = 1.6  # Vector instructions.
_USUAL_LENGTH = 240
_FEWEST_CHANNELS = 8
_LARGEST_WEIGHT = 2.0**30  # Past this a transformed product might overflow.
_LEAST_GAIN = 2.0**-20  # Even a dead channel must not overflow in the transform.


class Scheme(NamedTuple):
    inputs: Stages
    filters: np.ndarray
    outputs: Stages
    scale: int  # What the results come out multiplied by.
    recovery: Stages = ()  # From a transformed float filter back to its taps.


@functools.cache
def scheme(size: int, integer: bool) -> Scheme:
    """For `size` outputs along one axis, at zero, at pairs of opposite points and at infinity.

    Filtering is the transpose of multiplying two polynomials. Those of `size` and of 3 coefficients have a
    product of `size + 2`, which is settled by its values at as many points. So with `V` for Vandermonde's
    matrices at those points,

        outputs = V[size].T @ ((V[3] @ filter) * (inverse(V[size + 2]).T @ inputs))

    takes `size + 2` multiplications for `3 * size`. The inverse's divisors move to the filter, which is
    constant. Opposite points share their even and odd parts, so each side is written as two sparser stages.
    """
    if size == 1:  # An axis of one tap.
        return Scheme((), np.ones((1, 1)), (), 1)
    points: list[float]
    inputs: list[Any]
    if size == 2:
        points, inputs = [0, 1, -1], [[[-1, 0, 1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]]]
    else:
        a, b = (1, 2) if integer else (math.sqrt(0.5), math.sqrt(2))  # The second pair rounds less.
        points, ends = [0, a, -a, b, -b], [a * a * b * b, 0, -a * a - b * b, 0, 1]
        halves = [
            [*[0] * start, -other * other, 0, 1, *[0] * (3 - start)] for other in (b, a) for start in (2, 1)
        ]
        joined = np.eye(6, dtype=type(a))
        joined[1:5, 1:5] = [[1, a, 0, 0], [1, -a, 0, 0], [0, 0, 1, b], [0, 0, 1, -b]]
        inputs = [[[*ends, 0], *halves, [0, *ends]], joined]
    divisors = np.array([*(math.prod(p - q for q in points if q != p) for p in points), 1])
    filters = np.vstack([np.vander(points, 3, increasing=True), [0, 0, 1]])
    # Outputs of even order take the sum of each opposite pair, and those of odd order the difference.
    paired = np.eye(size + 2, dtype=int)
    powers = np.vstack([np.vander(points, size, increasing=True), np.eye(size, dtype=int)[-1]]).T
    for place in range(1, size + 1, 2):
        paired[place : place + 2, place : place + 2] = [[1, 1], [1, -1]]
        powers[1::2, place + 1], powers[1::2, place], powers[::2, place + 1] = powers[1::2, place], 0, 0
    # Integer weights take each divisor's sign and as much of its size as int16 holds.
    scale = math.lcm(*divisors.tolist()) if integer else 1
    if integer and size == 4:
        filters, powers = filters * np.sign(divisors)[:, None], powers * (scale // np.abs(divisors))
    else:
        filters = filters * (scale / divisors)[:, None]
    # The outer taps are the filter at zero and at infinity, and the middle one is the odd part of a pair.
    differences = np.array([[1, 0, 0, 0], [0, 1, -1, 0], [0, 0, 0, 1]])
    recovery = [differences, np.diag(1 / np.diag(differences @ filters[[0, 1, 2, -1]]))]
    stages = [
        tuple(tuple(map(tuple, np.asarray(stage).round(12).tolist())) for stage in each)
        for each in (inputs, [paired, powers], recovery)
    ]
    return Scheme(stages[0], filters, stages[1], scale, stages[2])


def _cycles(
    target: type[Vectors], product: Multiplier, rows: int, depth: int, channels: int, count: int
) -> float:
    """Of so many matrix products, each with weights of its own.

    Winograd's filters are up to four times as large and meet fewer rows, so reading them can take longer than
    multiplying. The two overlap, but not wholly.
    """

    def cycles(blocks: Blocks) -> float:
        vectors = ceiling(blocks.width, target.lanes)
        return blocks.number * best_rows(target, product, rows, vectors, ceiling(depth, product.group)).cycles

    computing = count * best_blocks(channels, target.lanes, cycles).cycles
    reading = count * depth * channels * product.weights.itemsize / _WEIGHT_BYTES_A_CYCLE
    return max(computing, reading) + 0.3 * min(computing, reading)


def best_tile(
    node: Node, axes: Sequence[Axis], target: type[Vectors], any_shape: bool = False
) -> tuple[int, ...]:
    """How many outputs a tile should have along each axis, or nothing for a direct convolution."""
    x, w, integer = node.input(0), node.input(1), node.input(0).quantized
    windows = {(axis.taps, axis.stride, axis.dilation) for axis in axes}
    if windows not in ({(3, 1, 1)}, {(3, 1, 1), (1, 1, 1)}) or w.data is None:
        return ()
    channels, _, _, depth = w.shape
    if (
        depth != x.shape[3]
        or min(depth, channels) < _FEWEST_CHANNELS
        or w.quantized != integer
        or x.dtype == I16
    ):
        return ()
    product, direct = (target.shorts, target.bytes or target.shorts) if integer else (target.floats,) * 2
    batch = x.shape[0]
    if any_shape and any(axis.taps == 1 for axis in axes):  # A sequence's length must not change its weights.
        batch, axes = 1, [axis._replace(outputs=_USUAL_LENGTH if axis.taps == 3 else 1) for axis in axes]
    pixels = batch * math.prod(axis.outputs for axis in axes)
    directly = _cycles(target, direct, pixels, w.size // channels, channels, 1)
    # Where it is wider than the direct product's bytes, it also strains the caches.
    worthwhile = _WORTHWHILE if direct == product else _WORTHWHILE**2
    choices: list[tuple[float, tuple[int, ...]]] = [(worthwhile * directly, ())]
    for tile in itertools.product(*((2, 4) if axis.taps == 3 else (1,) for axis in axes)):
        tiles = batch * math.prod(ceiling(axis.outputs, size) for axis, size in zip(axes, tile, strict=True))
        down, across = (scheme(size, integer) for size in tile)
        height, width = len(down.filters), len(across.filters)
        # A side's transform runs along each line of the other. A point is also loaded, stored and converted.
        entering = width * operations(down.inputs) + height * operations(across.inputs) + 3 * height * width
        leaving = width * operations(down.outputs) + tile[0] * operations(across.outputs) + 3 * height * width
        entering *= ceiling(depth * product.inputs.itemsize, 4 * target.lanes)
        leaving *= ceiling(channels, target.lanes)
        transforms = tiles * (entering + leaving) / _TRANSFORMS_A_CYCLE
        most = next(nbytes for points, nbytes in _MOST_WEIGHT_BYTES.items() if height * width <= points)
        if height * width * depth * channels * product.weights.itemsize <= most:
            choices.append(
                (_cycles(target, product, tiles, depth, channels, height * width) + transforms, tile)
            )
    if not integer and min(choices)[1] and not np.maximum(w.data.max(), -w.data.min()) < _LARGEST_WEIGHT:
        return ()
    for _, tile in sorted(choices):
        scale = math.prod(scheme(size, integer).scale for size in tile)
        # The scale's powers of two cannot be undone, so the sums need that many bits to spare.
        if scale == 1 or largest_sum(x, w, 0).max() * (scale & -scale) < 2**31:
            return tile
    return ()


class Winograd(Producer):
    """The sums of a convolution, without their bias, from an image padded out to whole tiles."""

    def __init__(self, layer: Layer, image: View, tile: tuple[int, ...]) -> None:
        self.low = low = layer.low
        self.tile, self.shape, integer = tile, layer.shape, layer.x.quantized
        self.schemes = down, across = scheme(tile[0], integer), scheme(tile[1], integer)
        product, points = (
            low.target.shorts if integer else low.target.floats,
            (len(down.filters), len(across.filters)),
        )
        batch, (_, row), (_, column), depth = image.axes
        counts = batch[0], ceiling(self.shape[1], tile[0]), ceiling(self.shape[2], tile[1])
        between = [batch, (counts[1], tile[0] * row), (counts[2], tile[1] * column)]
        tiles = image.with_axes([*between, (points[0], row), (points[1], column), depth])
        spare = 0 if integer else verdict_words(*points)
        evaluated = _tiles((*counts, *points), depth[0], product.inputs, 0 if integer else None, spare)
        entering = 3, down.inputs, across.inputs, flatten(self)[0]
        if integer:
            low.launch(Transform(*entering), [tiles, evaluated])
        else:
            # A kernel has one buffer to write, so each verdict lies after its tile.
            verdicts = _starts(evaluated, spare, points[0] * evaluated.strides[3])
            gains = low.constant(low.once((layer.w, "gains"), lambda: _gains(layer)), shape=tiles.shape)
            low.launch(Surveying(*entering), [tiles, gains, verdicts, evaluated])

        def filters() -> Weights:
            values = layer.weights().array().astype(F32) - (layer.w.zero_point if integer else 0)
            matrix = np.kron(down.filters, across.filters).astype(F32)
            values = matrix @ values.transpose(1, 2, 0, 3).reshape(matrix.shape[1], -1)
            values = values.astype(product.weights, copy=False).reshape(len(matrix), -1, depth[0])
            return Weights(values, np.zeros(values.shape[:2], product.sums), layer.w.name)

        inputs = evaluated.spliced(4).spliced(3, (math.prod(points), evaluated.strides[4]))
        sums = Sums(low, product, inputs, 3, low.once((layer.w, tile), filters))
        self.products = low.store(sums, _tiles((*counts, *points), self.shape[3], product.sums, None))
        # Operands of the second transform, between the products and its last step.
        self.more: list[View] = []
        self.kernel: Callable[[Recipe], Transform] = functools.partial(
            Transform, 3, down.outputs, across.outputs
        )
        if not integer:
            tables = sums.tables(reshaped(self.products, sums.shape))
            low_byte, high_byte = tiles.with_axes(tiles.axes[3:])._replace(offset=0).extent()
            self.more = [verdicts, _starts(tiles, (high_byte - low_byte) // F32.itemsize)]
            self.more += [view.with_axes([(count, 0) for count in counts]) for view in tables.values()]
            self.kernel = lambda last: Mending(
                3,
                down.outputs,
                across.outputs,
                last,
                (down.recovery, across.recovery),
                depth[0],
                tiles.strides[3:],
                tuple(tables),
            )

    def term(self) -> Term:
        scale = math.prod(each.scale for each in self.schemes)
        return self if scale == 1 else apply(steps.divide_exactly, self, divisor=scale)

    def emit(self, expression: Term, out: View) -> None:
        last, views = flatten(self.low.fitted(expression, self.shape))
        kernel, (height, width) = self.kernel(last), self.tile

        def write(out: View) -> None:
            for rows, columns in itertools.product(
                _parts(self.shape[1], height), _parts(self.shape[2], width)
            ):
                sources = [
                    view.slice(1, rows.start // height, rows.number).slice(
                        2, columns.start // width, columns.number
                    )
                    for view in (self.products, *self.more)
                ]
                tiled = [view.blocks(2, *columns).blocks(1, *rows) for view in (*views, out)]
                self.low.launch(kernel, [*sources, *(view.transpose([0, 1, 3, 2]) for view in tiled)])

        self.low.writable(out, self.shape, write)


def _parts(length: int, size: int) -> list[Blocks]:
    """The whole tiles along an axis, and the short one at its edge."""
    whole, rest = divmod(length, size)
    return [
        part for part in (Blocks(0, whole, size), Blocks(whole * size, 1, rest)) if part.number and part.width
    ]


def _tiles(shape: Sequence[int], channels: int, dtype: np.dtype, zero: int | None, spare: int = 0) -> View:
    """A gap keeps a tile's many rows out of each other's cache sets. `spare` elements follow each tile."""
    gap = 64 // dtype.itemsize if channels * dtype.itemsize % 256 == 0 else 0
    size = shape[3] * shape[4] * (channels + gap)
    whole = View.new((*shape[:3], size + spare), dtype, zero).slice(3, 0, size)
    return reshaped(whole, (*shape, channels + gap)).slice(5, 0, channels)


def _starts(tiles: View, reach: int, shift: int = 0) -> View:
    """One element for each tile, from which a kernel finds its own way. The scheduler counts only that."""
    return tiles.with_axes(tiles.axes[:3], shift)._replace(reach=reach)


def _gains(layer: Layer) -> np.ndarray:
    """How much each input channel counts in the outputs, beside the one that counts most."""
    weights = layer.weights().array().reshape(-1, layer.w.shape[3])
    sizes = np.maximum(weights.max(0), -weights.min(0))
    return np.maximum(sizes / (sizes.max() or 1), _LEAST_GAIN).astype(F32)
