"""The corpus of real models, inputs and recordings, which lies outside the repository."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("ATOLL_SHARED", Path(__file__).resolve().parents[2] / "shared"))
# What `.ci/gather.py` downloads.
GATHERED = Path(os.environ.get("ATOLL_MODELS", Path(__file__).resolve().parents[1] / ".models"))


def shared(*parts):
    """A path in the corpus. Without the corpus the test is skipped, or under CI fails."""
    if not (ROOT / "models" / "manifest.json").is_file():
        message = f"the corpus is not at {ROOT}; set ATOLL_SHARED to its folder"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return ROOT.joinpath(*parts)


def gathered(*parts):
    """A path among the downloads. Their tests are long, so they run only where ATOLL_MODELS asks for them."""
    if "ATOLL_MODELS" not in os.environ:
        pytest.skip(
            "needs ATOLL_MODELS; `make test-corpus` and `make test-clients` gather the models and run this"
        )
    return GATHERED.joinpath(*parts)


def model(name):
    return shared("models", f"{name}.tflite")


def manifest():
    """Each model's entry by name, or nothing without the corpus, so that it can parametrise tests."""
    path = ROOT / "models" / "manifest.json"
    entries = json.loads(path.read_text()) if path.is_file() else []
    return {entry["file"].removesuffix(".tflite"): entry for entry in entries}


def cpu_models():
    """Names to parametrise with. Without the corpus there is one, whose test `model` skips or fails."""
    return [name for name in manifest() if not name.endswith("_edgetpu")] or ["corpus"]
