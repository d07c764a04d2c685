"""Compile and run mutated models, under caps on memory and time. Each must run or be refused.

    python -m tests.formats.fuzz --seconds 600 [--first CASE]
    python -m tests.formats.fuzz --replay CASE

A case's number settles its model, its mutations and its inputs.
"""

import argparse
import collections
import faulthandler
import functools
import itertools
import json
import logging
import os
import resource
import signal
import sys
import time
import traceback
import warnings
import zipfile
from pathlib import Path
from random import Random

import numpy as np

import atoll
from tests import corpus
from tests.formats.mutations import FLOATS, INTEGERS, mutate
from tests.operators.cases import CASES

MEMORY = 8 << 30  # Of address space: twice what a model within the limits may hold at once.
SECONDS = 20  # Of processor time, which a busy machine does not use up.
LARGEST_SEED = 400_000
LARGEST_INPUT = 1 << 20  # A model with larger inputs is only compiled.


def seeds(folders):
    """Small models, grouped by their operators, so that rare ones come up as often as common ones."""
    models = [case.model() for case in CASES]
    for folder in (Path(atoll.__path__[0], "demo"), corpus.ROOT / "models", *folders):
        paths = sorted(path for path in folder.glob("*.tflite") if "edgetpu" not in path.name)
        models += [path.read_bytes() for path in paths if path.stat().st_size < LARGEST_SEED]
    for path in corpus.ROOT.glob("conformance/*.zip"):
        with zipfile.ZipFile(path) as archive:
            models += [archive.read(name) for name in sorted(archive.namelist()) if name.endswith(".tflite")]
    groups = collections.defaultdict(list)
    for model in models:
        groups[frozenset(node.operator for node in atoll.load(model).nodes)].append(model)
    return list(groups.values())


def fill(port, random):
    """Mostly values that are valid as indices and sizes, and sometimes extreme ones."""
    dtype, numbers = np.dtype(port.dtype), np.random.default_rng(random.getrandbits(32))
    if random.random() < 0.3:
        values = numbers.choice(FLOATS if dtype.kind in "fc" else INTEGERS, port.shape)
    else:
        values = numbers.integers(0, random.choice([2, 4, 256 if dtype.itemsize == 1 else 8]), port.shape)
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def attempt(groups, devices, case):
    """What became of a case. Anything but a result or one of atoll's refusals is raised."""
    random = Random(case)
    model = mutate(random.choice(random.choice(groups)), random)
    try:
        net = atoll.compile(model, cache=False, devices=devices)
    except atoll.ModelError:
        return "refused"
    with net:
        if any(np.prod(port.shape) > LARGEST_INPUT for port in net.inputs):
            return "compiled"
        inputs = [fill(port, random) for port in net.inputs]
        try:
            outputs = net.run(*inputs)
        except (atoll.ModelError, atoll.InputError, atoll.DeadlineError):
            return "refused in the run"
    # Generated code that strays outside a tensor seldom crashes, but it gives other bits.
    if devices is None and all(tensor.dtype.kind in "biu" for tensor in atoll.load(model).tensors()):
        wanted = atoll.compile(model, cache=False, devices=["reference"]).run(*inputs)
        assert all(map(np.array_equal, outputs, wanted)), "the devices disagree"
    return "ran"


class Fallbacks(logging.Handler):
    """A device that fails is a fault too, though the model then runs on another."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []
        logging.getLogger("atoll").addHandler(self)

    def emit(self, record):
        if "runs in NumPy" not in record.getMessage():
            self.messages.append(record.getMessage())


def work(cases, trial, report):
    """In a child process. Each case is announced first, so that the parent knows which one killed it."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("error", RuntimeWarning)
    faulthandler.register(signal.SIGPROF, chain=True)
    fallbacks = Fallbacks()
    for case in cases:
        print(case, file=report, flush=True)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        signal.alarm(20 * SECONDS)
        try:
            outcome = trial(case)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            outcome = f"FAULT {Path(frame.filename).name}:{frame.lineno} {error!r:.200}"
        if fallbacks.messages:
            outcome = f"FAULT {fallbacks.messages[0]!r:.300}"
            fallbacks.messages.clear()
        print(case, outcome, file=report, flush=True)


def outcomes(cases, trial):
    """Each case with its outcome. A new child takes over when one dies."""
    while cases:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                work(cases, trial, os.fdopen(writing, "w"))
            finally:
                os._exit(0)
        os.close(writing)
        case, outcome = cases[0], ""
        with os.fdopen(reading) as report:
            for line in report:
                number, _, outcome = line.strip().partition(" ")
                case = int(number)
                if outcome:
                    yield case, outcome
        status = os.waitpid(child, 0)[1]
        if not outcome:
            yield case, f"FAULT the process ended: {signal.strsignal(os.WTERMSIG(status) or signal.SIGQUIT)}"
        cases = range(case + 1, cases.stop)


def campaign(trial, seconds, first=0, cases=sys.maxsize):
    """Prints each fault, and then the count of each outcome. Gives an exit status."""
    start, counts = time.monotonic(), collections.Counter()
    last = first + cases
    for begin in itertools.takewhile(lambda begin: begin < last, itertools.count(first, 500)):
        for case, outcome in outcomes(range(begin, min(begin + 500, last)), trial):
            counts["faults" if outcome.startswith("FAULT") else outcome] += 1
            if outcome.startswith("FAULT"):
                print(case, outcome, flush=True)
        if time.monotonic() - start > seconds:
            break
    print(json.dumps({**counts, "seconds": round(time.monotonic() - start)}))
    return 1 if counts["faults"] else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=sys.maxsize)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--devices", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=Path, default=[], metavar="FOLDER", help="of more models")
    parser.add_argument("--replay", type=int, metavar="CASE")
    arguments = parser.parse_args()
    faulthandler.enable()
    trial = functools.partial(attempt, seeds(arguments.seeds), arguments.devices)
    if arguments.replay is not None:
        return print(trial(arguments.replay))
    return campaign(trial, arguments.seconds, arguments.first, arguments.cases)


if __name__ == "__main__":
    sys.exit(main())
