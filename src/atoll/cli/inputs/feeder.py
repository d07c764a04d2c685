"""Choosing a reader for each file, and saying how it prepares them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from atoll.cli.inputs import arrays, media
from atoll.cli.inputs.files import Address, Input
from atoll.cli.inputs.sample import Sample
from atoll.cli.model import OpenedModel
from atoll.cli.options import InputOptions
from atoll.cli.terminal import note
from atoll.errors import InputError, ModelError
from atoll.system.processor import usable_cores
from atoll.tasks import pixels, waveforms
from atoll.tasks.choosing import head_of
from atoll.tasks.images import ImageInput
from atoll.tasks.settings import TaskSettings

Reader = Callable[[Input], Iterable[Sample]]

_MOST_DECODERS = 4  # Each holds a whole photograph.
_FITS = {
    "stretch": "resized",
    "letterbox": "letterboxed",
    "corner": "letterboxed at the corner",
    "crop": "cropped",
}


class Feeder:
    """Turns files into samples for one model."""

    def __init__(
        self,
        model: OpenedModel,
        options: InputOptions,
        settings: TaskSettings | None = None,
        *,
        detects: bool = False,
        fps: float | None = None,
    ) -> None:
        self._model, self._options, self._ports = model.task, options, model.net.inputs
        self._settings = settings or model.task.settings(options.settings())
        self._detects, self._fps = detects, fps
        self.layout = pixels.layout_of(self._ports)
        self._listens = len(self._ports) == 1 and waveforms.takes_waveform(self._ports[0])
        self.suffixes = set(arrays.SUFFIXES)
        self.suffixes |= (
            media.IMAGES | media.VIDEOS if self.layout else media.SOUNDS if self._listens else set()
        )
        self._media: Reader | None = None

    def each(self, files: Sequence[Input]) -> Iterator[tuple[Input, Iterator[Sample]]]:
        """Each file's samples, whose reading raises whatever is wrong with that file alone."""
        if any(map(self._is_media, files)):
            self._media = self._image_reader(self.layout) if self.layout else self._sound_reader()
        if self.layout and len(files) > 1 and not any(isinstance(each, Address) for each in files):
            return self._ahead(files)
        return ((path, self._samples(path)) for path in files)

    def one(self, path: Path | None) -> list[np.ndarray]:
        """The first inputs in a file, or random ones."""
        if path is None:
            return arrays.random_arrays(self._ports)
        [(_, samples)] = self.each([path])
        try:
            return list(next(samples).arrays)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def _ahead(self, files: Sequence[Input]) -> Iterator[tuple[Input, Iterator[Sample]]]:
        """Decoding a photograph takes far longer than a run, so threads keep a few files ahead."""
        from concurrent.futures import ThreadPoolExecutor

        def started(samples: Iterator[Sample]) -> Iterator[Sample]:
            first = pool.submit(next, samples)

            def resumed() -> Iterator[Sample]:
                yield first.result()
                yield from samples

            return resumed()

        count = min(usable_cores(), _MOST_DECODERS)
        waiting: deque[tuple[Input, Iterator[Sample]]] = deque()
        with ThreadPoolExecutor(count) as pool:
            for path in files:
                waiting.append((path, started(self._samples(path))))
                if len(waiting) > count:
                    yield waiting.popleft()
            yield from waiting

    def _samples(self, path: Input) -> Iterator[Sample]:
        suffix = path.suffix.lower() if isinstance(path, Path) else ""
        if isinstance(path, Path) and suffix in arrays.SUFFIXES:
            yield from arrays.read_arrays(path, self._ports, quantize=self._options.quantize)
        elif self._media and self._is_media(path):
            yield from self._media(path)
        else:
            takes = ", ".join(f"{port.dtype} {list(port.shape)}" for port in self._ports)
            kind = "a waveform" if suffix in media.SOUNDS else "an image"
            remedy = "save its inputs as an .npy or .npz file"
            if any(-1 in (port.signature or ())[len(port.shape) > 1 :] for port in self._ports):
                remedy = f"set its shape with --shape, or {remedy}"
            raise InputError(f"the model takes {takes or 'nothing'}, which is not {kind}; {remedy}")

    def _is_media(self, path: Input) -> bool:
        """Whether to try it as the image or sound that the model takes. Its name need not say so."""
        others = (media.IMAGES | media.SOUNDS) - self.suffixes | arrays.SUFFIXES
        return bool(self.layout or self._listens) and (
            isinstance(path, Address) or path.suffix.lower() not in others
        )

    def _image_reader(self, layout: pixels.ImageLayout) -> Reader:
        try:
            head = head_of(self._model, self._settings, self._detects)
        except ModelError:  # Its outputs can still be shown as they are.
            head = None
        image = ImageInput(self._model, layout, head, self._settings)
        told, sampling = image.preparation, image.sampling
        values = told.scaling or ("pixel - 128" if self._ports[0].dtype == np.int8 else pixels.PLAIN)
        colours = "grey" if layout.channels == 1 else sampling.colours.upper() + "A" * (layout.channels == 4)
        fitted = f"{_FITS[sampling.fit]} to {layout.width}x{layout.height}"
        note(f"images: {colours}, {fitted}, as {values} (from {told.source})")
        return partial(media.frames, image, self._fps)

    def _sound_reader(self) -> Reader:
        sound = waveforms.SoundInput.of(self._model, self._settings)
        source = "from the options" if self._settings.sample_rate else "from the model's metadata"
        window, hop = sound.window / sound.rate, sound.hop / sound.rate
        note(f"sounds: mono at {sound.rate} Hz ({source}), in windows of {window:.4g} s every {hop:.4g} s")
        return partial(media.windows, sound)
