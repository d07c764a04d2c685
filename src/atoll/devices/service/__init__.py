"""The `service` device: the whole model runs in `atoll serve`. The net around it is as usual.

`remote` is the client's side of the protocol. `messages`, `wire` and `endpoints` serve the other side too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from atoll.devices.protocol import NEVER, Artifact, Control, Device, ModelFile, Options, Program, Runner
from atoll.devices.service import endpoints, messages
from atoll.devices.service.remote import RemoteNet, ServiceSession

if TYPE_CHECKING:
    from atoll.graph import Graph


class ServiceDevice(Device):
    """A package's signature is verified by the client. The service compiles the file for itself."""

    name = "service"
    takes_models = True

    def __init__(self, endpoint: str = "") -> None:
        self._endpoint = endpoints.resolve(endpoint or None)
        self._opened: dict[str, RemoteNet] = {}  # From `plan` until `load`.

    def plan(self, model: ModelFile, twin: ModelFile | None, options: Options, control: Control) -> Artifact:
        settings = {name: getattr(options, name) for name in messages.CLIENT_SETTINGS}
        settings["threads"] = None if options.automatic_threads else options.threads
        settings["loop_timeout"] = None if math.isinf(options.loop_timeout) else options.loop_timeout
        net = RemoteNet(ServiceSession(self._endpoint, [model, twin] if twin else [model]), settings, control)
        self._opened[net.description["net"]] = net
        return Artifact(net.description["plan"], net.sections)

    def load(self, artifact: Artifact, options: Options, graph: Callable[[], Graph]) -> Program:
        return RemoteProgram(self._opened.pop(artifact.description["net"]))


class RemoteProgram(Program):
    uses_cores = bounded = False

    def __init__(self, net: RemoteNet) -> None:
        self.net, self.pads_itself = net, net.description["opens"]

    def runner(self) -> Runner:
        return self._run

    def _run(
        self,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray | None] | None,
        control: Control | None,
    ) -> list[np.ndarray]:
        results = self.net.run(inputs, control or Control(attend_at=NEVER))
        for position, result in enumerate(results):
            if outputs is None or (place := outputs[position]) is None:
                results[position] = result.copy()
            else:
                place[...] = result
                results[position] = place
        return results

    def close(self) -> None:
        self.net.close()
