"""The standard's own cases. ATOLL_ONNX_DEVICES=cpu,reference runs them in generated code, which is slower."""

import os
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import atoll
from atoll.formats.onnx.tensors import PORTS

DEVICES = os.environ.get("ATOLL_ONNX_DEVICES", "reference").split(",")
RANDOM = "test_bernoulli"  # `test_operators` judges these by their statistics.
# These ask more of results near zero than their type's rounding gives: log(1 + tiny), and sums that cancel.
ROUNDING = re.compile(r"logsoftmax_small_log_probability_.*_expanded|test_dft|test_stft|test_geglu")
# It counts the overhang of ceil_mode as padding. ONNX Runtime does not: see `test_operators`.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


def is_plain(model):
    types = [port.type.tensor_type.elem_type for port in (*model.graph.input, *model.graph.output)]
    return set(types) <= set(PORTS) and all(node.domain in ("", "ai.onnx") for node in model.graph.node)


def outcome(case):
    try:
        net = atoll.compile(case.model.SerializeToString(), devices=DEVICES, cache=False)
        pairs = [
            pair
            for inputs, expected in case.data_sets
            for pair in zip(net.run(*arrays(inputs)), arrays(expected), strict=True)
        ]
    except (atoll.ModelError, atoll.InputError) as error:
        return "refused" if "does not have" in str(error) or not is_plain(case.model) else str(error)
    if any((got.shape, got.dtype) != (wanted.shape, wanted.dtype) for got, wanted in pairs):
        return "wrong in shape or type"
    if all(np.allclose(*pair, case.rtol, case.atol, equal_nan=True) for pair in pairs):
        return "passed"
    near = ROUNDING.search(case.name) and all(
        np.allclose(a, b, case.rtol, 1e-6 * abs(b).max()) for a, b in pairs
    )
    return "known" if near or case.name.startswith(RANDOM) or case.name == DISPUTED else "wrong"


@pytest.mark.slow
def test_cases_pass_or_are_refused_by_name():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    outcomes = {case.name: outcome(case) for case in cases}
    assert {name: each for name, each in outcomes.items() if each not in ("passed", "refused", "known")} == {}
    assert sum(outcomes[case.name] == "passed" for case in cases if is_plain(case.model)) >= 1890
