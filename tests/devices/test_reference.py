import itertools
import tracemalloc

import numpy as np
import pytest

import atoll
from atoll.devices.protocol import Control, Options
from atoll.devices.reference import ReferenceDevice
from atoll.passes.order import specialise


def program(graph):
    device, graph = ReferenceDevice(), specialise(graph)
    return device.load(device.compile(graph, Options()), Options(), lambda: graph)


def chain(length, size=4):
    b = atoll.Builder()
    x = b.input("x", (size,))
    for _ in range(length):
        x = b.add(x, 1.0)
    return b.build(x)


def test_results_share_memory_with_nothing():
    b = atoll.Builder()
    x = b.input("x", (4,))
    y, constant = b.relu(x), b.constant([1.0, 2.0])
    run, given = program(b.build([x, b.reshape(x, (2, 2)), y, y, constant])).runner(), np.ones(4, np.float32)
    arrays = [given, *run([given], None, None), *run([given], None, None)]
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))
    assert all(array.flags.writeable and array.flags.c_contiguous for array in arrays)


def test_given_outputs_are_filled():
    out = np.empty(4, np.float32)
    [result] = program(chain(2)).runner()([np.zeros(4, np.float32)], [out], None)
    assert result is out
    assert out.tolist() == [2] * 4


def test_tensors_are_freed_after_their_last_use():
    x = np.zeros(1 << 18, np.float32)
    run = program(chain(40, x.size)).runner()
    tracemalloc.start()
    run([x], None, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * x.nbytes


def test_control_is_heeded_between_nodes():
    class Counting(Control):
        calls = 0

        def attend(self):
            self.calls += 1
            if self.calls == 3:
                raise atoll.DeadlineError("stop")

    run, x = program(chain(5)).runner(), np.zeros(4, np.float32)
    with pytest.raises(atoll.DeadlineError):
        run([x], None, Counting())
    assert run([x], None, None)[0].tolist() == [5] * 4


def test_the_profile_has_each_node():
    [result], timings = program(chain(3)).profile([np.zeros(4, np.float32)])
    assert result.tolist() == [3] * 4
    assert [(timing.label, timing.origins) for timing in timings] == [("ADD", (i,)) for i in range(3)]
