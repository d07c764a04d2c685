"""The corpus on a GPU."""

import io

import numpy as np
import pytest

import atoll
from tests import corpus
from tests.cpu.harness import assert_identical
from tests.cuda.harness import on_both, on_gpu, selectors
from tests.test_conformance import archive, vectors

SMALL = [
    "mlperf_kws_int8",
    "mobilenet_v1_025_128_uint8",
    "mlperf_resnet8_fp32",
    "microwakeword_okay_nabu_int8",
]
NARROW = ("int8", "uint8", "int16")
SHARES = 16


def inputs_of(net, seed):
    """Smooth noise, to which a network responds more as it does to a picture."""
    random, arrays = np.random.default_rng(seed), []
    for port in net.inputs:
        wave = np.sin(random.standard_normal(port.shape).ravel().cumsum() / 8).reshape(port.shape)
        dtype = np.dtype(port.dtype)
        if dtype.kind != "f":  # Wide integers are indices, which must be small.
            low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in NARROW else (0, 1)
            wave = np.rint(low + (wave + 1) / 2 * (high - low))
        arrays.append(wave.astype(dtype))
    return arrays


def check(name, selector, steps):
    path, kind = corpus.model(name), corpus.manifest()[name]["number_type"]
    net = on_gpu(path, "cpu", "reference", selector=selector)
    reference = atoll.compile(path, devices=["reference"], cache=False)
    # A row that is quantized at run time may round the other way, which is a whole step of 1 in 255.
    tolerance = 5e-2 if "hybrid" in name else 1e-3 if kind.startswith("float") else 1e-5
    for seed in range(steps):
        inputs = inputs_of(net, seed)
        assert_identical(net.run(*inputs), reference.run(*inputs), tolerance)
    return net


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_small_models_on_the_simulator(name, simulate):
    simulate(87, 8)
    assert {step.device for step in check(name, "", 2).plan} == {"cuda"}


@pytest.mark.parametrize("name", corpus.cpu_models())
def test_equals_the_reference(name, real_gpu):
    check(name, "", 3)


@pytest.mark.parametrize("name", ["mobilenet_v2_224_int8", "ssd_mobilenet_v1_300_uint8"])
def test_code_for_earlier_cards_equals_the_reference(name, real_gpu):
    for selector in selectors()[1:]:
        check(name, selector, 1)


@pytest.mark.parametrize("share", range(SHARES))
def test_androids_vectors(share, real_gpu):
    for vector in vectors()[share::SHARES]:
        model, name = archive().read(f"{vector['name']}.tflite"), vector["name"]
        arrays, net = np.load(io.BytesIO(archive().read(f"{name}.npz"))), on_gpu(model, "reference")
        inputs = [arrays[f"in{number}"] for number in range(len(net.inputs))]
        reference = atoll.compile(model, devices=["reference"], cache=False).run(*inputs)
        for number, got in enumerate(net.run(*inputs)):
            if got.dtype.kind == "f":
                pair = got.astype(np.float64), arrays[f"out{number}"].astype(np.float64)
                np.testing.assert_allclose(*pair, atol=vector["atol"], rtol=vector["rtol"], err_msg=name)
            else:
                np.testing.assert_array_equal(got, reference[number], name)


def onnx_network(quantized):
    """Two channels-first convolutions, as an exporter writes them. Quantized, it has pairs around each."""
    from onnx import TensorProto, helper, numpy_helper

    random, nodes, constants = np.random.default_rng(0), [], []

    def add(operator, *inputs, **attributes):
        names = [each if isinstance(each, str) else f"c{len(nodes)}_{n}" for n, each in enumerate(inputs)]
        constants.extend(
            numpy_helper.from_array(np.asarray(each), name)
            for each, name in zip(inputs, names, strict=True)
            if not isinstance(each, str)
        )
        nodes.append(helper.make_node(operator, names, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def rounded(x):
        form = np.float32(0.03), np.uint8(120)
        return add("DequantizeLinear", add("QuantizeLinear", x, *form), *form) if quantized else x

    y = rounded("x")
    for depth in (3, 16):
        levels, scale = random.integers(-127, 128, (16, depth, 3, 3), np.int8), np.float32(0.001)
        weights = add("DequantizeLinear", levels, scale, np.int8(0)) if quantized else levels * scale
        y = rounded(add("Relu", add("Conv", y, weights, pads=[1, 1, 1, 1])))
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, depth, 12, 12))]
        for name, depth in (("x", 3), (y, 16))
    ]
    graph = helper.make_graph(nodes, "network", *ports, constants)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    ).SerializeToString()


@on_both
@pytest.mark.parametrize("quantized", [False, True])
def test_a_network_from_onnx(quantized, gpu):
    model = onnx_network(quantized)
    net, reference = on_gpu(model), atoll.compile(model, devices=["reference"], cache=False)
    inputs = inputs_of(net, 0)
    assert_identical(net.run(*inputs), reference.run(*inputs), 0 if quantized else 2e-5)
