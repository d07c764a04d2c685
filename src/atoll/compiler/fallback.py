"""What answers while an accelerator cannot: the same model on the host, or else its twin.

A twin is the model as it was before a vendor's compiler wrapped it in an operator that only one device runs.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from atoll import logs
from atoll.compiler import make_plan
from atoll.compiler.candidates import Candidates
from atoll.compiler.plan import Plan
from atoll.compiler.ports import Port
from atoll.devices import registry
from atoll.devices.protocol import Control, Options
from atoll.errors import InputError, ModelError
from atoll.store.source import Source

VARIABLE = "ATOLL_FALLBACK"


class Fallback(NamedTuple):
    source: Source
    options: Options


def find_fallback(source: Source, plan: Plan, options: Options, control: Control) -> Fallback | None:
    if Candidates(options.devices).taker_of_models():
        return None  # It has the twin too.
    twin = find_twin(source, plan, options, control)
    if twin is None and options.devices is None and plan.subject.runs_on_host:
        return Fallback(source, options._replace(devices=registry.HOST))
    return twin


def find_twin(source: Source, plan: Plan, options: Options, control: Control) -> Fallback | None:
    """The twin that came with the source, or else that `VARIABLE` names. It is compiled and checked."""
    if source.twin is not None:
        return _matched(source.twin, plan, options, control)
    if plan.subject.runs_on_host or not os.environ.get(VARIABLE):
        return None
    candidates = Candidates(options.devices)
    try:
        for device in map(candidates.__getitem__, candidates.names):
            if device.own_operator in plan.subject.operators:
                found = _from_environment(source, plan, device.own_suffix)
                return _matched(found, plan, options, control) if found else None
    except (ModelError, OSError) as error:
        _warn(f"{VARIABLE} is ignored: {error}")
    return None


def _matched(twin: Source, model: Plan, options: Options, control: Control) -> Fallback:
    """The twin, with the options under which it takes and gives just what the model does."""
    # Google's compiler keeps the outputs' names, but not always their order.
    by_name = options.outputs or sorted(_names(model.outputs)) == sorted(_stored(twin)["outputs"])
    options = options._replace(
        devices=registry.HOST,
        input_shapes=options.input_shapes and [list(port.shape) for port in model.inputs],
        outputs=[*_names(model.outputs)] if by_name else None,
        signature=None,
    )
    try:
        plan = make_plan(twin, options, control)
    except (ModelError, InputError) as error:
        raise ModelError(
            f"the fallback must be the model before its accelerator's compiler: {error}"
        ) from None
    problem = _mismatch("input", model.inputs, plan.inputs)
    problem = problem or _mismatch("output", model.outputs, plan.outputs)
    if not problem and _states(plan) != _states(model):  # The state passes from one to the other.
        problem = f"its states are {_states(plan)}, not {_states(model)}"
    if problem:
        raise ModelError(f"the fallback is not this model's twin: {problem}")
    return Fallback(twin, options)


def _from_environment(source: Source, model: Plan, suffix: str) -> Source | None:
    """The twin among the paths that `VARIABLE` names: by its name, else by its tensors' names."""
    from atoll.formats import SUFFIXES

    paths = []
    for entry in filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)):
        names = sorted(os.listdir(entry)) if os.path.isdir(entry) else None
        paths += [entry] if names is None else [os.path.join(entry, n) for n in names if n.endswith(SUFFIXES)]
    paths = [
        path
        for path in dict.fromkeys(map(os.path.abspath, paths))
        if not os.path.splitext(path)[0].endswith(suffix)
    ]
    wanted = os.path.basename(source.path or "").replace(f"{suffix}.", ".")
    for path in paths:
        if os.path.basename(path) == wanted:
            return Source(path, source.cache)
    inputs, outputs = model.inputs, model.outputs
    ours = _names(inputs), [list(port.shape) for port in inputs], sorted(_names(outputs))
    found = {}
    for path in paths:
        try:
            stored = _stored(other := Source(path, source.cache))
        except ModelError as error:
            _warn(f"{VARIABLE} names {path!r}, which is passed over: {error}")
            continue
        if (stored["inputs"], stored["shapes"], sorted(stored["outputs"])) == ours:
            found[other.digest] = other
    if len(found) > 1:  # A wrong twin would give wrong answers, and nobody would notice.
        _warn(f"{VARIABLE} names several models that fit this one, so none is used; name one {wanted!r}")
    return found.popitem()[1] if len(found) == 1 else None


def _warn(message: str) -> None:
    logs.logger("compiler").warning("%s", message)


def _stored(source: Source) -> dict[str, list]:
    def read() -> dict[str, list]:
        graph = source.model()
        return {
            "inputs": [tensor.name for tensor in graph.inputs],
            "shapes": [tensor.shape for tensor in graph.inputs],
            "outputs": [tensor.name for tensor in graph.outputs],
        }

    return source.remember("twin", read)


def _states(plan: Plan) -> list[str]:
    return [f"{value.dtype}{list(value.shape)}" for _, value in plan.states]


def _names(ports: Sequence[Port]) -> list[str]:
    return [port.name for port in ports]


def _mismatch(side: str, ours: Sequence[Port], theirs: Sequence[Port]) -> str | None:
    if len(ours) != len(theirs):
        return f"it has {len(theirs)} {side}s, not {len(ours)}"
    if _names(ours) != _names(theirs) and sorted(_names(ours)) == sorted(_names(theirs)):
        return f"its {side}s are in the order {_names(theirs)}, not {_names(ours)}"
    for number, (our, their) in enumerate(zip(ours, theirs, strict=True)):
        for field in ("shape", "dtype", "scale", "zero_point"):
            if (found := getattr(their, field)) != (needed := getattr(our, field)):
                return f"its {side} {number} has the {field} {found}, not {needed}"
    return None
