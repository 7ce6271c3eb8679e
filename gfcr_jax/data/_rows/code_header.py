"""Finds the task in a row whose `prompt` is only the code before a solution, as in LeetCodeDataset."""

import ast
import functools
import re
import warnings
from typing import Any

from gfcr_jax.data._rows.columns import Path, look_up

_LONGEST_HEADER = 2**16
# Where the task's text may be, best first, and the starter code that it lacks. `query` includes that.
_TASKS: tuple[tuple[Path, Path | None], ...] = (
    (("query",), None),
    (("meta", "query"), None),
    (("problem_description",), ("starter_code",)),
    (("meta", "question_title"), ("meta", "lang_code")),
    (("question",), ("starter_code",)),
    (("problem",), ("starter_code",)),
)


def task_beside_header(columns: dict[str, Any]) -> tuple[Path, str] | None:
    """Returns the task's column and the prompt to show, or None if the row's `prompt` is no such header."""
    header, entry_point = columns.get("prompt"), columns.get("entry_point")
    if not (isinstance(header, str) and isinstance(entry_point, str)):
        return None
    # HumanEval's prompt has imports too, but goes on to start the function under test.
    name = re.escape(entry_point.rpartition(".")[2].strip())
    if len(header) > _LONGEST_HEADER or re.search(rf"\b(def|class)\s+{name}\b", header):
        return None
    if not _is_code_with_imports(header):
        return None
    for path, starter_path in _TASKS:
        if task := _text(columns, path):
            starter = _text(columns, starter_path) if starter_path else ""
            if starter.strip() not in task:
                task = f"{task.rstrip()}\n\n```python\n{starter.rstrip()}\n```"
            return path, task
    return None


def _text(columns: dict[str, Any], path: Path) -> str:
    value = look_up(columns, path)
    return value if isinstance(value, str) and value.strip() else ""


@functools.lru_cache(maxsize=16)
def _is_code_with_imports(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(statement, ast.Import | ast.ImportFrom) for statement in statements)
