"""`devices=["service"]`: a compilation whose one step runs in the service. The net around it is as usual."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from atoll.compiler.compilation import Compilation
from atoll.compiler.executable import Executable, Port, Step
from atoll.compiler.settings import Deadline
from atoll.devices.protocol import Control, Program, Runner
from atoll.runtime.request import Request
from atoll.service import endpoints
from atoll.service.messages import Header, field
from atoll.service.remote import RemoteNet, ServiceSession


class RemoteCompilation(Compilation):
    """A package's signature is verified here. The service is sent the file, and compiles it for itself."""

    def __init__(self, source: object, endpoint: str | None, **settings: Any) -> None:
        settings["devices"] = None
        super().__init__(source, **settings)
        self._named_endpoint = endpoint
        files = [self.source, *([self._twin.source] if self._twin else [])]
        self._session = ServiceSession(endpoints.resolve(endpoint), files)

    def executable(self, input_shapes: object = None, control: Control | None = None) -> Executable:
        settings = {**self._choices, **self._view(self.view, input_shapes)._asdict()}
        del settings["verbosity"]
        net = RemoteNet(self._session, settings, control or Deadline(self.timeout))
        about = net.description
        inputs, outputs = tuple(map(_port, about["inputs"])), tuple(map(_port, about["outputs"]))
        states = tuple(zip([name for name, _, _ in about["states"]], net.initial_state, strict=True))
        reads, slots = len(inputs) + len(states), len(inputs) + len(outputs) + 2 * len(states)
        steps = about["steps"]
        step = Step(
            device="service",
            operators=tuple(name for step in steps for name in step["operators"]),
            origins=tuple(tuple(group) for step in steps for group in step["origins"]),
            reason=f"the service runs it on {', '.join(dict.fromkeys(step['device'] for step in steps))}",
            program=_RemoteProgram(net),
            inputs=tuple(range(reads)),
            outputs=tuple(range(reads, slots)),
            dynamic=any(step["dynamic"] for step in steps),
        )
        nodes = tuple(map(tuple, about["nodes"]))
        return Executable(inputs, outputs, states, (step,), slots, about["from_cache"], nodes=nodes)

    def close(self) -> None:
        self._session.close()
        super().close()

    def __reduce__(self) -> tuple[Callable[[], Compilation], tuple[()]]:
        data, settings = super().__reduce__()[1][:2]
        return partial(RemoteCompilation, data, self._named_endpoint, **settings), ()


def _port(fields: Header) -> Port:
    values = (fields[name] for name in Port._fields)
    port = Port(*(tuple(value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]
    return port._replace(dtype=np.dtype(field(fields, "dtype", str)))


class _RemoteProgram(Program):
    uses_cores = bounded = False

    def __init__(self, net: RemoteNet) -> None:
        self._net = net

    def runner(self) -> Runner:
        return self._run

    def _run(
        self,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray | None] | None,
        control: Control | None,
    ) -> list[np.ndarray]:
        results = self._net.run(inputs, cast(Request, control))
        for position, result in enumerate(results):
            if outputs is None or (place := outputs[position]) is None:
                results[position] = result.copy()
            else:
                place[...] = result
                results[position] = place
        return results

    def close(self) -> None:
        self._net.close()
