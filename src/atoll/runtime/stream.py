"""A stream: one workspace, and model state that carries from each run to the next."""

from __future__ import annotations

import operator
from _thread import allocate_lock
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from atoll.errors import InputError
from atoll.runtime.arrays import OutArgument, apart, ordered
from atoll.runtime.request import Priority
from atoll.runtime.seat import Seat, Seated

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Stream(Seated):
    """Runs of one stream take turns. Streams of one net are independent, and may run at once."""

    def __init__(self, net: Seated, seat: Seat, reserve: int) -> None:
        self._net, self._seat, self._reserve = net, seat, reserve
        self.inputs, self.outputs = net.inputs, net.outputs
        vars(self).update(
            _check=net._check, _request=net._request, _serve=net._serve, _new_seat=net._new_seat
        )

    def bind(
        self, inputs: Sequence[np.ndarray] | Mapping[str, np.ndarray], outputs: OutArgument = None
    ) -> Callable[[], list[np.ndarray]]:
        """A call that runs on whatever these arrays hold at the time. They are checked once, here."""
        given = tuple(ordered(self.inputs, [inputs] if isinstance(inputs, Mapping) else inputs))
        _, out = self._check(given, outputs)
        if not all(isinstance(array, np.ndarray) for array in given):
            raise InputError("only NumPy arrays can be bound; net.allocate makes them")
        run_quickly = self._seat.run_quickly
        direct = apart(given, [array for array in out or () if array is not None])

        def call() -> list[np.ndarray]:
            return (direct and run_quickly(given, out)) or self.run(*given, out=out)

        return call

    def run_sequence(
        self, *sequences: object, priority: Priority | None = None, timeout: float | None = None
    ) -> list[np.ndarray]:
        """Run many steps in one turn, and give each output stacked along a new first axis.

        Each input is an array with the steps along its first axis, or any iterable of arrays. The timeout is
        for the whole. If a step fails, the state is as it was before the first.
        """
        from atoll.runtime.sequence import Recording, steps_of

        request, seat = self._request(priority, timeout), self._seat
        sequences = tuple(ordered(self.inputs, sequences))
        length = max(map(operator.length_hint, sequences), default=0)
        recording = Recording(self.outputs, length or self._reserve)
        with (place := allocate_lock()):
            seat.line.wait(place, request)
            with seat.lock:
                seat.release()
                trial = self._new_seat(seat)
                for inputs in steps_of(self.inputs, sequences):
                    request.check()
                    request.committed = False
                    quickly = trial.run_quickly(inputs, None) if priority is None else None
                    recording.add(quickly or self._serve(trial, *self._check(inputs, None), request))
                trial.release()
                results = recording.results()
                seat.initial, seat.sides = trial.initial, trial.sides
                return results

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state, by name. Assign such a dict, or part of one, to restore it."""
        return self._snapshot(0)

    @state.setter
    def state(self, values: Mapping[str, ArrayLike]) -> None:
        with self._seat.lock:
            state = dict(zip(self._names(), self._seat.sides[0], strict=True))
            for name, value in values.items():
                if name not in state:
                    raise InputError(f"the model has no state named {name!r}; it has {list(state)}")
                old, state[name] = state[name], np.asarray(value)
                if (state[name].shape, state[name].dtype) != (old.shape, old.dtype):
                    raise InputError(
                        f"state {name!r} is {old.dtype} of shape {old.shape}, but got {state[name].dtype} of "
                        f"shape {state[name].shape}; restore only state saved from the same model"
                    )
            self._seat.assign(list(state.values()))

    @property
    def previous_state(self) -> dict[str, np.ndarray]:
        """A copy of the state before the last run, if that succeeded."""
        return self._snapshot(1)

    def _snapshot(self, side: int) -> dict[str, np.ndarray]:
        with self._seat.lock:
            return {
                name: each.copy() for name, each in zip(self._names(), self._seat.sides[side], strict=True)
            }

    def _names(self) -> list[str]:
        """The states' names, with a position after any that the model repeats."""
        names = [name for name, _ in self._seat.initial]
        return [name if names.index(name) == at else f"{name}#{at}" for at, name in enumerate(names)]

    def copy(self) -> Stream:
        """A new stream that goes on from this one's state."""
        with self._seat.lock:
            return Stream(self._net, self._new_seat(self._seat), self._reserve)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Stream:
        return self.copy()

    def close(self) -> None:
        """Give the workspace back to the net's pool. A later run takes one again."""
        with self._seat.lock:
            self._seat.release()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
