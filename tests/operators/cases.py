"""Nodes that LiteRT runs too: every operator, with weight on what the NNAPI vectors leave out."""

import numpy as np

from tests.operators.harness import BOOL, C64, F16, F32, I32, I64, Form, case, constant, fed, fixed, given

I8, U8, I16 = Form("int8", 0.05, -3), Form("uint8", 0.04, 121), Form("int16", 0.0002)
QUANTIZED = (I8, U8, I16)
RELU6 = {"fused_activation_function": "RELU6"}


def wider(form, times):
    return form._replace(scale=form.scale * times) if form.scale else form


def elementwise():
    for form in (F32, I32, I64, *QUANTIZED):
        for name in ("ADD", "SUB", "MUL"):
            yield case(name, fed((2, 1, 19), form), fed((3, 1), wider(form, 1.3)), out=wider(form, 2.7))
            yield case(name, fed((37,), form), fixed((), form), **RELU6)
        for name in ("MAXIMUM", "MINIMUM"):
            yield case(name, fed((2, 1, 3, 1, 5), form), fed((4, 5), form))
    for form in (F32, I32, I64, I8, U8):
        for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
            yield case(name, fed((9, 5), form, 0, 4), fed((5,), form, 0, 4), out=BOOL)
    for form in (F32, I32):
        for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
            yield case(name, fed((7, 4), form), given([3, -2, 7, -5], form))
            yield case(name, fed((7, 4), form), constant(3, form))
        yield case("POW", fed((3, 7), form, 1, 4), fed((7,), form, 0, 4))
        yield case("ADD_N", *(fed((2, 11), form) for _ in range(4)))
        yield case("SQUARED_DIFFERENCE", fed((4, 6), form), fed((6,), form))
        for name in ("NEG", "ABS", "SIGN"):
            yield case(name, given([-7, 0, 2, 5, -1], form))
    yield case("DIV", fed((40,), U8), fed((40,), U8, 130, 255), out=wider(U8, 3))
    yield case("SQUARED_DIFFERENCE", fed((99,), I8), fed((99,), I8), out=Form("int8", 0.4, -128))
    yield case("MUL", fed((5,), C64), fed((5,), C64))
    yield case("ATAN2", fed((21,)), fed((21,)))
    for form in (I32, Form("uint8"), Form("int16"), Form("uint32")):
        yield case("BITWISE_XOR", fed((3, 5), form), fed((5,), form))
        yield case("RIGHT_SHIFT", fed((3, 5), form), given([0, 1, 3, 7, 40], form))
    for name in ("LOGICAL_AND", "LOGICAL_OR", "EQUAL"):
        yield case(name, fed((6, 4), BOOL), fed((4,), BOOL))
    yield case("LOGICAL_NOT", fed((9,), BOOL))
    for form in (F32, I32, I64, I8, I16):
        yield case("SELECT_V2", fed((3, 1), BOOL), fed((1, 7), form), fed((), form), out=form)
        yield case("SELECT", given([True, False, True]), fed((3, 3), form), fed((3, 3), form), out=form)

    for name in "SQUARE FLOOR CEIL EXP SIN COS ELU GELU HARD_SWISH LOGISTIC TANH".split():  # noqa: SIM905
        yield case(name, fed((67,), F32, -9, 9))
    yield case("GELU", fed((67,)), approximate=True)
    yield case("ROUND", given([0.5, 1.5, 2.5, -0.5, -1.5, 3.2, -7.8]))
    yield case("FAKE_QUANT", fed((99,)), min=-1.03, max=2.2, num_bits=6)
    for name in ("SQRT", "RSQRT", "LOG"):
        yield case(name, fed((33,), F32, 0.01, 50))
        yield case(name, fed((200,), I8, 0, 127), out=Form("int8", 0.02, -20))
    for form in (F32, *QUANTIZED):
        for name in ("RELU", "RELU6"):
            yield case(name, fed((300,), form), out=wider(form, 0.8))
        yield case("LEAKY_RELU", fed((300,), form), alpha=0.1, out=wider(form, 0.8))
    for form in (F32, I8, U8):
        for name in ("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "GELU"):
            yield case(name, fed((300,), form))
        yield case("PRELU", fed((1, 4, 5, 6), form), fixed((1, 1, 6), wider(form, 0.1)))
    for name in ("ABS", "EXP", "ELU"):
        yield case(name, fed((300,), I8))
    yield case("ABS", fed((300,), I16))
    yield case("LOGISTIC", fed((300,), I8), out=Form("int8", 1 / 256, -128))
    yield case("TANH", fed((300,), U8), out=Form("uint8", 1 / 128, 128))


def conversions():
    for form in QUANTIZED:
        yield case("QUANTIZE", fed((99,), F32, -8, 8), out=form)
        yield case("DEQUANTIZE", fed((99,), form), out=F32)
    for source, target in (
        (I8, U8),
        (U8, I8),
        (I8, wider(I8, 0.7)),
        (I8, I16),
        (I16, I8),
        (I16, wider(I16, 3)),
    ):
        yield case("QUANTIZE", fed((300,), source), out=target)
    yield case("QUANTIZE", fed((50,), I16), out=Form("int32", 0.00001))
    yield case("QUANTIZE", fed((50,), Form("int32", 0.07)), out=I8)
    channels = Form("int8", (0.1, 0.02, 0.5), 4, 1)
    yield case("QUANTIZE", fed((2, 3, 5)), out=channels)
    yield case("DEQUANTIZE", fed((2, 3, 5), channels), out=F32)
    yield case("DEQUANTIZE", fixed((2, 3, 5), channels), out=F32)
    yield case("DEQUANTIZE", fixed((3, 5), Form("int8", 0.3, storage="int4"), -8, 7), out=F32)
    yield case("DEQUANTIZE", fed((21,), F16), out=F32)
    forms = (F32, F16, I32, I64, BOOL, U8, Form("int16"), Form("int8"))
    for source in forms:
        for target in forms:
            yield case("CAST", fed((19,), source, 0, 100), out=target, steps=0)
    yield case("CAST", given([-2.7, -0.2, 2.7]), out=I32)
    yield case("CAST", given([-300, 300, 70000]), out=Form("uint8"))
    yield case("CAST", fed((5,)), out=C64)
    yield case("CAST", fed((5,), C64), out=F32)
    yield case("BITCAST", fed((2, 3)), out=I32)
    yield case("BITCAST", fed((2, 3), I32), out=Form("uint8"))
    yield case("BITCAST", fed((3, 2), Form("int16")), out=Form("uint32"))


def layer(name, x, weights, axis, *, before=None, **attributes):
    """One layer in every way that its numbers can be stored."""
    count, depth = weights[axis], np.prod(weights) / weights[axis]
    scales = tuple(np.linspace(0.5, 1.5, count) / 127 / np.sqrt(depth))

    def make(form, w, bias, **options):
        inputs = [fed(x, form), w] if before is None else [before, w, fed(x, form)]
        return case(name, *inputs, bias, **attributes, **options)

    def biases(form, dtype, limit):
        return fixed((count,), Form(dtype, tuple(form.scale * s for s in scales)), -limit, limit)

    int8, int4 = Form("int8", scales, 0, axis), Form("int8", tuple(s * 16 for s in scales), 0, axis, "int4")
    yield make(F32, fixed(weights), fixed((count,)), **RELU6)
    yield make(I8, fixed(weights, int8, -127), biases(I8, "int32", 3000), **RELU6)
    yield make(I8, fixed(weights, int8, -127), biases(I8, "int32", 3000), xnnpack=True, steps=0)
    yield make(
        U8,
        fixed(weights, Form("uint8", scales[0], 133)),
        fixed((count,), Form("int32", U8.scale * scales[0])),
    )
    for dtype in ("int64",) if name == "DEPTHWISE_CONV_2D" else ("int64", "int32"):
        yield make(I16, fixed(weights, int8, -15, 15), biases(I16, dtype, 10**5), steps=0)
    if name != "TRANSPOSE_CONV":
        yield make(I8, fixed(weights, int4, -7, 7), biases(wider(I8, 16), "int32", 300))
    if name != "DEPTHWISE_CONV_2D":
        yield make(F32, fixed(weights, int8, -127), fixed((count,)), xnnpack=True)
    if name == "FULLY_CONNECTED":
        yield make(F32, fixed(weights, int4, -7, 7), fixed((count,)), xnnpack=True)
        yield make(F32, fixed(weights, Form("int8", 0.01), -127), None, xnnpack=True)
        yield make(I8, fixed(weights, Form("int8", 0.002), -127), None)


def products():
    yield from layer("CONV_2D", (2, 9, 8, 5), (7, 3, 2, 5), 0, stride_h=2, padding="SAME")
    yield from layer(
        "CONV_2D", (1, 9, 11, 3), (4, 3, 3, 3), 0, dilation_h_factor=2, dilation_w_factor=3, padding="VALID"
    )
    yield from layer("DEPTHWISE_CONV_2D", (2, 7, 9, 5), (1, 3, 3, 10), 3, stride_w=2, depth_multiplier=2)
    yield from layer("FULLY_CONNECTED", (2, 3, 18), (11, 18), 0, keep_num_dims=True)
    yield from layer("FULLY_CONNECTED", (2, 3, 8), (6, 12), 0)
    yield from layer(
        "TRANSPOSE_CONV", (2, 4, 3, 5), (6, 3, 4, 5), 0, before=[2, 8, 5, 6], stride_h=2, stride_w=2
    )
    yield case(
        "TRANSPOSE_CONV",
        [1, 9, 7, 2],
        fixed((2, 2, 1, 3)),
        fed((1, 3, 3, 3)),
        stride_h=3,
        stride_w=3,
        padding="VALID",
    )
    yield case("DEPTHWISE_CONV_2D", fed((2, 5, 6, 3)), fixed((1, 1, 2, 3)), fixed((3,)))
    scaled = Form("float32", 1e30, 3)  # Converters leave scales on floats, where they mean nothing.
    yield case("CONV_2D", fed((1, 4, 4, 3), scaled), fixed((2, 3, 3, 3), scaled), fixed((2,)))
    yield case("TRANSPOSE_CONV", [1, 4, 4, 2], fixed((2, 3, 3, 3), scaled), fed((1, 4, 4, 3), scaled))
    yield case("CONV_2D", fed((1, 5, 5, 6)), fixed((9, 3, 3, 2)), fixed((9,)))
    yield case("CONV_2D", fed((1, 5, 5, 4)), fed((3, 2, 2, 4)), fed((3,)))
    yield case(
        "FULLY_CONNECTED",
        fed((3, 9), U8),
        fixed((4, 9), U8),
        fixed((4,), Form("int32", U8.scale**2)),
        out=Form("int16", 2**-7),
    )
    for padding in ("SAME", "VALID"):
        yield case(
            "CONV_3D",
            fed((2, 5, 4, 6, 3)),
            fixed((2, 3, 2, 3, 4)),
            fixed((4,)),
            padding=padding,
            stride_d=2,
            dilation_w_factor=2,
        )
    yield case(
        "CONV_3D_TRANSPOSE",
        [1, 6, 3, 8, 4],
        fixed((3, 2, 3, 4, 2)),
        fed((1, 3, 3, 4, 2)),
        fixed((4,)),
        stride_d=2,
        stride_w=2,
    )
    for adj_x in (False, True):
        for adj_y in (False, True):
            x, w = (2, 1, *((7, 4) if adj_x else (4, 7))), (3, *((5, 7) if adj_y else (7, 5)))
            for form in (F32, I8, I16):
                yield case(
                    "BATCH_MATMUL", fed(x, form), fed(w, form), adj_x=adj_x, adj_y=adj_y, out=wider(form, 30)
                )
    yield case("BATCH_MATMUL", fed((2, 4, 16)), fixed((16, 5), Form("int8", 0.01), -127), xnnpack=True)
    yield case("BATCH_MATMUL", fed((2, 4, 6), Form("int8", 0.1)), fed((2, 6, 5), Form("int8", 0.1)), out=I32)


def windows():
    window = {"filter_height": 3, "filter_width": 2, "stride_h": 2}
    for form in (F32, *QUANTIZED):
        for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
            yield case(name, fed((2, 8, 7, 5), form), padding="SAME", steps=0, **window)
            yield case(name, fed((1, 8, 7, 3), form), padding="VALID", steps=0, **window, **RELU6)
        for options in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
            for size in ([9, 4], [1, 13]):
                yield case("RESIZE_NEAREST_NEIGHBOR", fed((2, 5, 7, 3), form), size, steps=0, **options)
            # LiteRT's signed kernels keep positions in 1024ths, so they are right only where those are exact.
            size = [7, 11] if form in (F32, U8) else [7, 13] if "align_corners" in options else [8, 16]
            yield case("RESIZE_BILINEAR", fed((2, 4, 4, 3), form), size, **options)
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        yield case(name, fed((1, 8, 7, 3), Form("uint8")), padding="SAME", **window)
    yield case("L2_POOL_2D", fed((1, 8, 7, 3)), padding="SAME", **window)
    for function in ("ADD", "MAXIMUM"):
        parameters = (constant(values, I64) for values in ([2, 3], [2, 1], [1, 2]))
        yield case("REDUCE_WINDOW", fed((7, 9)), 0.5, *parameters, reduce_function=function)


def reductions():
    for axes, keep in (([1, 2], False), ([-1], True), ([0, 2, 0], False), ([], False)):
        for form in (F32, I32, I64, *QUANTIZED):
            yield case("MEAN", fed((2, 5, 3, 7), form), axes, keep_dims=keep, out=wider(form, 0.6))
            yield case("SUM", fed((2, 5, 3, 7), form), axes, keep_dims=keep, out=wider(form, 5))
            yield case("REDUCE_MAX", fed((2, 5, 3, 7), form), axes, keep_dims=keep, steps=0)
        yield case("REDUCE_MIN", fed((2, 5, 3, 7), I16), axes, keep_dims=keep, steps=0)
        for name in ("REDUCE_ANY", "REDUCE_ALL", "REDUCE_MAX"):
            yield case(name, fed((2, 2, 1, 3), BOOL), axes, keep_dims=keep)
    for form in (F32, I32, I8):
        yield case("REDUCE_PROD", fed((9, 2), form), [1], out=wider(form, 6))
    for form in (F32, I32, I8, U8, BOOL):
        yield case("ARG_MAX", fed((3, 20, 4), form, 0, 5), 1, out=I64, output_type=np.dtype("int64"))
        yield case("ARG_MIN", fed((3, 4, 20), form, 0, 5), [-1], out=I32, output_type=np.dtype("int32"))
    for exclusive in (False, True):
        yield case("CUMSUM", fed((3, 5, 2)), -2, exclusive=exclusive)
        yield case("CUMSUM", fed((3, 5), I64), 0, exclusive=exclusive, reverse=True)
    for form in (F32, I32, *QUANTIZED):
        yield case("TOPK_V2", fed((3, 30), form, 0, 9), 7, out=[form, I32], steps=0)

    yield case("SOFTMAX", fed((2, 3, 37), F32, -30, 30), beta=0.7)
    yield case("SOFTMAX", fed((9, 37), I8), out=Form("int8", 1 / 256, -128), beta=1.3)
    yield case("SOFTMAX", fed((2, 1001), wider(U8, 4)), out=Form("uint8", 1 / 256))
    yield case("SOFTMAX", fed((9, 37), I8), out=Form("int16", 1 / 65536, -32768))
    for scale in (0.0001, 0.002):
        yield case("SOFTMAX", fed((40, 12), Form("int16", scale)), out=Form("int16", 2**-15))
    yield case("SOFTMAX", fed((4, 11), F16))
    yield case("LOG_SOFTMAX", fed((4, 11)))
    yield case("LOG_SOFTMAX", fed((4, 11), I8), out=Form("int8", 1 / 16, 127))
    yield case("L2_NORMALIZATION", given([[1.0, -2, 3], [0, 0, 0]]))
    yield case("L2_NORMALIZATION", fed((4, 11), I8), out=Form("int8", 1 / 128))
    # LiteRT's reference kernel leaves the last channel out of each window; its default one does not.
    yield case(
        "LOCAL_RESPONSE_NORMALIZATION", fed((1, 2, 3, 9)), radius=2, alpha=0.3, beta=0.75, xnnpack=True
    )


def moves():
    for form in (F32, I64, I8, I16):
        x, exact = fed((2, 4, 6, 8), form), {"steps": 0}
        yield case("TRANSPOSE", x, [2, 0, -1, 1], **exact)
        yield case("REVERSE_V2", x, [1, 2], **exact)
        yield case("SLICE", x, [1, 0, 2, 3], [1, -1, 3, -1], **exact)
        yield case("STRIDED_SLICE", x, [0, -1, 5, 1], [2, -9, 0, 99], [1, -1, -2, 3], **exact)
        yield case("TILE", fed((2, 1, 3), form), [2, 3, 2], **exact)
        yield case("BROADCAST_TO", fed((3, 1), form), [2, 3, 5], **exact)
        yield case("FILL", [2, 3], fed((), form), **exact)
        yield case("SPLIT_V", x, [1, -1, 2], -2, out=[form] * 3, num_splits=3, **exact)
        yield case("CONCATENATION", x, fed((2, 4, 1, 8), form), fixed((2, 4, 3, 8), form), axis=-2, **exact)
        yield case("PACK", fed((2, 3), form), fed((2, 3), form), axis=-1, values_count=2, **exact)
        yield case("PAD", x, [[0, 1], [2, 0], [1, 1], [0, 3]], **exact)
        yield case("PADV2", fed((3, 2), form), [[1, 1], [2, 0]], fed((), form), **exact)
        yield case("MIRROR_PAD", fed((3, 4), form), [[2, 1], [3, 3]], mode="REFLECT", **exact)
        yield case("MIRROR_PAD", fed((3, 4), form), [[3, 0], [1, 4]], mode="SYMMETRIC", **exact)
        yield case("SPACE_TO_BATCH_ND", x, [3, 2], [[1, 1], [0, 2]], **exact)
        yield case("BATCH_TO_SPACE_ND", fed((12, 2, 3, 2), form), [3, 2], [[1, 0], [1, 2]], **exact)
    for form in (F32, I8):
        x = fed((2, 4, 6, 8), form)
        yield case("SPACE_TO_DEPTH", x, block_size=2, steps=0)
        yield case("DEPTH_TO_SPACE", x, block_size=2, steps=0)
        yield case("SPLIT", 2, x, out=[form] * 3, num_splits=3, steps=0)
        yield case("UNPACK", x, out=[form] * 4, num=4, axis=1, steps=0)
    x = fed((3, 4, 5))
    yield case("STRIDED_SLICE", x, [1, 0], [2, 3], [1, 1], shrink_axis_mask=1, begin_mask=2)
    yield case("STRIDED_SLICE", x, [-1, 2, -2], [0, 3, -1], [1, 1, 1], shrink_axis_mask=7)
    yield case("STRIDED_SLICE", x, [0, 0, 1], [0, 0, 4], [1, 1, 2], ellipsis_mask=1, new_axis_mask=2)
    yield case("STRIDED_SLICE", x, [0, 1, 0], [0, 0, 0], [-1, 1, -2], begin_mask=5, end_mask=7)
    yield case("STRIDED_SLICE", x, [1, 1, 2], [2, 2, 1], [1, 1, 1], offset=True)
    yield case("STRIDED_SLICE", x, [2, 0, 0], [1, 4, 5], [1, 1, 1])
    yield case("TRANSPOSE", fed((2, 1, 3, 2, 2, 3)), [5, 3, 1, 0, 4, 2])
    yield case("BROADCAST_TO", fed((2, 1, 1, 2, 1)), [2, 1, 2, 2, 1, 3, 2, 2])
    yield case("RESHAPE", x, [2, -1, 3])
    yield case("RESHAPE", x, new_shape=(-1, 10))
    yield case("RESHAPE", fed((1, 1)), [])
    yield case("RESHAPE", fed((0, 6)), [0, -1, 2])
    yield case("RESHAPE", fed((2, 3), I8), [6], out=wider(I8, 2), steps=0)
    yield case("SQUEEZE", fed((1, 3, 1, 2)))
    yield case("SQUEEZE", fed((1, 3, 1, 2)), squeeze_dims=(-2,))
    yield case("EXPAND_DIMS", x, -1)
    yield case("DENSIFY", fixed((4, 6)), out=F32)
    yield case("CONCATENATION", fed((2, 0)), fed((2, 3)), axis=1)
    yield case("CONCATENATION", fed((2, 9), U8), fed((2, 30), Form("uint8", 0.07, 30)), axis=1)
    yield case("PACK", fed((), I32), 4, fed((), I32), values_count=3)
    yield case("SPACE_TO_BATCH_ND", fed((2, 7, 3)), [4], [[1, 0]])
    yield case("BATCH_TO_SPACE_ND", fed((8, 2, 3)), [4], [[1, 2]])
    yield case("DILATE", fed((3, 4)), [2, 3], 1.5)
    yield case("DYNAMIC_UPDATE_SLICE", x, fed((2, 1, 3)), given([2, -1, 1]))
    yield case("REVERSE_SEQUENCE", x, given([0, 3, 1, 2, 3]), seq_dim=0, batch_dim=2)
    yield case("MATRIX_DIAG", fed((2, 3)))
    yield case("MATRIX_SET_DIAG", x, fed((3, 4)))


def indexing():
    for form in (F32, I64, BOOL, I8, I16):
        yield case("GATHER", fed((3, 6, 2), form), fed((2, 4), I64, 0, 5), axis=1, steps=0)
        yield case("GATHER_ND", fed((3, 4, 5), form), fed((2, 6, 2), I32, 0, 2), steps=0)
    yield case("GATHER", fed((3, 2, 6, 2)), fed((3, 4), I32, 0, 5), axis=2, batch_dims=1)
    yield case("GATHER", fed((3, 6)), fed((3, 4), I32, 0, 5), axis=-1, batch_dims=-1)
    yield case("GATHER", fed((4, 3)), 2)
    yield case("GATHER_ND", fed((3, 4)), [2, 1])
    ids, rows = given([3, 0, 3, 4]), (0.1, 0.2, 0.3, 0.4, 0.5)
    for table in (F32, Form("int8", 0.1), Form("uint8", 0.1), Form("int8", rows)):
        yield case("EMBEDDING_LOOKUP", ids, fixed((5, 2, 4), table), out=F32)
    yield case("EMBEDDING_LOOKUP", ids, fixed((5, 8), Form("int8", rows, storage="int4"), -7, 7), out=F32)
    for combiner in ("SUM", "MEAN", "SQRTN"):
        places = given([[0, 0], [0, 1], [2, 0], [2, 3]])
        yield case(
            "EMBEDDING_LOOKUP_SPARSE",
            ids,
            places,
            [4, 4],
            fed((4,), F32, 1, 2),
            fixed((5, 3)),
            out=F32,
            combiner=combiner,
        )
    yield case("HASHTABLE_LOOKUP", ids, [-2, 3, 4], fixed((3, 2)), out=[F32, Form("uint8")])
    for width in (1, 3, 4, 12, 13, 28, 29, 60, 61, 124, 200):  # The hash treats keys differently by length.
        yield case("LSH_PROJECTION", fixed((4, 8)), fed((3, width), Form("uint8")), out=I32, type="SPARSE")
    yield case("LSH_PROJECTION", fixed((4, 3)), fed((5, 2), I32), fixed((5,)), out=I32, type="DENSE")
    yield case("ONE_HOT", given([[0, 3], [-1, 7]]), 4, 5.0, -1.0, out=F32, axis=-1)
    yield case("ONE_HOT", given([[0, 2], [1, 1]], I64), 3, 1, 0, out=I32, axis=1)

    for form in (F32, I32):
        yield case("SCATTER_ND", given([[1, 0], [2, 2], [1, 0]]), fed((3, 4), form), [3, 3, 4], out=form)
        yield case(
            "SPARSE_TO_DENSE", given([[0, 1], [2, 3]]), [3, 4], fed((2,), form), fixed((), form), out=form
        )
        yield case("SPARSE_TO_DENSE", given([1, 4]), [6], fed((), form), fixed((), form), out=form)
        yield case("SEGMENT_SUM", fed((5, 3), form), [0, 0, 1, 2, 2])
        for name in ("SUM", "PROD", "MAX", "MIN"):
            yield case(f"UNSORTED_SEGMENT_{name}", fed((5, 3), form), given([2, 0, -1, 2, 0]), 4)
        yield case("UNIQUE", given([4, 1, 4, 9, 1, 0], form), out=[form, I32], idx_out_type=np.dtype("int32"))
        yield case("BUCKETIZE", given([-5, 0, 1, 2, 3, 80], form), out=I32, boundaries=(0.0, 1.5, 3.0))
        yield case("WHERE", given([[0, 2, 0], [1, 0, 3]], form), out=I64)
    yield case("WHERE", fed((2, 3, 4), BOOL), out=I64)


def shapes_and_spectra():
    yield case("SHAPE", fed((2, 0, 5)), out=I64, out_type=np.dtype("int64"))
    yield case("RANK", fed((2, 1, 5)), out=I32)
    yield case("ZEROS_LIKE", fed((2, 5)))
    yield case("BROADCAST_ARGS", given([3, 1, 5]), given([4, 1]))
    yield case("RANGE", given(9), -4, -3)
    yield case("RANGE", given(0.5), 3.0, 0.3)
    for lengths in ([1, 16], [4, 8], [8, 32], [32, 4]):
        yield case("RFFT2D", fed((2, 5, 12)), lengths, out=C64)
    for name in ("REAL", "IMAG", "COMPLEX_ABS"):
        yield case(name, fed((3, 7), C64), out=F32)


GROUPS = (elementwise, conversions, products, windows, reductions, moves, indexing, shapes_and_spectra)
CASES = [each for group in GROUPS for each in group()]
