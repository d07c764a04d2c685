"""Programs for ONNX Runtime, unchanged, under `atoll exec`. `benchmarks/clients.py` holds their calls."""

import re

import numpy as np
import pytest

from benchmarks.clients import DOCUMENTS, RATE, SENTENCE, Client
from tests import corpus


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def run(name, on_atoll=True, speech=None):
        path = tmp_path_factory.mktemp(name) / "log"
        try:
            with path.open("w") as log, Client(name, on_atoll, corpus.gathered(), speech, log) as client:
                result = client()
        finally:
            print(said := path.read_text())
        assert client.runtime == ("atoll" if on_atoll else "onnxruntime")
        assert "not on atoll" not in said and "NumPy" not in said
        return result

    return run


@pytest.fixture(scope="module")
def speech(run):
    return run("piper")


def words(text):
    return re.findall(r"\w+", text.lower())


def test_piper_speaks_as_on_onnx_runtime(run, speech):
    assert 2 < len(speech[0]) / RATE < 5
    for ours, theirs in zip(speech, run("piper", False), strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(ours - theirs) < 0.001 * np.linalg.norm(theirs)


def test_whisper_writes_the_sentence_back(run, speech):
    if not corpus.gathered("whisper", "config.json").exists():
        pytest.skip("`make models` could not download Xenova/whisper-tiny")
    assert words(run("whisper", speech=speech)) == words(SENTENCE)


def test_openwakeword_wakes_for_its_phrase_alone(run, speech):
    sentence, phrase, greeting = run("openwakeword", speech=speech)
    assert phrase > 0.9 and max(sentence, greeting) < 0.01


def test_fastembed_ranks_three_sentences(run):
    ours, theirs = run("fastembed"), run("fastembed", False)
    assert "puppy" in DOCUMENTS[ours.argmax()]
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
