"""The segments of a split model, run one after another so that each can have a device of its own."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from atoll.compiler.ports import Port
from atoll.errors import InputError, ModelError
from atoll.runtime.arrays import checked, ordered, whole_number
from atoll.runtime.compile import AnyModel, compile
from atoll.runtime.net import Net
from atoll.runtime.queue import Queue
from atoll.runtime.request import Priority, Request
from atoll.runtime.ticket import Ticket, futures_of, held


class Pipeline:
    """Segments joined by the names of their tensors. Submitted requests overlap, one in each segment.

    A segment is a `Net`, or a source to compile with `options`. With several Corals and no `devices`,
    segment k is kept on Coral k, counting round. The pipeline's inputs are the tensors that no earlier
    segment makes, and its outputs those that no later one reads.
    """

    def __init__(self, segments: Sequence[Net | AnyModel], *, max_queued: int = 64, **options: Any) -> None:
        if not isinstance(segments, list | tuple) or not segments:
            raise InputError("a pipeline needs a list of one or more segments")
        self.segments = tuple(
            source if isinstance(source, Net) else _compile(source, position, options)
            for position, source in enumerate(segments)
        )
        self._own = [net for net, source in zip(self.segments, segments, strict=True) if net is not source]
        known: dict[str, Port] = {}
        inputs: list[Port] = []
        unread: dict[str, Port] = {}
        for position, net in enumerate(self.segments):
            for port in net.inputs:
                if port.name not in known:
                    inputs.append(port)
                _check_joint(known.setdefault(port.name, port), port, position)
                unread.pop(port.name, None)
            for port in net.outputs:
                known[port.name] = unread[port.name] = port
        self.inputs, self.outputs = tuple(inputs), tuple(unread.values())
        stateful = any(net._seat.initial for net in self.segments)
        slots = 1 if stateful else len(self.segments) + 1
        self._queue = Queue(whole_number("max_queued", max_queued, 1), lambda: slots, stateful)

    def run(
        self, *inputs: object, priority: Priority | None = None, timeout: float | None = None
    ) -> list[np.ndarray]:
        """As `Net.run`."""
        request = self.segments[0]._request(priority, timeout)
        return self._serve(ordered(self.inputs, inputs), request)

    def submit(
        self,
        *inputs: object,
        priority: Priority | None = None,
        timeout: float | None = None,
        after: Future | Iterable[Future] | None = None,
        replace: Hashable = False,
        block: bool = True,
        copy: bool = True,
    ) -> Ticket:
        """As `Net.submit`."""
        request = self.segments[0]._request(priority, timeout)
        futures = futures_of(after)
        given = ordered(self.inputs, inputs)
        arrays = checked(self.inputs, given)
        ticket = Ticket(request, partial(self._serve, held(given, arrays, futures, copy)))
        return self._queue.add(ticket, futures, replace, block)

    def _serve(self, inputs: Sequence[object], request: Request) -> list[np.ndarray]:
        values: dict = {port.name: array for port, array in zip(self.inputs, inputs, strict=True)}
        for net in self.segments:
            arrays, _ = net._check([values[port.name] for port in net.inputs], None)
            # Only the last segment decides how the request ends, or one with state, which cannot be undone.
            request.rhythm, request.final = net._rhythm, bool(net._seat.initial)
            results = net._serve(net._seat, arrays, None, request)
            values.update(zip((port.name for port in net.outputs), results, strict=True))
        request.final = True
        request.commit()
        return [values[port.name] for port in self.outputs]

    def close(self) -> None:
        """Cancel its requests, and close the segments that it compiled."""
        self._queue.close()
        for net in self._own:
            net.close()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _compile(source: AnyModel, position: int, options: dict[str, Any]) -> Net:
    from atoll.devices.manager import devices_of_segment

    if "devices" not in options:
        options = {**options, "devices": devices_of_segment(position)}
    return compile(source, **options)


def _check_joint(made: Port, read: Port, position: int) -> None:
    free = made.dynamic or -1 in (read.signature or ())
    kinds = [(port.dtype, port.scale, port.zero_point, free or port.shape) for port in (made, read)]
    if kinds[0] != kinds[1]:
        raise ModelError(
            f"segment {position} reads {read!r}, but an earlier one has {made!r}; "
            "pass the segments of one model, in order"
        )
