"""The driver against recordings of libedgetpu. ATOLL_TRACES names another folder of them.

Each scenario is played again through atoll's public interface, on a simulated device that starts as the
recorded one did. Where libedgetpu aborted, hung or refused without need, the traffic must match up to that
point, and atoll must then do better.
"""

import hashlib
import json
import os
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import usb1

import atoll
from atoll.devices.edgetpu.image import link
from atoll.devices.edgetpu.package import ChipPackage
from atoll.devices.edgetpu.schema import unwrap
from atoll.runtime.scheduler import SCHEDULER
from tests import corpus
from tests.edgetpu import models
from tests.edgetpu.simulator import eventually
from tests.edgetpu.simulator.coral import by_run, label, stream

FOLDER = Path(os.environ.get("ATOLL_TRACES") or corpus.ROOT / "edgetpu" / "traces")
# Where libedgetpu's defaults differ from atoll's.
DEFAULTS = {
    "watchdog_timeout_ns": 0,
    "max_scheduled_work_ns": -1,
    "always_dfu": True,
    "performance_expectation": "High",
}
ACKNOWLEDGEMENTS = (0x485C8, 0x486A8)  # Where they fall among the other writes depends on timing.
ARRANGING_IOCTLS = (0x40047F01, 0x4020DC07, 0xC020DC0B, 0x4010DC01)


def digest(data):
    return hashlib.sha256(data).hexdigest()


def payload(record):
    return record.get("sha256") or digest(bytes.fromhex(record["hex"]))


@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.jsonl")) or [None], ids=lambda path: path and path.stem
)
@pytest.mark.slow
def test_recording(path, machine, monkeypatch):
    if path is None:
        assert "ATOLL_TRACES" not in os.environ, f"there is no .jsonl file in {FOLDER}"
        path = corpus.shared("edgetpu", "traces")
    scenario, *records = map(json.loads, path.read_text().splitlines())
    replay = Replay(machine, monkeypatch, scenario)
    comparable, whole = replay.play(records)
    compare = compare_usb if scenario["bus"] == "usb" else compare_pcie
    for ours, theirs in compare(replay.coral, records[:comparable]):
        assert (ours if whole else ours[: len(theirs)]) == theirs
    check_links(records, [package for _, package in replay.loaded.values()])


class Replay:
    def __init__(self, machine, monkeypatch, scenario):
        self.monkeypatch = monkeypatch
        self.coral = machine.plug(
            "usb" if scenario["bus"] == "usb" else "pci", answer=by_run, **scenario["device"]
        )
        self.options = {**DEFAULTS, "dfu_firmware": machine.firmware, **scenario["options"]}
        self.handle, self.loaded, self.nets, self.calls, self.futures = None, {}, {}, {}, {}
        self.warm = set()  # The models that have run.

    def play(self, records):
        """How many records atoll's traffic must match, and whether there may be no more of it."""
        comparable, whole, fault = len(records), True, None
        for position, record in enumerate(records):
            op, name = record["op"], record.get("name")
            if op == "process":
                self.outlive()
                return min(comparable, position if fault is None else fault), False
            if op == "device" and record["action"] in ("hold", "drop_events", "resume"):
                fault = None if record["action"] == "resume" else position
            if op == "callback":
                eventually(lambda: len(self.coral.logged("open")) > 1 and self.handle.ready)
                whole = False
            elif op == "return" and name == "run":
                if not self.check_run(record):
                    call = records.index(self.calls[record["request"]])
                    comparable, whole = min(comparable, call), False
            elif op == "call" and name == "run":
                self.run(record)
            elif op == "return":
                getattr(self, name)(record)
            elif op in ("load", "device", "clock", "enumerated", "interrupt"):
                getattr(self, op)(record)
            elif op == "in" and record["ep"] == 0x83:
                self.coral.signal(int.from_bytes(bytes.fromhex(record["hex"]), "little"))
                eventually(lambda: not self.coral.waiting[0x83] and self.coral.posted[0x83])
        return comparable, whole

    def open(self, record):
        if record["ok"]:
            self.handle = atoll.open_device(self.coral.path, **self.options)
        else:
            with pytest.raises((atoll.DeviceError, atoll.InputError)):
                atoll.open_device(self.coral.path, **self.options)

    def close(self, record):
        while self.nets:
            self.nets.popitem()[1].close()
        self.handle.close()
        assert not self.coral.owned

    def enumerated(self, record):
        assert record["path"] in [device.path for device in atoll.list_devices()]

    def load(self, record):
        choices = models.options_in(corpus.ROOT / record["file"])
        options = next(each for each in choices if digest(unwrap(each)) == record["package_sha256"])
        self.loaded[record["model"]] = options, ChipPackage(memoryview(unwrap(options)))

    def net(self, model, rows=1):
        if (model, rows) not in self.nets:
            graph = models.bare_graph(self.loaded[model][0], rows)
            self.nets[model, rows] = atoll.compile(graph, devices=[self.handle], cache=False)
        return self.nets[model, rows]

    def run(self, record):
        request, rows = record["request"], 1 + max(given["element"] for given in record["inputs"])
        net = self.net(record["model"], rows)
        data = {port.name: [None] * rows for port in net.inputs}
        for given in record["inputs"]:
            name, row = given["name"], given["element"]
            data[name][row] = stream(f"input/{request}/{row}/{name}", given["len"])
        # These arrays are read-only, so nothing can flip signs in them.
        inputs = [np.frombuffer(b"".join(data[p.name]), p.dtype).reshape(p.shape) for p in net.inputs]
        self.calls[request], future = record, Future()
        try:
            if self.coral.held:
                future = net.submit(*inputs, priority=record["priority"])
            else:
                future.set_result(net.run(*inputs, priority=record["priority"]))
        except atoll.Error as error:
            future.set_exception(error)
        self.futures[request] = net, future

    def check_run(self, record):
        """False if libedgetpu's refusal was needless, and atoll has run the request."""
        net, future = self.futures.pop(record["request"])
        model = self.calls[record["request"]]["model"]
        package = self.loaded[model][1]
        if record["ok"]:
            self.warm.add(model)
            results = dict(zip((port.name for port in net.outputs), future.result(30), strict=True))
            ours = {(name, i): digest(row) for name, rows in results.items() for i, row in enumerate(rows)}
            assert ours == {
                (output["name"], output["element"]): payload(output) for output in record["outputs"]
            }
        elif record["error"] == "Cancelled":
            assert isinstance(future.exception(30), atoll.DeviceError)
            eventually(lambda: self.handle.ready)
        elif record["error"] == "Deadline exceeded" and (model in self.warm or not package.caching):
            assert isinstance(future.exception(30), atoll.DeadlineError)
        else:  # Incomplete hints on USB, or parameters to send in real-time mode.
            assert len(future.result(30)) == len(package.main.outputs)
            return False
        return True

    def outlive(self):
        for _, future in self.futures.values():
            assert isinstance(future.exception(30), atoll.DeviceError)
        if not self.coral.plugged:
            eventually(lambda: not self.handle.ready)
            self.coral.replug()
        self.coral.resume()
        eventually(lambda: len(self.coral.logged("reset")) > 1 and self.handle.ready)
        with atoll.compile(models.small(), devices=[self.handle], cache=False) as net:
            expected = stream(f"output/{self.coral.runs}/0/y", 16)
            assert net.run(*models.noise(net))[0].tobytes() == expected

    def set_timing(self, record):
        fps, longest, tolerance = (record[key] for key in ("fps", "met_ms", "tolerance_ms"))
        timing = [None if v < 0 else v / unit for v, unit in ((fps, 1), (longest, 1000), (tolerance, 1000))]
        if record["ok"]:
            self.net(record["model"]).set_timing(*timing)
        else:
            with pytest.raises(atoll.InputError):
                self.net(record["model"]).set_timing(*timing)

    def set_realtime(self, record):
        self.handle.realtime = record["on"]  # libedgetpu refuses this on USB.
        assert self.handle.realtime == record["on"]

    def verify_signature(self, record):
        assert not record["ok"]  # It never can. `test_manager` covers atoll's signatures.

    def clock(self, record):
        self.monkeypatch.setattr(SCHEDULER, "clock", lambda: 1000 * record["us"])

    def interrupt(self, record):
        if record["number"] not in (0, 4):  # Those two come of running.
            self.coral.signal(record["number"])
            eventually(lambda: not self.coral.is_signalling())

    def device(self, record):
        coral, action = self.coral, record["action"]
        if action == "set":
            coral.registers[int(record["offset"], 16)] = int(record["value"], 16)
        elif action == "hold":
            coral.held = True
        elif action == "drop_events":
            coral.drops_events = True
        elif action == "timeout":
            coral.end_all(usb1.TRANSFER_TIMED_OUT)
            eventually(lambda: coral.posted[0x82] and coral.posted[0x83])
        else:
            getattr(coral, action)()


def compare_usb(stick, records):
    """Pairs of what the stick saw and what the recording says that it should have."""
    controls = [(bytes.fromhex(r["setup"]), r) for r in records if r["op"] == "control"]
    writes = [
        (int.from_bytes(setup[2:6], "little"), int.from_bytes(bytes.fromhex(r["hex"]), "little"))
        for setup, r in controls
        if setup[0] == 0x40
    ]
    yield stick.logged("write"), writes
    dfu = [(s, payload(r) if s[0] == 0x21 else digest(b"")) for s, r in controls if s[0] in (0x21, 0xA1)]
    yield [(setup, digest(data)) for setup, data in stick.logged("dfu")], dfu

    # A message may be cut into transfers in any way, so ours are joined and cut as theirs were.
    sent, chunks = b"".join(data for (data,) in stick.logged("out")), iter(stick.logged("chunk"))
    ours, theirs, start = [], [], 0
    for record in records:
        if record["op"] == "out":
            piece, start = sent[start : start + record["len"]], start + record["len"]
            linked = "unlinked_sha256" in record
            ours.append(digest(next(chunks, [b""])[0] if linked else piece))
            theirs.append(record["unlinked_sha256"] if linked else payload(record))
    yield [*ours, *(["more"] if sent[start:] else [])], theirs


def compare_pcie(card, records):
    def of(op):
        return [record for record in records if record["op"] == op]

    writes = [(int(r["offset"], 16), int(r["value"], 16)) for r in of("write64")]
    for wanted in (False, True):
        yield [
            [w for w in both if (w[0] in ACKNOWLEDGEMENTS) == wanted]
            for both in (card.logged("write"), writes)
        ]
    ioctls = [(int(r["request"], 16), r["fields"]) for r in of("ioctl")]
    assert {(number, len(fields)) for number, fields in card.logged("ioctl")} >= {
        (n, len(f)) for n, f in ioctls
    }
    assert {number for number, _ in card.logged("ioctl")} == {number for number, _ in ioctls}
    yield (
        [
            (n, fields[: 1 if n == 0x4010DC01 else 4])
            for n, fields in card.logged("ioctl")
            if n in ARRANGING_IOCTLS
        ],
        [
            (n, tuple(int(f, 16) for f in fields if f != "eventfd"))
            for n, fields in ioctls
            if n in ARRANGING_IOCTLS
        ],
    )
    yield [digest(bits) for (bits,) in card.logged("chunk")], [r["unlinked_sha256"] for r in of("fetch")]
    yield (
        [(buffer, offset, digest(data)) for buffer, offset, data in card.logged("data")],
        [(r["buffer"], r["offset"], payload(r)) for r in of("dma_read")],
    )


def check_links(records, packages):
    """With libedgetpu's addresses, the linker must give libedgetpu's bytes."""
    stored = {}
    for package in packages:
        for executable in filter(None, (package.caching, package.main)):
            for chunk, fields in zip(executable.chunks, executable.links, strict=True):
                stored.setdefault(digest(chunk), []).append((chunk, fields))
    for record in records:
        if "links" in record:
            results = []
            for chunk, fields in stored[record["unlinked_sha256"]]:
                bits = memoryview(bytearray(chunk))
                for field in fields:
                    link(bits, field, int(record["links"].get(label(field.buffer), "0"), 16))
                results.append(digest(bits))
            assert payload(record) in results
