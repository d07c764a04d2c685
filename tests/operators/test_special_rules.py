"""The values that the manual promises for NaN and the two zeros. tests/cpu holds generated code to them."""

import numpy as np
import pytest

from tests.operators.harness import C64, F32, I32, I64, Form, case, constant, given

NAN, INF = np.nan, np.inf
LEFT, RIGHT = given([0.0, -0.0, -0.0, NAN, 1]), given([-0.0, 0.0, -0.0, 1, NAN])
PAIRS = np.stack([LEFT.tensor.data, RIGHT.tensor.data], axis=1)
GREATER, LESSER = [0.0, 0.0, -0.0, NAN, NAN], [-0.0, -0.0, -0.0, NAN, NAN]
WINDOW = [constant(values, I64) for values in ([1, 2], [1, 1], [1, 1])]
SEGMENTS = given(PAIRS.ravel()), np.arange(10) // 2, 5
RULES = [
    (case("MAXIMUM", LEFT, RIGHT), GREATER),
    (case("MINIMUM", LEFT, RIGHT), LESSER),
    (case("REDUCE_MAX", given(PAIRS), [1]), GREATER),
    (case("REDUCE_MIN", given(PAIRS), [1]), LESSER),
    (case("MAX_POOL_2D", given(PAIRS[None, ..., None]), filter_width=2, padding="VALID"), GREATER),
    (case("REDUCE_WINDOW", given(PAIRS), -INF, *WINDOW, reduce_function="MAXIMUM"), GREATER),
    (case("REDUCE_WINDOW", given(PAIRS), INF, *WINDOW, reduce_function="MINIMUM"), LESSER),
    (case("UNSORTED_SEGMENT_MAX", *SEGMENTS), GREATER),
    (case("UNSORTED_SEGMENT_MIN", *SEGMENTS), LESSER),
    (case("RELU", LEFT), [0.0, 0.0, 0.0, NAN, 1]),
    (case("ARG_MAX", given(PAIRS), 1, out=I32, output_type=np.dtype("int32")), [0, 0, 0, 0, 1]),
    (case("ARG_MIN", given(PAIRS), 1, out=I32, output_type=np.dtype("int32")), [0, 0, 0, 0, 1]),
    (case("TOPK_V2", given([1, INF, NAN, 1, -NAN]), 4, out=[F32, I32]), [2, 4, 1, 0]),
    (case("FLOOR_DIV", given([1, 6, 0.7, 2, INF]), given([0.1, 0.2, 0.1, 0.4, 1])), [9, 29, 6, 4, INF]),
    (case("COMPLEX_ABS", given([complex(INF, NAN), 2.0**100 * (3 + 4j)], C64), out=F32), [NAN, 5 * 2.0**100]),
    (case("ADD", *[given([0, 7], Form("uint8"))] * 2, fused_activation_function="RELU_N1_TO_1"), [0, 1]),
]


@pytest.mark.parametrize("devices", [["reference"], ["cpu", "reference"]], ids=lambda devices: devices[0])
@pytest.mark.parametrize(("node", "wanted"), RULES, ids=[node.operator for node, _ in RULES])
def test_rule(node, wanted, devices):
    got = node.run(devices)[-1].ravel()
    assert list(map(str, got)) == list(map(str, np.array(wanted, got.dtype)))
