"""The fused float operators that ONNX Runtime's optimizers write."""

from __future__ import annotations

import numpy as np

from atoll.formats.onnx.mapping import MICROSOFT, Integers, maps
from atoll.formats.onnx.mappings.convolutions import convolution
from atoll.formats.onnx.mappings.normalizations import layer_normalization, rms_normalization
from atoll.formats.onnx.mappings.products import gemm, matmul
from atoll.formats.onnx.mappings.recurrent import Floats, activations_of
from atoll.formats.onnx.mappings.windows import AutoPad
from atoll.formats.onnx.values import Traced

maps("Gelu", domain=MICROSOFT)(lambda x: x.apply("GELU"))
maps("BiasGelu", domain=MICROSOFT)(lambda x, bias: (x + bias).apply("GELU"))
maps("BiasAdd", domain=MICROSOFT)(lambda x, bias, skip: x + bias + skip)


@maps("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Traced, bias: Traced | None = None) -> Traced:
    return (x + bias if bias else x).apply("GELU", approximate=True)


@maps("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Traced, *, alpha: float = 1.702) -> Traced:
    return x * (x if alpha == 1 else x * alpha).sigmoid()


def _activated(x: Traced, name: str, parameters: Floats) -> Traced:
    if name == "Clip":
        return x.apply("RELU6") if parameters == (0, 6) else x.clip(*parameters)
    return next(activations_of([name], parameters[:1], parameters[1:]))(x) if name else x


@maps("FusedConv", domain=MICROSOFT)
def fused_convolution(
    x: Traced,
    w: Traced,
    bias: Traced | None = None,
    skip: Traced | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Traced:
    y = convolution(
        x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    return _activated(y + skip if skip else y, activation, activation_params)


@maps("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Traced,
    b: Traced,
    c: Traced | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Traced:
    parameters = tuple(each for each in (activation_alpha, activation_beta) if each is not None)
    return _activated(
        gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB), activation, parameters
    )


@maps("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Traced,
    b: Traced,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Traced:
    def turned(x: Traced, batch: bool, matrix: bool) -> Traced:
        x = x.moveaxis(0, -2) if batch else x
        return x.moveaxis(-1, -2) if matrix and x.rank > 1 else x

    product = matmul(turned(a, transBatchA, transA), turned(b, transBatchB, transB))
    return product if alpha == 1 else product * alpha


@maps("SkipLayerNormalization", domain=MICROSOFT, types=(0, "float", "float", 0))
def skip_layer_normalization(
    x: Traced,
    skip: Traced,
    scale: Traced,
    shift: Traced | None = None,
    bias: Traced | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Traced]:
    total = x + skip + bias if bias else x + skip
    return [*layer_normalization(total, scale, shift, epsilon=epsilon), total]


@maps("SkipSimplifiedLayerNormalization", domain=MICROSOFT, types=(0, "float", "float", 0))
def skip_rms_normalization(
    x: Traced, skip: Traced, scale: Traced, bias: Traced | None = None, *, epsilon: float = 1e-12
) -> list[Traced]:
    total = x + skip + bias if bias else x + skip
    result, factor = rms_normalization(total, scale, epsilon=epsilon)
    return [result, factor.full(factor.shape, 0), factor, total]


@maps("EmbedLayerNormalization", domain=MICROSOFT, types=(2, "int32", 2))
def embed_and_normalize(
    ids: Traced,
    segment_ids: Traced | None = None,
    words: Traced | None = None,
    places: Traced | None = None,
    segments: Traced | None = None,
    scale: Traced | None = None,
    shift: Traced | None = None,
    mask: Traced | None = None,
    positions: Traced | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Traced]:
    if not (words and places and scale):
        raise ValueError("a table or the scale is missing")
    total = words.take(ids) + places.take(positions or ids.arange(ids.shape[1]))
    total = total + segments.take(segment_ids) if segments and segment_ids else total
    lengths = mask.equals(1).cast(np.int32).sum(1, keep=False) if mask else ids.full(ids.shape[:1], 0)
    return [layer_normalization(total, scale, shift, epsilon=epsilon)[0], lengths, total]
