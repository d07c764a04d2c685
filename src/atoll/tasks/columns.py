"""What the columns of a detector's table hold, by the nodes that compute them or else by their values.

The nodes are the better witness, but Google's compiler hides them in one Edge TPU operator.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.graph import Node, Tensor
from atoll.tasks.description import PASSIVE, ModelDescription
from atoll.tasks.grids import Size, cell_centres

Makers = Sequence[Node | None]  # For each column.

_DEEPEST = 40  # Nodes between a head's arithmetic and its output.
_SCORERS = ("LOGISTIC", "SOFTMAX")
_LAYERS = ("CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL")


def makers(model: ModelDescription, tensor: Tensor, width: int) -> Makers:
    """The node that computes each of a table's columns, past those that only move or scale values."""
    known: dict[tuple[Tensor, int], Makers] = {}

    def trace(tensor: Tensor, width: int, depth: int) -> Makers:
        if (tensor, width) not in known:
            node = model.producers.get(tensor)
            found = behind(node, tensor, width, depth + 1) if node and depth < _DEEPEST else ()
            known[tensor, width] = found if len(found) == width else [node] * width
        return known[tensor, width]

    def behind(node: Node, tensor: Tensor, width: int, depth: int) -> Makers:
        computed = _computed(model, node)
        if node.operator in PASSIVE | {"TRANSPOSE"}:
            return trace(node.input(0), width, depth)
        if node.operator in ("MUL", "DIV") and len(computed) == 1:
            return trace(computed[0], width, depth)
        if node.operator == "CONCATENATION":
            axis = _differing_axis(tensor, node.input(0))
            if axis is not None and tensor.shape[axis] == width:
                return [maker for part in node.operands for maker in trace(part, part.shape[axis], depth)]
            return trace(node.input(0), width, depth) if width in node.input(0).shape else ()  # Of rows.
        if node.operator in ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V") and len(computed) == 1:
            [whole] = computed
            axis = _differing_axis(tensor, whole)
            if axis is None or tensor.shape[axis] != width:
                return ()
            start = sum(part.shape[axis] for part in node.outputs[: node.outputs.index(tensor)])
            if "SLICE" in node.operator:
                begins = model.constant(node.input(1))
                if begins is None or begins.size != whole.rank:
                    return ()
                start = int(begins.flat[axis])
            return trace(whole, whole.shape[axis], depth)[start:][:width]
        return ()

    return trace(tensor, width, 0)


def box_form_by_nodes(model: ModelDescription, columns: Makers) -> str | None:
    """Whether boxes are "corners" or "centres", or "undecoded" if no grid is added to a layer's outputs."""
    first, third = columns[0], columns[2]
    if first is None or third is None:
        return None
    if first.operator in _LAYERS and third.operator in _LAYERS:
        return "undecoded"
    if first is third or not {first.operator, third.operator} <= {"ADD", "SUB"}:
        return None
    # The corners are the cell's centre less one distance, and plus another.
    if (first.operator, third.operator) == ("SUB", "ADD") and first.input(0) in third.operands:
        return "corners"
    if len(_computed(model, third)) == 1:  # Converters may give each of the two its own copy of the grid.
        return "corners" if third.operator == "ADD" and len(_computed(model, first)) == 1 else None
    return "centres" if first.operator == "ADD" else None  # A size is made of two computed values.


def score_runs(columns: Makers) -> list[int]:
    """How many columns each node gives of the scores that follow the box."""
    runs: list[int] = []
    for before, node in zip([None, *columns[4:]], columns[4:], strict=False):
        if node is None or node.operator not in _SCORERS:
            break
        if node is before:
            runs[-1] += 1
        else:
            runs.append(1)
    return runs


def box_form_by_values(table: np.ndarray, size: Size) -> str | None:
    """Most sizes are less than their centres, whereas corners are in order and hold their own cell."""
    boxes = table[:, :4]
    given = boxes[boxes.any(axis=1)]
    if 4 * np.count_nonzero((given[:, 2:] < given[:, :2]).any(axis=1)) > len(given):
        return "centres"
    if (cells := _cell_positions(size, len(table))) is None:
        return None
    corners = boxes / (size[::-1] * 2) if in_pixels(table) else boxes
    holding = (corners[:, :2] <= cells + 0.05) & (cells - 0.05 <= corners[:, 2:])
    return "corners" if holding.all(axis=1).mean() > 0.9 else None


def first_keypoint(table: np.ndarray, size: Size) -> int | None:
    """The first column after the scores, known as one of a pair that moves across and down with its cell."""
    cells = _cell_positions(size, len(table))
    if cells is None or table.shape[1] < 7:
        return None
    step = len(table) // 256 | 1  # Odd, so that the rows fall all over a grid of even width.
    values, cells = (each[::step] - each[::step].mean(axis=0) for each in (table[:, 5:], cells))
    following = cells.T @ values > 0.8 * np.outer(
        np.linalg.norm(cells, axis=0), np.linalg.norm(values, axis=0)
    )
    pairs = np.flatnonzero(following[0, :-1] & following[1, 1:])
    return 5 + int(pairs[0]) if len(pairs) else None


def in_pixels(table: np.ndarray) -> bool:
    """No centre or first corner of a box that is given in shares of the image lies this far out."""
    return bool((table[:, :2] > 2).any())


def _cell_positions(size: Size, count: int) -> np.ndarray | None:
    """[count, 2]: x and y as shares of the image."""
    cells = cell_centres(size, count)
    return None if cells is None else (cells[1::-1] * cells[2]).T / size[::-1]


def _computed(model: ModelDescription, node: Node) -> list[Tensor]:
    return [tensor for tensor in node.operands if model.constant(tensor) is None]


def _differing_axis(one: Tensor, other: Tensor) -> int | None:
    axes = [axis for axis, (a, b) in enumerate(zip(one.shape, other.shape, strict=False)) if a != b]
    return axes[0] if len(axes) == 1 and one.rank == other.rank else None
