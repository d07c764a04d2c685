"""What WHERE and UNIQUE become once their results have room."""

from __future__ import annotations

from atoll.devices.cpu.generating.kernels.listing import KeyListing, TruthListing
from atoll.devices.cpu.generating.lowering.context import lowers
from atoll.devices.fusion.language import I32, U8
from atoll.devices.fusion.lowering.context import Lowering
from atoll.devices.fusion.views import View
from atoll.graph import Node
from atoll.operators.searches import ListFirsts, ListTruths


def _row(low: Lowering, node: Node, more: int = 0) -> View:
    count, places = node.outputs[:2]
    low.clear(row := View.new((places.size + 2 + more,), I32))
    low.values[count], low.values[places] = row.spliced(0), row.slice(0, 1, places.size)
    return row


@lowers(ListTruths)
def list_truths(low: Lowering, node: Node) -> None:
    truths = low.view(node.input(0))._replace(dtype=U8)
    low.launch(TruthListing(0, node.outputs[1].size), [truths, _row(low, node)])


@lowers(ListFirsts)
def list_firsts(low: Lowering, node: Node) -> None:
    (keys, live), room = map(low.view, node.operands), node.outputs[1].size
    row = _row(low, node, keys.size + KeyListing.slots(keys.size))
    low.launch(KeyListing(0, room), [keys, live.inserted(0, 1), row])
    low.values[node.outputs[2]] = row.slice(0, room + 2, keys.size)
