"""A compile holds one copy of a large model's weights, and not much else."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import atoll
from tests.formats.onnx.support import parsed

LAYERS, WIDTH = 32, 1024
SCRIPT = """
import sys, numpy as np, atoll
def megabytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1024
atoll.compile(sys.argv[1])
before = megabytes("VmRSS")
[y] = atoll.compile(sys.argv[2]).run(np.ones((1, 1024), np.float32))
print(megabytes("VmHWM") - before, y.mean())
"""


def save(path, layers):
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.random((WIDTH, WIDTH), np.float32) * 2 / WIDTH for n in range(layers)}
    if path.suffix == ".onnx":
        nodes = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(layers))
        text = f"g (float[1, {WIDTH}] x0) => (float[1, {WIDTH}] x{layers}) {{ {nodes} }}"
        return onnx.save(parsed(text, **weights), path)
    b = atoll.Builder()
    x = b.input("x", (1, WIDTH))
    for each in weights.values():
        x = b.fully_connected(x, each)
    b.build(x).save(path)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_a_first_start_needs_little_more_than_the_model_s_size(suffix, tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE_DIR", str(tmp_path / "cache"))
    save(small := tmp_path / f"small{suffix}", 1)
    save(large := tmp_path / f"large{suffix}", LAYERS)
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, small, large])
    growth, mean = map(float, output.split())
    assert mean == pytest.approx(1, abs=0.1)
    assert growth < 1.6 * large.stat().st_size / 2**20
