"""Elementwise work that has not been given to a kernel yet.

The leaves of an expression all have as many elements as it has, and are matched in row-major order whatever
their shapes. So a reshape is free, and any kernel can take an expression as its first or its last step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from atoll.devices.fusion.views import View


class Producer:
    """The results of a kernel that is yet to be emitted, as they stand in its registers."""

    @property
    def slight(self) -> bool:
        """Whether a few more results at the edges cost less than another pass over them all."""
        return False

    def emit(self, expression: Term, out: View) -> None:
        """Emit the kernel, with an expression that has this producer as a leaf as its last step."""
        raise NotImplementedError


class Expression:
    """`function(v, *arguments, *settings)`, where the function is one of `steps`."""

    __slots__ = ("arguments", "function", "producer", "settings", "weight")

    def __init__(
        self, function: Callable[..., Any], *arguments: Term, settings: tuple[Any, ...] = ()
    ) -> None:
        self.function, self.arguments, self.settings = function, arguments, settings
        self.weight: int = 1 + sum(map(weight, arguments))
        self.producer: Producer | None = next(filter(None, map(producer, arguments)), None)


Term = View | Producer | Expression


def weight(term: Term) -> int:
    """How many steps and leaves it has, shared ones counted each time."""
    return term.weight if isinstance(term, Expression) else 1


def producer(term: Term) -> Producer | None:
    return term.producer if isinstance(term, Expression) else term if isinstance(term, Producer) else None


def substituted(term: Term, replace: Callable[[Any], Term]) -> Term:
    """With each leaf replaced."""
    done: dict[Term, Term] = {}

    def visit(term: Term) -> Term:
        if term not in done:
            if isinstance(term, Expression):
                done[term] = Expression(term.function, *map(visit, term.arguments), settings=term.settings)
            else:
                done[term] = replace(term)
        return done[term]

    return visit(term)


class Operation(NamedTuple):
    """With no function it is a leaf: the operand that `arguments` numbers, or with none the producer."""

    function: Callable[..., Any] | None
    arguments: tuple[int, ...]
    settings: tuple[Any, ...] = ()


class Recipe(NamedTuple):
    """An expression without its memory, so that layers which differ only in their numbers share code."""

    steps: tuple[Operation, ...]
    operands: int

    def functions(self) -> Iterator[Callable[..., Any]]:
        return (step.function for step in self.steps if step.function)


def flatten(term: Term) -> tuple[Recipe, list[View]]:
    steps: list[Operation] = []
    views: list[View] = []
    places: dict[Term, int] = {}

    def visit(term: Term) -> int:
        if term not in places:
            if isinstance(term, Expression):
                steps.append(Operation(term.function, tuple(map(visit, term.arguments)), term.settings))
            elif isinstance(term, View):
                steps.append(Operation(None, (len(views),)))
                views.append(term)
            else:
                steps.append(Operation(None, ()))
            places[term] = len(steps) - 1
        return places[term]

    visit(term)
    return Recipe(tuple(steps), len(views)), views
