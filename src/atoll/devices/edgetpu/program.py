"""A step of compiled operators, ready to run on any of a pool's chips."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from atoll.devices.edgetpu.binding import Binding, TensorForm
from atoll.devices.edgetpu.chip import Chip
from atoll.devices.edgetpu.chips import Selector
from atoll.devices.edgetpu.options import HERTZ
from atoll.devices.edgetpu.package import ChipPackage
from atoll.devices.edgetpu.pool import ChipPool
from atoll.devices.protocol import Artifact, Control, Program, Runner, Timing, Unit


class EdgeTpuProgram(Program):
    """Its values are numbered: the step's inputs, then its constants, then each operator's outputs."""

    uses_cores = False

    def __init__(self, artifact: Artifact, selector: Selector, signer: bytes | None) -> None:
        description, sections = artifact
        ports = [TensorForm(*port) for port in description["ports"]]
        self.constants = [
            sections[f"constant{number}"].view(ports[number].dtype).reshape(ports[number].shape)
            for number in description["constants"]
        ]
        self.nodes = []
        for position, node in enumerate(description["nodes"]):
            package = ChipPackage(sections[f"package{position}"].data)
            binding = Binding(
                package, [ports[i] for i in node["inputs"]], [ports[i] for i in node["outputs"]]
            )
            self.nodes.append((binding, node["inputs"], node["outputs"], tuple(node["origins"])))
        self.outputs: list[int] = description["outputs"]
        self.passed_on = description["inputs"] + len(
            self.constants
        )  # Values below this are not ours to give.
        self.bindings = [node[0] for node in self.nodes]
        # Nearly every step is one operator whose inputs and outputs are the step's.
        binding, reads, writes, _ = self.nodes[0]
        direct = reads == list(range(description["inputs"])) and writes == self.outputs
        self.alone = len(self.nodes) == 1 and direct and not binding.narrowed
        descriptors = not all(binding.package.complete for binding in self.bindings)
        self.pool = ChipPool(selector, signer, descriptors)
        chips = self.pool.chips()
        if chips:
            self.estimate = self._seconds(chips[0])
        else:
            self.estimate = sum(b.runs * b.package.main.cycles for b in self.bindings) / HERTZ["High"]

    def _seconds(self, chip: Chip) -> float:
        return sum(binding.runs * chip.seconds(binding.package.main) for binding in self.bindings)

    def units(self) -> Sequence[Chip]:
        return self.pool.chips()

    def declared(self, unit: Unit) -> float | None:
        assert isinstance(unit, Chip)
        counted = unit.options.tpu_frequency_hz > 0 and all(b.package.main.cycles for b in self.bindings)
        return self._seconds(unit) if counted or unit.options.host_to_tpu_bps > 0 else None

    def setup(self, unit: Unit) -> float:
        assert isinstance(unit, Chip)
        seconds = 0.0
        for binding in self.bindings:
            if binding.package.caching and not unit.holds(binding.package):
                seconds += unit.seconds(binding.package.caching)
        return seconds

    def check(self) -> None:
        self.pool.check()

    def close(self) -> None:
        self.pool.close()

    def runner_on(self, unit: Unit) -> Runner:
        assert isinstance(unit, Chip)
        return partial(self._run_alone if self.alone else self._run, unit)

    def runner(self) -> Runner:
        return lambda inputs, out, control: self._run(self._any_chip(), inputs, out, control)

    def profile(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[Timing]]:
        timings: list[Timing] = []
        return self._run(self._any_chip(), inputs, None, None, timings), timings

    def _any_chip(self) -> Chip:
        while True:
            for chip in self.pool.chips():
                if chip.ready:
                    return chip
            self.check()

    def _run_alone(
        self,
        chip: Chip,
        inputs: Sequence[np.ndarray],
        out: Sequence[np.ndarray | None] | None,
        control: Control | None,
    ) -> list[np.ndarray]:
        return self.bindings[0].run(chip, inputs, out or [None] * len(self.outputs), control)

    def _run(
        self,
        chip: Chip,
        inputs: Sequence[np.ndarray],
        out: Sequence[np.ndarray | None] | None,
        control: Control | None,
        timings: list[Timing] | None = None,
    ) -> list[np.ndarray]:
        values = [*inputs, *self.constants]
        given = dict(zip(self.outputs, out, strict=True)) if out else {}
        for binding, reads, writes, origins in self.nodes:
            started = time.perf_counter()
            values += binding.run(chip, [values[i] for i in reads], [given.get(i) for i in writes], control)
            if timings is not None:
                timings.append(Timing("edgetpu-custom-op", origins, time.perf_counter() - started))
        results = []
        for position, number in enumerate(self.outputs):
            value, wanted = values[number], out[position] if out else None
            if wanted is not None:
                if wanted is not value:
                    wanted[...] = value
                value = wanted
            elif number < self.passed_on or self.outputs.count(number) > 1:
                value = value.copy()
            results.append(value)
        return results
