"""Simulated Corals, below libusb's C functions and below the apex node, so that all of the driver runs.

They behave as the device in libedgetpu's recordings does. They compute nothing, and prove nothing of silicon.
"""

import time

import atoll
from atoll.devices.edgetpu import chip, chips, program
from tests.edgetpu.simulator.card import Card, Kernel
from tests.edgetpu.simulator.coral import Library, stream
from tests.edgetpu.simulator.libusb import Libusb
from tests.edgetpu.simulator.stick import Stick

FIRMWARE = stream("firmware", 10783)


def eventually(condition, seconds=20):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.002)
    return result


class Machine:
    """A computer with nothing plugged in yet. `patch` is a `pytest.MonkeyPatch`."""

    def __init__(self, patch, folder, idle_poll=0.005):
        self.library, self.corals = Library(), []
        self.libusb, self.kernel = Libusb(patch), Kernel(patch, folder / "apex")
        self.firmware = folder / "firmware.bin"
        self.firmware.write_bytes(FIRMWARE)
        patch.setenv("XDG_DATA_HOME", str(folder / "data"))
        for name in ("ATOLL_FIRMWARE", "ATOLL_FALLBACK", "USB_ENABLE_BULK_DESCRIPTORS_FROM_DEVICE"):
            patch.delenv(name, raising=False)
        patch.setattr(chip, "IDLE_POLL", idle_poll)
        patch.setattr(program, "ChipPackage", self.library.learn)

    @property
    def device_seconds(self):
        return self.libusb.busy + self.kernel.busy

    def plug(self, bus="usb", **state):
        same = sum(coral.bus == bus for coral in self.corals)
        if bus == "usb":
            coral = Stick(self.library, self.libusb, state.pop("ports", (1, 3 + same)), **state)
        else:
            coral = Card(self.library, self.kernel, same, **state)
        self.corals.append(coral)
        return coral

    def close(self):
        """Fail if the driver broke a rule of the device, or kept something that it had taken."""
        for coral in self.corals:
            coral.resume()
        for opened in list(chips._chips.values()):
            opened.close()
        assert not [handle for handle in atoll.opened_devices() if handle.path]
        assert [broken for coral in self.corals for broken in coral.broken] == []
        assert not any(coral.owned for coral in self.corals)
        eventually(lambda: not self.libusb.contexts)  # A search for chips may be having its last look.
        assert not self.libusb.transfers
