"""What float Winograd pays to look for outliers, which should be under 3%, and what it pays on finding them.

python -m benchmarks.outliers
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import partial
from unittest import mock

import numpy as np

import atoll
from atoll.devices.cpu.generating.kernels.outliers import Mending, Surveying
from atoll.devices.cpu.generating.kernels.transform import Evaluating, Transform
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Operand
from benchmarks.timing import alternate

LAYERS = ((32, 16), (32, 32), (56, 64), (28, 128), (14, 256), (7, 512))  # A side's pixels, and channels.


def layer(side: int, channels: int) -> atoll.Graph:
    b, weights = atoll.Builder(), np.random.default_rng(0).normal(0, 0.05, (channels, 3, 3, channels))
    return b.build(
        b.conv2d(b.input("x", (1, side, side, channels)), weights, padding="SAME", activation="RELU")
    )


def unguarded(graph: atoll.Graph, threads: int) -> atoll.Net:
    """The same plan, with the plain transforms."""

    def first(kernel: Surveying, v: Vectors, operands: Sequence[Operand]) -> None:
        Evaluating.tile(kernel, v, operands)

    def second(kernel: Mending, v: Vectors, operands: Sequence[Operand]) -> None:
        Transform.tile(kernel, v, [operands[0], *operands[-1 - kernel.last.operands :]])

    with mock.patch.object(Surveying, "tile", first), mock.patch.object(Mending, "tile", second):
        return atoll.compile(graph, devices=["cpu"], threads=threads, cache=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    print("| Layer | Unguarded, µs | Ordinary data | One outlier | An outlier in every tile |")
    print("|---|---|---|---|---|")
    for side, channels in LAYERS:
        graph = layer(side, channels)
        plain, guarded = (
            unguarded(graph, threads),
            atoll.compile(graph, devices=["cpu"], threads=threads, cache=False),
        )
        ordinary = np.random.default_rng(1).standard_normal((1, side, side, channels), np.float32).clip(0)
        one, many = ordinary.copy(), ordinary.copy()
        one[0, 2, 2, 0] = many[0, ::4, ::4, 0] = 1e30
        calls = [partial(plain.run, ordinary), *(partial(guarded.run, x) for x in (ordinary, one, many))]
        base, *others = alternate(calls, rounds=15).min(axis=0)
        ratios = " | ".join(f"{each / base:.3f}" for each in others)
        print(f"| {side}x{side}x{channels} | {base * 1e6:.0f} | {ratios} |")


if __name__ == "__main__":
    main()
