import copy

import numpy as np
import pytest

import atoll
from atoll.devices.protocol import Control
from atoll.formats.tflite import write
from atoll.graph import Graph, Node, Tensor
from atoll.passes import simplifier
from atoll.passes.order import passes, specialise
from tests import corpus
from tests.passes.support import checked_passes
from tests.running import assert_same, in_litert, noise, on_defaults, on_reference, operators_of

WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (4, 3, 3, 4))


def small(shape=(1, 8, 8, 4), **options):
    b = atoll.Builder()
    x = b.input("image", shape, **options)
    inner = b.conv2d(x, WEIGHTS, padding="VALID", name="inner")
    return b.build({"scores": b.relu(inner)})


@pytest.mark.parametrize(
    "name", ["precise_gru_while_fp32", "microwakeword_okay_nabu_int8", "lstm_mnist_int8"]
)
def test_the_source_is_left_as_it_was(name):
    def fields(graph):
        items = [item for each in graph.subgraphs for item in (each, *each.nodes, *each.tensors())]
        return [
            {
                k: v if isinstance(v, np.ndarray | Graph) else copy.copy(v)
                for k, v in vars(i).items()
                if k != "data"
            }
            for i in items
        ]

    graph = atoll.load(corpus.model(name))
    before = fields(graph)
    result = specialise(graph)
    assert fields(graph) == before
    assert not set(result.tensors()) & {tensor for each in graph.subgraphs for tensor in each.tensors()}


def test_all_unknown_operators_are_named_at_once_unless_they_are_cut_off():
    x, a, b, c = (Tensor(name, (2,), np.dtype("float32")) for name in "xabc")
    graph = Graph(
        [x], [c], [Node("NEG", [x], [a]), Node("Second\x1b", [a], [b]), Node("FlexFirst", [b], [c])]
    )
    with pytest.raises(atoll.ModelError, match=r"FlexFirst, 'Second\\x1b'; Flex operators need TensorFlow"):
        specialise(graph)
    assert operators_of(specialise(graph, outputs=["a"])) == ["NEG"]


@pytest.mark.parametrize("shapes", [[(2, 5, 6, 4)], {"image": np.array([2, 5, 6, 4])}])
def test_fixed_dimensions_may_be_resized(shapes):
    assert specialise(small(), input_shapes=shapes).outputs[0].shape == (2, 3, 4, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_shapes": {"picture": (1, 8, 8, 4)}}, "no input 'picture'.*image"),
        ({"input_shapes": (1, 8, 8, 4)}, "one shape for each"),
        ({"input_shapes": [(1, 8.5, 8, 4)]}, "list of integers"),
        ({"input_shapes": [(1, -1, 8, 4)]}, "negative"),
        ({"input_shapes": [(1, 17, 8, 4)]}, "passes its maximum"),
        ({"input_shapes": [(2**30, 8, 8, 4)]}, "limit"),
        ({"input_shapes": [(1, 8, 8, 5)]}, "with the input shapes.*CONV_2D"),
        ({"outputs": ["nothing"]}, "no tensor 'nothing'"),
        ({"outputs": [99]}, "no tensor 99"),
        ({"outputs": []}, "at least one"),
        ({"signature": "other"}, "no signature 'other'.*serving_default"),
    ],
)
def test_bad_settings_say_what_is_wrong(settings, message):
    with pytest.raises(atoll.InputError, match=message):
        specialise(
            small((None, None, 8, None), maximum=(None, 16, 8, 4)) if "maximum" in message else small(),
            **settings,
        )


def test_a_placeholder_shape_too_small_to_run_says_which_input_needs_a_shape():
    graph = small()
    graph.inputs[0].shape, graph.inputs[0].signature = (1, 1, 1, 4), (1, -1, -1, 4)
    with pytest.raises(atoll.ModelError, match=r"'image'.*needs a shape.*input_shapes"):
        specialise(atoll.load(write(graph)))
    assert on_defaults(graph, input_shapes={"image": (1, 4, 4, 4)}).outputs[0].shape == (1, 2, 2, 4)


def test_inner_tensors_by_name_number_or_identity():
    graph = atoll.load(write(small()))
    inner = graph.nodes[0].output
    for choice in ("inner", inner.index, np.int32(inner.index), inner):
        result = specialise(graph, outputs=[choice])
        assert operators_of(result) == ["CONV_2D"]
        assert (result.outputs[0].name, result.outputs[0].index) == ("inner", inner.index)


def test_outputs_keep_their_names_when_merged_folded_or_passed_through():
    b = atoll.Builder()
    x = b.input("x", (2, 3))
    graph = b.build(
        {"a": b.relu(x), "b": b.relu(x), "same": b.reshape(x, (2, 3)), "shape": b.node("SHAPE", x), "x": x}
    )
    result = specialise(graph)
    assert [tensor.name for tensor in result.outputs] == ["a", "b", "same", "shape", "x"]
    assert operators_of(result).count("RELU") == 1
    assert_same(on_defaults(graph).run(*noise(graph)), in_litert(graph).run(*noise(graph)))


def test_twins_with_other_attributes_or_scales_are_not_merged():
    b = atoll.Builder()
    x = b.input("x", (4,))
    slopes = [b.node("LEAKY_RELU", x, alpha=alpha) for alpha in (0.1, 0.2)]
    assert len(specialise(b.build([*slopes, b.quantize(x, scale=0.1), b.quantize(x, scale=0.2)])).nodes) == 4


def test_shape_arithmetic_folds_and_origins_stay():
    b = atoll.Builder()
    x = b.input("x", (None, 6), maximum=(9, 6))
    shape = b.node("MUL", b.node("REVERSE_V2", b.node("SHAPE", x), [0]), 1)
    [node] = specialise(b.build(b.node("RESHAPE", x, shape)), input_shapes=[(5, 6)]).nodes
    assert (node.operator, node.output.shape, node.origins) == ("RESHAPE", (6, 5), (3,))


def test_a_large_fill_is_not_folded():
    b = atoll.Builder()
    assert operators_of(specialise(b.build(b.node("FILL", [4096, 4096], 1.0)))) == ["FILL"]


def test_a_constant_index_out_of_range_is_a_fault_of_the_model():
    b = atoll.Builder()
    graph = b.build(b.gather(np.arange(4.0), [1]))
    graph.nodes[0].input(1).data = np.int32([4])
    with pytest.raises(atoll.ModelError, match="GATHER"):
        specialise(graph)


def test_half_precision_weights_are_widened_once():
    b = atoll.Builder()
    weights = b.dequantize(b.constant(np.ones((1024, 1024), np.float16)))
    graph = b.build(b.fully_connected(b.input("x", (1, 1024)), weights))
    assert operators_of(specialise(graph)) == ["FULLY_CONNECTED"]


@pytest.mark.parametrize("stored", [{"dtype": "float16"}, {"dtype": "int8", "range": (-1, 1)}])
def test_a_large_table_is_gathered_before_it_is_dequantized(stored):
    b = atoll.Builder()
    table = b.dequantize(b.constant(np.random.default_rng(0).uniform(-1, 1, (2048, 64)), **stored))
    graph = b.build(b.gather(table, b.input("ids", (3,), "int32")))
    assert operators_of(specialise(graph)) == [
        "GATHER",
        "CAST" if stored["dtype"] == "float16" else "DEQUANTIZE",
    ]
    ids = np.int32([5, 2047, 0])
    assert_same(on_defaults(graph).run(ids), in_litert(graph).run(ids), 1e-6)


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize(
    ("paddings", "crops", "wanted"),
    [
        ([[2, 3], [3, 5]], [[0, 1], [0, 2]], 1),  # As SAME.
        ([[0, 1], [0, 2]], [[0, 1], [0, 2]], 1),  # As VALID.
        ([[4, 1], [2, 0]], [[1, 0], [0, 0]], 2),
        ([[0, 1], [0, 2]], [[1, 1], [0, 2]], 0),  # It crops more than it padded.
    ],
)
def test_a_convolution_between_rearrangements_becomes_a_dilated_one(paddings, crops, wanted, depthwise):
    b = atoll.Builder()
    x = b.node("SPACE_TO_BATCH_ND", b.input("x", (2, 9, 10, 4), "int8", range=(-1, 2)), [2, 3], paddings)
    convolve = b.depthwise_conv2d if depthwise else b.conv2d
    inner = convolve(x, WEIGHTS[:1] if depthwise else WEIGHTS, padding="VALID", range=(-6, 6))
    graph = b.build(b.node("BATCH_TO_SPACE_ND", inner, [2, 3], crops))
    nodes = specialise(graph).nodes
    assert [node.origins for node in nodes] == [(0, 1, 2)] * wanted if wanted else len(nodes) > 3
    [spread] = on_reference(b.build(inner)).run(*noise(graph))
    b = atoll.Builder()
    gather = b.build(b.node("BATCH_TO_SPACE_ND", b.input("y", spread.shape, "int8"), [2, 3], crops))
    assert_same(on_reference(graph).run(*noise(graph)), on_reference(gather).run(spread))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "part", [np.s_[2:5], np.s_[3:4], np.s_[0:5], np.s_[1:6], np.s_[0:6], np.s_[2:5:2], np.s_[4:1:-1]], ids=str
)
@pytest.mark.parametrize("rest", [np.s_[0:6], np.s_[1:3], np.s_[5:-7:-1]], ids=str)
def test_slices_of_concatenations_keep_their_values(part, rest, axis):
    b = atoll.Builder()
    parts = [b.input(f"x{n}", (6, n) if axis else (n, 6)) for n in (2, 0, 3, 1)]
    slices = (rest, part) if axis else (part, rest)
    bounds = np.int32([(s.start, s.stop, s.step or 1) for s in slices]).T
    graph = b.build(
        b.node("STRIDED_SLICE", b.concatenate([b.concatenate(parts[:3], axis), parts[3]], axis), *bounds)
    )
    assert_same(on_reference(graph).run(*noise(graph)), [np.concatenate(noise(graph), axis)[slices]])
    if part == np.s_[2:5] and rest == np.s_[0:6]:
        assert "CONCATENATION" not in operators_of(specialise(graph))


def test_an_output_whose_size_depends_on_the_data():
    b = atoll.Builder()
    x = b.input("x", (5,))
    chosen = b.gather(x, b.node("WHERE", b.node("GREATER", x, 0.0)))
    net = on_defaults(b.build([b.multiply(chosen, 2.0), b.node("SHAPE", chosen)]))
    assert [r.tolist() for r in net.run(np.float32([1, -1, 3, 0, 0]))] == [[[2], [6]], [2, 1]]
    assert net.run(np.zeros(5, np.float32))[0].shape == (0, 1)


def test_each_node_is_handled_a_bounded_number_of_times(monkeypatch):
    b = atoll.Builder()
    grown = x = b.input("x", (1, 2))
    for _ in range(1500):
        grown = b.concatenate([grown, x], 0)
    monkeypatch.setattr(simplifier, "MAX_STEPS", 1501)
    [node] = specialise(b.build(grown)).nodes
    assert len(node.inputs) == 1501


def test_specialising_can_be_stopped():
    class Stop(Control):
        def attend(self):
            raise atoll.DeadlineError("stop")

    with pytest.raises(atoll.DeadlineError):
        specialise(small(), attend=Stop().check)


def test_each_pass_can_show_its_graph(caplog):
    with caplog.at_level("DEBUG", "atoll"):
        atoll.compile(small(), devices=["reference"], verbosity=3)
    shown = [record.getMessage() for record in caplog.records if record.name == "atoll.compiler"]
    assert len(shown) == len(passes(None, None, None, None, None)) and any(
        "'trace'" in text for text in shown
    )
    assert all(node.operator in shown[0] for node in small().nodes)


@pytest.mark.parametrize("order, pieces", [((0, 1, 2), 2), ((0, 2, 1), 4), ((0, 0, 1, 2), 3), ((1, 2), 3)])
def test_parts_that_are_joined_in_order_are_their_whole(order, pieces):
    b = atoll.Builder()
    x = b.input("x", (2, 6))
    parts = [*b.split(x, 3)[:2], b.node("SLICE", x, [0, 4], [2, 2])]
    graph = b.build(b.concatenate([*(parts[i] for i in order), b.relu(parts[1])]))
    assert len(checked_passes(graph).nodes[-1].inputs) == pieces


@pytest.mark.parametrize(
    "places, joined",
    [
        (np.mgrid[1:2], True),
        (np.mgrid[0:3, 1:3], True),
        (np.mgrid[1:3, 0:2, 2:5], True),
        (np.mgrid[0:3, 0:4], True),
        (np.mgrid[0:3, 0:4:2], False),
        (np.array([[0, 0, 1, 1], [0, 1, 1, 1]]), False),
        (np.array([[2, 1]]), False),
    ],
)
def test_an_assignment_to_a_slice_is_no_scatter(places, joined):
    b, indices = atoll.Builder(), np.moveaxis(np.atleast_2d(places), 0, -1)
    x = b.input("x", (3, 4, 5))
    updates = b.input("updates", indices.shape[:-1] + x.shape[indices.shape[-1] :])
    graph = checked_passes(b.build(b.node("SCATTER_INTO", x, indices, updates)))
    assert ("SCATTER_INTO" not in operators_of(graph)) == joined
