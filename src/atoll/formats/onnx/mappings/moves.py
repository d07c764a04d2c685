"""Shapes, and operators that only rearrange values."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Literal

import numpy as np

from atoll.formats.onnx.mapping import FLOAT32, MICROSOFT, Integers, maps
from atoll.formats.onnx.values import Traced, common, join, varies
from atoll.operators import checks, require

_FARTHEST = 1 << 30  # Past the end of any axis, and still an int32.

maps("Identity", sees_quantization=True)(lambda x: x)
maps("Size", sees_quantization=True)(lambda x: x.writer.value(x.size, np.int64))
maps("Tile", sees_quantization=True)(lambda x, counts: x.apply("TILE", counts.integers()))

# The reader's own, for the model's outputs and for loops.
maps("Output")(lambda x: x)
maps("Scalar")(Traced.single)


@maps("Oriented")
def oriented(x: Traced, *, axis: int = 0, backwards: bool = False, leading: bool = False) -> Traced:
    x = x.moveaxis(axis, 0) if leading else x
    x = x.flip(0) if backwards else x
    return x if leading else x.moveaxis(0, axis)


@maps("Shape", sees_quantization=True)
def shape_of(x: Traced, *, start: int = 0, end: int | None = None) -> Traced:
    if start == 0 and end is None:
        return x.apply("SHAPE", like=np.int64, out_type=np.int64)
    return x.writer.value(x.shape[start:end], np.int64)


@maps("Reshape", sees_quantization=True)
def reshape(x: Traced, shape: Traced, *, allowzero: bool = False) -> Traced:
    sizes, old = shape.integers(), x.shape
    # Where the input's size is the same, or there is none, it does not matter whether a size is zero.
    for axis, (size, before) in enumerate(zip(sizes, old, strict=False)):
        if not allowzero and size != before and size == 0:
            sizes[axis] = before
    return x.reshape(sizes)


@maps("Flatten", sees_quantization=True)
def flatten(x: Traced, *, axis: int = 1) -> Traced:
    require(abs(axis) <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@maps("Squeeze", sees_quantization=True)
def squeeze(x: Traced, axes: Traced | None = None) -> Traced:
    return x.apply("SQUEEZE", squeeze_dims=axes.integers() if axes else ())


@maps("Unsqueeze", sees_quantization=True)
def unsqueeze(x: Traced, axes: Traced) -> Traced:
    shape = list(x.shape)
    for axis in sorted(checks.axis_of(axis, x.rank + axes.size) for axis in axes.integers()):
        shape.insert(axis, 1)
    return x.reshape(shape)


@maps("Transpose", sees_quantization=True)
def transpose(x: Traced, *, perm: Integers | None = None) -> Traced:
    return x.transpose(*(range(x.rank)[::-1] if perm is None else perm))


@maps("Expand", sees_quantization=True)
def expand(x: Traced, shape: Traced) -> Traced:
    return x.broadcast(common(x.shape, shape.integers()))


@maps("ConstantOfShape")
def constant_of_shape(shape: Traced, value: Traced | None = None) -> Traced:
    return (value.single() if value else shape.writer.value(0, np.float32)).broadcast(shape.integers())


@maps("Range")
def arange(start: Traced, limit: Traced, delta: Traced, *, stash_type: int = 1) -> Traced:
    """A range that leads away from its limit is empty."""
    start, limit, delta = start.single(), limit.single(), delta.single()
    if start.dtype == np.float64:
        count = math.ceil((limit.number() - start.number()) / delta.number())
        return start + start.arange(max(count, 0)).cast(start.dtype) * delta
    limit = (delta > 0).choose(limit.at_least(start), limit.at_most(start))
    return start.apply("RANGE", limit, delta)


@maps("EyeLike")
def eye_like(x: Traced, *, k: int = 0, result: np.dtype = FLOAT32) -> Traced:
    rows, columns = x.shape
    return (x.arange(rows).unsqueeze(1) + k).equals(x.arange(columns))


@maps("Trilu")
@maps("Trilu", domain=MICROSOFT)
def trilu(x: Traced, k: Traced | None = None, *, upper: bool = True) -> Traced:
    rows, columns = x.shape[-2:]
    diagonal = x.arange(columns, np.int64) - x.arange(rows, np.int64).unsqueeze(1)
    edge = k.single() if k else 0
    return (diagonal >= edge if upper else diagonal <= edge).choose(x, 0)


@maps("Concat", sees_quantization=True)
def concat(first: Traced, *others: Traced, axis: int = 0) -> Traced:
    pieces = [first, *others]
    if len({piece.tensor.quantization for piece in pieces}) > 1:
        pieces = [piece.labelled(None) for piece in pieces]
    # ONNX Runtime lets an empty piece have any shape.
    full = [piece for piece in pieces if not piece.empty]
    return join(full or pieces, axis)


@maps("Split", sees_quantization=True)
def split(
    x: Traced, sizes: Traced | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int = 1
) -> list[Traced]:
    whole = x.shape[x.axis(axis)]
    if sizes and not sizes.empty:
        counts = sizes.integers()
    elif not num_outputs:
        counts = [whole // outputs] * outputs
    else:
        most = -(-whole // outputs)
        counts = [min(max(whole - part * most, 0), most) for part in range(outputs)]
    require(
        whole <= sum(counts) <= whole, f"cannot cut axis {axis} of {x.tensor} into parts of {counts[:16]}"
    )
    return [x.cut(axis, start, count) for start, count in zip(accumulate([0, *counts]), counts, strict=False)]


@maps("Slice", sees_quantization=True)
def slice_of(
    x: Traced, starts: Traced, ends: Traced, axes: Traced | None = None, steps: Traced | None = None
) -> Traced:
    given, begins, stops, strides = starts.integers(x), [0] * x.rank, [_FARTHEST] * x.rank, [1] * x.rank
    along = axes.integers() if axes else range(len(given))
    # From a known start, the end is a length, and the first few rows of a long table need little room.
    limits = ends.integers(x if varies(*given) else None)
    rows = zip(along, given, limits, steps.integers() if steps else [1] * len(given), strict=True)
    for axis, start, stop, step in rows:
        # Unlike Python's, a backward slice that starts before the first element still takes that.
        if step < 0 and (varies(start) or start < -1):
            start = max(start, -x.shape[axis])
        bounded = (min(max(each, -_FARTHEST), _FARTHEST) for each in (start, stop, step))
        begins[x.axis(axis)], stops[axis], strides[axis] = bounded
    return x.apply("STRIDED_SLICE", begins, stops, strides)


@maps("Pad")
def pad(
    x: Traced,
    pads: Traced,
    fill: Traced | None = None,
    axes: Traced | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Traced:
    along, flat = list(map(x.axis, axes.integers() if axes else range(x.rank))), pads.integers()
    margins = dict(zip(along, zip(flat[: len(along)], flat[len(along) :], strict=True), strict=True))
    if mode == "constant":
        return x.pad(margins, fill.cast(x.dtype) if fill and fill.size else 0)
    # Zero comes first, so that a margin that varies may be zero in the same program.
    x = x.pad({axis: (min(0, before), min(0, after)) for axis, (before, after) in margins.items()})
    pairs = [[max(margin, 0) for margin in margins.get(axis, (0, 0))] for axis in range(x.rank)]
    within = (margin < size for pair, size in zip(pairs, x.shape, strict=True) for margin in pair)
    if mode == "reflect" and all(within):
        return x.apply("MIRROR_PAD", pairs, mode="REFLECT")
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            size = x.shape[axis]
            places = x.arange(before + size + after) - before
            if mode == "wrap":
                places = places.apply("FLOOR_MOD", size)
            elif mode == "reflect" and size > 1:
                places = size - 1 - abs(places.apply("FLOOR_MOD", 2 * size - 2) - (size - 1))
            x = x.take(places.clip(0, size - 1), axis)
    return x


@maps("DepthToSpace", sees_quantization=True)
def depth_to_space(x: Traced, *, blocksize: int = 1, mode: Literal["DCR", "CRD"] = "DCR") -> Traced:
    (batch, depth, height, width), block = x.shape, blocksize
    pixels = x.moveaxis(1, -1)
    if mode == "CRD":
        planes = pixels.reshape([batch, height, width, depth // block**2, block**2])
        pixels = planes.moveaxis(3, 4).reshape(pixels.shape)
    return pixels.apply("DEPTH_TO_SPACE", block_size=block).moveaxis(-1, 1)


@maps("SpaceToDepth", sees_quantization=True)
def space_to_depth(x: Traced, *, blocksize: int = 1, mode: Literal["DCR", "CRD"] = "DCR") -> Traced:
    pixels = x.moveaxis(1, -1).apply("SPACE_TO_DEPTH", block_size=blocksize)
    if mode == "CRD":
        pixels = (
            pixels.reshape([*pixels.shape[:3], blocksize**2, x.shape[1]]).moveaxis(3, 4).reshape(pixels.shape)
        )
    return pixels.moveaxis(-1, 1)


@maps("ReverseSequence")
def reverse_sequence(x: Traced, lengths: Traced, *, batch_axis: int = 1, time_axis: int = 0) -> Traced:
    return x.apply("REVERSE_SEQUENCE", lengths, seq_dim=time_axis, batch_dim=batch_axis)
