"""How time grows with the job. Ten times the nodes, the batch or the pixels should cost at most eleven times.

python -m benchmarks.scaling
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import atoll
from atoll.passes.order import specialise
from atoll.system import processor
from benchmarks.timing import Call, alternate, seconds

TARGET = 11.0


def network(blocks: int, shape: tuple[int, ...], dtype: str) -> atoll.Graph:
    """Residual blocks of four nodes each."""
    b, random = atoll.Builder(), np.random.default_rng(0)
    span: dict[str, Any] = {} if dtype == "float32" else {"range": (-4, 4)}
    x, channels = b.input("x", shape, dtype, **span), shape[3]
    for _ in range(blocks):
        y = b.conv2d(x, random.normal(0, 0.1, (4 * channels, 1, 1, channels)), activation="RELU6", **span)
        y = b.depthwise_conv2d(y, random.normal(0, 0.3, (1, 3, 3, 4 * channels)), activation="RELU6", **span)
        x = b.add(x, b.conv2d(y, random.normal(0, 0.05, (channels, 1, 1, 4 * channels)), **span), **span)
    return b.build(x)


def compiling(work: Callable[[atoll.Graph], object], nodes: int) -> list[float]:
    graphs = [network(count // 4, (1, 8, 8, 8), "int8") for count in (4, nodes, 10 * nodes)]
    return [min(seconds(partial(work, graph)) for _ in range(2)) for graph in graphs][1:]


def running(dtype: str, *shapes: tuple[int, ...]) -> list[float]:
    calls: list[Call] = []
    for shape in shapes:
        net = atoll.compile(network(4, shape, dtype), threads=1, cache=False)
        calls.append(partial(net.run, np.random.default_rng(0).normal(0, 20, shape).astype(dtype)))
    return list(np.median(alternate(calls), axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200, help="in the smaller graph that is compiled")
    nodes = parser.parse_args().nodes
    rows = {
        f"specialise, {nodes} nodes": partial(compiling, specialise, nodes),
        f"compile, {nodes} nodes": partial(compiling, partial(atoll.compile, cache=False), nodes),
    }
    for dtype in ("int8", "float32"):
        rows[f"run {dtype}, batch 1"] = partial(running, dtype, (1, 56, 56, 24), (10, 56, 56, 24))
        rows[f"run {dtype}, 56x56 pixels"] = partial(running, dtype, (1, 56, 56, 24), (1, 160, 196, 24))
    print(processor.processor_name())
    print(f"{'job':28}{'ms':>10}{'ten times it':>14}{'ratio':>8}")
    for name, measure in rows.items():
        small, large = measure()
        verdict = "" if large <= TARGET * small else f"  over {TARGET:g}"
        print(f"{name:28}{small * 1e3:10.2f}{large * 1e3:14.2f}{large / small:8.1f}{verdict}")


if __name__ == "__main__":
    main()
