"""Winograd's convolution: a filter of several taps a side with as little as a quarter of the multiplications.

Tiles of the input and the filter are evaluated as polynomials at a few points, multiplied there by the
common dot product, and interpolated back. For integers every step is exact: the fractions are scaled away,
the sums may wrap, and the scale comes off at the end by a modular inverse and a shift. For floats the
transforms of `kernels.outliers` keep a tile's rounding errors from swamping its smaller outputs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atoll.devices.cpu.generating.kernels.outliers import Mending, Surveying, is_rough, verdict_words
from atoll.devices.cpu.generating.kernels.tile import Contraction, best_fold
from atoll.devices.cpu.generating.kernels.transform import Evaluating, Side, Transform, operations
from atoll.devices.cpu.generating.lowering.blocks import Blocks, best_blocks
from atoll.devices.cpu.generating.lowering.margins import share_inside
from atoll.devices.cpu.generating.lowering.schemes import MOST_OUTPUTS, scheme, side_of
from atoll.devices.cpu.generating.lowering.sums import Sums
from atoll.devices.cpu.generating.targets import Multiplier, Vectors
from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Producer, Term, flatten, substituted
from atoll.devices.fusion.kernel import ceiling
from atoll.devices.fusion.language import F32, F64, I16
from atoll.devices.fusion.lowering.layers import Layer, Weights, largest_sum
from atoll.devices.fusion.lowering.terms import apply
from atoll.devices.fusion.lowering.windows import WindowNode, windows
from atoll.devices.fusion.views import View, reshaped
from atoll.graph import Node
from atoll.operators.geometry import Axis

_WORTHWHILE = 0.85  # Of the direct cycles, since it also takes more memory and longer to compile.
# For tiles of up to so many points. Larger ones gain less for each byte that they add.
_MOST_WEIGHT_BYTES = {16: 20 << 20, 24: 8 << 20, 36: 4 << 20}
_WEIGHT_BYTES_A_CYCLE = 6
_TRANSFORMS_A_CYCLE = 1.6  # Vector instructions.
_USUAL_LENGTH = 240
_CACHED_BYTES = 128 << 10  # Of an image whose tiles fit in the second cache.
_MANY_TILES = 16
_FEWEST_CHANNELS = 8
_MOST_TAPS = 128  # The guard against outliers writes them all out.
_LARGEST_WEIGHT = 2.0**30  # Past this a transformed product might overflow.
_LEAST_GAIN = 2.0**-20  # Even a dead channel must not overflow in the transform.


def _cycles(
    target: type[Vectors], product: Multiplier, rows: int, depth: int, channels: int, count: int
) -> float:
    """Of so many matrix products, each with weights of its own.

    Winograd's filters are up to four times as large and meet fewer rows, so reading them can take longer than
    multiplying. The two overlap, but not wholly.
    """

    def cycles(blocks: Blocks) -> float:
        contraction = Contraction(product, (), ceiling(depth, product.group), blocks.width)
        return blocks.number * best_fold(target, contraction, rows).rows(target, rows).cycles

    computing = count * best_blocks(channels, target.lanes, cycles).cycles
    reading = count * depth * channels * product.weights.itemsize / _WEIGHT_BYTES_A_CYCLE
    return max(computing, reading) + 0.3 * min(computing, reading)


def _transforms(sides: Sequence[Side], integer: bool, entering: int, leaving: int) -> float:
    """Cycles for a tile with so many vectors of channels on the way in and on the way out."""
    (height, width), (down, across) = (side.points for side in sides), (scheme(s, integer) for s in sides)
    # A side's transform runs along each line of the other. A point is also loaded, stored and converted.
    first = width * operations(down.inputs) + height * operations(across.inputs) + 3 * height * width
    second = width * operations(down.outputs) + sides[0].outputs * operations(across.outputs)
    pieces = sides[0].pieces * sides[1].pieces
    return (first * pieces * entering + (second + 3 * height * width) * leaving) / _TRANSFORMS_A_CYCLE


def best_tile(
    node: Node, axes: Sequence[Axis], target: type[Vectors], any_shape: bool = False
) -> tuple[int, ...]:
    """How many outputs a tile should have along each axis, or nothing for a direct convolution.

    With a dilation, so many tiles are interleaved, and it counts the outputs of them all.
    """
    x, w, integer = node.input(0), node.input(1), node.input(0).quantized
    taps = math.prod(axis.taps for axis in axes)
    if any(axis.stride > 1 for axis in axes) or not 1 < taps <= _MOST_TAPS or w.data is None:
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
        batch, axes = 1, [axis._replace(outputs=_USUAL_LENGTH if axis.taps > 1 else 1) for axis in axes]
    pixels = batch * math.prod(axis.outputs for axis in axes)
    directly = _cycles(target, direct, pixels, w.size // channels, channels, 1)
    if not (integer or any_shape):  # A direct convolution passes over the rows of padding.
        directly *= share_inside(axes[0])
    # Where it is wider than the direct product's bytes, it also strains the caches.
    worthwhile = _WORTHWHILE if direct == product else _WORTHWHILE**2
    choices: list[tuple[float, tuple[int, ...], int]] = [(worthwhile * directly, (), 1)]
    vectors = ceiling(depth * product.inputs.itemsize, 4 * target.lanes), ceiling(channels, target.lanes)
    sizes = range(1 + all(axis.taps == 3 for axis in axes), MOST_OUTPUTS + 1)
    ways = [[side for size in sizes if (side := side_of(axis.taps, size, integer))] for axis in axes]
    for sides in itertools.product(*ways):
        points, pieces = sides[0].points * sides[1].points, sides[0].pieces * sides[1].pieces
        most = next((nbytes for size, nbytes in _MOST_WEIGHT_BYTES.items() if 1 < points <= size), 0)
        if points * pieces * depth * channels * product.weights.itemsize <= most:
            tile = tuple(side.outputs * axis.dilation for side, axis in zip(sides, axes, strict=True))
            counts = [ceiling(axis.outputs, n) * axis.dilation for axis, n in zip(axes, tile, strict=True)]
            tiles = batch * math.prod(counts)
            cycles = _cycles(target, product, tiles, pieces * depth, channels, points)
            scale = math.prod(scheme(side, integer).scale for side in sides)
            choices.append((cycles + tiles * _transforms(sides, integer, *vectors), tile, scale))
    if not integer and min(choices)[1] and not np.maximum(w.data.max(), -w.data.min()) < _LARGEST_WEIGHT:
        return ()
    for _, tile, scale in sorted(choices):
        # The scale's powers of two cannot be undone, so the sums need that many bits to spare.
        if scale == 1 or largest_sum(x, w, 0).max() * (scale & -scale) < 2**31:
            return tile
    return ()


class _Stretch(NamedTuple):
    """Along one axis, some tiles and some of a dilation's phases, which all have so many outputs."""

    tile: int
    tiles: int
    phase: int
    phases: int
    outputs: int


def _stretches(axis: Axis, side: Side) -> list[_Stretch]:
    """The whole tiles, and the short ones at the edge."""
    whole, rest = divmod(axis.outputs, side.outputs * axis.dilation)
    outputs, longer = divmod(rest, axis.dilation)
    stretches = (
        _Stretch(0, whole, 0, axis.dilation, side.outputs),
        _Stretch(whole, 1, 0, longer, outputs + 1),
        _Stretch(whole, 1, longer, axis.dilation - longer, outputs),
    )
    return [each for each in stretches if each.tiles and each.phases and each.outputs]


class Winograd(Producer):
    """The sums of a convolution, without their bias, from an image padded out to whole tiles.

    Tiles are counted by the batch, and along each axis by their place and then by the dilation's phase.
    Nothing is launched before the last step is known, so that the three kernels can form a band.
    """

    def __init__(self, layer: Layer, image: View) -> None:
        node, self.integer = WindowNode.of(layer.node), layer.x.quantized
        self.low, self.layer, self.image, self.shape = layer.low, layer, image, layer.shape
        down, across = (
            side_of(axis.taps, size // axis.dilation, self.integer)
            for axis, size in zip(node.axes, node.tile, strict=True)
        )
        assert down
        assert across
        self.sides, self.points = (down, across), (down.points, across.points)
        self.schemes = scheme(down, self.integer), scheme(across, self.integer)
        self.product = self.low.target.shorts if self.integer else self.low.target.floats
        self.axes, (self.long, self.rest) = list(node.axes), self._leftover(node)
        self.axes[self.long] = self.axes[self.long]._replace(outputs=self.shape[1 + self.long] - self.rest)
        whole = [
            _Stretch(0, ceiling(axis.outputs, size), 0, axis.dilation, side.span)
            for axis, size, side in zip(self.axes, node.tile, self.sides, strict=True)
        ]
        self.tiles = self._tiled(image, whole)
        self.counts, self.free = self.tiles.shape[:-3], len(self.tiles.shape) - 3

    def _leftover(self, node: WindowNode) -> tuple[int, int]:
        """An axis, and how many of its last outputs are better summed directly than by a short tile."""
        for long, (side, axis, size) in enumerate(zip(self.sides, node.axes, node.tile, strict=True)):
            # The guard refuses a rough tile whose centre lies on the padding, and its own sums are slow.
            if is_rough(side) and axis.outputs > size and 0 < axis.outputs % size < size - axis.dilation:
                return long, axis.outputs % size
        # A short tile would keep the kernels out of a band, and so a large image out of the cache.
        long = 0 if self.shape[1] > node.tile[0] else 1
        length, size = self.shape[1 + long], node.tile[long]
        large = self.image.size * F32.itemsize > max(_CACHED_BYTES, self.layer.w.size * F32.itemsize)
        return long, length % size if large and not self.integer and length >= _MANY_TILES * size else 0

    def term(self) -> Term:
        scale = math.prod(each.scale for each in self.schemes)
        return self if scale == 1 else apply(steps.divide_exactly, self, divisor=scale)

    def emit(self, expression: Term, out: View) -> None:
        low, free, (down, across), tiles = self.low, self.free, self.schemes, self.tiles
        last, views = flatten(fitted := low.fitted(expression, self.shape))
        evaluated, verdicts = self._evaluated()
        inputs = evaluated.spliced(free + 1).spliced(
            free, (math.prod(self.points), evaluated.strides[free + 1])
        )
        sums = Sums(low, self.product, inputs, free, low.once((self.layer.w, self.sides), self._filters))
        products = low.store(
            sums, _tiles((*self.counts, *self.points), self.shape[3], self.product.sums, None)
        )
        leaving = free, down.outputs, across.outputs, last, self.sides
        kernel, sources = Transform(*leaving), [products]
        if verdicts:
            recovers = all(side.window in (1, 3) and side.pieces == 1 for side in self.sides)
            recovery = (down.recovery, across.recovery) if recovers else None
            tables = sums.tables(reshaped(products, sums.shape)) if recovers else self._direct().tables()
            low_byte, high_byte = tiles.with_axes(tiles.axes[free:])._replace(offset=0).extent()
            sources += [verdicts, _starts(tiles, (high_byte - low_byte) // F32.itemsize)]
            sources += [view.with_axes([(count, 0) for count in self.counts]) for view in tables.values()]
            kernel = Mending(*leaving, recovery, tiles.shape[-1], tiles.strides[free:], tuple(tables))

        def write(out: View) -> None:
            wholes = tuple(sources) if self._edges_follow else ()
            image = (2,) if verdicts else ()  # The first transform has read it.
            for place, stretches in enumerate(itertools.product(*map(_stretches, self.axes, self.sides))):
                operands = [self._chosen(view, stretches) for view in sources]
                operands += [self._tiled(view, stretches) for view in (*views, out)]
                rereads = tuple(range(len(wholes))) if place and wholes else image
                low.launch(kernel, operands, wholes=wholes, rereads=rereads)
            if self.rest:
                edge = substituted(fitted, lambda leaf: self._last(leaf) if isinstance(leaf, View) else leaf)
                self._direct().emit(edge, self._last(out))

        low.writable(out, self.shape, write)

    @property
    def _edges_follow(self) -> bool:
        """Whether the whole tiles' stops, which count on past the last of them, allow for the edges too."""
        return all(
            axis.dilation == 1 and (size == 1 or axis.outputs >= 2 * side.outputs)
            for axis, side, size in zip(self.axes, self.sides, self.shape[1:], strict=False)
        )

    def _evaluated(self) -> tuple[View, View | None]:
        """The first transform's results, and for floats its verdicts."""
        low, tiles, shape, (down, across) = self.low, self.tiles, (*self.counts, *self.points), self.sides
        channels = down.pieces * across.pieces * tiles.shape[-1]
        entering = self.free, self.schemes[0].inputs, self.schemes[1].inputs, flatten(self)[0], self.sides
        if self.integer:
            low.launch(Evaluating(*entering), [tiles, evaluated := _tiles(shape, channels, I16, 0)])
            return evaluated, None
        # A kernel has one buffer to write, so each verdict lies after its tile.
        evaluated = _tiles(shape, channels, F32, None, spare := verdict_words(down, across))
        verdicts = _starts(evaluated, spare, down.points * evaluated.strides[self.free])
        gains = low.constant(low.once((self.layer.w, "gains"), lambda: _gains(self.layer)), shape=tiles.shape)
        low.launch(Surveying(*entering), [tiles, gains, verdicts, evaluated])
        return evaluated, verdicts

    def _filters(self) -> Weights:
        """[point, channel, piece and depth]. For many taps, float32 would round away too much."""
        w, matrix = self.layer.w, np.kron(self.schemes[0].filters, self.schemes[1].filters)
        points, pieces, taps = matrix.shape
        dtype = F64 if max(side.taps for side in self.sides) > 3 else F32
        values = self.layer.weights().array().astype(dtype) - (w.zero_point if self.integer else 0)
        values = matrix.astype(dtype).reshape(-1, taps) @ values.transpose(1, 2, 0, 3).reshape(taps, -1)
        values = values.astype(self.product.weights, copy=False).reshape(points, pieces, w.shape[0], -1)
        values = values.swapaxes(1, 2).reshape(points, w.shape[0], -1)
        return Weights(values, np.zeros(values.shape[:2], self.product.sums), w.name)

    def _last(self, view: View) -> View:
        """The outputs that no tile has, or if there are none, the very last."""
        count = max(self.rest, 1)
        return view.slice(1 + self.long, self.shape[1 + self.long] - count, count)

    def _direct(self) -> Sums:
        """Their sums. Unless those are launched, only an outlier brings these weights into memory."""
        low, w = self.low, self.layer.w
        inputs = self._last(windows(self.image, WindowNode.of(self.layer.node).axes)).transpose(
            [0, 1, 2, 4, 5, 3]
        )
        values = self.layer.weights().array()[None]
        weights = low.once((w, "direct"), lambda: Weights(values, np.zeros(values.shape[:2], F32), w.name))
        return Sums(low, low.target.floats, inputs.inserted(3, 1), 3, weights)

    def _tiled(self, image: View, stretches: Sequence[_Stretch]) -> View:
        """[*tiles, row, column, channel]"""
        between, within, start = [image.axes[0]], [], 0
        for axis, side, part, stride in zip(
            self.axes, self.sides, stretches, image.strides[1:3], strict=True
        ):
            step = side.outputs * axis.dilation * stride
            between += [(part.tiles, step), *[(part.phases, stride)] * (axis.dilation > 1)]
            within.append((part.outputs, axis.dilation * stride))
            start += part.tile * step + part.phase * stride
        return image.with_axes([*between, *within, image.axes[3]], start)

    def _chosen(self, view: View, stretches: Sequence[_Stretch]) -> View:
        """Some of the tiles, from a view that has them all."""
        runs = []
        for axis, part in zip(self.axes, stretches, strict=True):
            runs += [(part.tile, part.tiles), *[(part.phase, part.phases)] * (axis.dilation > 1)]
        for place, run in enumerate(runs, 1):
            view = view.slice(place, *run)
        return view


def _tiles(shape: Sequence[int], channels: int, dtype: np.dtype, zero: int | None, spare: int = 0) -> View:
    """A gap keeps a tile's many rows out of each other's cache sets. `spare` elements follow each tile."""
    gap, free = 64 // dtype.itemsize if channels * dtype.itemsize % 256 == 0 else 0, len(shape) - 2
    size = shape[-2] * shape[-1] * (channels + gap)
    whole = View.new((*shape[:free], size + spare), dtype, zero).slice(free, 0, size)
    return reshaped(whole, (*shape, channels + gap)).slice(len(shape), 0, channels)


def _starts(tiles: View, reach: int, shift: int = 0) -> View:
    """One element for each tile, from which a kernel finds its own way. The scheduler counts only that."""
    return tiles.with_axes(tiles.axes[:-3], shift)._replace(reach=reach)


def _gains(layer: Layer) -> np.ndarray:
    """How much each input channel counts in the outputs, beside the one that counts most."""
    weights = layer.weights().array().reshape(-1, layer.w.shape[3])
    sizes = np.maximum(weights.max(0), -weights.min(0))
    return np.maximum(sizes / (sizes.max() or 1), _LEAST_GAIN).astype(F32)
