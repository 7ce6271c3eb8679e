import doctest
import importlib
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest

import gfcr_jax

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCES = {
    module.name: Path(module.module_finder.path, module.name.split(".")[-1] + ".py").read_text()
    for module in pkgutil.walk_packages(gfcr_jax.__path__, "gfcr_jax.")
    if not module.ispkg
}
# Each ScriptedRun takes seconds to compile.
WITH_EXAMPLES = [
    pytest.param(name, marks=pytest.mark.slow if "ScriptedRun(" in source else ())
    for name, source in SOURCES.items()
    if ">>>" in source
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_docstring_examples_run(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.failed == 0 < result.attempted


def test_the_slim_install_has_every_dependency_but_jetstream():
    slim = set(re.findall(r"^[^#\n].*", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
    assert set(PROJECT["project"]["dependencies"]) - slim == {"google-jetstream==0.2.2"}


def test_the_wheel_lists_every_package():
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("gfcr_jax/**/__init__.py")}
    assert folders <= set(PROJECT["tool"]["setuptools"]["packages"])
