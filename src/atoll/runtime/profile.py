"""Where a net's time goes, counted for each of the model's own nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from atoll.compiler.plan import Plan, Step
from atoll.devices.protocol import Buffer, Program, Runner, Timing
from atoll.logs import printable
from atoll.runtime.arrays import Inputs, Out
from atoll.runtime.instance import Instance, Relay
from atoll.runtime.request import Request
from atoll.runtime.stages import Arrays, Stage, UnitStage

# A kernel's time goes to the heaviest kind of node in it, since what is fused into that costs little.
_WEIGHTS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"), 1),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), -1),
}


Timed = tuple[list[np.ndarray], list[Timing]]


class KernelTime(NamedTuple):
    """The smallest piece of work that a device times."""

    label: str
    device: str
    origins: tuple[int, ...]  # The model's nodes that it computes.
    executions: int
    seconds: float  # Of all its executions.


class NodeTime(NamedTuple):
    """One of the model's nodes. If compiling removed it, it has no device and no executions."""

    node: int  # Its position in the model.
    operator: str
    name: str  # Of its first output.
    device: str | None
    executions: int
    seconds: float  # Of all its executions.
    fused_with: tuple[int, ...]


class Profile(tuple[NodeTime, ...]):
    """A counter for each node, in the model's order."""

    runs: int
    kernels: tuple[KernelTime, ...]  # As they were measured, in the order in which they run.

    @property
    def seconds(self) -> float:
        """The time of one run."""
        return sum(kernel.seconds for kernel in self.kernels) / self.runs

    def __repr__(self) -> str:
        lines = [" node  operator                 device      runs  ms a run  share  name"]
        whole = self.seconds or 1
        for counter in self:
            seconds = counter.seconds / self.runs
            fused = f" (fused with {len(counter.fused_with)} more)" if counter.fused_with else ""
            line = (
                f"{counter.node:>5}  {counter.operator:<24} {counter.device or '-':<10} "
                f"{counter.executions:>5} {seconds * 1e3:>9.4f} {seconds / whole:>6.1%}  "
                f"{counter.name}{fused}"
            )
            lines.append(printable(line))
        return "\n".join([*lines, f"{self.seconds * 1e3:.4f} ms a run"])


def measure(runs: int, instance: Instance, inputs: Inputs, out: Out, request: Request) -> Profile:
    """Profile from the initial state, after one run that warms the caches and is not counted."""
    plan = instance.plan
    totals: dict[tuple[int, int, str], KernelTime] = {}

    def timed(number: int, step: Step) -> Runner:
        run = _profiler(step, instance.programs[number], instance.stages[number], request)

        def runner(arrays: Arrays, *_: object) -> list[np.ndarray]:
            request.check()
            results, timings = run(arrays)
            for position, (label, origins, seconds) in enumerate(timings):
                key = (number, position, label)
                old = totals.get(key) or KernelTime(label, step.device, tuple(dict.fromkeys(origins)), 0, 0.0)
                totals[key] = old._replace(executions=old.executions + 1, seconds=old.seconds + seconds)
            return results

        return runner

    runners = [timed(number, step) for number, step in enumerate(plan)]
    relay = instance.adapted(Relay(plan, runners, (64, 1), False))
    arguments = [array.numpy() if isinstance(array, Buffer) else array for array in inputs]
    arguments += [np.array(value, order="C") for _, value in plan.states]
    relay(arguments, None, request)
    totals.clear()
    for _ in range(runs):
        relay(arguments, None, request)

    profile = Profile(_counters(plan, list(totals.values()), runs))
    profile.runs, profile.kernels = runs, tuple(totals.values())
    return profile


def _counters(plan: Plan, kernels: list[KernelTime], runs: int) -> list[NodeTime]:
    weights = {node: _WEIGHTS.get(operator, 0) for node, (operator, _) in enumerate(plan.subject.nodes)}
    by_node: dict[int, list[KernelTime]] = defaultdict(list)
    seconds: dict[int, float] = defaultdict(float)
    for kernel in kernels:
        most = max((weights.get(origin, 0) for origin in kernel.origins), default=0)
        heaviest = [origin for origin in kernel.origins if weights.get(origin, 0) == most]
        for origin in kernel.origins:
            by_node[origin].append(kernel)
        for origin in heaviest:
            seconds[origin] += kernel.seconds / len(heaviest)
    # A node that a device runs for free, such as a reshape, has no kernel but has still been executed.
    placed = {origin: step.device for step in plan for group in step.origins for origin in group}
    return [
        NodeTime(
            node,
            operator,
            name,
            by_node[node][0].device if by_node[node] else placed.get(node),
            max((kernel.executions for kernel in by_node[node]), default=runs if node in placed else 0),
            seconds[node],
            tuple(sorted({origin for kernel in by_node[node] for origin in kernel.origins} - {node})),
        )
        for node, (operator, name) in enumerate(plan.subject.nodes)
    ]


def _profiler(step: Step, program: Program, stage: Stage, request: Request) -> Callable[[Arrays], Timed]:
    def whole(run: Runner, arrays: Arrays) -> Timed:
        start, waited = perf_counter(), request.waited
        results = run(arrays, None, request)
        seconds = perf_counter() - start - (request.waited - waited) / 1e9
        return results, [Timing(step.device, tuple(o for group in step.origins for o in group), seconds)]

    if isinstance(stage, UnitStage):
        return partial(whole, stage.run)
    if type(program).profile is Program.profile:
        return partial(whole, program.runner())
    return program.profile
