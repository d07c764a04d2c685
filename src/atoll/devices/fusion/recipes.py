"""Writing the code for a recipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from atoll.devices.fusion import steps
from atoll.devices.fusion.expressions import Recipe
from atoll.devices.fusion.vectors import Vectors


def instructions(recipe: Recipe) -> int:
    return len(recipe.steps) + sum(steps.INSTRUCTIONS.get(function, 1) - 1 for function in recipe.functions())


def follow(
    v: Vectors, recipe: Recipe, load: Callable[[int], Sequence[object]], produced: Sequence[object] = ()
) -> list[Any]:
    """Its results at several sites. `load` gives an operand's vector for each, as `produced` has them."""
    results: list[Any] = []
    for function, arguments, settings in recipe.steps:
        if function is None:
            results.append(load(arguments[0]) if arguments else produced)
        elif function in steps.TOGETHER:
            results.append(function(v, *(results[argument] for argument in arguments), *settings))
        else:
            rows = list(zip(*(results[argument] for argument in arguments), strict=True))
            done: dict[tuple[int, ...], Any] = {}  # Sites that share their arguments share the result.
            for row in rows:
                if (key := tuple(map(id, row))) not in done:
                    done[key] = function(v, *row, *settings)
            results.append([done[tuple(map(id, row))] for row in rows])
    return results[-1]
