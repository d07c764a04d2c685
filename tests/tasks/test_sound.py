import pickle
import tracemalloc

import numpy as np
import pytest
import soundfile

import atoll
from atoll.tasks import SoundClassifier, SoundEvent

RATE = 1000
# Levels of one second each. Class 0 scores a window's mean, and class 1 its negative.
SOUND = np.repeat(np.float32([0, 0.5, 0.75, 0, -0.5, 0.5]), RATE)
EVENTS = [SoundEvent(0, "up", 0.75, 1, 3), SoundEvent(1, "down", 0.5, 4, 5), SoundEvent(0, "up", 0.5, 5, 6)]


def model(remembers=False):
    b = atoll.Builder()
    level = b.mean(b.input("samples", (1, RATE)), 1, keep_dims=True)
    if remembers:
        one = np.ones((1, 1), np.float32)
        level = b.node("RNN", level, one, one, np.zeros(1, np.float32), b.variable((1, 1)))
    return b.build(b.multiply(level, np.float32([[1, -1]])))


def classifier(remembers=False, **keywords):
    keywords = {"sample_rate": RATE, "labels": ["up", "down"], "devices": ["reference"], **keywords}
    return SoundClassifier(model(remembers), **keywords)


@pytest.fixture(scope="module")
def levels():
    return classifier(devices=None)


def spans(events):
    return [(each.label, round(each.score, 2), each.start, each.end) for each in events]


def test_neighbouring_windows_merge(levels):
    assert levels.run(SOUND, RATE) == levels.submit(SOUND, RATE).result() == EVENTS
    assert pickle.loads(pickle.dumps(levels)).run(SOUND, RATE) == EVENTS
    assert [each.start for each in levels.run(SOUND, RATE, merge=False)] == [1, 2, 4, 5]


def test_windows_that_overlap_or_leave_gaps_merge_too():
    assert spans(classifier(hop=0.5, threshold=0.4).run(SOUND[: 4 * RATE], RATE)) == [("up", 0.75, 1, 3)]
    assert spans(classifier(hop=2).run(np.full(5 * RATE, 0.5), RATE)) == [("up", 0.5, 0, 5)]


def test_any_rate_type_and_channels(levels, tmp_path):
    stereo = (np.outer(SOUND.repeat(8), [0.75, 1.25]) * 32768).astype(np.int16)
    soundfile.write(tmp_path / "a.flac", stereo, 8 * RATE)
    assert spans(levels.run(stereo, 8 * RATE)) == spans(levels.run(tmp_path / "a.flac")) == spans(EVENTS)


@pytest.mark.parametrize("length", [7, 1000, 2500])
def test_pieces_of_any_length(levels, length):
    feed = levels.listen(RATE)
    ended = [event for at in range(0, len(SOUND), length) for event in feed.feed(SOUND[at : at + length])]
    assert (ended, feed.finish()) == (EVENTS[:2], EVENTS[2:])
    with pytest.raises(atoll.InputError, match="finished"):
        feed.feed(SOUND)


def test_each_sound_starts_from_fresh_state():
    task, sound = classifier(remembers=True), np.full(3 * RATE, 0.25)
    for events in (task.run(sound, RATE), task.submit(sound, RATE).result(), task.run(sound, RATE)):
        assert spans(events) == [("up", 0.75, 0, 3)]


def test_a_submitted_sound_has_one_deadline(levels):
    with pytest.raises(atoll.DeadlineError):
        levels.submit(SOUND, RATE, timeout=0).result()


def test_memory_stays_flat(levels):
    feed = levels.listen(RATE)
    tracemalloc.start()
    for _ in range(100):
        feed.feed(SOUND)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * SOUND.nbytes


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((SOUND,), "rate="),
        ((SOUND, 0), "from 1 up"),
        ((SOUND[None], RATE), "transpose"),
        ((SOUND.astype(np.int64), RATE), "not int64"),
        ((SOUND * np.nan, RATE), "NaN"),
        (("absent.wav",), "No such file"),
    ],
)
def test_bad_sounds(levels, given, message):
    with pytest.raises(atoll.InputError, match=message):
        levels.run(*given)


def test_a_rate_that_nothing_tells_is_asked_for():
    with pytest.raises(atoll.InputError, match="sample_rate="):
        classifier(sample_rate=None)
