"""Failures end in a `DeviceError` or a right answer, and the chip comes back."""

import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import usb1

import atoll
from atoll.devices.edgetpu import chip, pool
from tests import corpus
from tests.edgetpu import models
from tests.edgetpu.simulator import card, eventually, stick

WATCHDOG = {"watchdog_timeout_ns": 40_000_000}


def talkative(complete):
    """A model with parameters, an output of several reads, scratch, and a write after a read."""
    executables = models.invented(size=3000)
    main = executables[1]
    main["scratch_size"] = 1024
    main["chunks"][0]["fields"] += [
        {"meta": {"kind": 3, "high": high}, "bit": 400 + 40 * high} for high in (0, 1)
    ]
    fence = {"hint": ("FenceHint", {})}
    scratch = [models.data_hint(3, "", 1024, to_host=True), fence, models.data_hint(3, "", 1024)]
    main["hints"]["hints"][2:] = [*scratch, *main["hints"]["hints"][2:]] if complete else []
    main["hints"]["complete"] = complete
    return models.bare_graph(models.pack(executables))


def answer(net, handle, seed):
    """Ask until there is an answer, which must be right. A loaded machine may trip the short watchdog."""
    [x] = models.noise(net, seed)

    def attempt():
        try:
            return handle.ready and net.run(x)
        except atoll.DeviceError:
            return None

    assert eventually(attempt)[0].tobytes() == models.expected(x)


CASES = [("usb", kind, complete) for kind in stick.FAULTS for complete in (True, False)]


@pytest.mark.parametrize(("bus", "kind", "complete"), CASES + [("pci", kind, True) for kind in card.FAULTS])
@pytest.mark.slow
def test_a_fault_at_each_transfer(machine, bus, kind, complete):
    coral, failures = machine.plug(bus), 0
    with atoll.open_device(**WATCHDOG, descriptor_mode=not complete) as handle:
        for position in range(100):
            with atoll.compile(talkative(complete), cache=False) as net:  # New, so it sends its parameters.
                [x] = models.noise(net, position)
                eventually(lambda: handle.ready)
                coral.fault = position, kind
                try:
                    assert net.run(x)[0].tobytes() == models.expected(x)
                except atoll.DeviceError:
                    failures += 1
                else:
                    if coral.fault:
                        break  # The inference has no more transfers.
                coral.fault = None
                if not coral.plugged:
                    eventually(lambda: not handle.ready)
                    coral.replug()
                answer(net, handle, 1000 + position)
    assert (10 if bus == "usb" else 4) <= position < 99
    assert failures


@pytest.mark.parametrize("error", [usb1.ERROR_NO_DEVICE, usb1.ERROR_TIMEOUT])
def test_a_fault_at_each_control_transfer_of_opening_and_closing(machine, error):
    coral = machine.plug()
    for position in range(200):
        coral.control_faults.extend([0] * position + [error] * 5)
        try:
            atoll.open_device().close()
        except atoll.DeviceError:
            assert not atoll.opened_devices()
        assert not coral.owned
        if len(coral.control_faults) >= 5:
            break
        coral.control_faults.clear()
    assert 90 < position < 199


def test_a_control_transfer_is_tried_five_times(machine):
    machine.plug().control_faults.extend([0, 0] + [usb1.ERROR_PIPE] * 4)
    with atoll.open_device() as handle:
        assert handle.ready


def test_a_register_that_never_settles(machine, monkeypatch):
    monkeypatch.setattr("atoll.devices.edgetpu.transport.POLL_SECONDS", 0.01)
    machine.plug(registers={"0x44018": "0x1"})
    with pytest.raises(atoll.DeviceError, match="0x44018 stays at 0x1"):
        atoll.open_device()


def test_a_stall_ends_even_with_the_watchdog_off(coral, monkeypatch):
    monkeypatch.setattr(chip, "PATIENCE", 0.1)
    with atoll.open_device(watchdog_timeout_ns=0) as handle, atoll.compile(models.small()) as net:
        coral.held = True
        with pytest.raises(atoll.DeviceError, match="stalled"):
            net.run(*models.noise(net))
        coral.resume()
        answer(net, handle, 1)


def test_a_wedged_stick_is_not_reset_and_the_error_says_what_to_do(machine):
    coral = machine.plug()
    with atoll.open_device(**WATCHDOG) as handle, atoll.compile(models.small()) as net:
        coral.held = coral.wedged = True

        def advice():
            with pytest.raises(atoll.DeviceError) as caught:
                net.run(*models.noise(net))
            return "plug it in again" in str(caught.value)

        eventually(advice)
        assert not handle.ready
        coral.unplug()
        coral.replug()
        coral.resume()
        answer(net, handle, 1)


def test_firmware_is_sent_again_after_a_power_cycle(machine):
    coral = machine.plug(mode="dfu")
    with atoll.open_device(dfu_firmware=machine.firmware) as handle, atoll.compile(models.small()) as net:
        coral.unplug()
        eventually(lambda: not handle.ready)
        coral.replug(mode="dfu")
        answer(net, handle, 1)
        assert coral.image == machine.firmware.read_bytes()


@pytest.mark.parametrize("tag", [1, 2, 3])
def test_an_event_cannot_reach_outside_the_buffers(machine, tag):
    coral = machine.plug()
    with atoll.compile(talkative(complete=False)) as net:
        announce, coral.faulted = coral._event, True
        coral._event = lambda t, address=0, size=0: announce(t, address + (t == tag), size)
        with pytest.raises(atoll.DeviceError, match="outside its buffers"):
            net.run(*models.noise(net))


def test_ctrl_c_during_a_run_leaves_the_chip_usable(machine, monkeypatch):
    coral = machine.plug()
    with atoll.open_device() as handle, atoll.compile(models.small()) as net:
        submit = coral.submit

        def interrupted(transfer):
            coral.submit = submit
            submit(transfer)
            raise KeyboardInterrupt

        coral.submit = interrupted
        with pytest.raises(KeyboardInterrupt):
            net.run(*models.noise(net))
        answer(net, handle, 1)


def test_overheating_is_logged(machine, caplog):
    coral = machine.plug()
    with atoll.open_device() as handle, caplog.at_level(logging.WARNING, "atoll"):
        coral.signal(1 << 4)
        eventually(lambda: "too hot" in caplog.text)
        assert handle.ready


def source_of(net, seed=0):
    [x] = models.noise(net, seed)
    return {models.expected(x): "coral", x.tobytes(): "cpu"}[net.run(x)[0].tobytes()]


@pytest.mark.parametrize("failure", ["unplug", "hang", "fatal"])
def test_the_twin_answers_until_the_coral_is_back(coral, failure):
    with atoll.open_device(**WATCHDOG), atoll.compile(models.small(), fallback=models.twin()) as net:
        eventually(lambda: source_of(net) == "coral")
        coral.fault = 0, failure
        assert source_of(net, 1) == "cpu"
        if failure == "unplug":
            assert source_of(net, 2) == "cpu"
            coral.replug()
        eventually(lambda: source_of(net, 3) == "coral")


@pytest.mark.parametrize("way", ["argument", "package", "variable"])
@pytest.mark.parametrize("bus", ["usb", "pci"])
def test_the_twin_answers_when_there_was_never_a_coral(machine, monkeypatch, tmp_path, way, bus):
    monkeypatch.setattr(pool, "SEARCH_PAUSES", (0.005, 0.01))
    model, twin = tmp_path / "small_edgetpu.tflite", tmp_path / "small.tflite"
    models.small().save(model)
    models.twin().save(twin)
    with pytest.raises(atoll.DeviceError, match="no Edge TPU was found"):
        atoll.compile(model)
    if way == "package":
        atoll.compile(model, fallback=twin).save(model := tmp_path / "small.atoll")
    elif way == "variable":
        monkeypatch.setenv("ATOLL_FALLBACK", str(twin))
    with atoll.compile(model, fallback=twin if way == "argument" else None) as net:
        assert source_of(net) == "cpu"
        coral = machine.plug(bus)
        eventually(lambda: source_of(net) == "coral")
    eventually(lambda: not coral.owned)


def test_a_stick_may_come_back_at_another_port(machine):
    first = machine.plug()
    with atoll.compile(models.small(), fallback=models.twin()) as net:
        first.unplug()
        assert source_of(net) == "cpu"
        machine.plug(ports=(4,))
        eventually(lambda: source_of(net) == "coral")


def test_the_other_coral_takes_over(machine):
    corals = machine.plug(), machine.plug()
    with atoll.compile(models.small()) as net:
        source_of(net)
        busy = next(coral for coral in corals if coral.runs)
        busy.fault = 0, "unplug"
        assert [source_of(net, seed) for seed in range(3)] == ["coral"] * 3


def test_a_twin_that_does_not_match_is_refused(coral):
    with pytest.raises(atoll.ModelError, match="twin"):
        atoll.compile(models.small(), fallback=models.twin(size=8))
    assert not coral.owned


@pytest.mark.parametrize(
    "name",
    [
        "mobilenet_v1_025_128_uint8",
        "lstm_mnist_int8",
        "movenet_lightning_192_int8",
    ],
)
@pytest.mark.slow
def test_real_models_fall_back_to_their_twins(machine, name):
    with (
        atoll.compile(models.compiled(name), fallback=corpus.model(name)) as net,
        atoll.compile(corpus.model(name)) as cpu,
    ):
        for seed in range(2):
            inputs = models.noise(net, seed)
            assert models.same(net.run(*inputs), cpu.run(*inputs))


def test_state_carries_over_to_the_twin(machine):
    coral, name = machine.plug(), "lstm_mnist_int8"
    with (
        atoll.compile(models.compiled(name), fallback=corpus.model(name)) as net,
        atoll.compile(corpus.model(name)) as cpu,
    ):
        inputs, ours, theirs = models.noise(net), net.stream(), cpu.stream()
        ours.run(*inputs)
        theirs.state = dict(zip(theirs.state, ours.state.values(), strict=True))
        coral.fault = 3, "unplug"
        assert models.same(ours.run(*inputs), theirs.run(*inputs))
        assert all(map(np.array_equal, ours.state.values(), theirs.state.values()))


FORKS = """
import os, pathlib, sys, pytest, atoll
from tests.edgetpu import models
from tests.edgetpu.simulator import Machine

machine = Machine(pytest.MonkeyPatch(), pathlib.Path(sys.argv[1]))
corals = machine.plug("usb"), machine.plug("pci")
net = atoll.compile(models.small(), fallback=models.twin())
[x] = models.noise(net)
net.run(x)
if os.fork() == 0:
    for coral in corals:
        coral.write = coral.submit = lambda *_: os._exit(3)
    machine.libusb.changed = None  # Any call for a transfer now fails aloud.
    sys.exit(net.run(x)[0].tobytes() != x.tobytes())
assert os.wait()[1] == 0
assert net.run(x)[0].tobytes() == models.expected(x)

def telling(write):
    return lambda register, value: (value == 2 and print(register), write(register, value))

for coral in corals:
    coral.write = telling(coral.write)
"""


def test_a_forked_child_leaves_the_chips_alone_and_exit_closes_them(tmp_path):
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", FORKS, tmp_path],
        capture_output=True, text=True, timeout=120, cwd=Path(__file__).parents[2],
    )  # fmt: skip
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    assert result.stdout.split().count(str(0x44018)) == 2  # Both cores were halted.
