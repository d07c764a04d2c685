import numpy as np
import pytest

import atoll
from atoll.passes.order import specialise
from tests.onnx.models import model
from tests.passes.support import checked_passes
from tests.running import assert_same, noise, on_defaults, on_reference, operators_of


class Paired:
    """Float operators between quantize pairs, as ONNX has them."""

    def __init__(self, seed=0, dtype="uint8", paired=True):
        self.b, self.random, self.dtype, self.paired = (
            atoll.Builder(),
            np.random.default_rng(seed),
            dtype,
            paired,
        )
        self.x = self.real(self.b.input("x", (1, 8, 6, 6), dtype, range=(-2, 3)))

    def real(self, x):
        return self.b.node("DEQUANTIZE", x, paired=self.paired)

    def stored(self, x, dtype=None):
        high = self.random.uniform(3, 5)
        return self.b.quantize(x, dtype or self.dtype, range=(-high / 2, high))

    def pair(self, x):
        return self.real(self.stored(x))

    def weights(self, shape, axis=0, dtype="int8"):
        scales = self.random.uniform(0.001, 0.003, shape[axis]).astype(np.float32)
        zero = 0 if dtype == "int8" else 128
        stored = self.random.integers(-127, 128, shape) + zero
        w = self.b.constant(stored, dtype, scale=scales, zero_point=[zero] * len(scales), axis=axis)
        return self.real(w), scales

    def conv(self, x, depthwise=False, whole_bias=True, dtype="int8"):
        b, channels = self.b, x.shape[1]
        w, scales = self.weights((channels, 1 if depthwise else channels, 3, 3), dtype=dtype)
        steps = self.random.integers(-999, 999, channels) + (0 if whole_bias else 0.4)
        [stored] = next(node.inputs for node in b._nodes if node.output is x)
        image = b.pad(b.transpose(x, (0, 2, 3, 1)), [(0, 0), (1, 1), (1, 1), (0, 0)])
        convolve, order = (b.depthwise_conv2d, (1, 2, 3, 0)) if depthwise else (b.conv2d, (0, 2, 3, 1))
        y = convolve(image, b.transpose(w, order), steps * scales * stored.scale, padding="VALID")
        return b.transpose(y, (0, 3, 1, 2))

    def pooled(self, x, pool):
        return self.b.transpose(pool(self.b.transpose(x, (0, 2, 3, 1)), 2), (0, 3, 1, 2))


# Each with whether any float is left between its pairs.
LAYERS = {
    "convolution": (lambda p: p.conv(p.x), False),
    "clamped": (lambda p: p.b.relu6(p.conv(p.x, dtype="uint8")), False),
    "depthwise": (lambda p: p.b.relu(p.conv(p.x, depthwise=True)), False),
    "matrix": (lambda p: p.b.matmul(p.x, p.weights((6, 5), axis=1)[0]), False),
    "dense": (lambda p: p.b.fully_connected(p.x, p.b.transpose(p.weights((6, 5), axis=1)[0], (1, 0))), False),
    "square": (lambda p: p.b.matmul(p.x, p.b.transpose(p.x, (0, 1, 3, 2))), False),
    "sum": (lambda p: p.b.relu(p.b.add(p.x, p.b.transpose(p.x, (0, 1, 3, 2)))), False),
    "sigmoid": (lambda p: p.b.sigmoid(p.x), False),
    "softmax": (lambda p: p.b.softmax(p.x), False),
    "mean": (lambda p: p.b.mean(p.x, (2, 3)), False),
    "maximum": (lambda p: p.pooled(p.x, p.b.max_pool2d), False),
    "joined": (lambda p: p.b.concatenate(p.b.split(p.x, 2, 1)[::-1], 1), False),
    "rescaled": (lambda p: p.b.concatenate([p.x, p.pair(p.b.sigmoid(p.x))], 1), False),
    "bias between steps": (lambda p: p.conv(p.x, whole_bias=False), True),
    "residual": (lambda p: p.b.relu(p.b.add(p.conv(p.x), p.x)), True),
    "depthwise residual": (lambda p: p.b.add(p.conv(p.x, depthwise=True), p.x), True),
}


def built(layer, *settings, result=None):
    p = Paired(*settings)
    return p.b.build(p.stored(LAYERS[layer][0](p), result))


@pytest.mark.parametrize("layer", LAYERS)
def test_operators_between_pairs_work_on_integers(layer):
    for seed, dtype, result in (0, "uint8", "uint8"), (1, "int8", "int8"), (2, "int8", "uint8"):
        graph = checked_passes(built(layer, seed, dtype, result=result), seed, steps=1)
        assert any(node.output.dtype.kind == "f" for node in graph.nodes) == LAYERS[layer][1]
        assert all(
            t.dtype.kind != "f" for node in graph.nodes if "CONV" in node.operator for t in node.operands
        )


@pytest.mark.parametrize(
    "layer", ["clamped", "square", "bias between steps", "residual", "depthwise residual"]
)
@pytest.mark.slow
def test_generated_code_gives_the_same_bits(layer):
    graph = built(layer)
    net = on_defaults(graph)
    assert [step.device for step in net.plan] == ["cpu"]
    assert_same(net.run(*noise(graph)), on_reference(graph).run(*noise(graph)))


@pytest.mark.parametrize("layer", ["convolution", "sigmoid"])
def test_pairs_that_the_model_does_not_mark_stay(layer):
    assert "DEQUANTIZE" in operators_of(specialise(built(layer, 0, "int8", False)))


def test_floats_that_are_also_an_output_stay():
    p = Paired()
    y = p.conv(p.x)
    graph = checked_passes(p.b.build([p.stored(p.b.relu(y)), y]), steps=1)
    assert operators_of(graph).count("CONV_2D") == 1


def test_scales_along_the_depth_leave_a_float_product():
    p = Paired()
    graph = checked_passes(p.b.build(p.stored(p.b.matmul(p.x, p.weights((6, 6), axis=0)[0]))), steps=1)
    assert operators_of(graph) == ["DEQUANTIZE", "BATCH_MATMUL", "QUANTIZE"]


def test_the_pairs_of_an_onnx_model_are_folded():
    source = model(
        """pairs (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y)
        <float s = {0.05}, uint8 z = {100}, int8[2, 2, 1, 1] w = {9, -70, 33, 120},
         float[2] ws = {0.01, 0.02},
         int32[2] b = {50, -80}, float[2] bs = {0.0005, 0.001}> {
            q = QuantizeLinear(x, s, z)
            real = DequantizeLinear(q, s, z)
            weights = DequantizeLinear<axis = 0>(w, ws)
            bias = DequantizeLinear<axis = 0>(b, bs)
            sums = Conv(real, weights, bias)
            result = QuantizeLinear(sums, s, z)
            y = DequantizeLinear(result, s, z)
        }"""
    )
    graph = specialise(atoll.load(source))
    [convolution] = [node for node in graph.nodes if node.operator == "CONV_2D"]
    assert [t.dtype.name for t in (*convolution.inputs, convolution.output)] == [
        "uint8",
        "int8",
        "int32",
        "uint8",
    ]
    [x] = noise(graph)
    sums = np.einsum("oi,nihw->nohw", [[9, -70], [33, 120]], np.rint(x / 0.05)) + np.c_[[50, -80]][..., None]
    assert_same(
        on_reference(source).run(x), [(sums * np.c_[[0.01, 0.02]][..., None] * 0.05).astype("f")], 0.0251
    )
