from dataclasses import replace

import numpy as np
import pytest

import atoll
from atoll.formats.tflite import write
from atoll.graph import Graph, Model, Node, Tensor
from tests.operators.harness import BOOL, F32, I32, I64, Form, assert_agree, case, constant, fed, given
from tests.running import in_litert


def body(operator=None, dtype="float32"):
    a, b, y = (Tensor(name, (), np.dtype(dtype)) for name in "aby")
    return (
        Graph([a, b], [y], [Node(f"STABLEHLO_{operator}", [a, b], [y])])
        if operator
        else Graph([a, b], [b], [])
    )


def gather(x, indices, offsets, collapsed, axes, vector, sizes):
    settings = {"offset_dims": offsets, "collapsed_slice_dims": collapsed, "start_index_map": axes}
    return case("STABLEHLO_GATHER", x, indices, **settings, index_vector_dim=vector, slice_sizes=sizes)


def scatter(x, indices, updates, window, inserted, axes, vector, combine=None):
    settings = {"update_window_dims": window, "inserted_window_dims": inserted, "index_vector_dim": vector}
    settings["update_computation_subgraph"] = body(combine, x.tensor.dtype)
    return case("STABLEHLO_SCATTER", x, indices, updates, **settings, scatter_dims_to_operand_dims=axes)


def window(x, first, operator, **given):
    settings = dict.fromkeys(("window_strides", "base_dilations", "window_dilations"), (1,) * x.tensor.rank)
    settings |= {"padding": (0, 0) * x.tensor.rank, "body_subgraph": body(operator, x.tensor.dtype)}
    return case("STABLEHLO_REDUCE_WINDOW", x, first, **settings | given)


def pad(x, fill, low, high, gaps):
    return case("STABLEHLO_PAD", x, fill, edge_padding_low=low, edge_padding_high=high, interior_padding=gaps)


CORNERS = [[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [0, 9]]]
CASES = [
    gather(fed((8, 5)), given([[5], [0], [99]], I32), [1], [0], [0], 1, [1, 5]),
    gather(fed((3, 4, 2), I32), given(CORNERS, I64), [2, 3], [0], [1, 0], 2, [1, 2, 2]),
    gather(fed((4, 6, 5)), given([[1, 3, 2], [0, 2, 1]], I32), [0, 2], [2], [1, 2], 0, [3, 2, 1]),
    scatter(fed((8, 4)), given([[5], [2], [5], [8], [-1]], I32), fed((5, 4)), [1], [0], [0], 1),
    scatter(fed((2, 3, 9, 4)), given([[7], [1]], I64), fed((2, 3, 2, 4)), [0, 1, 3], [2], [2], 1),
    *(
        scatter(
            fed((3, 4, 2), form), given(CORNERS, I32), fed((2, 3, 2, 2), form), [2, 3], [0], [1, 0], 2, how
        )
        for form, how in ((F32, "ADD"), (I32, "MULTIPLY"), (F32, "MAXIMUM"), (I64, "MINIMUM"))
    ),
    scatter(fed((5, 4)), given([[3, 3], [4, 0]], I32), fed((2, 2, 2)), [1, 2], [], [0, 1], 1, "ADD"),
    pad(fed((3, 4)), 0.5, [1, 0], [2, 3], [0, 0]),
    pad(fed((3, 4, 2), I32), given(7, I32), [-1, 2, 0], [2, -3, 1], [1, 2, 0]),
    window(fed((1, 7, 6, 3)), -9.0, "MAXIMUM", window_dimensions=(1, 3, 2, 1), window_strides=(1, 2, 2, 1)),
    window(fed((5, 6)), 1.0, "ADD", window_dimensions=(2, 3), padding=(1, -1, 2, 2), base_dilations=(2, 1)),
    window(fed((9,), I32), 99, "MINIMUM", window_dimensions=(3,), window_dilations=(2,), padding=(2, 2)),
    *(
        case(f"STABLEHLO_{name}", fed((3, 5)), fed((3, 5)))
        for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")
    ),
    case("STABLEHLO_AND", fed((19,), I32), fed((19,), I32)),
    case("STABLEHLO_AND", fed((19,), BOOL), fed((19,), BOOL)),
    case("STABLEHLO_SHIFT_LEFT", fed((19,), I32), fed((19,), I32, 0, 20)),
]


@pytest.mark.parametrize("each", CASES, ids=str)
def test_agrees_with_litert(each):
    wanted = replace(each, xnnpack=True).litert()
    for device in ("reference", "cpu"):
        assert_agree(each.run([device]), wanted, each.outputs)


def test_a_shift_past_the_width_gives_zero():
    byte = Form("int8")
    shift = case("STABLEHLO_SHIFT_LEFT", given([1, 1, 1, 3], byte), given([7, 8, -1, 2], byte))
    for device in ("reference", "cpu"):
        assert shift.run([device])[0].tolist() == [-128, 0, 0, 12]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (gather(fed((8, 5)), constant([[5]]), [1], [0], [0], 1, [1, 6]), "does not fit"),
        (gather(fed((8, 5)), constant([[5, 1]]), [1], [0], [0, 0], 1, [1, 5]), "different axes"),
        (scatter(fed((8, 4)), constant([[5]]), fed((2, 4)), [1], [0], [0], 1), "must have the shape"),
        (scatter(fed((8, 4)), constant([[5]]), fed((1, 4)), [1], [0], [0], 1, "SHIFT_LEFT"), "one addition"),
        (pad(fed((3,)), 0.0, [-2], [-2], [0]), "cuts more"),
        (pad(fed((3,)), 0.0, [2**31], [0], [0]), "limit"),
    ],
)
def test_what_does_not_fit_is_refused(bad, message):
    with pytest.raises(atoll.ModelError, match=message):
        bad.model()


def test_case_takes_the_last_branch_for_any_index_out_of_range():
    index, a, b, y = (
        Tensor("index", (), np.dtype("int32")),
        *(Tensor(n, (), np.dtype("float32")) for n in "aby"),
    )
    branches = [body(name) for name in ("ADD", "MULTIPLY", "MAXIMUM")]
    node = Node("STABLEHLO_CASE", [index, a, b], [y], {"branch_subgraph_indices": (3, 1, 2)})
    model = Model([index, a, b], [y], [node])
    model.subgraphs = [model, *branches]
    file = write(model)
    for each in (file, write(atoll.load(file))):
        net = atoll.compile(each, devices=["cpu"], cache=False)
        results = [net.run(np.int32(n), np.float32(3), np.float32(5))[0] for n in (0, 1, 2, 3, -1)]
        assert results == [5, 8, 15, 15, 15]
    theirs = in_litert(model)
    assert [theirs.run(np.int32(n), np.float32(3), np.float32(5))[0] for n in (0, 1, 2, 3, -1)] == results
