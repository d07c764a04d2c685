import functools
from contextlib import ExitStack

import pytest

from atoll.errors import DeviceError


@functools.cache
def absence():
    """Why no real GPU can be used, or None."""
    try:
        from atoll.devices.cuda.running.gpu import open_gpu

        open_gpu(0)
    except DeviceError as error:
        return str(error)
    return None


@pytest.fixture
def real_gpu():
    if reason := absence():
        pytest.skip(f"needs an NVIDIA GPU: {reason}")


@pytest.fixture
def simulate():
    """A function that installs a simulated driver until the test ends."""
    pytest.importorskip("cuda.bindings", reason="needs the bindings of the cuda extra")
    from tests.cuda.simulator import SimulatedDriver

    with ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(SimulatedDriver(*given, **named).installed())


@pytest.fixture
def gpu(request):
    """A test marked with `harness.on_both` runs on the simulator, and again on a real GPU."""
    if request.param == "real":
        return request.getfixturevalue("real_gpu")
    return request.getfixturevalue("simulate")()
