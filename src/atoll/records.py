"""Named tuples for the modules that every start imports.

`typing.NamedTuple` compiles source code for each class and for each annotation. With a start's classes that
was measured at 2.7 ms, which decides whether a small model starts before it does on LiteRT or after.
"""

from operator import itemgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import NamedTuple as Record
else:

    class Record(tuple):
        def __init_subclass__(cls) -> None:
            if Record in cls.__bases__:
                cls._fields = cls.__match_args__ = tuple(cls.__annotations__)
                cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
                for position, name in enumerate(cls._fields):
                    setattr(cls, name, property(itemgetter(position)))

        def __new__(cls, *values: object, **named: object) -> object:
            if named or len(values) != len(cls._fields):
                rest, known = cls._fields[len(values) :], cls._field_defaults | named
                if len(values) > len(cls._fields) or not named.keys() <= set(rest) <= known.keys():
                    raise TypeError(f"{cls.__name__} takes the fields {', '.join(cls._fields)}, each once")
                values += tuple(known[name] for name in rest)
            return tuple.__new__(cls, values)

        def __getnewargs__(self) -> tuple[object, ...]:
            return tuple(self)

        def __repr__(self) -> str:
            fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
            return f"{type(self).__name__}({fields})"

        def _asdict(self) -> dict[str, object]:
            return dict(zip(self._fields, self, strict=True))

        def _replace(self, **changes: object) -> object:
            return type(self)(**self._asdict() | changes)


__all__ = ["Record"]
