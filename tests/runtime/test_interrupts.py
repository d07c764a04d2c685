"""Ctrl-C at random moments, in each way to run. Afterwards everything must still work."""

import random
import signal
import threading
from concurrent.futures import Future, wait

import numpy as np
import pytest

import atoll
from atoll.runtime.scheduler import SCHEDULER
from tests.runtime import graphs
from tests.runtime.fakes import PATIENCE, Accelerated, Doubler, Stick, fake_net, number, until

ONES = np.ones((1, 3), np.float32)

# A weak reference's callback may be what is interrupted, and Python then only reports it.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Instant(Accelerated):
    def runner_on(self, unit):
        return self.compute


def gated(net):
    gate = Future()
    first = net.submit(ONES, ONES, after=gate)
    second = net.submit(ONES, ONES, after=first, timeout=0.05)  # It ends even if the gate never opens.
    first.cancel()
    return second.cancelled()


WAYS = {
    "run": lambda nets: nets.plain.run(ONES, ONES),
    "run with a timeout": lambda nets: nets.plain.run(ONES, ONES, timeout=5, priority="low"),
    "new shapes": lambda nets: nets.elastic.run(*[np.ones((random.randint(1, 4), 3), np.float32)] * 2),
    "state": lambda nets: nets.stateful.run(ONES),
    "state with a timeout": lambda nets: nets.stateful.run(ONES, timeout=5),
    "sequence": lambda nets: nets.stream.run_sequence([ONES] * 3, timeout=5),
    "bound": lambda nets: (nets.bound(), nets.stream.reset(), nets.stream.copy().close()),
    "submit": lambda nets: nets.plain.submit(ONES, ONES).result(),
    "submit with state": lambda nets: nets.stateful.submit(ONES, timeout=5).result(),
    "flood": lambda nets: nets.narrow.submit(ONES, ONES),
    "replace": lambda nets: nets.plain.submit(ONES, ONES, replace=True),
    "cancel": lambda nets: nets.plain.submit(ONES, ONES).cancel(),
    "after": lambda nets: gated(nets.plain),
    "accelerator": lambda nets: nets.accelerated.run(number(1), priority="high"),
    "urgent": lambda nets: nets.wide.run(number(1), priority="high"),
    "pipeline": lambda nets: nets.pipeline.submit(number(1)).result(),
}


class Nets:
    def __init__(self):
        self.plain = atoll.compile(graphs.sum_and_difference((1, 3)))
        self.narrow = atoll.compile(graphs.sum_and_difference((1, 3)), max_queued=2)
        self.elastic = atoll.compile(graphs.sum_and_difference((None, 3)), max_shapes=2)
        self.stateful = atoll.compile(graphs.running_sum())
        self.stream = self.stateful.stream()
        self.bound = self.stream.bind([ONES])
        self.accelerated = fake_net(Instant(Stick()))
        wide = Doubler()
        wide.bounded = False  # So it always goes through the scheduler, where it takes every core.
        self.wide = fake_net(wide, threads=1000)
        self.pipeline = atoll.Pipeline([fake_net(Doubler(), names="ab"), fake_net(Doubler(), names="bc")])

    def check(self):
        for net in (self.plain, self.narrow, self.elastic):
            assert net.submit(ONES, ONES, priority="low").result(PATIENCE)[0][0, 0] == 2
        for runner in (self.stateful, self.stream):
            runner.reset()
            assert runner.run(ONES, timeout=PATIENCE)[0][0, 0] >= 1
        assert self.accelerated.submit(number(2), priority="low").result(PATIENCE)[0] == 4
        assert self.pipeline.run(number(1), timeout=PATIENCE)[0] == 4


@pytest.fixture
def interrupt():
    armed = False

    def ring(*_):
        if armed:
            raise KeyboardInterrupt

    def until_interrupted(work):
        nonlocal armed
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, random.uniform(5e-5, 1e-3), 0.05)
            while True:
                work()
        except KeyboardInterrupt:
            armed = False  # The timer repeats, in case a finalizer swallows one, and may be due again.
            signal.setitimer(signal.ITIMER_REAL, 0)

    random.seed(0)
    before = signal.signal(signal.SIGALRM, ring)
    yield until_interrupted
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("count", [150, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", WAYS)
def test_everything_works_after_interrupts(interrupt, way, count):
    nets = Nets()
    nets.check()
    for _ in range(20):
        WAYS[way](nets)
    for done in range(count):
        interrupt(lambda: WAYS[way](nets))
        if done % 50 == 0:
            nets.check()
    nets.check()
    for net in (nets.plain, nets.narrow, nets.stateful):
        net.close()
    assert all(request.abandoned for request in SCHEDULER._host.admitted + SCHEDULER._host.waiting)
    assert threading.active_count() < 100


def test_a_future_whose_lock_was_left_taken_does_not_stop_its_queue():
    program = Doubler()
    program.gate.clear()
    net = fake_net(program, stateful=True)
    first = net.submit(number(1))
    first._condition.acquire()  # As an interrupt within `concurrent.futures.wait` can.
    second = net.submit(number(1))
    program.gate.set()
    assert second.result(PATIENCE)[0] == 2
    first._condition.release()
    assert not wait([first], PATIENCE).not_done


def test_paused_work_goes_on_when_the_request_that_paused_it_never_leaves(monkeypatch):
    slow, urgent = Doubler(slices=300), Doubler(slices=5)
    low = fake_net(slow).submit(number(1), priority="low")
    until(low.running)
    main, leave = threading.current_thread(), SCHEDULER.leave

    def interrupted(request):
        if threading.current_thread() is main:
            raise KeyboardInterrupt
        leave(request)

    monkeypatch.setattr(SCHEDULER, "leave", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fake_net(urgent, threads=1000).run(number(1), priority="high")
    assert low.result(PATIENCE)[0] == 2
