"""Whole models through `atoll.compile` and `net.run`, on both buses."""

import mmap
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import atoll
from atoll.devices.edgetpu import pcie
from tests.edgetpu import models
from tests.edgetpu.simulator import eventually


def test_the_operators_around_it_run_on_the_cpu(coral):
    with atoll.compile(models.compiled("movenet_lightning_192_int8")) as net:
        [image] = models.noise(net)
        kept = image.copy()
        [points] = net.run(kept)
        assert [step.operators for step in net.plan if step.device == "edgetpu"] == [(models.OPERATOR,)]
        assert len(net.plan) >= 3
    assert points.shape == (1, 1, 17, 3)
    assert np.array_equal(kept, image)
    assert coral.runs == 1


def test_an_input_is_not_changed_by_sign_conversion(coral):
    executables = models.invented()
    executables[1]["inputs"][0]["type"] = 8
    with atoll.compile(models.bare_graph(models.pack(executables))) as net:
        x = np.arange(-8, 8, dtype=np.int8).reshape(1, 16)
        assert net.run(x)[0].tobytes() == models.expected(np.arange(120, 136, dtype=np.uint8))
    assert x.tolist() == [list(range(-8, 8))]


def test_state_goes_from_each_run_to_the_next(coral):
    path = models.compiled("lstm_mnist_int8")
    zero_point = atoll.load(path).nodes[0].inputs[1].zero_point
    with atoll.compile(path) as net, atoll.compile(models.bare_graph(*models.options_in(path))) as bare:
        [x] = models.noise(net)
        state = [np.full((1, 20), zero_point, np.int8), np.zeros((1, 20), np.int16)]
        answers = []
        for _ in range(3):
            answer, *state = bare.run(x.reshape(1, -1), *state)
            answers.append(answer.tobytes())
        assert len(set(answers)) == 3
        stream = net.stream()
        assert [net.run(x)[0].tobytes() for _ in range(3)] == answers
        assert stream.run(x)[0].tobytes() == answers[0]
        net.reset()
        assert net.run(x)[0].tobytes() == answers[0]


def test_descriptor_mode_begins_when_a_model_needs_it(machine):
    stick = machine.plug()
    with atoll.compile(models.small()) as plain:
        [x] = models.noise(plain)
        plain.run(x)
        assert stick.registers[0x4C148] == 0xF0
        with atoll.compile(models.compiled("lstm_mnist_int8")) as recurrent:
            for _ in range(2):
                recurrent.run(*models.noise(recurrent))
                assert plain.run(x)[0].tobytes() == models.expected(x)
    assert [value for register, value in stick.logged("write") if register == 0x4C148] == [0xF0, 0xFF]


def test_results_are_the_callers_own(coral):
    with atoll.compile(models.small()) as net:
        [x], [other], out = models.noise(net), models.noise(net, 1), net.allocate("y")
        [first] = net.run(x)
        assert net.run(other, out=[out])[0] is out
        assert (first.tobytes(), out.tobytes()) == (models.expected(x), models.expected(other))


def test_the_cache_packages_and_pickles_hold_the_operator(coral, tmp_path):
    models.small().save(tmp_path / "small.tflite")
    with atoll.compile(tmp_path / "small.tflite", cache=tmp_path / "cache") as net:
        net.save(tmp_path / "small.atoll")
        copy, [x] = pickle.loads(pickle.dumps(net)), models.noise(net)
        assert net.profile(x, runs=2)
    cached = atoll.compile(tmp_path / "small.tflite", cache=tmp_path / "cache")
    assert cached.from_cache
    for other in (cached, copy, atoll.compile(tmp_path / "small.atoll")):
        with other:
            assert other.run(x)[0].tobytes() == models.expected(x)


def test_threads_and_models_share_one_chip(coral):
    nets = [atoll.compile(models.small(seed=seed, token=token)) for seed, token in enumerate((7, 7, 8))]

    def ask(seed):
        [x] = models.noise(nets[0], seed)
        return nets[seed % 3].run(x)[0].tobytes() == models.expected(x)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(ask, range(300)))


def test_higher_priority_goes_first_by_default(coral):
    with atoll.compile(models.small()) as net:
        inputs = [models.noise(net, seed)[0] for seed in range(4)]
        coral.held = True
        futures = [
            net.submit(x, priority=p) for x, p in zip(inputs, ("low", "low", "medium", "high"), strict=True)
        ]
        coral.resume()
        for future in futures:
            future.result(20)
    order = [data for buffer, _, data in coral.logged("data") if buffer.startswith("input")]
    assert order == [inputs[i].tobytes() for i in (0, 3, 2, 1)]


def test_a_missed_deadline_does_not_cost_a_reset(coral):
    with atoll.open_device() as handle, atoll.compile(models.small()) as net:
        [x], [other] = models.noise(net), models.noise(net, 1)
        net.run(x)
        coral.held = True
        with pytest.raises(atoll.DeadlineError):
            net.run(x, timeout=0.05)
        coral.resume()
        assert net.run(other)[0].tobytes() == models.expected(other)
        assert handle.ready
    assert coral.cachings == 1


def test_one_net_spreads_over_all_corals(machine):
    corals = [machine.plug("usb"), machine.plug("usb"), machine.plug("pci")]
    with atoll.compile(models.small()) as net:
        inputs = [models.noise(net, seed)[0] for seed in range(12)]
        for coral in corals:
            coral.held = True
        futures = [net.submit(x) for x in inputs]
        eventually(lambda: all(stick.posted[1] for stick in corals[:2]) and corals[2].registers.get(0x485A8))
        for coral in corals:
            coral.resume()
        assert [future.result(20)[0].tobytes() for future in futures] == list(map(models.expected, inputs))
    assert all(coral.runs for coral in corals)


def test_a_coral_that_is_plugged_in_later_joins_in(machine, monkeypatch):
    monkeypatch.setattr("atoll.devices.edgetpu.pool.REFRESH", 0)
    machine.plug()
    with atoll.compile(models.small()) as net:
        later = machine.plug()
        eventually(lambda: net.run(*models.noise(net)) and later.owned)
    eventually(lambda: not later.owned)


def test_segments_run_as_a_pipeline_each_on_its_own_coral(machine):
    first, second = machine.plug(), machine.plug()
    segments = [models.small(y="between", token=1), models.small(x="between", token=2, seed=1)]
    with atoll.Pipeline(segments) as pipeline:
        inputs = [models.noise(pipeline, seed)[0] for seed in range(6)]
        second.held = True
        futures = [pipeline.submit(x) for x in inputs]
        eventually(lambda: first.runs >= 2)  # While the second is still at the first request.
        second.resume()
        for x, future in zip(inputs, futures, strict=True):
            between = np.frombuffer(models.expected(x, "between"), np.uint8)
            assert future.result(20)[0].tobytes() == models.expected(between)
    assert [(coral.runs, coral.cachings) for coral in (first, second)] == [(6, 1), (6, 1)]


def test_more_chunks_than_the_ring_holds(coral):
    executables = models.invented()
    executables[1]["chunks"] += [{"bits": i.to_bytes(16, "little")} for i in range(300)]
    executables[1]["hints"]["hints"][1:1] = [{"hint": ("ChunkHint", {"index": i + 1})} for i in range(300)]
    with atoll.compile(models.bare_graph(models.pack(executables))) as net:
        [x] = models.noise(net)
        assert [net.run(x)[0].tobytes() for _ in range(2)] == [models.expected(x)] * 2


def test_the_count_of_runs_may_wrap(machine):
    machine.plug("pci", registers={"0x486d0": "0xfffd"})
    with atoll.compile(models.small()) as net:
        [x] = models.noise(net)
        assert {net.run(x)[0].tobytes() for _ in range(4)} == {models.expected(x)}


def test_an_old_apex_module_will_do(machine):
    machine.plug("pci").refused = {0x4028DC0C, 0x40047F01}
    with atoll.compile(models.small()) as net:
        [x] = models.noise(net)
        assert net.run(x)[0].tobytes() == models.expected(x)


def test_registers_are_whole_words_of_the_mapping():
    with mmap.mmap(-1, 4096) as window, pcie.words(window) as words:
        words[1] = 0x8000000000000102
        assert (words.itemsize, window[8:16]) == (8, bytes.fromhex("0201000000000080"))


@pytest.mark.parametrize("size", [1024, 1032, 1536, 65536])
@pytest.mark.parametrize("device", [{}, {"speed": "high"}, {"ragged": 1000}])
@pytest.mark.parametrize(
    "options", [{}, {"force_largest_bulk_in_chunk_size": True}, {"enable_queued_bulk_in_requests": False}]
)
def test_reads_end_with_the_output_whatever_its_size(machine, size, device, options):
    machine.plug(**device)
    with atoll.open_device(**options), atoll.compile(models.small(size=size), cache=False) as net:
        for seed in range(2):
            [x] = models.noise(net, seed)
            assert net.run(x)[0].tobytes() == models.expected(x)


def test_opening_does_not_sleep(machine, monkeypatch):
    stick, card, slept, sleep = machine.plug(mode="dfu"), machine.plug("pci"), [], time.sleep
    bystanders = set(threading.enumerate()) - {threading.current_thread()}

    def noted(seconds):
        if threading.current_thread() not in bystanders:
            slept.append(seconds)
        sleep(seconds)  # Closing counts its patience in pauses, so they must be real.

    monkeypatch.setattr(time, "sleep", noted)
    with atoll.open_device(stick.path, dfu_firmware=machine.firmware), atoll.open_device(card.path):
        assert slept == []


def test_models_without_the_operator_leave_the_coral_alone(coral):
    with atoll.compile(models.twin()):
        assert not coral.log
