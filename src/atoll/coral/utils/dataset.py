"""Label files."""

import os
import re
from pathlib import Path

from atoll.errors import InputError
from atoll.labels import parse_labels


def read_label_file(file_path: str | os.PathLike[str]) -> dict[int, str]:
    """Each class's name by number, from a plain or a numbered list."""
    data = Path(file_path).read_bytes()
    try:
        return parse_labels(data, os.fspath(file_path))
    except InputError:
        # pycoral refuses no text. It takes each line by itself, and the last name of a class holds.
        lines = [line.decode("utf-8-sig").strip() for line in data.splitlines()]
        matches = [re.fullmatch(r"([0-9]+)[:\s]+(.*)", line) for line in lines]
        return dict((int(m[1]), m[2]) if m else (row, lines[row]) for row, m in enumerate(matches))
