"""The task that takes sound."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from atoll.errors import InputError
from atoll.runtime.arrays import whole_number
from atoll.runtime.compile import AnyModel
from atoll.runtime.request import Priority
from atoll.tasks import waveforms
from atoll.tasks.choosing import choose
from atoll.tasks.events import THRESHOLD, Events
from atoll.tasks.findings import SoundEvent
from atoll.tasks.model import TaskModel
from atoll.tasks.names import Labels
from atoll.tasks.readers import ClassReader
from atoll.tasks.settings import AnyLabels, TaskSettings
from atoll.tasks.task import Task
from atoll.tasks.waveforms import SoundInput

AnySound = np.ndarray | str | os.PathLike[str]
RunWindow = Callable[[np.ndarray], Sequence[np.ndarray]]

_BLOCK = 1 << 16  # Samples that are converted at a time.


class SoundFeed:
    """One continuous sound, fed in pieces of any length by one thread at a time."""

    def __init__(
        self, sound: SoundInput, reader: ClassReader, run: RunWindow, rate: int, merge: bool
    ) -> None:
        self._sound, self._reader, self._run = sound, reader, run
        self._resampler = waveforms.resampler(rate, sound.rate)
        self._windows: waveforms.Windows | None = waveforms.Windows(sound.window, sound.hop)
        self._events = Events() if merge else None

    def feed(self, samples: np.ndarray) -> list[SoundEvent]:
        """Take the next samples, and give the events that have ended."""
        return self._heard(_blocks(samples), last=False)

    def finish(self) -> list[SoundEvent]:
        """Give the rest, with what the last, short window holds."""
        return self._heard([np.empty(0, np.float32)], last=True)

    def _heard(self, blocks: Iterable[np.ndarray], last: bool) -> list[SoundEvent]:
        if (windows := self._windows) is None:
            raise InputError("this sound has been finished; call listen() for another")
        events = []
        for block in blocks:
            block = self._resampler.resample_chunk(block, last=last) if self._resampler else block
            for first, samples in [*windows.add(block), *(windows.rest() if last and windows.read else ())]:
                heard = self._reader.read(self._run(waveforms.stored(self._sound.port, samples)))
                start, end = self._sound.times(first, samples)
                if self._events:
                    events += self._events.add(heard, start, end)
                else:
                    events += [SoundEvent(each.index, each.label, each.score, start, end) for each in heard]
        if last:
            self._windows = None
        return events + (self._events.finish() if last and self._events else [])


def _blocks(samples: np.ndarray) -> Iterator[np.ndarray]:
    if not isinstance(samples, np.ndarray) or samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu":
        raise InputError("a sound is a path, or an array of samples as [length] or [length, channels]")
    if samples.dtype.kind != "f" and samples.dtype not in (np.uint8, np.int16, np.int32):
        raise InputError(f"samples are floats from -1 to 1, or uint8, int16 or int32, not {samples.dtype}")
    table = samples[:, None] if samples.ndim == 1 else samples
    if not 0 < table.shape[1] <= waveforms.MOST_CHANNELS:
        raise InputError(f"a sound has the shape [length, channels], not {list(table.shape)}; transpose it")
    for start in range(0, len(table), _BLOCK):
        block = waveforms.mono(table[start : start + _BLOCK])
        if not np.isfinite(block).all():
            raise InputError("some of the samples are infinite or NaN")
        yield block


class SoundClassifier(Task):
    """Says what can be heard, and from when to when."""

    takes = ("labels", "label_offset", "threshold", "top", "activation", "sample_rate", "hop")

    def __init__(
        self,
        model: AnyModel,
        *,
        threshold: float | None = None,
        labels: AnyLabels | None = None,
        sample_rate: int | None = None,
        **keywords: object,
    ) -> None:
        """`sample_rate` is the model's, if its metadata does not say. The rest is as for a `Classifier`."""
        super().__init__(
            model, {"threshold": threshold, "labels": labels, "sample_rate": sample_rate, **keywords}
        )

    def _set_up(self, model: TaskModel, settings: TaskSettings) -> None:
        ports, reader = model.net.inputs, None
        if len(ports) == 1 and waveforms.takes_waveform(ports[0]):
            chosen = settings.having({"threshold": THRESHOLD} if settings.threshold is None else {})
            reader = choose(model, "classify", Labels.of(model, settings.labels), chosen)
        if not isinstance(reader, ClassReader):
            raise self._misfit("takes a waveform and gives a row of scores")
        self._reader, self.labels, self._sound = reader, reader.labels, SoundInput.of(model, settings)

    def listen(
        self, rate: int, *, merge: bool = True, priority: Priority | None = None, timeout: float | None = None
    ) -> SoundFeed:
        """Start on a sound with `rate` samples a second. `timeout` is for each window."""
        run = partial(self.net.stream(0).run, priority=priority, timeout=timeout)
        return SoundFeed(self._sound, self._reader, run, _rate(rate), merge)

    def run(
        self,
        sound: AnySound,
        rate: int | None = None,
        *,
        merge: bool = True,
        priority: Priority | None = None,
        timeout: float | None = None,
    ) -> list[SoundEvent]:
        """The events in a file, or in an array with `rate` samples a second, in the order that they start.

        Without `merge`, each window's classes are events of their own. `timeout` is for each window.
        """
        run = partial(self.net.stream(0).run, priority=priority, timeout=timeout)
        return self._all_events(sound, self._rate_of(sound, rate), merge, run)

    def submit(
        self,
        sound: AnySound,
        rate: int | None = None,
        *,
        merge: bool = True,
        priority: Priority | None = None,
        timeout: float | None = None,
        replace: Hashable = False,
        block: bool = True,
    ) -> Future[list[SoundEvent]]:
        """As `run`, but give a future, as `Net.submit` does. The whole sound is one request."""
        rate = self._rate_of(sound, rate)
        if not isinstance(sound, str | os.PathLike):  # A copy, so that the caller may use its array again.
            sound = np.concatenate([np.empty(0, np.float32), *_blocks(sound)])
        work = partial(self._all_events, sound, rate, merge)
        return self.net.submit_runs(work, priority=priority, timeout=timeout, replace=replace, block=block)

    def _rate_of(self, sound: AnySound, rate: int | None) -> int:
        return self._sound.rate if isinstance(sound, str | os.PathLike) else _rate(rate)

    def _all_events(self, sound: AnySound, rate: int, merge: bool, run: RunWindow) -> list[SoundEvent]:
        feed = SoundFeed(self._sound, self._reader, run, rate, merge)
        pieces = self._decoded(sound) if isinstance(sound, str | os.PathLike) else [sound]
        events = [event for piece in pieces for event in feed.feed(piece)] + feed.finish()
        return sorted(events, key=lambda event: (event.start, -event.score))

    def _decoded(self, path: str | os.PathLike[str]) -> Iterator[np.ndarray]:
        from atoll.tasks.recordings import SoundFile  # FFmpeg is slow to load, and arrays do not need it.

        try:
            with open(path, "rb") as file:
                yield from SoundFile(file, self._sound.rate)
        except OSError as error:
            raise InputError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from None


def _rate(rate: int | None) -> int:
    if rate is None:
        raise InputError("say how many samples a second the array has, with rate=")
    return whole_number("rate", rate, 1)
