"""The instances that a net compiles after its first: for other shapes, for more room, and for misfits."""

from __future__ import annotations

import atexit
from _thread import allocate_lock
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from time import monotonic_ns
from weakref import WeakSet

from atoll import logs
from atoll.compiler.options import shapes_of
from atoll.devices.protocol import NEVER, Options
from atoll.errors import DeviceError, InputError, Misfit, ModelError, Unbounded
from atoll.runtime.arrays import CLOSED
from atoll.runtime.instance import Instance, Shapes
from atoll.runtime.request import Line, Request
from atoll.sizing import Room
from atoll.sizing.capacities import ShapeHistory, emptiness, more_room
from atoll.system.forks import survive_fork
from atoll.system.threads import WORKERS

Load = Callable[[Options, Request], Instance]
Make = Callable[[Request], Instance]

_LOOK_SECONDS = 0.005


class _Background:
    """A compile on another thread, which goes on after the request that needed it has ended."""

    def __init__(self, key: Hashable, make: Make, like: Request) -> None:
        self.key, self.request, self.done = key, Request(like.level), allocate_lock()
        self.instance: Instance | None = None
        self.error: BaseException | None = None
        self.done.acquire()
        _RUNNING.add(self)
        WORKERS.start(partial(self._work, make))

    def _work(self, make: Make) -> None:
        try:
            with (presence := allocate_lock()):
                self.request.adopt(presence)
                self.instance = make(self.request)
        except BaseException as error:
            self.error = error.with_traceback(None)
        finally:
            self.done.release()

    def wait(self, request: Request) -> None:
        while self.instance is None and self.error is None:
            start = monotonic_ns()
            if self.done.acquire(timeout=max(min((request.deadline - start) / 1e9, _LOOK_SECONDS), 0)):
                self.done.release()
            request.waited += monotonic_ns() - start
            request.attend()

    def failure(self) -> BaseException:
        """It is given away, since its traceback would hold this in a cycle."""
        error, self.error = self.error, None
        assert error is not None
        return error

    def stop(self) -> None:
        self.request.stop(InputError, CLOSED)
        with self.request.presence:
            pass


_RUNNING: WeakSet[_Background] = WeakSet()


@atexit.register
def _stop_all() -> None:
    """The process must not end while a thread is inside LLVM."""
    for each in list(_RUNNING):
        if each.request.thread and WORKERS.has(each.request.thread):
            each.stop()


class Variants:
    def __init__(self, first: Instance, options: Options, most: int) -> None:
        self._first, self._most, self._opens = first, most, first.on_host or first.programs[0].pads_itself
        self._options = options._replace(room=Room(shared=True)) if first.plan.open else options
        # Replaced whole, so that readers need no lock.
        self._kept: tuple[tuple[Hashable, Instance], ...] = ()
        self._histories: dict[Hashable, ShapeHistory] = {}
        self._room: dict[int, int] = {}  # What sizes from the data have needed.
        self._too_large = NEVER  # The least size from the data that no room could be made for.
        self._closed = False
        self.forget_threads()
        survive_fork(self)

    def forget_threads(self) -> None:
        self._line = Line()
        self._background: _Background | None = None

    def find(self, shapes: Shapes) -> Instance | None:
        if self._first.serves(shapes):
            return self._first.latest()
        return next((each.latest() for key, each in self._kept if not key and each.serves(shapes)), None)

    def instance(self, shapes: Shapes, load: Load, request: Request) -> Instance:
        """The one for these shapes, which is compiled if there is none."""
        make = partial(self._new, shapes, load)
        return self.find(shapes) or self._made(shapes, partial(self.find, shapes), make, request)

    def instead(
        self, misfit: Misfit, old: Instance, shapes: Shapes, load: Load, request: Request
    ) -> Instance:
        """One with more room, or else one that leaves the data's sizes to the run."""
        if misfit.short and max(misfit.short.values()) < self._too_large:
            if request.reserve:
                growth = max(size / _room_of(old)[number] for number, size in misfit.short.items())
                request.reserve(int(old.workspace_bytes * growth))
            grow = partial(self._grown, misfit, old, load)
            with suppress(Unbounded):
                return self._made((old, "grown"), lambda: old.grown, grow, request)

        def find() -> Instance | None:
            return next((each for key, each in self._kept if key == ("exact", shapes)), None)

        def make(request: Request) -> Instance:
            options = self._options if shapes == self._first.shapes else self._exactly(shapes)
            return self._keep(("exact", shapes), load(options._replace(bounded=False), request))

        return find() or self._made(("exact", shapes), find, make, request)

    def with_room(self) -> Options:
        """The net's options, with the room that the data has needed at its own shapes."""
        if self._first.grown is None:
            return self._options
        return self._options._replace(room=Room((), sorted(_room_of(self._first.latest()).items()), True))

    def close(self) -> None:
        self._closed = True
        if background := self._background:
            background.stop()
        kept, self._kept = self._kept, ()
        for _, instance in kept:
            instance.close()

    def _made(
        self, key: Hashable, find: Callable[[], Instance | None], make: Make, request: Request
    ) -> Instance:
        """Compiles take turns. With a deadline, this one is left to a thread that has none."""
        with (place := allocate_lock()):
            self._line.wait(place, request)
            while True:
                if background := self._background:
                    background.wait(request)
                    self._background = None
                    if background.key == key and background.error:
                        raise background.failure()
                    if background.key == key and background.instance:
                        return background.instance
                if (instance := find()) is not None:
                    return instance
                if request.deadline == NEVER:
                    return make(request)
                if self._closed:
                    raise InputError(CLOSED)
                self._background = _Background(key, make, request)

    def _keep(self, key: Hashable, instance: Instance) -> Instance:
        recent = sorted(self._kept, key=lambda pair: pair[1].latest().used)
        kept = [*recent, (key, instance)][-self._most :]
        self._kept = tuple(sorted(kept, key=lambda pair: (pair[1].plan.open, pair[1].workspace_bytes)))
        return instance

    def _exactly(self, shapes: Shapes, room: Room | None = None) -> Options:
        room = (room or Room(shared=True)) if self._opens else None
        return self._options._replace(input_shapes=shapes_of(shapes), room=room)

    def _new(self, shapes: Shapes, load: Load, request: Request) -> Instance:
        first, ports = self._first, [(port.dtype.itemsize, port.maximum) for port in self._first.inputs]
        history = self._histories.setdefault(emptiness(shapes), ShapeHistory(ports))
        if first.latest().used or (self._options.room and self._options.room.shared):
            history.begin(first.shapes, shapes)
        # A program may have the room for these shapes and still not serve them.
        opens = self._opens and not any(each.plan.open and each.holds(shapes) for _, each in self._kept)
        refused = []
        while opens and (free := history.free(shapes)):
            try:
                room = Room(free, sorted(self._room.items()), True)
                options = (self._exactly(each, room) for each in history.choices(free, shapes))
                instance = _first_of(options, load, request)
            except Unbounded as error:
                logs.logger("runtime").info("each shape is compiled apart, since %s", str(error))
                if blamed := [(p, axis) for p, axis, number in free if number in (error.symbols or ())]:
                    history.fix(blamed)
                    continue
                refused = [(position, axis) for position, axis, _ in free]
                break
            history.granted(free, instance.shapes)
            if self._keep(None, instance).serves(shapes):
                history.note(shapes)
                return instance
            break
        instance = self._keep(None, load(self._exactly(shapes), request))
        history.note(shapes)
        history.fix(refused)  # Only now is it sure that the shapes themselves were not at fault.
        return instance

    def _grown(self, misfit: Misfit, old: Instance, load: Load, request: Request) -> Instance:
        room = _room_of(old)
        base = self._options if old.shapes == self._first.shapes else self._exactly(old.shapes)
        free = old.plan.bounds.free if old.plan.bounds else ()
        wishes = more_room(room, misfit.short)
        options = (base._replace(room=Room(free, sorted(wish.items()), True)) for wish in wishes)
        try:
            new = _first_of(options, load, request)
            if any(_room_of(new).get(number, 0) <= room[number] for number in misfit.short):
                raise Unbounded("the room cannot grow")
        except Unbounded:
            self._too_large = max(misfit.short.values())
            raise
        # The room of the other sizes follows from the inputs', and must be free to grow with those.
        self._room = self._room | {number: _room_of(new)[number] for number in misfit.short}
        new.replace(old)
        return new


def _first_of(choices: Iterable[Options], load: Load, request: Request) -> Instance:
    reason = ""  # An exception would hold this frame, and so the net, in a cycle.
    for options in choices:
        try:
            return load(options, request)
        except Unbounded as error:
            if error.symbols is not None:
                raise
            reason = str(error)
        except (ModelError, InputError) as error:
            if request.stopped:
                raise
            reason = str(error)
        except DeviceError as error:
            if not isinstance(error.__cause__, ModuleNotFoundError):
                raise
            reason = str(error)  # With no compiler here, a package may still have a plan that needs no room.
    raise Unbounded(reason)


def _room_of(instance: Instance) -> dict[int, int]:
    return instance.plan.bounds.room if instance.plan.bounds else {}
