"""Devices that fail, and many threads at once."""

import gc
import logging
import random
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import atoll
from atoll import DeadlineError, DeviceError
from tests.runtime import graphs
from tests.runtime.fakes import PATIENCE, Accelerated, Doubler, Stick, fake_net, held, number, until

pytestmark = pytest.mark.usefixtures("two_cores")


def test_one_net_spreads_over_all_units():
    sticks = [Stick(str(n)) for n in range(3)]
    program = held(Accelerated(*sticks))
    net = fake_net(program)
    futures = [net.submit(number(n)) for n in range(9)]
    until(lambda: all(stick.runs for stick in sticks))
    program.gate.set()
    assert [future.result(PATIENCE)[0] for future in futures] == list(range(0, 18, 2))


def test_steps_on_different_devices_overlap():
    before, accelerated, after = Doubler(), Accelerated(Stick()), held(Doubler())
    net = fake_net(before, accelerated, after, threads=2)
    futures = [net.submit(number(n)) for n in (1, 2)]
    until(lambda: len(accelerated.begun) == 2)
    after.gate.set()
    assert [future.result(PATIENCE)[0] for future in futures] == [8, 16]


def test_another_unit_answers_when_one_fails():
    sticks = Stick("a"), Stick("b")
    program = Accelerated(*sticks)
    program.fails = lambda: sticks[0].busy.locked()
    assert fake_net(program).run(number(3))[0] == 6
    assert [stick.runs for stick in sticks] == [1, 1]


def test_without_a_fallback_the_error_reaches_the_caller():
    stick = Stick()
    program = Accelerated(stick)
    net = fake_net(program)
    program.fails = lambda: True
    with pytest.raises(DeviceError, match="broke"):
        net.run(number(1))
    stick.ready = False
    with pytest.raises(DeviceError, match="ready"):
        net.submit(number(1)).result(PATIENCE)


def test_the_fallback_answers_with_one_warning_and_hands_back_the_state(caplog):
    stick, spare = Stick(), Doubler()
    program = Accelerated(stick)
    net = fake_net(program, spare=spare, stateful=True)
    sums = [net.run(number(1))[0]]
    program.fails = lambda: stick.reset("unplugged") or True
    sums += [net.run(number(1))[0] for _ in range(3)]
    assert net.on_fallback
    stick.ready, program.fails = True, lambda: False
    sums += [net.run(number(1))[0]]
    assert sums == [1, 2, 3, 4, 5] and not net.on_fallback
    assert (stick.runs, len(spare.begun)) == (3, 3)
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "the device broke; falling back" in warning.getMessage()


def test_a_device_without_units_is_tried_again_for_each_request(caplog):
    program, spare = Doubler(), Doubler()
    program.fails = lambda: len(program.begun) % 2
    net = fake_net(program, spare=spare)
    assert [net.run(number(n))[0] for n in range(4)] == [0, 2, 4, 6]
    assert spare.begun == [0, 2] and len(caplog.records) == 1


def test_the_watchdog_resets_a_stuck_device():
    stick = Stick()
    stick.watchdog = 0.05
    net = fake_net(held(Accelerated(stick)))
    with pytest.raises(DeviceError, match="watchdog found stick stuck"):
        net.run(number(1))
    until(lambda: stick.resets)


def test_a_declared_frame_rate_refuses_work_that_would_delay_it():
    stick = Stick()
    stick.realtime = True
    camera, batch = fake_net(Accelerated(stick)), fake_net(Accelerated(stick))
    camera.set_timing(fps=0.01, longest=1)
    batch.set_timing(longest=200)
    assert batch.run(number(1))[0] == camera.run(number(1))[0] == 2
    with pytest.raises(DeadlineError, match="refused"):
        batch.run(number(1))
    with pytest.raises(DeadlineError, match="refused"):
        batch.submit(number(1)).result(PATIENCE)
    camera.set_timing(fps=0)
    assert batch.run(number(1))[0] == 2


def test_generated_code_gives_the_same_bits_however_it_is_paused_and_stopped():
    graph = graphs.convolutions(4, 48)
    nets = [
        atoll.compile(graph, devices=["cpu"], threads=threads, preference=preference)
        for threads, preference in ((1, "latency"), (2, "latency"), (3, "throughput"), (2, "low_power"))
    ]
    images = [graphs.floats(1, 48, 48, 32, seed=seed) for seed in range(3)]
    wanted = [[net.run(image)[0] for image in images] for net in nets]
    usual = nets[0].run_timed(images[0])[1].total

    def client(seed):
        rng, answered = random.Random(seed), 0
        for _ in range(40):
            n, i = rng.randrange(len(nets)), rng.randrange(len(images))
            options = {"priority": rng.randrange(3), "timeout": rng.choice([None, rng.random() * 3 * usual])}
            try:
                if rng.random() < 0.5:
                    [y] = nets[n].run(images[i], **options)
                else:
                    future = nets[n].submit(images[i], **options)
                    if rng.random() < 0.3:
                        time.sleep(rng.random() * usual)
                        future.cancel()
                    [y] = future.result(PATIENCE)
            except (CancelledError, DeadlineError):
                continue
            assert np.array_equal(y, wanted[n][i])
            answered += 1
        return answered

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(client, range(6)))


def test_soak(caplog):
    """Every future ends, no answer is wrong, state counts only what succeeded, and memory stays flat."""
    caplog.set_level(logging.ERROR)
    chance = random.Random(0)
    sticks = [Stick(str(n)) for n in range(2)]
    accelerated, flaky = Accelerated(*sticks, slices=1), Doubler(slices=1)
    for stick in sticks:
        stick.watchdog = 0.02

    def break_a_stick():
        if chance.random() < 0.02:
            chance.choice(sticks).ready = False
        return chance.random() < 0.05

    accelerated.fails, flaky.fails = break_a_stick, lambda: chance.random() < 0.1
    doublers = [
        fake_net(Doubler(slices=2), threads=2, max_queued=3),
        fake_net(Doubler(slices=1), preference="throughput", max_idle_workspaces=0),
        fake_net(accelerated, spare=Doubler(), max_queued=4),
        fake_net(accelerated),
    ]
    counter = fake_net(flaky, stateful=True)
    counted, counting = [0], threading.Lock()

    def client(seed):
        rng, pending, answered = random.Random(seed), [], 0
        for value in range(60):
            net = rng.choice([*doublers, counter])
            x = number(1 if net is counter else value)
            options = {"priority": rng.randrange(3), "timeout": rng.choice([None, None, 0.0005, 0.005, 5])}
            rng.choice(sticks).ready = True
            try:
                if rng.random() < 0.3:
                    pending.append((net, x, net.run(x, **options)))
                    continue
                earlier = [result for *_, result in pending[-2:] if not isinstance(result, list)]
                after = earlier if rng.random() < 0.2 else None
                future = net.submit(x, after=after, replace=rng.choice([False, False, seed]), **options)
                pending.append((net, x, future))
                if rng.random() < 0.2:
                    time.sleep(rng.random() / 1000)
                    future.cancel()
            except (DeadlineError, DeviceError):
                pass
        for net, x, result in pending:
            try:
                [y] = result if isinstance(result, list) else result.result(PATIENCE)
            except (CancelledError, DeadlineError, DeviceError):
                continue
            answered += 1
            if net is counter:
                with counting:
                    counted[0] += 1
            else:
                assert y == 2 * x
        return answered

    def round_of(first):
        with ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(client, range(first, first + 8))) > 0
        for net in (*doublers, counter):
            for program in net._first.programs:
                program.begun.clear()
        gc.collect()
        return sys.getallocatedblocks()

    blocks = [round_of(8 * n) for n in range(8)]
    flaky.fails = lambda: False
    assert counter.run(number(0))[0] == counted[0]
    # Threads come and go, at some dozens of blocks each. A leak of one object a request would be thousands.
    assert min(blocks[-3:]) - max(blocks[:3]) < 1000


@pytest.mark.parametrize("end", ["close", "drop", "fps=0"])
def test_a_claim_ends_with_its_net(end):
    camera, other = fake_net(Doubler()), fake_net(Doubler())
    camera.set_timing(fps=0.01, longest=1)
    other.set_timing(longest=200)
    camera.run(number(1))
    kept = camera.submit(number(1))  # A future keeps its request, and with that the declaration.
    kept.result(PATIENCE)
    with pytest.raises(DeadlineError, match="lower priority"):
        other.run(number(1))
    if end == "drop":
        alive = weakref.ref(camera)
        del camera
        until(lambda: alive() is None)
    else:
        camera.close() if end == "close" else camera.set_timing(fps=0)
    assert other.run(number(1))[0] == 2


def test_work_that_a_frame_can_pause_is_never_refused():
    camera, batch = fake_net(Doubler(), priority="high"), fake_net(Doubler(), priority="low")
    camera.set_timing(fps=0.01, longest=1)
    batch.set_timing(longest=200)
    for _ in range(3):
        assert camera.run(number(1))[0] == batch.run(number(1))[0] == 2
