import shutil
import subprocess
import sys
from pathlib import Path

from atoll.formats.tflite import schema
from atoll.operators import OPERATORS
from tests.operators.cases import CASES

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"


def test_the_manual_lists_the_operators_as_they_are_defined(tmp_path):
    """In a new process, where no other test has registered an operator of its own."""
    fresh = Path(shutil.copy(PAGE, tmp_path))
    subprocess.run([sys.executable, "-m", "atoll.operators.catalogue", fresh], check=True)
    assert PAGE.read_text() == fresh.read_text(), "run: python -m atoll.operators.catalogue docs/operators.md"


def test_only_the_builtins_that_the_manual_excludes_are_missing():
    text = ("SKIP_GRAM", "CONCAT_EMBEDDINGS", "HASHTABLE")
    markers = ("CALL", "CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES")
    excluded = (*text, *markers, "STABLEHLO_")
    assert [name for name in schema.CODES if name not in OPERATORS and not name.startswith(excluded)] == []


def test_every_stateless_builtin_is_compared_with_litert():
    # These have tests of their own.
    elsewhere = ("recurrent", "control", "detection", "suppression", "draws", "stablehlo")
    wanted = {
        name
        for name, operator in OPERATORS.items()
        if name in schema.CODES and not any(word in type(operator).__module__ for word in elsewhere)
    }
    assert wanted - {case.operator for case in CASES} == set()
