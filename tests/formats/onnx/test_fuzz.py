"""Damaged models give atoll's own errors. `python -m tests.formats.onnx.test_fuzz SECONDS` goes on."""

import random
import sys
import time
from contextlib import suppress
from itertools import count

import numpy as np

import atoll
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


def attempt(seed):
    with suppress(atoll.ModelError, atoll.InputError):
        net = atoll.compile(damaged(seed), **REFERENCE)
        if net.workspace_bytes < 1 << 24:
            net.run(*(np.ones(port.shape, port.dtype) for port in net.inputs))


def test_damage_gives_only_our_errors():
    for seed in range(300):
        attempt(seed)


if __name__ == "__main__":
    for seed in count():
        if time.process_time() > float(sys.argv[1]):
            sys.exit(print(f"{seed} models"))
        try:
            attempt(seed)
        except Exception as error:
            print(seed, repr(error)[:200], flush=True)
