import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from atoll.devices import registry
from atoll.keys import generate_keys
from atoll.store import shelves
from atoll.system import nvidia

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the tests that send it, and their children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache."""
    os.environ["ATOLL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty default cache, and no devices or warnings left over from other tests."""
    monkeypatch.setenv("ATOLL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(shelves, "_reported", set())
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_defaults", {})
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def keys():
    return generate_keys()


@pytest.fixture
def model(tmp_path):
    from tests.deployment import dense

    (path := tmp_path / "model.tflite").write_bytes(dense())
    return path


@pytest.fixture(autouse=True)
def no_gpu_by_default(monkeypatch):
    """Tests of the default devices mean the same on a machine with a GPU."""
    monkeypatch.setattr(nvidia, "has_gpu", lambda: False)
