"""`atoll devices`, `doctor`, `firmware` and `check-coral`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from atoll.cli.options import InputOptions, ModelOptions, OneInput
from atoll.cli.terminal import duration, say, size, table
from atoll.errors import DeviceError

if TYPE_CHECKING:
    import numpy as np

    from atoll.runtime.net import Net

# The chip rounds otherwise than the CPU, so the two never agree exactly. An answer that has nothing to do
# with the right one is at least the right one's standard deviation away from it.
MOST_DIFFERENCE = 0.5


def devices() -> None:
    """List the devices, and whether each is free."""
    import atoll
    from atoll.devices.cuda.diagnosis import survey
    from atoll.devices.edgetpu import chips, diagnosis
    from atoll.system import processor

    found = {each.path: each for each in chips.find()}
    details = {
        "cpu": f"{processor.processor_name()}, {processor.usable_cores()} cores, "
        + processor.resolve_target(None),
        "reference": "NumPy; slow, and the definition of every result",
        "cuda": "; ".join(survey()),
    }
    rows = []
    for device in atoll.list_devices():
        if coral := found.get(device.path):
            speed = f", {coral.speed} speed" if coral.speed else ""
            rows.append((device.name, diagnosis.examine(coral).state, coral.path + speed))
        else:
            rows.append((device.name, "free", details.get(device.name, device.path)))
    table(("device", "state", "details"), rows)


def doctor() -> None:
    """Explain what atoll finds on this machine, and what to do about it."""
    from atoll.devices.cuda.diagnosis import survey
    from atoll.devices.edgetpu import chips, diagnosis
    from atoll.devices.manager import version
    from atoll.store import shelves
    from atoll.system import processor
    from atoll.system.processor import NEEDS, targets_here
    from atoll.system.support import obstacle

    say(version())
    say()
    say(f"Processor: {processor.processor_name()}, {processor.usable_cores()} usable cores")
    targets = targets_here()
    if unsupported := obstacle():
        say(f"  Models run only with --device reference, in NumPy: {unsupported}.")
    for name, (architecture, needed) in NEEDS.items():
        if not unsupported and architecture == processor.architecture():
            lacking = [feature for feature in needed if feature not in processor.processor_features()]
            use = "in use" if name in targets[:1] else "usable"
            features = (
                f"needs {', '.join(lacking)}" if lacking else f"{use} ({', '.join(needed) or 'baseline'})"
            )
            say(f"  {name}: {features}")

    folder, problem, sizes = shelves.status()
    say()
    say(f"Cache: {folder or 'none'}")
    if problem:
        say(f"  It is not used, so every start compiles: {problem}. ATOLL_CACHE_DIR names another.")
    else:
        say(f"  {len(sizes)} files, {size(sum(sizes))} of at most {size(shelves.limit())}")
        if not os.access(folder, os.W_OK):
            say("  It is read-only, so a model that it lacks is compiled at every start.")

    say()
    say("NVIDIA GPU:")
    for line in survey():
        say(f"  {line}")

    found = chips.find()
    say()
    say(f"Edge TPU: {len(found) or 'none'} found")
    for coral in found:
        state, advice = diagnosis.examine(coral)
        say(f"  {coral.type} {coral.path}: {state}")
        for line in advice:
            say(f"    {line}")
    for line in diagnosis.survey(found):
        say(f"  {line}")
    if unsupported:
        raise DeviceError(unsupported)


def firmware(
    source: Annotated[
        str | None, Argument(metavar="[FILE|URL]", help="A copy of the file. Default: Google's, on GitHub.")
    ] = None,
) -> None:
    """Fetch the firmware that a USB Edge TPU needs, check its SHA-256 and keep it."""
    from atoll.devices.edgetpu import firmware

    say(f"checked the firmware, and kept it as {firmware.fetch(source or firmware.URL)}")


def check_coral(
    path: Annotated[Path, Argument(metavar="MODEL", help="A model from edgetpu_compiler.")],
    twin: Annotated[Path, Argument(metavar="TWIN", help="The model that it was compiled from.")],
    sample: OneInput = None,
    runs: Annotated[int, Option(min=2, metavar="N", help="How many times to run it on each device.")] = 20,
) -> None:
    """Check each Edge TPU's answers against the CPU's."""
    import atoll
    from atoll.cli.inputs.feeder import Feeder
    from atoll.cli.model import OpenedModel
    from atoll.devices.edgetpu.chips import Selector
    from atoll.devices.registry import HOST

    with atoll.compile(path, fallback=twin) as net:  # This checks that the two belong together.
        if all(step.device in HOST for step in net.plan):
            raise atoll.ModelError(f"{path} has nothing for an Edge TPU; name the compiled model first")
    corals, failed = atoll.list_devices("edgetpu"), 0
    if not corals:
        raise Selector().absence()
    cpu = OpenedModel(twin, ModelOptions().keywords(), {"devices": list(HOST)})
    inputs = Feeder(cpu, InputOptions()).one(sample)
    expected = {port.name: array for port, array in zip(cpu.net.outputs, cpu.net.run(*inputs), strict=True)}
    for coral in corals:
        say(f"{coral.name} at {coral.path}")
        try:
            with atoll.open_device(coral) as handle, atoll.compile(path, devices=[str(handle), *HOST]) as net:
                passed = _compare(net, inputs, expected, runs)
                if (degrees := handle.temperature) is not None:
                    say(f"  temperature: {degrees:.1f} C")
        except DeviceError as error:
            say(f"  {error}")
            passed = False
        say(f"  {'passed' if passed else 'FAILED'}")
        failed += not passed
    if failed:
        raise DeviceError(f"{failed} of {len(corals)} failed the check")


def _compare(net: "Net", inputs: "list[np.ndarray]", expected: "dict[str, np.ndarray]", runs: int) -> bool:
    import numpy as np

    answers: list[list[np.ndarray]] = []
    times = []
    for _ in range(runs):
        net.run(*map(np.zeros_like, inputs))  # So that an answer which lags by one run would show.
        net.reset()
        outputs, spent = net.run_timed(*inputs)
        answers = [*answers[:1], outputs]
        if not all(map(np.array_equal, answers[0], outputs)):
            say("  the same input gave different answers")
            return False
        times.append(spent.total)
    say(f"  {runs} runs gave the same answer, in {duration(float(np.median(times)))} each")
    names = [port.name for port in net.outputs]
    passed = True
    for name, ours, key in zip(
        names, answers[0], names if {*names} == {*expected} else expected, strict=True
    ):
        theirs = expected[key].astype(np.float64)
        if ours.shape != theirs.shape:
            difference, limit = np.inf, 0.0
        else:
            difference = np.sqrt(np.mean(np.square(ours - theirs)))
            # A lone or constant output has no spread to go by.
            limit = MOST_DIFFERENCE * theirs.std() or 0.05 * abs(theirs).max() + (ours.dtype.kind in "iu")
        say(f"  {name}: RMS difference from the CPU {difference:.3g}, of at most {limit:.3g}")
        passed &= bool(difference <= limit)
    return passed
