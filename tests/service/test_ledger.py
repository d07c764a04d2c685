import pytest

import atoll
from atoll.service import ledger
from atoll.service.errands import Errand, Peer


def errand(client, level, timeout=10):
    return Errand(Peer(None, client), level, timeout)


def test_what_a_camera_leaves_no_room_for_is_refused_and_not_left_waiting(monkeypatch):
    monkeypatch.setattr(ledger, "WARM_SECONDS", 0.01)
    book, frame = ledger.Ledger(100_000_000, 1), errand("camera", 0)
    book.take(frame, 60_000_000)
    with pytest.raises(atoll.DeviceError, match="--max-memory` from 100 to 110"):
        book.take(errand("batch", 2), 50_000_000)
    assert not frame.displaced_at


@pytest.mark.parametrize(
    ("asker", "nbytes", "displaces"),
    [
        (("other", 0), 90, True),
        (("other", 1), 30, True),
        (("other", 1), 90, False),
        (("hog", 1), 30, False),
        (("other", 2), 30, False),
    ],
)
def test_who_makes_way(asker, nbytes, displaces):
    book, running = ledger.Ledger(100, 1), errand("hog", 1)
    book.take(running, 80)
    with pytest.raises(atoll.DeadlineError):  # Nothing here releases the memory.
        book.take(errand(*asker, timeout=0.01), nbytes)
    assert bool(running.displaced_at) == displaces
    assert book.used == 80
