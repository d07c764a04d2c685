"""A stick's registers: waking the chip, putting it to sleep, its alarms and its temperature."""

from __future__ import annotations

import time

from atoll.devices.edgetpu.options import LEVELS
from atoll.devices.edgetpu.transport import HALT, RUN, SCALAR_CORE_RUN_CONTROL, Transport, attempts, log
from atoll.devices.edgetpu.usb.link import UsbLink
from atoll.errors import DeviceError

# 32 bits wide. The comments give the names in Google's driver.
BULK_CREDITS = 0x1907C  # gcbb_credit0
REVISION = 0x1A000  # omc0_00
SENSOR_CLOCK, THERMAL_WARNING, THERMAL_SHUTDOWN, SENSOR = 0x1A0D0, 0x1A0D4, 0x1A0D8, 0x1A0DC  # omc0_d0 to dc
PHY, CLOCK_GATE, POWER, BOOT_STATUS = 0x1A30C, 0x1A314, 0x1A318, 0x1A33C  # scu_ctrl_0, 2, 3 and 7
BUS_MONITORS = (0x1A500, 0x1A600)  # slv_abm_en and mst_abm_en
BUS_ERRORS, BUS_ERROR_MASK = (0x40, 0x44), 0x58  # From each monitor.
SELF_TEST = 0x1A704  # rambist_ctrl_1

# 64 bits wide. They are in the core, and must be left alone while it sleeps.
CORE = 0x40000
DEEP_SLEEP, IDLE = 0x40020, 0x4A000
CHUNK_LENGTH, REPORTED_TAGS, MANY_ENDPOINTS = 0x4C058, 0x4C148, 0x4C160
ALARMS = (0x4C060, 0x4C070, 0x4C080, 0x4C090, 0x4C0A0)  # Each one's status follows it.
FATAL, SHUTDOWN, BUS_ERROR, SELF_TEST_DONE, WARNING = range(5)

CLOCKS = dict(zip(LEVELS, (0xF, 0x6, 0x5, 0x0), strict=True))
GATED, FORCED_ON = 1, 2
WAKE, SLEEP = 2, 3
POWER_STATE, ASLEEP = 3 << 8, 2 << 8
SENSOR_OFF = 1023


def field(value: int, high: int, low: int) -> int:
    return (value & (2 << high) - 1) >> low


class Registers(Transport):
    """The half of the USB transport that uses only the control endpoint."""

    link: UsbLink

    def read(self, register: int) -> int:
        width = 4 if register < CORE else 8
        data = self.link.get(0xC0, int(width == 4), register & 0xFFFF, register >> 16, width)
        if len(data) != width:
            raise DeviceError(f"a read of register {register:#x} was cut short")
        return int.from_bytes(data, "little")

    def write(self, register: int, value: int) -> None:
        width = 4 if register < CORE else 8
        self.link.put(
            0x40, int(width == 4), register & 0xFFFF, register >> 16, value.to_bytes(width, "little")
        )

    def update(self, register: int, *fields: tuple[int, int, int]) -> None:
        """Write a register back with new values in some fields, each given as (high bit, low bit, value)."""
        value = self.read(register)
        for high, low, new in fields:
            value ^= (field(value, high, low) ^ new) << low
        self.write(register, value)

    def is_awake(self) -> bool:
        return field(self.read(POWER), 23, 22) != SLEEP

    def _sleep(self) -> None:
        value = self.read(POWER)
        if field(value, 23, 22) != SLEEP:
            self.write(POWER, value | SLEEP << 22)
            self.poll(POWER, ASLEEP, POWER_STATE)
            self.write(BULK_CREDITS, 0xF)
            self.write(BULK_CREDITS, 0)

    def start(self, descriptors: bool, chunk: int) -> None:
        """Reset the core by a spell of sleep, and set it running."""
        self.update(PHY, (13, 8, 0))
        if field(self.read(CLOCK_GATE), 19, 18) == GATED:
            self.update(CLOCK_GATE, (19, 18, FORCED_ON))
        self._sleep()
        self.update(POWER, (23, 22, WAKE), (31, 28, CLOCKS[self.options.performance_expectation]))
        self.poll(POWER, 0, POWER_STATE)
        self.poll(SCALAR_CORE_RUN_CONTROL, 0)
        self.write(IDLE, 1)
        self.select_all_tiles()
        self.write(DEEP_SLEEP, 0x1E02)
        self.update(CLOCK_GATE, (19, 18, GATED))
        log.debug("%s has fuse revision %d", self.path, self.read(REVISION) >> 24)
        self.write(REPORTED_TAGS, 0xFF if descriptors else 0xF0)
        self.write(MANY_ENDPOINTS, 0)
        self.write(CHUNK_LENGTH, chunk // 8)
        self.run_control(RUN)
        for alarm in ALARMS:
            self.write(alarm, 1)
        self.update(THERMAL_WARNING, (31, 31, 1))
        self.update(SELF_TEST, (22, 20, 0), (18, 16, 0))
        self.update(BOOT_STATUS, (19, 16, 0))
        self._monitor_bus(True)
        self.update(THERMAL_SHUTDOWN, (31, 31, 1))

    def stop(self) -> None:
        for alarm in ALARMS[1:]:
            self.write(alarm, 0)
        self.update(THERMAL_WARNING, (31, 31, 0))
        self.update(SELF_TEST, (22, 20, 7))
        self.update(BOOT_STATUS, (19, 18, 3))
        self._monitor_bus(False)
        self.update(THERMAL_SHUTDOWN, (31, 31, 0))
        self.write(ALARMS[FATAL], 0)
        self.run_control(HALT)
        self._sleep()

    def _monitor_bus(self, on: bool) -> None:
        for monitor in BUS_MONITORS:
            self.write(monitor, int(on))
        for monitor in BUS_MONITORS:
            self.write(monitor + BUS_ERROR_MASK, 3 * on)

    def answer(self, report: int) -> None:
        """Attend to each alarm in a report from the interrupt endpoint."""
        for alarm, control in enumerate(ALARMS):
            if not report >> alarm & 1:
                continue
            if alarm == FATAL:
                self.check_errors()
            elif alarm == BUS_ERROR:
                log.warning("the Edge TPU at %s had an error on its internal bus", self.path)
                self._restart_monitors()
            elif alarm == SELF_TEST_DONE:
                self.update(SELF_TEST)  # The raised bits are cleared by writing them.
                self.update(BOOT_STATUS)
            else:
                level, raised = ("warning", 31) if alarm == WARNING else ("shutdown", 30)
                log.warning(
                    "the Edge TPU at %s is too hot (thermal %s); cool it, or lower its clock",
                    self.path,
                    level,
                )
                value = self.read(SENSOR)
                self.write(SENSOR, value | field(value, raised, raised) << raised - 2)
            self.write(control + 8, 0)

    def _restart_monitors(self) -> None:
        for monitor in BUS_MONITORS:
            for error in BUS_ERRORS:
                if self.read(monitor + error) == 1:
                    self.write(monitor, 0)
                    self.write(monitor, 1)

    def temperature(self) -> float | None:
        if not self.read(SENSOR) & 1:
            self.update(SENSOR_CLOCK, (7, 7, 1))
            self.update(THERMAL_SHUTDOWN, (2, 0, 7))
            time.sleep(1e-4)  # The sensor needs this long to power up.
            self.update(SENSOR, (0, 0, 1))
        for _ in attempts(0.05):
            if (code := field(self.read(SENSOR), 25, 16)) not in (0, SENSOR_OFF):
                return (662 - code) * 0.25 + 0.55
        return None
