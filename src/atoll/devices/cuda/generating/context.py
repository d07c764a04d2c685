"""The kernels and the rules that lowering has on a GPU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from atoll.devices.cuda.cards import Card
from atoll.devices.cuda.generating.sweep import Fold, sweep
from atoll.devices.fusion.expressions import Recipe, Term
from atoll.devices.fusion.lowering.context import Lowering, Shared
from atoll.devices.fusion.lowering.placement import Placement
from atoll.devices.fusion.lowering.rules import COMMON, Rules
from atoll.devices.fusion.needs import Stop
from atoll.devices.fusion.views import Storage, View

RULES = Rules(COMMON)


def _repeated_word(term: Term, out: View) -> int | None:
    """The four bytes that `out` would hold throughout, if the term is one constant."""
    if not isinstance(term, View) or term.buffer.data is None or out.dtype.itemsize > 4:
        return None
    if any(stride for _, stride in term.runs()):
        return None
    value = term.array().flat[:1]
    if out.zero is not None:
        value = value.astype(np.int32) - (term.zero or 0) + out.zero
    return int(value.astype(out.dtype).repeat(4 // out.dtype.itemsize).view(np.uint32)[0])


class CudaLowering(Lowering):
    def __init__(self, shared: Shared, placement: Placement, card: Card) -> None:
        super().__init__(shared, placement)
        self.card = card
        # Storage that a workspace fills once and never lends out, so that padding costs a run nothing.
        self.fills: dict[Storage, int] = {}

    def store(self, term: Term, out: View) -> View:
        word = _repeated_word(term, out)
        if word is not None and self.fills.setdefault(out.buffer, word) == word:
            return out
        return super().store(term, out)

    def compute(self, recipe: Recipe, views: list[View]) -> None:
        self.launch(*sweep(self.card, recipe, None, views))

    def reduce(
        self, body: Recipe, fold: str, dtype: np.dtype, last: Recipe, views: list[View], stops: Sequence[Stop]
    ) -> None:
        self.launch(*sweep(self.card, last, Fold(body, fold, dtype), views))
