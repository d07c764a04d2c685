"""The device commands, and the firmware that one of them keeps."""

import hashlib
import http.server
import sys
import threading
from functools import partial

import numpy as np
import pytest

import atoll
from atoll.cli import main
from atoll.devices.edgetpu import diagnosis, firmware
from tests import corpus
from tests.edgetpu import models
from tests.edgetpu.simulator import FIRMWARE


@pytest.fixture
def command(capsys, machine, monkeypatch, tmp_path):
    monkeypatch.setattr(diagnosis, "PCI_DEVICES", str(tmp_path / "pci"))
    monkeypatch.setattr(firmware, "SHA256", hashlib.sha256(FIRMWARE).hexdigest())
    monkeypatch.setattr(firmware, "URL", machine.firmware.as_uri())

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        return end.value.code, "".join(capsys.readouterr())

    return run


def test_firmware_is_fetched_once_and_then_found(command, machine):
    stick = machine.plug(mode="dfu")
    with pytest.raises(atoll.DeviceError, match="`atoll firmware`"):
        atoll.open_device()
    assert not stick.log
    assert command("firmware")[0] == 0
    atoll.open_device().close()
    assert (stick.running, stick.image) == (True, FIRMWARE)


def test_firmware_from_a_server(command, machine, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=machine.firmware.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        missing, found = command("firmware", f"{base}/absent"), command("firmware", f"{base}/firmware.bin")
        server.shutdown()
    assert (missing[0], "404" in missing[1], found[0]) == (1, True, 0)
    assert firmware.load() == FIRMWARE


def test_other_bytes_are_neither_kept_nor_sent(command, machine, tmp_path):
    assert command("firmware", machine.firmware)[0] == 0
    (tmp_path / "other").write_bytes(FIRMWARE[:-1])
    code, text = command("firmware", tmp_path / "other")
    assert (code, "SHA-256" in text, firmware.load()) == (1, True, FIRMWARE)
    firmware.kept().write_bytes(FIRMWARE[:-1])
    with pytest.raises(atoll.DeviceError, match="damaged"):
        firmware.load()


def test_a_named_file_must_be_there(machine, tmp_path):
    machine.plug()
    with pytest.raises(atoll.DeviceError, match="cannot read the firmware"):
        atoll.open_device(dfu_firmware=tmp_path / "absent")


def test_firmware_that_arrives_damaged_is_not_started(machine):
    stick = machine.plug(mode="dfu")
    dfu = stick._dfu
    stick._dfu = lambda *a: dfu(*a[:4], bytes(256) if a[1:3] == (1, 5) else a[4])
    with pytest.raises(atoll.DeviceError, match="not what was sent"):
        atoll.open_device(dfu_firmware=machine.firmware)
    assert not stick.running


def test_devices(command, machine):
    free, taken = machine.plug(), machine.plug("pci")
    taken.taken = True
    code, text = command("devices")
    rows = {line.split()[0]: line for line in text.splitlines()}
    assert code == 0
    assert {"cpu", "reference"} < rows.keys()
    assert "free" in rows["edgetpu:usb:0"] and free.path in rows["edgetpu:usb:0"]
    assert "busy" in rows["edgetpu:pci:0"]
    assert not free.log


@pytest.mark.parametrize(
    ("bus", "state", "flags", "words"),
    [
        (None, {}, {}, ["none found", "lsusb", "Processor", "Cache"]),
        ("usb", {}, {"forbidden": True}, ['ATTRS{idVendor}=="1a6e"', 'ATTRS{idProduct}=="9302"', "udevadm"]),
        ("pci", {}, {"forbidden": True}, ['SUBSYSTEM=="apex"']),
        ("usb", {"speed": "high"}, {}, ["USB 2"]),
        ("usb", {"mode": "dfu"}, {}, ["needs firmware", "`atoll firmware`"]),
        ("usb", {}, {"taken": True}, ["busy"]),
    ],
)
def test_doctor(command, machine, bus, state, flags, words):
    if bus:
        vars(machine.plug(bus, **state)).update(flags)
    code, text = command("doctor")
    assert (code, [word for word in words if word not in text]) == (0, [])


def test_doctor_names_a_missing_module_and_library(command, tmp_path, monkeypatch):
    folder = tmp_path / "pci" / "0000:03:00.0"
    folder.mkdir(parents=True)
    (folder / "vendor").write_text("0x1ac1\n")
    (folder / "device").write_text("0x089a\n")
    monkeypatch.setitem(sys.modules, "usb1", None)
    text = command("doctor")[1]
    assert [
        word for word in ("0000:03:00.0", "modprobe apex", "pip install libusb1") if word not in text
    ] == []


def test_check_coral_tells_a_right_device_from_a_wrong_one(command, machine):
    name = "mobilenet_v1_025_128_uint8"
    arguments = "check-coral", models.compiled(name), corpus.model(name), "--runs", 2
    assert "no Edge TPU was found" in command(*arguments)[1]
    cpu = atoll.compile(corpus.model(name))

    def nearly_right(coral, buffer, size):
        [image] = coral.inputs.values()
        [scores] = cpu.run(np.frombuffer(image, np.uint8).reshape(cpu.inputs[0].shape))
        return (scores - (scores > 3)).tobytes().ljust(size, b"\0")

    machine.plug(answer=nearly_right)
    code, text = command(*arguments, corpus.shared("inputs", "cat.bmp"))
    assert (code, "passed" in text) == (0, True), text
    machine.plug("pci")
    machine.plug("pci", answer=lambda coral, buffer, size: bytes(size))
    code, text = command(*arguments)
    assert (code, "2 of 3 failed" in text) == (1, True), text
