import math

import pytest

from tests.cpu.sketches import Sketch
from tests.passes.support import checked_passes
from tests.running import operators_of

ROOT = math.sqrt(2 / math.pi)


def erf(s, x, divisor=2**0.5):
    return s("ERF", s("DIV", x, divisor))


def cubic(s, x):
    return s("TANH", s("MUL", s("ADD", x, s("MUL", s("POW", x, 3.0), 0.044715)), ROOT))


def factored(s, x):
    return s("TANH", s("MUL", s("MUL", x, ROOT), s("ADD", s("MUL", s("MUL", x, 0.044715), x), 1.0)))


def after_passes(make):
    s = Sketch()
    x = s("MUL", s.drawn((3, 20), "f4"), 3.0)
    return operators_of(checked_passes(s.graph([make(s, x)])))


@pytest.mark.parametrize("gate", [erf, cubic, factored])
@pytest.mark.parametrize(
    "product",
    [
        lambda s, x, gate: s("MUL", s("MUL", x, s("ADD", gate, 1.0)), 0.5),
        lambda s, x, gate: s("MUL", s("MUL", x, 0.5), s("ADD", 1.0, gate)),
        lambda s, x, gate: s("MUL", x, s("ADD", s("MUL", gate, 0.5), 0.5)),
    ],
)
def test_each_spelling_becomes_one_node(gate, product):
    assert after_passes(lambda s, x: product(s, x, gate(s, x))) == ["MUL", "GELU"]


@pytest.mark.parametrize(
    "make",
    [
        lambda s, x: s("MUL", s("MUL", x, s("ADD", erf(s, x, 1.414), 1.0)), 0.5),
        lambda s, x: s("MUL", s("MUL", x, s("ADD", erf(s, x), 2.0)), 0.5),
        lambda s, x: s("MUL", s("MUL", s("NEG", x), s("ADD", erf(s, x), 1.0)), 0.5),
        lambda s, x: s("MUL", s("MUL", x, s("ADD", erf(s, x), 1.0), fused_activation_function="RELU"), 0.5),
    ],
    ids=["another slope", "another offset", "another factor", "clamped"],
)
def test_what_only_looks_like_it_stays(make):
    assert "GELU" not in after_passes(make)
