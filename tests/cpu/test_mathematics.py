"""The functions of the vector language against float64, on every target."""

import ctypes
import math

import numpy as np
import pytest

from atoll.devices.cpu.generating import machine
from atoll.devices.fusion.language import F32, I8, I16, I32, I64, U8, ir
from atoll.graph.quantization import saturate
from atoll.system import memory
from tests.cpu.harness import RUNNABLE, target_class

pytestmark = [pytest.mark.parametrize("name", RUNNABLE), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

EPSILON, LEAST, GREATEST = (float(getattr(np.finfo(F32), each)) for each in ("eps", "tiny", "max"))
SPECIAL = [
    0,
    1e-45,
    1e-39,
    LEAST,
    1e-20,
    0.5,
    1,
    1.5,
    2,
    2.5,
    3,
    88.7,
    89,
    2**23 + 1,
    1e20,
    GREATEST,
    math.inf,
]
SPECIAL = np.float32([*SPECIAL, *np.negative(SPECIAL), -0.0, math.nan])


def applied(name, function, *arrays, dtype=F32):
    target, module, size = target_class(name), ir.Module(), arrays[0].size
    arrays = [np.resize(array, size + -size % target.lanes) for array in arrays]
    arrays.append(np.empty(arrays[0].size, dtype))
    v = target(module, "apply", len(arrays))
    *inputs, out = (word.pointer(array.dtype) for word, array in zip(v.parameters, arrays, strict=True))
    with v.loop(arrays[0].size, step=v.lanes) as loop:
        (out + loop.index).store(function(v, *((each + loop.index).load(v.lanes) for each in inputs)))
    v.finish()
    [image] = machine.build([module], target)
    code = memory.executable_memory(image.code)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))
    signature(code.ctypes.data + image.symbols["apply"])(*(array.ctypes.data for array in arrays))
    return arrays[-1][:size]


def spread(most):
    """Evenly up to `most` in size, and evenly in the exponent too."""
    random = np.random.default_rng(0)
    sizes = np.concatenate([random.uniform(0, most, 5000), np.geomspace(1e-30, most, 5000)])
    return np.float32(sizes * random.choice([-1, 1], sizes.size))


def assert_accurate(got, wanted, units, floor=2 * LEAST):
    """Within so many times the precision of float32. What would be subnormal may be 0."""
    wanted = np.where(np.abs(wanted) > GREATEST, wanted * math.inf, wanted)
    np.testing.assert_allclose(got, wanted, rtol=units * EPSILON, atol=floor)


@pytest.mark.parametrize(
    ("function", "exact", "most", "units"),
    [
        ("exp", np.exp, 90, 2),
        ("log", np.log, GREATEST, 2),
        ("log", np.log, 2, 2),
        ("tanh", np.tanh, 12, 3),
        ("erf", np.vectorize(math.erf), 5, 4),
        ("sqrt", np.sqrt, 1e6, 0.5),
        ("rint", np.rint, 1e7, 0),
        ("floor", np.floor, 1e7, 0),
        ("ceil", np.ceil, 1e7, 0),
    ],
)
def test_accuracy(name, function, exact, most, units):
    x = np.concatenate([spread(most), SPECIAL])
    assert_accurate(applied(name, lambda v, x: getattr(v, function)(x), x), exact(x.astype(float)), units)


def test_logistic(name):
    """Far below zero, half a unit of the argument's last place is already many of the result's."""
    x = np.concatenate([spread(8), spread(100), SPECIAL])
    got, wanted = applied(name, lambda v, x: v.logistic(x), x), 1 / (1 + np.exp(-x.astype(float)))
    allowed = wanted * EPSILON * (3 + np.clip(-x, 0, 100)) + 8 * LEAST
    np.testing.assert_array_equal(np.isnan(got), np.isnan(x))
    assert not (np.abs(got - wanted) > allowed).any()
    assert (got[x > 18] == 1).all()
    assert (got[x < -89] == 0).all()
    assert (got[x == 0] == 0.5).all()
    assert not (got > 1).any()


def test_the_normal_distribution(name):
    x = np.concatenate([spread(7), spread(GREATEST), SPECIAL])
    got = applied(name, lambda v, x: v.normal_share(x), x)
    wanted = np.vectorize(math.erfc)(x.astype(float) / -math.sqrt(2)) / 2
    assert_accurate(got, wanted, 8, floor=EPSILON)
    assert (got[x > 6] == 1).all()
    assert (got[x < -6] * x[x < -6].clip(-GREATEST) > -1e-7).all()


@pytest.mark.parametrize("function", ["sin", "cos"])
def test_waves(name, function):
    x = np.concatenate([spread(7), spread(12e3), spread(1e5), spread(1e8), spread(GREATEST), SPECIAL])
    got = applied(name, lambda v, x: getattr(v, function)(x), x)
    assert_accurate(got, getattr(np, function)(x.astype(float)), 2, floor=EPSILON / 4)


def test_power(name):
    pairs = [np.meshgrid(SPECIAL, SPECIAL), np.meshgrid(spread(100)[::97], [*spread(30)[::199], -3, 2, 5])]
    a, b = (np.concatenate([np.float32(pair[side]).ravel() for pair in pairs]) for side in range(2))
    assert_accurate(applied(name, lambda v, a, b: v.power(a, b), a, b), np.power(a.astype(float), b), 4)


@pytest.mark.parametrize("dtype", [I8, U8, I16, I32, I64], ids=str)
def test_casts_saturate(name, dtype):
    edges = np.float32([np.iinfo(dtype).min, np.iinfo(dtype).max])
    x = np.concatenate([spread(300), spread(1e19), SPECIAL, edges, np.nextafter(edges, np.float32(0))])
    np.testing.assert_array_equal(
        applied(name, lambda v, x: v.cast(x, dtype), x, dtype=dtype), saturate(x, dtype)
    )


def test_rounding_takes_ties_to_even(name):
    x = np.concatenate([np.arange(-600, 600, dtype=F32) / 4, spread(2**21)])
    np.testing.assert_array_equal(applied(name, lambda v, x: v.round(x), x, dtype=I32), np.rint(x))
