"""Pools. What atoll's own cannot do, such as dilation or a third axis, is done tap by tap."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from atoll.formats.onnx.mapping import Integers, maps
from atoll.formats.onnx.mappings import windows
from atoll.formats.onnx.mappings.windows import AutoPad, Slide
from atoll.formats.onnx.values import Traced, stack, varies
from atoll.operators import require

maps("GlobalAveragePool")(lambda x: over_all(x, "MEAN"))
maps("GlobalMaxPool")(lambda x: over_all(x, "REDUCE_MAX"))


def over_all(x: Traced, operator: str) -> Traced:
    return x.moveaxis(1, -1).reduce(operator, range(1, x.rank - 1)).moveaxis(-1, 1)


def _native(x: Traced, found: list[Slide]) -> bool:
    inside = all(not varies(margin) and 0 <= margin < each.taps for each in found for margin in each.margins)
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
        require(  # The standard's cases count that part as padding, and ONNX Runtime does not.
            all(each.dilation == 1 or each.extra == 0 for each in found),
            "atoll does not have count_include_pad for a dilated window that ceil_mode lets overhang",
        )
        x = x.pad({axis: (each.before, each.after) for axis, each in enumerate(found, 2)})
        found = [each._replace(size=n, before=0, after=0) for each, n in zip(found, x.shape[2:], strict=True)]
    # atoll's own counts the real elements of each window by the whole size.
    counted = any(varies(each.size) and (varies(*each.margins) or any(each.margins)) for each in found)
    if _native(x, found) and not counted:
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
    return _root(over_all(abs(x).apply("POW", x.beside(p)), "SUM"), p)


@maps("MaxUnpool")
def max_unpool(
    x: Traced,
    places: Traced,
    shape: Traced | None = None,
    *,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    found = windows.slides(x.shape[2:], kernel_shape, "NOTSET", pads, strides, ())
    sizes = shape.integers() if shape else [*x.shape[:2], *(each.whole - sum(each.margins) for each in found)]
    flat = x.full([math.prod(sizes)], 0)
    return flat.apply("SCATTER_INTO", places.reshape([x.size, 1]), x.reshape([x.size])).reshape(sizes)


@maps("Col2Im")
def columns_to_image(
    x: Traced,
    image_shape: Traced,
    block_shape: Traced,
    *,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    """The windows of the padded image's own numbering say where each value is added."""
    found = windows.slides(image_shape.integers(), block_shape.integers(), "NOTSET", pads, strides, dilations)
    padded = [each.size + sum(each.margins) for each in found]
    places = x.arange(math.prod(padded)).reshape(padded)
    for done, slide in enumerate(found):
        bare = slide._replace(size=padded[done], before=0, after=0)
        places = stack(windows.taps_along(places, 2 * done, bare), done)
    columns = x.reshape([x.shape[0], -1, places.size])
    image = x.full([*columns.shape[:2], math.prod(padded)], 0)
    image = image.apply(
        "SCATTER_INTO", places.reshape([-1]).broadcast(columns.shape), columns, axis=2, combine="ADD"
    )
    spans = {axis: (each.before, each.size, 1) for axis, each in enumerate(found, 2)}
    return image.reshape([*columns.shape[:2], *padded]).cuts(spans)
