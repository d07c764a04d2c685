import os

import pytest

from atoll.onnx import real

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture
def alone(monkeypatch):
    """As if the real ONNX Runtime were not installed."""
    monkeypatch.setattr(real, "PathFinder", type("Nowhere", (), {"find_spec": lambda name: None}))
