"""What a net and each of its streams keep for themselves, and `run`, which they share."""

from __future__ import annotations

from _thread import allocate_lock
from collections import deque
from collections.abc import Sequence

import numpy as np

from atoll.compiler.ports import Port
from atoll.devices.protocol import Runner
from atoll.errors import InputError
from atoll.runtime.arrays import Array, Inputs, Out, OutArgument, allocate, apart
from atoll.runtime.instance import Instance
from atoll.runtime.request import Line, Priority, Request
from atoll.system.forks import survive_fork

States = Sequence[tuple[str, np.ndarray]]
Side = tuple[np.ndarray, ...]


class Seat:
    """One workspace, and model state that carries from each run to the next. Only its lock's holder uses it.

    State lies in two sets of buffers. A run reads one and fills the other, and they change sides only when it
    has succeeded, so a run that is stopped leaves the state as it was.
    """

    def __init__(self, initial: States, outputs: int) -> None:
        self.initial, self.sides = initial, _fresh_sides(initial)
        self._quick: Runner | None = None  # The workspace, while it may be called with no request.
        self._held: tuple[Instance, Runner] | None = None
        self._count, self._new_outputs = outputs, (None,) * outputs
        self.forget_threads()
        survive_fork(self)

    def forget_threads(self) -> None:
        self.lock = allocate_lock()
        self.line = Line()  # Requests wait here and not for the lock, which knows no deadline.

    def run_quickly(self, inputs: tuple, out: Sequence | None) -> list[np.ndarray] | None:
        """The fast path: no request, no scheduler, and no checks but the workspace's own, or else None."""
        with self.lock:
            if (runner := self._quick) is None:
                return None
            before, after = self.sides
            if not before:
                return runner(inputs, out, None)
            places = self._new_outputs + after if out is None else (*out, *after)
            results = runner(inputs + before, places, None)
            if results is not None:
                self.sides = after, before
                del results[self._count :]
            return results

    def run(self, instance: Instance, inputs: Inputs, out: Out, request: Request) -> list[np.ndarray]:
        initial, (before, after) = instance.plan.states, self.sides
        if not self._held or self._held[0] is not instance:
            if [(value.shape, value.dtype) for _, value in initial] != [(a.shape, a.dtype) for a in before]:
                before, after = _sides(self._carried(initial))
            self.release()
        workspace = self._held[1] if self._held else instance.workspace()
        results = instance.run(workspace, inputs, out, request, before, after)
        request.commit()
        self.initial, self.sides, self._held = initial, (after, before), (instance, workspace)
        return results

    def _carried(self, initial: States) -> list[np.ndarray]:
        """The state for another shape of input."""
        values = [value for _, value in initial]
        for number, ((name, first), now) in enumerate(zip(self.initial, self.sides[0], strict=True)):
            new = values[number] if number < len(values) else None
            if new is not None and (new.size, new.dtype) == (now.size, now.dtype):
                values[number] = now.reshape(new.shape)
            elif now.tobytes() != first.tobytes():
                raise InputError(
                    f"these inputs need the state {name!r} in another shape than its {list(now.shape)}, "
                    "so it would be lost; call reset() first, or give each shape a stream of its own"
                )
        return values

    def speed_up(self, instance: Instance) -> None:
        """Open the fast path to an instance."""
        if not self._held or self._held[0] is not instance:
            self.release()
            self._held = instance, instance.workspace()
        self._quick = self._held[1]

    def slow_down(self) -> None:
        self._quick = None

    def release(self) -> None:
        """Give the workspace back to its pool."""
        self.slow_down()
        held, self._held = self._held, None
        if held:
            held[0].give_back(held[1])

    def copy(self) -> Seat:
        twin = Seat((), self._count)
        twin.initial, twin.sides = self.initial, _sides(self.sides[0])
        return twin

    def assign(self, values: Sequence[np.ndarray], previous: Sequence[np.ndarray] | None = None) -> None:
        self.sides = _side(values), self.sides[1] if previous is None else _side(previous)


class SharedSeat(Seat):
    """That of a net with no state. Its runs need not take turns, so each takes a workspace from the pool."""

    _idle: deque[Runner] | None = None

    def run_quickly(self, inputs: tuple, out: Sequence | None) -> list[np.ndarray] | None:
        if not (idle := self._idle):
            return None
        try:
            runner = idle.pop()
        except IndexError:  # Another thread took the last.
            return None
        try:
            return runner(inputs, out, None)
        finally:
            idle.append(runner)

    def speed_up(self, instance: Instance) -> None:
        self._idle = instance.idle

    def slow_down(self) -> None:
        self._idle = None


def _fresh_sides(initial: States) -> tuple[Side, Side]:
    sides = _sides([value for _, value in initial])
    for (name, _), buffer in zip(initial, sides[0], strict=True):
        if (buffer.shape, buffer.dtype) == ((), np.uint64):  # As a random operator's counter is.
            from atoll.system.entropy import first_counter

            buffer[...] = first_counter(name, int(buffer))
    return sides


def _side(values: Sequence[np.ndarray]) -> Side:
    side = tuple(allocate(value.shape, value.dtype) for value in values)
    for buffer, value in zip(side, values, strict=True):
        buffer[...] = value
    return side


def _sides(values: Sequence[np.ndarray]) -> tuple[Side, Side]:
    return _side(values), _side(values)


class Seated:
    """A net or one of its streams."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    _seat: Seat

    def run(
        self,
        *inputs: object,
        out: OutArgument = None,
        priority: Priority | None = None,
        timeout: float | None = None,
    ) -> list[np.ndarray]:
        """Run on arrays in order, or one dict by name, and give the outputs in the model's order.

        `out` is a list with, for each output, an array to fill or None. `timeout` is in seconds.
        """
        seat = self._seat
        plain = timeout is None and priority is None
        if plain and (out is None or apart(inputs, out)):
            results = seat.run_quickly(inputs, out)  # type: ignore[arg-type]
            if results is not None:
                return results
        arrays, places = self._check(inputs, out)
        if plain and out is None and arrays is not inputs:
            results = seat.run_quickly(tuple(arrays), None)
            if results is not None:
                return results
        return self._serve(seat, arrays, places, self._request(priority, timeout))

    def reset(self) -> None:
        """Go back to the model's initial state."""
        seat = self._seat
        with seat.lock:
            seat.sides = _fresh_sides(seat.initial)

    def _check(self, given: Sequence[object], out: OutArgument) -> tuple[Sequence[Array], Out]:
        """The arguments of a run as arrays in order, or an error that says what is wrong with them."""
        raise NotImplementedError

    def _request(self, priority: Priority | None, timeout: float | None) -> Request:
        raise NotImplementedError

    def _serve(self, seat: Seat, inputs: Inputs, out: Out, request: Request) -> list[np.ndarray]:
        """Run on checked arguments, through the scheduler."""
        raise NotImplementedError

    def _new_seat(self, like: Seat | None = None) -> Seat:
        """With fresh state, or a copy of that seat's."""
        raise NotImplementedError
