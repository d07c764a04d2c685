"""What compiling gives: which device runs each part of a model, why, and what that device made of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from atoll.compiler.ports import Port
from atoll.devices.protocol import Artifact, Shapes
from atoll.logs import printable
from atoll.records import Record

if TYPE_CHECKING:
    from atoll.sizing import Bounds

# A package's plans are used only if this was the same when it was saved. It is that of `Plan.artifact`.
LAYOUT = 1
NOTHING = Artifact({}, {})


class Step(Record):
    """The part of a model that one device runs in one go."""

    device: str
    operators: tuple[str, ...]  # One for each node, in order.
    reason: str
    origins: tuple[tuple[int, ...], ...]  # For each node, the model's own nodes that it stands for.
    dynamic: bool  # The size of one of its outputs is unknown until the run.
    inputs: tuple[int, ...]  # The slots that it reads.
    outputs: tuple[int, ...]  # The slots that it fills.
    positions: tuple[int, ...] = ()  # Of its nodes in the specialised graph.
    candidate: str = ""  # The name by which its device was asked for, such as "edgetpu:usb:0".
    interface: int = 1  # As `Device.interface`.
    artifact: Artifact = NOTHING

    def __str__(self) -> str:
        counts = Counter(self.operators).items()
        operators = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts)
        return printable(f"{self.device}: {operators or 'no operators'} ({self.reason})")


class Subject(Record):
    """What a plan was made of, and for what."""

    nodes: Sequence[Sequence[str]] = ()  # The operator and first output's name of each that `origins` count.
    operators: Sequence[str] = ()  # All that the model has.
    target: str = ""
    input_shapes: Shapes | None = None  # These three are the options.
    outputs: list[str | int] | None = None
    signature: str | None = None
    entry: str | None = None  # The signature that was compiled, also if none was asked for.
    runs_on_host: bool = True  # Whether it could do without its accelerators.
    copier: int = 0  # The step that copies the outputs which no node writes.


class Plan(tuple[Step, ...]):
    """Steps that run in order and pass arrays through numbered slots, each filled once.

    The first slots are the inputs and then the states. The next are the outputs and then the states after the
    run. The rest pass between steps. A lone step reads and fills all of the first two kinds, in order.
    With `bounds`, the live sizes come between the inputs and the states, and a report after the outputs.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[tuple[str, np.ndarray], ...]  # Names and read-only initial values.
    subject: Subject
    bounds: Bounds | None = None
    from_cache = False

    @classmethod
    def of(
        cls,
        steps: Iterable[Step],
        inputs: Iterable[Port],
        outputs: Iterable[Port],
        states: Iterable[tuple[str, np.ndarray]],
        subject: Subject,
    ) -> Plan:
        plan = cls(steps)
        plan.inputs, plan.outputs, plan.states, plan.subject = (
            tuple(inputs),
            tuple(outputs),
            tuple(states),
            subject,
        )
        return plan

    @property
    def dynamic(self) -> bool:
        """Whether it has tensors whose size is unknown until the run."""
        return any(step.dynamic for step in self) or any(port.dynamic for port in self.outputs)

    @property
    def open(self) -> bool:
        """Whether it serves more than one set of input shapes."""
        return bool(self.bounds and self.bounds.free)

    @property
    def input_slots(self) -> range:
        return range(len(self.inputs) + bool(self.bounds) + len(self.states))

    @property
    def output_slots(self) -> range:
        first = len(self.input_slots)
        return range(first, first + len(self.outputs) + bool(self.bounds) + len(self.states))

    def outline(self) -> Plan:
        """The same without code, weights or states, so that keeping it keeps no file mapped."""
        steps = (step._replace(artifact=NOTHING) for step in self)
        return Plan.of(steps, self.inputs, self.outputs, (), self.subject)

    def artifact(self) -> Artifact:
        """The form that the cache and packages keep."""
        sections = {f"state/{number}": value for number, (_, value) in enumerate(self.states)}
        for number, step in enumerate(self):
            sections |= {f"{number}/{name}": data for name, data in step.artifact.sections.items()}
        inputs, outputs = (
            [port._replace(roles=())._asdict() | {"dtype": port.dtype.str} for port in side]
            for side in (self.inputs, self.outputs)
        )
        description = {
            "layout": LAYOUT,
            "target": self.subject.target,
            "subject": self.subject._asdict(),
            "bounds": self.bounds,
            "inputs": inputs,
            "outputs": outputs,
            "states": [(name, value.dtype.str, value.shape) for name, value in self.states],
            "steps": [step._asdict() | {"artifact": step.artifact.description} for step in self],
        }
        return Artifact(description, sections)

    @classmethod
    def restored(cls, artifact: Artifact) -> Plan:
        """From a trusted artifact of today's layout, whose sections are bytes."""
        description = artifact.description
        parts: dict[str, dict[str, np.ndarray]] = {}
        for key, data in artifact.sections.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = data
        steps = []
        for number, fields in enumerate(description["steps"]):
            own = Artifact(fields["artifact"], parts.get(str(number), {}))
            steps.append(
                Step(**_frozen(fields))._replace(origins=tuple(map(tuple, fields["origins"])), artifact=own)
            )
        inputs, outputs = (
            [Port(**_frozen(fields) | {"dtype": np.dtype(fields["dtype"])}) for fields in description[side]]
            for side in ("inputs", "outputs")
        )
        states = [
            (name, parts["state"][str(number)].view(dtype).reshape(shape))
            for number, (name, dtype, shape) in enumerate(description["states"])
        ]
        plan = cls.of(steps, inputs, outputs, states, Subject(**description["subject"]))
        if bounds := description.get("bounds"):
            from atoll.sizing import Bounds

            plan.bounds = Bounds(*bounds)
        plan.from_cache = True
        return plan

    def __repr__(self) -> str:
        lines = [f"{number}. {step}" for number, step in enumerate(self)]
        if self.dynamic:
            lines.append("Some tensors have an unknown size until the run.")
        return "\n".join(lines)


def _frozen(fields: dict) -> dict:
    return {name: tuple(value) if type(value) is list else value for name, value in fields.items()}
