"""Runs a model's segments side by side, each on a thread of its own."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from atoll.devices.shelter import sheltered

if TYPE_CHECKING:
    from atoll.tflite.interpreter import Interpreter

Tensors = dict[str, np.ndarray]
# Enough for a segment to find its next request waiting, while a full output queue still holds the input up.
_BETWEEN_SEGMENTS = 2
_LOOK_SECONDS = 0.1


class _Bell:
    """Wakes one thread. Each also looks for itself now and then, since Ctrl-C may take a ring away."""

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        with suppress(RuntimeError):
            self._silent.release()

    def wait(self) -> None:
        self._silent.acquire(timeout=_LOOK_SECONDS)


class _Queue:
    """A queue that can be closed, and whose bound can change while threads wait on it.

    `threading.Condition` is written in Python, so Ctrl-C could leave its lock taken.
    """

    def __init__(self, bound: float, owner: object) -> None:
        self._items: deque[Tensors | Exception] = deque()
        self._bound = bound
        self._endings: list[object] = []
        self._owner = weakref.ref(owner, self._endings.append)  # It closes when its owner is dropped.
        self._lock, self._room, self._news = threading.Lock(), _Bell(), _Bell()

    def set_bound(self, bound: float) -> None:
        if bound < 1:
            raise ValueError(f"a queue's size must be at least 1, not {bound}")
        self._bound = bound
        self._ring()

    def put(self, item: Tensors | Exception) -> bool:
        """Wait for room and add an item, unless the queue is closed."""
        while True:
            with self._lock:
                if self._endings or len(self._items) < self._bound:
                    if accepted := not self._endings:
                        self._items.append(item)
                    self._ring()
                    return accepted
            self._room.wait()

    def get(self) -> Tensors | Exception | None:
        """The oldest item, or None once the queue is closed and empty."""
        while True:
            with self._lock:
                if self._endings or self._items:
                    self._ring()  # First, so that little lies between taking an item and returning it.
                    return self._items.popleft() if self._items else None
            self._news.wait()

    def close(self) -> None:
        self._endings.append(None)
        self._ring()

    def _ring(self) -> None:
        self._room.ring()
        self._news.ring()


def _run_segment(interpreter: Interpreter, source: _Queue, sink: _Queue) -> None:
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    while (item := source.get()) is not None:
        if isinstance(item, dict):
            try:
                for details in inputs:
                    interpreter.set_tensor(details["index"], item[details["name"]])
                interpreter.invoke()
                item.update({d["name"]: interpreter.get_tensor(d["index"]) for d in outputs})
            except Exception as error:  # It takes the request's place, and `pop` raises it.
                item = error
        if not sink.put(item):
            break
    sink.close()


class PipelinedModelRunner:
    """A pipeline of allocated interpreters. Each takes its inputs, by name, from those before it."""

    def __init__(self, interpreters: Sequence[Interpreter]) -> None:
        if not interpreters:
            raise ValueError("a pipeline needs at least one interpreter")
        self._interpreters = interpreters
        self._inputs = {details["name"]: details for details in interpreters[0].get_input_details()}
        self._outputs = [details["name"] for details in interpreters[-1].get_output_details()]
        known = set(self._inputs)
        for position, interpreter in enumerate(interpreters):
            if missing := {details["name"] for details in interpreter.get_input_details()} - known:
                raise ValueError(f"no segment before number {position} gives its inputs {sorted(missing)}")
            known.update(details["name"] for details in interpreter.get_output_details())

        bounds = [np.inf, *[_BETWEEN_SEGMENTS] * (len(interpreters) - 1), np.inf]
        self._queues = [_Queue(bound, self) for bound in bounds]
        for segment in zip(interpreters, self._queues, self._queues[1:], strict=False):
            sheltered(
                threading.Thread(target=_run_segment, args=segment, name="atoll-pipeline", daemon=True).start
            )

    def interpreters(self) -> Sequence[Interpreter]:
        return self._interpreters

    def set_input_queue_size(self, size: int) -> None:
        """Make `push` wait while this many requests have not started. There is no bound at first."""
        self._queues[0].set_bound(size)

    def set_output_queue_size(self, size: int) -> None:
        """Hold the pipeline up while this many results have not been popped. There is no bound at first."""
        self._queues[-1].set_bound(size)

    def push(self, input_tensors: Mapping[str, np.ndarray]) -> None:
        """Queue a copy of one request's inputs, by name. An empty dict says that no more will come."""
        if not input_tensors:
            self._queues[0].close()
            return
        if not isinstance(input_tensors, Mapping) or input_tensors.keys() != self._inputs.keys():
            raise ValueError(f"push takes a dict of arrays with the keys {list(self._inputs)}")
        request = {}
        for name, details in self._inputs.items():
            array = input_tensors[name]
            if not isinstance(array, np.ndarray) or array.dtype != details["dtype"]:
                raise ValueError(f"input {name!r} must be an array of {details['dtype'].__name__}")
            request[name] = array.reshape(details["shape"]).copy()
        if not self._queues[0].put(request):
            raise RuntimeError("the pipeline was ended by an empty push")

    def pop(self) -> Tensors | None:
        """Wait for the next request's outputs, by name. None means that the pipeline has ended."""
        item = self._queues[-1].get()
        if isinstance(item, Exception):
            raise RuntimeError(f"a segment failed: {item}") from item
        return None if item is None else {name: item[name] for name in self._outputs}
