"""Programs and accelerators whose timing and failures a test decides, under a real `Net`."""

import threading
import time
from functools import partial

import numpy as np

from atoll.compiler.plan import Plan, Step, Subject
from atoll.compiler.ports import Port
from atoll.devices.protocol import Options, Program, Unit
from atoll.errors import DeviceError
from atoll.runtime.instance import Instance
from atoll.runtime.net import Net

PATIENCE = 30  # Seconds that only a hang would use up.


def until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.001)


def number(value):
    return np.array([value], np.int32)


class Doubler(Program):
    """Doubles its input, or with state adds it to a sum. It attends to its control until `gate` is open."""

    estimate = 0.01

    def __init__(self, slices=0):
        self.gate = threading.Event()
        self.gate.set()
        self.slices = slices
        self.begun = []
        self.progress = self.workspaces = 0
        self.closed = False
        self.fails = lambda: False

    def runner(self):
        self.workspaces += 1
        return self.compute

    def compute(self, inputs, outputs, control):
        self.begun.append(int(inputs[0][0]))
        values = [inputs[0] * 2] if len(inputs) == 1 else [inputs[0] + inputs[1], inputs[0] + inputs[1]]
        outputs = outputs or [None] * len(values)
        results = [np.empty_like(v) if o is None else o for v, o in zip(values, outputs, strict=True)]
        for result in results:
            result[...] = -1  # What a run that stops half way leaves behind.
        left = self.slices
        while left > 0 or not self.gate.is_set():
            left -= 1
            time.sleep(0.0002)
            control.check()
            self.progress += 1
        if self.fails():
            raise DeviceError("the device broke")
        for result, value in zip(results, values, strict=True):
            result[...] = value
        return results

    def close(self):
        self.closed = True


class Stick(Unit):
    max_scheduled_work = 0.0

    def __init__(self, name="stick"):
        self.name = name
        self.resets = []
        self.runs = 0
        self.busy = threading.Lock()

    def reset(self, reason):
        self.ready = False
        self.resets.append(reason)


class Accelerated(Doubler):
    def __init__(self, *sticks, slices=0):
        super().__init__(slices)
        self.sticks = sticks

    def units(self):
        return self.sticks

    def runner_on(self, unit):
        def run(inputs, outputs, control):
            assert unit.busy.acquire(False), "two steps ran on one unit at once"
            try:
                unit.runs += 1
                return self.compute(inputs, outputs, control)
            finally:
                unit.busy.release()

        return run


def instance(programs, stateful, threads, max_idle, names=("x", "y")):
    x, y = (Port(name, None, None, (1,), None, None, np.dtype(np.int32), None, None, False) for name in names)
    slots = [(0,), *((n,) for n in range(2, len(programs) + 1)), (1,)]
    if stateful:
        slots = [(0, 1), (2, 3)]
    numbers = range(len(programs))
    steps = [Step("fake", ("MUL",), "a test", ((n,),), False, slots[n], slots[n + 1]) for n in numbers]
    states = (("sum", number(0)),) if stateful else ()
    plan = Plan.of(steps, [x], [y], states, Subject([("MUL", f"node{n}") for n in numbers]))
    return Instance(plan, programs, threads, max_idle)


class FakeNet(Net):
    """Its source is a function that makes its instance."""

    def _load(self, source, options, control):
        return source(self._max_idle)


def fake_net(*programs, stateful=False, spare=None, threads=1, preference="latency", names="xy", **settings):
    def first(max_idle):
        made = instance(programs, stateful, threads, max_idle, names)
        made.fallback = spare and (partial(instance, [spare], stateful, threads), None)
        return made

    return FakeNet(first, Options(threads=threads, preference=preference), **settings)


def held(program):
    """The program, with its gate shut."""
    program.gate.clear()
    return program
