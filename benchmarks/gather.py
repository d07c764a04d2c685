"""Real models from outside the corpus, taken out of their wheels: `python -m benchmarks.gather FOLDER`.

`gathered.csv` lists them, with the licence that each package states. Those in `FOLDER/tuned` may guide
changes to atoll. Those in `FOLDER/aside` are only ever timed, to show how it does on a model that is new to
it. The halves were dealt in turn before any was run, by package and then by the SHA-256 of the file's name.
"""

from __future__ import annotations

import argparse
import csv
import io
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from zipfile import ZipFile

# Nothing is installed, so any interpreter's wheel will do, and all the packages have one for this.
DOWNLOAD = (
    "pip download -q --no-deps --only-binary :all: --python-version 3.10 --platform manylinux2014_x86_64"
)


def members(archive: ZipFile, names: set[str]) -> Iterator[tuple[str, bytes]]:
    """The files with these names, in any folder and in any archive within."""
    for path in archive.namelist():
        if path.endswith(".zip"):
            yield from members(ZipFile(io.BytesIO(archive.read(path))), names)
        elif Path(path).name in names:
            yield Path(path).name, archive.read(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rows = csv.DictReader(Path(__file__).with_name("gathered.csv").read_text().splitlines())
    for package, wanted in groupby(rows, lambda row: row["package"]):
        halves = {row["file"]: folder / row["half"] for row in wanted}
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([sys.executable, "-m", *DOWNLOAD.split(), "-d", scratch, package], check=True)
            with ZipFile(next(Path(scratch).iterdir())) as wheel:
                found = dict(members(wheel, set(halves)))
        for name, half in halves.items():
            half.mkdir(parents=True, exist_ok=True)
            (half / name).write_bytes(found[name])
            print(half / name)


if __name__ == "__main__":
    main()
