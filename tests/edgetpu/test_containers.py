"""A stick leaves the bus and comes back, and no context of libusb's hears of it."""

import pytest

import atoll
from atoll.devices.edgetpu.usb import boot
from tests.edgetpu import models
from tests.edgetpu.simulator import FIRMWARE, eventually


def runs(net):
    [x] = models.noise(net)
    return net.run(x)[0].tobytes() == models.expected(x)


@pytest.mark.parametrize("slowness", [0, 3])
@pytest.mark.parametrize("mode", ["dfu", "application"])
def test_a_stick_is_found_again_after_its_firmware(machine, mode, slowness):
    stick = machine.plug(mode=mode)
    stick.slowness = slowness
    with (
        atoll.open_device(dfu_firmware=machine.firmware, always_dfu=True),
        atoll.compile(models.small()) as net,
    ):
        assert stick.image == FIRMWARE and runs(net)
        assert len(machine.libusb.contexts) == 1


@pytest.mark.parametrize("mode", ["dfu", "application"])
def test_a_replugged_stick_heals_and_no_context_is_left(machine, mode):
    stick = machine.plug()
    stick.slowness = 3
    with atoll.open_device(dfu_firmware=machine.firmware) as handle, atoll.compile(models.small()) as net:
        for _ in range(2):
            stick.unplug()
            eventually(lambda: not handle.ready)
            assert atoll.list_devices("usb") == []
            stick.replug(mode)
            eventually(lambda: handle.ready)
            assert runs(net)
            eventually(lambda: len(machine.libusb.contexts) == 1)


def test_a_second_stick_is_listed_while_the_first_is_open(machine):
    first = machine.plug()
    with atoll.open_device():
        second = machine.plug()
        assert [device.path for device in atoll.list_devices("usb")] == [first.path, second.path]


def test_a_stick_that_stays_away_leaves_no_context(machine, monkeypatch):
    monkeypatch.setattr(boot, "REAPPEAR_SECONDS", 0.01)
    machine.plug(mode="dfu").slowness = 1000
    with pytest.raises(atoll.DeviceError, match="after a reset, it is not plugged in"):
        atoll.open_device(dfu_firmware=machine.firmware)
    assert not machine.libusb.contexts


def test_a_missing_node_is_named_with_its_remedy(machine):
    machine.plug().nodeless = True
    with pytest.raises(
        atoll.DeviceError, match="no node in /dev/bus/usb; a container needs that whole folder"
    ):
        atoll.open_device()
    assert not machine.libusb.contexts
