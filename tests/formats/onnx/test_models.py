"""Real models agree with ONNX Runtime."""

import numpy as np
import pytest
from PIL import Image

import atoll
from tests.corpus import shared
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
