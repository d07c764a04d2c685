"""A model and options give a plan. It comes from a signed package, else the cache, else the devices."""

from __future__ import annotations

from atoll import logs
from atoll.compiler.candidates import Candidates, DeviceFailure, failures_of
from atoll.compiler.loading import load_steps
from atoll.compiler.plan import Plan
from atoll.devices.protocol import Control, Options, Program
from atoll.store.source import Source
from atoll.system.processor import resolve_target


def make_plan(source: Source, options: Options, control: Control) -> Plan:
    """None of its code is loaded, so any target will do."""

    def make() -> Plan:
        if isinstance(plan := _shipped(source, options, candidates), Plan):
            return plan
        return _cached(source, options, candidates) or _new(source, options, candidates, control)

    candidates = Candidates(options.devices)
    return candidates.without_failures(make)


def load_plan(source: Source, options: Options, control: Control) -> tuple[Plan, list[Program]]:
    """As `make_plan`, with a program for each step that is ready to run."""

    def load() -> tuple[Plan, list[Program]]:
        if isinstance(shipped := _shipped(source, options, candidates), Plan):
            try:
                return shipped, load_steps(shipped, source, options, candidates)
            except DeviceFailure as failure:
                shipped = f"the device {failure.name!r} could not load it ({failure.error})"
        if shipped:
            _give_notice(source, shipped)
        if (plan := _cached(source, options, candidates)) is not None:
            try:
                return plan, load_steps(plan, source, options, candidates)
            except DeviceFailure:
                pass  # The plan may be stale. If the fault is the device's, it will show again.
        plan = _new(source, options, candidates, control)
        return plan, load_steps(plan, source, options, candidates)

    candidates = Candidates(options.devices)
    return candidates.without_failures(load)


def _shipped(source: Source, options: Options, candidates: Candidates) -> Plan | str | None:
    if not source.is_package:
        return None
    from atoll.compiler.shipped import shipped_plan

    return shipped_plan(source, options, candidates)


def _give_notice(source: Source, reason: str) -> None:
    """Once for each time that the package is opened, however many shapes it then meets."""
    if source.notice is None:
        source.notice = reason
        name = "the package" if source.path is None else logs.printable(str(source.path))
        logs.logger("compiler").warning("the code in %s is not used: %s", name, reason)


def _cached(source: Source, options: Options, candidates: Candidates) -> Plan | None:
    if candidates.taker_of_models():
        return None
    key = _key(source, options, candidates)
    if key is None or options.verbosity >= logs.DUMPS or (kept := source.recall(key)) is None:
        return None
    source.settle()
    return Plan.restored(kept)


def _new(source: Source, options: Options, candidates: Candidates, control: Control) -> Plan:
    if name := candidates.taker_of_models():
        with failures_of(name):
            plan = Plan.restored(made := candidates[name].plan(source, source.twin, options, control))
        plan.from_cache = made.description["from_cache"]
        return plan

    from atoll.system.collector import collecting_seldom

    # Compiling leaves cycles that hold the model and copies of its weights.
    with collecting_seldom(afterwards=source.nbytes >= 1 << 20):
        from atoll.compiler.steps import compile_steps, has_users_operator

        plan = compile_steps(source, options, candidates, control)
        if not has_users_operator(plan) and (key := _key(source, options, candidates)):
            source.keep(key, plan.artifact())
            if (kept := source.recall(key, lean=True)) is not None:  # Other processes share its pages.
                plan = Plan.restored(kept)
                plan.from_cache = False
    return plan


def _key(source: Source, options: Options, candidates: Candidates) -> object:
    devices = candidates.key(options) if source.cache.shelf.keeps else None
    idle = {"verbosity": 0, "signer": None, "devices": None, "timeout": 0}
    return devices and [
        "plan",
        devices,
        options._asdict() | idle | {"target": resolve_target(options.target)},
    ]
