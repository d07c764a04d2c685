"""From a trusted plan to programs that are ready to run."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NoReturn

from atoll import logs
from atoll.compiler.candidates import Candidates, failures_of
from atoll.compiler.plan import Plan
from atoll.devices.protocol import Options, Program, Runner
from atoll.errors import DeviceError
from atoll.store.source import Source
from atoll.system.support import obstacle

if TYPE_CHECKING:
    from atoll.graph import Graph

# Of NNAPI's day. No converter writes them any more, so they have no generated code.
OBSOLETE = frozenset(("EMBEDDING_LOOKUP_SPARSE", "HASHTABLE_LOOKUP", "LSH_PROJECTION"))


class ForeignProgram(Program):
    """Stands for code that this processor must not run. The net can still be saved."""

    def __init__(self, target: str) -> None:
        self.target = target

    def runner(self) -> Runner:
        return self.profile

    def profile(self, *_: object) -> NoReturn:
        raise DeviceError(
            obstacle()
            or f"this machine cannot run code for the target {self.target!r}; save the net as a package for "
            f"one that can, or leave `target` out"
        )


def load_steps(plan: Plan, source: Source, options: Options, candidates: Candidates) -> list[Program]:
    graphs: list[Graph] = []

    def graph(number: int) -> Graph:
        from atoll.compiler.steps import graphs_of

        graphs[:] = graphs or graphs_of(plan, source, options, candidates)
        return graphs[number]

    programs: list[Program] = []
    try:
        for number, step in enumerate(plan):
            device = candidates[name := candidates.like(step.candidate) or step.candidate]
            with failures_of(name):
                if device.runs(step.artifact):
                    programs.append(device.load(step.artifact, options, partial(graph, number)))
                else:
                    programs.append(ForeignProgram(plan.subject.target))
    except BaseException:
        for program in programs:
            program.close()
        raise
    return programs


def note_slow_steps(plan: Plan, options: Options) -> bool:
    """Nothing is silently slow. Whoever names the devices, or writes an operator, has made a choice."""
    steps = [step for step in plan if step.device == "reference" and "AWAITS_SHAPES" not in step.operators]
    found = {operator for step in steps for operator in step.operators}
    if not found or options.devices is not None:
        return False
    from atoll.compiler.steps import has_users_operator

    if obsolete := " or ".join(sorted(found & OBSOLETE)):
        message = (
            f"{obsolete} is obsolete and runs in NumPy, which is slow; convert the model again without it"
        )
    elif has_users_operator(plan):
        return False
    else:
        message = f"part of this model runs in NumPy, which is slow: {steps[0]}"
    logs.logger("compiler").warning("%s", message)
    return True
