"""Sizes that vary: how often atoll compiles, what a new length costs, and how one program compares.

python -m benchmarks.sizes
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import atoll
from atoll.compiler import steps
from atoll.system import processor
from benchmarks.networks import Layers
from benchmarks.timing import alternate, seconds

MOST_COMPILES, MOST_EXTRA_SECONDS = 3, 0.2e-3
RANDOM = np.random.default_rng(0)


def weights(*shape: int) -> np.ndarray:
    return RANDOM.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)


def encoder(width: int = 384, heads: int = 12) -> atoll.Graph:
    """Four layers of MiniLM's size."""
    b = atoll.Builder()
    x = b.input("x", (1, None, width))
    length = b.node("STRIDED_SLICE", b.node("SHAPE", x), [1], [2], [1], shrink_axis_mask=1)

    def normalised(x: atoll.Tensor) -> atoll.Tensor:
        x = b.subtract(x, b.mean(x, -1, keep_dims=True))
        return b.multiply(x, b.node("RSQRT", b.add(b.mean(b.node("SQUARE", x), -1, keep_dims=True), 1e-6)))

    def split(x: atoll.Tensor) -> atoll.Tensor:
        shape = b.node("PACK", 1, length, heads, width // heads)
        return b.transpose(
            b.node("RESHAPE", b.fully_connected(x, weights(width, width)), shape), (0, 2, 1, 3)
        )

    for _ in range(4):
        scores = b.softmax(b.node("BATCH_MATMUL", split(x), split(x), adj_y=True), (width / heads) ** -0.5)
        mixed = b.reshape(b.transpose(b.matmul(scores, split(x)), (0, 2, 1, 3)), (1, -1, width))
        x = normalised(b.add(x, b.fully_connected(mixed, weights(width, width))))
        wide = b.node("GELU", b.fully_connected(x, weights(4 * width, width)))
        x = normalised(b.add(x, b.fully_connected(wide, weights(width, 4 * width))))
    return b.build(b.mean(x, 1))


def vocoder(channels: int = 256) -> atoll.Graph:
    """As MelGAN: each stage lengthens the signal, and halves its channels."""
    b = atoll.Builder()
    x = b.conv2d(b.input("mel", (1, 1, None, 80)), weights(channels, 1, 7, 80))
    leaky = partial(b.node, "LEAKY_RELU", alpha=0.2)
    for stride in (8, 4, 2):
        x = b.transpose_conv2d(leaky(x), weights(channels // 2, 1, 2 * stride, channels), stride=(1, stride))
        channels //= 2
        for dilation in (1, 3, 9):
            y = b.conv2d(leaky(x), weights(channels, 1, 3, channels), dilation=(1, dilation))
            x = b.add(x, b.conv2d(leaky(y), weights(channels, 1, 1, channels)))
    return b.build(b.tanh(b.conv2d(leaky(x), weights(1, 1, 7, channels))))


def images(separable: bool) -> atoll.Graph:
    """Five strides, with blocks as in MobileNet or in ResNet."""
    n = Layers("float32")
    x = n.conv(n.b.input("image", (1, None, None, 3)), 32, 3, stride=2)
    for channels in (64, 128, 256, 512):
        for stride in (2, 1, 1):
            y = n.depthwise(x, stride=stride) if separable else n.conv(x, channels, 3, stride=stride)
            y = n.conv(y, channels, 1 if separable else 3)
            x = y if stride > 1 else n.node("ADD", x, y)
    return n.b.build(n.b.mean(x, (1, 2)))


def size_of(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def measure(build: Callable[[], atoll.Graph], threads: int) -> None:
    graph = build()
    pattern = graph.inputs[0].signature or ()
    inputs = {n: weights(*(n if size < 0 else size for size in pattern)) for n in range(4, 65)}
    counting = mock.patch.object(steps, "compile_steps", side_effect=steps.compile_steps)
    with tempfile.TemporaryDirectory() as folder, counting as compiles:
        net, seen, extras = atoll.compile(graph, threads=threads, cache=folder), set(), []
        total, sizes = 0.0, list[int]()
        for length in RANDOM.integers(4, 65, 100).tolist():
            before, run = compiles.call_count, partial(net.run, inputs[length])
            total += (first := seconds(run))
            if compiles.call_count > before:
                sizes.append(size_of(folder))
            if length not in seen and compiles.call_count == before:
                extras.append(first - seconds(run))
            seen.add(length)
        count = compiles.call_count
    stored = sum(tensor.nbytes for tensor in graph.tensors() if tensor.data is not None)
    print(f"{build.__name__}: 100 calls take {total:.2f} s and {count} compiles (target {MOST_COMPILES})")
    steps_up = ", then ".join(f"{size / stored:.2f}" for size in sizes)
    print(f"  the cache is {steps_up} times the weights, of which 1 is its copy of the model")
    print(f"  a new length costs {np.median(extras) * 1e3:+.3f} ms (target {MOST_EXTRA_SECONDS * 1e3})")
    for length in (4, 9, 16, 27, 40, 64):
        compare(f"length {length:2}", graph, net, inputs[length], threads)


def measure_images(separable: bool, threads: int) -> None:
    print("separable images:" if separable else "dense images:")
    net = atoll.compile(graph := images(separable), threads=threads)
    for size in ((256, 256), (320, 352)):
        net.run(weights(1, *size, 3))
    for height, width in ((96, 128), (224, 224), (300, 340)):
        compare(f"{height:3} by {width}", graph, net, weights(1, height, width, 3), threads)


def compare(label: str, graph: atoll.Graph, net: atoll.Net, x: np.ndarray, threads: int) -> None:
    exact = atoll.compile(graph, threads=threads, input_shapes=[x.shape])
    ours, own = np.median(alternate([partial(net.run, x), partial(exact.run, x)]), axis=0)
    print(f"  {label}: {ours * 1e3:7.3f} ms, {ours / own:.2f} times its own code (target 1.1)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    print(processor.processor_name())
    for build in (encoder, vocoder):
        measure(build, threads)
    for separable in (True, False):
        measure_images(separable, threads)


if __name__ == "__main__":
    main()
