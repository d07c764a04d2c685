"""Convolutions. Each is atoll's channels-last one between two transposes, which a later pass cancels."""

from __future__ import annotations

import functools
from typing import Literal

import numpy as np

from atoll.formats.onnx.mapping import Integers, maps
from atoll.formats.onnx.mappings import windows
from atoll.formats.onnx.mappings.windows import AutoPad, Slide
from atoll.formats.onnx.values import Traced, join, varies
from atoll.graph import Quantization, Tensor
from atoll.operators import require


def convolve(
    x: Traced,
    w: Traced,
    bias: Traced | None,
    found: list[Slide],
    group: int,
    like: Tensor | None = None,
    scales: Quantization | None = None,
) -> Traced:
    """Quantized weights come plain, with their `scales`, whose axis depends on the operator."""
    require(3 <= x.rank == w.rank <= 5, f"{x.tensor} and {w.tensor} must both have 1, 2 or 3 spatial axes")
    require(x.shape[1] == w.shape[1] * group, f"the filter {w.tensor} does not fit {x.tensor}")
    if x.rank == 5 and group > 1:
        return _frame_by_frame(x, w, bias, found, group)
    image, filters, found = windows.as_image(x), windows.as_image(w), windows.of_image(found)
    settings = windows.stride_attributes(found)
    settings |= {f"dilation_{n}_factor": each.dilation for n, each in zip("whd", found[::-1], strict=False)}
    padded = any(varies(*slide.margins) or any(slide.margins) for slide in found)
    # Where the stride is 1, whether the padding is SAME does not depend on the size.
    settings["padding"] = "SAME" if padded and all(slide == slide.same() for slide in found) else "VALID"
    if settings["padding"] == "VALID":
        image = image.pad({axis: slide.margins for axis, slide in enumerate(found, 1)})

    if x.rank == 5:
        return x.writer("CONV_3D", image, filters.moveaxis(0, -1), bias, like=x, **settings).moveaxis(-1, 1)
    operator, axis = ("DEPTHWISE_CONV_2D", 3) if group > 1 and w.shape[1] == 1 else ("CONV_2D", 0)
    filters = filters.transpose(3, 1, 2, 0) if axis else filters
    if scales is not None:
        filters = filters.labelled(Quantization(scales.scales, scales.zero_points, axis * scales.per_channel))
    return windows.from_image(x.writer(operator, image, filters, bias, like=like or x, **settings), x.rank)


def _frame_by_frame(x: Traced, w: Traced, bias: Traced | None, found: list[Slide], group: int) -> Traced:
    """Only images are convolved in groups. So the frames become a batch, once for each tap across them."""
    parts = []
    for tap, frames in enumerate(windows.taps_along(x.moveaxis(2, 1), 1, found[0])):
        images = frames.reshape([x.shape[0] * found[0].outputs, *frames.shape[2:]])
        parts.append(convolve(images, w.pick(2, tap), None if tap else bias, found[1:], group))
    total = functools.reduce(Traced.__add__, parts)
    return total.reshape([x.shape[0], found[0].outputs, *total.shape[1:]]).moveaxis(1, 2)


@maps("Conv")
def convolution(
    x: Traced,
    w: Traced,
    bias: Traced | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    found = windows.slides(x.shape[2:], w.shape[2:], auto_pad, pads, strides, dilations)
    return convolve(x, w, bias, found, group)


@maps("ConvTranspose")
def transposed_convolution(
    x: Traced,
    w: Traced,
    bias: Traced | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    output_padding: Integers = (),
    output_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    # Here `before` and `after` are cropped from the whole result, and `extra` is added to its end.
    found = windows.slides(
        x.shape[2:], w.shape[2:], "NOTSET", pads * (auto_pad != "VALID"), strides, dilations
    )
    found = [
        each._replace(extra=n) for each, n in zip(found, output_padding or [0] * len(found), strict=True)
    ]
    if output_shape or auto_pad.startswith("SAME"):
        for axis, slide in enumerate(found):
            wanted = output_shape[axis - len(found)] if output_shape else slide.size * slide.stride
            total = slide.whole + slide.extra - wanted
            before = max(total, 0) // 2 if auto_pad == "SAME_UPPER" else (max(total, 0) + 1) // 2
            found[axis] = slide._replace(before=before, after=total - before)
    plain = group == 1 and all(each.dilation == 1 and each.extra < each.stride for each in found)
    if plain and any(each.stride > 1 for each in found) and min(each.after for each in found) >= 0:
        return _scattered(x, w, bias, windows.of_image(found))

    # Otherwise it is a convolution, by the mirrored filter, of the input with zeros between its elements.
    for axis, slide in enumerate(found, 2):
        if slide.stride > 1:
            shape = [*x.shape[:axis], slide.size * slide.stride, *x.shape[axis + 1 :]]
            x = x.unsqueeze(axis + 1).pad({axis + 1: (0, slide.stride - 1)}).reshape(shape)
    inputs, outputs, *taps = w.shape
    w = w.reshape([group, inputs // group, outputs, *taps]).moveaxis(1, 2)
    w = w.reshape([group * outputs, inputs // group, *taps]).flip(*range(2, x.rank))
    spread = [
        Slide(size, s.taps, 1, s.dilation, s.span - 1 - s.before, s.span - s.stride - s.after + s.extra)
        for size, s in zip(x.shape[2:], found, strict=True)
    ]
    return convolve(x, w, bias, spread, group)


def _scattered(x: Traced, w: Traced, bias: Traced | None, found: list[Slide]) -> Traced:
    sizes = [each.whole + each.extra - each.before - each.after for each in found]
    same = all(
        each.before + each.after - each.extra == each.span - each.stride
        and each.before == (each.span - each.stride) // 2
        for each in found
    )
    made = sizes if same else [each.whole + each.extra for each in found]
    volume = x.rank == 5
    filters = w.transpose(2, 3, 4, 1, 0) if volume else windows.as_image(w.moveaxis(0, 1))
    inputs = [x.shape[0], *made, w.shape[1]], filters, windows.as_image(x), bias
    settings = {"padding": "SAME" if same else "VALID", **windows.stride_attributes(found)}
    y = x.writer("CONV_3D_TRANSPOSE" if volume else "TRANSPOSE_CONV", *inputs, like=np.float32, **settings)
    if not same:
        y = y.cuts({axis: (each.before, sizes[axis - 1], 1) for axis, each in enumerate(found, 1)})
    return windows.from_image(y, x.rank)


@maps("CausalConvWithState")
def causal_convolution(
    x: Traced,
    w: Traced,
    bias: Traced | None = None,
    past: Traced | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> list[Traced]:
    history = (w.shape[2] - 1) * dilation
    whole = join([past, x], 2) if past else x.pad({2: (history, 0)})
    y = x if x.empty else convolution(whole, w, bias, dilations=(dilation,), group=x.shape[1])
    return [y if activation == "none" else y * y.sigmoid(), whole.cut(2, x.shape[2], history)]
