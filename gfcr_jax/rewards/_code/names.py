"""Finds the names that tests use without defining them, and which of those the program may not supply."""

import ast
import builtins
import sys
from collections.abc import Iterable, Iterator

_ALIASES = {"np": "numpy", "numpy": "numpy", "pd": "pandas", "pandas": "pandas", "pytest": "pytest"}
# Tests that call these on a result, without importing them, mean the library's.
_CHECKERS = {"isclose": "math", "fabs": "math", "Counter": "collections", "deepcopy": "copy"}


def called_names(trees: list[ast.Module]) -> list[str]:
    """Returns the functions that the tests call but do not define, outermost first."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names = [name for name in dict.fromkeys(_called(nodes)) if name not in defined]
    # MBPP has a task whose function is called `sum`.
    return [name for name in names if not hasattr(builtins, name)] or names[-1:]


def bound_names(nodes: list[ast.AST]) -> set[str]:
    """Returns the names that the code assigns, defines or imports, in any scope."""
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return names | {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}


def implied_imports(nodes: list[ast.AST], unbound: set[str], entry_points: list[str]) -> dict[str, str]:
    """Returns an import for each library name that the tests count on the program to import.

    MBPP's tests call `math.isclose` in this way. A program that supplied `math` would be grading itself.
    """
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    dotted = {owner.id for owner in owners if isinstance(owner, ast.Name)}
    lines = {
        name: f"import {_ALIASES.get(name, name)} as {name}\n"
        for name in sorted(dotted & unbound - set(entry_points))
        if name in _ALIASES or name in sys.stdlib_module_names
    }
    if set(entry_points) - _CHECKERS.keys():
        # A `Counter` that is not compared is more likely a class that the task asks for.
        own = set() if "Counter" in _called(_compared(nodes)) else {"Counter"}
        for name in sorted(_CHECKERS.keys() & unbound - own):
            lines[name] = f"from {_CHECKERS[name]} import {name}\n"
    return lines


def _called(nodes: Iterable[ast.AST]) -> list[str]:
    return [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]


def _compared(nodes: list[ast.AST]) -> Iterator[ast.expr]:
    """Yields the operands of each comparison, and of each call such as `assertEqual`."""
    for node in nodes:
        if isinstance(node, ast.Compare):
            yield from (node.left, *node.comparators)
        elif isinstance(node, ast.Call) and "Equal" in getattr(node.func, "attr", ""):
            yield from node.args
