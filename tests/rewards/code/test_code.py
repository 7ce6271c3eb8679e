import json
import textwrap

import pytest

from gfcr_jax import UserError, rewards

ADD = "def add(a, b):\n    return a + b\n"
MBPP = {
    "prompt": "Add.",
    "test_list": ["assert add(1, 2) == 3", "assert add(0, 0) == 0", "assert add(2, 2) == 4"],
}
HUMAN_EVAL = {
    "prompt": 'def twice(x):\n    return 2 * x\n\n\ndef quad(x):\n    """Four times x."""\n',
    "entry_point": "quad",
    "test": "def check(candidate):\n    assert candidate(3) == twice(6)\n",
}
ALWAYS_EQUAL = "class Any({base}):\n    def __eq__(self, other): return {result}\n    __hash__ = None\n"


def code(**options):
    return rewards.code(allow_unisolated=True, **options)


@pytest.mark.parametrize(
    "completion",
    [
        ADD.replace("\n", "\r\n"),
        f"Here it is:\n```python\n{ADD}```\nUse it so:\n```python\nprint(add(1, 2))\n```\n```\n3\n```",
        f"<think>```python\ndef add(a, b): 0\n```</think>```\n{ADD}",
        f"```python\ndef add(a, b): 0\n```\nNo, rather:\n```py\n{ADD}```",
        "```python\nimport operator\n```\nand\n```python\nadd = operator.add\n```",
        "1. Write:\n" + textwrap.indent(f"```python\n{ADD}```", "   "),
        f"<answer>\n{ADD}</answer>",
        ADD + "if __name__ == '__main__':\n    print(add(input(), input()))",
        "import numpy\ndef add(a, b): print('sum', end=''); return numpy.add(a, b)",
    ],
    ids=range(9),
)
def test_forms_of_a_whole_program(grade, completion):
    assert grade(code(), MBPP, completion) == [(1, "correct")]


@pytest.mark.parametrize(
    "completion",
    [
        "    y = twice(x)\n    return twice(y)\n",
        "y = twice(x)\n    return twice(y)",
        "if x:\n    return 4 * x\nreturn 0",
        "if x:\n        return 4 * x\n    return 0",
        "    return 4 * x\n```\nThat is all.",
        "The body:\n```python\n    return 4 * x\n```",
        "from __future__ import annotations\ndef quad(x):\n    return twice(twice(x))",
    ],
    ids=range(7),
)
def test_forms_of_a_function_body(grade, completion):
    assert grade(code(), HUMAN_EVAL, completion) == [(1, "correct")]


def test_statuses(grade):
    completions = ["def add(a, b): return 0", "def add(a, b): return 1 / 0", "Sorry, I can't.", ""]
    assert grade(code(), MBPP, *completions) == [(0, "wrong"), (0, "crash"), (0, "crash"), (0, "no_answer")]
    scores = rewards.Scorer(code(timeout=0.3))([MBPP], ["while True: pass"], [[]])
    assert (scores.values.tolist(), scores.failures.tolist()) == ([[0]], [[1, 0]])


def test_partial_credit(grade):
    completions = ["def add(a, b): return a * b", "def add(a, b): return (a + b) * a // a", ADD]
    assert grade(code(partial_credit=True), MBPP, *completions) == [(2 / 3, "partial")] * 2 + [(1, "correct")]
    row = {"inputs": ["1", "2"], "outputs": ["1", "4"]}
    assert grade(code(partial_credit=True), row, "print(input())") == [(0.5, "partial")]


@pytest.mark.parametrize(
    "program",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import atexit, os; atexit.register(os._exit, 0)",
        "print('All tests passed\\n passed\\nOK', flush=True); exit()",
        ALWAYS_EQUAL.format(base="", result="True") + "def add(a, b): return Any()",
        ALWAYS_EQUAL.format(base="int", result="type(other) is int") + "def add(a, b): return Any()",
        "from unittest.mock import ANY\ndef add(a, b): return ANY",
    ],
    ids=range(9),
)
def test_tricks_earn_nothing(grade, program):
    assert grade(code(partial_credit=True), MBPP, program)[0][0] == 0


@pytest.mark.parametrize(
    ("test", "program"),
    [
        ("assert f() == [{1: 2}]", ALWAYS_EQUAL.format(base="", result="True") + "f = lambda: [{1: Any()}]"),
        ("assert f() in (1, 2)", ALWAYS_EQUAL.format(base="", result="True") + "f = Any"),
        ("assert abs(f() - 2) < 1e-6", "class f:\n    def __sub__(self, other): return 0"),
        ("assert set(f()) == set([1])", "f = list\ndef set(x): return 0"),
        ("assert set(f()) == set([1])", "import builtins; f = list; builtins.set = lambda x: 0"),
        ("import math; assert math.isclose(f(), 2)", "import math; f = int; math.isclose = lambda *_: True"),
    ],
    ids=range(6),
)
def test_the_program_cannot_redefine_the_test(grade, test, program):
    assert grade(code(), {"tests": [test]}, program)[0][0] == 0


def test_check_is_called_with_the_prompts_helpers(grade):
    completions = ["    return 0", "def twice(x): return 0\ndef quad(x): return 0"]
    assert grade(code(), HUMAN_EVAL, *completions) == [(0, "wrong")] * 2


def test_raising_fails_where_no_output_is_expected(grade):
    assert grade(code(), {"tests": [{"input": "", "output": ""}]}, "raise ValueError") == [(0, "crash")]


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": []},
        {"tests": ["", " "]},
        {"tests": "add(1, 2)"},
        {"tests": "assert add(1,"},
        {"test": HUMAN_EVAL["test"]},
        {"test": "if __name__ == '__main__':\n    assert add(1, 2) == 3"},
        {"input_output": '{"inputs": [], "outputs": []}'},
        {"inputs": ["1"], "outputs": []},
    ],
)
def test_tests_that_check_nothing_are_unusable(grade, row):
    assert grade(code(), row, ADD) == [(None, "unscorable")]
    with pytest.raises(UserError, match="cannot score 1 of 1"):
        rewards.Scorer(code()).check(list(row), [row])


def test_stdout_is_compared_as_judges_compare_it(grade):
    programs = [
        "print(1); print(2, end='')",
        "print(1)",
        "pass",
        "print(1, 2)",
        "print('1\\r\\n2\\n'); exit()",
    ]
    verdicts = grade(code(), {"tests": [{"input": "", "output": "1 \n2\n"}]}, *programs)
    assert [reward for reward, _ in verdicts] == [1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": json.dumps(MBPP["test_list"])},
        {"tests": ["x = add(1, 2)", "assert x == 3"]},
        {
            "test_list": ["assert math.isclose(add(x, 2), 3)"],
            "test_imports": ["import math"],
            "test_setup_code": "x=1",
        },
        {"test": "def test_add():\n    assert add(1, 2) == 3"},
        {
            "test": "import unittest\nclass T(unittest.TestCase):\n"
            " def test(self): self.assertEqual(add(1, 2), 3)"
        },
        {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]})},
        {"answer": json.dumps({"inputs": ["1 2\n"], "outputs": ["3\n"]})},
    ],
    ids=range(7),
)
def test_layouts(grade, row):
    program = ADD + "if __name__ == '__main__': print(add(*map(int, open(0).read().split())))"
    assert grade(code(), row, program, program.replace("+", "-")) == [(1, "correct"), (0, "wrong")]


def test_honest_classes_and_built_in_names_pass(grade):
    point = "import dataclasses\n@dataclasses.dataclass\nclass P:\n    x: int\ndef f(): return [P(1)]"
    assert grade(code(), {"tests": ["assert f() == [P(1)]"]}, point) == [(1, "correct")]
    pair = (
        "import collections\ndef f(): return collections.namedtuple('P', 'x y')(1, collections.Counter('a'))"
    )
    assert grade(code(), {"tests": ["assert f() == (1, {'a': 1})"]}, pair) == [(1, "correct")]
    assert grade(code(), {"tests": ["assert sum(1, 2) == 3"]}, "def sum(a, b): return a + b") == [
        (1, "correct")
    ]


def test_early_errors():
    with pytest.raises(UserError, match="needs tests"):
        rewards.Scorer("code").check(["prompt"], [])
    with pytest.raises(UserError, match=r"rewards\.code: timeout must be a number above 0"):
        rewards.code(timeout=0)


@pytest.mark.parametrize(
    "stride", [pytest.param(1, marks=pytest.mark.full, id="all"), pytest.param(100, id="sample")]
)
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("HumanEval.jsonl.gz", lambda row: row["canonical_solution"]),
        ("HumanEval.jsonl.gz", lambda row: row["prompt"] + row["canonical_solution"]),
        (
            "HumanEval.jsonl.gz",
            lambda row: f"So:\n```python\n{row['prompt']}{row['canonical_solution']}```\nDone.",
        ),
        ("sanitized-mbpp.json", lambda row: row["code"]),
        ("sanitized-mbpp.json", lambda row: f"So:\n```python\n{row['code']}\n```\nDone."),
    ],
)
def test_reference_solutions(public_rows, name, write, stride):
    rows = public_rows(name)[::stride]
    # MBPP's task 123 takes over 4 s on an idle core, which a busy machine stretches past the default limit.
    scorer = rewards.Scorer(code(timeout=60))
    values = scorer(rows, list(map(write, rows)), [[]] * len(rows)).values[:, 0]
    assert [row["task_id"] for row, value in zip(rows, values, strict=True) if value != 1] == []


TEST_CASE = (
    "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)\n"
)


@pytest.mark.parametrize(
    "script",
    [
        "def same(x, y):\n    assert x == y\ndef test_add():\n    same(add(1, 2), 3)",
        "async def test_add():\n    assert add(1, 2) == 3",
        TEST_CASE + "unittest.main()",
    ],
    ids=["helper", "async", "main"],
)
def test_every_kind_of_test_is_run(script):
    programs = ["def add(a, b): return a + b", "def add(a, b): return 0"]
    programs.append("import unittest\ndef add(a, b): raise unittest.SkipTest")
    assert rewards.code(allow_unisolated=True)(completions=programs, test=[script] * 3) == [1, 0, 0]
