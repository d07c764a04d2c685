"""Why an Edge TPU cannot be used, found out without disturbing whoever is using it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from atoll.devices.edgetpu import chips, firmware, pcie
from atoll.devices.edgetpu.transport import BusyError, ForbiddenError, Found
from atoll.devices.edgetpu.usb import link
from atoll.devices.shelter import sheltered
from atoll.errors import DeviceError

PCI_DEVICES = "/sys/bus/pci/devices"
RULES_FILE = "/etc/udev/rules.d/99-edgetpu.rules"


class Diagnosis(NamedTuple):
    state: str  # In a word or two.
    advice: list[str]


def examine(found: Found) -> Diagnosis:
    advice = []
    if found.speed in ("low", "full", "high"):
        advice.append(
            f"It is on a USB 2 link or slower ({found.speed} speed), where transfers take several times as "
            "long. Use a USB 3 port and cable."
        )
    if held := [chip for chip in chips.opened() if chip.path == found.path]:
        return Diagnosis("open" if held[0].ready else "recovering", advice)
    try:
        sheltered(lambda: _claim_briefly(found))
    except BusyError as error:
        return Diagnosis(
            "busy", [_sentence(error), "Stop that process, or share the device with `atoll serve`.", *advice]
        )
    except ForbiddenError:
        return Diagnosis("no permission", [*_permission_advice(found), *advice])
    except DeviceError as error:
        return Diagnosis("failed", [_sentence(error), *advice])
    if not found.firmware:
        try:
            firmware.load()
        except DeviceError as error:
            return Diagnosis("needs firmware", [_sentence(error), *advice])
        advice.append("It is in its boot loader, and is sent its firmware when it is opened.")
    return Diagnosis("free", advice)


def _claim_briefly(found: Found) -> None:
    if found.type == "pci":
        os.close(pcie.open_node(found.path))
    else:
        with contextlib.closing(link.UsbLink(found.path)) as stick:
            stick.attach()


def _permission_advice(found: Found) -> list[str]:
    rules, group = (link.UDEV_RULES, "plugdev") if found.type == "usb" else ((pcie.UDEV_RULE,), "apex")
    return [
        f"This user has no permission to open it. Put this udev rule in {RULES_FILE}:",
        *(f"  {rule}" for rule in rules),
        "Then run these, log in again, and plug the device in again or reboot:",
        f"  sudo groupadd -f {group} && sudo usermod -aG {group} $USER",
        "  sudo udevadm control --reload-rules && sudo udevadm trigger",
    ]


def survey(found: list[Found]) -> list[str]:
    """What is wrong with the buses themselves, and so may hide a device."""
    advice = []
    try:
        sheltered(link.find)
    except DeviceError as error:
        advice.append(_sentence(error))
    cards = [folder.name for folder in sorted(Path(PCI_DEVICES).glob("*")) if _is_edge_tpu(folder)]
    if len(cards) > sum(each.type == "pci" for each in found):
        advice.append(
            f"A PCIe card is present ({', '.join(cards)}) without a /dev/apex node, so the apex kernel "
            "module is not loaded. Install gasket-dkms for this kernel, and run `sudo modprobe apex`."
        )
    elif not found:
        advice += [
            "A USB stick shows in `lsusb` as 1a6e:089a or 18d1:9302. If not, try another cable or port.",
            "A PCIe card shows in `lspci -nn` as 1ac1:089a, and needs the apex kernel module.",
            "A container needs /dev/bus/usb or /dev/apex_0 passed in.",
        ]
    try:
        firmware.load()
    except DeviceError:
        if all(each.firmware for each in found) and (not found or any(each.type == "usb" for each in found)):
            advice.append(
                "No firmware is kept, and a stick needs it after each power-up. Run `atoll firmware`."
            )
    return advice


def _is_edge_tpu(folder: Path) -> bool:
    try:
        return [(folder / name).read_text().strip() for name in ("vendor", "device")] == ["0x1ac1", "0x089a"]
    except OSError:
        return False


def _sentence(error: Exception) -> str:
    return f"{str(error)[:1].upper()}{str(error)[1:]}."
