"""The loop of `atoll run`: files in, results out, and one bad file stops nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter

from atoll.cli.inputs.feeder import Feeder
from atoll.cli.inputs.files import protect, replacing
from atoll.cli.inputs.sample import Sample
from atoll.cli.model import OpenedModel
from atoll.cli.results import writers
from atoll.cli.results.tasks import Task
from atoll.cli.terminal import complain, duration, explain, note, plural, prepare_streams, say
from atoll.errors import InputError

_TEXT_FILES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}
_TEXT_WRITERS = {"jsonl": writers.JsonLines, "csv": writers.Csv}


class FileRun:
    def __init__(self, model: OpenedModel, task: Task, files: Sequence[Path], *, name_files: bool) -> None:
        self._model, self._task, self._files, self._name_files = model, task, files, name_files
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
        if draw:
            from atoll.cli.results.drawing import Drawings

            sinks.append(drawings := Drawings(self._task, draw, self._files))
            written += drawings.paths.values()
        protect([self._model.path, *keep, *self._files], written)
        sources = feeder.each(self._files)
        with ExitStack() as stack:
            sinks += [self._file_writer(path, stack) for path in dict.fromkeys(outputs)]
            with _progress(len(self._files)) as advance:
                if printed == "text":
                    sinks.append(writers.Text(self._task, name_files=self._name_files))
                elif printed:
                    sinks.append(_TEXT_WRITERS[printed](self._task, sys.stdout))
                for number, (path, samples) in enumerate(sources):
                    try:
                        for result in self._results(path, samples):
                            for sink in sinks:
                                sink.write(result)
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

    def _results(self, path: Path, samples: Iterator[Sample]) -> Iterator[writers.RunResult]:
        """A file that cannot be read is an InputError, unlike one that cannot be written, which ends all."""
        net, layout = self._model.net, self._task.layout
        net.reset()
        try:
            for sample in samples:
                started = perf_counter()
                outputs = net.run(*sample.arrays)
                seconds = perf_counter() - started
                size = sample.picture.size[::-1] if sample.picture else layout.size if layout else (1, 1)
                reading = self._task.read(outputs, size)
                self._runs, self._seconds = self._runs + 1, self._seconds + seconds
                yield writers.RunResult(path, sample, outputs, reading, seconds)
        except (OSError, MemoryError) as error:
            raise InputError(getattr(error, "strerror", None) or explain(error)) from None

    def _file_writer(self, path: Path, stack: ExitStack) -> writers.Writer:
        suffix = path.suffix.lower()
        if suffix == ".npz":
            return writers.Npz(self._task, stack.enter_context(replacing(path, "wb")), path.parent, stack)
        if suffix not in _TEXT_FILES:
            raise InputError(f"cannot write {path}: --output takes .jsonl, .csv or .npz, and --draw an image")
        file = stack.enter_context(replacing(path, "w"))
        return _TEXT_WRITERS[_TEXT_FILES[suffix]](self._task, file)

    def _summary(self, elapsed: float) -> str:
        each = duration(self._seconds / self._runs)
        if self._runs == len(self._files) == 1:
            return f"{each} on {self._model.devices}"
        files = plural(len(self._files), "file") + (f", {self.failures} failed" if self.failures else "")
        runs = f"{plural(self._runs, 'run')} in {duration(elapsed)}"
        return f"{files}, {runs}; {each} a run on {self._model.devices}"


@contextmanager
def _progress(total: int) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal's standard error. It appears only once there is more than one run to do."""
    with ExitStack() as stack:
        update: list[Callable[[float], None]] = []
        wanted = sys.stderr.isatty()

        def advance(done: float) -> None:
            if wanted and not update and done < total:
                from rich.console import Console
                from rich.progress import Progress

                console = Console(stderr=True, soft_wrap=True)
                bar = Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty())
                task = stack.enter_context(bar).add_task(plural(total, "file"), total=total)
                update.append(lambda completed: bar.update(task, completed=completed))
            if update:
                update[0](done)

        yield advance
