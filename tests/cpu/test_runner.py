"""The generated CPython function that checks a run's arguments, and the threads behind it."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import atoll
from atoll.devices.cpu import CpuDevice
from atoll.devices.protocol import Control, Options
from atoll.passes.order import specialise
from tests.cpu.families import Sample
from tests.cpu.harness import assert_identical
from tests.running import on_reference

X, INDICES = np.arange(12, dtype=np.float32).reshape(3, 4), np.int32([2, 0])


def loaded(graph, **options):
    device, options = CpuDevice(), Options(**options)
    return device.load(device.compile(specialise(graph), options), options, None)


@pytest.fixture(scope="module")
def program():
    b = atoll.Builder()
    x = b.input("x", X.shape)
    return loaded(b.build([b.add(x, 1.0), b.gather(x, b.input("indices", (2,), "int32"))]))


class Stop(Control):
    def attend(self):
        raise KeyboardInterrupt


def read_only(array):
    array.flags.writeable = False
    return array


UNFIT = {
    "list": X.tolist(),
    "bytes": X.tobytes(),
    "type": X.astype(np.int32),
    "byte order": X.astype(">f4"),
    "rank": X[None],
    "shape": X.reshape(4, 3),
    "order": np.asfortranarray(X),
    "strides": np.zeros((3, 8), np.float32)[:, ::2],
    "alignment": np.zeros(49, np.uint8)[1:].view(np.float32).reshape(3, 4),
}


@pytest.mark.parametrize("unfit", UNFIT.values(), ids=UNFIT)
def test_does_nothing_with_an_unfit_array(program, unfit):
    run, other = program.runner(), np.zeros((2, 4), np.float32)
    assert run((unfit, INDICES), None, None) is None
    assert run((X, INDICES), (unfit, other), None) is None
    assert not other.any()


def test_does_nothing_with_the_wrong_number_or_a_read_only_output(program):
    run = program.runner()
    for inputs, outputs in [((X,), None), ((X, INDICES, X), None), ((X, None), None), ((X, INDICES), [None])]:
        assert run(inputs, outputs, None) is None
    assert run((X, INDICES), [read_only(X.copy()), None], None) is None
    assert run((X, INDICES), None) is None
    for arguments in [(3, None, None), ((X, INDICES), 3, None), ((X, INDICES), None, 3)]:
        with pytest.raises(TypeError):
            run(*arguments)


def test_takes_subclasses_and_equal_types_and_fills_given_outputs(program):
    x, out = X.view(np.dtype("f4", metadata={"a": 1})).view(np.recarray), np.empty_like(X)
    results = program.runner()([read_only(x), INDICES], [out, None], None)
    assert results[0] is out
    assert_identical(results, [X + 1, X[INDICES]])


def test_no_way_out_leaks_or_loses_a_reference(program):
    run, out, wrong, stop = program.runner(), np.empty_like(X), np.int32([0, 3]), Stop(attend_at=0)
    inputs, outputs = (X, INDICES), (out, None)

    def every_way():
        run(inputs, outputs, Control(attend_at=0))
        run(list(inputs), None, None)
        run((X, X), outputs, None)
        run(inputs, (out, out), None)
        with pytest.raises(atoll.InputError, match="out of range"):
            run((X, wrong), outputs, None)
        with pytest.raises(KeyboardInterrupt):
            run(inputs, outputs, stop)
        with pytest.raises(TypeError):
            run(inputs, outputs, 3)

    watched = X, INDICES, out, wrong, stop, inputs, outputs, X.dtype, np.ndarray, run.__self__, None
    every_way()
    gc.collect()  # Earlier tests' garbage holds any number of references to None.
    before = np.array([sys.getrefcount(each) for each in watched])
    for _ in range(2000):
        every_way()
    # Other threads may end meanwhile, and frames be freed. A fault would show once a turn.
    assert np.abs([sys.getrefcount(each) for each in watched] - before).max() < 700
    made = weakref.ref(run(inputs, None, None)[1])
    assert made() is None


def test_runs_from_several_threads_share_the_workers():
    sample = Sample("large", 1)
    program, inputs = loaded(sample.graph, threads=4), next(sample.inputs())
    wanted = on_reference(sample.graph).run(*inputs)

    def work(number):
        run = program.runner()
        for turn in range(5):
            if turn == number:
                with pytest.raises(KeyboardInterrupt):
                    run(inputs, None, Stop(attend_at=0))
            assert_identical(run(inputs, None, Control(attend_at=0, rank=number % 3)), wanted)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
