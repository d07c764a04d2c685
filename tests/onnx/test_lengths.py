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


DECODER = """g (float[1, step, 4] x, float[1, past, 4] cache, float[1, total, 1] mask)
    => (float[1, step, 4] y, float[1, total, 4] longer) {
    longer = Concat<axis = 1>(cache, x)
    masked = Mul(longer, mask)
    axes = Constant<value_ints = [1]>()
    mean = ReduceMean(masked, axes)
    y = Add(x, mean)
}"""


def test_a_decoder_compiles_for_a_prompt_for_its_steps_and_for_all_prompts(folder, monkeypatch):
    session, compiled = ort.InferenceSession(model(DECODER)), []
    compile_steps = steps.compile_steps
    monkeypatch.setattr(steps, "compile_steps", lambda *all: compiled.append(all) or compile_steps(*all))
    random = np.random.default_rng(0)
    for prompt, count, compiles in ((12, 100, 2), (21, 5, 3), (1, 3, 3), (40, 300, 4)):
        cache = np.zeros((1, 0, 4), np.float32)
        for length in (prompt, *[1] * count):
            x = random.random((1, length, 4), np.float32)
            wanted = np.concatenate([cache, x], 1)
            y, cache = session.run(None, {"x": x, "cache": cache, "mask": np.ones_like(wanted[..., :1])})
            np.testing.assert_array_equal(cache, wanted)
            np.testing.assert_allclose(y, x + wanted.mean(1), rtol=1e-5)
        assert len(compiled) == compiles  # The mask and the cache outgrow their room together.
