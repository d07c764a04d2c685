"""A session compiles for its first length and then for all lengths, and later ones find both."""

import numpy as np

import atoll.onnx as ort
from atoll.compiler import steps
from tests.onnx.models import model


def test_later_sessions_compile_nothing_whatever_their_first_length(folder, monkeypatch):
    given, compiled = model("g (float[batch, n] x) => (float[batch, n] y) { y = Add(x, x) }"), []
    compile_steps = steps.compile_steps
    monkeypatch.setattr(steps, "compile_steps", lambda *all: compiled.append(all) or compile_steps(*all))
    for lengths in ([5, 9, 30], [17], [40, 5, 2]):
        session = ort.InferenceSession(given)
        for length in lengths:
            x = np.arange(length, dtype=np.float32)[None]
            assert np.array_equal(session.run(None, {"x": x})[0], 2 * x)
    assert len(compiled) == 2
