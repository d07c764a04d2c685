"""Choosing a reader for each file, and saying how it prepares them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from atoll.cli.inputs import arrays, images, sounds
from atoll.cli.inputs.sample import Sample
from atoll.cli.model import OpenedModel
from atoll.cli.options import InputOptions, scaling
from atoll.cli.terminal import note
from atoll.errors import InputError, ModelError
from atoll.system.processor import usable_cores
from atoll.tasks import heads, pixels, waveforms

Reader = Callable[[Path], Iterable[Sample]]

_MOST_DECODERS = 4  # Each holds a whole photograph.


class Feeder:
    """Turns files into samples for one model."""

    def __init__(
        self, model: OpenedModel, options: InputOptions, hints: heads.HeadHints | None = None
    ) -> None:
        self._model, self._options, self._ports = model, options, model.net.inputs
        self._hints = hints or heads.HeadHints()
        lone = self._ports[0] if len(self._ports) == 1 else None
        self.layout = pixels.image_layout(lone.shape) if lone and lone.dtype.kind in "iuf" else None
        self._listens = bool(lone and waveforms.takes_waveform(lone))
        self.suffixes = set(arrays.SUFFIXES)
        self.suffixes |= images.SUFFIXES if self.layout else sounds.SUFFIXES if self._listens else set()
        self._media: Reader | None = None

    def each(self, files: Sequence[Path]) -> Iterator[tuple[Path, Iterator[Sample]]]:
        """Each file's samples, whose reading raises whatever is wrong with that file alone."""
        if any(map(self._is_media, files)):
            self._media = self._image_reader(self.layout) if self.layout else self._sound_reader()
        if self.layout and len(files) > 1:
            return self._ahead(files)
        return ((path, self._samples(path)) for path in files)

    def one(self, path: Path | None) -> list[np.ndarray]:
        """The first inputs in a file, or random ones."""
        if path is None:
            return arrays.random_arrays(self._ports)
        [(_, samples)] = self.each([path])
        try:
            return next(samples).arrays
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def _ahead(self, files: Sequence[Path]) -> Iterator[tuple[Path, Iterator[Sample]]]:
        """Decoding a photograph takes far longer than a run, so threads keep a few files ahead."""
        from concurrent.futures import ThreadPoolExecutor

        def started(samples: Iterator[Sample]) -> Iterator[Sample]:
            first = pool.submit(next, samples)

            def resumed() -> Iterator[Sample]:
                yield first.result()
                yield from samples

            return resumed()

        count = min(usable_cores(), _MOST_DECODERS)
        waiting: deque[tuple[Path, Iterator[Sample]]] = deque()
        with ThreadPoolExecutor(count) as pool:
            for path in files:
                waiting.append((path, started(self._samples(path))))
                if len(waiting) > count:
                    yield waiting.popleft()
            yield from waiting

    def _samples(self, path: Path) -> Iterator[Sample]:
        if path.suffix.lower() in arrays.SUFFIXES:
            yield from arrays.read_arrays(path, self._ports, quantize=self._options.quantize)
        elif self._media and self._is_media(path):
            yield from self._media(path)
        else:
            takes = ", ".join(f"{port.dtype} {list(port.shape)}" for port in self._ports)
            kind = "a waveform" if path.suffix.lower() in sounds.SUFFIXES else "an image"
            remedy = "save its inputs as an .npy or .npz file"
            if any(-1 in (port.signature or ())[len(port.shape) > 1 :] for port in self._ports):
                remedy = f"set its shape with --shape, or {remedy}"
            raise InputError(f"the model takes {takes or 'nothing'}, which is not {kind}; {remedy}")

    def _is_media(self, path: Path) -> bool:
        """Whether to try it as the image or sound that the model takes. Its name need not say so."""
        others = (images.SUFFIXES | sounds.SUFFIXES) - self.suffixes | arrays.SUFFIXES
        return bool(self.layout or self._listens) and path.suffix.lower() not in others

    def _image_reader(self, layout: pixels.ImageLayout) -> Reader:
        port, given = self._ports[0], scaling(self._options.mean, self._options.std)
        told = pixels.Preparation(given, "the options") if given else self._preparation(layout)
        reader = images.ImageReader(port, layout, told.scaling)
        values = told.scaling or ("pixel - 128" if port.dtype == np.int8 else pixels.PLAIN)
        colours = {1: "grey", 3: "RGB", 4: "RGBA"}[layout.channels]
        note(
            f"images: {colours}, resized to {layout.width}x{layout.height}, as {values} (from {told.source})"
        )
        return lambda path: [reader.read(path)]

    def _preparation(self, layout: pixels.ImageLayout) -> pixels.Preparation:
        try:
            head = heads.model_head(self._model.description, self._model.net.run, layout.size, self._hints)
        except ModelError:  # Its outputs can still be shown as they are.
            head = None
        told = pixels.preparation(self._model.description, layout, yolo=bool(head and head.unit_pixels))
        if told is None:
            raise InputError(pixels.UNKNOWN_SCALING)
        return told

    def _sound_reader(self) -> Reader:
        rate = self._options.sample_rate or self._model.description.input_metadata.sample_rate
        if not rate:
            raise InputError(waveforms.UNKNOWN_RATE)
        source = "from the options" if self._options.sample_rate else "from the model's metadata"
        reader = sounds.SoundReader(self._ports[0], rate, self._options.hop)
        window, hop = reader.window / rate, reader.hop / rate
        note(f"sounds: mono at {rate} Hz ({source}), in windows of {window:.4g} s every {hop:.4g} s")
        return reader.read
