"""The rules of the source tree that `lint-imports` cannot state."""

import ast
import collections
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = sorted(ROOT.glob("gfcr_jax/**/*.py"))
CLIENTS = [
    file for folder in ("benchmarks", "configs", "examples") for file in ROOT.glob(f"{folder}/**/*.py")
]


def nodes(file, kind):
    return [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind)]


def imported(file):
    yield from (each.name for node in nodes(file, ast.Import) for each in node.names)
    yield from (f"{node.module}.{each.name}" for node in nodes(file, ast.ImportFrom) for each in node.names)


def test_no_package_imports_a_private_name_of_another():
    found = []
    for file in SOURCE + CLIENTS:
        own = ".".join(file.relative_to(ROOT).parts[:2]) + "."
        private = (name for name in imported(file) if name.startswith("gfcr_jax.") and "._" in name)
        found += [(file.name, name) for name in private if not name.startswith(own)]
    assert found == []


def test_no_two_classes_share_a_name():
    names = collections.Counter(node.name for file in SOURCE for node in nodes(file, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_folder_holds_more_than_20_modules():
    sizes = collections.Counter(file.parent for file in [*SOURCE, *ROOT.glob("tests/**/*.py")])
    assert [folder.name for folder, size in sizes.items() if size > 20] == []
