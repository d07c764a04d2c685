import pytest

from atoll.tasks import boxes


@pytest.fixture
def uncompiled(monkeypatch):
    """Has `atoll.detections` run its nodes on the reference device, which is quicker for many small cases."""
    monkeypatch.setattr(boxes, "HOST", ("reference",))
    yield
    boxes._decoder.cache_clear()
