"""The kernels that work in order: ranking, suppression, scatters, running sums and scans."""

import numpy as np
import pytest

import atoll
from atoll.graph import Quantization
from atoll.operators.scans import scan
from tests.cpu.harness import NATIVE, Trial, assert_identical
from tests.cpu.sketches import TARGETS, Sketch
from tests.running import on_reference


@pytest.mark.parametrize("target", TARGETS)
def test_top_k_keeps_ties_in_order_and_ranks_the_ends_of_each_type(target):
    s, outputs = Sketch(), []
    for dtype, count, k in [
        ("f4", 1025, 1025),
        ("f4", 7, 1),
        ("i4", 33, 33),
        ("i8", 70, 69),
        ("u1", 300, 40),
    ]:
        if dtype == "f4":
            pool = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1e-45, -1e-45, 1, -1, -2])
        else:
            pool = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 7], dtype)
        x = s.given(s.random.choice(pool, (3, count)))
        outputs += s.several("TOPK_V2", x, k, outputs=[s.like(x), s.tensor("i4")])
    turned = s("TRANSPOSE", s.drawn((2000, 40), "f4", -999, 999), [1, 0])
    outputs += s.several("TOPK_V2", turned, 50, outputs=[s.like(turned), s.tensor("i2")])
    s.check(outputs, target, threads=2)


@pytest.mark.parametrize("target", TARGETS)
def test_suppression_of_several_sets_and_classes(target):
    s, outputs = Sketch(), []
    starts = s.random.integers(0, 30, (2, 1, 2, 90))
    corners = s.given(
        np.concatenate([starts, starts + s.random.integers(0, 9, starts.shape)], 2).astype("f4")
    )
    for sets, classes, sigma, options in [
        (3, 1, 0, {"limit": 100, "reaching": True}),
        (1, 4, 0, {"limit": 50, "class_limit": 11}),
        (1, 2, 0.4, {"limit": 30}),
    ]:
        scores = s.random.normal(size=(2, sets, classes, 90)).round(5 if sigma else 1).astype("f4")
        scores[..., 5] = np.nan
        settings = s.given(np.float32([0.25, -1, sigma])) if classes != 4 else [0.25, -1, sigma]
        results = [s.tensor("i4"), s.tensor("f4")]
        outputs += s.several("SUPPRESS", corners, s.given(scores), settings, outputs=results, **options)
    numbers = s.check(outputs, target, 1e-6)[0]
    assert 20 < (numbers[0, 0] >= 0).sum() < 70


@pytest.mark.parametrize("target", TARGETS)
def test_scatters_apply_every_update_in_order(target):
    s, outputs = Sketch(), []
    for dtype, combine, width in [
        ("f4", "NONE", 37),
        ("f4", "ADD", 1),
        ("f4", "MAXIMUM", 3),
        ("i8", "MUL", 70),
        ("i1", "MINIMUM", 150),
        ("?", "ADD", 5),
    ]:
        x, indices = s.drawn((4, 3, width), dtype), s.drawn((2, 9, 2), "i8", 0, 2)
        outputs.append(s("SCATTER_INTO", x, indices, s.drawn((2, 9, width), dtype), combine=combine))
    x, indices = s.drawn((4, 6, 20), "f4"), s.drawn((3, 11, 19), "i4", 0, 5)
    picked = s("GATHER_ELEMENTS", x, indices, axis=1)
    outputs += [picked, s("SCATTER_INTO", x, indices, picked, axis=-2, combine="ADD")]
    levels = [s.drawn(shape, "i1", quantization=Quantization.single(0.5, 3)) for shape in ((5, 9), (2, 4))]
    outputs.append(s("NEG", s("DYNAMIC_UPDATE_SLICE", *levels, s.given(np.int64([2**40, 2])))))
    s.check(outputs, target)


@pytest.mark.parametrize("target", TARGETS)
def test_scattered_levels_saturate_only_once_all_are_summed(target):
    s, outputs, wanted = Sketch(), [], []
    for dtype, zero, width in [("i1", -7, 32), ("u1", 120, 203), ("i1", 5, 3)]:
        limits, places = np.iinfo(dtype), s.drawn((3, 4, 2), "i4", 0, 1)
        rows = s.drawn((3, 4, width), dtype, limits.min, limits.max, Quantization.single(0.3, zero))
        outputs.append(s("SCATTER_ND", places, rows, [2, 3, width], out=s.like(rows)))
        sums = np.full((2, 3, width), zero)
        np.add.at(sums, tuple(np.moveaxis(s.fed[places], -1, 0)), s.fed[rows].astype(int) - zero)
        wanted.append(sums.clip(limits.min, limits.max).astype(dtype))
    assert_identical(s.check(outputs, target), wanted)


@pytest.mark.parametrize("index", [-1, 4, 2**32])
@pytest.mark.parametrize("axis", [None, 0])
def test_a_scatter_refuses_an_index_out_of_range(index, axis):
    s = Sketch()
    x, updates = s.drawn((4, 1), "f4"), s.drawn((2, 1), "f4")
    graph = s.graph([s("SCATTER_INTO", x, s.given(np.int64([[1], [index]])), updates, axis=axis)])
    for net in (Trial(graph, NATIVE[0]), on_reference(graph)):
        with pytest.raises(atoll.InputError, match="out of range for an axis of 4"):
            net.run(*s.fed.values())


@pytest.mark.parametrize("target", TARGETS)
def test_running_sums_have_the_bits_of_sums_in_order(target):
    s = Sketch()
    x, whole = s.given(s.random.normal(size=(5, 70, 43)).astype("f4")), s.drawn((300,), "i8", 0, 2**62)
    outputs = [s("CUMSUM", x, axis, exclusive=axis == 1, reverse=axis > 0) for axis in range(3)]
    outputs += [s("CUMSUM", s.drawn((17, 33), dtype), 1, exclusive=True) for dtype in ("f4", "i8", "i1")]
    s.check([*outputs, s("CUMSUM", whole, 0), s("CUMSUM", s.drawn((9, 3), "u1"), 0)], target, threads=2)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [3, 11, 21, 23])
def test_a_scan_swaps_states_and_reads_outer_values(length, reverse):
    s = Sketch()
    rows, first, second, outer = (s.drawn(shape, "i4") for shape in ((length, 19), (19,), (19,), (19,)))
    folded = s("ADD", np.arange(19, dtype="i4"), 1)

    def step(add, rows, states):
        total = add("ADD", add("MUL", rows[0], outer), add("MUL", states[0], folded))
        return [total, add("SUM", rows[0], [0])], [states[1], total]

    results, final = scan(s, step, [rows], [first, second], reverse)
    x, a, b, factors = s.fed.values()
    totals = np.empty_like(x)
    for time in range(length)[:: -1 if reverse else 1]:
        totals[time] = x[time] * factors + a * np.arange(1, 20, dtype="i4")
        a, b = b, totals[time]
    outputs, source = [*results, *final], s.graph([*results, *final])
    looped = Trial(source, NATIVE[0], loop_timeout=1e-9)  # A loop that has a count never times out.
    assert_identical(looped.run(*s.fed.values()), [totals, x.sum(1, dtype="i4"), a, b])
    s.check(outputs, NATIVE[0])


@pytest.mark.parametrize("settings", [{"threads": 3}, {"fuse": False}])
def test_each_kernel_between_others_that_share_its_memory(settings):
    """Inputs are strided views or expressions, outputs lie in a join, and levels are held in other types."""
    s, levels = Sketch(), Quantization.single(0.5, 3)
    x = s("TRANSPOSE", s("NEG", s.drawn((96, 700), "i1", -99, 99, levels)), [1, 0])
    rows = s("REVERSE_V2", s("DEQUANTIZE", x, out=s.tensor("f4")), [1])
    best, places = s.several("TOPK_V2", s("MUL", rows, rows), 96, outputs=[s.like(rows), s.tensor("i4")])
    floats = [
        s("ADD", best, 1.0),
        s("CUMSUM", s("ABS", rows), 1, reverse=True),
        s("SCATTER_INTO", s("NEG", rows), places, best, axis=1, combine="MAXIMUM"),
        s("GATHER_ELEMENTS", rows, s("SUB", 95, places), axis=1),
        s("MATRIX_SET_DIAG", s("NEG", rows), s("REDUCE_MAX", rows, [0])),
        s("FLOOR_MOD", rows, 2.5),
        s("BITCAST", s("BITCAST", rows, out=s.tensor("u1")), out=s.like(rows)),
    ]
    [stacked], _ = scan(
        s,
        lambda add, row, state: ([top := add("MAXIMUM", *row, *state)], [top]),
        [x],
        [s("REDUCE_MIN", x, [0])],
    )
    quantized = [
        stacked,
        s.several("TOPK_V2", x, 96, outputs=[s.like(x), s.tensor("i4")])[0],
        s("SCATTER_INTO", x, places, s("ABS", x), axis=1),
        s("REVERSE_SEQUENCE", x, s.drawn((700,), "i4", 0, 96)),
    ]
    joined = s("CONCATENATION", *quantized, axis=1)
    weights = s.constant(s.random.integers(-127, 127, (5, 4 * 96)).astype("i1"), Quantization.single(1e-3))
    outputs = [s("CONCATENATION", *floats, axis=1), s("FULLY_CONNECTED", joined, weights), s("ABS", joined)]
    s.check(outputs, NATIVE[0], **settings)


def test_scalars_and_single_elements():
    s = Sketch()
    x, one, none = s.drawn((), "f4"), s.drawn((1,), "f4"), np.zeros(0, "i4")
    outputs = [
        s("DYNAMIC_UPDATE_SLICE", x, s("NEG", x), none),
        s("DILATE", x, none, 2.0),
        s("REDUCE_WINDOW", x, 1.0, none, none, none),
        s("CUMSUM", one, 0, exclusive=True),
        s("MATRIX_DIAG", one),
        s("BITCAST", x, out=s.tensor("i2")),
        s("BUCKETIZE", x, out=s.tensor("i4"), boundaries=(0.0,)),
        s("SCATTER_ND", s.drawn((1,), "i4", 0, 2), x, [3], out=s.like(x)),
        s("SCATTER_ND", np.zeros((1, 0), "i4"), one, none, out=s.like(x)),
        s("UNSORTED_SEGMENT_SUM", one, s.drawn((), "i4", 0, 1), 2),
        *s.several("TOPK_V2", one, 1, outputs=[s.like(x), s.tensor("i4")]),
    ]
    s.check(outputs, NATIVE[0])
