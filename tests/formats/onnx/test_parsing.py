"""Large tensors stay where they lie in the file, and all else is as protobuf alone would have it."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

import atoll
from atoll.formats.onnx import parsing, tensors
from tests.formats.onnx.support import REFERENCE, assert_as_peer, floats, parsed

W = floats(130, 140)


def everywhere():
    """Large tensors as initializers in both forms, as a node, and in a branch."""
    model = parsed(
        """g (float[2, 130] x, bool c) => (float[2, 140] y) {
            k = Constant<value = float {0}>()
            w = If(c) <
                then_branch = t () => (float[130, 140] s) { s = Sum(a, b, k, inner) },
                else_branch = e () => (float[130, 140] s) { s = Neg(a) }>
            y = MatMul(x, w) }""",
        a=W,
    )
    model.graph.initializer.append(helper.make_tensor("b", TensorProto.FLOAT, W.shape, 2 * W.ravel()))
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(3 * W))
    model.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(4 * W, "inner"))
    return model


def described(model, data):
    """With each tensor's values apart from the rest."""
    values = []
    for each in tensors.stored_in(model.graph):
        try:
            values.append(tensors.constant(each, "", {tensors.OWN_FILE: memoryview(data)}).data.tobytes())
        except atoll.ModelError:
            values.append(None)
        for name in ("raw_data", "float_data", "external_data", "data_location"):
            each.ClearField(name)
    return model.SerializeToString(), values


@pytest.mark.parametrize("shift", range(4))
def test_large_tensors_are_views_of_the_file_at_any_alignment(shift):
    (model := everywhere()).producer_name = "p" * shift
    data = model.SerializeToString()
    found = {t for graph in atoll.load(data).graphs() for t in graph.tensors() if t.data is not None}
    large = [tensor.data for tensor in found if tensor.shape == W.shape]
    assert len(large) == 4
    assert all(np.shares_memory(each, np.frombuffer(data, np.uint8)) for each in large)
    feeds = ({"x": floats(2, 130), "c": np.array(c)} for c in (True, False))
    assert_as_peer(model, *feeds, tolerance=1e-3, **({"cache": False} if shift == 1 else REFERENCE))


def test_a_damaged_file_is_parsed_as_by_protobuf_alone():
    whole, random = everywhere().SerializeToString(), np.random.default_rng(0)
    structure = np.ones(len(whole), bool)
    for factor in (1, 2, 3, 4):
        structure[whole.index((factor * W).tobytes()) :][: W.nbytes] = False
    outcomes = set()
    for place in np.flatnonzero(structure):
        data = bytearray(whole)
        data[place] ^= 1 << random.integers(8)
        try:
            wanted = onnx.ModelProto.FromString(bytes(data))
        except DecodeError:
            wanted = onnx.ModelProto()
        outcomes.add(sound := wanted.HasField("graph") and bool(wanted.opset_import))
        if sound:
            assert described(parsing.parsed(bytes(data)), data) == described(wanted, data), place
        else:
            with pytest.raises(atoll.ModelError, match="damaged"):
                parsing.parsed(bytes(data))
    assert outcomes == {True, False}
