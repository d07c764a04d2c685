"""The standard's own cases. ATOLL_ONNX_DEVICES=cpu,reference runs them in generated code, which is slower."""

import os
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import atoll
from atoll.formats.onnx.tensors import PORTS

DEVICES = os.environ.get("ATOLL_ONNX_DEVICES", "reference").split(",")


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


def is_plain(model):
    types = [port.type.tensor_type.elem_type for port in (*model.graph.input, *model.graph.output)]
    return set(types) <= set(PORTS) and all(node.domain in ("", "ai.onnx") for node in model.graph.node)


def pairs_of(case, net):
    """Each result, beside what it should be."""
    inputs = case.data_sets[0][0]
    if case.name.startswith("test_bernoulli"):
        [chances], draws = arrays(inputs), 2000
        means = np.mean([net.run(chances)[0] for _ in range(draws)], 0)
        if case.name.endswith("_expanded"):  # Written out, it gives 1 where the draw is *above* the chance.
            chances = 1 - chances
        return [((abs(means - chances) < 3 / draws**0.5), np.ones(chances.shape, bool))]  # Six deviations.
    pairs = [
        pair
        for inputs, expected in case.data_sets
        for pair in zip(net.run(*arrays(inputs)), arrays(expected), strict=True)
    ]
    if case.name in ("test_dft_inverse", "test_dft_inverse_opset19"):
        # These expect the rounding error of NumPy's transform in float32, 2e-7, where the answer is zero.
        exact = np.fft.ifft(arrays(inputs)[0].astype(float).view(complex), axis=1).view(float)
        np.testing.assert_allclose(pairs[0][1], exact, case.rtol, 2e-7)
        return [(pairs[0][0], exact.astype(np.float32))]
    return pairs


def outcome(case):
    try:
        pairs = pairs_of(case, atoll.compile(case.model.SerializeToString(), devices=DEVICES, cache=False))
    except (atoll.ModelError, atoll.InputError) as error:
        return "refused" if "does not have" in str(error) or not is_plain(case.model) else str(error)
    if any((got.shape, got.dtype) != (wanted.shape, wanted.dtype) for got, wanted in pairs):
        return "wrong in shape or type"
    return (
        "passed"
        if all(np.allclose(*pair, case.rtol, case.atol, equal_nan=True) for pair in pairs)
        else "wrong"
    )


@pytest.mark.slow
def test_cases_pass_or_are_refused_by_name():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    outcomes = {case.name: outcome(case) for case in cases}
    assert {name: each for name, each in outcomes.items() if each not in ("passed", "refused")} == {}
    assert sum(outcomes[case.name] == "passed" for case in cases if is_plain(case.model)) >= 1927
