"""Cutting kernels into tasks: short enough to interrupt, many enough to share, and small enough to cache."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from atoll.devices.cpu.generating import bands
from atoll.devices.cpu.generating.batches import Batch, cut, cuts_live, shifts_of
from atoll.devices.cpu.generating.costs import SLICE, Costs
from atoll.devices.cpu.generating.targets import Vectors
from atoll.devices.fusion.kernel import Launch, ceiling

_WORTH_SHARING = 12_000  # Cycles.
_WORTH_BANDING = 4_000
_LONGEST_BAND = 16
Cuts = tuple[
    tuple[int, int], ...
]  # Axes and the size of a piece along each. The threads share out the first.


class TaskCutter:
    def __init__(self, target: type[Vectors], threads: int, launches: Sequence[Launch], fuse: bool) -> None:
        self.threads, self.launches, self.fuse, self.costs = threads, launches, fuse, Costs(target, threads)
        self._uses = Counter(view.buffer for launch in launches for view in launch.views)
        # Networks repeat their blocks, and the same choice suits each.
        self._cut_choices: dict[Any, tuple[float, Cuts]] = {}
        self._band_choices: dict[Any, bands.BandChain | None] = {}

    def batches(self) -> Iterator[Batch]:
        place = 0
        while place < len(self.launches):
            batch = self._band(self.launches[place : place + _LONGEST_BAND]) or self._alone(
                self.launches[place]
            )
            if batch.tasks == 1:  # Writing the margins of an image says nothing of where the rest lies.
                outputs = (launch.views[-1] for launch in batch.launches)
                self.costs.unshared.update(
                    out.buffer for out in outputs if 2 * out.footprint() > out.buffer.nbytes
                )
            yield batch
            place += len(batch.launches)

    def _likeness(self, launch: Launch) -> Any:
        views = launch.views
        return (
            launch.kernel,
            tuple(stop.axis for stop in launch.stops),
            *((*view[1:4], view.buffer.nbytes, self.costs.held_by_caller(view.buffer)) for view in views),
        )

    def _alone(self, launch: Launch) -> Batch:
        cycles, cuts = self._best_cuts(launch)
        shifts = shifts_of(launch, cuts)
        for axis, size in cuts:
            launch = cut(launch, axis, size)
        return Batch([launch], [shifts], len(shifts), cycles)

    def _best_cuts(self, launch: Launch) -> tuple[float, Cuts]:
        if (key := self._likeness(launch)) not in self._cut_choices:
            work = self.costs.call(launch)
            enough = work > (_WORTH_SHARING if self.threads > 1 else SLICE)
            choices = self._cuts(launch.views[-1].shape[: launch.kernel.free], work) if enough else [()]
            self._cut_choices[key] = min((self._tried(launch, cuts), cuts) for cuts in choices)
        return self._cut_choices[key]

    def _cuts(self, shape: Sequence[int], work: float) -> set[Cuts]:
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        choices: set[Cuts] = {()}
        for count, axis in itertools.product(self.costs.task_counts(work), axes):
            size = ceiling(shape[axis], count)
            unit = 48 if size > 400 else 12 if size > 24 else 1  # Whole tiles and vectors waste nothing.
            choices.update(((axis, each),) for each in (size, min(ceiling(size, unit) * unit, shape[axis])))
            for parts in {self.threads, shape[axis]}:
                if 1 < parts <= min(shape[axis], count // 2):
                    first = axis, ceiling(shape[axis], parts)
                    choices.update(
                        (first, (other, ceiling(shape[other], count // parts)))
                        for other in axes
                        if other != axis
                    )
        return choices

    def _tried(self, launch: Launch, cuts: Cuts) -> float:
        piece, tasks = launch, 1
        for axis, size in cuts:
            piece, tasks = cut(piece, axis, size), tasks * ceiling(launch.views[-1].shape[axis], size)
        crossing = sum(self.costs.crossing(view, cuts[0][0] if tasks > 1 else None) for view in launch.views)
        if tasks > 1:
            crossing += self.costs.contention(launch.views[-1], cuts[0][0])
        return (
            self.costs.elapsed(
                self.costs.call(piece), tasks, any(cuts_live(launch, axis) for axis, _ in cuts)
            )
            + crossing
        )

    def _band(self, launches: Sequence[Launch]) -> Batch | None:
        """The band from the first of these that gains most over running its kernels one after another."""
        if not self.fuse or self._best_cuts(launches[0])[0] < _WORTH_BANDING:
            return None
        found = list(bands.chains(launches))
        longest = max((len(chain.axes) for chain in found), default=0)

        def tried(chain: bands.BandChain) -> tuple[float, bands.Band]:
            run = launches[: len(chain.axes)]
            apart = sum(self._best_cuts(launch)[0] for launch in run)
            band = bands.banded(run, chain, self.costs, self._uses, apart * self.threads)
            return 0.99 * apart - band.cycles, band

        if (key := (*found, *map(self._likeness, launches[:longest]))) not in self._band_choices:
            gains = {chain: tried(chain)[0] for chain in found}
            self._band_choices[key] = max(
                (chain for chain in found if gains[chain] > 0), key=gains.__getitem__, default=None
            )
        best = self._band_choices[key]
        return tried(best)[1].batch() if best else None
