"""Weights that a model stores narrow."""

import numpy as np
import onnx
import pytest

from tests.cpu.harness import NATIVE, Trial

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("reader", ["MatMul", "Gemm", "Gather"])
def test_a_blocked_int4_constant_stays_as_small_as_it_is(reader):
    random, kinds = np.random.default_rng(0), onnx.TensorProto
    levels, scales = random.integers(-8, 8, (256, 256)), random.uniform(0.01, 0.1, (256, 4)).astype("f4")
    real, gathers = levels * scales.repeat(64, 1), reader == "Gather"
    x = np.int64([3, 255]) if gathers else random.normal(size=(2, 256)).astype("f4")
    constants = [
        onnx.helper.make_tensor(
            "w", kinds.INT4, levels.shape, (levels if gathers else levels.T).ravel().tolist()
        ),
        onnx.numpy_helper.from_array(scales if gathers else scales.T.copy(), "s"),
    ]
    nodes = [
        onnx.helper.make_node("DequantizeLinear", ["w", "s"], ["d"], axis=int(gathers), block_size=64),
        onnx.helper.make_node(reader, ["d", "x"] if gathers else ["x", "d"], ["y"]),
    ]
    given = onnx.helper.make_tensor_value_info("x", kinds.INT64 if gathers else kinds.FLOAT, x.shape)
    graph = onnx.helper.make_graph(nodes, "blocks", [given], [onnx.ValueInfoProto(name="y")], constants)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    trial = Trial(model.SerializeToString(), NATIVE[0])
    np.testing.assert_allclose(trial.run(x)[0], real[x] if gathers else x @ real.T, atol=1e-4)
    assert trial.device.weight_bytes < 0.65 * levels.size
