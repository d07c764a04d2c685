"""Each operator alone: the reference against LiteRT, and generated code against the reference."""

import pytest

from atoll.graph import Tensor
from tests.operators.cases import CASES
from tests.operators.harness import assert_agree

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_reference_agrees_with_litert(case):
    assert_agree(case.run(["reference"]), case.litert(), case.outputs, case.steps)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.slow
def test_generated_code_gives_the_bits_of_the_reference(case):
    """The devices are named, so that a fault in the code generator is raised and not worked around."""
    assert_agree(case.run(["cpu", "reference"]), case.evaluate(), case.outputs)


def feedable(case):
    """Sparse and four-bit tensors exist only as constants."""
    constants = [x for x in case.inputs if isinstance(x, Tensor)]
    return constants and case.operator != "DENSIFY" and not any(x.storage for x in constants)


WITH_CONSTANTS = {str(case): case for case in CASES if feedable(case)}


@pytest.mark.parametrize("case", WITH_CONSTANTS.values(), ids=str)
def test_parameters_and_weights_may_arrive_at_run_time(case):
    assert_agree(case.all_fed().run(), case.evaluate(), case.outputs)
