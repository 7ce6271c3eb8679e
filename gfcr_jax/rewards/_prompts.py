"""Prompt templates, `row -> prompt`, that ask for an answer in the form that each built-in reward reads."""

import functools
import os
import re
import sqlite3
from collections.abc import Callable, Mapping
from typing import Any

from gfcr_jax.errors import UserError
from gfcr_jax.rewards._code.task import StdioTask, read_task
from gfcr_jax.rewards._reward import Row, UnusableRowError, message_text
from gfcr_jax.rewards._sql.databases import Databases
from gfcr_jax.rewards._sql.worker import read_only

Prompt = str | list[dict[str, Any]]

_MATH_INSTRUCTION = r"Reason step by step, and put your final answer within \boxed{}."
_SAYS_HOW_TO_ANSWER = re.compile(
    r"\\boxed(?!\{\\phantom)|####(?! [A-Z])|<answer>|\banswer:[ \t]*[^\s]|[\"'`]the (?:final )?answer is",
    re.IGNORECASE,
)
_ENDS_IN_A_CUE = re.compile(r"(?:\b(?:answer|solution|a|assistant):|<think>)\s*$", re.IGNORECASE)
_FENCE_INSTRUCTION = "Reply with the code in one ```python block."


def math_prompt(row: Row) -> Prompt:
    r"""Asks for the final answer in `\boxed{}`, unless the prompt already says how to mark it."""
    prompt = row["prompt"]
    texts = [prompt] if isinstance(prompt, str) else map(message_text, prompt)
    if any(map(_SAYS_HOW_TO_ANSWER.search, texts)):
        return prompt

    def write(text: str) -> str:
        # A prompt that ends in a cue such as "Answer:" is meant to be continued from there.
        is_cued = _ENDS_IN_A_CUE.search(text[-20:])
        return f"{_MATH_INSTRUCTION}\n\n{text}" if is_cued else f"{text}\n\n{_MATH_INSTRUCTION}"

    return _edit(prompt, write)


def code_prompt(row: Row) -> Prompt:
    """Asks for a fenced Python program, and shows what the tests will call."""
    try:
        task = read_task(row)
    except UnusableRowError:
        return row["prompt"]  # `Scorer.check` reports these rows together.

    def write(text: str) -> str:
        if isinstance(task, StdioTask):
            request = "Write a Python program that reads standard input and prints the answer."
            return f"{text}\n\n{request} {_FENCE_INSTRUCTION}"
        if task.stub == text:
            return f"Complete this function.\n\n```python\n{text.strip()}\n```\n\n{_FENCE_INSTRUCTION}"
        # The name of a method does not say that it belongs in a class, or what it is given.
        if re.search(r"^class ", task.starter, re.MULTILINE):
            shown = f"\n\nComplete this code.\n\n```python\n{task.starter.strip()}\n```"
            return f"{text}{'' if task.starter.strip() in text else shown}\n\n{_FENCE_INSTRUCTION}"
        first_test = task.tests[0].strip()
        if task.stub or first_test in text or not task.entry_points:
            return f"{text}\n\n{_FENCE_INSTRUCTION}"
        # One test gives the name and the arguments. It is never the only test, or that would be the answer.
        is_plain = "\n" not in first_test and "globals()" not in first_test
        if len(task.tests) > 1 and is_plain and not row.get("entry_point"):
            return f"{text}\n\nYour code should pass this test:\n{first_test}\n\n{_FENCE_INSTRUCTION}"
        method = str(row.get("entry_point") or "")
        defined = [method] if "." in method else task.entry_points
        names = ", ".join(f"`{name}`" for name in defined)
        return f"{text}\n\nYour code should define {names}. {_FENCE_INSTRUCTION}"

    return _edit(row["prompt"], write)


def math_or_code_prompt(row: Row) -> Prompt:
    """For data that holds both tasks: `code_prompt` for a row with tests, and otherwise `math_prompt`."""
    try:
        read_task(row)
    except UnusableRowError:
        return math_prompt(row)
    return code_prompt(row)


def sql_prompt(databases: str | os.PathLike[str] | None = None) -> Callable[[Row], Prompt]:
    """Returns a template that shows the row's database schema, and BIRD's `evidence` if there is any.

    Args:
        databases: As for `rewards.sql`.
    """
    if isinstance(databases, Mapping):
        raise UserError(
            "rewards.sql_prompt builds a template, so call it first: rewards.sql_prompt(databases)."
        )
    finder = Databases(databases)
    schema_of = functools.cache(_schema)

    def template(row: Row) -> Prompt:
        try:
            schema = schema_of(finder.require(row, "The SQL prompt"))
        except sqlite3.Error as error:
            raise UserError(f"The SQL prompt cannot show a schema: {error}.") from None
        evidence = str(row.get("evidence") or "")
        request = "Reply with one SQLite query in a ```sql block."

        def write(text: str) -> str:
            # The reader has joined the evidence to the question, unless the prompt's column was named.
            hint = "" if evidence.strip() in text else f"\nHint: {evidence}"
            return f"Database schema:\n{schema}\n\nQuestion: {text}{hint}\n\n{request}"

        return _edit(row["prompt"], write)

    return template


def _schema(database: str) -> str:
    is_the_users = "type IN ('table', 'view') AND substr(name, 1, 7) != 'sqlite_'"
    query = f"SELECT sql FROM sqlite_master WHERE {is_the_users}"
    with read_only(database) as connection:
        return "\n".join(f"{statement};" for (statement,) in connection.execute(query))


def _edit(prompt: Prompt, edit: Callable[[str], str]) -> Prompt:
    """Applies `edit` to a string, or to a copy of a chat's last user message."""
    if isinstance(prompt, str):
        return edit(prompt)
    messages = list(prompt)
    last = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=-1)
    messages[last] = {**messages[last], "content": edit(message_text(messages[last]))}
    return messages
