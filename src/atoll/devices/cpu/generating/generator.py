"""A graph's way to machine code, from top to bottom."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from atoll.devices.cpu.generating import machine
from atoll.devices.cpu.generating.bands import cleared
from atoll.devices.cpu.generating.batches import Batch, cycles_of, has_no_bound
from atoll.devices.cpu.generating.costs import CYCLES_PER_SECOND, SLICE, Costs
from atoll.devices.cpu.generating.entry import driver_text
from atoll.devices.cpu.generating.lowering import lower
from atoll.devices.cpu.generating.memory import CpuMemory, place_buffers, set_apart, weight_sections
from atoll.devices.cpu.generating.pacing import is_long, paced
from atoll.devices.cpu.generating.schedule import TaskCutter
from atoll.devices.cpu.generating.stops import with_stops
from atoll.devices.cpu.generating.targets import BASELINES, TARGETS, Vectors
from atoll.devices.cpu.running.interface import MAX_THREADS, Base, Board, Call, Description, Frame
from atoll.devices.fusion import llvm
from atoll.devices.fusion.kernel import Kernel, Launch, Layout, Operand
from atoll.devices.fusion.language import I32, I64, ir
from atoll.devices.protocol import Artifact, Control, Options
from atoll.errors import ModelError
from atoll.graph import Graph

log = logging.getLogger("atoll.cpu")

Key = tuple[Kernel, tuple[Layout, ...]]
_STOP_WORDS = 4  # After a call's operands, for each stop: where its count lies, and its `words`.
_WORTH_A_THREAD = 400_000  # Cycles of the whole run.


class Schedule(NamedTuple):
    batches: list[Batch]
    faults: list[str]  # The message of each check that they make.
    threads: int


def schedule(
    graph: Graph,
    target: type[Vectors],
    options: Options,
    control: Control,
    ready: Callable[[Batch, int], None] | None = None,
) -> Schedule:
    """`ready` gets each batch as soon as it is cut, and the most threads that may share it."""
    lowering = lower(graph, target, options, control)
    threads, batches = min(options.threads, MAX_THREADS), []
    most = threads
    if options.automatic_threads:
        work = sum(map(Costs(target, 1).call, lowering.launches))
        worthwhile = min(max(int(work / _WORTH_A_THREAD), 1), MAX_THREADS)
        threads = min(threads, worthwhile)
        most = worthwhile if threads > 1 else 1  # A package may meet more cores than it was cut for.
    launches = with_stops(cleared(lowering.launches))
    for batch in TaskCutter(target, threads, launches, options.fuse).batches():
        control.check()
        batches.append(batch)
        if ready:
            ready(batch, most)
    return Schedule(batches, lowering.faults, min(most, max((batch.tasks for batch in batches), default=1)))


def generate(graph: Graph, name: str, options: Options, control: Control) -> Artifact:
    with closing(machine.Translator()) as translator:
        return _generate(graph, name, options, control, translator)


def _generate(
    graph: Graph, name: str, options: Options, control: Control, translator: machine.Translator
) -> Artifact:
    target = TARGETS[name]
    baseline = BASELINES[target.triple]
    translator.add(driver_text(baseline), baseline)
    kernels = _Kernels(translator, target, options.verbosity)
    batches, faults, threads = schedule(graph, target, options, control, kernels.add)
    launches = [launch for batch in batches for launch in batch.launches]
    large = set_apart(batches, Base.ARRAYS + len(graph.inputs) + len(graph.outputs))
    memory = place_buffers(batches, threads, options.reuse_buffers)
    weights, listing = weight_sections(memory, large)
    driver, *images = translator.images(control.check)
    starts = accumulate((image.code.size for image in images), initial=0)
    entries = [at + image.symbols["kernel"] for image, at in zip(images, starts, strict=False)]
    description: Description = {
        "target": name,
        "threads": threads,
        "entry": driver.symbols["enter"],
        "estimate": cycles_of(batches) / CYCLES_PER_SECOND,
        "arena": memory.arena,
        "scratch": memory.scratch,
        "kernels": len(images),
        "large_weights": len(large),
        "inputs": [(t.dtype.str, [-t.size] if t.open_ended else list(t.shape)) for t in graph.inputs],
        "outputs": [(tensor.dtype.str, list(tensor.shape)) for tensor in graph.outputs],
        "labels": [(launch.label, list(launch.origins)) for launch in launches],
        "faults": faults,
        "loops": has_no_bound(batches),
        "weights": listing,
    }
    code = {f"kernel{number}": image.code for number, image in enumerate(images)}
    tables = _tables(batches, [entries[number] for number in kernels.called], memory)
    return Artifact(description, {**code, "driver": driver.code, **tables, **weights})


def key_of(launch: Launch) -> Key:
    *layouts, out = (Layout.of(view)._replace(reach=view.reach * launch.stale) for view in launch.views)
    return launch.kernel, (*layouts, out._replace(stops=tuple(stop.axis for stop in launch.stops)))


def emit(module: ir.Module, name: str, key: Key, target: type[Vectors], long: bool = False) -> None:
    """kernel(operands, bases, scratch)"""
    v, operands = target(module, name, 3), []
    words, bases = v.parameters[0].pointer(), v.parameters[1].pointer()
    for place, layout in enumerate(key[1]):
        word = words[place]
        base = v.parameters[2] if layout.local else bases[word & (1 << Base.BITS) - 1]
        pointer = (base + (word >> Base.BITS)).pointer(layout.dtype)
        operands.append(
            Operand(pointer, layout.shape, layout.strides, layout.zero, layout.indexed, layout.reach)
        )
    ends = {}
    for number, axis in enumerate(key[1][-1].stops):
        word, slope, base, divisor = (
            words[len(operands) + _STOP_WORDS * number + at] for at in range(_STOP_WORDS)
        )
        count = (bases[word & (1 << Base.BITS) - 1] + (word >> Base.BITS)).pointer(I32)[0].to(I64)
        end = (count * slope + base) / divisor
        inner = axis >= len(operands[-1].shape)
        if not inner:
            with v.when(end < 1):
                v.finish()
        ends[axis] = v.minimum(end, operands[0 if inner else -1].shape[axis])
    operands[-1] = operands[-1]._replace(stops=ends)
    pacing = paced(v, bases + -Frame.BASES, v.parameters[2]) if long else nullcontext()
    with v.flushing(key[0].multiplies_floats(operands)), pacing:
        key[0].emit(v, operands)
    v.finish()


class _Kernels:
    """Each distinct one goes to LLVM when it is first needed, and compiles while later batches are cut."""

    def __init__(self, translator: machine.Translator, target: type[Vectors], verbosity: int) -> None:
        self._translator, self._target, self._verbosity = translator, target, verbosity
        self._numbers: dict[tuple[Key, bool], int] = {}
        self._stage = 0
        self.called: list[int] = []  # The number of each launch's.

    def add(self, batch: Batch, threads: int) -> None:
        for launch in batch.launches:
            known, kernel = len(self._numbers), (key_of(launch), is_long(launch, batch, threads))
            self.called.append(number := self._numbers.setdefault(kernel, known))
            if self._verbosity >= 2:
                what = f"kernel{number} {type(launch.kernel).__name__} {list(launch.views[-1].shape)}"
                log.debug("stage %d: %d x %s for %s", self._stage, batch.tasks, what, launch.label)
            if number == known:
                self._write(*kernel)
        self._stage += 1

    def _write(self, key: Key, long: bool) -> None:
        """As a module of its own, so that its code depends on no other's and is kept once for all users."""
        emit(module := ir.Module(), "kernel", key, self._target, long)
        if self._verbosity >= 3:
            log.debug("IR:\n%s", module)
        if self._verbosity >= 4:
            log.debug("assembly:\n%s", llvm.assembly(module, self._target))
        self._translator.add(str(module), self._target)


def _tables(batches: Sequence[Batch], addresses: Sequence[int], memory: CpuMemory) -> dict[str, np.ndarray]:
    """The calls, where each task starts among them, each stage's first task, and where it may jump."""
    calls, tasks, stages = [np.zeros(1, np.int64)], list[int](), list[int]()
    words, label, open_cycles = 1, 0, float(SLICE)
    jumps, landings = dict[int, object](), dict[object, int]()
    for batch in batches:
        columns = []
        for launch, shifts in zip(batch.launches, batch.shifts, strict=True):
            first = [
                addresses[label],
                Call.OPERANDS + len(launch.views) + _STOP_WORDS * len(launch.stops),
                label,
                *map(memory.operand, launch.views),
                *(word for stop in launch.stops for word in (memory.operand(stop.size), *stop.words())),
            ]
            rows = np.tile(np.array(first, np.int64), (batch.tasks, 1))
            count = len(launch.views)
            rows[:, Call.OPERANDS : Call.OPERANDS + count] += shifts[:, :count] << Base.BITS
            stops = rows[:, Call.OPERANDS + count :]  # Each task counts from its own start.
            stops[:, 2::_STOP_WORDS] -= shifts[:, count:] * stops[:, 3::_STOP_WORDS]
            columns.append(rows)
            label += 1
        block = np.concatenate(columns, axis=1)
        # Short calls that are not shared join one task, so that the clock is not read between them.
        if batch.tasks > 1 or open_cycles + batch.cycles > SLICE or launch.lands:
            stages.append(len(tasks))
            tasks += range(words, words + block.size, block.shape[1])
            open_cycles = 0 if batch.tasks == 1 else SLICE
        if launch.lands:
            landings[launch.lands] = len(stages) - 1
        if launch.jumps_to:
            jumps[len(stages) - 1], open_cycles = launch.jumps_to, SLICE
        open_cycles += batch.cycles
        calls.append(block.ravel())
        words += block.size
    if len(tasks) >= 1 << Board.TASK_BITS:
        raise ModelError("the model needs more tasks than the cpu device can number; split it")
    tables = {
        "calls": np.concatenate(calls),
        "tasks": [*tasks, words],
        "stages": [*stages, len(tasks)],
        "jumps": [landings.get(jumps.get(stage), 0) for stage in range(len(stages) + 1)],
    }
    return {name: np.array(table, np.int64).view(np.uint8) for name, table in tables.items()}
