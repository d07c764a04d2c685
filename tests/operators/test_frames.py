"""SAMPLE_FRAME on tables of any content. tests/tasks/test_frames.py has it on real ones."""

import numpy as np
import pytest

import atoll
from atoll.graph.sampling import MAX_TAPS, Column, Row, Setting
from atoll.system.processor import targets_here
from atoll.tasks.pixels import ImageLayout
from atoll.tasks.preparing import from_frame
from atoll.tasks.stored import PortKind

LENGTH = 500


def nets(layout, target=None):
    height, width, channels, planar = layout
    shape = (1, channels, height, width) if planar else (1, height, width, channels)
    graph = from_frame(PortKind(shape, "uint8"), layout, None)
    return atoll.compile(graph, devices=["cpu"], target=target), atoll.compile(graph, devices=["reference"])


def arguments(layout, seed):
    """Anything that stays within the planes."""
    random = np.random.default_rng(seed)
    rows = random.integers(0, LENGTH // 2 - 8, (layout.height, MAX_TAPS, Row.COUNT), np.int32)
    columns = random.integers(0, LENGTH // 2, (MAX_TAPS, Column.COUNT, layout.width), np.int32)
    rows[..., Row.FRACTION] = random.integers(-100, 600, rows.shape[:2])
    columns[:, Column.FRACTION] = random.integers(-100, 600, columns.shape[::2])
    settings = random.integers(-(1 << 17), 1 << 18, Setting.COUNT, np.int32)
    settings[: Setting.FILL] = *random.integers(-1, MAX_TAPS + 2, 2), seed % 2
    return [*random.integers(0, 256, (3, LENGTH), np.uint8), rows, columns, settings]


@pytest.mark.parametrize(
    ("layout", "target"),
    [
        (ImageLayout(5, 19, 3), None),
        *(pytest.param(ImageLayout(5, 19, 3), target, marks=pytest.mark.slow) for target in targets_here()),
        (ImageLayout(3, 3, 1), None),
        pytest.param(ImageLayout(2, 8, 4), None, marks=pytest.mark.slow),
        pytest.param(ImageLayout(400, 333, 3, planar=True), None, marks=pytest.mark.slow),
    ],
)
def test_generated_code_gives_the_bits_of_the_definition(layout, target):
    cpu, reference = nets(layout, target)
    for seed in range(8 if layout.height < 100 else 2):
        given = arguments(layout, seed)
        np.testing.assert_array_equal(cpu.run(*given)[0], reference.run(*given)[0])


@pytest.mark.parametrize("offset", [LENGTH, -1, 2**31 - 1])
@pytest.mark.parametrize(
    ("table", "place"),
    [
        *((3, (4, 1, field)) for field in (Row.TOP, Row.BOTTOM, Row.SECOND, Row.THIRD)),
        *((4, (1, field, 18)) for field in (Column.START, Column.CHROMA)),
    ],
)
def test_nothing_is_read_outside_a_plane(table, place, offset):
    given = arguments(layout := ImageLayout(5, 19, 3), 1)
    given[3][..., Row.FRACTION], given[5][:2], given[table][place] = 0, 2, offset
    for net in nets(layout):
        with pytest.raises(atoll.InputError, match="outside the frame"):
            net.run(*given)


def test_a_plane_may_end_with_its_last_window_and_no_sooner():
    given = arguments(layout := ImageLayout(5, 19, 3), 0)
    given[3][...], given[4][...] = 10, 20
    for net in nets(layout):
        for _ in range(5):  # Also on the fast path.
            net.run(given[0][:38], *given[1:])
        with pytest.raises(atoll.InputError, match="outside the frame"):
            net.run(given[0][:37], *given[1:])
        with pytest.raises(atoll.InputError, match="needs shape"):
            net.run(given[0][:0], *given[1:])
