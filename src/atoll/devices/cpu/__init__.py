"""The `cpu` device, which writes machine code for one model and one processor.

It has two halves. `generating` needs LLVM, and is imported only to compile. `running` does not, and its
`interface` says all that the two agree on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from atoll.devices.cpu.running import interface
from atoll.devices.cpu.running.program import CpuProgram
from atoll.devices.protocol import NEVER, Artifact, Control, Cost, Device, Options, Program
from atoll.errors import DeviceError
from atoll.system.processor import TARGET_NAMES, resolve_target, targets_here
from atoll.system.support import obstacle

if TYPE_CHECKING:
    from atoll.graph import Graph, Node

__all__ = ["TARGET_NAMES", "CpuDevice", "targets_here"]

_WATTS = 2.0
_SECONDS_PER_OPERATION = 5e-11


class CpuDevice(Device):
    name = "cpu"
    on_host = skips_padding = True
    interface = interface.VERSION
    overhead = Cost(1e-6, 1e-6 * _WATTS)

    def refusal(self, node: Node) -> str | None:
        from atoll.devices.cpu.generating.lowering import refusal

        return refusal(node)

    def cost(self, node: Node) -> Cost:
        from atoll.operators import work

        seconds = work(node) * _SECONDS_PER_OPERATION
        return Cost(seconds, seconds * _WATTS)

    def fingerprint(self, options: Options) -> str:
        return resolve_target(options.target)

    def compile(self, graph: Graph, options: Options, control: Control | None = None) -> Artifact:
        from atoll.devices.cpu.generating.generator import generate

        target = resolve_target(options.target)
        if not target:
            raise DeviceError(
                f"{obstacle() or 'the cpu device needs an x86-64 or 64-bit Arm processor'}; "
                "devices=['reference'] runs a model in NumPy, about a hundred times slower"
            )
        return generate(graph, target, options, control or Control(attend_at=NEVER))

    def runs(self, artifact: Artifact) -> bool:
        return artifact.description["target"] in targets_here()

    def load(self, artifact: Artifact, options: Options, graph: Callable[[], Graph]) -> Program:
        if not self.runs(artifact):
            target = artifact.description["target"]
            raise DeviceError(
                obstacle()
                or f"this machine cannot run code for {target}; it runs {', '.join(targets_here())}"
            )
        return CpuProgram(artifact, options)
