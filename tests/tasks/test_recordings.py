"""All of a sound file is read, or the error says where the reading stopped."""

import io
import os
import re
import threading
import tracemalloc

import av
import numpy as np
import pytest

from atoll import InputError
from atoll.tasks.recordings import SoundFile

RATE = 8000
KINDS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "vorbis": ("ogg", None),
    "aac": ("adts", "aac"),
    "m4a": ("ipod", "aac"),
    "aiff": ("aiff", "pcm_s16be"),
    "webm": ("webm", "libopus"),
}
JOINABLE = ["wav", "flac", "mp3", "opus", "vorbis", "aac"]


class Unseekable:
    def __init__(self, file):
        self.write = file.write


def encoded(kind, seconds=3, rate=48000, channels=1, pitch=440, piped=False, file=None, **options):
    """A tone in a little noise, which keeps the file's size in step with its length."""
    container_format, codec = KINDS[kind]
    clock = np.arange(seconds * rate) / rate
    tone = 0.5 * np.sin(2 * np.pi * pitch * clock) + np.random.default_rng(0).normal(0, 0.02, len(clock))
    samples, memory = np.repeat(np.int16(tone * 32767), channels)[None], io.BytesIO()
    if codec is None:  # PyAV's wheels have no Vorbis encoder.
        import soundfile

        soundfile.write(memory, samples.reshape(-1, channels), rate, format="OGG")
        return memory.getvalue()
    layout = "mono" if channels == 1 else "stereo"
    target = file or (Unseekable(memory) if piped else memory)
    with av.open(target, "w", container_format, container_options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "s16", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return memory.getvalue()


@pytest.fixture
def read(tmp_path):
    """Gives the samples that were read, and the error if there was one."""

    def run(data, piped=False):
        path, blocks = tmp_path / f"sound{len(os.listdir(tmp_path))}", [np.empty(0)]
        if piped:
            os.mkfifo(path)
            threading.Thread(target=feed, args=(path, data), daemon=True).start()
        else:
            path.write_bytes(data)
        try:
            with path.open("rb") as file:
                for block in SoundFile(file, RATE):
                    blocks.append(block)
        except InputError as error:
            return np.concatenate(blocks), str(error)
        return np.concatenate(blocks), None

    return run


def feed(path, data):
    try:
        path.write_bytes(data)
    except BrokenPipeError:
        return


def pitches(samples):
    """That in the middle of each second."""
    seconds = range(round(len(samples) / RATE))
    return [4 * np.abs(np.fft.rfft(samples[at * RATE + 3000 :][: RATE // 4])).argmax() for at in seconds]


def stopped(samples, error):
    """The time that the error gives, which is that of the samples' end."""
    seconds = float(re.match(r"stopped at ([0-9.]+) s", error)[1])
    assert seconds == pytest.approx(len(samples) / RATE, abs=0.01)
    return seconds


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_read_whole(read, kind):
    samples, error = read(encoded(kind, channels=2))
    assert (error, pitches(samples)) == (None, [440] * 3)
    assert len(samples) == pytest.approx(3 * RATE, abs=0.05 * RATE)
    assert samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("kind", [*JOINABLE, "webm"])
@pytest.mark.parametrize("through_pipe", [False, True])
def test_a_file_that_was_written_to_a_pipe_has_no_length(read, kind, through_pipe):
    samples, error = read(encoded(kind, piped=True), through_pipe)
    assert (error, pitches(samples)) == (None, [440] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("second", KINDS)
def test_any_two_kinds_joined_are_read_whole_or_refused(read, first, second):
    samples, error = read(encoded(first, 1, 16000) + encoded(second, 2, 16000, pitch=880))
    assert stopped(samples, error) > 0.5 if error else pitches(samples) == [440, 880, 880]


@pytest.mark.parametrize("kind", JOINABLE)
@pytest.mark.parametrize("second", [{}, {"rate": 16000}, {"channels": 2}, {"piped": True}], ids=str)
def test_joined_files_are_read_one_after_another(read, kind, second):
    first = encoded(kind, 2)
    samples, error = read(first + encoded(kind, 3, pitch=880, **second) + first)
    assert (error, pitches(samples)) == (None, [440] * 2 + [880] * 3 + [440] * 2)


@pytest.mark.parametrize("kind", JOINABLE)
def test_joined_files_in_a_pipe_are_read_whole_or_refused(read, kind):
    samples, error = read(encoded(kind, 2) + encoded(kind, 3, 16000, pitch=880), piped=True)
    assert stopped(samples, error) > 1.5 if error else pitches(samples) == [440] * 2 + [880] * 3


COVER = b"ID3\3\0\0\0\1\0\0" + np.random.default_rng(0).bytes(1 << 14)
APE = b"APETAGEX\xd0\7\0\0" + (32).to_bytes(4, "little") + bytes(16)


@pytest.mark.parametrize("xing", ["0", "1"])
@pytest.mark.parametrize("tag", [b"", b"TAG" + b"x" * 125, COVER, 2 * APE], ids=len)
def test_tags_between_and_after_mp3s(read, tag, xing):
    first, second = (encoded("mp3", 2, rate, id3v2_version="0", write_xing=xing) for rate in (44100, 22050))
    samples, error = read(first + tag + second + tag + bytes(9000))
    assert (error, pitches(samples)) == (None, [440] * 4)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "opus", "vorbis", "m4a", "aiff", "webm"])
def test_a_file_that_is_cut_short(read, tmp_path, kind):
    data = encoded(kind, 10)
    if kind == "m4a":  # Only a file with its index first can be read at all.
        assert "cannot read the sound" in read(data[: len(data) // 2])[1]
        encoded(kind, 10, file=str(tmp_path / "a.m4a"), movflags="faststart")
        data = (tmp_path / "a.m4a").read_bytes()
    assert 3 < stopped(*read(data[: len(data) // 2])) < 6


@pytest.mark.parametrize("kind", ["flac", "mp3", "opus", "vorbis", "aac", "m4a", "webm"])
@pytest.mark.parametrize("filler", [bytes(5000), np.random.default_rng(0).bytes(5000), b""], ids=range(3))
def test_damage_in_the_middle(read, kind, filler):
    data = encoded(kind, 10, piped=kind == "mp3")
    samples, error = read(data[: len(data) // 2] + filler + data[len(data) // 2 + 5000 :])
    assert "cannot read the sound" in error if kind == "m4a" and not filler else stopped(samples, error) < 9.9


@pytest.mark.parametrize("length", [0, 1000, 1001, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_whose_header_has_the_wrong_length(read, length):
    data = bytearray(encoded("wav", rate=RATE))
    at = data.index(b"data") + 4
    data[at : at + 4], data[4:8] = length.to_bytes(4, "little"), min(length, 1036).to_bytes(4, "little")
    samples, error = read(data)
    assert (error, len(samples)) == (None, 3 * RATE)


def test_a_title_that_is_not_utf_8(read):
    whole, title = encoded("wav"), b"LIST\x12\0\0\0INFOINAM\6\0\0\0caf\xe9s\0"
    start = whole.index(b"data")
    size = (len(whole) + len(title) - 8).to_bytes(4, "little")
    samples, error = read(b"RIFF" + size + whole[8:start] + title + whole[start:])
    assert error is None and np.array_equal(samples, read(whole)[0])


@pytest.mark.parametrize("tail", [b"LIST\5\0\0\0INFOx\0", b"TAG" + bytes(125), COVER], ids=len)
def test_what_follows_a_wavs_samples_is_not_sound(read, tail):
    samples, error = read(encoded("wav", rate=RATE) + tail)
    assert (error, len(samples)) == (None, 3 * RATE)


def test_a_playlist_opens_no_other_file(read, tmp_path):
    (tmp_path / "a.wav").write_bytes(encoded("wav"))
    assert "cannot read the sound" in read(f"ffconcat version 1.0\nfile {tmp_path}/a.wav\n".encode())[1]


def test_length_costs_no_memory(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encoded("wav", 1) * 100)
    tracemalloc.start()
    with path.open("rb") as file:
        assert sum(map(len, SoundFile(file, RATE))) == 100 * RATE
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6
