"""Every operator gives on `cpu` what it gives on `reference`: for all pairs of 8-bit values, and for the
floats at which arithmetic has rules of its own. The operators come from the registry, so none can escape.
"""

import functools
import itertools
import struct

import numpy as np
import pytest

import atoll
from atoll.operators import OPERATORS, arithmetic, checks
from atoll.operators.elementwise import Formula, PlainBinary
from tests.cpu.harness import NATIVE, RUNNABLE, Trial
from tests.operators import test_audio, test_detection, test_mediapipe, test_recurrent, test_stablehlo
from tests.operators.cases import CASES
from tests.operators.harness import I64, Case, Fed, fed
from tests.running import noise, on_reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LIMITS = np.finfo(np.float32)
SIZES = [0, 1e-45, 1e-39, LIMITS.tiny, 1e-20, 0.1, 0.5, 0.7, 1, 1.5, 2, 2.5, 3, 6, 89, 2**23 + 1, 3e9, 1e20]
SIZES = np.float32([*SIZES, LIMITS.max, np.inf, np.nan])
SPECIAL = np.concatenate([SIZES, -SIZES])
# The scale and zero point, as for int8, of the first input, the others and the output.
QUANTIZATIONS = [
    ((0.3, 3), (0.1, 3), (0.5, 3)),
    ((1 / 16, -128), (1 / 8, 127), (1 / 8, 0)),  # Many results lie on ties.
    ((0.047, 0), (0.047, 0), (0.047, 0)),
    ((1e30, -7), (1e-30, 20), (1e-3, -128)),  # Results overflow, and some are NaN.
]
TARGETS = [pytest.param(name, marks=[pytest.mark.slow] * (name != NATIVE[0])) for name in RUNNABLE]
FORMULAS = [
    name
    for name, operator in OPERATORS.items()
    if isinstance(operator, Formula | PlainBinary) and not operator.internal
] + ["STABLEHLO_AND", "STABLEHLO_OR"]  # These stand for formulas that no file can name.
# The operators of these modules only run other graphs, or have no generated code to differ.
UNCOMPUTED = ("control", "suppression", "edgetpu", "custom")


def assert_alike(got, wanted, what, tolerance=0.0, floor=0.0):
    """With no tolerance, floats have the same bits but for those of a NaN."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), what
    if tolerance and got.dtype.kind in "fc":
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=floor, err_msg=what)
        return
    np.testing.assert_array_equal(got, wanted, what)
    if got.dtype.kind == "f":
        np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in (got, wanted)), f"{what}: zeros")


def variants(name):
    operator = OPERATORS[name]
    if "fused_activation_function" in operator.defaults:
        return [{"fused_activation_function": each} for each in arithmetic.CLAMPS]
    return [{}, *({key: True} for key, value in operator.defaults.items() if value is False)]


def applied(b, name, x, y, form, **attributes):
    """The operator on as many of the two as it takes."""
    operator = OPERATORS[name]
    if name.startswith("SELECT"):
        return b.node(name, b.node("LESS", x, y, dtype="bool"), x, y, **form)
    if name == "DEQUANTIZE" or getattr(operator, "predicate", False):
        form = {"dtype": "float32" if name == "DEQUANTIZE" else "bool"}
    elif name == "QUANTIZE" and not x.quantized:
        form = {"dtype": "int8", "scale": 0.5, "zero_point": 3}
    return b.node(name, *(x, y)[: operator.arity[1]], **form, **attributes)


def taking(kind):
    return [name for name in FORMULAS if kind in OPERATORS[name].kinds]


def all_pairs(values):
    return [np.ascontiguousarray(each).ravel() for each in np.meshgrid(values, values)]


def integers(dtype):
    """All 256 of an 8-bit type. Of a wider one, as many from around zero, its ends and its square root."""
    limits = np.iinfo(dtype)
    if limits.bits == 8:
        return np.arange(256).astype(dtype)
    centres = np.array([0, limits.max // 2, limits.max, 2 ** (limits.bits // 2)], dtype)
    return np.add.outer(centres, np.arange(-32, 32).astype(dtype)).ravel()


def compare(b, results, inputs, target, inexact=()):
    """Of named tensors. Those whose name starts with one of `inexact` may differ by rounding."""
    graph = b.build(list(results.values()))
    got, wanted = Trial(graph, target, "reference").run(*inputs), on_reference(graph).run(*inputs)
    failures = []
    for what, one, other in zip(results, got, wanted, strict=True):
        loose = what.split()[0] in inexact
        # 1 + erf(x) and exp(x) - 1 cancel, and the sine near its zeros is only as exact as its reduction.
        floor = 1e-6 if what.startswith(("GELU", "ELU", "SIN", "COS")) else 2 * LIMITS.tiny
        try:
            assert_alike(one, other, what, 1e-6 * loose, floor)
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("target", TARGETS)
def test_formulas_on_all_pairs_of_special_floats(target):
    b, inputs = atoll.Builder(), all_pairs(SPECIAL)
    x, y = (b.input(name, inputs[0].shape) for name in "xy")
    results = {
        f"{name} {options}": applied(b, name, x, y, {}, **options)
        for name in taking(checks.FLOAT)
        for options in variants(name)
    }
    for dtype in ("bool", "int8", "uint8", "int16", "int32", "uint32", "int64"):
        results[f"CAST {dtype}"] = b.node("CAST", x, dtype=dtype)
    inexact = [name for name in FORMULAS if not getattr(OPERATORS[name], "exact", True)]
    compare(b, results, inputs, target, inexact)


@pytest.mark.parametrize("target", TARGETS)
def test_formulas_with_a_constant_on_either_side(target):
    b = atoll.Builder()
    x, results = b.input("x", SPECIAL.shape), {}
    for name, value in itertools.product(taking(checks.FLOAT), (0.0, -0.0, 1.0, -np.inf, np.nan)):
        if OPERATORS[name].arity == (2, 2) and getattr(OPERATORS[name], "exact", True):
            constant = b.constant(np.float32(value))
            results[f"{name} x {value}"] = applied(b, name, x, constant, {})
            results[f"{name} {value} x"] = applied(b, name, constant, x, {})
    compare(b, results, [SPECIAL], target)


def quantized_pair(dtype, number):
    b, limits = atoll.Builder(), np.iinfo(dtype)
    inputs = all_pairs(integers(dtype))
    *forms, form = (
        {"dtype": dtype, "scale": scale, "zero_point": (zero + 128 + limits.min) * (limits.bits == 8)}
        for scale, zero in QUANTIZATIONS[number]
    )
    x, y = (b.input(name, inputs[0].shape, **each) for name, each in zip("xy", forms, strict=True))
    return b, x, y, form, inputs


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("number", range(len(QUANTIZATIONS)))
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_formulas_on_all_pairs_of_quantized_values(dtype, number, target):
    b, x, y, form, inputs = quantized_pair(dtype, number)
    results = {
        f"{name} {options}": applied(b, name, x, y, form, **options)
        for name in taking(checks.QUANTIZED)
        for options in variants(name)
    }
    compare(b, results, inputs, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64"])
def test_formulas_on_all_pairs_of_plain_integers(dtype, target):
    b, inputs = atoll.Builder(), all_pairs(integers(dtype))
    x, y = (b.input(name, inputs[0].shape, dtype) for name in "xy")
    positive = b.constant(inputs[1].clip(1))  # Other divisors and powers raise an error.
    results = {
        f"{name} {options}": applied(
            b, name, x, positive if name in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "POW") else y, {}, **options
        )
        for name in taking(checks.INTEGER)
        for options in variants(name)
    }
    compare(b, results, inputs, target)


def chains(b, x, y, kind, form):
    """Each exact operator in the middle of three, which become one kernel or one table."""
    names = [
        name
        for name in taking(kind)
        if getattr(OPERATORS[name], "exact", False)
        and not OPERATORS[name].predicate
        and name not in ("QUANTIZE", "DEQUANTIZE")
    ]
    random, results = np.random.default_rng(0), {}
    for chain in zip(random.permutation(names), names, random.permutation(names), strict=True):
        result = x
        for name in chain:
            result = applied(
                b, str(name), result, y, form, **variants(name)[random.integers(len(variants(name)))]
            )
        results[" ".join(chain)] = result
    return results


@pytest.mark.parametrize("target", TARGETS)
def test_chains_on_special_floats(target):
    b, inputs = atoll.Builder(), all_pairs(SPECIAL)
    x, y = (b.input(name, inputs[0].shape) for name in "xy")
    compare(b, chains(b, x, y, checks.FLOAT, {}), inputs, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "number"), [("int8", 0), ("uint8", 1), ("int8", 3)])
def test_chains_on_quantized_bytes(dtype, number, target):
    b, x, y, form, inputs = quantized_pair(dtype, number)
    compare(b, chains(b, x, y, checks.QUANTIZED, form), inputs, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("count", [2, 4, 9, 35])
def test_extremes_of_all_pairs_wherever_they_lie(count, target):
    """Each pair in turn among lesser or greater values, folded down the vectors and along them."""
    first, second = all_pairs(SPECIAL)
    rows = np.arange(first.size)
    inputs = [np.full((first.size, count), filler, np.float32) for filler in (-np.inf, np.inf)]
    for array in inputs:
        array[rows, rows % count] = first
        array[rows, (rows + 1 + rows // count % (count - 1)) % count] = second
    inputs += [np.ascontiguousarray(array.T) for array in inputs]
    b, results = atoll.Builder(), {}
    for number, array in enumerate(inputs):
        x, end, axis = b.input(f"x{number}", array.shape), ("MAX", "MIN")[number % 2], 1 - number // 2
        results[f"REDUCE_{end} {axis}"] = b.node(f"REDUCE_{end}", x, [axis])
        results[f"ARG_{end} {axis}"] = b.node(f"ARG_{end}", x, axis, dtype="int32")
        if end == "MAX":
            image = b.reshape(x, (1, first.size, count, 1) if axis else (1, 1, count, first.size))
            for options in variants("MAX_POOL_2D"):
                results[f"pool {axis} {options}"] = b.node(
                    "MAX_POOL_2D", image, filter_width=count, **options
                )
    compare(b, results, inputs, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activation", ["RELU", "RELU6", "RELU_N1_TO_1"])
def test_pools_and_clamps_after_an_activation(activation, target):
    """What is known of a layer's results lets these take fewer instructions."""
    values = SPECIAL[~(np.abs(SPECIAL) < LIMITS.tiny) | (SPECIAL == 0)]  # A layer may flush subnormals.
    b, image = atoll.Builder(), np.stack(all_pairs(values)).reshape(1, 2, values.size, -1)
    x, results = b.input("x", image.shape), {}
    copy = b.depthwise_conv2d(b.node("FLOOR", x), np.ones((1, 1, 1, values.size)))
    for name, y in {"plain": b.node(activation, x), "summed": b.add(copy, x, activation=activation)}.items():
        results[name] = b.max_pool2d(y, (2, 1), stride=1, padding="SAME")
    compare(b, results, [image], target)


def fed_kinds(case):
    return {checks.kind(x.tensor) for x in case.inputs if isinstance(x, Fed)}


SAMPLING = Case("MULTINOMIAL", [fed((3, 9)), 5], [I64], {"seed": 1})
OTHERS = [
    case
    for case in (*CASES, *test_stablehlo.CASES, *test_audio.CASES[::3], SAMPLING)
    if case.operator not in FORMULAS and fed_kinds(case) & {checks.FLOAT, checks.QUANTIZED, "complex64"}
]


def cell(name, kind, steps=None):
    m = test_recurrent.Model(kind, steps)
    if name != "SVDF":
        return m.build(m.node(name, m.x, *test_recurrent.rnn_inputs(m), fused_activation_function="RELU"))
    inputs = m.weights(6, m.x.shape[1]), m.weights(6, 3), m.bias(6), m.variable((m.x.shape[0], 18))
    return m.build(m.node(name, m.x, *inputs, rank=1, fused_activation_function="RELU"))


def image_operator(name, inputs, outputs, *constants, options=None):
    b, options = atoll.Builder(), options or test_mediapipe.pooling(test_mediapipe.SAME, (2, 2))
    fed = [b.input(f"x{number}", (1, 5, 6, 4)) for number in range(inputs)]
    return b.build(b.several(name, *fed, *constants, outputs=[{}] * outputs, custom_options=options))


# Operators that are made of others: a graph of each, from the kind of its weights.
COMPOSED = {
    "LSTM": lambda kind: test_recurrent.lstm(kind, clips=(0.5, 0.5), peephole=True, norm=True),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda kind: test_recurrent.lstm(kind, 2, projection=True),
    "BIDIRECTIONAL_SEQUENCE_LSTM": lambda kind: test_recurrent.bidirectional("LSTM", kind, True, True, None),
    "BIDIRECTIONAL_SEQUENCE_RNN": lambda kind: test_recurrent.bidirectional("RNN", kind, True, True, None),
    "RNN": functools.partial(cell, "RNN"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": functools.partial(cell, "UNIDIRECTIONAL_SEQUENCE_RNN", steps=2),
    "SVDF": functools.partial(cell, "SVDF"),
    "MaxPoolingWithArgmax2D": lambda kind: image_operator("MaxPoolingWithArgmax2D", 1, 2),
    "MaxUnpooling2D": lambda kind: image_operator("MaxUnpooling2D", 2, 1),
    "Convolution2DTransposeBias": lambda kind: image_operator(
        "Convolution2DTransposeBias",
        1,
        1,
        np.ones((3, 3, 3, 4)),
        np.ones(3),
        options=struct.pack("<3i", 1, 2, 2),
    ),
    test_detection.NAME: lambda kind: test_detection.detector(
        test_detection.scene(np.random.default_rng(0), 8, 0.3), 2
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "float") for name in COMPOSED), ("LSTM", "hybrid"), ("SVDF", "hybrid")]
)
def test_composed_operators_on_special_values(name, kind, target):
    graph, random = COMPOSED[name](kind), np.random.default_rng(0)
    trial, reference = Trial(graph, target, "reference"), on_reference(graph)
    for seed, value in enumerate((np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-39, 1e9) * 3):
        inputs = noise(graph, seed)
        for array in inputs:
            array.flat[random.integers(array.size)] = value
        with trial.net.stream() as one, reference.stream() as other:  # Each starts from a fresh state.
            for got, wanted in zip(one.run(*inputs), other.run(*inputs), strict=True):
                assert_alike(got, wanted, f"{name} with {value}", 1e-4, 1e-4)


def test_every_operator_is_compared():
    # These are fed only indices, sizes or truth values.
    plain = {"BROADCAST_ARGS", "DENSIFY", "EMBEDDING_LOOKUP", "HASHTABLE_LOOKUP", "LSH_PROJECTION", "ONE_HOT"}
    plain |= {"REDUCE_ALL", "REDUCE_ANY", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"}
    plain.add("STABLEHLO_RNG_BIT_GENERATOR")
    wanted = {
        name
        for name, operator in OPERATORS.items()
        if not operator.internal
        and type(operator).__module__.startswith("atoll.")
        and not any(word in type(operator).__module__ for word in UNCOMPUTED)
    }
    assert wanted - plain - {*FORMULAS, *COMPOSED, *(case.operator for case in OTHERS)} == set()


def spoiled(case, random):
    """The case's inputs with one special value in each, and then with nothing but zeros or a type's ends."""

    def each(change):
        tensors = [x.tensor for x in case.inputs if isinstance(x, Fed)]
        return [
            change(t.data.copy()) if t.size and (t.quantized or t.dtype.kind in "fc") else t.data
            for t in tensors
        ]

    def one(value, array):
        if array.dtype.kind in "fc":
            array.reshape(-1).view(array.real.dtype)[random.integers(array.size)] = value
        return array

    def ends(choices, array):
        values = (
            (0.0, -0.0)
            if array.dtype.kind in "fc"
            else (np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
        )
        return np.array(values, array.dtype)[random.choice(choices, array.shape), ...]

    if fed_kinds(case) & {checks.FLOAT, "complex64"}:
        for value in (np.nan, -np.nan, np.inf, -np.inf, 1e-39, 1e30, -1e30) * 2:
            yield each(functools.partial(one, value))
    for choices in ([0], [1], [0, 1], [0, 1, 1, 1, 1, 1]):
        yield each(functools.partial(ends, choices))


def sums_floats(case):
    """Whether its floats may differ by rounding."""
    module = type(OPERATORS[case.operator]).__module__
    families = "products", "convolutions", "normalizations", "spectra", "audio"
    return module.endswith(families) or case.operator in (
        *("SUM", "MEAN", "REDUCE_PROD", "AVERAGE_POOL_2D", "L2_POOL_2D", "STABLEHLO_REDUCE_WINDOW"),
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", sorted({case.operator for case in OTHERS} - {"RANGE"}))
def test_other_operators_on_special_values(name, target):
    random = np.random.default_rng(0)
    for case in (case for case in OTHERS if case.operator == name):
        model = case.model()
        trial, reference = Trial(model, target, "reference"), on_reference(model)
        run = trial.net.run if name in ("UNIQUE", "WHERE") else trial.run  # Their sizes come from the data.
        for inputs in spoiled(case, random):
            for got, wanted in zip(run(*inputs), reference.run(*inputs), strict=True):
                if name in (
                    "RFFT2D",
                    "AudioSpectrogram",
                ):  # Each way meets inf - inf in other bins.
                    got, wanted = (np.where(np.isfinite(x), x, np.nan) for x in (got, wanted))
                spectral = name in ("RFFT2D", "AudioSpectrogram", "Mfcc")
                largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if spectral else 1
                assert_alike(got, wanted, str(case), 2e-5 * sums_floats(case), 2e-5 * largest)
