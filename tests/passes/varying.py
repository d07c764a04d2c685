"""Small models whose sizes vary, and a way to hold one program against the reference at many sizes."""

from contextlib import suppress

import numpy as np

import atoll
from tests.cpu.harness import NATIVE, Trial, assert_identical, guarded
from tests.running import on_reference

MOST = 40
SIZES = (
    MOST - 1,
    MOST,
    33,
    32,
    17,
    16,
    13,
    7,
    6,
    5,
    2,
    1,
    0,
    24,
)  # Mostly shrinking, so stale data would show.
MODELS = {}


def model(*shapes, dtype="float32", least=0, **quantization):
    """Each letter in a shape is a size that varies."""

    def register(body):
        def build():
            b = atoll.Builder()
            inputs = []
            for number, shape in enumerate(shapes):
                free = [None if isinstance(size, str) else size for size in shape]
                most = [{"b": 4}.get(size, MOST) if isinstance(size, str) else size for size in shape]
                inputs.append(b.input(f"x{number}", free, dtype, maximum=most, **quantization))
            return b.build(body(b, *inputs))

        MODELS[body.__name__] = build, shapes, least
        return body

    return register


def inputs_at(graph, shapes, size, seed=0):
    random = np.random.default_rng([size, seed])
    sizes = {"n": size, "m": size * 7 % MOST + 1, "b": size % 4 + 1}
    shapes = [[sizes.get(each, each) for each in shape] for shape in shapes]
    return [
        random.standard_normal(shape, np.float32)
        if tensor.dtype.kind == "f"
        else random.integers(-100, 100, shape).astype(tensor.dtype)
        for tensor, shape in zip(graph.inputs, shapes, strict=True)
    ]


def run_unkindly(trial, inputs):
    """With guard pages at the inputs, and NaN or large numbers in all the memory that is not written."""
    trial.runs += 1
    for workspace in trial.device.workspaces:
        workspace.view(np.uint32)[:] = (0xFF800000, 0xFFFFFFFF, 0x7F7F7F7F)[trial.runs % 3]
    return trial.net.run(*(guarded(array, trial.runs % 2) if array.size else array for array in inputs))


def open_instances(net):
    return [each for _, each in net._variants()._kept if each.plan.open]


def compare(graph, shapes, sizes, target=NATIVE[0], **settings):
    """Gives the net, and the sizes that no program with open sizes served."""
    trial, reference, apart = Trial(graph, target, "reference", **settings), on_reference(graph), []
    for size in sizes:
        inputs = inputs_at(graph, shapes, size)
        assert_identical(run_unkindly(trial, inputs), reference.run(*inputs), 1e-4)
        if not trial.net._known(inputs).plan.open and [x.shape for x in inputs] != [
            t.shape for t in graph.inputs
        ]:
            apart.append(size)
    return trial.net, apart


def weights(*shape, seed=0):
    return (
        np.random.default_rng([seed, *shape]).normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
    )


def size_of(b, x, axis):
    return b.node("STRIDED_SLICE", b.node("SHAPE", x), [axis], [axis + 1], [1], shrink_axis_mask=1)


def reshaped(b, x, *sizes):
    return b.node("RESHAPE", x, b.node("PACK", *sizes))


def normalised(b, x):
    centred = b.subtract(x, b.mean(x, -1, keep_dims=True))
    return b.multiply(
        centred, b.node("RSQRT", b.add(b.mean(b.node("SQUARE", centred), -1, keep_dims=True), 1e-3))
    )


def encoder_layer(b, x, width, heads, seed=0):
    batch, length = size_of(b, x, 0), size_of(b, x, 1)

    def dense(x, outputs, inputs, number):
        rows = b.node(
            "FULLY_CONNECTED",
            b.node("RESHAPE", x, [-1, inputs]),
            weights(outputs, inputs, seed=seed + number),
        )
        return reshaped(b, rows, batch, length, outputs)

    q, k, v = (
        b.node("TRANSPOSE", reshaped(b, dense(x, width, width, n), batch, length, heads, -1), [0, 2, 1, 3])
        for n in range(3)
    )
    scores = b.multiply(b.node("BATCH_MATMUL", q, k, adj_y=True), (width / heads) ** -0.5)
    mixed = b.node("TRANSPOSE", b.node("BATCH_MATMUL", b.softmax(scores), v), [0, 2, 1, 3])
    x = normalised(b, b.add(x, dense(reshaped(b, mixed, batch, length, width), width, width, 3)))
    return normalised(b, b.add(x, dense(b.node("GELU", dense(x, 4 * width, width, 4)), width, 4 * width, 5)))


@model(("b", "n", 16), least=1)
def encoder(b, x):
    places = b.gather(weights(MOST, 16), b.node("RANGE", 0, size_of(b, x, 1), 1))
    x = encoder_layer(b, b.add(x, places), 16, 2)
    return [x, b.mean(x, 1)]


@model((1, 1, "n", 8), least=4)
def vocoder(b, x):
    x = b.conv2d(
        b.node("MIRROR_PAD", x, [(0, 0), (0, 0), (3, 3), (0, 0)]), weights(32, 1, 7, 8), padding="VALID"
    )
    x = b.transpose_conv2d(b.node("LEAKY_RELU", x, alpha=0.2), weights(32, 1, 8, 32), stride=(1, 4))
    for dilation in (1, 3):
        x = b.add(x, b.conv2d(b.relu(x), weights(32, 1, 3, 32, seed=dilation), dilation=(1, dilation)))
    return b.tanh(b.conv2d(x, weights(1, 1, 7, 32)))


@model((1, "n", "m", 32), least=1)
def picture(b, x):
    x = b.conv2d(b.conv2d(x, weights(32, 3, 3, 32), activation="RELU"), weights(16, 1, 1, 32))
    small = b.max_pool2d(b.depthwise_conv2d(x, weights(1, 3, 3, 16), stride=2), 3, stride=1, padding="SAME")
    twice = b.node("MUL", b.node("SLICE", b.node("SHAPE", small), [1], [2]), 2)
    return [b.node("RESIZE_NEAREST_NEIGHBOR", small, twice), b.mean(x, (1, 2)), b.reshape(x, (1, -1))]


@model(("b", "n", 9, 16), dtype="int8", least=1, scale=0.02, zero_point=3)
def quantized_picture(b, x):
    x = b.conv2d(x, weights(32, 3, 3, 16), stride=2, range=(-4, 4))
    x = b.sigmoid(
        b.depthwise_conv2d(
            b.conv2d(x, weights(32, 3, 3, 32), range=(-4, 4)), weights(1, 3, 3, 32), range=(-4, 4)
        )
    )
    return [b.softmax(x), b.mean(x, (1, 2)), b.sum(x, 1, range=(-30, 30)), b.node("REDUCE_MAX", x, [1])]


@model((2, "n", 8), (2, "m", 8), dtype="int8", least=1, scale=0.02, zero_point=-5)
def quantized_attention(b, x, y):
    scores = b.softmax(b.node("BATCH_MATMUL", x, y, adj_y=True, range=(-8, 8)))
    return [b.node("BATCH_MATMUL", scores, y, range=(-2, 2)), b.argmax(scores)]


@model(("n", 8), ("m", 8), least=1)
def weights_that_vary(b, x, y):
    scores = b.node("FULLY_CONNECTED", x, y, b.sum(y, 1), fused_activation_function="RELU")
    return [scores, b.node("FULLY_CONNECTED", scores, b.transpose(y, (1, 0)))]


@model((2, "n", 8), ("m", 8), dtype="int8", least=1, scale=0.02, zero_point=-5)
def quantized_weights_that_vary(b, x, y):
    scores = b.node("FULLY_CONNECTED", x, y, keep_num_dims=True, range=(-8, 8))
    return [scores, b.node("FULLY_CONNECTED", scores, b.transpose(y, (1, 0)), range=(-99, 99))]


@model((1, "n", 3, 16), least=1)
def dynamic_range(b, x):
    def steps(*shape):
        return b.constant(np.rint(weights(*shape) * 100).astype(np.int8), scale=0.01)

    return [
        b.node("CONV_2D", x, steps(8, 1, 1, 16), np.zeros(8, np.float32)),
        b.node("FULLY_CONNECTED", x, steps(4, 16)),
    ]


@model((2, "m", "n", 4), least=1)
def long_folds(b, x):
    """Along axes with room for several vectors, one or two at a time, innermost or not."""
    rows = b.transpose(x, (0, 1, 3, 2))
    steps = b.constant(np.rint(weights(4, 3, 3, 4) * 100).astype(np.int8), scale=0.01)
    return [
        *(b.node(name, y, axes) for name in ("SUM", "REDUCE_MAX") for y, axes in ((x, [1, 2]), (rows, [3]))),
        b.node("REDUCE_MIN", x, [2]),
        b.argmax(rows),
        *(b.node("CUMSUM", y, axis, exclusive=axis == 2) for y, axis in ((x, 2), (rows, 3), (x, 3))),
        *b.several("TOPK_V2", x, 2),
        b.node("REDUCE_ANY", b.node("GREATER", rows, 2.0), [3]),
        b.node("CONV_2D", x, steps, np.zeros(4, np.float32), padding="SAME"),
        b.depthwise_conv2d(x, weights(1, 3, 5, 4), stride=(1, 2), dilation=1),
    ]


@model((2, "n", "m"), least=1)
def diagonals(b, x):
    shorter = b.node("MINIMUM", size_of(b, x, 1), size_of(b, x, 2))
    diagonal = b.node("SLICE", b.sum(x, 2), [0, 0], b.node("PACK", 2, shorter))
    joined = b.node("RESHAPE", b.sum(x, 1), [-1])
    return [b.node("MATRIX_SET_DIAG", x, diagonal), *(b.node("MATRIX_DIAG", y) for y in (diagonal, joined))]


@model(("n", 3))
def empty_folds(b, x):
    return [b.sum(x, 0), b.node("BATCH_MATMUL", x, x, adj_x=True), b.sum(b.transpose(x, (1, 0)), 1)]


@model((3, "n"), (3, "m"), dtype="int32", least=3)
def moves(b, x, y):
    count = size_of(b, x, 1)
    return [
        b.node("CONCATENATION", x, y, x, axis=1),
        b.node("REVERSE_V2", x, [1]),
        b.node("STRIDED_SLICE", x, [0, 1], [0, -1], [1, 2], begin_mask=1, end_mask=1),
        b.node("STRIDED_SLICE", x, [0, -1], [0, 0], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2),
        b.node("STRIDED_SLICE", y, [1, -2], [3, 0], [1, -3]),
        b.node("PADV2", x, [(1, 0), (2, 3)], np.int32(7)),
        b.node("TILE", x, [2, 2]),
        reshaped(b, x, count, 3),
        b.node("FILL", b.node("PACK", count, size_of(b, y, 1)), count),
        b.node("SLICE", np.arange(50, dtype=np.int32), [2], b.node("PACK", count)),
        *b.several("UNPACK", b.node("PACK", x, b.node("NEG", x)), axis=1, num=3),
    ]


@model(("n", 3), dtype="int32", least=2)
def folds(b, x):
    positive = b.node("GREATER", x, -90)
    return [
        *(b.node(name, x, [0]) for name in ("SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "ARG_MIN")),
        b.node("REDUCE_ALL", positive, [0]),
        b.node("CUMSUM", x, 0, reverse=True),
        b.node("FLOOR_DIV", 1000, b.add(b.node("ABS", x), 1)),
        b.gather(x, b.node("FLOOR_MOD", b.node("ABS", x), size_of(b, x, 0))),
        *b.several("TOPK_V2", b.transpose(x, (1, 0)), 2),
    ]


@model((1, "n", 4), least=1)
def dilated_by_blocks(b, x):
    """As TensorFlow writes a dilated convolution of unknown length."""
    extra = b.node("FLOOR_MOD", b.node("NEG", b.add(size_of(b, x, 1), 6)), 3)
    blocks = b.node(
        "SPACE_TO_BATCH_ND", x, [3], b.node("RESHAPE", b.node("PACK", 3, b.add(extra, 3)), [1, 2])
    )
    image = b.node("EXPAND_DIMS", blocks, 1)
    y = b.node("CONV_2D", image, weights(4, 1, 3, 4), np.zeros(4, np.float32), padding="VALID")
    crops = b.node("RESHAPE", b.node("PACK", 0, extra), [1, 2])
    return b.node("BATCH_TO_SPACE_ND", b.node("SQUEEZE", y, squeeze_dims=[1]), [3], crops)


@model(("n", 4))
def searches(b, x):
    kept = b.gather(x, b.node("RESHAPE", b.node("WHERE", b.node("GREATER", b.sum(x, 1), 0.0)), [-1]))
    values, numbers = b.several("UNIQUE", b.cast(b.node("RESHAPE", b.multiply(x, 3.0), [-1]), "int32"))
    return [
        b.node("FULLY_CONNECTED", kept, weights(5, 4)),
        b.sum(kept, 0),
        b.node("WHERE", b.node("LESS", x, -1.0)),
        values,
        numbers,
    ]


@model(("n", 4))
def durations(b, x):
    """Each step is repeated as often as it asks to be, as in speech synthesis."""
    counts = b.cast(b.multiply(b.node("ABS", b.sum(x, 1)), 3.0), "int32")
    frames = b.node("EXPAND_DIMS", b.node("RANGE", 0, b.sum(counts, 0), 1), 1)
    steps = b.node("SUM", b.cast(b.node("GREATER_EQUAL", frames, b.node("CUMSUM", counts, 0)), "int32"), [1])
    return b.tanh(b.gather(x, steps))


@model(("n", 16), dtype="int32", least=1)
def scatters(b, x):
    places = b.node("FLOOR_MOD", x, size_of(b, x, 0))
    rows = b.node("STRIDED_SLICE", places, [0, 0], [0, 1], [1, 1], begin_mask=1, end_mask=1)
    return [
        b.node("SCATTER_INTO", x, rows, b.node("NEG", x)),
        b.node("SCATTER_INTO", x, places, x, axis=0, combine="ADD"),
        b.node("GATHER_ELEMENTS", x, places, axis=0),
        b.node("SCATTER_ND", rows, x, b.node("SHAPE", x)),
        b.node("BITCAST", x, dtype="int8"),
        b.node("REDUCE_MAX", x, [0, 1]),
    ]


def resampled(b, x):
    height, width = size_of(b, x, 1), size_of(b, x, 2)
    odd = b.node("PACK", b.add(b.node("FLOOR_DIV", height, 2), 2), b.add(width, 3))
    return [
        b.average_pool2d(x, 3, stride=1, padding="SAME", activation="RELU"),
        b.average_pool2d(x, (2, 4), stride=2, padding="SAME"),
        b.node("RESIZE_BILINEAR", x, odd, align_corners=True),
        b.node("RESIZE_BILINEAR", x, [7, 9], half_pixel_centers=True),
        b.node("RESIZE_NEAREST_NEIGHBOR", x, odd, align_corners=True),
        b.node("RESIZE_NEAREST_NEIGHBOR", x, [5, 50], half_pixel_centers=True),
    ]


model((1, "n", "m", 3), least=1)(resampled)


@model((1, "n", "m", 3), dtype="int8", least=1, scale=0.02, zero_point=-7)
def quantized_resampled(b, x):
    return resampled(b, x)


@model(("n", 3), dtype="int32", least=3)
def segments(b, x):
    count, first = size_of(b, x, 0), b.sum(x, 1)
    ids, rising = b.node("FLOOR_MOD", first, count), b.node("CUMSUM", b.node("FLOOR_MOD", first, 3), 0)
    places = b.cast(b.node("WHERE", b.node("GREATER", x, 0)), "int32")
    lengths = b.node("FLOOR_MOD", b.sum(x, 0), b.add(count, 1))
    return [
        b.node("UNSORTED_SEGMENT_MAX", x, b.subtract(ids, 1), count),
        b.node("SEGMENT_SUM", x, rising),
        b.node("SPARSE_TO_DENSE", places, b.node("SHAPE", x), b.node("GATHER_ND", x, places), np.int32(-1)),
        b.node("DYNAMIC_UPDATE_SLICE", x, np.int32([[1], [2]]), b.node("SLICE", lengths, [0], [2])),
        b.node("DYNAMIC_UPDATE_SLICE", x, b.node("EXPAND_DIMS", first, 1), [5, 1]),
        b.node("REVERSE_SEQUENCE", x, lengths, seq_dim=0, batch_dim=1),
        b.node("STABLEHLO_MAXIMUM", x, b.node("NEG", x)),
    ]


@model((2, "n"))
def noise(b, x):
    return b.add(x, b.node("RANDOM_STANDARD_NORMAL", b.node("SHAPE", x), seed=1, seed2=2))


def random_model(seed):
    """A chain of layers on [batch, length, 8], each of which may also take an earlier result."""
    random, b = np.random.default_rng(seed), atoll.Builder()
    quantized = seed % 3 == 0
    options = {"range": (-4, 4)} if quantized else {}

    def number(most):
        return int(random.integers(1, most + 1))

    def image(layer):
        axis = number(2)
        pair = (lambda n: (n, 1)) if axis == 1 else (lambda n: (1, n))
        return lambda x: b.node(
            "SQUEEZE", layer(b.node("EXPAND_DIMS", x, 3 - axis), pair), squeeze_dims=[3 - axis]
        )

    def filtered(x, pair):
        return b.conv2d(x, weights(8, *pair(number(4)), 8), stride=pair(number(3)), **options)

    def depthwise(x, pair):
        return b.depthwise_conv2d(x, weights(1, *pair(number(4)), 8), dilation=pair(number(2)), **options)

    def spread(x, pair):
        return b.transpose_conv2d(x, weights(8, *pair(3), 8), stride=pair(2), **options)

    def attended(x):
        other = earlier[number(len(earlier)) - 1]
        scores = b.softmax(b.node("BATCH_MATMUL", x, other, adj_y=True, **options))
        return b.node("BATCH_MATMUL", scores, other, **options)

    def peaks(x):
        """In whole steps, or the last bit of a saturated TANH would decide which is the greatest."""
        greatest = b.node("REDUCE_MAX", x, [0])
        return greatest if quantized else b.node("ROUND", b.multiply(greatest, 8.0))

    def kept(x):
        rows = b.node("WHERE", b.node("GREATER", b.argmax(peaks(x)), 2))
        return b.node("PAD", b.gather(x, b.node("RESHAPE", rows, [-1]), 1), [(0, 0), (0, 1), (0, 0)])

    def sliced(x):
        step = number(2) * (-1) ** number(2)
        return b.node("STRIDED_SLICE", x, [0, 0], [0, 0], [1, step], begin_mask=3, end_mask=3)

    def narrow(x, pair):
        steps = b.constant(np.rint(weights(8, *pair(number(3)), 8) * 100).astype(np.int8), scale=0.01)
        x = b.node("ROUND", b.multiply(x, 8.0))  # So that no rounding of a sum moves a whole step.
        return b.node("CONV_2D", x, steps, np.zeros(8, np.float32), padding="SAME")

    def best(x):
        places = b.argmax(b.transpose(peaks(x), (1, 0)))
        return b.node("CONCATENATION", x, b.gather(x, places, 1), axis=1)

    def distinct(x):
        places, _ = b.several("UNIQUE", b.cast(b.argmax(peaks(x)), "int32"))
        return b.gather(b.node("PAD", x, [(0, 0), (0, 7), (0, 0)]), places, 1)

    floats_only = [
        lambda x: image(narrow)(x),
        lambda x: b.node("CUMSUM", x, number(3) - 1, reverse=number(2) == 1, exclusive=number(2) == 1),
    ]
    layers = [
        *floats_only * (not quantized),
        best,
        distinct,
        lambda x: b.several("TOPK_V2", x, 8)[0],
        *(lambda x, layer=layer: image(layer)(x) for layer in (filtered, depthwise, spread)),
        lambda x: image(lambda x, pair: b.max_pool2d(x, pair(3), stride=pair(2), padding="SAME"))(x),
        lambda x: b.node("PAD", x, [(0, 0), (number(3) - 1, number(3) - 1), (0, 0)]),
        lambda x: b.node("CONCATENATION", x, earlier[number(len(earlier)) - 1], axis=1),
        lambda x: b.add(x, b.mean(x, number(2) - 1, keep_dims=True), **options),
        lambda x: b.add(x, b.node("REDUCE_MIN", earlier[-1], [0, 1], keep_dims=True), **options),
        lambda x: b.transpose(b.softmax(b.transpose(x, (0, 2, 1))), (0, 2, 1)),
        lambda x: reshaped(b, b.transpose(x, (1, 2, 0)), size_of(b, x, 0), -1, 8),
        lambda x: b.fully_connected(x, weights(8, 8), **options),
        lambda x: b.node("TILE", x, [1, 2, 1]),
        b.tanh,
        attended,
        kept,
        sliced,
    ]
    x = b.input("x", (None, None, 8), "int8" if quantized else "float32", maximum=(4, MOST, 8), **options)
    earlier = [x]
    while len(earlier) < 5:
        with suppress(atoll.ModelError):  # The builder cannot make every layer after a size from the data.
            earlier.append(layers[number(len(layers)) - 1](earlier[-1]))
    return b.build([earlier[-1], earlier[2]]), [("b", "n", 8)]
