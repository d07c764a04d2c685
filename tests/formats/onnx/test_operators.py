"""What the conformance cases leave out: older opsets, constant parameters, and Microsoft's operators."""

import numpy as np
import pytest

import atoll
from tests.formats.onnx.support import REFERENCE, Fixed, assert_as_peer, floats, peer, single, whole

IMAGE, SIGNAL, TOKENS = floats(2, 4, 7, 6), floats(2, 4, 11), floats(2, 5, 16)
BYTES, ROWS = whole(0, 256, 2, 4, 7, 6, dtype="u1"), whole(0, 256, 2, 5, 16, dtype="u1")
MASK, LENGTHS = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], "i4"), np.array([11, 4], "i4")
STEPS, VOLUME = floats(11, 2, 3), floats(2, 4, 3, 4, 5)
DILATED = {"kernel_shape": [2], "strides": [3], "dilations": [2], "ceil_mode": 1}
GRAMS = {"pool_int64s": [1, 3, 0, 2, 1, 1], "ngram_counts": [0, 2], "ngram_indexes": [2, 0, 1, 3]}
GRAMS |= {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}


def weights(*shape):
    return Fixed(floats(*shape) / 3)


def signed(*shape):
    return Fixed(whole(-60, 60, *shape, dtype="i1"))


def scales(*shape):
    return Fixed(abs(floats(*shape)) / 200 + 0.002, "f4")


def pair(scale, zero, dtype="u1"):
    return Fixed(scale, "f4"), Fixed(zero, dtype)


def case(operator, opset, /, *inputs, **attributes):
    operator = operator.replace("ms.", "com.microsoft.")
    return pytest.param(operator, opset, inputs, attributes, id=f"{operator}-{opset}")


def recurrent(name, gates, *more, ways=2, **attributes):
    given = weights(ways, gates * 4, 3), weights(ways, gates * 4, 4), weights(ways, gates * 8)
    direction = "bidirectional" if ways == 2 else "reverse"
    return case(name, 14, STEPS, *given, *more, direction=direction, hidden_size=4, **attributes)


def resize(*ratios, x=IMAGE, **attributes):
    return case("Resize", 13, x, None, Fixed(ratios, "f4"), **attributes)


OLDER = [
    case("ReduceSum", 11, IMAGE, axes=[1, -1], keepdims=0),
    case("ReduceMean", 13, IMAGE, axes=[2]),
    case("ReduceL2", 7, IMAGE),
    case("Squeeze", 11, floats(1, 3, 1), axes=[-1]),
    case("Unsqueeze", 7, SIGNAL, axes=[0, 4]),
    case("Clip", 7, IMAGE, min=-0.5),
    case("Clip", 10, IMAGE, min=0.0, max=6.0),
    case("Pad", 7, IMAGE, pads=[0, 0, 1, 2, 0, 1, -1, 0], value=1.5),
    case("Pad", 10, IMAGE, pads=[0, 0, 1, 2, 0, 0, 3, 0], mode="reflect"),
    case("Slice", 9, IMAGE, starts=[1, -4], ends=[2**63 - 1, -1], axes=[1, 3]),
    case("Slice", 10, IMAGE, Fixed([-1, -99]), Fixed([-(2**63), -(2**63)]), Fixed([2, 3]), Fixed([-2, -1])),
    case("Split", 11, IMAGE, split=[2, 5], axis=2, outputs=2),
    case("Split", 7, IMAGE, axis=3, outputs=3),
    case("TopK", 9, IMAGE, k=2, axis=1, outputs=2),
    case("Softmax", 11, IMAGE),
    case("LogSoftmax", 11, IMAGE, axis=2),
    case("Hardmax", 11, IMAGE, axis=1),
    case("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 3.0]),
    case("Upsample", 9, IMAGE, Fixed([1, 1, 2, 1.5], "f4"), mode="linear"),
    case("Resize", 10, IMAGE, Fixed([1, 1, 0.6, 0.6], "f4")),
    case("Dropout", 7, IMAGE, ratio=0.3),
    case("BatchNormalization", 7, IMAGE, weights(4), weights(4), weights(4), scales(4), spatial=1),
    case("Scatter", 9, floats(3, 4), np.array([[1, -1, 0, 2]]), floats(1, 4)),
    case("ImageScaler", 8, IMAGE, scale=2.0, bias=[1.0, 2.0, 3.0, 4.0]),
    case("Affine", 8, IMAGE, alpha=2.0, beta=1.0),
    case("Crop", 8, floats(1, 2, 5, 6), border=[1, 0, 2, 1]),
    case("Crop", 8, floats(1, 2, 5, 6), border=[1, 2, 0, 0], scale=[2, 3]),
    case("ScaledTanh", 8, IMAGE, alpha=2.0, beta=0.5),
    case("ParametricSoftplus", 8, IMAGE, alpha=2.0, beta=0.5),
    case("ThresholdedRelu", 8, IMAGE),
    case("ms.GridSample", 12, IMAGE, floats(2, 3, 4, 2), mode="bilinear"),
    case("ms.Trilu", 12, IMAGE, upper=0),
    case("LayerNormalization", 11, TOKENS, weights(16), weights(16)),
    case("SimplifiedLayerNormalization", 14, TOKENS, weights(16)),
]
FORMS = [
    case("Conv", 11, IMAGE, weights(6, 2, 3, 2), weights(6), group=2, pads=[2, 0, 1, 1], strides=[2, 1]),
    case("Conv", 11, IMAGE, weights(8, 1, 2, 2), group=4, auto_pad="SAME_LOWER"),
    case("Conv", 11, SIGNAL, weights(3, 4, 3), dilations=[2], pads=[2, 2]),
    case("Conv", 11, floats(1, 4, 3, 4, 5), weights(2, 2, 2, 3, 3), weights(2), group=2, pads=[1] * 6),
    case(
        "Conv",
        11,
        VOLUME,
        weights(4, 1, 2, 3, 3),
        weights(4),
        group=4,
        pads=[2, 1, 0, 1, 1, 0],
        strides=[2, 1, 2],
        dilations=[3, 1, 1],
    ),
    case("Conv", 11, floats(1, 4, 200), weights(4, 1, 87), group=4, pads=[43, 43]),
    case("ConvTranspose", 11, VOLUME, weights(4, 3, 2, 2, 2), weights(3), strides=[2, 2, 2]),
    case(
        "ConvTranspose",
        11,
        VOLUME,
        weights(4, 2, 3, 4, 1),
        strides=[2, 3, 1],
        pads=[1, 0, 0, 1, 2, 0],
        output_padding=[1, 2, 0],
    ),
    case("ConvTranspose", 11, SIGNAL, weights(4, 3, 8), weights(3), strides=[4], pads=[2, 2]),
    case(
        "ConvTranspose", 11, SIGNAL, weights(4, 1, 3), group=4, strides=[2], pads=[1, 1], output_padding=[1]
    ),
    case(
        "ConvTranspose",
        11,
        IMAGE,
        weights(4, 3, 3, 3),
        strides=[2, 3],
        pads=[1, 0, 1, 2],
        output_padding=[1, 2],
    ),
    case("ConvTranspose", 11, IMAGE, weights(4, 3, 3, 2), group=2, dilations=[2, 1], strides=[1, 2]),
    case("ConvTranspose", 11, IMAGE, weights(4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    case("MaxPool", 12, IMAGE, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    case("MaxPool", 12, IMAGE, kernel_shape=[2, 2], strides=[2, 2], outputs=2),
    case(
        "AveragePool",
        19,
        IMAGE,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("AveragePool", 19, floats(1, 1, 8), **DILATED),
    case("AveragePool", 19, floats(1, 1, 9), **DILATED, count_include_pad=1),
    case("TfIdfVectorizer", 9, whole(0, 4, 2, 9), **GRAMS, mode="TFIDF", weights=[0.5, 1.0, 2.0, 3.0]),
    case("TfIdfVectorizer", 9, whole(0, 4, 9, dtype="i4"), **GRAMS, mode="IDF"),
    case("STFT", 17, floats(2, 50), Fixed(5), weights(20)),
    case("STFT", 17, floats(1, 30, 1), Fixed(2), None, Fixed(7), onesided=0),
    resize(1, 1, 2, 2, mode="linear"),
    resize(1, 1, 2, 3, mode="linear", coordinate_transformation_mode="align_corners"),
    resize(1, 1, 1.5, 0.5, mode="linear", coordinate_transformation_mode="pytorch_half_pixel"),
    resize(1, 2, 2, 1, coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    resize(1, 1, 3, x=SIGNAL),
    resize(1, 1, 2, 2, x=BYTES, mode="linear"),
    case("DepthToSpace", 13, IMAGE, blocksize=2, mode="CRD"),
    case("GatherND", 13, IMAGE, whole(-4, 4, 2, 3, 2), batch_dims=1),
    case("Einsum", 12, IMAGE, floats(2, 6, 3), equation="bchw,bwk->bkch"),
    case("LRN", 13, IMAGE, size=3),
    case("InstanceNormalization", 7, SIGNAL, weights(4), weights(4)),
    case("GridSample", 16, IMAGE, floats(2, 3, 5, 2), padding_mode="reflection"),
    case(
        "RoiAlign",
        16,
        IMAGE,
        abs(floats(3, 4)).cumsum(1),
        np.array([1, 0, 1]),
        output_height=2,
        output_width=3,
        sampling_ratio=2,
    ),
    case("STFT", 17, floats(2, 40, 1), Fixed(4), weights(10)),
    recurrent("LSTM", 4, LENGTHS, floats(2, 2, 4), floats(2, 2, 4), weights(2, 12), outputs=3),
    recurrent("LSTM", 4, ways=1, clip=0.5, input_forget=1, outputs=3),
    recurrent("GRU", 3, LENGTHS, linear_before_reset=1, outputs=2),
    recurrent(
        "GRU",
        3,
        ways=1,
        activations=["HardSigmoid", "Softsign"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    ),
    recurrent("RNN", 1, LENGTHS, outputs=2),
]
INTEGERS = [
    case("MatMulInteger", 10, ROWS, signed(16, 6), np.array(7, "u1")),
    case("MatMulInteger", 10, ROWS, Fixed(whole(0, 256, 16, 6), "u1"), Fixed(3, "u1"), Fixed(range(6), "u1")),
    case(
        "ConvInteger",
        10,
        BYTES,
        Fixed(whole(0, 256, 6, 4, 3, 3), "u1"),
        np.array(9, "u1"),
        Fixed(100, "u1"),
        pads=[1] * 4,
    ),
    case("ConvInteger", 10, BYTES, Fixed(whole(0, 256, 4, 1, 3, 3), "u1"), np.array(9, "u1"), group=4),
    case(
        "QLinearConv",
        10,
        BYTES,
        *pair(0.1, 120),
        signed(6, 4, 3, 3),
        scales(6),
        Fixed([0] * 6, "i1"),
        *pair(0.2, 128),
        Fixed(range(6), "i4"),
        pads=[1, 0, 1, 1],
    ),
    case(
        "QLinearMatMul",
        10,
        ROWS,
        *pair(0.1, 120),
        signed(16, 6),
        scales(6),
        Fixed([0] * 6, "i1"),
        *pair(0.2, 128),
    ),
    case(
        "ConvInteger", 10, whole(0, 256, 1, 32, 16, 16, dtype="u1"), Fixed(whole(0, 256, 32, 32, 3, 3), "u1")
    ),
    case("QuantizeLinear", 13, IMAGE, *pair(0.02, -3, "i1")),
    case("DequantizeLinear", 13, BYTES, scales(4), Fixed(range(4), "u1")),
    case("ms.QLinearAdd", 13, BYTES, *pair(0.1, 120), BYTES[0], *pair(0.05, 3), *pair(0.2, 100)),
    case("ms.QLinearMul", 13, BYTES, *pair(0.1, 120), BYTES[0], *pair(0.05, 3), *pair(1.2, 100)),
    case("ms.QLinearSigmoid", 13, BYTES, *pair(0.05, 120), *pair(1 / 256, 0)),
    case("ms.QLinearLeakyRelu", 13, BYTES, *pair(0.05, 120), *pair(0.04, 40), alpha=0.2),
    case("ms.QLinearSoftmax", 13, ROWS, *pair(0.05, 120), *pair(1 / 256, 0), axis=-1, opset=13),
    case("ms.QLinearAveragePool", 13, BYTES, *pair(0.1, 120), *pair(0.07, 100), kernel_shape=[2, 3]),
    case("ms.QLinearGlobalAveragePool", 13, BYTES, *pair(0.1, 120), *pair(0.07, 100), channels_last=1),
    case("ms.QLinearConcat", 13, *pair(0.1, 9), BYTES, *pair(0.1, 9), BYTES, *pair(0.05, 0), axis=1),
    case("ms.QLinearWhere", 13, IMAGE > 0, BYTES, *pair(0.1, 9), BYTES, *pair(0.05, 0), *pair(0.1, 9)),
    case(
        "ms.QGemm",
        13,
        ROWS[0],
        *pair(0.1, 120),
        signed(6, 16),
        scales(6),
        Fixed([0] * 6, "i1"),
        Fixed(range(6), "i4"),
        *pair(0.2, 128),
        transB=1,
    ),
    case("ms.DynamicQuantizeMatMul", 13, TOKENS, signed(16, 6), scales(6), None, weights(6)),
    case(
        "ms.MatMulIntegerToFloat", 13, ROWS, signed(16, 6), np.array(0.1, "f4"), scales(6), np.array(7, "u1")
    ),
    case(
        "ms.MatMulNBits",
        21,
        floats(3, 40),
        Fixed(whole(0, 256, 6, 3, 8), "u1"),
        scales(18),
        K=40,
        N=6,
        bits=4,
        block_size=16,
    ),
    case(
        "ms.MatMulNBits",
        21,
        floats(3, 48),
        Fixed(whole(0, 256, 6, 3, 8), "u1"),
        scales(6, 3),
        Fixed(whole(0, 256, 6, 2), "u1"),
        None,
        weights(6),
        K=48,
        N=6,
        bits=4,
        block_size=16,
    ),
    case(
        "ms.MatMulNBits",
        21,
        floats(3, 32),
        Fixed(whole(0, 256, 6, 2, 16), "u1"),
        scales(6, 2),
        K=32,
        N=6,
        bits=8,
        block_size=16,
    ),
    case(
        "ms.MatMulNBits",
        21,
        floats(3, 64),
        Fixed(whole(0, 256, 6, 2, 16), "u1"),
        scales(6, 2),
        K=64,
        N=6,
        bits=4,
        block_size=32,
        accuracy_level=4,
        tolerance=0.02,  # Where ONNX Runtime has no kernel for the processor, it keeps float32.
    ),
    case("DequantizeLinear", 21, signed(40, 6), scales(3, 6), signed(3, 6), axis=0, block_size=16),
    case(
        "ms.GatherBlockQuantized",
        21,
        Fixed(whole(0, 256, 9, 16), "u1"),
        whole(-9, 9, 2, 3),
        scales(9, 2),
        block_size=16,
    ),
    case(
        "ms.DynamicQuantizeLSTM",
        13,
        floats(11, 1, 3),
        signed(1, 3, 16),
        signed(1, 4, 16),
        weights(1, 32),
        None,
        None,
        None,
        None,
        *pair([0.01], [0], "i1"),
        *pair([0.01], [0], "i1"),
        hidden_size=4,
        tolerance=0.01,
    ),
    case(
        "ms.QAttention",
        13,
        ROWS,
        signed(16, 48),
        weights(48),
        Fixed(0.01, "f4"),
        Fixed(0.005, "f4"),
        LENGTHS // 3,
        Fixed(128, "u1"),
        Fixed(0, "i1"),
        num_heads=2,
    ),
]
PAST = floats(1, 1, 3, 16)
FUSED = [
    case("ms.Gelu", 13, TOKENS),
    case("ms.BiasGelu", 13, TOKENS, weights(16)),
    case("ms.FastGelu", 13, TOKENS, weights(16)),
    case("ms.QuickGelu", 13, TOKENS),
    case(
        "ms.FusedConv",
        13,
        IMAGE,
        weights(6, 4, 3, 3),
        weights(6),
        activation="HardSigmoid",
        activation_params=[0.3, 0.4],
    ),
    case(
        "ms.FusedGemm",
        13,
        TOKENS[0],
        weights(16, 3),
        weights(3),
        activation="LeakyRelu",
        activation_alpha=0.1,
    ),
    case("ms.FusedMatMul", 13, TOKENS, floats(2, 3, 16), alpha=0.5, transB=1),
    case("ms.SkipLayerNormalization", 13, TOKENS, TOKENS * 2, weights(16), weights(16), weights(16)),
    case("ms.SkipSimplifiedLayerNormalization", 13, TOKENS, TOKENS * 2, weights(16)),
    case(
        "ms.EmbedLayerNormalization",
        13,
        MASK * 3,
        MASK,
        weights(9, 8),
        weights(7, 8),
        weights(2, 8),
        weights(8),
        weights(8),
        MASK,
        outputs=2,
    ),
    case(
        "ms.QEmbedLayerNormalization",
        13,
        MASK * 3,
        MASK,
        *(Fixed(np.uint8(abs(floats(*shape)) * 20)) for shape in ((9, 8), (7, 8), (2, 8), (8,), (8,))),
        MASK,
        *map(Fixed, np.float32([0.1, 0.02, 0.05, 0.01, 0.03])),
        *map(Fixed, np.uint8([40, 0, 128, 3, 60])),
        outputs=2,
    ),
    case("ms.Attention", 13, TOKENS, weights(16, 48), weights(48), MASK, num_heads=2),
    case(
        "ms.Attention",
        13,
        TOKENS,
        weights(16, 48),
        weights(48),
        None,
        floats(2, 2, 2, 3, 8),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case(
        "ms.MultiHeadAttention",
        13,
        TOKENS,
        TOKENS * 2,
        -TOKENS,
        weights(48),
        MASK,
        floats(1, 2, 5, 5),
        num_heads=2,
    ),
    case("ms.RotaryEmbedding", 13, TOKENS, np.array([2]), weights(9, 4), weights(9, 4), interleaved=1),
    case(
        "ms.GroupQueryAttention",
        13,
        floats(1, 1, 32),
        floats(1, 1, 16),
        -floats(1, 1, 16),
        PAST,
        -PAST,
        np.array([3], "i4"),
        np.array(4, "i4"),
        weights(9, 8),
        weights(9, 8),
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
        local_window_size=2,
        outputs=3,
    ),
    case(
        "ms.GroupQueryAttention",
        13,
        floats(1, 3, 64),
        None,
        None,
        PAST,
        -PAST,
        np.array([2], "i4"),
        np.array(3, "i4"),
        num_heads=2,
        kv_num_heads=1,
        outputs=3,
    ),
]
CASES = OLDER + FORMS + INTEGERS + FUSED


def compared(operator, opset, inputs, attributes, **options):
    attributes = dict(attributes)
    tolerance = attributes.pop("tolerance", 2e-5)
    return assert_as_peer(*single(operator, opset, inputs, **attributes), tolerance=tolerance, **options)


@pytest.mark.parametrize(("operator", "opset", "inputs", "attributes"), CASES)
def test_an_operator_means_what_it_does_to_onnx_runtime(operator, opset, inputs, attributes):
    compared(operator, opset, inputs, attributes, **REFERENCE)


@pytest.mark.slow
@pytest.mark.parametrize(("operator", "opset", "inputs", "attributes"), FORMS + INTEGERS)
def test_an_operator_has_generated_code(operator, opset, inputs, attributes):
    compared(operator, opset, inputs, attributes, devices=["cpu"], cache=False)


def test_an_average_that_the_standard_and_onnx_runtime_dispute_is_refused():
    model, _ = single("AveragePool", 19, [floats(1, 1, 8)], **DILATED, count_include_pad=1)
    with pytest.raises(atoll.ModelError, match="does not have count_include_pad"):
        atoll.compile(model.SerializeToString(), **REFERENCE)


def test_a_steady_signal_has_the_phases_that_onnx_runtime_gives():
    window = Fixed(np.hanning(21)[:20], "f4")
    model, feed = single("STFT", 17, [np.full((1, 20), 0.3, "f4"), Fixed(5), window])
    [ours] = atoll.compile(model.SerializeToString(), **REFERENCE).run(*feed.values())
    ours, theirs = (each.view(np.complex64).ravel() for each in (ours, *peer(model).run(None, feed)))
    assert np.linalg.norm((ours - theirs)[2:]) < 0.4 * np.linalg.norm(theirs[2:])


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [20000], "mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomUniformLike", [floats(100, 200)], {"low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("Bernoulli", [np.full(20000, 0.2, "f4")], {}, 0.2, 0.4),
        ("Multinomial", [np.log([[1, 4]], dtype="f4")], {"sample_size": 20000}, 0.8, 0.4),
    ],
)
def test_random_numbers_have_their_distribution(operator, inputs, attributes, mean, deviation):
    model = single(operator, 18, inputs, seed=1.0, **attributes)[0].SerializeToString()
    net = atoll.compile(model, **REFERENCE)
    [first], [second] = net.run(*inputs), net.run(*inputs)
    assert first.mean() == pytest.approx(mean, abs=deviation / 25)
    assert first.std() == pytest.approx(deviation, rel=0.04)
    assert (first != second).any()
    np.testing.assert_array_equal(atoll.compile(model, **REFERENCE).run(*inputs)[0], first)
