"""Images, videos and sounds."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path

from atoll.cli.inputs.files import Address, Input, opened
from atoll.cli.inputs.sample import Sample
from atoll.cli.terminal import note
from atoll.errors import InputError
from atoll.tasks import waveforms
from atoll.tasks.images import ImageInput

IMAGES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
VIDEOS = {
    *(
        ".mp4",
        ".m4v",
        ".mov",
        ".mkv",
        ".webm",
        ".avi",
        ".ts",
        ".mts",
        ".m2ts",
        ".mpg",
        ".mpeg",
        ".flv",
        ".wmv",
    ),
    *(".3gp", ".ogv", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg", ".y4m"),
}
SOUNDS = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac", ".aif", ".aiff"}


def is_video(source: Input) -> bool:
    return isinstance(source, Address) or source.suffix.lower() in VIDEOS


def frames(image: ImageInput, fps: float | None, source: Input) -> Iterator[Sample]:
    return (
        _video(image, fps, source)
        if isinstance(source, Address) or is_video(source)
        else _picture(image, source)
    )


def _picture(image: ImageInput, path: Path) -> Iterator[Sample]:
    from atoll.tasks.pictures import decoded, upright

    warnings.filterwarnings("ignore", module="PIL")  # Of odd tags and large sizes, which do no harm.
    with path.open("rb") as file:
        picture = upright(decoded(file))
    arrays, framing = image.prepare(picture)
    yield Sample(arrays, {}, 1.0, picture, framing)


def _video(image: ImageInput, fps: float | None, source: Input) -> Iterator[Sample]:
    from atoll.tasks import videos  # FFmpeg is slow to load, and images do not need it.

    def timed() -> Iterator[videos.TimedFrame]:
        if isinstance(source, Address) and not source.is_pipe:
            yield from videos.from_address(source.text, fps, note)
        else:
            with opened(source) as file:
                yield from videos.from_file(file, fps)

    for frame, start, end, done in timed():
        arrays, framing = image.prepare(frame)
        yield Sample(arrays, {"start": round(start, 4), "end": round(end, 4)}, done, frame, framing)


def windows(sound: waveforms.SoundInput, source: Input) -> Iterator[Sample]:
    from atoll.tasks.recordings import SoundFile

    if isinstance(source, Address) and not source.is_pipe:
        raise InputError(
            "sound is read from files and pipes; try `ffmpeg -i URL -f wav - | atoll run MODEL -`"
        )
    with opened(source) as file:
        recording = SoundFile(file, sound.rate)
        for first, samples in waveforms.windows(recording, sound.window, sound.hop):
            start, end = sound.times(first, samples)
            yield Sample(
                [waveforms.stored(sound.port, samples)], {"start": start, "end": end}, recording.done
            )
