"""Code generators read strides off `views` and `pieces`, so these must neither copy nor leave gaps."""

import numpy as np
import pytest

from atoll import operators
from tests.operators.cases import CASES


def of_family(family):
    return [case for case in CASES if isinstance(operators.lookup(case.operator), family)]


def scattered(array):
    """The same values, with gaps between them and the axes in reverse order in memory."""
    spread = np.zeros([2 * size + 1 for size in array.shape], array.dtype, order="F")
    view = spread[(*[slice(1, None, 2)] * array.ndim, ...)]
    view[...] = array
    return view


@pytest.mark.parametrize("case", of_family(operators.Selection), ids=str)
def test_selections_are_views(case):
    node = case.node()
    operators.infer(node)
    operator = operators.operator_of(node)
    x = scattered(case.arrays[operator.source])
    for view, wanted in zip(operator.views(node, x), case.evaluate(), strict=True):
        assert view.size == 0 or np.may_share_memory(view, x)
        np.testing.assert_array_equal(view.ravel(), wanted.ravel())


@pytest.mark.parametrize("case", of_family(operators.Assembly), ids=str)
def test_pieces_are_views_that_cover_the_output_once(case):
    node = case.node()
    operators.infer(node)
    inputs = [scattered(array) for array in case.arrays]
    writes = scattered(np.zeros(node.output.shape, np.int32))
    for target, source in operators.operator_of(node).pieces(node, writes, *inputs):
        target += 1
        if source.ndim and source.size:
            assert source.shape == target.shape
            assert any(np.may_share_memory(source, x) for x in inputs)
    assert (writes == 1).all()
