"""Mappings at sizes that vary. From the second shape on, a net runs one program for them all."""

import numpy as np
import pytest

from tests.formats.onnx.support import assert_as_peer, floats, parsed, single
from tests.formats.onnx.test_operators import CASES, IMAGE, SIGNAL, STEPS, TOKENS

pytestmark = pytest.mark.slow

OTHER_SHAPES = {
    IMAGE.shape: [(2, 4, 9, 12), (2, 4, 8, 9), (2, 4, 7, 6)],
    SIGNAL.shape: [(2, 4, 14), (2, 4, 9), (2, 4, 12)],
    STEPS.shape: [(13, 2, 3), (12, 2, 3), (17, 2, 3)],
    TOKENS.shape: [(2, 7, 16), (2, 3, 16), (2, 1, 16)],
}


def resizable(operator, opset, inputs, attributes):
    """Whether the first input can change alone."""
    fed = [x for x in inputs if isinstance(x, np.ndarray)]
    alone = len(fed) == 1 or operator in ("LSTM", "GRU", "RNN")
    return alone and getattr(inputs[0], "shape", None) in OTHER_SHAPES and operator != "Split"


@pytest.mark.parametrize(
    ("operator", "opset", "inputs", "attributes"), [each for each in CASES if resizable(*each.values)]
)
def test_an_operator(operator, opset, inputs, attributes):
    model, feed = single(operator, opset, inputs, **attributes)
    first, shapes = inputs[0], OTHER_SHAPES[inputs[0].shape]
    for axis, size in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        if size.dim_value != shapes[0][axis]:
            size.dim_param = f"n{axis}"
    feeds = [feed | {"in0": np.resize(first, shape)} for shape in shapes]
    assert_as_peer(model, *feeds, tolerance=2e-5, cache=False, input_shapes={"in0": shapes[0]})


def test_branches_of_different_sizes_have_generated_code():
    """As in a decoder, one appends to a cache and gives nothing else, and the other starts afresh."""
    text = """g (bool[1] go, float[1, n, 4] past, float[1, 1, 4] x) => (float[] cache, float[] other) {
        cache, other = If(go) <
            then_branch = t () => (float[] a, float[] b) { a = Concat <axis = 1> (past, x)  b = Abs(none) },
            else_branch = e () => (float[] a, float[] b) { a = Neg(x)  b = Concat <axis = 1> (x, x) }>
    }"""
    feeds = [
        {"go": np.array([go]), "past": floats(1, length, 4), "x": floats(1, 1, 4)}
        for length in (1, 5, 3)
        for go in (True, False)
    ]
    net = assert_as_peer(parsed(text, none=floats(0, 1, 4)), *feeds, cache=False)
    assert [step.device for step in net.plan] == ["cpu"]
