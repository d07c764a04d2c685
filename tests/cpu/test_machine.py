"""From IR to machine code, on several threads."""

import threading
from collections import OrderedDict

import pytest

from atoll.devices.cpu.generating import machine
from atoll.devices.cpu.generating.targets import TARGETS
from atoll.devices.fusion import llvm
from atoll.devices.fusion.language import ir

TARGET = TARGETS["x86-64"]


def returning(number):
    TARGET(module := ir.Module(), "f", 0).finish(number)
    return module


def codes(numbers):
    return [image.code.tobytes() for image in machine.build(map(returning, numbers), TARGET)]


@pytest.fixture
def translated(monkeypatch):
    """The texts that reach LLVM, in a process that has four cores and has compiled nothing."""
    texts, translate = [], llvm.Backend.translate
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    monkeypatch.setattr(machine, "_remembered", OrderedDict())
    monkeypatch.setattr(llvm.Backend, "translate", lambda *a, **k: texts.append(a[1]) or translate(*a, **k))
    return texts


def check(numbers):
    for number, code in zip(numbers, codes(numbers), strict=True):
        assert number.to_bytes(4, "little") in code


def test_images_come_in_order_and_none_is_compiled_twice(translated):
    check([1001, 1002, 1001, *range(1003, 1020)])
    check([1019, 1020, 1002])
    assert len(translated) == len(set(translated)) == 20


def test_only_the_latest_images_are_remembered(translated, monkeypatch):
    monkeypatch.setattr(machine, "_MOST_REMEMBERED", 2)
    for number, count in (1001, 1), (1002, 2), (1001, 2), (1003, 3), (1001, 3), (1002, 4):
        check([number])
        assert len(translated) == count


def test_several_threads_may_compile_at_once(translated):
    results = {}

    def work(first):
        results[first] = codes(range(first, first + 12))

    threads = [threading.Thread(target=work, args=(first,)) for first in (1000, 1006, 1012)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results[1006] == results[1000][6:] + results[1012][:6]
    assert len({*results[1000], *results[1012]}) == 24


def test_the_caller_compiles_if_no_thread_can_start(translated, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(machine, "start_new_thread", refuse)
    check([1001, 1002])


@pytest.mark.parametrize("instruction", ["nonsense", "%x = add i64 %x, 1"])
def test_faulty_code_raises_and_spoils_nothing(instruction, translated):
    v = TARGET(module := ir.Module(), "f", 0)
    v.function.compute(ir.VOID, instruction)
    v.finish()
    with pytest.raises(RuntimeError, match="LLVM refuses"):
        machine.build([returning(1001), module, returning(1002)], TARGET)
    check([1001, 1002])
