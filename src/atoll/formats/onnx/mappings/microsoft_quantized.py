"""What ONNX Runtime's quantizers write beside the standard's operators.

Most are a float operator between quantize pairs, which a later pass turns into an integer one.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from atoll.formats.onnx.mapping import MICROSOFT, Integers, maps
from atoll.formats.onnx.mappings import pools, windows
from atoll.formats.onnx.mappings.indexing import from_start
from atoll.formats.onnx.mappings.microsoft import embed_and_normalize
from atoll.formats.onnx.mappings.normalizations import by_rows
from atoll.formats.onnx.mappings.products import gemm
from atoll.formats.onnx.mappings.quantized import dequantize, quantize, spread
from atoll.formats.onnx.mappings.windows import AutoPad
from atoll.formats.onnx.values import Traced, join
from atoll.graph import Quantization, Tensor
from atoll.operators import require


def _quantized(*names: str, like: int = 0) -> Callable[[Callable[..., Traced]], Callable[..., Traced]]:
    return maps(*names, domain=MICROSOFT, sees_quantization=True, types=(like,))


def _stored(y: Traced, scale: Traced | None, zero: Traced | None, like: Traced) -> Traced:
    if scale is None:
        raise ValueError("the output's scale is missing")
    return quantize(y, scale, zero, result=like.dtype)


def _binary(name: str, operator: str) -> None:
    @_quantized(name)
    def binary(
        a: Traced,
        a_scale: Traced,
        a_zero: Traced | None = None,
        b: Traced | None = None,
        b_scale: Traced | None = None,
        b_zero: Traced | None = None,
        scale: Traced | None = None,
        zero: Traced | None = None,
    ) -> Traced:
        other = b and b_scale and dequantize(b, b_scale, b_zero)
        return _stored(dequantize(a, a_scale, a_zero).apply(operator, other), scale, zero, a)


_binary("QLinearAdd", "ADD")
_binary("QLinearMul", "MUL")


@_quantized("QLinearSigmoid")
def sigmoid(
    x: Traced,
    x_scale: Traced,
    x_zero: Traced | None = None,
    scale: Traced | None = None,
    zero: Traced | None = None,
) -> Traced:
    return _stored(dequantize(x, x_scale, x_zero).sigmoid(), scale, zero, x)


@_quantized("QLinearLeakyRelu")
def leaky_relu(
    x: Traced,
    x_scale: Traced,
    x_zero: Traced | None = None,
    scale: Traced | None = None,
    zero: Traced | None = None,
    *,
    alpha: float = 0.01,
) -> Traced:
    return _stored(dequantize(x, x_scale, x_zero).apply("LEAKY_RELU", alpha=alpha), scale, zero, x)


@_quantized("QLinearSoftmax")
def softmax(
    x: Traced,
    x_scale: Traced,
    x_zero: Traced | None = None,
    scale: Traced | None = None,
    zero: Traced | None = None,
    *,
    axis: int = -1,
    opset: int = 13,
) -> Traced:
    real = by_rows(dequantize(x, x_scale, x_zero), axis, opset, lambda rows: rows.apply("SOFTMAX"))
    return _stored(real, scale, zero, x)


@_quantized("QLinearAveragePool", "QLinearGlobalAveragePool")
def average_pool(
    x: Traced,
    x_scale: Traced,
    x_zero: Traced | None = None,
    scale: Traced | None = None,
    zero: Traced | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    real = dequantize(x, x_scale, x_zero).moveaxis(-1 if channels_last else 1, 1)
    if kernel_shape:
        found = windows.slides(real.shape[2:], kernel_shape, auto_pad, pads, strides, (), ceil_mode)
        real = pools.averaged(real, found, count_include_pad)
    else:
        real = pools.over_all(real, "MEAN")
    return _stored(real.moveaxis(1, -1 if channels_last else 1), scale, zero, x)


@_quantized("QLinearConcat", like=1)
def concat(scale: Traced, zero: Traced, *triples: Traced, axis: int = 0) -> Traced:
    pieces = [dequantize(*triples[at : at + 3]) for at in range(0, len(triples), 3)]
    return _stored(join(pieces, axis), scale, zero, zero)


@_quantized("QLinearWhere", like=1)
def where(condition: Traced, *rest: Traced) -> Traced:
    *sides, scale, zero = rest
    return _stored(condition.choose(dequantize(*sides[:3]), dequantize(*sides[3:])), scale, zero, zero)


@maps("QGemm", domain=MICROSOFT, sees_quantization=True, types=((8, "float"),))
def quantized_gemm(
    a: Traced,
    a_scale: Traced,
    a_zero: Traced,
    b: Traced,
    b_scale: Traced,
    b_zero: Traced,
    c: Traced | None = None,
    scale: Traced | None = None,
    zero: Traced | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Traced:
    reals = dequantize(a, a_scale, a_zero), dequantize(b, b_scale * alpha, b_zero, axis=0 if transB else 1)
    bias = c and c.cast(np.float32) * (a_scale * b_scale * alpha)
    y = gemm(*reals, bias, transA=transA, transB=transB)
    return _stored(y, scale, zero, zero) if zero else y


def _unpacked(packed: Traced, bits: int) -> np.ndarray:
    """Along the last axis, from the low bits of each byte to its high ones."""
    require(packed.dtype == np.uint8 and bits in (2, 4, 8), f"atoll does not have weights of {bits} bits")
    fields = packed.array()[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return fields.reshape(*packed.shape[:-1], -1)


def in_blocks(
    x: Traced, values: np.ndarray, block: int, scales: np.ndarray, zeros: np.ndarray | int
) -> Traced:
    """A constant matrix with blocks along its rows."""
    quantization = Quantization.blockwise((1, block), scales, zeros)
    data = np.ascontiguousarray(values)
    return Traced(x.writer, Tensor(x.tensor.name, data.shape, data.dtype, quantization, data))


@maps("MatMulNBits", domain=MICROSOFT)
def block_matmul(
    x: Traced,
    packed: Traced,
    scales: Traced,
    zeros: Traced | None = None,
    groups: Traced | None = None,
    bias: Traced | None = None,
    *,
    K: int = 0,
    N: int = 0,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int = 0,
) -> Traced:
    """Accuracy level 4 asks for an input of int8. The lower ones only allow less than float32."""
    values, steps = _unpacked(packed, bits).reshape(N, -1)[:, :K], scales.array().reshape(N, -1)
    require(
        values.shape[1] == K and steps.shape[1] == -(-K // block_size), "its weights do not fit its sizes"
    )
    if zeros is None:
        offsets = np.full(steps.shape, 1 << (bits - 1), np.uint8)
    else:
        offsets = (zeros.array() if zeros.is_float else _unpacked(zeros, bits)).reshape(N, -1)[
            :, : steps.shape[1]
        ]
    if groups or offsets.dtype.kind == "f":
        blocks = groups.array()[:K] if groups else np.arange(K) // block_size
        weights = x.beside((values.astype(np.float32) - offsets[:, blocks]) * steps[:, blocks])
    else:
        weights = in_blocks(packed, values, block_size, steps, offsets)
    integers = accuracy_level == 4 and weights.tensor.quantized and K % block_size == 0
    return x.apply(
        "FULLY_CONNECTED",
        weights,
        bias,
        keep_num_dims=True,
        weights_only=not integers,
        blockwise_input=integers,
    )


@maps("GatherBlockQuantized", domain=MICROSOFT, types=(2,))
def gather_blocks(
    table: Traced,
    indices: Traced,
    scales: Traced,
    zeros: Traced | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    source_type: str = "",
) -> Traced:
    """A uint8 table is packed along its last axis, and its zero point is in the middle of its range."""
    offsets = zeros or table.beside(1 << (bits - 1) if source_type == "uint8" else 0)
    if source_type == "uint8":
        table = table.beside(_unpacked(table, bits))
        offsets = table.beside(_unpacked(zeros, bits)[..., : scales.shape[-1]]) if zeros else offsets
    indices = from_start(indices, table.shape[gather_axis])
    if table.rank == 2 and (table.axis(gather_axis), table.axis(quantize_axis)) == (0, 1):
        rows = in_blocks(table, table.array(), block_size, scales.array(), offsets.array())
        return indices.apply("EMBEDDING_LOOKUP", rows, like=np.float32)
    zero, scale = (spread(each, table, quantize_axis, block_size) for each in (offsets, scales))
    return ((table.cast(np.float32) - zero.cast(np.float32)) * scale).take(indices, gather_axis)


@maps("QEmbedLayerNormalization", domain=MICROSOFT, types=("float", "int32"))
def embed_bytes_and_normalize(
    ids: Traced, segment_ids: Traced | None = None, *rest: Traced | None, epsilon: float = 1e-12
) -> list[Traced]:
    """The rest are three tables, a scale and a shift; a mask; and those five's scales and zero points."""
    stored, mask, scales, zeros = rest[:5], rest[5:6], rest[6:11], rest[11:]
    require(len(zeros) == 5, "a scale or a zero point is missing")
    real = [
        x and scale and dequantize(x, scale, zero)
        for x, scale, zero in zip(stored, scales, zeros, strict=True)
    ]
    return embed_and_normalize(ids, segment_ids, *real, *mask, epsilon=epsilon)[:2]
