"""The examples in the README and the manual run as they stand."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from atoll.cli.options import DEMO

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    """Each fenced block's first line number and text."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [(text.count("\n", 0, match.start(1)), match[1]) for match in found]


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.name)


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder that holds the bundled model, its sample and its labels."""
    for name in ("model.tflite", "sample.png", "labels.txt"):
        shutil.copy(DEMO / name, tmp_path)

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, f"{arguments}\n{done.stderr}"

    return run


@pages_with("python")
def test_python_examples(page, python, tmp_path):
    script = ""
    for line, code in blocks(page, "python"):
        script += "\n" * (line - script.count("\n")) + code  # So a traceback gives the page's line.
    (tmp_path / "example.py").write_text(script, encoding="utf-8")
    python("example.py")


@pages_with("console")
@pytest.mark.slow
def test_command_examples(page, python):
    commands = [c for _, code in blocks(page, "console") for c in re.findall(r"^\$ (atoll .*)", code, re.M)]
    assert commands, "a console block shows atoll commands, each after '$ '"
    for command in commands:
        python("-m", *shlex.split(command, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not os.path.exists(page.parent / link)] == []
