import itertools
import logging
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import atoll
from atoll.compiler.partition import partition
from atoll.devices.cpu import CpuDevice
from atoll.devices.protocol import Program
from atoll.graph import Graph, Node, Tensor
from tests.deployment import Accelerator, chain, output_of, start, steps

pytestmark = pytest.mark.usefixtures("folder")

UNARY = ("SIN", "COS", "ABS")
x = np.array([-1, 0.5, 2, 3], np.float32)


def host():
    return Accelerator("host", **dict.fromkeys((*UNARY, "ADD", "WHERE", "CAST"), 10))


@pytest.mark.parametrize(
    ("overhead", "per_byte", "split"), [(1, 0, True), (10, 0, False), (1, 0.2, True), (1, 0.3, False)]
)
def test_it_splits_only_where_that_wins(overhead, per_byte, split):
    devices = [Accelerator(overhead=overhead, per_byte=per_byte, COS=1), host()]
    net = atoll.compile(chain(*UNARY), devices=devices)
    three = [("host", "SIN"), ("accelerator", "COS"), ("host", "ABS")]
    assert steps(net) == (three if split else [("host", *UNARY)])
    assert "accelerator refuses SIN (not built in)" in net.plan[0].reason
    np.testing.assert_allclose(net.run(x)[0], abs(np.cos(np.sin(x))), rtol=1e-6)


def test_the_reason_tells_of_a_faster_device_that_was_not_worth_it():
    net = atoll.compile(chain("COS"), devices=[Accelerator(overhead=100, COS=1), host()])
    assert net.plan[0].reason == "accelerator would save less time than its transfers and overhead take"


@pytest.mark.parametrize(
    ("preference", "device"), [("latency", "fast"), ("throughput", "fast"), ("low_power", "frugal")]
)
def test_the_preference_chooses_between_time_and_energy(preference, device):
    devices = [Accelerator("frugal", SIN=(2, 1)), Accelerator("fast", SIN=(1, 2))]
    assert steps(atoll.compile(chain("SIN"), devices=devices, preference=preference)) == [(device, "SIN")]


def test_a_tie_goes_to_the_device_listed_first():
    devices = [Accelerator("one", SIN=1), Accelerator("two", SIN=1)]
    assert steps(atoll.compile(chain("SIN", "SIN"), devices=devices)) == [("one", "SIN", "SIN")]


def test_branches_share_their_steps():
    b = atoll.Builder()
    source = b.input("x", (4,))
    graph = b.build([b.node("COS", b.add(source, float(k))) for k in range(1, 7)])
    # No one cosine pays for a step, but the six of them do.
    net = atoll.compile(graph, devices=[Accelerator(overhead=20, COS=1), host()])
    assert steps(net) == [("host", *["ADD"] * 6), ("accelerator", *["COS"] * 6)]
    np.testing.assert_allclose(net.run(x), [np.cos(x + k) for k in range(1, 7)], atol=1e-6)


def test_outputs_may_repeat_or_be_inputs_or_constants_or_feed_later_steps():
    b = atoll.Builder()
    source = b.input("x", (4,))
    b.input("unused", (1,))
    sine = b.node("SIN", source)
    graph = b.build([sine, source, b.node("COS", sine), b.constant([1.0, 2.0])])
    graph.outputs.append(graph.outputs[0])
    net = atoll.compile(graph, devices=[Accelerator(COS=1), host()])
    results = net.run(x, np.zeros(1, np.float32))
    assert len(net.plan) == 2
    for got, wanted in zip(results, [np.sin(x), x, np.cos(np.sin(x)), [1, 2], np.sin(x)], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([x, *results], 2))


def test_tensors_of_unknown_size_pass_between_steps():
    b = atoll.Builder()
    places = b.node("WHERE", b.input("x", (4,), "bool"), dtype="int64")
    net = atoll.compile(b.build(b.cast(places, "float32")), devices=[Accelerator(CAST=1), host()])
    assert steps(net) == [("host", "WHERE"), ("accelerator", "CAST")]
    assert net.plan.dynamic and not atoll.compile(chain("SIN")).plan.dynamic
    assert net.run(x > 1)[0].tolist() == [[2], [3]]
    assert net.run(x > 9)[0].shape == (0, 1)


def test_an_explicit_list_names_the_operators_left_over():
    with pytest.raises(atoll.ModelError, match=r"2 x 'SIN'.*not built in.*1 x 'ABS'"):
        atoll.compile(chain("SIN", "COS", "SIN", "ABS"), devices=[Accelerator(COS=1)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": []}, "at least one"),
        ({"devices": ["cpu", "cpu"]}, "only once"),
        ({"devices": ["npu"]}, "no device named 'npu'.*cpu, reference"),
        ({"preference": "fast"}, "latency"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"target": "mmx"}, "avx2"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"input_shapes": [4]}, "one shape for each input"),
        ({"outputs": [1.5]}, "names or numbers"),
        ({"cache": 3.5}, "folder"),
        ({"cache_token": 7}, "token"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(atoll.Error, match=message):
        atoll.compile(chain("SIN"), **settings)


@pytest.mark.parametrize("method", ["refusal", "compile", "load"])
def test_a_device_that_fails_falls_back_once_unless_it_was_listed(method, caplog):
    def fail(*_):
        raise RuntimeError("out of fuses")

    device = Accelerator(SIN=0)
    setattr(device, method, fail)
    atoll.register_device("accelerator", lambda: device, default=True)
    with caplog.at_level(logging.WARNING, "atoll"):
        net = atoll.compile(chain(*["SIN"] * 3, size=4096))
    assert {step.device for step in net.plan} <= {"cpu", "reference"}
    assert ["out of fuses" in record.message for record in caplog.records] == [True]
    np.testing.assert_allclose(net.run(np.ones(4096, np.float32))[0], np.sin(np.sin(np.sin(1))), rtol=1e-5)
    with pytest.raises(atoll.DeviceError, match="out of fuses"):
        atoll.compile(chain("SIN"), devices=["accelerator", "reference"])


def test_a_device_that_fails_to_run_falls_back_unless_it_was_listed(caplog):
    class Broken(Program):
        def runner(self):
            return self.profile

        def profile(self, *_):
            raise atoll.DeviceError("unplugged")

    device = Accelerator(SIN=0)
    device.load = lambda *_: Broken()
    atoll.register_device("accelerator", lambda: device, default=True)
    net = atoll.compile(chain("SIN"))
    assert steps(net) == [("accelerator", "SIN")]
    with caplog.at_level(logging.WARNING, "atoll"):
        for _ in range(3):
            np.testing.assert_allclose(net.run(x)[0], np.sin(x), rtol=1e-5)
    assert len(caplog.records) == 1
    with pytest.raises(atoll.DeviceError, match="unplugged"):
        atoll.compile(chain("SIN"), devices=["accelerator", "cpu"]).run(x)


def test_the_timeout_ends_a_compile_and_is_no_reason_to_fall_back(caplog):
    def forever(graph, options, control):
        while True:
            control.check()
            time.sleep(0.001)

    device = Accelerator(SIN=0)
    device.compile = forever
    atoll.register_device("accelerator", lambda: device, default=True)
    with pytest.raises(atoll.DeadlineError, match=r"0\.2 s"):
        atoll.compile(chain("SIN"), timeout=0.2)
    assert not caplog.records


def test_another_package_adds_a_device_through_an_entry_point(tmp_path):
    (information := tmp_path / "plugin-1.dist-info").mkdir()
    (information / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
    (information / "entry_points.txt").write_text("[atoll.devices]\nnpu = plugin:make\n")
    (tmp_path / "plugin.py").write_text(
        "from tests.deployment import Accelerator\nmake = lambda name: Accelerator(name, SIN=1)"
    )
    code = """
        from tests.deployment import chain
        print(atoll.compile(chain("SIN"), devices=["npu:left"]).plan[0].device)
    """
    assert output_of(start(code, PYTHONPATH=str(tmp_path))) == "left"


def random_graph(random, count):
    tensors, nodes = [Tensor("x", (4,), np.dtype("int8"))], []
    for _ in range(count):
        operands = [tensors[-1], tensors[random.integers(len(tensors))]]
        tensors.append(Tensor("t", (int(random.integers(1, 9)),), np.dtype("int8")))
        nodes.append(Node(UNARY[random.integers(3)], operands, [tensors[-1]]))
    return Graph(tensors[:1], tensors[-1:], nodes)


def parts_of(graph, devices):
    offers = [[device.refusal(node) or device.cost(node) for device in devices] for node in graph.nodes]
    return [part[:2] for part in partition(graph, devices, offers, "latency")]


def total(graph, parts):
    cost = 0
    for device, positions in parts:
        nodes = [graph.nodes[position] for position in positions]
        made, read = {node.output for node in nodes}, {t for node in nodes for t in node.operands}
        wanted = {*graph.outputs, *(t for node in graph.nodes if node not in nodes for t in node.operands)}
        cost += device.overhead.seconds + sum(device.cost(node).seconds for node in nodes)
        cost += sum(device.transfer(tensor.nbytes).seconds for tensor in (read - made) | (made & wanted))
    return cost


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_no_other_placement_of_a_chain_with_skips_costs_less(seed):
    random = np.random.default_rng(seed)
    graph = random_graph(random, 5)
    devices = [
        Accelerator(name, *random.uniform(0, [4, 0.5]), **{k: random.uniform(0, 10) for k in UNARY[skip:]})
        for name, skip in (("a", 0), ("b", 1), ("c", 0))
    ]
    able = [[device for device in devices if not device.refusal(node)] for node in graph.nodes]
    least = min(
        total(graph, [(d, list(run)) for d, run in itertools.groupby(range(5), placement.__getitem__)])
        for placement in itertools.product(*able)
    )
    assert total(graph, parts_of(graph, devices)) == pytest.approx(least)


def test_ten_times_the_nodes_take_about_ten_times_the_work():
    class Counting(Accelerator):
        calls = 0

        def transfer(self, nbytes):
            Counting.calls += 1
            return super().transfer(nbytes)

    calls = []
    for count in (300, 3000):
        Counting.calls = 0
        devices = [Counting("a", 3, 0.1, SIN=1, COS=3, ABS=2), Counting("b", 1, 0.2, SIN=3, COS=1, ABS=2)]
        parts_of(random_graph(np.random.default_rng(0), count), devices)
        calls.append(Counting.calls)
    assert calls[1] < 14 * calls[0]


@pytest.mark.parametrize("fault", [AssertionError("a bug"), ImportError("No module named 'llvmlite'")])
@pytest.mark.parametrize("method", ["refusal", "compile", "load"])
def test_a_fault_of_the_cpu_device_raises_and_never_becomes_a_run_in_numpy(monkeypatch, method, fault):
    def fail(*_):
        raise fault

    monkeypatch.setattr(CpuDevice, method, fail)
    with pytest.raises(atoll.DeviceError, match=str(fault)):
        atoll.compile(chain("SIN"))
