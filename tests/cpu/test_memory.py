"""The memory planner and the linker."""

import ctypes
import itertools

import numpy as np
import pytest

from atoll.devices.cpu.generating import machine
from atoll.devices.cpu.generating.batches import Batch
from atoll.devices.cpu.generating.memory import place_buffers
from atoll.devices.cpu.generating.targets import TARGETS
from atoll.devices.cpu.running.interface import Base
from atoll.devices.fusion.kernel import Launch
from atoll.devices.fusion.language import F32, I32, U8, ir
from atoll.devices.fusion.memory import ALIGNMENT
from atoll.devices.fusion.views import View
from atoll.system.memory import executable_memory
from tests.cpu.harness import NATIVE


def batches_using(*uses):
    return [Batch([Launch(None, views, "", ())], [], 2, 0.0) for views in uses]


def span(memory, view):
    start = memory.operand(view) >> Base.BITS
    return start, start + view.buffer.nbytes


@pytest.mark.parametrize(("threads", "reuse"), [(1, True), (2, True), (1, False)])
@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_live_together_do_not_overlap(seed, threads, reuse):
    random = np.random.default_rng(seed)
    lives = {
        View.new((int(random.choice([1, 63, 64, 65, 1000, 4096])),), U8): (
            start,
            start + random.integers(1, 6),
        )
        for start in random.integers(0, 30, 60)
    }
    uses = [[view for view, life in lives.items() if time in life] for time in range(36)]
    memory = place_buffers(batches_using(*uses), threads, reuse)
    for view in lives:
        assert span(memory, view)[0] % ALIGNMENT == 0
        assert span(memory, view)[1] + ALIGNMENT <= memory.arena
    for one, other in itertools.combinations(lives, 2):
        if not reuse or (lives[one][0] <= lives[other][1] and lives[other][0] <= lives[one][1]):
            first, second = sorted(span(memory, view) for view in (one, other))
            assert first[1] <= second[0]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_chain_takes_the_memory_of_two_links(threads):
    chain = [View.new((4096,), U8) for _ in range(20)]
    assert (
        place_buffers(batches_using(*itertools.pairwise(chain)), threads, True).arena == 2 * 4096 + ALIGNMENT
    )


def test_constants_are_stored_once_and_aligned():
    arrays = [np.arange(size, dtype=I32) + size for size in (1, 100, 3, 17)]
    views = [View.constant(array, name="w") for array in arrays]
    memory = place_buffers(batches_using(views, views), 1, True)
    section, listing = memory.weights()
    assert [entry[0] for entry in listing] == ["w", "w#2", "w#3", "w#4"]
    for view, array in zip(views, arrays, strict=True):
        start, end = span(memory, view)
        assert start % (ALIGNMENT if array.size > 4 else 8) == 0
        np.testing.assert_array_equal(section[start:end].view(I32), array)


def module_with_constants(target, number):
    """f(out) stores a vector that lies among the constants, by calling another function."""
    module = ir.Module()
    inner, outer = target(module, f"inner{number}", 1), target(module, f"f{number}", 1)
    inner.parameters[0].pointer(F32).store(inner.constants(np.arange(4) * 1.5 + number, F32))
    inner.finish(number)
    outer.finish(
        outer.call(inner, outer.parameters[0]) + outer.call(outer.address_of(inner), outer.parameters[0])
    )
    return module


@pytest.mark.parametrize("name", NATIVE)
def test_images_find_their_constants_and_functions_wherever_they_are_laid(name):
    images = machine.build([module_with_constants(TARGETS[name], n) for n in range(50)], TARGETS[name])
    starts = np.cumsum([0, *(image.code.size for image in images)]).tolist()
    assert starts[-1] > 8192
    for gap in (0, 64, 4032):
        code = executable_memory(b"".join([bytes(gap), *(image.code for image in images)]))
        for number, image in enumerate(images):
            address = code.ctypes.data + gap + starts[number] + image.symbols[f"f{number}"]
            out = np.zeros(4, F32)
            assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address)(out.ctypes.data) == 2 * number
            np.testing.assert_array_equal(out, np.arange(4) * 1.5 + number)


@pytest.mark.parametrize("name", ["x86-64", "neon"])
def test_code_that_needs_a_library_is_not_linked(name):
    module = ir.Module()
    v = TARGETS[name](module, "f", 1)
    pointer = v.parameters[0].pointer(F32)
    pointer.store(v.overloaded("llvm.sin", pointer.load()))
    v.finish()
    with pytest.raises(AssertionError, match="sinf"):
        machine.build([module], TARGETS[name])
