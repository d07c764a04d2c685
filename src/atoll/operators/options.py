"""The options of TensorFlow's custom operators, which are a FlexBuffers map."""

from __future__ import annotations

from functools import lru_cache
from itertools import islice

import numpy as np

from atoll.errors import ModelError
from atoll.operators.definition import Operator, require

MAX_OPTIONS = 64


class Optioned(Operator):
    custom_options: bytes = b""

    def options(self, **defaults: float) -> dict[str, float]:
        """These options, each an int or a float as its default is. Any other is refused."""
        return dict(_read(self.custom_options, tuple(defaults.items())))


@lru_cache(maxsize=64)
def _read(options: bytes, defaults: tuple[tuple[str, float], ...]) -> dict[str, float]:
    from flatbuffers import flexbuffers

    values = dict(defaults)
    try:
        table = flexbuffers.GetRoot(options).AsMap
        keys = [key.AsKey for key in islice(table.Keys, MAX_OPTIONS + 1)]
        for key, default in defaults:
            try:
                entry = table[key]
            except KeyError:
                continue
            if not entry.IsNull:
                number = entry.AsFloat if entry.IsFloat or isinstance(default, float) else entry.AsInt
                values[key] = int(number) if isinstance(default, int) else float(np.float32(number))
    except Exception:  # The library has no error of its own for damaged bytes.
        raise ModelError("its options are not a FlexBuffers map of numbers") from None
    require(len(keys) <= MAX_OPTIONS, f"has more than {MAX_OPTIONS} options")
    for key in keys:  # TensorFlow's notes on a node, such as `_output_types`, come along with its options.
        known = key in values or key in ("name", "device") or key.startswith("_")
        require(known, f"has the option {key[:80]!r}, which atoll does not know")
    return values
