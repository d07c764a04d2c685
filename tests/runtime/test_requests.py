"""Priorities, deadlines and futures, with real threads."""

import asyncio
import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import CancelledError, Future, wait

import numpy as np
import pytest

from atoll import DeadlineError, DeviceError, InputError, ModelError, Pipeline
from atoll.devices.protocol import Buffer
from tests.runtime.fakes import PATIENCE, Accelerated, Doubler, Stick, fake_net, held, number, until

pytestmark = pytest.mark.usefixtures("two_cores")


def answer(future):
    return int(future.result(PATIENCE)[0][0])


def occupied(program, **settings):
    """A net whose one slot is taken by a request that runs until the program's gate opens."""
    net = fake_net(held(program), threads=2, **settings)
    first = net.submit(number(0))
    until(lambda: program.begun)
    return net, first


def test_high_priority_pauses_a_running_model_which_then_finishes():
    slow, urgent = Doubler(), held(Doubler())
    _, low = occupied(slow, priority="low")
    high = fake_net(urgent, threads=2).submit(number(4), priority="high")
    until(lambda: urgent.progress > 20)
    paused_at, since = slow.progress, urgent.progress
    until(lambda: urgent.progress > since + 20)
    assert slow.progress <= paused_at + 1
    slow.gate.set()
    urgent.gate.set()
    assert (answer(high), answer(low)) == (8, 0)
    assert low.times.queued > 0.002


def test_a_missed_timeout_stops_the_work_and_the_net_stays_usable():
    program = held(Doubler())
    net = fake_net(program)
    with pytest.raises(DeadlineError, match=r"0\.02 s"):
        net.run(number(1), timeout=0.02)
    program.gate.set()
    assert net.run(number(2), timeout=PATIENCE)[0] == 4
    assert program.workspaces == 1


def test_a_paused_request_still_meets_its_timeout():
    net, _ = occupied(Doubler(), priority="high")
    with net, pytest.raises(DeadlineError):
        fake_net(Doubler()).run(number(1), priority="low", timeout=0.02)


def test_a_waiting_request_ends_at_its_timeout():
    program = Doubler()
    net, _ = occupied(program)
    with net:
        assert isinstance(net.submit(number(1), timeout=0.02).exception(PATIENCE), DeadlineError)
    assert program.begun == [0]


@pytest.mark.parametrize(
    "options",
    [{"timeout": -1}, {"timeout": float("nan")}, {"timeout": "1"}, {"priority": "urgent"}, {"priority": -1}],
)
def test_a_bad_option_is_named(options):
    net = fake_net(Doubler())
    for call in (net.run, net.submit):
        with pytest.raises(InputError, match=next(iter(options))):
            call(number(1), **options)


def test_an_endless_timeout_is_none():
    assert answer(fake_net(Doubler()).submit(number(1), timeout=float("inf"))) == 2


def test_waiting_requests_start_by_priority_and_then_in_order():
    program = Accelerated(Stick())
    net, first = occupied(program, priority="low")
    priorities = ["low", "low", "medium", "high", "medium", 3, "high"]
    futures = [net.submit(number(n), priority=p) for n, p in enumerate(priorities, 1)]
    program.gate.set()
    assert [answer(future) for future in [first, *futures]] == list(range(0, 16, 2))
    # The rest get their threads as these end, and so race a device that takes no time.
    assert program.begun[:4] == [0, 4, 7, 3]
    assert program.begun.index(1) < program.begun.index(2)


def test_running_and_waiting_requests_can_be_cancelled():
    program = Doubler()
    net, running = occupied(program)
    waiting, last = net.submit(number(1)), net.submit(number(2))
    assert running.running() and not waiting.running()
    assert waiting.cancel() and running.cancel()
    assert not wait([waiting, running], PATIENCE).not_done
    until(lambda: 2 in program.begun)
    program.gate.set()
    assert answer(last) == 4 and not last.cancel()
    assert program.begun == [0, 2]
    with pytest.raises(CancelledError):
        running.result()


def test_out_is_left_alone_once_cancel_has_returned():
    program, out = held(Doubler()), number(0)
    future = fake_net(program).submit(number(3), out=[out])
    until(lambda: program.progress)
    assert future.cancel()
    out[...] = 99
    program.gate.set()
    time.sleep(0.02)
    assert out == 99


def test_a_full_queue_pushes_back():
    program = Doubler()
    net, _ = occupied(program, max_queued=2)
    net.submit(number(1))
    net.submit(number(2))
    with pytest.raises(DeviceError, match="max_queued"):
        net.submit(number(3), block=False)
    with pytest.raises(DeadlineError):
        net.submit(number(3), timeout=0.02)
    threading.Timer(0.02, program.gate.set).start()
    assert answer(net.submit(number(4))) == 8
    assert program.begun == [0, 1, 2, 4]


def test_a_newer_frame_takes_the_place_of_its_cameras_waiting_one():
    program = Doubler()
    net, _ = occupied(program, max_queued=2)
    frames = [(1, "door"), (2, "yard"), (3, "door"), (4, "door")]
    futures = [net.submit(number(n), replace=camera) for n, camera in frames]
    program.gate.set()
    assert answer(futures[1]) == 4
    assert [future.cancelled() for future in futures] == [True, False, True, False]
    assert program.begun == [0, 4, 2]


def test_a_frame_that_is_running_is_not_replaced():
    program = held(Accelerated(Stick()))
    net = fake_net(program)
    running = net.submit(number(1), replace=True)
    until(lambda: program.begun)
    behind, newest = net.submit(number(2), replace=True), net.submit(number(3), replace=True)
    program.gate.set()
    assert (answer(running), behind.cancelled(), answer(newest)) == (2, True, 6)


def test_the_caller_may_use_its_array_again_after_submit():
    program = Doubler()
    net, _ = occupied(program)
    frame = number(5)
    future = net.submit(frame)
    frame[...] = 6
    program.gate.set()
    assert answer(future) == 10


def test_requests_chain_through_buffers():
    first, second = fake_net(Doubler()), fake_net(Doubler())
    fence, middle = Future(), first.allocate("y")
    one = first.submit(number(3), out=[middle], after=fence)
    two = second.submit(middle, after=[one, fence])
    assert answer(second.submit(number(1))) == 2
    assert not one.done()
    fence.set_result(None)
    assert answer(two) == 12


def test_a_timeout_can_count_from_the_end_of_the_wait():
    net, fence = fake_net(held(Doubler())), Future()
    future = net.submit(number(1), after=fence, timeout_after=0.01)
    assert not wait([future], 0.05).done
    fence.set_result(None)
    assert isinstance(future.exception(PATIENCE), DeadlineError)


@pytest.mark.parametrize("block", [True, False])
def test_a_future_that_nobody_holds_keeps_no_place_in_the_queue(block):
    net, held = fake_net(Doubler(), max_queued=2), Future()
    kept, forsaken = net.submit(number(1), after=held), net.submit(number(2), after=Future())
    assert net.submit(number(3), block=block, timeout=10).result()[0] == 6
    assert forsaken.cancelled()
    held.set_result(None)
    assert kept.result(10)[0] == 2


def test_failure_and_cancellation_pass_down_a_long_chain():
    program = Doubler()
    net = fake_net(program, max_queued=5000)
    fences = [Future(), Future()]
    failed, cancelled = fences
    for _ in range(600):
        failed, cancelled = net.submit(number(1), after=failed), net.submit(number(1), after=cancelled)
    fences[0].set_exception(OSError("no frame"))
    fences[1].cancel()
    assert not wait([failed, cancelled], PATIENCE).not_done
    assert isinstance(failed.exception(), OSError) and cancelled.cancelled()
    assert not program.begun


def test_a_callback_may_submit_to_a_full_queue():
    program = Doubler()
    net, first = occupied(program, max_queued=1)
    net.submit(number(1))
    later = []
    first.add_done_callback(lambda _: later.append(net.submit(number(2))))
    program.gate.set()
    until(lambda: later)
    assert answer(later[0]) == 4


def test_an_urgent_requests_callback_may_wait_for_the_work_that_it_paused():
    slow, urgent, answers = Doubler(), held(Doubler()), []
    _, low = occupied(slow, priority="low")
    high = fake_net(urgent, threads=2).submit(number(4), priority="high")
    high.add_done_callback(lambda _: slow.gate.set() or answers.append(answer(low)))
    urgent.gate.set()
    until(lambda: answers == [0])


def test_asyncio_awaits_and_cancels():
    program = Doubler()
    net = fake_net(program)

    async def main():
        results = await asyncio.gather(*(net.submit(number(n)) for n in range(5)))
        program.gate.clear()
        stuck = net.submit(number(9))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(stuck, 0.02)
        await asyncio.sleep(0)
        return [int(y[0]) for [y] in results], stuck.cancelled(), (await net_two.submit(number(4)))[0]

    net_two = fake_net(Doubler())
    assert asyncio.run(main()) == ([0, 2, 4, 6, 8], True, 8)


def test_throughput_runs_requests_side_by_side_on_one_thread_each():
    program = held(Doubler())
    net = fake_net(program, threads=2, preference="throughput")
    futures = [net.submit(number(n)) for n in range(3)]
    until(lambda: len(program.begun) == 2)
    assert [future.request.cores for future in futures[:2]] == [1, 1]
    assert not futures[2].running()
    program.gate.set()
    assert [answer(future) for future in futures] == [0, 2, 4]


def test_a_request_reports_its_times():
    program = Doubler(slices=20)
    net, first = occupied(program)
    second = net.submit(number(1))
    time.sleep(0.05)
    program.gate.set()
    wait([first, second])
    assert first.times.device >= 0.05 and second.times.queued >= 0.05
    [y], times = net.run_timed(number(2))
    assert y == 4 and 0.004 <= times.device <= times.total and times.queued == 0


def test_state_follows_the_order_of_submission_and_survives_a_stopped_run():
    program = Doubler()
    net = fake_net(program, stateful=True)
    futures = [net.submit(number(1), priority=n % 3) for n in range(20)]
    assert [answer(future) for future in futures] == list(range(1, 21))
    program.gate.clear()
    with pytest.raises(DeadlineError):
        net.run(number(100), timeout=0.01)
    stopped = net.submit(number(200))
    until(stopped.running)
    assert stopped.cancel()
    program.gate.set()
    assert net.run(number(1))[0] == 21


def test_close_stops_every_request():
    program = Doubler()
    net, running = occupied(program)
    waiting, errors = net.submit(number(1), after=Future()), []

    def run():
        try:
            net.run(number(2))
        except InputError as error:
            errors.append(str(error))

    thread = threading.Thread(target=run)
    thread.start()
    until(lambda: 2 in program.begun)
    net.close()
    thread.join(PATIENCE)
    assert running.cancelled() and waiting.cancelled() and program.closed
    assert "closed" in errors[0]
    for call in (net.run, net.submit):
        with pytest.raises(InputError, match="closed"):
            call(number(1))
    net.close()


@pytest.mark.parametrize("stateful", [False, True])
def test_dropping_the_net_releases_it_without_the_collector(stateful):
    gc.disable()
    try:
        program = Accelerated(Stick())
        net = fake_net(program, stateful=stateful)
        net.run(number(1))
        futures = [net.submit(number(1), timeout=t, replace=t) for t in (PATIENCE, 0)]
        futures.append(net.submit(number(1), after=Future(), timeout=PATIENCE))
        futures[-1].cancel()
        wait(futures)
        alive = weakref.ref(program)
        del net, program
        until(lambda: alive() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("idle", [0, 1, 16])
def test_idle_workspaces_are_bounded_and_used_again(idle):
    program = held(Doubler())
    net = fake_net(program, max_idle_workspaces=idle)
    for _ in range(2):
        program.gate.clear()
        program.begun.clear()
        futures = [net.submit(number(n)) for n in range(2)]
        until(lambda: len(program.begun) == 2)
        program.gate.set()
        assert [answer(future) for future in futures] == [0, 2]
    assert program.workspaces == 4 - min(idle, 2)


def test_steady_runs_pass_the_same_aligned_arrays_between_steps():
    first, second, between = Doubler(), Doubler(), []
    first.alignment, compute = 4096, second.compute
    second.compute = lambda inputs, *rest: between.append(inputs[0]) or compute(inputs, *rest)
    net = fake_net(first, second)
    assert [net.run(number(n))[0] for n in range(4)] == [0, 4, 8, 12]
    assert between[1] is between[3] and between[1].ctypes.data % 4096 == 0
    assert (net.inputs[0].alignment, net.outputs[0].alignment, net.outputs[0].steps) == (4096, 64, (1,))


def test_a_pipelines_segments_work_at_once():
    first, second = Accelerated(Stick()), held(Accelerated(Stick()))
    with Pipeline([fake_net(first, names="ab"), fake_net(second, names="bc")]) as pipeline:
        assert [port.name for port in pipeline.inputs + pipeline.outputs] == ["a", "c"]
        futures = [pipeline.submit(number(n)) for n in (1, 2, 3)]
        until(lambda: len(first.begun) == 3)
        assert len(second.begun) <= 1
        second.gate.set()
        assert [answer(future) for future in futures] == [4, 8, 12]
        assert pipeline.run({"a": number(5)})[0] == 20
        with pytest.raises(InputError, match="int32"):
            pipeline.submit(np.zeros(1, np.float32))


def test_segments_that_do_not_join_are_refused():
    first, second = fake_net(Doubler(), names="ab"), fake_net(Doubler(), names="bc")
    second.inputs = (second.inputs[0]._replace(shape=(2,)),)
    with pytest.raises(ModelError, match="segment 1 reads"):
        Pipeline([first, second])


@pytest.mark.parametrize("kind", ["allocated", "view", "after a fence", "after a request"])
def test_a_request_sees_its_inputs_as_they_were_at_the_call(kind):
    program, fence = Doubler(), Future()
    net, first = occupied(program)
    frame = net.allocate("x", (3,))[1:2] if kind == "view" else net.allocate("x")
    after = {"after a fence": fence, "after a request": net.submit(number(0), out=[number(0)])}.get(kind)
    futures = []
    for value in range(8):
        frame[...] = value
        futures.append(net.submit(frame, after=after))
    fence.set_result(None)
    program.gate.set()
    assert list(map(answer, [first, *futures])) == [0, *range(0, 16, 2)]


def test_without_a_copy_inputs_are_read_when_the_request_starts():
    net, fence, frame = fake_net(Doubler()), Future(), number(1)
    future = net.submit(frame, after=fence, copy=False)
    frame[...] = 5
    fence.set_result(None)
    assert answer(future) == 10


def test_an_input_may_be_filled_further_up_the_chain():
    net, fence, rows = fake_net(Doubler()), Future(), np.zeros((3, 1), np.int32)
    first = net.submit(number(3), out=[rows[0]], after=fence)
    second = net.submit(number(5), out=[rows[1]], after=first)
    filled, unfilled = net.submit(rows[0], after=second), net.submit(rows[2], after=second)
    rows[2] = 100
    fence.set_result(None)
    assert (answer(filled), answer(unfilled)) == (12, 0)


def test_a_chain_costs_the_same_for_each_request_however_long_it_is():
    def calls_for_each(count):
        net, calls = fake_net(Doubler(), max_queued=count), itertools.count()
        future = fence = Future()
        for _ in range(count):
            future = net.submit(number(1), after=future)
        until(lambda: len(net._queues[None]._waiting) == count)
        monkeypatch = pytest.MonkeyPatch()
        getter = lambda ticket, name: next(calls) < 0 or object.__getattribute__(ticket, name)  # noqa: E731
        monkeypatch.setattr(type(future), "__getattribute__", getter, raising=False)
        try:
            fence.set_result(None)
            assert answer(future) == 2
        finally:
            monkeypatch.undo()
        return next(calls) / count

    assert calls_for_each(600) < 1.2 * calls_for_each(100)


class Remote(Buffer):
    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def numpy(self):
        return self.values.copy()

    def write(self, array):
        self.values[...] = array

    def copy(self):
        return Remote(self.numpy())


def test_a_devices_own_buffers_go_straight_to_it_and_through_the_host_to_others():
    program, seen = Doubler(), []

    def compute(inputs, outputs, control):
        seen.append((inputs[0], outputs[0]))
        outputs[0].write(inputs[0].numpy() * 2)
        return [outputs[0]]

    program.compute, program.accepts = compute, lambda buffer: True
    program.allocate = lambda shape, dtype: Remote(np.zeros(shape, dtype))
    own, other = fake_net(program), fake_net(Doubler())
    x, y = own.allocate("x", device="fake"), own.allocate("y", device="fake")
    x.write(number(3))
    assert own.run(x, out=[y])[0] is y and seen == [(x, y)]
    assert other.submit(y, out=[x]).result(PATIENCE)[0] is x and x.numpy() == 12
    assert type(other.allocate("x", device="fake")) is np.ndarray
    with pytest.raises(InputError, match="no step"):
        own.allocate("x", device="cuda")
