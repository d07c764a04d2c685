"""Python runs this as it starts whenever a drop-in's `install` has put this folder on PYTHONPATH."""

import os
import sys
from importlib import import_module


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    for name in filter(None, os.environ.get("ATOLL_DROP_INS", "").split(os.pathsep)):
        try:
            drop_in = import_module(f"atoll.{name}")
        except ImportError:  # Another Python, without atoll, runs as it always did.
            continue
        drop_in.install()

    # The system may have a module of this name, which this one hid.
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_start()
