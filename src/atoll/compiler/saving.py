"""Compiling a model for some targets, into a package."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import IO, TYPE_CHECKING

from atoll.compiler import make_plan
from atoll.compiler.candidates import Candidates
from atoll.compiler.fallback import find_twin
from atoll.compiler.options import as_list
from atoll.compiler.plan import Plan
from atoll.devices.protocol import Deadline, Options
from atoll.devices.registry import SETTLED
from atoll.formats import format_of
from atoll.store import package
from atoll.store.outline import outline_of
from atoll.store.source import FACTS, Source
from atoll.system.processor import NEEDS, TARGET_NAMES, resolve_target

if TYPE_CHECKING:
    from atoll.keys import Key

# The work is cut as for a usual machine of the target, not for the one that builds. More cores share it too.
_USUAL_CORES = {"x86_64": 8, "aarch64": 4}


def save_package(
    source: Source,
    options: Options,
    file: str | os.PathLike[str] | IO[bytes],
    private_key: Key | None = None,
    targets: Iterable[str] | None = None,
    files: Mapping[str, memoryview] | None = None,
) -> None:
    """`files` go into the package beside those that the model names."""
    wanted = {
        resolve_target(None if name is None else str(name)) for name in as_list(targets or [options.target])
    }
    control = Deadline(options.timeout)
    if Candidates(options.devices).taker_of_models():
        options = options._replace(devices=None)  # Its plans stay with it.

    def compiled(model: Source, chosen: Options) -> tuple[package.Package, Plan]:
        # The first plan that a machine can run is the one that it uses, so the best come first.
        each = [_for_target(chosen, name) for name in (*TARGET_NAMES, "") if name in wanted]
        plans = [make_plan(model, one, control) for one in each]
        if plans[0].bounds:  # A size past its capacity is compiled again, which the next machine may not do.
            each = [one._replace(bounded=False, room=None) for one in each]
            plans = [plan for plan in plans if all(step.device != "reference" for step in plan)]
            plans += [make_plan(model, one, control) for one in each]
        if chosen.devices is None and any(step.device not in SETTLED for step in plans[0]):
            # This machine has an accelerator that nobody asked for, and that the next may lack.
            plans += [make_plan(model, one._replace(devices=SETTLED), control) for one in each]
        choices = {name: getattr(chosen, name) for name in package.CHOICES}
        return model.contents()._replace(choices=choices, plans=tuple(map(Plan.artifact, plans))), plans[0]

    whole, plan = compiled(source, options)
    if (twin := find_twin(source, plan, options, control)) is not None:
        whole = whole._replace(fallback=compiled(*twin)[0])
    package.write(
        whole._replace(files={**whole.files, **(files or {}), **_facts(source, whole)}), file, private_key
    )


def _facts(source: Source, whole: package.Package) -> dict[str, memoryview]:
    """What callers have learnt from an ONNX file, for the small wheel, which cannot read one."""
    if not isinstance(whole.model, memoryview) or format_of(bytes(whole.model[:8])) != "onnx":
        return {}
    outline_of(source)
    return {FACTS: memoryview(json.dumps(source.facts, sort_keys=True).encode())}


def _for_target(options: Options, target: str) -> Options:
    if target and options.automatic_threads:
        options = options._replace(threads=_USUAL_CORES[NEEDS[target][0]])
    return options._replace(target=target or None)
