"""Systems that atoll cannot work on are refused with their real cause, which `doctor` gives too."""

import io
import subprocess
import sys

import pytest

import atoll
from atoll.cli import main
from atoll.devices.cpu import targets_here
from tests.deployment import X, answer, dense


@pytest.mark.parametrize(
    ("name", "value", "cause"), [("maxsize", 2**31 - 1, "32-bit"), ("abiflags", "t", "free-threaded")]
)
def test_a_python_that_cannot_run_generated_code(monkeypatch, capsys, keys, name, value, cause):
    target, package = targets_here()[0], io.BytesIO()
    atoll.compile(dense()).save(package, keys[0])
    with monkeypatch.context() as patch:
        patch.setattr(sys, name, value)
        for source, settings in (
            (dense(), {}),
            (dense(), {"target": target}),
            (package.getvalue(), {"public_key": keys[1]}),
        ):
            with pytest.raises(atoll.DeviceError, match=cause):
                atoll.compile(source, **settings).run(X)
        patch.setitem(sys.modules, "atoll.devices.cpu.generating.lowering", None)  # As in the small wheel.
        with pytest.raises(atoll.DeviceError, match=cause):
            atoll.compile(package.getvalue(), public_key=keys[1], cache=False)
        assert answer(dense()).shape == (1, 8)
        with pytest.raises(SystemExit, match="1"):
            main(["doctor"])
    assert cause in capsys.readouterr().out


@pytest.mark.parametrize(("platform", "name"), [("darwin", "macOS"), ("win32", "Windows")])
def test_another_operating_system(platform, name):
    code = f"""
import os, sys, typing
sys.platform = {platform!r}
del os.register_at_fork, os.uname, os.pread, os.sched_getaffinity
sys.modules["fcntl"] = sys.modules["resource"] = None
import atoll
from atoll.cli import main
try:
    atoll.compile("model.tflite")
except atoll.DeviceError as error:
    print(error)
main(["doctor"])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, name in done.stdout, name in done.stderr) == (1, True, True)
    assert "Traceback" not in done.stderr
