import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from atoll.devices.protocol import Deadline
from atoll.devices.service import connection, messages, remote

pytest.importorskip("zmq")

# The service's own limits on time would end what a test waits for, or on a busy machine end it too soon.
# And its memory grows with its threads, so it has two cores on any machine.
PATIENT = """
import os, random
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, random.sample(cores, min(2, len(cores))))
from atoll.service import cameras, errands, settings
cameras.FRAME_TIMEOUT = cameras.LOAD_PATIENCE = errands.STALL_SECONDS = settings.MAX_LOOP_SECONDS = 600.0
"""


class Service:
    """A real `atoll serve`, with both of its endpoints in a folder of its own."""

    def __init__(self, folder, *options, prelude="", **variables):
        self.folder, self.log = Path(folder), Path(folder, "log")
        self.endpoint, self.frigate = f"ipc://{folder}/atoll", f"ipc://{folder}/frigate"
        self.devices = [f"service:{self.endpoint}"]
        self.command = [sys.executable, "-c", f"{prelude}\nfrom atoll.cli import main; main()", "serve"]
        self.command += ["--endpoint", self.endpoint, "--frigate", self.frigate, *map(str, options)]
        self.variables = variables
        self.start()

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.command, stderr=log, cwd=self.folder, env=os.environ | self.variables
            )
        deadline = time.monotonic() + 120
        while "atoll: listening" not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def status(self):
        return connection.exchange(self.endpoint, messages.STATUS, None, Deadline(30), 0)[0]

    def counts(self, name):
        """What the status says of the models of this name."""
        return next(model for model in self.status()["models"] if model["name"] == name)

    def running(self):
        return sum(queue["running"] for queue in self.status()["queues"])

    def megabytes(self, name="VmRSS"):
        """Its memory now, or with VmHWM at its peak."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def ticks(self):
        """The processor time that it has used."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    def resting(self):
        if self.running():
            return False
        before = self.ticks()
        time.sleep(0.25)
        return self.ticks() - before <= 1

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def kill(self):
        self.process.kill()
        self.process.wait()


def services():
    started = []
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory() as root:

        def start(*options, prelude="", **variables):
            folder = tempfile.mkdtemp(dir=root)
            started.append(Service(folder, *options, prelude=PATIENT + prelude, **variables))
            return started[-1]

        yield start
        for service in started:
            service.kill()


@pytest.fixture(autouse=True)
def patient_clients(monkeypatch):
    monkeypatch.setattr(remote, "RESTART_PATIENCE", 120)


start_service = pytest.fixture(services, name="start_service")


@pytest.fixture(scope="module")
def service():
    for start in services():
        yield start()
