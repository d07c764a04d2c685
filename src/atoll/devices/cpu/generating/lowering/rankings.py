"""Operators that take the best values first: top-k and suppression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atoll.devices.cpu.generating.kernels.ranking import Ranking
from atoll.devices.cpu.generating.kernels.suppression import Suppression
from atoll.devices.cpu.generating.kernels.tournament import key_type, level_sizes
from atoll.devices.cpu.generating.lowering.context import lowers
from atoll.devices.fusion.language import F32, I32
from atoll.devices.fusion.lowering import terms
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.lowering.gathers import picked
from atoll.devices.fusion.lowering.moves import mixed
from atoll.devices.fusion.views import Storage, View, merged, reshaped
from atoll.graph import Node, Tensor
from atoll.operators import operator_of
from atoll.operators.reductions import TopK
from atoll.operators.suppression import NEGATIVE_SIGMA, Suppress


def _rows(low: Lowering, tensor: Tensor, axes: int) -> View:
    """The tensor with so many of its last axes as one dense row."""
    view = low.view(tensor)
    shape = (*tensor.shape[:-axes], int(np.prod(tensor.shape[-axes:])))
    rows = view.reshape(shape)
    return rows if rows and (rows.strides[-1] == 1 or shape[-1] == 1) else reshaped(low.dense(view), shape)


def _scratch(free: Sequence[int], count: int, dtype: np.dtype) -> View:
    return View(Storage(count * dtype.itemsize, local=True), dtype, (count,), (1,)).inserted(0, *free)


def _tree(low: Lowering, values: View) -> View:
    count = sum(level_sizes(low.target.lanes, values.shape[-1]))
    return _scratch(values.shape[:-1], count, key_type(values.dtype))


@lowers(TopK, unless=mixed)
def top(low: Lowering, node: Node) -> None:
    (best, indices), values = node.outputs, _rows(low, node.input(0), 1)
    places = View.new(best.shape, I32)
    views = merged([values._replace(zero=None), _tree(low, values), places], 0, best.rank - 1)
    low.launch(Ranking(len(views[0].shape) - 1), views)
    low.define(best, picked(values, best.rank - 1, best.shape, places))
    low.define(indices, places if indices.dtype == I32 else terms.from_stored(places, indices))


@lowers(Suppress)
def suppress(low: Lowering, node: Node) -> None:
    operator, (boxes, given, settings) = operator_of(node, Suppress), node.operands
    *free, classes, count = given.shape
    soft = settings.data is None or bool(settings.data[2] != 0)
    kernel = Suppression(0, count, classes, operator.limit, operator.most_of_a_class, operator.reaching, soft)
    values = _rows(low, settings, 1)
    if soft:
        holds = terms.formula("GREATER_EQUAL", values.with_axes([(3, 0)], 2), terms.filled(low, 0.0, 3))
        values = low.temporary(terms.required(low, node, values, holds, 3, NEGATIVE_SIGMA), (3,))
    scores, out = _rows(low, given, 2), View.new((*free, 2, operator.limit), I32)
    views = [
        _rows(low, boxes, 2).broadcast((*free, 4 * count)),
        scores,
        values.inserted(0, *free),
        _tree(low, scores),
        _scratch(free, kernel.notes(low.target.lanes), I32),
        out,
    ]
    views = merged(views, 0, len(free))
    low.launch(replace(kernel, free=len(views[0].shape) - 1), views)
    low.define(node.output, out.spliced(len(free)))
    low.define(node.outputs[1], out.spliced(len(free), shift=operator.limit)._replace(dtype=F32))
