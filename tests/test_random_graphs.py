"""On random graphs, `cpu` gives what `reference` gives, and `reference` what LiteRT gives.

ATOLL_RANDOM_GRAPHS sets how many graphs of each type are tried.
"""

import itertools
import os
from dataclasses import replace

import numpy as np
import pytest

from atoll.operators.arithmetic import dequantize, quantize
from tests.random_graphs import KINDS, RandomGraph, alone, described, inputs_for
from tests.running import assert_same, in_litert, on_defaults, on_reference

CASES = list(itertools.product(KINDS, range(int(os.environ.get("ATOLL_RANDOM_GRAPHS", "12")))))

# LiteRT has no kernel of this type, or one that strays from the mathematics. Its float kernel stands in.
IN_FLOATS = {
    "float32": "",
    "int8": "RESIZE_BILINEAR",
    "uint8": "ABS SQUARED_DIFFERENCE",
    "int16": "ARG_MAX ARG_MIN DEPTH_TO_SPACE SPACE_TO_DEPTH HARD_SWISH SQUARED_DIFFERENCE "
    "GELU TANH PRELU RESIZE_BILINEAR",
}


def assert_close(got, wanted):
    """Integers are equal, and floats differ by no more than the order of their sums explains."""
    for one, other in zip(got, wanted, strict=True):
        tolerance = 1e-4 * np.abs(other).max(initial=1) if other.dtype.kind == "f" else 0
        assert_same([one], [other], tolerance)


def check_cpu(graph, inputs, **settings):
    wanted = on_reference(graph).run(*inputs)
    for fuse, reuse in itertools.product([True, False], repeat=2):
        net = on_defaults(graph, fuse=fuse, reuse_buffers=reuse, **settings)
        net.run(*inputs_for(graph, 1))  # What an earlier run leaves in the workspace must not matter.
        assert_close(net.run(*inputs), wanted)


@pytest.mark.parametrize(("kind", "seed"), CASES)
@pytest.mark.slow
def test_cpu_equals_the_reference(kind, seed):
    graph = RandomGraph(seed, kind, magnify=4 if seed % 4 == 1 else 1).graph  # Some are worth two threads.
    print(described(graph))
    check_cpu(graph, inputs_for(graph, 0), threads=1 + seed % 2)


def in_floats(node, values):
    def widened(tensor):
        return (
            replace(tensor, dtype=np.dtype("float32"), quantization=None, data=None)
            if tensor.quantized
            else tensor
        )

    twins = {tensor: widened(tensor) for tensor in (*node.operands, node.output)}
    reals = {twins[t]: dequantize(values.get(t, t.data), t) for t in node.operands}
    single = alone(replace(node, inputs=[twins[t] for t in node.inputs], outputs=[twins[node.output]]))
    [result] = in_litert(single, "reference").run(*(reals[tensor] for tensor in single.inputs))
    return [quantize(result, node.output)]


def check_litert(graph, inputs):
    """Each node on the reference's own inputs, since differences of one step would add up through a graph."""
    tensors = [tensor for node in graph.nodes for tensor in node.outputs]
    values = dict(zip(graph.inputs, inputs, strict=True))
    values.update(
        zip(tensors, on_reference(graph, outputs=[t.name for t in tensors]).run(*inputs), strict=True)
    )
    for node in graph.nodes:
        got, single = [values[tensor] for tensor in node.outputs], alone(node)
        if node.operator in IN_FLOATS[graph.inputs[0].dtype.name].split():
            wanted = in_floats(node, values)
        else:
            wanted = in_litert(single, "reference").run(*(values[tensor] for tensor in single.inputs))
        if node.output.quantized:
            assert_same(got, wanted, 1)
        else:
            assert_close(got, wanted)


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_the_reference_agrees_with_litert(kind, seed):
    graph = RandomGraph(seed, kind).graph
    print(described(graph))
    check_litert(graph, inputs_for(graph, 0))
