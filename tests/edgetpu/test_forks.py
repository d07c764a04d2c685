"""A process forks while another of its threads is in the middle of the driver."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import contextlib, os, pathlib, signal, sys, threading, time, pytest, atoll
from usb1 import _libusb1 as c
from atoll.devices import manager
from tests.edgetpu import models
from tests.edgetpu.simulator import Machine

machine = Machine(pytest.MonkeyPatch(), pathlib.Path(sys.argv[1]))
stick, card, spare = machine.plug("usb"), machine.plug("pci"), machine.plug("usb")
parent, entered = os.getpid(), threading.Event()

def dawdle(owner, name):
    '''Hold the first call up, and in libusb under a lock, as the real one has.'''
    function, lock = getattr(owner, name), threading.Lock() if owner is c else contextlib.nullcontext()
    def slowly(*arguments):
        with lock:
            if not entered.is_set():
                entered.set()
                time.sleep(0.3)
        return function(*arguments)
    setattr(owner, name, slowly)

def running():
    net = atoll.compile(models.small(), devices=["edgetpu:usb:0"])
    dawdle(stick, "submit")
    net.run(*models.noise(net))

held = []
WORK = {
    "listing": lambda: (dawdle(c, "libusb_init_context"), atoll.list_devices("usb")),
    "closing": lambda: (dawdle(c, "libusb_exit"), atoll.list_devices("usb")),
    "opening usb": lambda: (dawdle(stick, "write"), held.append(atoll.open_device("usb:0"))),
    "opening pci": lambda: (dawdle(card, "write"), held.append(atoll.open_device("pci:0"))),
    "opening cpu": lambda: (dawdle(manager.DeviceHandle, "__init__"), held.append(atoll.open_device("cpu"))),
    "running": running,
}
thread = threading.Thread(target=WORK[sys.argv[2]])
thread.start()
assert entered.wait(60)
if os.fork() == 0:
    signal.alarm(20)
    machine.libusb.changed, machine.libusb.sticks = threading.Condition(), [spare]
    stick.write = stick.submit = card.write = lambda *_: os._exit(3)
    inherited = set(machine.libusb.contexts)
    machine.libusb.touched = lambda context: id(context) in inherited and os._exit(4)
    assert not [handle for handle in atoll.opened_devices() if handle.path]
    atoll.open_device("cpu").close()
    with atoll.open_device("usb") as handle:
        assert handle.ready and handle.path == spare.path
    sys.exit(0)
status = os.wait()[1]
thread.join()
assert status == 0, status
assert all(handle.ready for handle in held)
"""


@pytest.mark.parametrize(
    "work", ["listing", "closing", "opening usb", "opening pci", "opening cpu", "running"]
)
def test_the_child_can_use_the_driver_and_the_parent_is_undisturbed(tmp_path, work):
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM, tmp_path, work]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, cwd=Path(__file__).parents[2]
    )
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
