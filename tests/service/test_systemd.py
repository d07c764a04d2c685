"""The shipped unit, and what it imposes on the service."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import atoll
from atoll.devices.cpu import targets_here
from atoll.devices.service import endpoints
from tests.deployment import REPOSITORY, X, answer, dense

as_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
NOBODY = 54321  # With no entry in /etc/passwd, and so no home.
# The interpreter may lie where only root can read, so that power is all that the process keeps.
SETPRIV = [
    *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--no-new-privs"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]
# As ProcSubset=pid, and then as MemoryDenyWriteExecute on kernels that have PR_SET_MDWE.
HIDDEN_PROC = ["unshare", "--mount", "sh", "-c", 'mount -t proc -o subset=pid proc /proc && exec "$@"', "sh"]
MAIN = "import ctypes; ctypes.CDLL(None).prctl(65, 1, 0, 0, 0); from atoll.cli import main; main()"


@pytest.fixture
def place():
    """A folder that anyone can write to, with a short path."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def confined(code, *arguments, **variables):
    """The command and environment of a Python that is treated as the unit treats it."""
    if subprocess.run([*HIDDEN_PROC, *SETPRIV, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not let a test mount /proc anew")
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = [*HIDDEN_PROC, *SETPRIV, sys.executable, "-c", code, *map(str, arguments)]
    return {"args": command, "env": kept | {name: str(value) for name, value in variables.items()}}


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit():
    command = ["systemd-analyze", "verify", REPOSITORY / "deploy/atoll.service"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "atoll.service" in done.stdout + done.stderr) == (0, False)


@as_root
@pytest.mark.slow
def test_the_service_as_the_unit_runs_it(place, monkeypatch):
    folders = {"CACHE_DIRECTORY": place / "cache", "RUNTIME_DIRECTORY": place / "run"}
    for folder in folders.values():
        folder.mkdir(0o700)
        os.chown(folder, NOBODY, NOBODY)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(notices := str(place / "notices"))
        os.chmod(notices, 0o666)
        manager.settimeout(60)
        settings = confined(MAIN, "serve", NOTIFY_SOCKET=notices, WATCHDOG_USEC=200_000, **folders)
        with subprocess.Popen(**settings, cwd=place) as service:
            try:
                assert manager.recv(100) == b"READY=1"
                assert manager.recv(100) == b"WATCHDOG=1"
                monkeypatch.setattr(endpoints, "SYSTEM_FOLDER", str(place / "run"))
                monkeypatch.setenv("XDG_RUNTIME_DIR", tempfile.mkdtemp(dir=place))
                monkeypatch.delenv("ATOLL_SERVICE", raising=False)
                with atoll.compile(dense(), devices=["service"]) as net:
                    np.testing.assert_array_equal(net.run(X)[0], answer(dense()))
            finally:
                service.terminate()
            assert set(iter(lambda: manager.recv(100), b"STOPPING=1")) <= {b"WATCHDOG=1"}
    assert service.returncode == 0
    assert list(folders["CACHE_DIRECTORY"].glob("*.entry"))


@as_root
def test_with_no_home_doctor_explains_and_makes_none(place):
    done = subprocess.run(**confined(MAIN, "doctor"), cwd=place, capture_output=True, text=True)
    assert (done.returncode, done.stderr, list(place.iterdir())) == (0, "", [])
    assert "no home folder" in done.stdout
    assert f"{targets_here()[0]}: in use" in done.stdout


@as_root
def test_a_read_only_cache_that_root_built_is_trusted(place):
    (model := place / "model.tflite").write_bytes(dense())
    atoll.compile(model, cache=place / "cache")
    subprocess.run(["chmod", "-R", "a=rX", place / "cache"], check=True)
    code = "import sys, atoll; sys.modules['llvmlite'] = None; print(atoll.compile(sys.argv[1]).from_cache)"
    done = subprocess.run(**confined(code, model, CACHE_DIRECTORY=place / "cache"), capture_output=True)
    assert (done.stdout, done.stderr) == (b"True\n", b"")
