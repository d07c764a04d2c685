import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_mutated_models_run_or_are_refused():
    command = [sys.executable, "-m", "tests.formats.fuzz", "--cases", "300"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = json.loads(result.stdout)
    assert counts["ran"] > 50 and counts["refused"] > 50
