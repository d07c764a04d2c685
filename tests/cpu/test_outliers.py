"""No value spoils an output that does not depend on it, however the convolution is computed."""

from unittest import mock

import numpy as np
import pytest

import atoll
from atoll import operators
from atoll.devices.cpu.generating.kernels.outliers import DIRECT, Mending
from atoll.devices.cpu.generating.lowering import graphs
from tests import agreement, corpus
from tests.cpu.harness import NATIVE, RUNNABLE, Trial

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TARGETS = [pytest.param(name, marks=[pytest.mark.slow] * (name != NATIVE[0])) for name in RUNNABLE]
OUTLIERS = (3e3, 65535, -1e6, 1e9, 1e20, np.finfo(np.float32).min, np.inf, -np.inf, np.nan)
# The input's shape, the filter's, Winograd's tile and the style of the weights.
WINOGRAD = [
    ((1, 14, 13, 24), (40, 3, 3, 24), (4, 4), "plain"),
    ((2, 7, 9, 19), (61, 3, 3, 19), (2, 2), "pruned"),
    ((1, 9, 12, 8), (9, 3, 3, 8), (2, 4), "halves"),
    ((1, 12, 12, 40), (24, 3, 3, 40), (4, 4), "dead channels"),
    ((1, 5, 22, 16), (16, 1, 3, 16), (1, 4), "plain"),
    ((1, 11, 3, 17), (16, 3, 1, 17), (2, 1), "pruned"),
]
# The same for other filters, with their dilation in place of the style.
LONG = [
    ((1, 4, 67, 19), (17, 1, 11, 19), (1, 5), (1, 3)),
    pytest.param((1, 4, 41, 16), (24, 1, 7, 16), (1, 4), (1, 1), marks=pytest.mark.slow),
    pytest.param((2, 43, 3, 8), (9, 5, 1, 8), (6, 1), (2, 1), marks=pytest.mark.slow),
    pytest.param((1, 11, 13, 8), (8, 5, 5, 8), (1, 4), (1, 1), marks=pytest.mark.slow),
    pytest.param((1, 9, 22, 8), (8, 2, 13, 8), (1, 4), (1, 1), marks=pytest.mark.slow),
    pytest.param((1, 13, 19, 8), (8, 3, 3, 8), (4, 2), (2, 4), marks=pytest.mark.slow),
    pytest.param((1, 7, 8, 8), (8, 2, 2, 8), (3, 3), (1, 1), marks=pytest.mark.slow),
]


def filters(shape, style="plain"):
    random = np.random.default_rng(shape)
    weights = (random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
    if style == "pruned":
        weights *= random.random(shape) < 0.5
    if style == "dead channels":
        weights *= np.arange(shape[3]) % 2
    return np.round(weights * 64) / 64 if style == "halves" else weights


def tiled(graph, tile, target, threads=1, dilation=(1, 1)):
    interleaved = tuple(size * step for size, step in zip(tile, dilation, strict=True))
    with mock.patch.object(graphs, "best_tile", lambda *arguments, **others: interleaved):
        trial = Trial(graph, target, threads=threads)
    assert {f"float winograd {size}" for size in tile} <= trial.device.paths
    return trial


def convolution(shape, weights, **options):
    b = atoll.Builder()
    return b.build(b.conv2d(b.input("x", shape), weights, **{"padding": "SAME", **options}))


def assert_unspoiled(got, graph, x, tolerance=1e-5):
    """Each output is as exact as its own window allows, and is infinite or NaN only by that window."""
    [node] = graph.nodes
    operator = operators.operator_of(node)
    x, w = x.astype(float), operator.operands(node)[1].data.astype(float)
    wanted = operator.sums(node, x, w)
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~finite], wanted[~finite])
    sizes = operator.sums(node, np.abs(x), np.full_like(w, np.abs(w).mean()))
    np.testing.assert_array_less(np.abs(got - wanted)[finite], tolerance * sizes[finite] + 1e-44)


def hard_images(shape):
    random = np.random.default_rng(0)
    for value in OUTLIERS * 3:
        x = random.standard_normal(shape, np.float32)
        x[tuple(random.integers(size, size=2) for size in shape)] = value
        yield x
    for axis, size in ((1, 1e4), (2, 1e4), (1, 1e30), (2, 0)):
        for edge in range(2, 6):  # A region of another size, which ends at each place in a tile.
            x = random.standard_normal(shape, np.float32)
            x.swapaxes(0, axis)[:edge] *= size
            yield x
    x = np.zeros(shape, np.float32)
    x[0, 3, 2, -1] = 1e6
    yield x


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("shape", "window", "tile", "style"), WINOGRAD, ids=str)
def test_winograd(shape, window, tile, style, target):
    graph = convolution(shape, filters(window, style))
    trial = tiled(graph, tile, target)
    for x in hard_images(shape):
        assert_unspoiled(trial.run(x)[0], graph, x)


@pytest.mark.parametrize("target", [each for each in TARGETS if each.values[0] in (NATIVE[0], RUNNABLE[-1])])
@pytest.mark.parametrize(("shape", "window", "tile", "dilation"), LONG, ids=str)
def test_winograd_on_long_and_dilated_filters(shape, window, tile, dilation, target):
    graph = convolution(shape, filters(window), dilation=dilation)
    trial = tiled(graph, tile, target, dilation=dilation)
    for x in hard_images(shape):
        assert_unspoiled(trial.run(x)[0], graph, x)


@pytest.mark.parametrize(("window", "tile"), [((16, 1, 7, 16), (1, 4)), ((16, 3, 3, 16), (4, 4))], ids=str)
def test_the_edge_of_a_large_image_takes_the_direct_sum(window, tile):
    shape = (1, 1, 2103, 16) if window[1] == 1 else (1, 66, 35, 16)
    graph = convolution(shape, filters(window))
    trial, x = (
        tiled(graph, tile, NATIVE[0], threads=2),
        np.random.default_rng(0).standard_normal(shape, np.float32),
    )
    assert ("winograd edge" in trial.device.paths) == (
        window[1] > 1
    )  # Its columns still end in a short tile.
    x[0, -1, -4, 1], x[0, 0, 9, 2] = 1e9, np.inf
    assert_unspoiled(trial.run(x)[0], graph, x)


def test_an_outlier_in_every_place_of_a_tile():
    shape = 1, 10, 10, 8
    graph = convolution(shape, filters((8, 3, 3, 8)), padding="VALID")
    trial, clean = (
        tiled(graph, (4, 4), RUNNABLE[-1]),
        np.random.default_rng(0).standard_normal(shape, np.float32),
    )
    for row, column in np.ndindex(10, 10):
        for value in (1e6, np.inf):
            x = clean.copy()
            x[0, row, column, 3] = value
            assert_unspoiled(trial.run(x)[0], graph, x)


@pytest.mark.parametrize("tile", [(2, 2), (4, 4)])
def test_a_tap_of_zero_keeps_an_outlier_out(tile):
    shape, weights = (1, 8, 8, 16), filters((16, 3, 3, 16))
    weights[:, 1] = weights[:, :, 1] = 0
    trial = tiled(convolution(shape, weights), tile, RUNNABLE[-1])
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    [clean] = trial.run(x)
    x[0, 4, 4, 0] = 1e9
    moved = np.abs(trial.run(x)[0] - clean)
    moved[0, 3:6:2, 3:6:2] = 0
    assert moved.max() < 1e-4


def test_a_large_channel_with_small_weights_hides_no_outlier():
    shape, weights = (1, 12, 12, 16), filters((16, 3, 3, 16))
    weights[..., 0] *= 1e-5
    trial = tiled(convolution(shape, weights), (4, 4), RUNNABLE[-1])
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    x[..., 0] *= 1e5
    [clean] = trial.run(x)
    x[0, 5, 5, 1] = 1e6
    moved = np.abs(trial.run(x)[0] - clean)
    moved[0, 4:7, 4:7] = 0
    assert moved.max() < 1e-4


def test_any_number_of_threads_gives_the_same_bits_through_a_fused_last_step():
    shape, b = (1, 38, 38, 48), atoll.Builder()
    x = b.input("x", shape)
    graph = b.build(
        b.add(b.conv2d(x, filters((48, 3, 3, 48)), np.ones(48), padding="SAME"), x, activation="RELU")
    )
    one, *others = (tiled(graph, (4, 4), RUNNABLE[-1], threads) for threads in (1, 2, 3))
    reference = atoll.compile(graph, devices=["reference"], cache=False)
    for image in list(hard_images(shape))[:9]:
        [wanted] = one.run(image)
        np.testing.assert_allclose(wanted, reference.run(image)[0], rtol=1e-3, atol=1e-3)
        for other in others:
            np.testing.assert_array_equal(other.run(image)[0], wanted)


def test_filters_that_are_not_finite_take_the_direct_sum():
    shape, weights = (1, 24, 24, 64), filters((64, 3, 3, 64))
    weights[1, 0, 1, 2] = np.inf
    graph, x = convolution(shape, weights, padding="VALID"), np.ones(shape, np.float32)
    assert (Trial(graph, RUNNABLE[-1]).run(x)[0][..., 1] == np.inf).all()


@pytest.fixture
def verdicts():
    """How many tiles generated code has met, and how many of those took the direct sum."""
    counts = np.zeros(2, np.int64)

    def tile(kernel, v, operands, real=Mending.tile):
        counter = v.value(counts.ctypes.data).pointer()
        counter[0] += 1
        counter[1] += (operands[1].pointer.view(np.dtype("int32"))[0] == DIRECT).to(counts.dtype)
        real(kernel, v, operands)

    with mock.patch.object(Mending, "tile", tile):
        yield counts


@pytest.mark.parametrize("size", [1e-25, 1, 255, 1e10])
def test_sparse_images_and_zero_margins_stay_on_the_fast_path(verdicts, size):
    shape = 1, 30, 30, 32
    graph = convolution(shape, filters((32, 3, 3, 32)))
    trial, random = tiled(graph, (4, 4), RUNNABLE[-1]), np.random.default_rng(0)
    for threshold in (0, 1):
        x = np.maximum(random.standard_normal(shape, np.float32) - threshold, 0) * size
        x[:, :7] = x[:, :, 21:] = 0
        [y] = trial.run(x)
        assert y[:, 6:, :22].all()
        assert not y[:, :6].any()
        assert not y[:, :, 22:].any()
    assert verdicts.tolist() == [128, 0]
    x[0, 13, 13, 0] = 1e6 * size
    trial.run(x)
    assert verdicts.tolist() == [192, 1]


@pytest.mark.parametrize("size", [17, 18, 19])
@pytest.mark.parametrize(("taps", "tile"), [((1, 7), (1, 4)), ((7, 1), (4, 1))])
def test_the_edge_of_an_image_stays_on_the_fast_path_of_a_long_filter(verdicts, taps, tile, size):
    graph = convolution(shape := (1, size, size, 16), filters((16, *taps, 16)))
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_unspoiled(tiled(graph, tile, RUNNABLE[-1]).run(x)[0], graph, x)
    assert verdicts[0] > 0
    assert verdicts[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18_224_fp16", "mlperf_resnet8_fp32"])
def test_photos_stay_on_the_fast_path(verdicts, name):
    net = atoll.compile(corpus.model(name), devices=["cpu"], threads=1, cache=False)
    for step in range(4):
        net.run(*agreement.realistic_inputs(name, step))
    assert verdicts[0] > 0
    assert verdicts[1] == 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("window", "stride", "style"),
    [((2, 3, 3, 3), 1, "plain"), ((2, 3, 5, 2), 2, "pruned"), ((1, 1, 7, 1), 1, "plain")],
)
def test_pixels_that_share_a_vector(window, stride, style, target):
    shape = 1, 7, 99, window[3]
    graph = convolution(shape, filters(window, style), stride=stride)
    trial = Trial(graph, target)
    assert "widened" in trial.device.paths
    for x in hard_images(shape):
        assert_unspoiled(trial.run(x)[0], graph, x)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fused", [False, True])
def test_skipped_weights_of_zero_hide_no_nan(fused, target):
    shape, b = (1, 12, 25, 40), atoll.Builder()
    weights = filters((96, 1, 1, 40)) * (np.arange(40) % 4 == 1)
    weights[48:] = 0
    y = b.conv2d(b.input("x", shape), weights)
    graph = b.build(b.depthwise_conv2d(y, np.ones((1, 3, 3, 96))) if fused else y)
    trial, reference = (
        Trial(graph, target, threads=2),
        atoll.compile(graph, devices=["reference"], cache=False),
    )
    assert {"sparse steps", *["fused"] * fused} <= trial.device.paths
    for x in hard_images(shape):
        if not np.isfinite(x).all():
            np.testing.assert_allclose(trial.run(x)[0], reference.run(x)[0], atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("window", "stride"), [((16, 3, 3, 8), 2), ((1, 5, 4, 24), 2), ((3, 2, 1, 3), 3), ((5, 4, 5, 2), (3, 2))]
)
def test_transposed_convolution(window, stride, target):
    shape, b = (1, 6, 17, window[3]), atoll.Builder()
    graph = b.build(b.transpose_conv2d(b.input("x", shape), filters(window), stride=stride, padding="SAME"))
    trial = Trial(graph, target)
    for x in hard_images(shape):
        assert_unspoiled(trial.run(x)[0], graph, x)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_a_convolution_that_moves_before_a_resize(method):
    shape, b = (1, 6, 6, 8), atoll.Builder()
    graph = b.build(b.conv2d(b.resize(b.input("x", shape), (12, 17), method), filters((4, 1, 1, 8))))
    trial, reference = Trial(graph, RUNNABLE[-1]), atoll.compile(graph, devices=["reference"], cache=False)
    for value in (1e20, np.inf, np.nan):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        x[0, 2, 3, 1] = value
        np.testing.assert_allclose(trial.run(x)[0], reference.run(x)[0], rtol=1e-4, atol=1e-5)
