"""The loop of `atoll run`: files in, results out, and one bad file stops nothing."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from time import perf_counter

from atoll.cli.inputs.feeder import Feeder
from atoll.cli.inputs.files import Address, Input, protect, replacing
from atoll.cli.inputs.sample import Sample
from atoll.cli.model import OpenedModel
from atoll.cli.results import writers
from atoll.cli.results.reports import Report
from atoll.cli.terminal import complain, duration, explain, note, plural, prepare_streams, say
from atoll.errors import InputError
from atoll.tasks.events import Events
from atoll.tasks.findings import Classification, SoundEvent

_TEXT_FILES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}
_TEXT_WRITERS = {"jsonl": writers.JsonLines, "csv": writers.Csv}


class FileRun:
    def __init__(
        self,
        model: OpenedModel,
        report: Report,
        files: Sequence[Input],
        *,
        name_files: bool,
        until: float | None = None,
        events: bool = False,
    ) -> None:
        """`until` is how many seconds of each video or sound to take. `events` joins neighbouring runs."""
        self._model, self._report, self._files, self._name_files = model, report, files, name_files
        self._until, self._events = until, events
        self.failures = 0
        self._runs, self._seconds = 0, 0.0

    def run(
        self,
        feeder: Feeder,
        printed: str | None,
        outputs: Sequence[Path],
        draw: Path | None,
        keep: Sequence[Path | None],
    ) -> None:
        """Print in a format, write `outputs` and draw. Neither an input nor a file in `keep` is touched."""
        started = perf_counter()
        prepare_streams("utf-8" if printed == "csv" else None)
        sinks: list[writers.Writer] = []
        written = list(outputs)
        with ExitStack() as stack:
            if draw:
                from atoll.cli.results.drawing import Drawings

                sinks.append(drawings := Drawings(self._report, draw, self._files, stack))
                written += drawings.paths.values()
            protect([self._model.path, *keep, *self._files], written)
            sources = feeder.each(self._files)
            sinks += [self._file_writer(path, stack) for path in dict.fromkeys(outputs)]
            streamed = any(isinstance(each, Address) for each in self._files)
            with (
                _progress(None if streamed else len(self._files)) as advance,
                _stoppable(streamed) as unbroken,
            ):
                if printed == "text":
                    sinks.append(writers.Text(self._report, name_files=self._name_files))
                elif printed:
                    sinks.append(_TEXT_WRITERS[printed](self._report, sys.stdout))
                for number, (path, samples) in enumerate(sources):
                    try:
                        results = self._results(path, samples)
                        for result in _joined(results) if self._events else results:
                            with unbroken():
                                for sink in sinks:
                                    sink.write(result)
                                if streamed:
                                    sys.stdout.flush()
                            advance(number + result.sample.done)
                    except InputError as error:
                        self.failures += 1
                        complain(f"{path}: {explain(error)}")
                    advance(number + 1)
            if not self._runs:
                sys.exit(1)  # Earlier results stay in place of empty ones.
            for sink in sinks:
                sink.finish()
        (say if printed == "text" else note)(self._summary(perf_counter() - started))
        for path in [*outputs, draw] if draw else outputs:
            note(f"wrote {path}")

    def _results(self, path: Input, samples: Iterator[Sample]) -> Iterator[writers.RunResult]:
        """A file that cannot be read is an InputError, unlike one that cannot be written, which ends all."""
        net = self._model.net
        net.reset()
        try:
            for sample in samples:
                if self._until is not None and sample.place.get("start", 0) >= self._until:
                    break
                started = perf_counter()
                outputs = net.run(*sample.arrays)
                seconds = perf_counter() - started
                findings = self._report.read(outputs, sample)
                self._runs, self._seconds = self._runs + 1, self._seconds + seconds
                yield writers.RunResult(path, sample, outputs, findings, seconds)
        except (OSError, MemoryError) as error:
            raise InputError(getattr(error, "strerror", None) or explain(error)) from None

    def _file_writer(self, path: Path, stack: ExitStack) -> writers.Writer:
        suffix = path.suffix.lower()
        if suffix == ".npz" and self._events:
            raise InputError("an .npz file holds the outputs of each window, so leave out --events")
        if suffix == ".npz":
            return writers.Npz(self._report, stack.enter_context(replacing(path, "wb")), path.parent, stack)
        if suffix not in _TEXT_FILES:
            raise InputError(f"cannot write {path}: --output takes .jsonl, .csv or .npz, and --draw an image")
        file = stack.enter_context(replacing(path, "w"))
        return _TEXT_WRITERS[_TEXT_FILES[suffix]](self._report, file)

    def _summary(self, elapsed: float) -> str:
        each = duration(self._seconds / self._runs)
        if self._runs == len(self._files) == 1:
            return f"{each} on {self._model.devices}"
        files = plural(len(self._files), "file") + (f", {self.failures} failed" if self.failures else "")
        runs = f"{plural(self._runs, 'run')} in {duration(elapsed)}"
        return f"{files}, {runs}; {each} a run on {self._model.devices}"


def _joined(results: Iterator[writers.RunResult]) -> Iterator[writers.RunResult]:
    """A result for each event, once it has ended. Those that a fault cuts short come before it."""
    events, last = Events(), None

    def shown(ended: list[SoundEvent]) -> Iterator[writers.RunResult]:
        for event in ended:
            assert last is not None
            sample = last.sample._replace(place={"start": event.start, "end": event.end})
            yield last._replace(sample=sample, findings=[event])

    try:
        for last in results:
            if "start" not in (place := last.sample.place):
                raise InputError("--events needs a sound or a video")
            heard = [each for each in last.findings if isinstance(each, Classification)]
            yield from shown(events.add(heard, place["start"], place["end"]))
    except (InputError, KeyboardInterrupt):
        yield from shown(events.finish())
        raise
    yield from shown(events.finish())


@contextmanager
def _stoppable(streamed: bool) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """A stream has no end but Ctrl-C or SIGTERM, so then its results are kept.

    It yields a context in which those signals wait, so that no result is half written.
    """
    if not streamed or threading.current_thread() is not threading.main_thread():
        yield nullcontext
        return
    writing = asked = False

    def stop(*_: object) -> None:
        nonlocal asked
        insists, asked = asked, True
        if insists or not writing:
            raise KeyboardInterrupt

    @contextmanager
    def unbroken() -> Iterator[None]:
        nonlocal writing
        writing = True
        yield
        writing = False
        if asked:
            raise KeyboardInterrupt

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with suppress(KeyboardInterrupt):
            yield unbroken
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _progress(total: int | None) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal's standard error. It appears only once there is more than one run to do."""
    with ExitStack() as stack:
        update: list[Callable[[float], None]] = []
        wanted = sys.stderr.isatty()

        def advance(done: float) -> None:
            if wanted and total and not update and done < total:
                from rich.console import Console
                from rich.progress import Progress

                console = Console(stderr=True, soft_wrap=True)
                bar = Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty())
                task = stack.enter_context(bar).add_task(plural(total, "file"), total=total)
                update.append(lambda completed: bar.update(task, completed=completed))
            if update:
                update[0](done)

        yield advance
