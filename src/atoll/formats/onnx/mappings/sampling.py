"""Reading an image at places that the data gives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Literal

import numpy as np

from atoll.formats.onnx.mapping import MICROSOFT, Integers, maps
from atoll.formats.onnx.mappings import windows
from atoll.formats.onnx.mappings.products import matmul
from atoll.formats.onnx.mappings.resizes import kernel
from atoll.formats.onnx.values import Traced
from atoll.operators import require

Taps = list[tuple[Traced, Traced]]  # Along one axis: whole positions inside the image, and their weights.


def _terms(x: Traced, taps: Sequence[Taps], images: Traced | None = None) -> Iterator[Traced]:
    """Each corner's weighted pixels as [batch, *places, channel]. `images` says whose image a place is in."""
    sizes = x.shape[2:]
    pixels = x.moveaxis(1, -1).reshape([x.shape[0], math.prod(sizes), x.shape[1]])
    for corner in product(*taps):
        place = images or x.writer.value(0)
        for size, (position, _) in zip(sizes, corner, strict=True):
            place = place * size + position.cast(np.int32).clip(0, size - 1)
        if images:
            values = pixels.reshape([-1, x.shape[1]]).take(place)
        else:
            values = pixels.apply("GATHER", place, axis=1, batch_dims=1)
        yield values * reduce(Traced.__mul__, (weight for _, weight in corner)).cast(x.dtype).unsqueeze(-1)


def _neighbours(at: Traced, cubic: float | None = None) -> Taps:
    positions = [at.floor() + offset for offset in (range(2) if cubic is None else range(-1, 3))]
    return [(position, kernel(position - at, cubic)) for position in positions]


def _zero_outside(taps: Taps, size: int) -> Taps:
    return [(at, ((at < 0) | (at > size - 1)).choose(0, weight)) for at, weight in taps]


def _reflected(at: Traced, low: float, high: float) -> Traced:
    span = high - low
    folded = (at - low) - ((at - low) / (2 * span)).floor() * (2 * span) if span else at * 0
    return high - abs(folded - span)


@maps("GridSample")
@maps("GridSample", domain=MICROSOFT)
def grid_sample(
    x: Traced,
    grid: Traced,
    *,
    align_corners: bool = False,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Traced:
    require(grid.rank == x.rank == grid.shape[-1] + 2 <= 5, f"{grid.tensor} does not fit {x.tensor}")
    every, inset = [], 0 if align_corners else 0.5
    for axis, size in enumerate(x.shape[2:]):
        unit = grid.pick(-1, x.rank - 3 - axis) + 1
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if padding_mode != "zeros" and not mode.endswith("cubic"):
            at = _reflected(at, -inset, size - 1 + inset) if padding_mode == "reflection" else at
            at = at.clip(0, size - 1)
        if mode == "nearest":
            taps = [(at.apply("ROUND"), at.beside(1))]
        else:
            taps = _neighbours(at, -0.75 if mode.endswith("cubic") else None)
        if padding_mode == "reflection" and mode.endswith("cubic"):
            taps = [(_reflected(at, -inset, size - 1 + inset).apply("ROUND"), weight) for at, weight in taps]
        every.append(_zero_outside(taps, size) if padding_mode == "zeros" else taps)
    return reduce(Traced.__add__, _terms(x, every)).moveaxis(-1, 1)


@maps("RoiAlign")
def align_regions(
    x: Traced,
    regions: Traced,
    images: Traced,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    version: int = 16,
) -> Traced:
    """Samples lie along [region, row, its samples, column, its samples]."""
    centred = (
        coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else version >= 16
    )
    every, count = [], x.beside(1)
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (
            (regions.pick(1, at - axis) * spatial_scale - 0.5 * centred).along(0, 5) for at in (1, 3)
        )
        size, width = x.shape[2 + axis], (end - start if centred else (end - start).at_least(1)) / bins
        samples = x.beside(sampling_ratio) if sampling_ratio > 0 else width.apply("CEIL")
        most = samples.reduce("REDUCE_MAX", range(samples.rank)).at_least(1).cast(np.int32).integer()
        sample = x.arange(most, x.dtype).along(2 + 2 * axis, 5)
        at = (
            start
            + x.arange(bins, x.dtype).along(1 + 2 * axis, 5) * width
            + (sample + 0.5) * width / samples.at_least(1)
        )
        unused = (at < -1) | (at > size) | (sample >= samples)
        every.append(
            [(place, unused.choose(0, weight)) for place, weight in _neighbours(at.clip(0, size - 1))]
        )
        count = count * samples
    terms = _terms(x, every, images.cast(np.int32).along(0, 5))
    if mode == "max":
        return reduce(Traced.at_least, terms).reduce("REDUCE_MAX", (2, 4), keep=False).moveaxis(-1, 1)
    return (reduce(Traced.__add__, terms).sum(2, 4, keep=False) / count.at_least(1).along(0, 4)).moveaxis(
        -1, 1
    )


@maps("DeformConv")
def deformable_convolution(
    x: Traced,
    w: Traced,
    offsets: Traced,
    bias: Traced | None = None,
    mask: Traced | None = None,
    *,
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    offset_group: int = 1,
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    """Each group of offsets is an image of its own, which is sampled at [tap, *outputs]."""
    found = windows.slides(x.shape[2:], w.shape[2:], "NOTSET", pads, strides, dilations)
    batch, outputs, taps = x.shape[0], [slide.outputs for slide in found], math.prod(w.shape[2:])
    offsets, every = offsets.reshape([batch * offset_group, taps, len(found), *outputs]), []
    for axis, (slide, tap) in enumerate(zip(found, np.indices(w.shape[2:]), strict=True)):
        start = (x.arange(slide.outputs, x.dtype) * slide.stride - slide.before).along(2 + axis, x.rank)
        at = offsets.pick(2, axis) + (start + x.beside(tap * slide.dilation).along(1, x.rank))
        every.append(_zero_outside(_neighbours(at), slide.size))
    samples = reduce(Traced.__add__, _terms(x.reshape([batch * offset_group, -1, *x.shape[2:]]), every))
    samples = samples * mask.reshape([*samples.shape[:-1], 1]) if mask else samples
    columns = samples.moveaxis(-1, 1).reshape([batch, group, -1, math.prod(outputs)])
    y = matmul(w.reshape([group, w.shape[0] // group, -1]), columns).reshape([batch, w.shape[0], *outputs])
    return y + bias.along(1, x.rank) if bias else y
