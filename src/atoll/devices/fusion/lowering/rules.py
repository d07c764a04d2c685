"""Which function lowers each operator, and what its kernels can take in."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from atoll.graph import Node
from atoll.operators import lookup

Lower = TypeVar("Lower", bound=Callable[[Any, Node], None])


class Rule(NamedTuple):
    lower: Callable[[Any, Node], None]
    refusal: Callable[[Node], str | None]
    takes_expressions: bool  # Whether its first input can be computed on the way in.


class Rules:
    """One device's rules. Where it has none for an operator, those of `common` apply."""

    def __init__(self, common: Rules | None = None) -> None:
        self._rules: ChainMap[str | type, Rule] = common._rules.new_child() if common else ChainMap()

    def lowers(
        self,
        *keys: str | type,
        unless: Callable[[Node], str | None] = lambda node: None,
        takes_expressions: bool = False,
    ) -> Callable[[Lower], Lower]:
        """Register a function for operators by name, or for whole families."""

        def register(function: Lower) -> Lower:
            self._rules.update(dict.fromkeys(keys, Rule(function, unless, takes_expressions)))
            return function

        return register

    def find(self, node: Node) -> Rule | None:
        keys: tuple[str | type, ...] = (node.operator, *type(lookup(node.operator)).__mro__)
        return next((self._rules[key] for key in keys if key in self._rules), None)


COMMON = Rules()
lowers = COMMON.lowers
