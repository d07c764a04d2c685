import numpy as np
import pytest

import atoll
from atoll.formats.tflite import write
from atoll.graph import Graph, Node, Tensor
from tests.formats.support import in_litert, interpreter
from tests.operators.harness import F16, F32, I32, I64, case, given

SEEDS = {"seed": -(2**40) + 7, "seed2": 2**33 + 5}
LOGITS = np.float32([[0, 1, 2, -np.inf, 0.5], [np.nan, -3, 0, 0, 1]])
SEEDED = [
    case("RANDOM_UNIFORM", [3, 67], out=F32, **SEEDS),
    case("RANDOM_STANDARD_NORMAL", [5, 31], out=F32, **SEEDS),
    case("RANDOM_STANDARD_NORMAL", given([2, 3], I32), out=F32, seed=1),
    case("MULTINOMIAL", given(LOGITS), 9, out=I64, **SEEDS),
]


@pytest.mark.parametrize("draw", SEEDED, ids=str)
@pytest.mark.parametrize("devices", [["reference"], ["cpu", "reference"]], ids=str)
def test_seeds_give_the_numbers_of_litert_run_after_run(draw, devices):
    theirs = interpreter(draw.model())
    theirs.allocate_tensors()
    net = atoll.compile(draw.model(), devices=devices, cache=False)
    for detail, array in zip(theirs.get_input_details(), draw.feeds, strict=True):
        theirs.set_tensor(detail["index"], array)
    for _ in range(3):
        theirs.invoke()
        wanted, [got] = theirs.get_tensor(theirs.get_output_details()[0]["index"]), net.run(*draw.feeds)
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * ("NORMAL" in draw.operator))


def test_generated_code_draws_the_same_bits_with_any_threads():
    model = case("RANDOM_UNIFORM", [300, 1001], out=F32, seed=3).model()
    nets = [atoll.compile(model, devices=["cpu"], threads=threads, cache=False) for threads in (1, 2)]
    [first], [second] = (net.run() for net in nets)
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(nets[0].run()[0], first)
    nets[0].reset()
    np.testing.assert_array_equal(nets[0].run()[0], first)


def test_without_a_seed_no_two_nodes_or_streams_agree():
    shape = Tensor("shape", (1,), np.dtype("int32"), data=np.int32([4096]))
    outputs = [Tensor("noise", (4096,), np.dtype("float32")) for _ in range(2)]
    graph = Graph([], outputs, [Node("RANDOM_STANDARD_NORMAL", [shape], [y]) for y in outputs])
    net = atoll.compile(write(graph), devices=["cpu"], cache=False)
    draws = np.array([*net.run(), *net.stream().run()])
    assert np.abs(np.cov(draws) - np.eye(4)).max() < 0.2


@pytest.mark.parametrize(
    ("algorithm", "length", "dtype"),
    [("DEFAULT", 2, "uint32"), ("PHILOX", 3, "int64"), ("THREEFRY", 2, "int32")],
)
def test_random_bits_are_those_of_litert(algorithm, length, dtype):
    state, following = (Tensor(name, (length,), np.dtype("uint64")) for name in ("state", "following"))
    outputs = [following, Tensor("bits", (3, 7), np.dtype(dtype))]
    node = Node("STABLEHLO_RNG_BIT_GENERATOR", [state], outputs, {"algorithm": algorithm})
    model, values = (
        write(Graph([state], outputs, [node])),
        np.uint64([2**63 + 12345, 2**32 - 2, 2**40 + 9][:length]),
    )
    wanted = in_litert(model, values)
    for device in ("reference", "cpu"):
        got = atoll.compile(model, devices=[device], cache=False).run(values)
        assert [each.tolist() for each in got] == [each.tolist() for each in wanted]


def test_a_uniform_float16_is_never_1():
    [numbers] = case("RANDOM_UNIFORM", [50_000], out=F16, seed=1).run(["reference"])
    assert (numbers.dtype, numbers.min(), numbers.max()) == (np.float16, 0, 1 - 2**-10)
