"""Quantizing, and the operators on quantized values. Constant scales become the tensors' quantization."""

from __future__ import annotations

import math

import numpy as np

from atoll.formats.onnx.mapping import FLOAT32, MICROSOFT, Integers, maps
from atoll.formats.onnx.mappings import windows
from atoll.formats.onnx.mappings.convolutions import convolve
from atoll.formats.onnx.mappings.windows import AutoPad
from atoll.formats.onnx.values import Traced
from atoll.graph import Quantization, Tensor
from atoll.operators import require

_NARROW = {"int4": (-8, 7), "uint4": (0, 15)}


def quantization(scale: Traced, zero: Traced | None, axis: int = 0) -> Quantization:
    scales, zeros = np.broadcast_arrays(scale.array().ravel(), zero.array().ravel() if zero else 0)
    require(scale.dtype.kind == "f", f"the scale {scale.tensor} must hold floats")
    require(zeros.dtype.kind in "iu", "a zero point must be an integer")
    return Quantization(tuple(scales.tolist()), tuple(zeros.tolist()), axis if len(scales) > 1 else 0)


def _is_label(scale: Traced, zero: Traced | None, block_size: int) -> bool:
    """Whether a tensor's quantization can say it."""
    known = scale.data is not None and (zero is None or zero.data is not None)
    return known and not block_size and scale.rank <= 1 and bool((scale.array() >= np.finfo("f4").tiny).all())


def spread(parameter: Traced, x: Traced, axis: int, block_size: int = 0) -> Traced:
    """A scale or zero point, as it broadcasts over `x`."""
    parameter = parameter.labelled(None)
    if parameter.size == 1:
        return parameter.single()
    if not block_size:
        return parameter.along(axis, x.rank)
    axis, shape = x.axis(axis), list(parameter.shape)
    blocks = parameter.unsqueeze(axis + 1).broadcast([*shape[: axis + 1], block_size, *shape[axis + 1 :]])
    shape[axis] *= block_size
    return blocks.reshape(shape).cut(axis, 0, x.shape[axis])


def stored_as(x: Traced, dtype: np.dtype, scale: Traced, zero: Traced | None, axis: int = 0) -> Tensor:
    return Tensor(x.tensor.name, (), dtype, quantization(scale, zero, axis))


@maps("QuantizeLinear")
@maps("QuantizeLinear", domain=MICROSOFT, types=((2, "uint8"),))
def quantize(
    x: Traced,
    scale: Traced,
    zero: Traced | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    precision: int = 0,
    saturate: int = 1,
    result: np.dtype = FLOAT32,
    result_type: str = "",
) -> Traced:
    x, scale = x.cast(np.float32), scale.cast(np.float32)
    if (
        _is_label(scale, zero, block_size)
        and scale.size == 1
        and result_type not in _NARROW
        and x.data is None
    ):
        return x.writer("QUANTIZE", x, like=stored_as(x, result, scale, zero))
    steps = (x / spread(scale, x, axis, block_size)).apply("ROUND")
    steps = steps + spread(zero, x, axis, block_size).cast(np.float32) if zero else steps
    return (steps.clip(*_NARROW[result_type]) if result_type in _NARROW else steps).cast(result)


@maps("DequantizeLinear", sees_quantization=True)
@maps("DequantizeLinear", domain=MICROSOFT, sees_quantization=True, types=(1,))
def dequantize(
    x: Traced, scale: Traced, zero: Traced | None = None, *, axis: int = 1, block_size: int = 0
) -> Traced:
    require(x.dtype.kind in "iu", f"{x.tensor} must hold integers")
    if _is_label(scale, zero, block_size) and (scale.size == 1 or x.data is not None):
        label = quantization(scale, zero, x.axis(axis) if scale.size > 1 else 0)
        return x.labelled(label).apply("DEQUANTIZE", like=np.float32, paired=True)
    known = all(each.data is not None for each in (x, scale, zero) if each)
    if (
        block_size > 0
        and known
        and x.dtype.itemsize == 1
        and scale.rank == x.rank
        and np.isfinite(scale.array()).all()
    ):
        block = tuple(block_size if each == x.axis(axis) else 1 for each in range(x.rank))
        require(not zero or zero.shape == scale.shape, "its scales and zero points must have one shape")
        label = Quantization.blockwise(block, scale.array(), zero.array() if zero else 0)
        return x.labelled(label).apply("DEQUANTIZE", like=np.float32)
    steps = x.labelled(None).cast(np.int32)
    steps = steps - spread(zero, x, axis, block_size).cast(np.int32) if zero else steps
    return steps.cast(np.float32) * spread(scale, x, axis, block_size).cast(np.float32)


@maps("DynamicQuantizeLinear")
def quantize_dynamically(x: Traced) -> list[Traced]:
    low = x.reduce("REDUCE_MIN", range(x.rank), keep=False).at_most(0)
    high = x.reduce("REDUCE_MAX", range(x.rank), keep=False).at_least(0)
    scale = high.equals(low).choose(1, (high - low) / 255)
    zero = (-low / scale).clip(0, 255).apply("ROUND")
    return [((x / scale).apply("ROUND") + zero).cast(np.uint8), scale, zero.cast(np.uint8)]


def signed(w: Traced, zero: Traced | None) -> tuple[Traced, Traced | None]:
    """uint8 weights as the int8 ones that mean the same."""
    w = w.labelled(None)
    if w.dtype != np.uint8:
        return w, zero
    zero = zero.labelled(None) if zero else w.beside(0)
    return (w.cast(np.int32) - 128).cast(np.int8), (zero.cast(np.int32) - 128).cast(np.int8)


def shares_zero(zero: Traced | None) -> bool:
    return zero is None or len(set(zero.array().ravel().tolist())) == 1


@maps("QLinearConv", sees_quantization=True)
def quantized_convolution(
    x: Traced,
    x_scale: Traced,
    x_zero: Traced,
    w: Traced,
    w_scale: Traced,
    w_zero: Traced,
    y_scale: Traced,
    y_zero: Traced,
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
    if x.rank == 5 or not shares_zero(w_zero) or x.dtype != y_zero.dtype:
        offsets = dequantize(bias, x_scale * w_scale, axis=0) if bias else None
        reals = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, axis=0)
        return quantize(convolve(*reals, offsets, found, group), y_scale, y_zero, result=y_zero.dtype)
    weights, zero = signed(w, w_zero)
    x, result = x.labelled(quantization(x_scale, x_zero)), stored_as(x, x.dtype, y_scale, y_zero)
    return convolve(x, weights, bias, found, group, result, quantization(w_scale, zero))


@maps("QLinearMatMul", sees_quantization=True)
def quantized_matmul(
    a: Traced,
    a_scale: Traced,
    a_zero: Traced,
    b: Traced,
    b_scale: Traced,
    b_zero: Traced,
    y_scale: Traced,
    y_zero: Traced,
) -> Traced:
    simple = a_scale.size == 1 and math.prod(b_scale.shape[:-1]) == 1
    if min(a.rank, b.rank) < 2 or not simple or not shares_zero(b_zero) or a.dtype != y_zero.dtype:
        sums = integer_matmul(a.labelled(None), b.labelled(None), a_zero, b_zero).cast(np.float32)
        return quantize(sums * (_by_row(a_scale) * b_scale), y_scale, y_zero, result=y_zero.dtype)
    weights, zero = signed(b, b_zero) if b.dtype != a.dtype or b.data is not None else (b, b_zero)
    operands = (
        a.labelled(quantization(a_scale, a_zero)),
        weights.labelled(quantization(b_scale, zero, b.rank - 1)),
    )
    return a.writer("BATCH_MATMUL", *operands, like=stored_as(a, a.dtype, y_scale, y_zero))


def _by_row(parameter: Traced) -> Traced:
    return (
        parameter.single()
        if parameter.size == 1
        else parameter.unsqueeze(1)
        if parameter.rank == 1
        else parameter
    )


@maps("MatMulInteger")
def integer_matmul(
    a: Traced, b: Traced, a_zero: Traced | None = None, b_zero: Traced | None = None
) -> Traced:
    if b.rank == 1:
        return integer_matmul(a, b.unsqueeze(1), a_zero, b_zero).squeeze(-1)
    if a.rank == 1:
        return integer_matmul(a.unsqueeze(0), b, a_zero, b_zero).squeeze(-2)
    b, b_zero = signed(b, b_zero) if b.dtype != a.dtype or b.data is not None else (b, b_zero)
    (rows, a_rest), (columns, b_rest) = _centred(a, a_zero), _centred(b, b_zero)
    sums = rows.apply("BATCH_MATMUL", columns, like=np.int32)
    if a_rest:
        sums -= _by_row(a_rest) * (b.cast(np.int32) - columns.tensor.zero_point).sum(-2)
    if b_rest:
        steps = a.cast(np.int32) - (_by_row(a_rest) if a_rest else rows.tensor.zero_point)
        sums -= steps.sum(-1) * b_rest
    return sums


def _centred(x: Traced, zero: Traced | None) -> tuple[Traced, Traced | None]:
    """As a kernel takes it, and the zero point that is left for its sums to be corrected by."""
    if zero is None or (zero.data is not None and shares_zero(zero)):
        return x.labelled(Quantization.single(1, zero.array().flat[0] if zero else 0)), None
    return x.labelled(Quantization.single(1)), zero.cast(np.int32)


@maps("ConvInteger")
def integer_convolution(
    x: Traced,
    w: Traced,
    x_zero: Traced | None = None,
    w_zero: Traced | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    found = windows.slides(x.shape[2:], w.shape[2:], auto_pad, pads, strides, dilations)
    x = x.pad({axis: slide.margins for axis, slide in enumerate(found, 2)}, x_zero or 0)
    found = [slide._replace(before=0, after=0) for slide in found]
    w, w_zero = signed(w, w_zero)
    (image, x_rest), (filters, w_rest) = _centred(x, x_zero), _centred(w, w_zero)

    def sums_with(w: Traced, zero: int) -> Traced:
        result = Tensor(x.tensor.name, (), np.dtype(np.int32))
        sums = convolve(image, w, None, found, group, result, Quantization.single(1, zero))
        totals = (w.cast(np.int32) - zero).sum(*range(1, w.rank), keep=False).along(1, x.rank)
        return sums - x_rest.single() * totals if x_rest else sums

    sums = sums_with(w, filters.tensor.zero_point)
    return sums - w_rest.along(1, x.rank) * sums_with(w.full(w.shape, 1), 0) if w_rest else sums


@maps("MatMulIntegerToFloat", domain=MICROSOFT, types=(2,))
def scaled_matmul(
    a: Traced,
    b: Traced,
    a_scale: Traced,
    b_scale: Traced,
    a_zero: Traced | None = None,
    b_zero: Traced | None = None,
    bias: Traced | None = None,
) -> Traced:
    product = integer_matmul(a, b, a_zero, b_zero).cast(np.float32) * (a_scale * b_scale)
    return product + bias if bias else product


@maps("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    a: Traced, b: Traced, b_scale: Traced, b_zero: Traced | None = None, bias: Traced | None = None
) -> Traced:
    steps, scale, zero = quantize_dynamically(a)
    return scaled_matmul(steps, b, scale, b_scale, zero, b_zero, bias)
