"""Functions at the edges of their domains: float64's, and the integer ones that can fail."""

import numpy as np
import pytest

import atoll
from tests.cpu.harness import NATIVE, Trial
from tests.cpu.sketches import TARGETS, Sketch
from tests.cpu.test_special_values import all_pairs, assert_alike
from tests.running import on_reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIZES = [
    0,
    5e-324,
    1e-310,
    1e-200,
    1e-9,
    0.1,
    0.34,
    0.5,
    1,
    2,
    2.5,
    3,
    5.9,
    63,
    64,
    709.7,
    745,
    2**24 - 1,
    2**31,
]
SIZES = np.float64([*SIZES, 2**53 + 2, 2**63, 1e22, 1e200, np.finfo(np.float64).max, np.inf, np.nan])
SPECIAL = np.concatenate([SIZES, -SIZES])


@pytest.mark.parametrize("target", TARGETS)
def test_float64_on_special_values(target):
    s = Sketch()
    x, y = map(s.given, all_pairs(SPECIAL))
    z = s.given(
        np.concatenate([SPECIAL, s.random.normal(size=500) * np.repeat([0.3, 3, 100, 1e7, 1e150], 100)])
    )
    results = {(name, 0): s(name, x, y) for name in ("FLOOR_MOD", "FLOOR_DIV", "MAXIMUM", "MINIMUM")}
    results |= {(name, 0): s(name, z) for name in ("ROUND", "CEIL", "SQRT")}
    results |= {
        (dtype, 0): s("CAST", z, out=s.tensor(dtype)) for dtype in ("f4", "i1", "i4", "u4", "i8", "u8")
    }
    results |= {(name, 1e-15): s(name, z) for name in ("EXP", "LOG", "TANH", "LOGISTIC")}
    results |= {(name, 1e-14): s(name, z) for name in ("SIN", "COS", "GELU")}
    results |= {("ATAN2", 1e-15): s("ATAN2", x, y), ("POW", 2e-13): s("POW", x, y)}
    graph, inputs = s.graph(list(results.values())), list(s.fed.values())
    pairs = zip(Trial(graph, target).run(*inputs), on_reference(graph).run(*inputs), strict=True)
    for (name, tolerance), (got, wanted) in zip(results, pairs, strict=True):
        assert_alike(got, wanted, name, tolerance, tolerance if name in ("SIN", "COS", "GELU") else 1e-308)


@pytest.mark.parametrize("target", TARGETS)
def test_integer_division_by_any_sign(target):
    s, outputs = Sketch(), []
    for dtype in ("i1", "i4", "u4", "i8"):
        limits = np.iinfo(dtype)
        values = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max, 1, 2, 7], dtype)
        a, b = all_pairs(np.concatenate([values, -values]))
        a, b = s.given(a), s.given(np.where(b == 0, b + 1, b))
        outputs += [s(name, a, b) for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD")]
    s.check(outputs, target)


@pytest.mark.parametrize("target", TARGETS)
def test_buckets_of_few_and_of_many_boundaries(target):
    s = Sketch()
    x = s.given(np.float32([np.nan, np.inf, -np.inf, *np.arange(-3, 70, 0.5)]))
    s.check(
        [s("BUCKETIZE", x, out=s.tensor("i4"), boundaries=tuple(range(n))) for n in (0, 5, 63, 64)], target
    )


@pytest.mark.parametrize(
    ("name", "second", "message"),
    [
        ("DIV", [1, 0, 1], "divided by zero"),
        ("FLOOR_MOD", [0, 1, 1], "divided by zero"),
        ("POW", [1, 1, -1], "negative power"),
        ("BROADCAST_ARGS", [3, 1, 1], "do not broadcast"),
    ],
)
def test_a_value_outside_the_domain_fails_that_run_alone(name, second, message):
    s, first = Sketch(), np.int32([2, 1, 1])
    graph = s.graph([s(name, s.given(first), s.given(first))])
    for net in (Trial(graph, NATIVE[0]), on_reference(graph)):
        with pytest.raises(atoll.InputError, match=message):
            net.run(first, np.int32(second))
        assert net.run(first, first)[0][2] == (name != "FLOOR_MOD")


@pytest.mark.parametrize(
    ("dtype", "shape", "lengths"),
    [
        ("f8", (3, 1, 40), (1, 64)),
        ("f8", (2, 7, 9), (6, 10)),
        ("f8", (1, 70), (3, 67)),
        ("f4", (2, 1, 4099), (1, 4099)),
        ("f4", (1100, 4), (1103, 4)),
    ],
)
def test_a_fourier_transform_of_any_length_and_type_has_generated_code(dtype, shape, lengths):
    b, x = atoll.Builder(), np.random.default_rng(0).normal(size=shape).astype(dtype)
    y = b.node("RFFT2D", b.input("x", shape, dtype), list(lengths), dtype=np.result_type(dtype, "c8"))
    [got], wanted = atoll.compile(b.build(y), devices=["cpu"]).run(x), np.fft.rfft2(x.astype("f8"), lengths)
    np.testing.assert_allclose(got, wanted, atol=30 * np.finfo(dtype).eps * np.abs(wanted).max(), rtol=0)
