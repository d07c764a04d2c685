"""Hash the machine code that atoll generates, so that a refactoring can show that it changed none.

    python scripts/hash_kernels.py > before.txt     # Then make the change.
    python scripts/hash_kernels.py | diff before.txt -

Each line has a digest of a model's kernels, one of the tables that call them, and one of its packed weights.
"""

import argparse
import hashlib
import os
from pathlib import Path

import atoll
from atoll.devices.cpu import CpuDevice

CORPUS = Path(os.environ.get("ATOLL_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "models"
PARTS = (("kernel",), ("calls", "tasks", "stages", "jumps"), ("weights",))


class Hashing(CpuDevice):
    def __init__(self):
        self.digests = [hashlib.sha256() for _ in PARTS]

    def compile(self, *arguments):
        artifact = super().compile(*arguments)
        for digest, sections in zip(self.digests, PARTS, strict=True):
            for name, data in artifact.sections.items():
                if name.startswith(sections):
                    digest.update(data)
        return artifact


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, help="by default, the corpus")
    parser.add_argument("--target", action="append", help="by default, avx2; may be repeated")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    corpus = [path for path in sorted(CORPUS.glob("*.tflite")) if not path.stem.endswith("_edgetpu")]
    if not (models := arguments.models or corpus):
        parser.error(f"the corpus is not at {CORPUS}; name some models, or set ATOLL_SHARED")
    for path in models:
        for target in arguments.target or ["avx2"]:
            device = Hashing()
            settings = {"target": target, "threads": arguments.threads, "cache": False}
            atoll.compile(path, devices=[device, "reference"], **settings).close()
            print(*(digest.hexdigest()[:16] for digest in device.digests), target, path.stem, flush=True)


if __name__ == "__main__":
    main()
