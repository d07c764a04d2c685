import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.operators.harness import I32, case, constant, fed, given


def custom(name, *inputs, **options):
    return case(name, *inputs, xnnpack=True, custom_options=bytes(flexbuffers.Dumps(options)))


def mfcc(rate, bands=40, lowest=20):
    limits = {"lower_frequency_limit": lowest, "upper_frequency_limit": 4000.0}
    counts = {"filterbank_channel_count": bands, "dct_coefficient_count": 13}
    return custom("Mfcc", fed((2, 3, 257), low=0, high=9), rate, **limits, **counts)


CASES = [
    custom("AudioSpectrogram", fed((1000, 2)), window_size=480, stride=160, magnitude_squared=True),
    custom("AudioSpectrogram", fed((50, 1)), window_size=8, stride=11, magnitude_squared=False),
    custom("AudioSpectrogram", fed((5, 1)), window_size=8, stride=1, magnitude_squared=False),
    mfcc(constant([16000])),
    mfcc(given([8000], I32), lowest=125),
    mfcc(given(44100, I32), bands=64),  # Some bands are empty.
]


@pytest.mark.parametrize("each", CASES, ids=str)
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_agrees_with_litert(each, device):
    [got], [wanted] = each.run([device]), each.litert()
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4 * np.abs(wanted).max(initial=0))
