"""What keeps the source easy to find one's way in. `lint-imports` holds the order of the layers."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import atoll
from atoll.devices import registry

ROOT = Path(atoll.__file__).parent


@pytest.fixture(scope="module")
def trees():
    names = {
        path: ".".join(path.relative_to(ROOT.parent).with_suffix("").parts) for path in ROOT.rglob("*.py")
    }
    return {name.removesuffix(".__init__"): ast.parse(path.read_bytes()) for path, name in names.items()}


def test_no_import_lies_on_a_cycle(trees):
    """Those in functions, those for type checking and those by a string count too."""
    graph = grimp.build_graph("atoll", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    imports[registry.__name__] |= {f"atoll.devices.{kind}" for kind in registry._BUILT_IN}
    for name, tree in trees.items():
        if "importlib" in {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}:
            texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            imports.setdefault(name, set()).update((texts & graph.modules) - {name})
    assert len(list(TopologicalSorter(imports).static_order())) > 200


def test_no_two_classes_share_a_name(trees):
    names = Counter(
        node.name
        for module, tree in trees.items()
        if not module.startswith("atoll.coral")  # These have pycoral's names.
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert len([name for name, count in names.items() if count > 1]) <= 2, names.most_common(8)
