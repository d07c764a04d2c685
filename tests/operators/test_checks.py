"""`infer` is the only safety net that generated code has."""

import os
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from atoll import InputError, ModelError, operators
from atoll.graph import Quantization
from atoll.graph.tensor import RESOURCE
from tests.operators.cases import CASES, I8, U8
from tests.operators.harness import BOOL, F32, I32, I64, Form, case, fed, fixed, given

pytestmark = pytest.mark.filterwarnings("error")

ROUNDS = int(os.environ.get("ATOLL_FUZZ_ROUNDS", 150))
NUMBERS = (0, 0, 1, 1, -1, -1, 2, 3, -2, -5, 7, 100, 2**15, 2**31 - 1, -(2**31))
REALS = (0.0, -1.0, 1e-45, 1e-30, 0.5, 1e30, 3e38, np.inf, np.nan)
DTYPES = "float32 float16 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool complex64"


def mutate(node, arrays, random):
    """Change one thing about a node, keeping each array true to its tensor."""
    position = random.randrange(len(node.inputs)) if node.inputs else None
    tensor, array = (None, None) if position is None else (node.inputs[position], arrays[position])
    anyone = random.choice([*node.operands, *node.outputs] or [None])
    change = random.randrange(11)
    if change == 0 and (defaults := operators.lookup(node.operator).defaults):
        key = random.choice(list(defaults))
        choices = {bool: (False, True), float: REALS, str: ("SAME", "VALID", "RELU", "TANH", "?")}
        value = random.choice(choices.get(type(defaults[key]), NUMBERS))
        node.attributes[key] = (value,) if isinstance(defaults[key], tuple | None) else value
    elif change == 1 and anyone:
        count = random.choice((1, 1, 1, 2, 3))
        scale, zero_point = float(np.float32(random.choice((*REALS, 0.1, 0.1)))), random.choice(NUMBERS)
        found = Quantization((scale,) * count, (zero_point,) * count, random.randint(-1, 4))
        anyone.quantization = random.choice((None, found, found, Quantization.single(0.3, 1)))
    elif change == 2:
        side = random.choice((node.inputs, node.outputs))
        if side and random.random() < 0.5:
            side.pop()
        elif side:
            side.append(side[-1] and replace(side[-1]))
        arrays[:] = (arrays + arrays[-1:])[: len(node.inputs)]
    elif change == 3 and node.outputs:
        random.choice(node.outputs).dtype = np.dtype(random.choice([*DTYPES.split(), RESOURCE]))
    elif tensor is not None:
        shape = list(array.shape)
        if change == 4:
            array = None if random.random() < 0.3 else np.zeros(shape, random.choice(DTYPES.split()))
        elif change == 5:
            tensor.data = array if tensor.data is None else None
        elif change == 6:
            shape[random.randint(0, len(shape)) :] = random.choice(([], [1], [2, 1], [0]))
        elif change in (7, 8) and shape:
            shape[random.randrange(len(shape))] = random.choice((0, 0, 1, 1, 2, 3, 8))
        elif array.size:
            array = array.copy()
            with np.errstate(all="ignore"):
                value = random.choice(REALS if array.dtype.kind == "f" else (*NUMBERS, 2**63 - 1, -(2**63)))
                array.flat[random.randrange(array.size)] = np.array(value).astype(array.dtype)
        if array is None:
            node.inputs[position] = arrays[position] = None
            return
        array = np.resize(array, shape).astype(array.dtype)
        tensor.shape, tensor.dtype, arrays[position] = array.shape, array.dtype, array
        tensor.data = None if tensor.data is None else array


def expand_fully(node):
    for part in operators.expand(node) or ():
        assert part.origins == node.origins
        expand_fully(part)


@pytest.mark.parametrize("name", sorted({each.operator for each in CASES}))
def test_a_mutated_node_is_refused_or_runs_as_inferred(name):
    random, seeds, ran = Random(name), [each for each in CASES if each.operator == name], 0
    for _ in range(ROUNDS):
        seed = random.choice(seeds)
        node, arrays = seed.node(), seed.arrays
        for _ in range(random.randint(1, 3)):
            mutate(node, arrays, random)
        try:
            operators.infer(node)
            shapes = [None if tensor.dynamic else tensor.shape for tensor in node.outputs]
            if operators.work(node) > 10**6 or any(tensor.size > 10**6 for tensor in node.outputs):
                continue
            expand_fully(node)
        except ModelError:
            continue
        frozen = [None if array is None else np.broadcast_to(array, array.shape) for array in arrays]
        try:
            results = operators.evaluate(node, frozen)
        except InputError:
            continue
        ran += 1
        for result, tensor, shape in zip(results, node.outputs, shapes, strict=True):
            assert result.dtype == tensor.dtype, node
            assert shape in (None, result.shape), node
    assert ran


IMAGE, FILTER = fed((1, 4, 4, 3)), fixed((2, 3, 3, 3))
REFUSALS = {
    "takes at least 2 inputs, not 1": case("ADD", fed((2,))),
    "input 1 is missing": case("ADD", fed((2,)), None),
    "needs 1 outputs, not 2": case("ABS", fed((2,)), out=[F32, F32]),
    r"\[2\] and \[3\] do not broadcast": case("MUL", fed((2,)), fed((3,))),
    "is integer, but must be float32": case("ADD", fed((2,)), fed((2,)), out=I32),
    "must have the type of": case("ADD", fed((2,), I32), fed((2,), I64)),
    "must be NONE or RELU": case("ADD", fed((2,)), fed((2,)), fused_activation_function="SIGN_BIT"),
    "positive, finite scale": case("RELU", fed((2,), Form("int8", np.inf))),
    "zero point outside": case("RELU", fed((2,), Form("int8", 0.1, 128))),
    "a scale for each channel": case("RELU", fed((2,), Form("int8", (0.1, 0.2))), out=I8),
    "stride_h must be positive": case("CONV_2D", IMAGE, FILTER, stride_h=0),
    "stride_w must be of type int": case("CONV_2D", IMAGE, FILTER, stride_w=1.5),
    "dilation .* must be positive": case("CONV_2D", IMAGE, FILTER, dilation_w_factor=-1),
    "reaches too far": case("CONV_2D", IMAGE, FILTER, dilation_w_factor=2**30),
    "too small for a window that spans 5": case(
        "CONV_2D", IMAGE, FILTER, padding="VALID", dilation_h_factor=2
    ),
    "does not fit the depth": case("CONV_2D", IMAGE, fixed((2, 1, 1, 2))),
    "a value for each of 2 channels": case("CONV_2D", IMAGE, FILTER, fixed((3,))),
    "along axis 3, not 0": case(
        "CONV_2D", fed((1, 4, 4, 2), I8), fixed((2, 1, 1, 2), Form("int8", (1, 2), 0, 3))
    ),
    "multiplier too large": case(
        "FULLY_CONNECTED", fed((2,), Form("int8", 1e30)), fixed((2, 2), Form("int8", 1e30))
    ),
    "output shape .* does not fit": case("TRANSPOSE_CONV", [1, 4, 4, 3], FILTER, IMAGE),
    "inner sizes are 3 and 2": case("BATCH_MATMUL", fed((2, 3)), fed((2, 3))),
    "wholly in the padding": case("MAX_POOL_2D", IMAGE, explicit_padding=((1, 0), (0, 0))),
    "axis 4 is out of range": case("MEAN", IMAGE, [4]),
    "not a permutation": case("TRANSPOSE", IMAGE, [0, 1, 1, 2]),
    "cannot reshape": case("RESHAPE", IMAGE, [-1, 5]),
    "does not lie inside": case("SLICE", fed((4,)), [2], [3]),
    "too small to mirror": case("MIRROR_PAD", fed((2,)), [[2, 0]]),
    "the limit is": case("TILE", IMAGE, [1, 2**20, 2**20, 1]),
    "index 4 is out of range": case("GATHER", IMAGE, [0, 4], axis=1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_node_and_the_cause(message):
    refused = REFUSALS[message]
    with pytest.raises(ModelError, match=rf"node 0 \({refused.operator}.*{message}"):
        operators.infer(refused.node())


def test_too_much_work_is_refused():
    node = case("BATCH_MATMUL", fed((1, 1)), fed((1, 1))).node()
    node.input(0).shape = node.input(1).shape = (2**14, 2**14)
    with pytest.raises(ModelError, match="operations"):
        operators.infer(node)


TABLE = fixed((3, 2))
BAD_VALUES = [
    ("out of range for an axis of 3", case("GATHER", TABLE, given([0, 3]), out=F32)),
    ("out of range for an axis of 3", case("GATHER", TABLE, given([-1]), out=F32)),
    ("out of range for an axis of 3", case("GATHER", TABLE, given([2**32], I64), out=F32)),
    ("out of range for an axis of 2", case("GATHER_ND", TABLE, given([[0, 2]]), out=F32)),
    ("out of range for an axis of 3", case("EMBEDDING_LOOKUP", given([9]), TABLE, out=F32)),
    ("out of range for an axis of 3", case("SCATTER_ND", given([[3]]), fed((1,)), [3], out=F32)),
    ("out of range for an axis of 2", case("UNSORTED_SEGMENT_SUM", fed((2,)), given([0, 2]), 2)),
    ("does not lie inside", case("SLICE", fed((4,)), given([3]), [2])),
    ("the limit is", case("FILL", given([2**20, 2**20]), 1.0, out=F32)),
    ("the limit is", case("RANGE", given(0, I64), given(2**40, I64), given(1, I64))),
    ("divided by zero", case("DIV", given([1]), given([0]))),
    ("divided by zero", case("FLOOR_DIV", given([1]), given([0]))),
    ("divided by zero", case("FLOOR_MOD", given([1]), given([0]))),
    ("negative power", case("POW", given([2]), given([-1]))),
]


@pytest.mark.parametrize("devices", [["reference"], None])
@pytest.mark.parametrize(("message", "bad"), BAD_VALUES, ids=str)
def test_a_bad_value_at_run_time_is_an_input_error(message, bad, devices):
    with pytest.raises(InputError, match=message):
        bad.run(devices)


@pytest.mark.parametrize("devices", [["reference"], None])
@pytest.mark.parametrize(
    ("empty", "wanted"),
    [
        (case("WHERE", given([False, False]), out=I64), np.zeros((0, 1))),
        (case("RANGE", given(2), 2, 1), np.zeros(0)),
        (case("CONV_2D", fed((0, 4, 4, 3)), FILTER), np.zeros((0, 4, 4, 2))),
        (case("SOFTMAX", fed((2, 0), I8)), np.zeros((2, 0))),
        (case("BATCH_MATMUL", fed((2, 0)), fed((0, 3))), np.zeros((2, 3))),
        (case("SUM", fed((2, 0), I8), [1]), np.full(2, I8.zero_point)),
        (case("REDUCE_ALL", fed((2, 0), BOOL), [1]), np.ones(2)),
        (case("PAD", fed((0,), U8), [[1, 1]]), np.full(2, U8.zero_point)),
    ],
    ids=lambda value: getattr(value, "operator", ""),
)
def test_empty_tensors(empty, wanted, devices):
    [result] = empty.run(devices)
    assert (result.shape, result.tolist()) == (wanted.shape, wanted.tolist())
