"""Reads a row's tests, in the layouts that public code data sets use."""

import ast
import contextlib
import dataclasses
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from gfcr_jax.rewards._code import cases, imports
from gfcr_jax.rewards._code.names import bound_names, called_names, implied_imports
from gfcr_jax.rewards._fences import fenced_blocks
from gfcr_jax.rewards._reward import Row, UnusableRowError, last_text

# `answer` is last: verl keeps tests there, but elsewhere it holds a reference solution.
TEST_COLUMNS = ("test_list", "test", "tests", "test_cases", "input_output", "inputs", "answer")
# Test strings are full of escape sequences that Python warns about and the user cannot mend.
_FILE_NAME = "<gfcr tests>"
warnings.filterwarnings("ignore", module=_FILE_NAME)
_RUN_TEST_CASE = """
import unittest as _unittest
_result = _unittest.TestResult()
_unittest.defaultTestLoader.loadTestsFromTestCase({name}).run(_result)
assert _result.testsRun > len(_result.skipped) and _result.wasSuccessful()"""


@dataclasses.dataclass(frozen=True)
class AssertTask:
    """Tests that call into the program."""

    tests: list[str]
    entry_points: list[str]  # The names that the program has to define.
    names: list[str]  # Those, and any others that the tests may take from it.
    prelude: str  # Runs in both processes, before the program: imports, and the prompt's helpers.
    setup: str  # Runs in the tests' process only, after the program.
    stub: str  # The unfinished function that the prompt shows, if it does.
    starter: str  # The row's starter code, if it has any.
    usual_imports: bool  # Whether the program may use `List` or `heapq` without importing them.


@dataclasses.dataclass(frozen=True)
class StdioTask:
    """Pairs of input and expected output."""

    tests: list[tuple[str, str]]


Task = AssertTask | StdioTask


def read_task(row: Row) -> Task:
    """Returns the row's tests, or raises UnusableRowError. Tests that check nothing would pass anything."""
    for column in TEST_COLUMNS:
        tests = row if column == "inputs" and row.get(column) else _decoded(row.get(column))
        if not tests or (column == "answer" and isinstance(tests, str) and "assert" not in tests):
            continue
        if isinstance(tests, Mapping):
            return _from_columns(row, tests, _function_name(tests) or _function_name(row))
        listed = list(tests) if isinstance(tests, list | tuple) else [tests]
        if all(isinstance(test, str) for test in listed):
            return _from_asserts(row, [test for test in listed if test.strip()])
        if all(isinstance(test, Mapping) for test in listed):
            inputs = [_first(test, "input", "stdin") for test in listed]
            outputs = [_first(test, "output", "stdout", "expected_output") for test in listed]
            name = _function_name(listed[0]) or _function_name(row)
            is_stdin = "stdin" in str(_first(listed[0], "testtype", "type"))
            return _from_columns(row, {"inputs": inputs, "outputs": outputs}, None if is_stdin else name)
        raise UnusableRowError(f"`{column}` holds neither asserts nor input and output cases")
    raise UnusableRowError("it has no tests")


def _decoded(value: Any) -> Any:
    """CSV files and APPS keep lists and objects as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for decode in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return decode(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _first(mapping: Mapping[str, Any], *names: str) -> Any:
    return next((mapping[name] for name in names if mapping.get(name) is not None), None)


def _lines(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return "" if value is None else str(value)


def _function_name(holder: Mapping[str, Any]) -> str | None:
    """APPS has `fn_name`, and LiveCodeBench a `func_name` inside `metadata`."""
    metadata = _decoded(holder.get("metadata"))
    names = ("fn_name", "func_name")
    return _first(holder, *names) or (_first(metadata, *names) if isinstance(metadata, Mapping) else None)


def _from_columns(row: Row, tests: Mapping[str, Any], name: str | None) -> Task:
    inputs, outputs = (_decoded(_first(tests, f"{name}s", name)) for name in ("input", "output"))
    if not (isinstance(inputs, list | tuple) and isinstance(outputs, list | tuple) and inputs):
        raise UnusableRowError("its tests need lists of `inputs` and `outputs`")
    missing = [output is None for output in outputs]  # A function may return None, but not every time.
    if len(inputs) != len(outputs) or (all(missing) if name else any(missing)):
        raise UnusableRowError("its tests do not have one output for each input")
    pairs = list(zip(inputs, outputs, strict=True))
    if not name:
        return StdioTask([(_lines(given), _lines(expected)) for given, expected in pairs])
    asserts = [cases.case_as_assert(name, given, expected) for given, expected in pairs]
    return _from_asserts({**row, "entry_point": name}, asserts, from_json=True)


def _from_asserts(row: Row, tests: list[str], from_json: bool = False) -> AssertTask:
    entry_point = str(row.get("entry_point") or "").strip()
    # It would find no tests in the harness, and exit.
    tests = [re.sub(r"^unittest\.main\(.*\)[ \t\r]*$", "", test, flags=re.MULTILINE) for test in tests]
    trees = [parse_python(test, "a test") for test in tests]
    if not any(_is_assertion(node) for tree in trees for node in ast.walk(tree)):
        raise UnusableRowError("its tests assert nothing")
    # An entry with no assert prepares the next one; by itself it would earn partial credit.
    merged, pending = [], ""
    for test, tree in zip(tests, trees, strict=True):
        pending += test + _missing_calls(tree, entry_point) + "\n"
        if any(map(_is_assertion, ast.walk(tree))):
            merged.append(pending)
            pending = ""
    merged[-1] += pending
    return _with_surroundings(row, merged, trees, entry_point, from_json)


def _with_surroundings(
    row: Row, tests: list[str], trees: list[ast.Module], entry_point: str, from_json: bool
) -> AssertTask:
    """Works out where each name that the tests use comes from: the row, a library or the program."""
    test_imports = _lines(_decoded(row.get("test_imports")))
    setup = _lines(_decoded(row.get("test_setup_code")))
    setup = f"{cases.SETUP}\n{setup}" if from_json else setup
    nodes = [node for tree in (*trees, parse_python(setup, "the set-up code")) for node in ast.walk(tree)]
    used = {node.id for node in nodes if isinstance(node, ast.Name) and not node.id.startswith("__")}
    unbound = used - bound_names(nodes)
    # LeetCodeDataset's entry point is an expression, `Solution().twoSum`.
    entry_points = re.findall(r"^\w+", entry_point) or called_names(trees)
    libraries = implied_imports(nodes, unbound, entry_points)
    entry_points = [name for name in entry_points if name not in libraries]

    prompts = [last_text(row.get(column)) for column in ("prompt", "original_prompt")]
    stub = _stub(prompts[0], entry_point)
    meta = _decoded(row.get("meta"))  # As in LeetCodeDataset's first versions.
    starter = row.get("starter_code") or (meta.get("lang_code") if isinstance(meta, Mapping) else None)
    starter = starter if isinstance(starter, str) and starter.strip() else ""
    is_leetcode = "Solution" in entry_points or bool(re.search(r"^class Solution\b", starter, re.MULTILINE))
    usual_imports = is_leetcode or from_json or bool(starter)
    parts = [f"{stub}\n{_stub_indent(stub)}pass" if stub else ""]
    if usual_imports and not stub:
        header = imports.header_in(prompts[1]) or imports.header_in(prompts[0])
        # With no entry point, the task may be to write one of these helpers.
        helpers = unbound - {entry_point} if entry_point or is_leetcode else set()
        entry_points = [name for name in entry_points if name not in imports.HELPER_NAMES & helpers]
        constants = imports.import_lines(unbound & {"inf", "nan"})
        parts = [header or imports.node_definitions(helpers), constants, imports.DEEP_RECURSION]
    prelude = "\n".join([*parts, test_imports])
    parse_python(prelude, "the prompt's code")
    names = sorted({*entry_points, *used} - libraries.keys())
    setup = "".join(libraries.values()) + setup
    return AssertTask(tests, entry_points, names, prelude, setup, stub, starter, usual_imports)


def parse_python(source: str, what: str) -> ast.Module:
    """Parses a row's code, or raises UnusableRowError."""
    try:
        return ast.parse(source, _FILE_NAME)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UnusableRowError(f"{what} is not valid Python: {error}") from None


def _is_assertion(node: ast.AST) -> bool:
    named = isinstance(node, ast.Attribute) and (node.attr.startswith("assert") or node.attr == "raises")
    return named or isinstance(node, ast.Assert | ast.Raise)


def _missing_calls(tree: ast.Module, entry_point: str) -> str:
    """Returns the lines that run tests which are defined but never called, as HumanEval's `check` is."""
    guards = [node for node in tree.body if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
    unguarded = [inner for node in tree.body if node not in guards for inner in ast.walk(node)]
    used = {node.id for node in unguarded if isinstance(node, ast.Name)}
    lines = ""
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or node.name in used:
            continue
        if isinstance(node, ast.ClassDef):
            if any("TestCase" in ast.unparse(base) for base in node.bases):
                lines += _RUN_TEST_CASE.format(name=node.name)
            elif node.name.startswith("Test"):
                methods = [item.name for item in node.body if isinstance(item, ast.FunctionDef)]
                lines += "".join(f"\n{node.name}().{name}()" for name in methods if name.startswith("test"))
        elif node.name == "check" and len(node.args.args) == 1 and entry_point:
            lines += f"\ncheck({entry_point})"
        elif node.name.startswith("test") or any(map(_is_assertion, ast.walk(node))):
            if node.args.args:
                raise UnusableRowError(
                    f"nothing calls its `{node.name}`, which needs an `entry_point` column"
                )
            call = f"{node.name}()"
            is_async = isinstance(node, ast.AsyncFunctionDef)
            lines += f"\n__import__('asyncio').run({call})" if is_async else f"\n{call}"
    if guards and not lines and not any(map(_is_assertion, unguarded)):
        raise UnusableRowError("its asserts are all under `if __name__ == '__main__'`")
    return lines


def _stub(prompt: str, entry_point: str) -> str:
    """Returns the prompt's code, if it begins the function under test."""
    if not entry_point:
        return ""
    for code in [block.code for block in fenced_blocks(prompt)] + [prompt]:
        if re.search(rf"^def {re.escape(entry_point)}\(", code, re.MULTILINE):
            with contextlib.suppress(UnusableRowError):
                parse_python(f"{code}\n{_stub_indent(code)}pass", "")
                return code
    return ""


def _stub_indent(stub: str) -> str:
    """Returns the indentation of the last function's body."""
    body = re.search(r":[ \t]*\r?\n\s*?^([ \t]+)\S", stub[stub.rfind("\ndef ") + 1 :], re.MULTILINE)
    return body[1] if body else "    "
