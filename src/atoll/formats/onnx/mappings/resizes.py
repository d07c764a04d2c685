"""Resizing. The usual forms are atoll's own operators, and the rest gather and blend along each axis."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from atoll.formats.onnx.mapping import Integers, maps
from atoll.formats.onnx.mappings import windows
from atoll.formats.onnx.values import Traced, varies
from atoll.operators import require

_FINEST = 1024  # The largest denominator of a scale that serves a size that varies.

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Placement = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


class Stretch(NamedTuple):
    """One axis that is resized."""

    size: int
    outputs: int
    given: float | None  # The scale, unless it is just the ratio of the two.
    start: float = 0.0
    end: float = 1.0
    ratio: float | None = None  # That ratio, where it is known whatever the sizes are.

    @property
    def scale(self) -> float:
        return self.given or self.ratio or self.outputs / self.size

    def positions(self, x: Traced, placement: Placement) -> Traced:
        """Where each output lies in the input."""
        at, last = x.arange(self.outputs, np.float32), self.size - 1
        if placement == "tf_crop_and_resize":
            if self.outputs <= 1:
                return at + (self.start + self.end) * last / 2
            return at * ((self.end - self.start) * last) / (self.outputs - 1) + self.start * last
        if placement == "align_corners":
            return at * last / at.beside(self.outputs - 1).at_least(1)
        size, outputs = at.beside(self.size), at.beside(self.outputs)
        scale = self.given or self.ratio or outputs / size
        if placement == "asymmetric" or (placement == "pytorch_half_pixel" and self.outputs <= 1):
            return at / scale
        shift = (size - outputs / scale) / 2 if placement == "half_pixel_symmetric" else 0
        return (at + 0.5) / scale + (0 if placement == "tf_half_pixel_for_nn" else shift - 0.5)


def _scaled(size: int, scale: float, start: float = 0.0, end: float = 1.0) -> Stretch:
    require(0 < scale < 2**31, f"cannot resize by {scale}")
    if scale.is_integer():
        return Stretch(size, size * int(scale), None, start, end, scale)
    above, below = Fraction(scale).limit_denominator(_FINEST).as_integer_ratio()
    simple = 0 < above <= 16 and scale * below >= above and np.float32(above / below) == scale
    if simple and varies(size):
        return Stretch(size, size * above // below, scale, start, end)
    outputs = int(np.float32(int(size)) * np.float32(scale))
    exact = outputs and np.float32(outputs / size) == np.float32(scale)
    return Stretch(size, outputs, None if exact else scale, start, end)


@maps("Upsample")
def upsample(
    x: Traced, scales: Traced, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Traced:
    return resize(x, scales, mode="nearest" if mode == "nearest" else "linear", version=10)


@maps("Resize", sees_quantization=True)
def resize(
    x: Traced,
    roi: Traced | None = None,
    scales: Traced | None = None,
    sizes: Traced | None = None,
    *,
    antialias: bool = False,
    axes: Integers = (),
    coordinate_transformation_mode: Placement = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    version: int = 19,
) -> Traced:
    placement, along = coordinate_transformation_mode, list(map(x.axis, axes or range(x.rank)))
    if version < 11:
        scales, placement, nearest_mode = roi, "asymmetric", "floor"
    crops = placement == "tf_crop_and_resize"
    ends = roi.array().reshape(2, -1).T.tolist() if crops and roi else [(0.0, 1.0)] * len(along)
    old = [x.shape[axis] for axis in along]
    if sizes and not sizes.empty:
        found = [Stretch(n, m, None, *end) for n, m, end in zip(old, sizes.integers(), ends, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            ratio = (min if keep_aspect_ratio_policy == "not_larger" else max)(each.scale for each in found)
            found = [each._replace(outputs=int(ratio * each.size + 0.5), given=ratio) for each in found]
    else:
        require(scales, "it needs scales or sizes")
        ratios = scales.array().astype(float).ravel().tolist() if scales else []
        found = [_scaled(n, ratio, *end) for n, ratio, end in zip(old, ratios, ends, strict=True)]
    stretches = {a: s for a, s in zip(along, found, strict=True) if s[:5] != (s.size, s.size, None, 0, 1)}
    if not stretches:
        return x
    smooths = antialias and mode != "nearest" and any(each.scale < 1 for each in stretches.values())
    if not smooths and (native := _native(x, stretches, mode, placement, nearest_mode, version)):
        return native

    y = x.labelled(None)
    y = y if y.is_float or mode == "nearest" else y.cast(np.float32)
    for axis, stretch in sorted(stretches.items(), reverse=True):  # The last pass then reads whole rows.
        at = stretch.positions(x, placement)
        if mode == "nearest":
            rounding: Rounding = "ceil" if version < 11 and stretch.scale < 1 else nearest_mode
            y = y.take(_rounded(at, rounding).cast(np.int32).clip(0, stretch.size - 1), axis)
        else:
            width = 1 / min(stretch.scale, 1) if antialias else 1
            y = _blended(y, axis, at, width, cubic_coeff_a if mode == "cubic" else None, exclude_outside)
        if crops:
            y = ((at < 0) | (at > stretch.size - 1)).along(axis, x.rank).choose(extrapolation_value, y)
    return y if y.dtype == x.dtype or not (antialias or mode == "cubic") else y.apply("ROUND")


def _native(
    x: Traced,
    stretches: dict[int, Stretch],
    mode: Mode,
    placement: Placement,
    rounding: Rounding,
    version: int,
) -> Traced | None:
    last = x.rank == 4 and 1 in stretches and stretches.keys() <= {1, 2}  # Its channels are last already.
    if x.rank not in (3, 4) or (not last and min(stretches) < 2):
        return None
    if any(each.given or each.outputs == 0 or each.size == 0 for each in stretches.values()):
        return None
    varying = [each for each in stretches.values() if varies(each.size, each.outputs)]
    if varying and (placement == "align_corners" or not all(map(_always_whole, varying))):
        return None
    centred = placement in ("half_pixel", "half_pixel_symmetric") or (
        placement == "pytorch_half_pixel" and all(each.outputs != 1 for each in stretches.values())
    )
    if mode == "nearest":
        # atoll's own operator rounds positions differently, which whole scales do not show.
        floors = placement == "asymmetric" and rounding == "floor"
        repeats = all(each.outputs % each.size == 0 for each in stretches.values())
        if not (repeats and (floors or (centred and rounding.startswith("round")))):
            return None
        operator, centred = "RESIZE_NEAREST_NEIGHBOR", True
    elif (
        mode == "linear"
        and x.dtype == np.float32
        and (centred or placement in ("align_corners", "asymmetric"))
    ):
        operator = "RESIZE_BILINEAR"
    else:
        return None
    shape = [stretches[axis].outputs if axis in stretches else size for axis, size in enumerate(x.shape)]
    image, size = (x, shape[1:3]) if last else (windows.as_image(x), [1, *shape[2:]][-2:])
    y = image.apply(operator, size, align_corners=placement == "align_corners", half_pixel_centers=centred)
    return y if last else windows.from_image(y, x.rank)


def _always_whole(stretch: Stretch) -> bool:
    """A factor that is whole only at some sizes would give the others a program each."""
    return bool(stretch.ratio) or any(stretch.outputs == stretch.size * factor for factor in range(1, 33))


def _rounded(at: Traced, rounding: Rounding) -> Traced:
    if rounding.startswith("round"):
        return (at + 0.5).floor() if rounding == "round_prefer_ceil" else (at - 0.5).apply("CEIL")
    return at.apply(rounding.upper())


def kernel(distance: Traced, cubic: float | None) -> Traced:
    """The weight of a tap: a triangle, or Keys's cubic with this coefficient."""
    d = abs(distance)
    if cubic is None:
        return (1 - d).at_least(0)
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
    return (d <= 1).choose(near, (d < 2).choose(far, 0))


def _blended(
    x: Traced, axis: int, at: Traced, width: float, cubic: float | None, inside_only: bool
) -> Traced:
    reach, last = math.ceil(width * (1 if cubic is None else 2)), x.shape[axis] - 1
    require(reach <= 2048, "it shrinks too far to smooth")
    taps = [at.floor() + offset for offset in range(1 - reach, reach + 1)]
    weights = [kernel((tap - at) / width, cubic) for tap in taps]
    if inside_only:
        weights = [((tap < 0) | (tap > last)).choose(0, w) for tap, w in zip(taps, weights, strict=True)]
    if inside_only or width != 1:
        total = reduce(Traced.__add__, weights)
        weights = [weight / total for weight in weights]
    terms = (
        x.take(tap.cast(np.int32).clip(0, last), axis) * weight.cast(x.dtype).along(axis, x.rank)
        for tap, weight in zip(taps, weights, strict=True)
    )
    return reduce(Traced.__add__, terms)
