"""Views name the same elements as NumPy's own."""

import math

import numpy as np
import pytest

from atoll.devices.fusion.views import View, common_shape, merged

pytestmark = pytest.mark.parametrize("seed", range(4))


def twins(seed, count=50):
    """Views, each with an array that was sliced, turned and repeated in the same ways."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        shape = random.choice([1, 2, 3, 4, 6], random.integers(1, 5)).tolist()
        array = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        view = View.constant(array)
        for _ in range(random.integers(3)):
            axis = int(random.integers(array.ndim))
            start, order = int(random.integers(array.shape[axis])), random.permutation(array.ndim).tolist()
            view, array = [
                (view.slice(axis, start, array.shape[axis] - start), np.split(array, [start], axis)[1]),
                (view.transpose(order), array.transpose(order)),
                (view.inserted(axis, 2), np.stack([array, array], axis)),
            ][random.integers(3)]
        yield view, array


def test_moves_and_extent(seed):
    for view, array in twins(seed):
        np.testing.assert_array_equal(view.array(), array, strict=True)
        np.testing.assert_array_equal(view.broadcast((3, *view.shape)).array(), [array] * 3)
        assert view.extent() == (4 * array.min(), 4 * array.max() + 4)
        assert view.footprint() == 4 * np.unique(array).size


def test_a_reshape_is_refused_only_where_numpy_would_copy(seed):
    for view, array in twins(seed):
        for first in (n for n in range(1, array.size + 1) if array.size % n == 0):
            shape = (first, 1, array.size // first)
            found = view.reshape(shape)
            assert (found is not None) == np.shares_memory(view.array().reshape(shape), view.buffer.data)
            if found:
                np.testing.assert_array_equal(found.array(), array.reshape(shape), strict=True)
                assert found.same(view)


def test_merging_axes_keeps_the_order_of_every_view(seed):
    for view, array in twins(seed):
        dense = View.constant(array)
        both = merged([view, dense], 0, array.ndim)
        assert both[0].shape == both[1].shape == common_shape([view, dense])
        assert len(both[0].shape) == max(len(view.runs()), 1)
        for each in both:
            np.testing.assert_array_equal(each.array().ravel(), array.ravel())
