"""Small ONNX models, and ONNX Runtime's answers for them."""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

import atoll

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

REFERENCE = {"devices": ["reference"], "cache": False}


def parsed(text, opset=18, **constants):
    """From ONNX's text form of a graph and any functions."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
    model = parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


class Fixed:
    """An input that the model holds as a constant."""

    def __init__(self, value, dtype=None):
        self.value = np.asarray(value, dtype)


def single(operator, opset, inputs, /, outputs=1, **attributes):
    """A model of one node, and what to feed it. Its outputs have no declared type."""
    names = ["" if value is None else f"in{position}" for position, value in enumerate(inputs)]
    results, (domain, _, name) = [f"out{position}" for position in range(outputs)], operator.rpartition(".")
    feed = {name: value for name, value in zip(names, inputs, strict=True) if isinstance(value, np.ndarray)}
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        "single",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for k, v in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [
            numpy_helper.from_array(v.value, k)
            for k, v in zip(names, inputs, strict=True)
            if isinstance(v, Fixed)
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def peer(model, optimized=False):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(given, options)


def assert_as_peer(model, *feeds, tolerance=1e-5, **options):
    """Quantized results may differ by one step. Gives the net."""
    net, session = atoll.compile(model.SerializeToString(), **options), peer(model)
    for feed in feeds:
        results = net.run(*(feed[port.name] for port in net.inputs))
        for got, wanted in zip(results, session.run(None, feed), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            slack = 1 if got.dtype in (np.int8, np.uint8) else tolerance
            np.testing.assert_allclose(
                got.astype(float), wanted.astype(float), tolerance * (got.dtype.kind == "f"), slack
            )
    return net


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def whole(low, high, *shape, dtype=np.int64):
    return np.random.default_rng((high, *shape)).integers(low, high, shape).astype(dtype)
