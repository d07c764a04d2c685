"""A request is attended to inside a kernel that cannot be cut into tasks."""

import numpy as np
import pytest

from atoll.devices.protocol import Control
from tests.cpu.sketches import Sketch
from tests.cpu.test_runner import loaded

COUNT = 1 << 21


class Watchful(Control):
    """Always due. It stops the run at the given call."""

    calls, last = 0, None

    def attend(self):
        self.calls += 1
        assert np.float32(1e-38) / np.float32(8) > 0, "Python is called with subnormal numbers flushed"
        if self.calls == self.last:
            raise KeyboardInterrupt


def total(s):
    x = s.drawn((6000, 1), "f4")
    return s("SUM", s("SQUARED_DIFFERENCE", x, s("RESHAPE", x, [1, -1])), [0, 1])


def products(s):
    x = s.drawn((1, 4 * COUNT), "f4")
    return s("FULLY_CONNECTED", x, x)


def top(s, rows=1):
    x = s.drawn((rows, 40_000), "f4", 0, 10**6)
    return s.several("TOPK_V2", x, 40_000, outputs=[s.like(x), s.tensor("i4")])[0]


def suppression(s):
    corners, scores = s.given(np.float32([[0], [0], [1], [1]]).repeat(30_000, 1)), s.drawn((1, 30_000), "f4")
    return s.several(
        "SUPPRESS", corners, scores, [0.5, -99, 0], outputs=[s.tensor("i4"), s.tensor("f4")], limit=2
    )[0]


KERNELS = {
    "sum": total,
    "products": products,
    "top": top,
    "top on two threads": lambda s: top(s, 2),
    "suppression": suppression,
    "long division": lambda s: s("FLOOR_MOD", s.given(np.full(20_000, 3e38, "f4")), 1e-30),
    "running sum": lambda s: s("CUMSUM", s.drawn((COUNT,), "f4"), 0),
    "scatter": lambda s: s("UNSORTED_SEGMENT_SUM", s.drawn((COUNT,), "f4"), s.drawn((COUNT,), "i4", 0), 10),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_long_kernel_pauses_and_stops(name):
    s = Sketch()
    graph, inputs = s.graph([KERNELS[name](s)]), list(s.fed.values())
    run, watchful = loaded(graph, threads=1 + name.endswith("threads")).runner(), Watchful(attend_at=0)
    [wanted] = run(inputs, None, None)
    np.testing.assert_array_equal(run(inputs, None, watchful)[0], wanted)
    assert watchful.calls > 40

    stopping = Watchful(attend_at=0)
    stopping.last = 30
    with pytest.raises(KeyboardInterrupt):
        run(inputs, None, stopping)
    assert stopping.calls == 30
    np.testing.assert_array_equal(run(inputs, None, None)[0], wanted)
