"""The scheduler's rules, under a fake clock and with no threads."""

import itertools

import pytest

from atoll import DeadlineError, DeviceError, InputError
from atoll.devices.protocol import HOST
from atoll.runtime.request import Request, declared
from atoll.runtime.scheduler import Scheduler
from tests.runtime.fakes import Stick

MS = 1_000_000
HIGH, MEDIUM, LOW = range(3)


class World:
    def __init__(self, cores=4):
        self.now = 0
        self.alarms = {}
        self.threads = itertools.count(1)
        self.scheduler = Scheduler(cores, lambda: self.now, self.set_alarm)
        self.leave = self.scheduler.leave

    def set_alarm(self, key, when, callback):
        self.alarms[key] = when, callback

    def go_to(self, ms):
        self.now = round(ms * MS)
        for key, (when, callback) in list(self.alarms.items()):
            if when <= self.now:
                del self.alarms[key]
                callback()

    def enter(self, level=MEDIUM, unit=HOST, ms=1, width=1, rhythm=None, thread=None, deadline_ms=None):
        request = Request(level)
        request.width, request.thread = width, thread or next(self.threads)
        if deadline_ms is not None:
            request.deadline = deadline_ms * MS
        self.scheduler.enter(request, unit, ms * MS, rhythm)
        return request

    def drain(self, requests):
        """The order in which a unit takes the requests."""
        order = []
        while len(order) < len(requests):
            [running] = [n for n, request in enumerate(requests) if request.unit and request.allowed]
            order.append(running)
            self.leave(requests[running])
        return order

    def admits(self, ms, unit, rhythm, work=1):
        self.go_to(ms)
        try:
            self.leave(self.enter(unit=unit, ms=work, rhythm=rhythm))
        except DeadlineError:
            return False
        return True


@pytest.fixture
def world():
    return World()


def test_high_priority_on_all_cores_pauses_the_rest_until_it_ends(world):
    low, medium = world.enter(LOW, width=2), world.enter(MEDIUM, width=2)
    assert low.allowed and medium.allowed
    low.attend_at = medium.attend_at = 1
    high = world.enter(HIGH, width=4)
    assert (high.allowed, high.cores) == (True, 4)
    assert [(r.allowed, r.attend_at) for r in (low, medium)] == [(False, 0), (False, 0)]
    world.leave(high)
    assert [(r.allowed, r.cores) for r in (low, medium)] == [(True, 2), (True, 2)]


def test_lower_work_keeps_the_cores_that_higher_work_does_not_need(world):
    low = world.enter(LOW, width=4)
    high = world.enter(HIGH, width=1)
    assert (low.allowed, low.cores, high.cores) == (True, 3, 1)
    world.leave(high)
    assert low.cores == 4


def test_only_as_many_lower_requests_run_as_cores_are_left(world):
    lows = [world.enter(LOW) for _ in range(4)]
    world.enter(HIGH, width=3)
    assert [request.allowed for request in lows] == [True, False, False, False]


def test_equals_share_the_cores_and_none_waits(world):
    wide = [world.enter(width=4) for _ in range(2)]
    assert [request.cores for request in wide] == [2, 2]
    more = [world.enter(width=4) for _ in range(4)]
    assert all(request.allowed and request.cores == 1 for request in wide + more)


def test_a_request_inside_a_more_urgent_one_is_not_paused_by_it(world):
    world.enter(HIGH, width=4, thread=77)
    assert world.enter(LOW, thread=77).allowed


@pytest.mark.parametrize(
    ("bound", "order"),
    [(None, [0, 1, 2, 3, 4, 5, 6]), (0.002, [0, 1, 5, 4, 3, 6, 2]), (0.0, [0, 5, 4, 3, 6, 1, 2])],
)
def test_the_work_bound_decides_how_much_is_past_overtaking(world, bound, order):
    stick = Stick()
    stick.max_scheduled_work = bound
    assert world.drain([world.enter(level, stick) for level in (3, 3, 3, 2, 1, 0, 2)]) == order


def test_the_processors_bound_counts_only_work_that_it_cannot_pause(world, monkeypatch):
    monkeypatch.setattr(HOST, "max_scheduled_work", 0.0)
    first, second, medium = world.enter(LOW), world.enter(LOW), world.enter(MEDIUM)
    assert [request.allowed for request in (first, second, medium)] == [True, False, True]


def test_an_idle_unit_takes_work_beyond_the_bound(world):
    stick = Stick()
    stick.max_scheduled_work = 0.001
    assert world.drain([world.enter(LOW, stick, ms=50) for _ in range(2)]) == [0, 1]


def test_admission_stops_at_the_first_request_that_does_not_fit(world):
    stick = Stick()
    stick.max_scheduled_work = 0.003
    requests = [world.enter(level, stick, ms) for level, ms in ((LOW, 1), (MEDIUM, 5), (LOW, 1))]
    assert world.drain(requests) == [0, 1, 2]


def test_a_request_that_leaves_the_queue_frees_its_place(world):
    stick = Stick()
    first, second, third = (world.enter(unit=stick) for _ in range(3))
    world.leave(second)
    world.leave(second)
    assert not third.allowed
    world.leave(first)
    assert third.allowed


def test_a_request_that_cannot_meet_its_deadline_behind_the_queue_is_refused_at_once(world):
    stick = Stick()
    for _ in range(3):
        world.enter(LOW, stick, ms=10)
    with pytest.raises(DeadlineError, match="queued on stick"):
        world.enter(LOW, stick, ms=10, deadline_ms=25)
    assert world.enter(HIGH, stick, ms=10, deadline_ms=25).unit is stick


def test_the_unit_that_would_finish_first_is_chosen(world):
    fast, slow = Stick("fast"), Stick("slow")
    requests = [Request(MEDIUM) for _ in range(4)]
    for request in requests:
        world.scheduler.enter_best(request, [(slow, 25 * MS), (fast, 10 * MS)])
    assert [request.unit.name for request in requests] == ["fast", "fast", "slow", "fast"]


def test_real_time_admission_keeps_the_next_frame_free(world):
    stick = Stick()
    stick.realtime = True
    camera, batch = declared(None, 10, 0.020, 0.005), declared(None, None, 0.030, None)
    script = [
        (1000, camera, True),
        (1010, batch, True),
        (1020, batch, True),
        (1030, batch, False),  # Booked until 1080, so it would end after 1105.
        (1100, camera, True),
        (1174, batch, True),
        (1200, camera, True),
        (1275, batch, False),
        (1505, batch, False),
        (1506, batch, True),  # The camera has missed two more frames.
    ]
    assert [world.admits(ms, stick, who) for ms, who, _ in script] == [wanted for *_, wanted in script]


def test_a_net_that_declares_nothing_is_admitted_by_its_estimate(world):
    camera = declared(None, 10, 0.020, 0)
    assert world.admits(0, HOST, camera)
    assert world.admits(50, HOST, None, work=49)
    assert not world.admits(51, HOST, None, work=49)
    del camera
    assert world.admits(52, HOST, None, work=49)


def test_runs_that_end_early_do_not_pile_up_bookings(world):
    camera, batch = declared(None, 10, 0.020, 0), declared(None, 0, 0.030, 0)
    assert all(world.admits(ms, HOST, batch) for ms in range(100))
    assert world.admits(100, HOST, camera)
    assert world.admits(101, HOST, batch)


def test_timings_mean_nothing_on_a_unit_that_is_not_real_time(world):
    stick, camera = Stick(), declared(None, 10, 0.020, 0)
    assert world.admits(0, stick, camera)
    assert world.admits(99, stick, None, work=500)


@pytest.mark.parametrize("timing", [(10, 0.095, 0.010), (10, 0, 0), (10, None, None), (-1, 1, 0), (1, -1, 0)])
def test_an_impossible_timing_is_refused(timing):
    with pytest.raises(InputError):
        declared(None, *timing)


def test_the_watchdog_times_each_step_and_fails_a_stuck_units_requests(world):
    stick = Stick()
    stick.watchdog = 0.1
    first, second, third = (world.enter(unit=stick) for _ in range(3))
    world.go_to(90)
    world.leave(first)
    world.go_to(189)
    assert not stick.resets and second.fault is None
    world.go_to(190)
    assert stick.resets == ["the watchdog found stick stuck on one step for 0.1 s"]
    for request in (second, third):
        with pytest.raises(DeviceError, match="watchdog"):
            request.attend()


def test_the_watchdog_rests_while_the_unit_is_idle(world):
    stick = Stick()
    stick.watchdog = 0.1
    world.leave(world.enter(unit=stick))
    world.go_to(1000)
    assert not stick.resets and not world.alarms
    world.enter(unit=stick)
    world.go_to(1100)
    assert len(stick.resets) == 1


def test_the_processors_watchdog_does_not_count_pauses(world, monkeypatch):
    monkeypatch.setattr(HOST, "watchdog", 0.1)
    low, high = world.enter(LOW), world.enter(HIGH, width=4)
    world.go_to(100)
    assert high.fault and not low.fault
