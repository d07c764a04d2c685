"""Listing and opening devices, and what each option does."""

import gc
import logging
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest

import atoll
from atoll import logs
from atoll.compiler.signing import generate_keys
from atoll.devices import manager
from atoll.devices.edgetpu.options import EdgeTpuOptions
from atoll.devices.protocol import HOST
from tests.edgetpu import models
from tests.edgetpu.simulator import FIRMWARE, eventually


def test_listing_touches_nothing_and_firmware_does_not_change_the_order(machine):
    corals = machine.plug("pci"), machine.plug(), machine.plug(mode="dfu")
    names = ["edgetpu:pci:0", "edgetpu:usb:0", "edgetpu:usb:1"]
    listed = [(name, coral.bus, coral.path) for name, coral in zip(names, corals, strict=True)]
    assert atoll.list_devices("edgetpu") == listed
    assert [device.name for device in atoll.list_devices()][:2] == ["cpu", "reference"]
    assert not any(coral.log for coral in corals)
    with atoll.open_device("usb:1", dfu_firmware=machine.firmware):
        assert atoll.list_devices("usb") == listed[1:]


@pytest.mark.parametrize(
    ("arguments", "which"),
    [
        *(
            ({"device": name}, 0)
            for name in (None, "", "default", "edgetpu", "pci", "pci:0", ":0", "/dev/apex_0")
        ),
        *(({"device": name}, 1) for name in ("usb", "usb:0", ":1", 1, "edgetpu:usb:0")),
        ({"device": "usb", "index": 1}, 2),
        ({"path": "/sys/bus/usb/devices/2-1.4"}, 2),
    ],
)
def test_opening_by_type_index_or_path(machine, arguments, which):
    corals = machine.plug("pci"), machine.plug(), machine.plug()
    with atoll.open_device(**arguments) as handle:
        assert (handle.type, handle.path) == (corals[which].bus, corals[which].path)
        assert [bool(coral.owned) for coral in corals] == [i == which for i in range(3)]


def test_what_is_not_there(machine):
    machine.plug()
    for name in ("pci", "usb:1", "/dev/apex_0", "abacus"):
        with pytest.raises(atoll.DeviceError, match=name):
            atoll.open_device(name)
    for name in ("usb:x", "usb:-1", -1):
        with pytest.raises(atoll.InputError, match="usb:N"):
            atoll.open_device(name)


def test_a_device_closes_with_its_last_reference(coral):
    first, second = atoll.open_device(), atoll.open_device(coral.path)
    net = atoll.compile(models.small())
    watching = atoll.opened_devices()
    assert watching == [first] == [second]
    first.close()
    first.close()
    assert (first.ready, second.ready) == (False, True)
    del second
    assert net.run(*models.noise(net))
    del net
    gc.collect()
    assert not coral.owned
    assert (atoll.opened_devices(), watching[0].ready) == ([], False)


def test_an_exclusive_device_is_only_its_handles(machine):
    first, second = machine.plug(), machine.plug()
    with atoll.open_device(exclusive=True) as own:
        assert (own.exclusive, atoll.opened_devices()) == (True, [])
        with pytest.raises(atoll.DeviceError, match="exclusively"):
            atoll.open_device(first.path)
        with atoll.compile(models.small(), devices=[own]) as mine, atoll.compile(models.small()) as other:
            for net in (mine, other, other):
                net.run(*models.noise(net))
            with pytest.raises(atoll.DeviceError, match="busy"):
                atoll.open_device(exclusive=True)
    assert (first.runs, second.runs) == (1, 2)


def test_options_are_never_silently_ignored(coral):
    with atoll.open_device(Performance="Low") as first, atoll.open_device(performance="low") as second:
        assert first == second == atoll.open_device()
        with pytest.raises(atoll.DeviceError, match="another performance_expectation"):
            atoll.open_device(Performance="Max")


def test_threads_may_open_and_close_at_once(coral):
    def visit(_):
        with atoll.open_device() as handle:
            return handle.ready and handle in atoll.opened_devices()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(visit, range(100)))
    assert not coral.owned


@pytest.mark.parametrize("options", [{}, {"always_dfu": True}])
def test_another_processes_device_is_left_undisturbed(machine, coral, options):
    coral.taken = True
    with pytest.raises(atoll.DeviceError, match="busy"):
        atoll.open_device(**options)
    other = machine.plug(coral.bus)
    with atoll.compile(models.small()) as net:
        net.run(*models.noise(net))
    assert (coral.log, other.runs) == ([], 1)


def test_dropping_a_net_frees_its_coral_at_once_though_another_was_busy(machine):
    taken, free = machine.plug(), machine.plug()
    taken.taken = True
    gc.disable()
    try:
        net = atoll.compile(models.small())
        assert free.owned
        del net
        assert not free.owned
    finally:
        gc.enable()


def test_root_does_not_take_a_card_that_the_kernel_would_give_it(machine):
    card = machine.plug("pci")
    (card.folder / "device_owner").write_text("4321\n")
    with pytest.raises(atoll.DeviceError, match="busy: process 4321"):
        atoll.open_device()
    assert not card.log


def test_large_pages_are_refused_with_the_remedy(machine, monkeypatch):
    machine.plug("pci")
    monkeypatch.setattr(mmap, "PAGESIZE", 16384)
    with pytest.raises(atoll.DeviceError, match="kernel8"):
        atoll.open_device()


def test_temperature(machine):
    stick, card = machine.plug(), machine.plug("pci")
    (card.folder / "temp").write_text("48300\n")
    with atoll.open_device("usb") as usb, atoll.open_device("pci") as pci:
        stick.registers[0x1A0DC] = 471 << 16
        assert (usb.temperature, pci.temperature) == pytest.approx((48.3, 48.3))
        assert [stick.registers[r] & 0xFF for r in (0x1A0D0, 0x1A0D8, 0x1A0DC)] == [0x80, 7, 1]
        stick.unplug()
        assert usb.temperature is None


def test_the_defaults_are_safe(machine):
    stick = machine.plug()
    with atoll.open_device(dfu_firmware=machine.firmware) as handle:
        assert stick.registers[0x1A318] >> 28 == 0x5
        assert handle.options["watchdog_timeout_ns"] > 0
        assert tuple(handle.options) == EdgeTpuOptions._fields
    assert not stick.logged("dfu")


def test_the_spellings_of_edgetpu_h(machine):
    stick = machine.plug()
    spelled = {"Performance": "Max", "Usb.AlwaysDfu": "True", "Usb.MaxBulkInQueueLength": "0"}
    with atoll.open_device(**spelled, **{"usb.dfu_firmware": machine.firmware}):
        assert (stick.registers[0x1A318] >> 28, stick.image, len(stick.posted[0x81])) == (0, FIRMWARE, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"version": 2},
        {"verbosity": 11},
        {"Performance": "Turbo"},
        {"Usb.AlwaysDfu": "maybe"},
        {"Usb.MaxBulkInQueueLength": "257"},
        {"bulk_in_queue_capacity": 0},
        {"watchdog_timeout_ns": 0.5},
        {"public_key": b"no key"},
        {"public_key": "no file"},
        {"clock": "High"},
    ],
)
def test_a_bad_option_is_named_before_anything_is_opened(machine, options):
    stick = machine.plug()
    with pytest.raises(atoll.InputError, match=next(iter(options))):
        atoll.open_device(**options)
    assert not stick.log


@pytest.mark.parametrize(
    ("options", "reads", "overlaps"),
    [
        ({}, 32, True),
        ({"bulk_in_queue_capacity": 8}, 8, True),
        ({"enable_queued_bulk_in_requests": False}, 1, True),
        ({"enable_queued_bulk_in_requests": False, "enable_overlapping_bulk_in_and_out": False}, 1, False),
    ],
)
def test_the_read_queue_and_overlap(machine, options, reads, overlaps):
    stick = machine.plug()
    with atoll.open_device(**options), atoll.compile(models.small(size=1 << 21)) as net:
        [x] = models.noise(net)
        assert net.run(x)[0].tobytes() == models.expected(x)
    assert (stick.most_reads, bool(stick.overlaps)) == (reads, overlaps)


def test_low_speed_is_refused(machine):
    machine.plug(speed="low")
    with pytest.raises(atoll.DeviceError, match="low speed"):
        atoll.open_device()


@pytest.mark.parametrize("figure", [{"tpu_frequency_hz": 10}, {"host_to_tpu_bps": 1}])
def test_the_users_figures_decide_whether_a_deadline_can_be_met(coral, figure):
    executables = models.invented()
    executables[1]["cycles"] = 1000
    with atoll.open_device(**figure), atoll.compile(models.bare_graph(models.pack(executables))) as net:
        inputs = models.noise(net)
        net.run(*inputs)
        coral.held = True
        ahead = net.submit(*inputs)
        with pytest.raises(atoll.DeadlineError, match="refused"):
            net.run(*inputs, timeout=60)
        coral.resume()
        ahead.result(20)


def test_real_time_admission_on_both_buses(coral):
    with (
        atoll.open_device() as handle,
        atoll.compile(models.small()) as camera,
        atoll.compile(models.small()) as job,
    ):
        handle.realtime = True
        camera.set_timing(fps=0.01, longest=1)
        job.set_timing(longest=200)
        camera.run(*models.noise(camera))
        with pytest.raises(atoll.DeadlineError):
            job.run(*models.noise(job))
        handle.realtime = False
        assert job.run(*models.noise(job))


def test_with_a_public_key_only_signed_packages_load(coral, tmp_path):
    (private, public), (stranger, strangers_public) = generate_keys(), generate_keys()
    (tmp_path / "key.pub").write_bytes(public)
    with atoll.compile(models.small()) as net:
        for name, key in (("signed", private), ("foreign", stranger), ("unsigned", None)):
            net.save(tmp_path / name, private_key=key)
    with atoll.open_device(public_key=tmp_path / "key.pub") as handle:
        for devices in (None, [handle]):
            for source in (models.small(), tmp_path / "unsigned", tmp_path / "foreign"):
                with pytest.raises(atoll.PackageError):
                    atoll.compile(source, devices=devices)
        with pytest.raises(atoll.PackageError):
            atoll.compile(tmp_path / "foreign", public_key=strangers_public)
        assert not coral.logged("chunk")
        for arguments in ({"devices": [handle]}, {"public_key": public}):
            with atoll.compile(tmp_path / "signed", **arguments) as net:
                assert net.run(*models.noise(net))


def test_verbosity_and_version(coral, monkeypatch, caplog):
    monkeypatch.setattr(logs, "_verbosity", None)
    with caplog.at_level(logging.NOTSET, "atoll"):  # Restores the level.
        atoll.open_device(verbosity=1).close()
        eventually(lambda: f"opened {coral.path}" in caplog.text)
    assert manager.version() == f"BuildLabel(atoll {atoll.__version__}), RuntimeVersion(14)"


def test_the_cpu_is_a_device_too(machine):
    with atoll.open_device("cpu", watchdog_timeout_ns=2 * 10**9) as handle, atoll.open_device("cpu"):
        assert (handle.ready, HOST.watchdog, atoll.opened_devices()) == (True, 2, [handle])
        assert atoll.compile(models.twin(), devices=[handle]).plan[0].device == "cpu"
        with pytest.raises(atoll.InputError, match="always_dfu"):
            atoll.open_device("cpu", always_dfu=True)
    assert (HOST.watchdog, atoll.opened_devices()) == (None, [])
