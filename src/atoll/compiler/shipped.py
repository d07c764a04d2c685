"""Which of a package's plans to run, or else why none of them will do."""

from __future__ import annotations

from atoll.compiler.candidates import Candidates, failures_of
from atoll.compiler.plan import LAYOUT, Plan
from atoll.devices.protocol import Options
from atoll.store.source import Source
from atoll.system.support import obstacle

_OTHER_RELEASE = "it was made by a release of atoll with another interface to generated code; make it again"


def shipped_plan(source: Source, options: Options, candidates: Candidates) -> Plan | str | None:
    """The first plan that suits, or the reason that none does, or None if the model came with no code."""
    if (source.shipped or source.withheld) and (name := candidates.taker_of_models()):
        return f"{name!r} compiles the model for itself"
    if not source.shipped:
        return source.withheld
    reasons = []
    for shipped in source.shipped:
        if shipped.description.get("layout") != LAYOUT:
            return _OTHER_RELEASE
        plan = Plan.restored(shipped)
        if not (reason := _misfit(plan, options) or _hindrance(plan, candidates)):
            return plan
        reasons.append(reason)
    return "; ".join(dict.fromkeys(reasons))


def _misfit(plan: Plan, options: Options) -> str | None:
    """How a plan differs from what the caller asks for. It suits any number of threads."""
    saved, shapes = plan.subject, [list(port.shape) for port in plan.inputs]
    if options.signature not in (saved.signature, saved.entry):
        return "it is for another signature"
    if options.input_shapes not in (saved.input_shapes, shapes):
        return f"it is for the input shapes {shapes}"
    if (options.room and (options.room.free or options.room.data)) or (plan.bounds and not options.bounded):
        return "it has no room for these sizes"
    if options.outputs != saved.outputs:
        return "it is for other outputs"
    if options.target not in (None, saved.target):
        return f"it is not for {options.target}"
    return None


def _hindrance(plan: Plan, candidates: Candidates) -> str | None:
    """Why the candidates cannot run a plan, which may come from another machine or another release."""
    for step in plan:
        if (name := candidates.like(step.candidate)) is None:
            return f"it needs the device {step.candidate!r}"
        with failures_of(name):
            if candidates[name].interface != step.interface:
                return _OTHER_RELEASE
            if not candidates[name].runs(step.artifact):
                return obstacle() or f"this machine's {name} cannot run its code for {plan.subject.target}"
    return None
