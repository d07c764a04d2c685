"""Every stateless operator in every type that it takes, at any size. A test and a benchmark go through it."""

import numpy as np

from atoll import ModelError, operators
from atoll.operators.elementwise import Formula, PlainBinary
from tests.operators.harness import BOOL, F32, I32, I64, Form, case, constant, fed, fixed, given, reseed

PLAIN = "float32 float16 float64 complex64 complex128 bool int8 uint8 int16 int32 uint32 int64 uint64"
FORMS = {name: Form(name) for name in PLAIN.split()} | {
    "quantized int8": Form("int8", 0.05, -3),
    "quantized uint8": Form("uint8", 0.04, 121),
    "quantized int16": Form("int16", 0.0002),
}
CHANNELS = 16
_POSITIVE = ("SQRT", "RSQRT", "LOG", "POW")
_DIVIDING = ("DIV", "FLOOR_DIV", "FLOOR_MOD")


def _ranged(name, form):
    """The output's form, for an operator that fixes its range."""
    operator = operators.lookup(name)
    if not (form.scale and operator.fixed_range):
        return form
    found = operator.result_quantization(np.dtype(form.dtype), operators.definition.ResultType(None, form))
    return Form(form.dtype, found.scales[0], found.zero_points[0])


def _positive(shape, form):
    return fed(shape, form, form.zero_point + 1, form.zero_point + (99 if form.scale else 4))


def formulas(form, side):
    shape = (1, side, side, CHANNELS)
    for name, operator in operators.OPERATORS.items():
        special = name in ("CAST", "QUANTIZE", "DEQUANTIZE", "SELECT", "SELECT_V2")
        if isinstance(operator, Formula | PlainBinary) and not operator.internal and not special:

            def make(name=name, operator=operator):
                first = _positive(shape, form) if name in _POSITIVE else fed(shape, form)
                second = _positive(shape, form) if name in (*_POSITIVE, *_DIVIDING) else fed(shape, form)
                out = BOOL if getattr(operator, "predicate", False) else _ranged(name, form)
                return case(name, *[first, second][: operator.arity[1]], out=out)

            yield name, make


def others(form, side):
    """An image of `side` by `side` pixels, or a matrix of as many values."""
    image, matrix, count = (1, side, side, CHANNELS), (4 * side, 4 * side), side * side * CHANNELS
    rows, real = matrix[0], Form("float64") if form.dtype == "complex128" else F32
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 2, "stride_w": 2, "padding": "SAME"}
    wide = np.dtype(form.dtype).itemsize >= 4
    margins = [[0, 0], [1, 2], [2, 1], [0, 0]]

    def x(shape=image):
        return fed(shape, form)

    def places(shape, size):
        return fed(shape, I32, 0, size - 1)

    def layer(name, weights, axis, *before, shape=image, **attributes):
        w = (
            Form("uint8", 0.001, 120)
            if form.dtype == "uint8"
            else Form("int8", 0.001)
            if form.scale
            else form
        )
        sums = Form("int64" if form.dtype == "int16" else "int32", form.scale * 0.001) if form.scale else form
        inputs = [x(shape), fixed(weights, w, -100 if w.dtype == "int8" else None)][:: -1 if before else 1]
        return case(name, *before, *inputs, fixed((weights[axis],), sums), **attributes)

    def boxes(name, *sigma):
        corners = np.cumsum(fixed((count // 32, 2, 2), F32, 0, 9).data * [[9], [1]], axis=1).reshape(-1, 4)
        inputs = given(corners, form), fed((len(corners),), form, 0, 1), side
        settings = (constant(value, F32) for value in (0.5, 0.1, *sigma))
        return case(name, *inputs, *settings, out=[I32, *[F32] * len(sigma), I32])

    table = {
        "CAST": lambda: case("CAST", x(), out=I32 if form == F32 else F32),
        "CAST to it": lambda: case("CAST", fed(image, F32, 0, 99), out=form),
        "QUANTIZE": lambda: case("QUANTIZE", fed(image), out=form),
        "QUANTIZE again": lambda: case("QUANTIZE", x(), out=Form("int8", 0.07, 5)),
        "DEQUANTIZE": lambda: case("DEQUANTIZE", x(), out=F32),
        "BITCAST": lambda: case("BITCAST", x(), out=Form("uint8")),
        "CONV_2D": lambda: layer("CONV_2D", (CHANNELS, 3, 3, CHANNELS), 0, padding="SAME"),
        "DEPTHWISE_CONV_2D": lambda: layer("DEPTHWISE_CONV_2D", (1, 3, 3, CHANNELS), 3, padding="SAME"),
        "FULLY_CONNECTED": lambda: layer("FULLY_CONNECTED", (side, rows), 0, shape=matrix),
        "TRANSPOSE_CONV": lambda: layer(
            "TRANSPOSE_CONV", (4, 2, 2, CHANNELS), 0, [1, 2 * side, 2 * side, 4], stride_h=2, stride_w=2
        ),
        "CONV_3D": lambda: layer("CONV_3D", (2, 2, 2, 4, 8), 4, shape=(1, 4, side, side, 4)),
        "CONV_3D_TRANSPOSE": lambda: layer(
            "CONV_3D_TRANSPOSE", (2, 2, 2, 8, 4), 3, [1, 4, side, side, 8], shape=(1, 4, side, side, 4)
        ),
        "BATCH_MATMUL": lambda: case("BATCH_MATMUL", x((CHANNELS, side, side)), x((CHANNELS, side, side))),
        "RESIZE_BILINEAR": lambda: case("RESIZE_BILINEAR", x(), [2 * side, 2 * side]),
        "RESIZE_NEAREST_NEIGHBOR": lambda: case("RESIZE_NEAREST_NEIGHBOR", x(), [2 * side, side + 3]),
        "REDUCE_WINDOW": lambda: case(
            "REDUCE_WINDOW",
            x(matrix),
            fixed((), form),
            *(constant(each, I64) for each in ([3, 3], [2, 2], [1, 1])),
            reduce_function="MAXIMUM",
        ),
        "TOPK_V2": lambda: case("TOPK_V2", x((1, count)), side, out=[form, I32]),
        "TOPK_V2 of rows": lambda: case("TOPK_V2", x((count // 16, 16)), 2, out=[form, I32]),
        "NON_MAX_SUPPRESSION_V4": lambda: boxes("NON_MAX_SUPPRESSION_V4"),
        "NON_MAX_SUPPRESSION_V5": lambda: boxes("NON_MAX_SUPPRESSION_V5", 0.5),
        "LOCAL_RESPONSE_NORMALIZATION": lambda: case(
            "LOCAL_RESPONSE_NORMALIZATION", x(), radius=2, beta=0.75
        ),
        "TRANSPOSE": lambda: case("TRANSPOSE", x(), [0, 3, 1, 2]),
        "REVERSE_V2": lambda: case("REVERSE_V2", x(), [2]),
        "SLICE": lambda: case("SLICE", x(), [0, 1, 1, 0], [1, -1, -1, -1]),
        "STRIDED_SLICE": lambda: case("STRIDED_SLICE", x(), [0, 0, 0, 0], list(image), [1, 1, 2, 1]),
        "TILE": lambda: case("TILE", x(), [1, 1, 2, 1]),
        "BROADCAST_TO": lambda: case("BROADCAST_TO", x((side, 1, CHANNELS)), list(image)),
        "FILL": lambda: case("FILL", list(image), x(())),
        "ZEROS_LIKE": lambda: case("ZEROS_LIKE", x()),
        "SHAPE": lambda: case("SHAPE", x(), out=I32),
        "RANK": lambda: case("RANK", x(), out=I32),
        "SPLIT": lambda: case("SPLIT", 3, x(), out=[form] * 2, num_splits=2),
        "SPLIT_V": lambda: case("SPLIT_V", x(), [5, -1], 3, out=[form] * 2, num_splits=2),
        "UNPACK": lambda: case("UNPACK", x((side, 2, 8 * side)), out=[form] * 2, num=2, axis=1),
        "CONCATENATION": lambda: case("CONCATENATION", x(), x(), axis=3),
        "PACK": lambda: case("PACK", x(), x(), axis=2, values_count=2),
        "PAD": lambda: case("PAD", x(), margins),
        "PADV2": lambda: case("PADV2", x(), margins, fixed((), form)),
        "MIRROR_PAD": lambda: case("MIRROR_PAD", x(), margins, mode="REFLECT"),
        "SPACE_TO_BATCH_ND": lambda: case("SPACE_TO_BATCH_ND", x(), [2, 2], [[1, 1], [0, 0]]),
        "BATCH_TO_SPACE_ND": lambda: case(
            "BATCH_TO_SPACE_ND", x((4, side, side, 4)), [2, 2], [[0, 1], [0, 0]]
        ),
        "SPACE_TO_DEPTH": lambda: case("SPACE_TO_DEPTH", x(), block_size=2),
        "DEPTH_TO_SPACE": lambda: case("DEPTH_TO_SPACE", x(), block_size=2),
        "RESHAPE": lambda: case("RESHAPE", x(), list(matrix)),
        "SQUEEZE": lambda: case("SQUEEZE", x()),
        "EXPAND_DIMS": lambda: case("EXPAND_DIMS", x(), 1),
        "DILATE": lambda: case("DILATE", x(), [1, 2, 2, 1], fixed((), form)),
        "DYNAMIC_UPDATE_SLICE": lambda: case("DYNAMIC_UPDATE_SLICE", x(matrix), x((3, side)), given([2, 1])),
        "REVERSE_SEQUENCE": lambda: case("REVERSE_SEQUENCE", x(image[1:]), places((side,), side + 1)),
        "MATRIX_DIAG": lambda: case("MATRIX_DIAG", x((CHANNELS, side))),
        "MATRIX_SET_DIAG": lambda: case("MATRIX_SET_DIAG", x(matrix), x((rows,))),
        "GATHER": lambda: case("GATHER", x(matrix), places((rows,), rows)),
        "GATHER of columns": lambda: case("GATHER", x(matrix), places((rows,), rows), axis=1),
        "GATHER_ND": lambda: case("GATHER_ND", x(matrix), places((count // 4, 2), rows)),
        "EMBEDDING_LOOKUP": lambda: case(
            "EMBEDDING_LOOKUP", places((rows,), rows), fixed(matrix, form), out=F32
        ),
        "ONE_HOT": lambda: case(
            "ONE_HOT", places((rows,), rows), rows, fixed((), form), fixed((), form), out=form
        ),
        "SCATTER_ND": lambda: case("SCATTER_ND", places((rows, 1), rows), x(matrix), list(matrix), out=form),
        "SPARSE_TO_DENSE": lambda: case(
            "SPARSE_TO_DENSE",
            given(np.arange(0, count, 4)),
            [count],
            x((count // 4,)),
            fixed((), form),
            out=form,
        ),
        "SEGMENT_SUM": lambda: case("SEGMENT_SUM", x(matrix), np.arange(rows) // 3),
        "BUCKETIZE": lambda: case("BUCKETIZE", x(), out=I32, boundaries=tuple(np.linspace(-3, 50, 40))),
        "UNIQUE": lambda: case("UNIQUE", x((count // 4,)), out=[form, I32]),
        "WHERE": lambda: case("WHERE", x(matrix), out=I64),
        "RANGE": lambda: case(
            "RANGE", given(0, form), constant(count if wide else 99, form), constant(1, form)
        ),
        "BROADCAST_ARGS": lambda: case("BROADCAST_ARGS", given([3, 1, 5], form), given([4, 1], form)),
        "RFFT2D": lambda: case("RFFT2D", x(matrix), list(matrix), out=Form("complex64")),
        "RFFT2D of rows": lambda: case("RFFT2D", x((rows, 1, rows)), [1, rows], out=Form("complex64")),
    }

    def alike(names, make):
        table.update({name: lambda name=name: make(name.split()[0]) for name in names})

    alike(("SELECT", "SELECT_V2"), lambda name: case(name, fed(image, BOOL), x(), x(), out=form))
    alike(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), lambda name: case(name, x(), **window))
    alike(
        ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"),
        lambda name: case(name, x(matrix), out=_ranged(name, form)),
    )
    alike(("REAL", "IMAG", "COMPLEX_ABS"), lambda name: case(name, x(), out=real))
    segments = [f"UNSORTED_SEGMENT_{each}" for each in ("SUM", "PROD", "MAX", "MIN")]
    alike(
        segments,
        lambda name: case(name, x((count // 16, 16)), places((count // 16,), count // 32), count // 32),
    )
    for axis, how in enumerate(("down", "along")):
        folds = "SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL", "CUMSUM"
        alike((f"{name} {how}" for name in folds), lambda name, axis=axis: case(name, x(matrix), axis))
        alike(
            (f"ARG_MAX {how}", f"ARG_MIN {how}"), lambda name, axis=axis: case(name, x(matrix), axis, out=I32)
        )
    return table.items()


def sweep(side, wanted=lambda name: True):
    """The name and the case of each operator and type that atoll takes. `side` must be even."""
    for kind, form in FORMS.items():
        for name, make in (*formulas(form, side), *others(form, side)):
            if wanted(title := f"{name}, {kind}"):
                reseed()
                try:
                    with np.errstate(all="ignore"):
                        each = make()
                    operators.infer(each.node())
                except ModelError:
                    continue
                yield title, each
