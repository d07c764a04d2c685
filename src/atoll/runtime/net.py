"""A compiled model."""

from __future__ import annotations

import os
import time
from _thread import allocate_lock, get_ident
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from atoll import logs
from atoll.compiler import load_plan
from atoll.compiler.loading import note_slow_steps
from atoll.compiler.options import checked
from atoll.compiler.ports import Port
from atoll.devices.protocol import Control, Deadline, Device, Options, Rhythm
from atoll.errors import DeviceError, InputError, Misfit
from atoll.runtime import arrays
from atoll.runtime.arrays import CLOSED, Array, Inputs, Out, OutArgument, whole_number
from atoll.runtime.instance import Instance, Shapes
from atoll.runtime.outage import Outage
from atoll.runtime.request import Priority, Request, Times, declared, nanoseconds, priority_level
from atoll.runtime.seat import Seat, Seated, SharedSeat
from atoll.runtime.stages import LOW
from atoll.store.source import Source
from atoll.system.forks import survive_fork
from atoll.system.processor import targets_here

if TYPE_CHECKING:
    from concurrent.futures import Future

    from atoll.keys import Key
    from atoll.runtime.profile import Profile
    from atoll.runtime.queue import Queue
    from atoll.runtime.stream import Stream
    from atoll.runtime.ticket import Ticket
    from atoll.runtime.variants import Variants
    from atoll.runtime.weights import WeightStore

Result = TypeVar("Result")
Work = Callable[[Instance, Inputs, Out, Request], Result]


class Net(Seated):
    """A model that is ready to run, from any number of threads. `atoll.compile` makes it."""

    _noted_slow = False
    _resizable = False  # Whether inputs may have other shapes than their signatures allow.
    _rhythm: Rhythm | None = None

    def __init__(
        self,
        source: Source,
        options: Options,
        control: Control | None = None,
        *,
        priority: Priority = "medium",
        max_idle_workspaces: int = 16,
        max_shapes: int = 8,
        max_queued: int = 64,
        shapes_vary: object = False,
    ) -> None:
        if shapes_vary:
            from atoll.sizing import Room

            options = options._replace(room=Room(shared=True))
        self._level = priority_level(priority)
        self._max_idle = whole_number("max_idle_workspaces", max_idle_workspaces, 0)
        self._max_shapes = whole_number("max_shapes", max_shapes, 1)
        self._max_queued = whole_number("max_queued", max_queued, 1)
        self._options = options
        self._source: Source | None = source
        logs.show(options.verbosity)
        first = self._load(source, options, control or Deadline(options.timeout))
        self._first: Instance | None = first
        self._others: dict[None, Variants] = {}  # Made on first use, by whichever thread comes first.
        self.inputs, self.outputs = first.inputs, first.outputs
        self.plan, self.from_cache = first.plan.outline(), first.plan.from_cache
        self._outage = Outage()
        self._queues: dict[None, Queue] = {}  # Made on first use, by whichever thread comes first.
        self._seats: WeakValueDictionary[int, Seat] = WeakValueDictionary()
        kind = Seat if first.plan.states else SharedSeat
        self._seat = self._kept(kind(first.plan.states, len(first.outputs)))
        self.forget_threads()
        survive_fork(self)

    def forget_threads(self) -> None:
        self._latest: dict[int, Request] = {}  # Of each thread.

    def run_timed(
        self,
        *inputs: object,
        out: OutArgument = None,
        priority: Priority | None = None,
        timeout: float | None = None,
    ) -> tuple[list[np.ndarray], Times]:
        """As `run`, and also give the time that the request spent queued and on its devices."""
        request = self._request(priority, timeout)
        return self._serve(self._seat, *self._check(inputs, out), request), request.times()

    def submit(
        self,
        *inputs: object,
        out: OutArgument = None,
        priority: Priority | None = None,
        timeout: float | None = None,
        after: Future | Iterable[Future] | None = None,
        timeout_after: float | None = None,
        replace: Hashable = False,
        block: bool = True,
        copy: bool = True,
    ) -> Ticket:
        """As `run`, but give a future at once. It can be awaited, and cancelled even while it runs.

        The request starts when the futures in `after` have succeeded, from when `timeout_after` counts.
        With `replace`, it cancels the request of the same key that is still waiting. While the queue is full,
        this waits, or raises if not `block`. Inputs are copied, unless `copy` is false or a request
        that this one comes after is to fill them.
        """
        from atoll.runtime.ticket import Ticket, futures_of, held

        first, request, futures = self._opened(), self._request(priority, timeout), futures_of(after)
        request.narrow = self._options.preference == "throughput"
        allowance = None if timeout_after is None else nanoseconds("timeout_after", timeout_after)
        given = arrays.ordered(self.inputs, inputs)
        checked_inputs, places = self._check(given, out)
        kept, stateful = held(given, checked_inputs, futures, copy), bool(first.plan.states)
        ticket = Ticket(request, partial(self._perform, kept, places), places)
        if not stateful and (instance := self._known(kept)):
            ticket.book, ticket.books_at_once = instance.book, bool(instance.accelerated or self._rhythm)
        if allowance is not None:
            ticket.allowance = allowance
        return self._queue().add(ticket, futures, replace, block)

    def submit_runs(
        self,
        work: Callable[[Callable[..., list[np.ndarray]]], Result],
        *,
        priority: Priority | None = None,
        timeout: float | None = None,
        replace: Hashable = False,
        block: bool = True,
    ) -> Future[Result]:
        """As `submit`, for one request of many runs. `work` is given the `run` of a fresh stream."""
        from atoll.runtime.ticket import Ticket

        def perform(request: Request) -> Result:
            def run(*inputs: object) -> list[np.ndarray]:
                request.check()
                return self._serve(seat, *self._check(inputs, None), request)

            seat, request.final = self._new_seat(), False
            result, request.final = work(run), True
            seat.release()
            request.commit()
            return result

        ticket = Ticket(self._request(priority, timeout), perform)  # type: ignore[arg-type]
        return self._queue().add(ticket, (), replace, block)  # type: ignore[return-value]

    def _queue(self) -> Queue:
        from atoll.runtime.queue import Queue

        first, narrow = self._opened(), self._options.preference == "throughput"
        return self._queues.get(None) or self._queues.setdefault(
            None, Queue(self._max_queued, partial(first.slots, narrow), bool(first.plan.states))
        )

    def _perform(self, inputs: Inputs, out: Out, request: Request) -> list[np.ndarray]:
        return self._serve(self._seat, self._check(inputs, None)[0], out, request)

    def stream(self, reserve: int = 50) -> Stream:
        """A stream with fresh state. It reserves room for this many steps of a sequence of unknown length."""
        from atoll.runtime.stream import Stream

        return Stream(self, self._new_seat(), whole_number("reserve", reserve, 0))

    def allocate(
        self, name: str | Port, shape: Sequence[int] | None = None, *, device: str | None = None
    ) -> Array:
        """Zeros for an input or output, aligned and padded as its devices prefer, or on a device."""
        both = (*self.inputs, *self.outputs)
        port = name if isinstance(name, Port) else both[arrays.find(both, name, "input or output")]
        if shape is None and port.dynamic:
            raise InputError(f"the size of {port.name!r} depends on the data; pass shape= with room enough")
        sizes = port.shape if shape is None else tuple(whole_number("a size", size, 0) for size in shape)
        if device is None:
            return arrays.allocate(sizes, port.dtype, port.alignment, port.padding)
        for step, program in zip(self.plan, self._opened().programs, strict=True):
            if device in (step.device, step.candidate):
                buffer = program.allocate(sizes, port.dtype)
                return self.allocate(port, sizes) if buffer is None else buffer
        raise InputError(f"no step of this net runs on {device!r}; `net.plan` shows where they run")

    def profile(self, *inputs: object, runs: int = 10) -> Profile:
        """Executions and time for each node, over several runs on these inputs, or on zeros."""
        from atoll.runtime.profile import measure

        given, _ = self._check(inputs or [port.quantize(np.zeros(port.shape)) for port in self.inputs], None)
        request = self._request(None, None)
        with (presence := allocate_lock()):
            request.adopt(presence)
            return self._answer(partial(measure, whole_number("runs", runs, 1)), given, None, request)[1]

    def set_timing(
        self, fps: float | None = None, longest: float | None = None, tolerance: float | None = None
    ) -> None:
        """Declare a frame rate, the longest run and how late a frame may start, for real-time admission.

        What is None keeps its value. With `fps=0` no time is kept free for this net.
        """
        new = declared(old := self._rhythm, fps, longest, tolerance)
        self._rhythm = new if new.longest else None
        if old:
            old.withdraw()
        for seat in self._all_seats():
            with seat.lock:
                seat.slow_down()

    @property
    def on_fallback(self) -> bool:
        """Whether the last request went to the fallback, and not to the devices of `plan`."""
        return self._outage.lasts

    @property
    def origin(self) -> tuple[Source, Options]:
        """What it was compiled from, and how."""
        return self._model(), self._options

    @property
    def workspace_bytes(self) -> int:
        """The memory that each run at a time takes, at the shapes that the net was compiled with."""
        return self._opened().workspace_bytes

    @property
    def weights(self) -> WeightStore:
        """The packed weights, by name and layout."""
        from atoll.runtime.weights import WeightStore

        return WeightStore(self._opened().plan)

    def save(
        self,
        path: str | os.PathLike[str] | BinaryIO,
        private_key: Key | None = None,
        *,
        targets: Sequence[str] | None = None,
    ) -> None:
        """Write a package to a path or an open file, signed if there is a key."""
        from atoll.compiler.saving import save_package

        save_package(self._model(), self._variants().with_room(), path, private_key, targets)

    def close(self) -> None:
        """Cancel the net's futures, and release its devices, code, mappings and real-time claim.

        A `run` on another thread is stopped, or if it is brief may be left to finish.
        """
        first, self._first, self._source = self._first, None, None
        if self._rhythm:
            self._rhythm.withdraw()
        while self._queues:
            self._queues.popitem()[1].close()
        here = get_ident()
        while running := [
            r for r in self._latest.copy().values() if r.presence.locked() and r.thread != here
        ]:
            for request in running:
                request.stop(InputError, CLOSED)
            time.sleep(0.001)
        for seat in self._all_seats():
            seat.release()
            seat.initial = [(name, value.copy()) for name, value in seat.initial]  # They lay in a mapping.
        while self._others:
            self._others.popitem()[1].close()
        if first:
            first.close()

    def __del__(self) -> None:
        if self._rhythm:  # A future may keep it for longer than the net lives.
            self._rhythm.withdraw()

    def __enter__(self) -> Net:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        options = self._options
        devices = options.devices and [
            each if isinstance(each, Device) else str(each) for each in options.devices
        ]
        limits = self._level, self._max_idle, self._max_shapes, self._max_queued
        timing = self._rhythm and (self._rhythm.frame, self._rhythm.longest, self._rhythm.tolerance)
        with self._seat.lock:
            state = timing, list(self._seat.initial), [value.copy() for value in self._seat.sides[0]]
        choices = options._asdict() | {"devices": devices}
        target_ran = options.target in targets_here()
        return _unpickled, (type(self), self._model(), choices, target_ran, limits, *state)

    def __repr__(self) -> str:
        devices = ", ".join(dict.fromkeys(step.device for step in self.plan))
        where = f"on {devices}" if self._first else "closed"
        return f"<Net of {arrays.names(self.inputs)} to {arrays.names(self.outputs)}, {where}>"

    # The way of one request.

    def _check(self, given: Sequence[object], out: OutArgument) -> tuple[Sequence[Array], Out]:
        return self._check_against(self.inputs, self.outputs, given, out)

    def _check_against(
        self, ports: Sequence, outputs: Sequence[Port], given: Sequence[object], out: OutArgument
    ) -> tuple[Sequence[Array], Out]:
        if len(given) != len(ports) or not all(map(arrays.usable, given, ports)):
            self._opened()
            given = arrays.checked(ports, given)
        return given, None if out is None else arrays.check_out(outputs, out)  # type: ignore[return-value]

    def _request(self, priority: Priority | None, timeout: float | None) -> Request:
        request = Request(self._level if priority is None else priority_level(priority), timeout)
        if self._rhythm:
            request.rhythm = self._rhythm
        return request

    def _serve(self, seat: Seat, inputs: Inputs, out: Out, request: Request) -> list[np.ndarray]:
        with (presence := allocate_lock()):
            request.adopt(presence)
            if isinstance(seat, SharedSeat):
                instance, results = self._answer(Instance.run_pooled, inputs, out, request)
                request.commit()
                self._offer_fast_path(seat, instance)
                return results
            self._latest[request.thread] = request
            seat.line.wait(presence, request)
            with seat.lock:
                instance, results = self._answer(seat.run, inputs, out, request)
                self._offer_fast_path(seat, instance)
                return results

    def _offer_fast_path(self, seat: Seat, instance: Instance) -> None:
        """It is for runs that are too brief for the scheduler, and of which nothing is logged or booked."""
        plain = self._level < LOW and self._rhythm is None and self._options.verbosity < 2
        if plain and instance.whole.brief and instance.on_host and not self._outage.lasts and self._first:
            seat.speed_up(instance)
        else:
            seat.slow_down()

    def _answer(
        self, work: Work[Result], inputs: Inputs, out: Out, request: Request
    ) -> tuple[Instance, Result]:
        """Do `work` on the instance for these inputs, or on its spare if a device fails."""
        self._latest[request.thread] = request
        instance = self._instance(inputs, request)
        try:
            instance, result = self._fitted(work, instance, inputs, out, request)
            if self._outage.lasts:
                self._outage.end()
        except DeviceError as error:
            if instance.fallback is None:
                raise
            self._outage.begin(str(error))
            instance = self._outage.spare(instance, self._load, self._options.timeout, request)
            result = work(instance, inputs, out, request)
        if self._options.verbosity >= 2:
            message = "request: %.6f s queued, %.6f s on devices, %.6f s in all"
            logs.logger("runtime").debug(message, *request.times())
        return instance, result

    def _fitted(
        self, work: Work[Result], instance: Instance, inputs: Inputs, out: Out, request: Request
    ) -> tuple[Instance, Result]:
        """A run changes nothing until it has succeeded, so one that lacks room can be repeated."""
        while True:
            try:
                return instance, work(instance, inputs, out, request)
            except Misfit as error:
                misfit = error.with_traceback(None)
            instance = self._variants().instead(misfit, instance, _shapes(inputs), self._reload, request)
            instance.used = request.created

    # Its instances and seats.

    def _opened(self) -> Instance:
        """The instance for the shapes that the net was compiled with."""
        if (first := self._first) is None:
            raise InputError(CLOSED)
        return first

    def _model(self) -> Source:
        if (source := self._source) is None:
            raise InputError(CLOSED)
        return source

    def _variants(self) -> Variants:
        if (variants := self._others.get(None)) is None:
            from atoll.runtime.variants import Variants

            new = Variants(self._opened(), self._options, self._max_shapes)
            variants = self._others.setdefault(None, new)
        return variants

    def _known(self, inputs: Inputs) -> Instance | None:
        first = self._opened()
        if not (first.elastic or self._resizable) or (shapes := _shapes(inputs)) == first.shapes:
            return first.latest()
        return self._variants().find(shapes)

    def _instance(self, inputs: Inputs, request: Request) -> Instance:
        instance = self._known(inputs) or self._variants().instance(_shapes(inputs), self._reload, request)
        instance.used = request.created
        return instance

    def _resized(self, shapes: Shapes) -> Stream:
        """A stream whose ports have these shapes, which may be any that the model can run."""
        from atoll.runtime.stream import Stream

        instance = self._opened()
        if shapes != instance.shapes:
            self._resizable, request = True, self._request(None, None)
            with (presence := allocate_lock()):
                request.adopt(presence)
                instance = self._variants().instance(shapes, self._reload, request)
        stream = Stream(self, self._kept(Seat(instance.plan.states, len(instance.outputs))), 0)
        stream.inputs, stream.outputs = ports = instance.ports(shapes)
        vars(stream).update(_check=partial(self._check_against, *ports))
        return stream

    def _reload(self, options: Options, control: Control) -> Instance:
        return self._load(self._model(), options, control)

    def _load(self, source: Source, options: Options, control: Control) -> Instance:
        plan, programs = load_plan(source, options, control)
        self._noted_slow = self._noted_slow or note_slow_steps(plan, options)
        kind = Instance
        if plan.bounds:
            from atoll.runtime.padded import PaddedInstance

            kind = PaddedInstance
        instance = kind(plan, programs, options.threads, self._max_idle)
        try:
            if source.twin is not None or not instance.on_host:
                from atoll.compiler.fallback import find_fallback

                found = find_fallback(source, plan, options, control)  # A wrong twin is an error in any case.
                instance.fallback = None if instance.on_host else found
            for program in () if instance.fallback else programs:
                program.check()
        except BaseException:
            instance.close()
            raise
        if options.verbosity >= 1:
            origin = "from the cache" if plan.from_cache else "compiled"
            logs.logger("runtime").info("plan for %s, %s:\n%s", list(instance.shapes), origin, plan.outline())
        return instance

    def _new_seat(self, like: Seat | None = None) -> Seat:
        first = self._opened()
        return self._kept(like.copy() if like else Seat(first.plan.states, len(first.outputs)))

    def _kept(self, seat: Seat) -> Seat:
        self._seats[id(seat)] = seat
        return seat

    def _all_seats(self) -> list[Seat]:
        return [seat for reference in self._seats.valuerefs() if (seat := reference())]


def _shapes(inputs: Inputs) -> Shapes:
    return tuple([array.shape for array in inputs])


def _unpickled(
    kind: type[Net],
    source: Source,
    choices: dict,
    target_ran: bool,
    limits: tuple[int, int, int, int],
    timing: tuple[int, int, int] | None,
    initial: list[tuple[str, np.ndarray]],
    state: list[np.ndarray],
) -> Net:
    if target_ran and choices["target"] not in targets_here():
        choices["target"] = None
    names = "priority", "max_idle_workspaces", "max_shapes", "max_queued"
    net = kind(source, checked(**choices), None, **dict(zip(names, limits, strict=True)))
    net._seat.initial = initial
    net._seat.assign(state, state)
    net._rhythm = timing and Rhythm(*timing)
    return net
