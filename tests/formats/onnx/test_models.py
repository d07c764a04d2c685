"""Real models agree with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from PIL import Image

import atoll
from tests.corpus import shared
from tests.cpu.harness import NATIVE, Trial
from tests.formats.onnx.support import peer

pytestmark = pytest.mark.slow

PICTURES = {  # The shape, and the range of the pixels.
    "yolox_nano_416_fp32": ((1, 3, 416, 416), 255),
    "yunet_640_fp32": ((1, 3, 160, 192), 255),
    "mobilefacenet_112_fp32": ((1, 3, 112, 112), 1),
    "deeplabv3_257_fp32": ((1, 257, 257, 3), 1),
    "realesrgan_x4_fp16": ((1, 3, 24, 32), 1),
    "deimv2_atto_320_fp32": ((1, 3, 320, 320), 1),
}


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


def assert_agrees(path, results, feed, share=0.001):
    """Within twice the distance between ONNX Runtime's own two results, and a share of their size."""
    answers = [peer(str(path), optimized).run(None, feed) for optimized in (True, False)]
    for got, *both in zip(results, *answers, strict=True):
        first, second = (each.astype(float) for each in both)
        assert got.shape == first.shape
        assert min(rms(got - first), rms(got - second)) <= 2 * rms(first - second) + share * rms(first)


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture(name):
    path, (shape, top) = shared("onnx", "files", f"{name}.onnx"), PICTURES[name]
    planar = shape[1] == 3
    photo = Image.open(shared("inputs", "grace_hopper.bmp")).resize(shape[:1:-1] if planar else shape[2:0:-1])
    pixels = np.asarray(photo) / 255 * top
    inputs = [(pixels.transpose(2, 0, 1) if planar else pixels)[None], np.array([[320, 320]])]
    feed = {port.name: x.astype(port.dtype) for port, x in zip(atoll.load(path).inputs, inputs, strict=False)}
    net = atoll.compile(path, input_shapes={name: x.shape for name, x in feed.items()}, devices=["cpu"])
    assert_agrees(path, net.run(*feed.values()), feed, 0.01 if "fp16" in name else 0.001)


def test_a_stream_over_a_hundred_steps():
    path, rng = shared("onnx", "files", "gtcrn_stream_fp32.onnx"), np.random.default_rng(0)
    net, session = atoll.compile(path, devices=["cpu"]), peer(str(path))
    ours = theirs = [np.zeros(port.shape, port.dtype) for port in net.inputs]
    for _ in range(100):
        frame = rng.normal(size=net.inputs[0].shape).astype(np.float32)
        ours = net.run(frame, *ours[1:])
        theirs = session.run(
            None, {port.name: x for port, x in zip(net.inputs, [frame, *theirs[1:]], strict=True)}
        )
    for got, wanted in zip(ours, theirs, strict=True):
        assert rms(got - wanted) <= 0.001 * rms(wanted)


@pytest.mark.parametrize("reader", ["MatMul", "Gemm", "Gather"])
def test_a_blocked_int4_constant_stays_as_small_as_it_is(reader):
    random, kinds = np.random.default_rng(0), onnx.TensorProto
    levels, scales = random.integers(-8, 8, (256, 256)), random.uniform(0.01, 0.1, (256, 4)).astype("f4")
    real, gathers = levels * scales.repeat(64, 1), reader == "Gather"
    x = np.int64([3, 255]) if gathers else random.normal(size=(2, 256)).astype("f4")
    constants = [
        onnx.helper.make_tensor(
            "w", kinds.INT4, levels.shape, (levels if gathers else levels.T).ravel().tolist()
        ),
        onnx.numpy_helper.from_array(scales if gathers else scales.T.copy(), "s"),
    ]
    nodes = [
        onnx.helper.make_node("DequantizeLinear", ["w", "s"], ["d"], axis=int(gathers), block_size=64),
        onnx.helper.make_node(reader, ["d", "x"] if gathers else ["x", "d"], ["y"]),
    ]
    given = onnx.helper.make_tensor_value_info("x", kinds.INT64 if gathers else kinds.FLOAT, x.shape)
    graph = onnx.helper.make_graph(nodes, "blocks", [given], [onnx.ValueInfoProto(name="y")], constants)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    trial = Trial(model.SerializeToString(), NATIVE[0])
    np.testing.assert_allclose(trial.run(x)[0], real[x] if gathers else x @ real.T, atol=1e-4)
    assert trial.device.weight_bytes < 0.65 * levels.size
