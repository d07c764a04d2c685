"""`atoll bench` and `atoll profile`."""

import json
from pathlib import Path
from time import perf_counter, process_time
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from atoll.cli.options import (
    DEMO,
    DeviceOptions,
    InputOptions,
    ModelOptions,
    ModelPath,
    OneInput,
    finite,
    grouped,
)
from atoll.cli.terminal import duration, note, plural, say, table
from atoll.errors import InputError

if TYPE_CHECKING:
    from atoll.runtime.profile import KernelTime, Profile

_WARM_UP = 3
_LEAST_RUNS = 5


@grouped
def bench(
    path: Annotated[
        Path | None, Argument(metavar="MODEL", help="A model or a package. Default: the bundled model.")
    ] = None,
    sample: OneInput = None,
    *,
    seconds: Annotated[float, Option(min=0, callback=finite, help="How long to keep running.")] = 2.0,
    runs: Annotated[int | None, Option(min=1, metavar="N", help="Run this many times instead.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    reading: InputOptions,
    choice: ModelOptions,
    where: DeviceOptions,
) -> None:
    """Time whole calls from Python, inputs in and outputs out."""
    from array import array

    import numpy as np

    from atoll.cli.inputs.feeder import Feeder
    from atoll.cli.model import OpenedModel
    from atoll.system import processor

    model = OpenedModel(path or DEMO / "model.tflite", choice.keywords(), where.keywords())
    with model.net as net:
        arrays, times = Feeder(model, reading).one(sample), array("d")
        for _ in range(_WARM_UP):
            net.run(*arrays)
        used, ended = process_time(), perf_counter()
        deadline = ended + seconds
        while len(times) < (runs or _LEAST_RUNS) or (not runs and ended < deadline):
            started = perf_counter()
            net.run(*arrays)
            ended = perf_counter()
            times.append(ended - started)
        used = (process_time() - used) / len(times)
    spread = dict(zip(("least", "median", "p90", "p99"), np.percentile(times, [0, 50, 90, 99]), strict=True))
    threads = where.threads or processor.usable_cores()
    if as_json:
        figures = {**spread, "processor_time": used, "compile": model.seconds}
        record = {"model": str(model.path), "processor": processor.processor_name(), "devices": model.devices}
        counts = {"threads": threads, "runs": len(times), "from_cache": net.from_cache}
        print(json.dumps(record | counts | {f"{key}_ms": round(s * 1e3, 5) for key, s in figures.items()}))
        return
    say(f"{model.path} on {model.devices}, up to {plural(threads, 'thread')}, {processor.processor_name()}")
    say(f"{'loaded' if net.from_cache else 'compiled'} in {duration(model.seconds)}")
    say("  ".join(f"{name} {duration(value)}" for name, value in spread.items()))
    say(
        f"{len(times) / sum(times):,.1f} runs a second, {duration(used)} of processor time each "
        f"({plural(len(times), 'run')} on {sample or 'random inputs'})"
    )


@grouped
def profile(
    path: ModelPath,
    sample: OneInput = None,
    *,
    runs: Annotated[int, Option(min=1, metavar="N", help="How many runs to average.")] = 20,
    top: Annotated[int, Option(min=1, metavar="N", help="How many kernels to show.")] = 15,
    trace: Annotated[
        Path | None,
        Option("--trace", "-o", metavar="FILE.json", help="Write a trace that Perfetto opens."),
    ] = None,
    reading: InputOptions,
    choice: ModelOptions,
    where: DeviceOptions,
) -> None:
    """Show the costliest nodes, and write a trace."""
    from atoll.cli.inputs.feeder import Feeder
    from atoll.cli.inputs.files import protect, replacing
    from atoll.cli.model import OpenedModel

    protect([path, sample, where.fallback, where.public_key], [trace])
    if trace and trace.suffix.lower() != ".json" and trace.exists():
        raise InputError(f"{trace} exists and is not a .json file; write the trace to another")
    model = OpenedModel(path, choice.keywords(), where.keywords())
    with model.net as net:
        measured = net.profile(*Feeder(model, reading).one(sample), runs=runs)
    whole = measured.seconds * runs or 1
    costliest = sorted(measured.kernels, key=lambda kernel: -kernel.seconds)
    rows = [
        (duration(k.seconds / runs), f"{k.seconds / whole:.1%}", k.device, *_describe(measured, k).values())
        for k in costliest[:top]
    ]
    table(("time", "share", "device", "nodes", "operators", "output"), rows, right=("time", "share"))
    if rest := costliest[top:]:
        say(f"and {plural(len(rest), 'more kernel')}, with {sum(k.seconds for k in rest) / whole:.1%} in all")
    say(f"{duration(measured.seconds)} a run, the mean of {runs}. Nodes on one line share a kernel.")
    if trace:
        with replacing(trace, "w") as file:
            json.dump({"traceEvents": _events(measured, path.name), "displayTimeUnit": "ms"}, file)
        note(f"wrote {trace}; open it at https://ui.perfetto.dev")


def _describe(measured: "Profile", kernel: "KernelTime") -> dict[str, str]:
    nodes = [measured[origin] for origin in sorted(kernel.origins)]
    numbers = [str(node.node) for node in nodes]
    operators = list(dict.fromkeys(node.operator for node in nodes))
    return {
        "nodes": ",".join(numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]]),
        "operators": "+".join(operators) or kernel.label,
        "output": nodes[-1].name.partition(";")[0] if nodes else "",  # Converters join names with these.
    }


def _events(measured: "Profile", name: str) -> list[dict[str, object]]:
    """The mean run in the Trace Event Format: kernels end to end, on a track for each device."""
    tracks = {device: at for at, device in enumerate(dict.fromkeys(k.device for k in measured.kernels), 1)}
    events: list[dict[str, object]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": name}}]
    for device, track in tracks.items():
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": device}})
    clock = 0  # In whole nanoseconds, as Perfetto keeps time, so that rounding makes no slices overlap.
    for kernel in measured.kernels:
        length, facts = round(kernel.seconds / measured.runs * 1e9), _describe(measured, kernel)
        facts |= {"nodes": str(sorted(kernel.origins)), "kernel": kernel.label}
        event = {"ph": "X", "name": facts.pop("operators"), "pid": 1, "tid": tracks[kernel.device]}
        events.append(event | {"ts": clock / 1e3, "dur": length / 1e3, "args": facts})
        clock += length + 1
    return events
