"""Pools. What atoll's own cannot do, such as dilation or a third axis, is done tap by tap."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from atoll.formats.onnx.mapping import Integers, maps
from atoll.formats.onnx.mappings import windows
from atoll.formats.onnx.mappings.windows import AutoPad, Slide
from atoll.formats.onnx.values import Traced

maps("GlobalAveragePool")(lambda x: _global(x, "MEAN"))
maps("GlobalMaxPool")(lambda x: _global(x, "REDUCE_MAX"))


def _global(x: Traced, operator: str) -> Traced:
    return x.moveaxis(1, -1).reduce(operator, range(1, x.rank - 1)).moveaxis(-1, 1)


def _native(x: Traced, found: list[Slide]) -> bool:
    inside = all(0 <= margin < each.taps for each in found for margin in each.margins)
    return len(found) <= 2 and x.dtype != np.float64 and inside and all(each.dilation == 1 for each in found)


def _pooled(operator: str, x: Traced, found: list[Slide]) -> Traced:
    rows, columns = found = windows.of_image(found)
    settings = {"filter_height": rows.taps, "filter_width": columns.taps, **windows.stride_attributes(found)}
    if rows.margins + columns.margins != (0,) * 4:
        settings["explicit_padding"] = rows.margins, columns.margins
    return windows.from_image(windows.as_image(x).apply(operator, like=x, **settings), x.rank)


def _sums(x: Traced, found: list[Slide]) -> Traced:
    for axis, slide in enumerate(found, 2):
        x = reduce(Traced.__add__, windows.taps_along(x, axis, slide))
    return x


def averaged(x: Traced, found: list[Slide], count_include_pad: bool) -> Traced:
    if count_include_pad:
        x = x.pad({axis: (each.before, each.after) for axis, each in enumerate(found, 2)})
        found = [each._replace(size=n, before=0, after=0) for each, n in zip(found, x.shape[2:], strict=True)]
    if _native(x, found):
        return _pooled("AVERAGE_POOL_2D", x, found)
    return _sums(x, found) / _sums(x.full([1, 1, *x.shape[2:]], 1), found)


@maps("AveragePool")
def average_pool(
    x: Traced,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Integers = (),
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    found = windows.slides(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return averaged(x, found, count_include_pad)


@maps("MaxPool", sees_quantization=True)
def max_pool(
    x: Traced,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Integers = (),
    kernel_shape: Integers = (),
    pads: Integers = (),
    storage_order: bool = False,
    strides: Integers = (),
    outputs: int = 1,
) -> list[Traced]:
    found = windows.slides(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if outputs == 1 and _native(x, found):
        return [_pooled("MAX_POOL_2D", x, found)]
    x, lowest = x.labelled(None), -math.inf if x.is_float else np.iinfo(x.dtype).min
    places = x.arange(x.size if outputs > 1 else 0, np.int64)
    if outputs > 1:
        order = [0, 1, *range(2, x.rank)[:: -1 if storage_order else 1]]
        places = places.reshape([x.shape[axis] for axis in order]).transpose(*order)
    for axis, slide in reversed(list(enumerate(found, 2))):
        x, *later = windows.taps_along(x, axis, slide, lowest)
        if outputs > 1:
            places, *candidates = windows.taps_along(places, axis, slide, -1)
        for tap, value in enumerate(later):
            if outputs > 1:
                places = ((value > x) | (places < 0)).choose(candidates[tap], places)
            x = x.at_least(value)
    return [x, places]


def _root(sums: Traced, p: int) -> Traced:
    return sums if p == 1 else sums.sqrt() if p == 2 else sums.apply("POW", sums.beside(1 / p))


@maps("LpPool")
def lp_pool(
    x: Traced,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Integers = (),
    kernel_shape: Integers = (),
    p: int = 2,
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    found = windows.slides(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return _root(_sums(abs(x).apply("POW", x.beside(p)), found), p)


@maps("GlobalLpPool")
def global_lp_pool(x: Traced, *, p: int = 2) -> Traced:
    return _root(_global(abs(x).apply("POW", x.beside(p)), "SUM"), p)
