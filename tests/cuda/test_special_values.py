"""The cpu device's trials of NaN, infinities, ties and all pairs of bytes, on a GPU."""

import pytest

from tests.cpu import test_special_values as trials
from tests.cuda.harness import on_gpu, slowly_on_both

pytestmark = [slowly_on_both, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


class GpuTrial:
    def __init__(self, source, target, *others):
        self.net = on_gpu(source, *others)
        self.run = self.net.run


@pytest.fixture(autouse=True)
def on_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(trials, "Trial", GpuTrial)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("formulas_on_all_pairs_of_special_floats", ()),
        ("formulas_with_a_constant_on_either_side", ()),
        ("chains_on_special_floats", ()),
        ("chains_on_quantized_bytes", ("int8", 3)),
        *(
            ("formulas_on_all_pairs_of_quantized_values", each)
            for each in [("int8", 0), ("uint8", 1), ("int8", 3), ("int16", 1)]
        ),
        *(
            ("formulas_on_all_pairs_of_plain_integers", (each,))
            for each in ("int8", "uint8", "int16", "int32", "uint32", "int64")
        ),
        *(("extremes_of_all_pairs_wherever_they_lie", (count,)) for count in (2, 35)),
    ],
    ids=str,
)
def test_formulas(name, arguments):
    getattr(trials, f"test_{name}")(*arguments, None)


@pytest.mark.parametrize("name", sorted({case.operator for case in trials.OTHERS} - {"RANGE"}))
def test_other_operators(name):
    trials.test_other_operators_on_special_values(name, None)
