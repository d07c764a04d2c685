"""Damaged models give atoll's own errors.

`python -m tests.formats.onnx.test_fuzz SECONDS [FIRST]` goes on, with the default devices and under caps.
"""

import random
import sys
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import pytest

import atoll
from tests.formats.fuzz import campaign
from tests.formats.onnx.support import REFERENCE, single
from tests.formats.onnx.test_operators import CASES

NUMBERS = [0, 1, 2, 3, -1, -2, 7, 64, 2**16, 2**31 - 1, -(2**31), 2**63 - 1]


def damaged(seed):
    rng = random.Random(seed)
    operator, opset, inputs, attributes = rng.choice(CASES).values
    model, _ = single(operator, opset, inputs, **{k: v for k, v in attributes.items() if k != "tolerance"})
    graph, node = model.graph, model.graph.node[0]
    lists = [each.ints for each in node.attribute] + [each.dims for each in graph.initializer]
    sizes = [size for port in graph.input for size in port.type.tensor_type.shape.dim]
    match rng.randrange(8):
        case 0 if node.attribute:
            rng.choice(node.attribute).i = rng.choice(NUMBERS)
        case 1 | 2 if any(lists):
            chosen = rng.choice([each for each in lists if each])
            at = rng.randrange(len(chosen))
            chosen[at : at + 1] = rng.choices(NUMBERS, k=rng.choice([0, 1, 1, 2]))
        case 3 if sizes:
            rng.choice(sizes).dim_value = rng.choice(NUMBERS[:8])
        case 4:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
        case 5:
            other, node.domain = rng.choice(CASES).values[0].rpartition(".")[::-2]
            node.op_type = other
            del node.attribute[:]
        case 6 if graph.input:
            rng.choice(graph.input).type.tensor_type.elem_type = rng.randrange(18)
        case _:
            data = bytearray(model.SerializeToString())
            for _ in range(rng.randint(1, 3)):
                data[rng.randrange(-200, 200) % len(data)] = rng.randrange(256)
            return bytes(data)
    return model.SerializeToString()


def attempt(seed, settings=REFERENCE):
    with suppress(atoll.ModelError, atoll.InputError):
        net = atoll.compile(damaged(seed), **settings)
        if net.workspace_bytes < 1 << 24:
            net.run(*(np.ones(port.shape, port.dtype) for port in net.inputs))
        return "compiled"
    return "refused"


def test_damage_gives_only_our_errors():
    for seed in range(300):
        attempt(seed)


@pytest.mark.parametrize(("scale", "zero"), [(np.uint8(2), np.uint8(1)), (np.float32(2), np.float32(1))])
def test_a_scale_or_zero_point_of_the_wrong_type_is_refused(scale, zero):
    x, step, origin = np.ones((2, 3), np.uint8), np.float32(0.5), np.uint8(3)
    nodes = [onnx.helper.make_node("QLinearMul", [*"xszxabab"], ["y"], domain="com.microsoft")]
    constants = map(onnx.numpy_helper.from_array, map(np.array, (scale, zero, step, origin)), "szab")
    given = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, x.shape)
    graph = onnx.helper.make_graph(nodes, "g", [given], [onnx.ValueInfoProto(name="y")], list(constants))
    opsets = [onnx.helper.make_opsetid(*each) for each in (("", 17), ("com.microsoft", 1))]
    with pytest.raises(atoll.ModelError, match=r"must hold floats|must be an integer"):
        atoll.compile(onnx.helper.make_model(graph, opset_imports=opsets).SerializeToString())


@pytest.mark.parametrize("height", [1, 4])
def test_a_transform_of_float64_keeps_its_precision(height):
    b, x = atoll.Builder(), np.random.default_rng(0).normal(size=(4, 12))
    spectrum = b.node("RFFT2D", b.input("x", x.shape, "float64"), [height, 12], dtype="complex128")
    [got] = atoll.compile(b.build(spectrum)).run(x)
    np.testing.assert_allclose(got, np.fft.rfft2(x[:height]), atol=1e-12)


if __name__ == "__main__":
    sys.exit(campaign(partial(attempt, settings={"cache": False}), *map(int, sys.argv[1:])))
