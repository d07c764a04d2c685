"""A model and options give a plan. It comes from a signed package, else the cache, else the devices."""

from __future__ import annotations

from atoll import logs
from atoll.compiler.candidates import Candidates, DeviceFailure, failures_of
from atoll.compiler.loading import load_steps
from atoll.compiler.plan import LAYOUT, Plan
from atoll.devices.protocol import Control, Options, Program
from atoll.store.source import Source
from atoll.system.processor import resolve_target


def make_plan(source: Source, options: Options, control: Control) -> Plan:
    """None of its code is loaded, so any target will do."""
    candidates = Candidates(options.devices)
    return candidates.without_failures(
        lambda: _earlier(source, options, candidates) or _new(source, options, candidates, control)
    )


def load_plan(source: Source, options: Options, control: Control) -> tuple[Plan, list[Program]]:
    """As `make_plan`, with a program for each step that is ready to run."""

    def load() -> tuple[Plan, list[Program]]:
        if (plan := _earlier(source, options, candidates)) is not None:
            try:
                return plan, load_steps(plan, source, options, candidates)
            except DeviceFailure:
                pass  # The plan may be stale. If the fault is the device's, it will show again.
        plan = _new(source, options, candidates, control)
        return plan, load_steps(plan, source, options, candidates)

    candidates = Candidates(options.devices)
    return candidates.without_failures(load)


def _earlier(source: Source, options: Options, candidates: Candidates) -> Plan | None:
    if candidates.taker_of_models():
        return None
    for shipped in source.shipped:
        if shipped.description.get("layout") == LAYOUT:
            plan = Plan.restored(shipped)
            if _serves(plan, options) and _runs_here(plan, candidates):
                return plan
    key = _key(source, options, candidates)
    if key is None or options.verbosity >= logs.DUMPS or (kept := source.recall(key)) is None:
        return None
    source.settle()
    return Plan.restored(kept)


def _new(source: Source, options: Options, candidates: Candidates, control: Control) -> Plan:
    import gc

    if name := candidates.taker_of_models():
        with failures_of(name):
            plan = Plan.restored(made := candidates[name].plan(source, source.twin, options, control))
        plan.from_cache = made.description["from_cache"]
        return plan

    from atoll.compiler.steps import compile_steps, has_users_operator

    plan = compile_steps(source, options, candidates, control)
    if not has_users_operator(plan) and (key := _key(source, options, candidates)):
        source.keep(key, plan.artifact())
        if (kept := source.recall(key)) is not None:  # The cache's pages are shared with other processes.
            plan = Plan.restored(kept)
            plan.from_cache = False
    if source.nbytes >= 1 << 20:
        gc.collect()  # Compiling leaves cycles that hold the model and copies of its weights.
    return plan


def _key(source: Source, options: Options, candidates: Candidates) -> object:
    devices = candidates.key(options) if source.cache.shelf.keeps else None
    idle = {"verbosity": 0, "signer": None, "devices": None, "timeout": 0}
    return devices and [
        "plan",
        devices,
        options._asdict() | idle | {"target": resolve_target(options.target)},
    ]


def _serves(plan: Plan, options: Options) -> bool:
    """Whether a plan from a package is what the caller asks for. It suits any number of threads."""
    saved = plan.subject
    return (
        options.input_shapes in (saved.input_shapes, [list(port.shape) for port in plan.inputs])
        and options.outputs == saved.outputs
        and options.signature in (saved.signature, saved.entry)
        and options.target in (None, saved.target)
    )


def _runs_here(plan: Plan, candidates: Candidates) -> bool:
    """Whether the candidates can run a plan that may come from another machine, or another release."""
    for step in plan:
        if (name := candidates.like(step.candidate)) is None:
            return False
        with failures_of(name):
            if candidates[name].interface != step.interface or not candidates[name].runs(step.artifact):
                return False
    return True
