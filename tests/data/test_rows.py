import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gfcr_jax import UserError
from gfcr_jax.data import read_rows

USER = {"role": "user", "content": "q"}
SHAPES = {
    "gsm8k": ({"question": "q", "answer": "2+2=<<2+2=4>>4\n#### 4"}, "q", "2+2=<<2+2=4>>4\n#### 4"),
    "math": ({"problem": "q", "solution": "so \\boxed{4}", "answer": "4"}, "q", "4"),
    "aime": ({"problem": "q", "question": "q", "solution": "s", "answer": "025"}, "q", "025"),
    "any case": ({"PROBLEM": "q", "Ground Truth": 4}, "q", "4"),
    "camel case": ({"Question": "q", "finalAnswer": "4"}, "q", "4"),
    "trl": ({"prompt": [USER], "solution": "4"}, [USER], "4"),
    "verl": ({"prompt": np.array([USER]), "reward_model": {"ground_truth": "4"}}, [USER], "4"),
    "verl in text cells": ({"prompt": str([USER]), "reward_model": "{'ground_truth': 4}"}, [USER], "4"),
    "mbpp": ({"text": "q", "code": "c", "test_list": ["assert f()"]}, "q", None),
    "humaneval": ({"prompt": "\ndef f():\n", "canonical_solution": "s", "test": "t"}, "\ndef f():\n", None),
    "spider": ({"db_id": "d", "question": "q", "query": "SELECT 1", "sql": {"from": {}}}, "q", "SELECT 1"),
    "bird": ({"db_id": "d", "question": "q", "evidence": "e", "SQL": "S"}, "q\n\nEvidence: e", "S"),
    "bird, no evidence": ({"db_id": "d", "question": "q", "evidence": "", "SQL": "S"}, "q", "S"),
    "query as the prompt": ({"query": "q", "sql": "S"}, "q", "S"),
    "alpaca": ({"instruction": "Add.", "input": "2 2", "output": "4"}, "Add.\n\n2 2", "4"),
    "whole conversation": ({"messages": [USER, {"role": "assistant", "content": "4"}]}, [USER], "4"),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "4"}]},
        [USER],
        "4",
    ),
    "parts": ({"prompt": [{"role": "User", "content": [{"text": "q"}], "name": None}]}, [USER], None),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_known_shapes(shape):
    source, prompt, answer = SHAPES[shape]
    (row,) = read_rows([source])
    assert (row.pop("prompt"), row.pop("answer")) == (prompt, answer)
    assert row == {column: value for column, value in source.items() if column not in ("prompt", "answer")}


@pytest.mark.parametrize(
    ("literal", "text"),
    [
        ("0", "0"),
        ("27.0", "27.0"),
        ("1.50", "1.50"),
        ("1e-07", "0.0000001"),
        ("1e99999999999999999999", "1e99999999999999999999"),
        ("0.12345678901234567890123", "0.12345678901234567890123"),
        ("123456789012345678901234567890", "123456789012345678901234567890"),
        ("false", "false"),
        ('["5"]', "5"),
        ("[1, 2]", "[1, 2]"),
        ("NaN", None),
        ("null", None),
        ('" "', None),
    ],
)
def test_answers_become_faithful_text(write, literal, text):
    row = f'{{"prompt": "q", "answer": {literal}}}'
    for document in (row, f'{{"data": [{row}]}}'):
        assert next(read_rows(write("a.json", document)))["answer"] == text


def test_displaced_columns_are_kept():
    assert next(read_rows([{"prompt": "q", "answer": [1, 2]}]))["original_answer"] == [1, 2]
    source = {"prompt": "old", "answer": "A", "Task": "q", "meta": {"Gold": 4}}
    (row,) = read_rows([source], prompt_column="task", answer_column="meta.gold")
    assert row == {**source, "prompt": "q", "answer": "4", "original_prompt": "old", "original_answer": "A"}


def test_joined_files_may_differ_but_a_side_column_never_stands_in():
    rows = [{"problem": "a", "answer": "1", "solution": "s"}, {"Question": "b", "Target": "2"}]
    rows.append({"problem": "c", "solution": "s"})
    assert [(row["prompt"], row["answer"]) for row in read_rows(rows)] == [
        ("a", "1"),
        ("b", "2"),
        ("c", None),
    ]
    with pytest.raises(UserError, match="row 2: no prompt column"):
        list(read_rows([{"question": "a", "query": "SELECT 1"}, {"query": "SELECT 2"}]))


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"question": "a", "problem": "b"}, {}, "'question' and 'problem' differ.* --prompt-column"),
        ({"prompt": "a", "gold": 1, "ground_truth": 2}, {}, "differ.*data.answer_column or --answer-column"),
        ({"prompt": "a", "answer": 1}, {"answer_column": "anser"}, "no column 'anser'.* 'prompt', 'answer'"),
        ({"prompt": "a"}, {"prompt_column": "q"}, "row 1: there is no column 'q'"),
        ({"prompt": " ", "answer": 1}, {}, "row 1: the prompt .* is empty"),
        ({"prompt": ["a", "b"]}, {}, "row 1: the prompt is"),
        ({"prompt": [{"role": "user"}]}, {}, "row 1: message 1"),
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}, {}, "more than text"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "1 place.* has 0"),
    ],
)
def test_mistakes(row, options, message):
    with pytest.raises(UserError, match=message):
        list(read_rows([row], **options))


def test_rows_to_score_need_no_prompt_and_none_is_dropped(write):
    files = [
        write("a.jsonl", [{"completion": "x"}, {"completion": ""}, {"completion": "x"}]),
        write("a.csv", "Completion,answer\nx,1\n,1\nx,1\n"),
        write("b.csv", 'completion\nx\n""\nx\n'),
    ]
    for path in files:
        rows = [(row["prompt"], row["completion"]) for row in read_rows(path, require_prompt=False)]
        assert rows == [(None, "x"), (None, ""), (None, "x")]


@pytest.mark.parametrize(
    ("name", "count", "answered", "column"),
    [
        ("gsm8k_train.jsonl", 7473, 7473, "question"),
        ("gsm8k_test.jsonl", 1319, 1319, "question"),
        ("math500_test.jsonl", 500, 500, "solution"),
        ("sanitized-mbpp.json", 427, 0, "test_imports"),
        ("HumanEval.jsonl.gz", 164, 0, "entry_point"),
    ],
)
def test_public_data(public_data, name, count, answered, column):
    rows = list(read_rows(public_data / name))
    assert (len(rows), sum(row["answer"] is not None for row in rows)) == (count, answered)
    assert all(column in row for row in rows)


def answers_of(source):
    return [row["answer"] for row in read_rows(source)]


@pytest.mark.parametrize("empty", [None, "", " ", float("nan"), []])
def test_a_column_that_is_empty_in_every_row_hides_nothing(empty):
    assert answers_of([{"question": "q", "answer": empty, "label": x} for x in "BD"]) == ["B", "D"]
    assert answers_of([{"question": "q", "gold": empty, "ground_truth": 0}]) == ["0"]
    assert answers_of([{"prompt": "q", "reward_model": {"ground_truth": empty}, "answer": "4"}]) == ["4"]
    assert answers_of([{"messages": [USER, {"role": "assistant", "content": "4"}], "answer": empty}]) == ["4"]
    for hiding in ("prompt", "problem"):
        (row,) = read_rows([{hiding: empty, "question": "q", "answer": "4"}])
        assert (row["prompt"], row["answer"]) == ("q", "4")
    (row,) = read_rows([{"question": "q", "answer": empty, "label": "B"}], answer_column="answer")
    assert row["answer"] is None


@pytest.fixture(params=["list", "iterator", "jsonl", "csv", "parquet"])
def as_source(request, write, tmp_path):
    def as_source(rows):
        if request.param == "csv":
            lines = [rows[0], *([value or "" for value in row.values()] for row in rows)]
            return write("a.csv", "".join(",".join(line) + "\n" for line in lines))
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
            return tmp_path / "a.parquet"
        return {"list": rows, "iterator": iter(rows), "jsonl": write("a.jsonl", rows)}[request.param]

    return as_source


def test_every_row_has_a_say_in_whether_a_column_stands_in(as_source):
    early = [{"question": f"q{n}", "answer": None, "label": f"L{n}"} for n in range(1500)]
    assert answers_of(as_source(early)) == [row["label"] for row in early]
    late = {"question": "last", "answer": "4", "label": "hard"}
    assert answers_of(as_source([*early, late])) == [None] * 1500 + ["4"]
    assert answers_of(as_source([late, *early])) == ["4"] + [None] * 1500


def test_joined_tables_keep_each_part_s_own_columns(as_source):
    first = {"prompt": None, "question": "a", "answer": None, "label": "B"}
    second = {"prompt": "b", "question": None, "answer": "4", "label": None}
    rows = [(row["prompt"], row["answer"]) for row in read_rows(as_source([first, second, first]))]
    assert rows == [("a", "B"), ("b", "4"), ("a", "B")]


def test_a_side_column_does_not_fill_an_early_gap_in_the_prompts():
    with pytest.raises(UserError, match=r"row 1: the prompt \('prompt'\) is empty"):
        list(read_rows([{"prompt": None, "text": "note"}, {"prompt": "q", "text": "note"}]))
    chat = [USER, {"role": "assistant", "content": "a long reply"}]
    assert answers_of([{"messages": chat, "answer": None}, {"messages": chat, "answer": "4"}]) == [None, "4"]


def test_a_broken_row_that_is_met_while_reading_ahead_is_named(write):
    path = write("a.csv", "question,answer,label\nq,,B\nq,,B,extra\n")
    with pytest.raises(UserError, match=r"^[^:]*a.csv, line 3: 4 cells"):
        list(read_rows(path))


HEADER = "import math\nfrom typing import *\n\nclass ListNode:\n    def __init__(self): ...\n"
STARTER = "class Solution:\n    def halve(self, n: int) -> int:\n        "
ASKED = "Halve n.\n\n```python\nclass Solution:\n    def halve(self, n: int) -> int:\n```"


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"query": "Whole task", "problem_description": "Halve n.", "starter_code": STARTER}, "Whole task"),
        ({"problem_description": "Halve n.", "starter_code": STARTER}, ASKED),
        ({"meta": {"query": "Whole task", "question_title": "Halve n."}}, "Whole task"),
        ({"meta": json.dumps({"question_title": "Halve n.", "lang_code": STARTER})}, ASKED),
    ],
)
def test_an_import_header_is_not_the_task(columns, prompt):
    source = {"prompt": HEADER, "entry_point": "Solution().halve", "test": "t", **columns}
    (row,) = read_rows([source])
    assert row == {**source, "prompt": prompt, "answer": None, "original_prompt": HEADER}
    assert list(read_rows([row])) == [row]
    assert next(read_rows([source], prompt_column="prompt"))["prompt"] == HEADER


@pytest.mark.parametrize(
    "prompt", ['import math\n\ndef halve(n):\n    """Halves."""\n', "import n, halve it"]
)
def test_a_prompt_that_only_starts_with_imports_is_the_task(prompt):
    (row,) = read_rows([{"prompt": prompt, "entry_point": "halve", "question": "Other words"}])
    assert row["prompt"] == prompt
