"""Constant weights are packed however they arrive, and narrow ones stay narrow."""

from dataclasses import replace

import numpy as np
import pytest

import atoll
from atoll.formats.tflite import read, write
from atoll.graph import Graph, Node, Quantization, Tensor
from atoll.graph.serial import deserialise, serialise
from tests.cpu.harness import RUNNABLE, Trial, assert_identical
from tests.operators.harness import F32, I32, Form, case, constant, fed, fixed

FLOAT = np.dtype("float32")
TARGETS = [pytest.param(name, marks=pytest.mark.slow) if name != "avx2" else name for name in RUNNABLE]


def noise(shape):
    return np.random.default_rng(1).normal(size=shape).astype(FLOAT)


def in_blocks(shape, block, bits=4, zero_points=False):
    random, counts = np.random.default_rng(0), [-(-size // n) for size, n in zip(shape, block, strict=True)]
    dtype, least = (np.uint8, 0) if zero_points else (np.int8, -(2 ** (bits - 1)))
    data = random.integers(least, least + 2**bits, shape).astype(dtype)
    scales = random.uniform(0.01, 0.1, counts).astype(np.float32 if zero_points else np.float16)
    zeros = random.integers(0, 2**bits, counts) if zero_points else 0
    storage = f"{'u' * zero_points}int{bits}" if bits < 8 else None
    return Tensor("w", shape, data.dtype, Quantization.blockwise(block, scales, zeros), data, storage=storage)


def real(w):
    grid = np.ix_(*(np.arange(size) // n for size, n in zip(w.shape, w.blocks.shape, strict=True)))
    return (w.data.astype(float) - w.blocks.zero_points[grid]) * w.blocks.scales[grid]


def graph_of(x, *steps):
    """Each step is an operator, its inputs and its attributes. `...` is the last step's result."""
    nodes = []
    for operator, inputs, attributes in steps:
        inputs = [nodes[-1].output if each is ... else each for each in inputs]
        nodes.append(Node(operator, inputs, [Tensor(f"t{len(nodes)}", (), FLOAT)], attributes))
    return Graph([x], nodes[-1].outputs, nodes)


LAYOUTS = {
    "four bits": (1, (45, 96), (1, 32), 4, False),
    "zero points and a short block": (7, (19, 75), (1, 16), 4, True),
    "blocks of rows": (3, (21, 64), (4, 32), 2, False),
    "whole rows": (2, (9, 37), (1, 64), 4, False),
    "bytes": (5, (17, 64), (1, 32), 8, False),
    "bytes with zero points": (1, (33, 48), (1, 24), 8, True),
    "many rows": (25, (27, 75), (1, 16), 4, True),
    "many rows of bytes": (24, (16, 64), (1, 32), 8, False),
    "columns": (2, (12, 10), (4, 1), 4, True),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_give_what_the_reference_gives(layout, weights_only, target):
    rows, *form = LAYOUTS[layout]
    w = in_blocks(*form)
    x, bias = Tensor("x", (rows, w.shape[1]), FLOAT), fixed(w.shape[:1])
    graph = graph_of(x, ("FULLY_CONNECTED", [x, w, bias], {"weights_only": weights_only}))
    values = noise(x.shape)
    values[1:2] = 0
    [wanted] = atoll.compile(graph, devices=["reference"], cache=False).run(values)
    assert_identical([wanted], [np.float32(values @ real(w).T + bias.data)], 1e-5 if weights_only else 0.02)
    trial = Trial(graph, target, threads=2)
    for _ in range(2):
        [got] = trial.run(values)
        assert_identical([got], [wanted])
        assert (got[1:2] == bias.data).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layout", ["four bits", "bytes with zero points", "columns"])
def test_an_input_in_blocks_keeps_an_outlier_to_its_own(layout, target):
    w = in_blocks(*LAYOUTS[layout][1:])
    w.data[:, 0] = w.blocks.zero_points[np.arange(w.shape[0]) // w.blocks.shape[0], 0]
    x = Tensor("x", (7, w.shape[1]), FLOAT)
    graph, values = graph_of(x, ("FULLY_CONNECTED", [x, w], {"blockwise_input": True})), noise(x.shape)
    values[1], values[2, 3], values[3, 3], values[4] = 0, np.inf, np.nan, values[4] * 1e-38
    values[0, : w.blocks.shape[1]] = 0
    values[0, 0] = 1e6  # It meets only weights of zero.
    [wanted] = atoll.compile(graph, devices=["reference"], cache=False).run(values)
    assert np.isnan(wanted[2:4]).all()
    assert_identical([wanted[[0, 1, 5]]], [np.float32(values[[0, 1, 5]] @ real(w).T)], 0.02)
    assert_identical(Trial(graph, target, threads=2).run(values), [wanted])


def test_an_input_in_blocks_needs_whole_blocks():
    x = Tensor("x", (1, 40), FLOAT)
    graph = graph_of(x, ("FULLY_CONNECTED", [x, in_blocks((4, 40), (1, 16))], {"blockwise_input": True}))
    with pytest.raises(atoll.ModelError, match="whole blocks"):
        atoll.compile(graph, cache=False)


def test_blocks_agree_with_litert():
    pytest.importorskip("ai_edge_litert")
    from tests.formats.support import in_litert

    w, x = in_blocks((16, 128), (1, 32)), Tensor("x", (3, 128), FLOAT)
    w.blocks.scales.view(np.uint32)[...] &= 0xFFFF0000  # XNNPACK rounds them to bfloat16.
    model, values = write(graph_of(x, ("FULLY_CONNECTED", [x, w, None], {}))), noise(x.shape)
    assert_identical(atoll.compile(model, cache=False).run(values), in_litert(model, values), 1e-4)


@pytest.mark.parametrize("copied", [lambda g: read(write(g)), lambda g: deserialise(*serialise(g))])
def test_blocks_are_saved_as_they_are(copied):
    w, x = in_blocks((6, 20), (4, 8), zero_points=True), Tensor("x", (1, 20), FLOAT)
    again = copied(graph_of(x, ("FULLY_CONNECTED", [x, w], {}))).nodes[0].input(1)
    assert (again.storage, again.blocks.shape) == ("uint4", (4, 8))
    np.testing.assert_array_equal(real(again), real(w))


@pytest.mark.parametrize(
    "path", ["product", "transposed", "matrix product", "by channel", "lookup", "gather", "dynamic range"]
)
def test_four_bits_stay_four_bits(path):
    w, x = in_blocks((256, 256), (1, 64)), Tensor("x", (2, 256), FLOAT)
    values, matrix, tolerance = noise(x.shape), real(w), 1e-5
    steps = [("DEQUANTIZE", [w], {}), ("FULLY_CONNECTED", [x, ...], {})]
    if path == "transposed":
        steps.insert(1, ("TRANSPOSE", [..., constant([1, 0])], {}))
        w.data, w.quantization = w.data.T, Quantization.blockwise((64, 1), w.blocks.scales.T)
    elif path == "matrix product":
        steps[1] = "BATCH_MATMUL", [x, ...], {"adj_y": True}
    elif path in ("by channel", "dynamic range"):
        scales = w.blocks.scales[:, 0]
        w.quantization, matrix = Quantization(tuple(scales.tolist()), (0,) * 256), w.data * scales[:, None]
        if path == "dynamic range":
            steps, tolerance = [("FULLY_CONNECTED", [x, w], {})], 0.02
    wanted = values @ matrix.T
    if path in ("lookup", "gather"):
        x, values = replace(x, shape=(3,), dtype=np.dtype("int32")), np.int32([255, 0, 7])
        steps = (
            [steps[0], ("GATHER", [..., x], {})] if path == "gather" else [("EMBEDDING_LOOKUP", [x, w], {})]
        )
        wanted = matrix[values]
    trial = Trial(graph_of(x, *steps), RUNNABLE[-1])
    assert_identical(trial.run(values), [np.float32(wanted)], tolerance)
    assert 0.5 * w.size <= trial.device.weight_bytes < 0.65 * w.size


@pytest.mark.parametrize("operator", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_four_bits_with_a_zero_point_for_each_row_stay_four_bits(operator):
    w = in_blocks((256, 256), (1, 256), zero_points=True)
    matrix, lists = real(w), (w.blocks.scales, w.blocks.zero_points)
    w.quantization = Quantization(*(tuple(each.ravel().tolist()) for each in lists))
    values = noise((1, 256)) if operator == "FULLY_CONNECTED" else np.int32([3, 200])
    x = Tensor("x", values.shape, values.dtype)
    trial = Trial(graph_of(x, (operator, [x, w], {})), RUNNABLE[-1])
    assert_identical(trial.run(values), [np.float32(values @ matrix.T if x.rank == 2 else matrix[values])])
    assert trial.device.weight_bytes < 0.65 * w.size


def repeated(x, w, steps):
    """x times w so many times, in a loop that is given w as an operand."""

    def like(*tensors):
        return [Tensor(each.name, each.shape, each.dtype) for each in tensors]

    (n, y, matrix), inner = like(steps, x, w), like(steps, x, w)
    fewer, product, going = *like(steps, x), Tensor("going", (), np.dtype(bool))
    nodes = [Node("SUB", [n, constant(1)], [fewer]), Node("BATCH_MATMUL", [y, matrix], [product])]
    body = Graph([n, y, matrix], [fewer, product, matrix], nodes)
    condition = Graph(inner, [going], [Node("GREATER", [inner[0], constant(0)], [going])])
    return Node(
        "WHILE", [steps, x, w], like(steps, x, w), {"cond_subgraph": condition, "body_subgraph": body}
    )


@pytest.mark.slow
@pytest.mark.parametrize("path", ["reshape", "transpose", "dequantize", "cast", "broadcast", "loop"])
def test_weights_are_packed_by_whatever_path_they_come(path):
    x, steps = Tensor("x", (2, 3, 512), FLOAT), Tensor("steps", (), np.dtype("int32"))
    operator, inputs = {
        "reshape": ("RESHAPE", [fixed((512 * 512,)), constant([1, 512, 512])]),
        "dequantize": ("DEQUANTIZE", [fixed((512, 512), Form("int8", 0.01))]),
        "cast": ("CAST", [fixed((512, 512), Form("int8"))]),
        "broadcast": ("BROADCAST_TO", [fixed((512, 1)), constant([2, 512, 512])]),  # Too large to fold.
    }.get(path, ("TRANSPOSE", [fixed((512, 512), F32, -0.1, 0.1), constant([1, 0])]))
    graph, values = graph_of(x, (operator, inputs, {}), ("BATCH_MATMUL", [x, ...], {})), [noise(x.shape)]
    if path == "loop":
        loop = repeated(x, graph.nodes[0].output, steps)
        graph, values = (
            Graph([x, steps], loop.outputs[1:2], [graph.nodes[0], loop]),
            [*values, np.array(2, "i4")],
        )
    trial = Trial(graph, RUNNABLE[-1])
    assert_identical(
        trial.run(*values), atoll.compile(graph, devices=["reference"], cache=False).run(*values)
    )
    assert "floats" in trial.device.paths and "run-time weights" not in trial.device.paths


def test_any_operator_may_read_a_constant_in_blocks():
    w, x = in_blocks((3, 4, 6), (2, 2, 4), zero_points=True), Tensor("x", (6,), FLOAT)
    [got] = atoll.compile(graph_of(x, ("ADD", [x, w], {})), cache=False).run(np.ones(6, np.float32))
    np.testing.assert_allclose(got, real(w) + 1, atol=1e-6)


I8, W8, W4 = Form("int8", 0.05, 3), Form("int8", 0.01), Form("int8", 0.1, storage="int4")
I16, WIDE = Form("int16", 0.001, 700), Form("int16", 0.1, -50)


def transposed(shape, w, x, *bias, operator="TRANSPOSE_CONV", **attributes):
    return case(operator, constant(shape, I32), w, x, *bias, **{"padding": "SAME", **attributes})


def strides(h, w):
    return {"stride_h": h, "stride_w": w}


PRODUCTS = [
    case("FULLY_CONNECTED", fed((2, 64), I8), fixed((19, 64), W4, -8, 7), out=Form("int8", 0.5, 1)),
    case("CONV_2D", fed((1, 5, 6, 8)), fixed((20, 2, 2, 8), W4, -8, 7), padding="SAME"),
    case("FULLY_CONNECTED", fed((2, 24)), fed((9, 24), W8)),
    case("FULLY_CONNECTED", fixed((20, 9)), fed((2, 9)), fixed((2,)), fused_activation_function="RELU"),
    case("FULLY_CONNECTED", fed((2, 24), I16), fixed((19, 24), W8), out=WIDE),
    case("CONV_2D", fed((1, 4, 5, 3), I16), fixed((9, 3, 3, 3), W8), out=WIDE, padding="SAME"),
    case("DEPTHWISE_CONV_2D", fed((1, 4, 5, 3), I16), fixed((1, 3, 3, 3), W8), out=WIDE, padding="SAME"),
    case("CONV_2D", fed((2, 4, 5, 3)), fed((9, 3, 3, 3), W8), padding="SAME"),
    case("BATCH_MATMUL", fed((2, 3, 5, 18)), fixed((3, 18, 21))),
    case("BATCH_MATMUL", fed((5, 18)), fixed((2, 1, 21, 18), W8), adj_y=True),
    case("BATCH_MATMUL", fed((2, 18, 5)), fed((2, 18, 21), W8), adj_x=True),
    case("BATCH_MATMUL", fed((3, 5, 18), I8), fixed((3, 18, 21), I8), out=Form("int8", 2.0, 1)),
    case("BATCH_MATMUL", fixed((2, 21, 18), I8), fed((2, 18, 3), I8), out=Form("int8", 2.0, 1)),
    transposed([2, 7, 9, 5], fixed((5, 3, 4, 6), W8), fed((2, 4, 3, 6)), fixed((5,)), **strides(2, 3)),
    transposed([1, 8, 6, 5], fed((5, 3, 3, 6), W8), fed((1, 4, 3, 6)), out=F32, **strides(2, 2)),
    transposed([1, 8, 6, 5], fed((5, 3, 3, 6), W8), fed((1, 4, 3, 6), I8), **strides(2, 2)),
    transposed([1, 8, 6, 5], fed((5, 3, 3, 6)), fed((1, 4, 3, 6)), fixed((5,)), **strides(2, 2)),
    transposed([1, 40, 3, 2], fixed((2, 1, 2, 3), W8), fed((1, 2, 1, 3), I8), **strides(20, 10**6)),
    *(
        transposed(
            [1, 6, 4, 3, 2],
            fixed((3, 2, 2, 2, 3)),
            fed((1, 3, 2, 3, 3)),
            operator="CONV_3D_TRANSPOSE",
            **strides(2, 1),
            stride_d=2,
            dilation_d_factor=dilation,
        )
        for dilation in (1, 2)
    ),
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("product", PRODUCTS, ids=str)
def test_generated_code_takes_every_product(product, target):
    node = product.node()
    atoll.operators.infer(node)
    wanted = atoll.operators.operator_of(node).evaluate(node, *product.arrays)  # Whole, and not expanded.
    assert_identical(Trial(product.model(), target).run(*product.feeds), wanted)


@pytest.mark.parametrize(
    "product",
    [
        case("BATCH_MATMUL", fed((1, 4, 32)), fixed((1, 32, 48))),
        case("BATCH_MATMUL", fed((3, 4, 32)), fixed((3, 32, 48))),
        case("BATCH_MATMUL", fixed((48, 32)), fed((32, 1)), out=F32),
    ],
    ids=["one batch", "several", "on the left"],
)
def test_constant_factors_are_packed(product):
    paths = Trial(product.model(), RUNNABLE[-1]).device.paths
    assert "floats" in paths and "run-time weights" not in paths


def test_a_short_text_does_not_wait_for_all_weights_to_be_widened():
    x = Tensor("x", (1, 64), FLOAT, signature=(-1, 64))
    graph = graph_of(x, ("FULLY_CONNECTED", [x, in_blocks((96, 64), (1, 32))], {"weights_only": True}))
    net = atoll.compile(graph, devices=["cpu"], cache=False)
    for rows in (3, 50, 5):
        net.run(np.ones((rows, 64), FLOAT))
    kernels = net.profile(np.ones((5, 64), FLOAT), runs=1).kernels
    assert [kernel.label for kernel in kernels].count("FULLY_CONNECTED") == 1
