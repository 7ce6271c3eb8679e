import contextlib
import sqlite3

import pytest

from gfcr_jax import UserError
from gfcr_jax.environments import code_repair, python_tool, sql_tool, tools
from gfcr_jax.sandbox import _programs

ASSERTS = {"prompt": "Double.", "tests": [f"assert double({n}) == {2 * n}" for n in (2, 3, 50, 70)]}
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"


def step(make, row, action):
    environment = make()
    environment.reset(row)
    return environment.step(action)


def repair(row, program, **options):
    return step(code_repair(allow_unisolated=True, **options), row, f"```python\n{program}\n```")


def test_python_shows_output_the_last_value_and_errors(call):
    programs = ["x = 6\nprint('a')\nx * 7", "x = 1", "print('so far')\nx", "1 +"]
    make = tools([python_tool(allow_unisolated=True)])
    reply = step(make, {}, "".join(call("python", code=code) for code in programs))
    assert [message["content"] for message in reply.observation] == [
        "a\n42",
        "(nothing was printed)",
        "so far\nError: NameError: name 'x' is not defined",
        "Error: SyntaxError: invalid syntax",
    ]
    assert reply.errors == 2
    late = step(
        tools([python_tool(timeout=0.2, allow_unisolated=True)]), {}, call("python", code="while 1: 0")
    )
    assert (late.timeouts, late.errors) == (1, 0)


def test_without_a_sandbox_nothing_starts(monkeypatch):
    monkeypatch.setattr(_programs, "why_unavailable", lambda isolation: "no")
    with pytest.raises(UserError, match=r"python_tool\(allow_unisolated=True\)"):
        tools([python_tool()])().reset({})
    with pytest.raises(UserError, match=r"code_repair\(allow_unisolated=True\)"):
        code_repair()()


def test_sql_shows_the_first_rows_of_the_rows_database_and_cannot_write(tmp_path, call):
    with contextlib.closing(sqlite3.connect(tmp_path / "zoo.sqlite")) as connection:
        connection.executescript(
            "CREATE TABLE pets (name, age); INSERT INTO pets VALUES ('Bo', NULL), ('Al', 5);"
        )
    make = tools([sql_tool(tmp_path, max_rows=1, timeout=0.3)])
    queries = ["DELETE FROM pets", "SELECT * FROM pets", "SELECT age FROM pets WHERE 0", ENDLESS]
    replies = [step(make, {"db_id": "zoo"}, call("sql", query=query)) for query in queries]
    assert [reply.observation[0]["content"] for reply in replies] == [
        "Error: attempt to write a readonly database",
        "name | age\nBo | NULL\n(more rows follow)",
        "age\n(no rows)",
        "Error: no result within 0.3 s",
    ]
    for row, message in (({"db_id": "farm"}, "no SQLite database 'farm'"), ({"prompt": ""}, "`db_id`")):
        with pytest.raises(UserError, match=message):
            make().reset(row)


def test_repair_shows_the_failing_test_and_rewards_the_mended_program():
    failed = repair(ASSERTS, "def double(n): return n * n")
    assert not failed.done and "assert double(3) == 6" in failed.observation
    assert "NameError" in repair(ASSERTS, "def double(n): return m").observation
    assert "no program" in repair(ASSERTS, "").observation
    mended = repair(ASSERTS, "def double(n): return n + n")
    assert (mended.done, mended.reward) == (True, 1)


def test_a_program_fitted_to_the_feedback_earns_nothing_and_learns_nothing_of_the_other_tests():
    fitted = "def double(n): return {2: 4, 3: 6}.get(n)"
    reply = repair(ASSERTS, fitted)
    assert (reply.done, reply.reward, reply.observation) == (True, 0, "")
    assert "double(50)" in repair(ASSERTS, fitted, shown=1).observation


def test_a_rows_only_test_is_not_quoted():
    reply = repair({"tests": ["assert double(21) == 42, 42"]}, "def double(n): return n")
    assert not reply.done and "42" not in reply.observation


def test_repair_shows_a_cases_input_and_both_outputs():
    row = {"tests": [{"input": "3", "output": "6"}, {"input": "4", "output": "8"}]}
    assert "Input:\n3\nExpected output:\n6\nIts output:\n33" in repair(row, "print(input() * 2)").observation


def test_repair_ends_the_episode_of_a_row_whose_imports_fail():
    reply = repair({**ASSERTS, "test_imports": ["import not_installed"]}, "def double(n): return 2 * n")
    assert (reply.done, reply.errors) == (True, 1)


def test_bad_options_and_data_are_refused():
    for build, message in [
        (lambda: code_repair(shown=2), "at most 1"),
        (lambda: python_tool(memory_mb=1), "at least 64"),
        (lambda: sql_tool(timeout=0), "timeout must be"),
        (lambda: repair({"prompt": "Double."}, ""), "needs tests"),
    ]:
        with pytest.raises(UserError, match=message):
            build()
