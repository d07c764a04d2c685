"""Builds the small wheel from the full project's source and lists, so that neither is written twice."""

import sys
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # hatchling depends on it there.

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "src/atoll"
# Folders that are of no use without the libraries that this wheel leaves out.
LEFT_OUT = {
    "cli",
    "formats/onnx",
    "demo",
    "service",
    "devices/cpu/generating",
    "devices/cuda/generating",
    "devices/fusion",
}
KEPT = {"cli/__init__.py", "cli/launching.py", "cli/terminal.py"}


class Lists(MetadataHookInterface):
    def update(self, metadata: dict[str, object]) -> None:
        whole = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
        project, small = whole["project"], whole["tool"]["atoll"]["small"]
        needs = {Requirement(line).name: line for line in project["dependencies"]}
        metadata.update({name: project[name] for name in ("license", "requires-python", "scripts")})
        metadata["dependencies"] = [needs[name] for name in small["dependencies"]]
        metadata["optional-dependencies"] = {
            name: project["optional-dependencies"][name] for name in small["extras"]
        }


class Files(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, dict[str, str]]) -> None:
        for path in sorted(SOURCE.rglob("*")):
            name = path.relative_to(SOURCE)
            wanted = name.as_posix() in KEPT or LEFT_OUT.isdisjoint(map(Path.as_posix, name.parents))
            if wanted and path.is_file() and "__pycache__" not in name.parts:
                build_data["force_include"][str(path)] = f"atoll/{name.as_posix()}"
        build_data["extra_metadata"][str(ROOT / "LICENSE")] = "LICENSE"
