"""Which atoll this is."""

import os
from functools import cache

__version__ = "0.1.0"

# Those that decide what the cache holds.
_FOLDERS = (
    "compiler",
    "devices",
    "formats",
    "graph",
    "operators",
    "passes",
    "sizing",
    "store",
    "system",
    "tasks",
)


@cache
def source_stamp(root: str = os.path.dirname(__file__)) -> str:
    """This changes whenever atoll is installed from other source, or edited in a checkout."""
    if os.path.isfile(record := f"{root}-{__version__}.dist-info/RECORD"):  # It has each file's hash.
        from xxhash import xxh3_128_hexdigest

        with open(record, "rb") as file:
            return xxh3_128_hexdigest(file.read())
    # A frozen or zipped program has no source to edit, and its version says all.
    folders, total = [path for part in _FOLDERS if os.path.isdir(path := f"{root}/{part}")], 0
    for folder in folders:
        for entry in os.scandir(folder):
            if entry.name.endswith(".py"):
                total += (entry.stat().st_mtime_ns + 1) * entry.stat().st_size
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
    return f"{__version__}-{total:x}"
