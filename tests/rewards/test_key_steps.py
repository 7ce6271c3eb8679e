import csv
import itertools
import json
import time

import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import UserError, rewards
from gfcr_jax.data import read_rows
from gfcr_jax.reasoning import Completion
from gfcr_jax.testing import ScriptedRun

STEPS = [["6/3 = 2", "6 divided by 3"], ["Radius"], ["area", "surface"], ["4π"]]
SOLUTION = (
    "### Image Description:\nA circle, with its surface shaded.\n### Rationales:\nFind the area.\n"
    "### Step 1:\n6 Divided by 3 is 2, so 6/3 = 2.\n### Step 2:\nThe RADIUS is 2.\n"
    "### The final answer is:\n4"
)


def test_the_worked_solution_earns_its_answer_a_tenth_of_its_steps_and_its_structure():
    scorer = rewards.Scorer(["math", rewards.key_steps(), rewards.structure()])
    rows = [{"answer": answer, "key_steps": {"Steps": STEPS}} for answer in ("4", "5")]
    assert scorer(rows, [SOLUTION] * 2, [[]] * 2).values @ [1, 0.1, 1] == pytest.approx([2.05, 1.05])


@pytest.mark.parametrize(
    ("heading", "text", "expected"),
    [
        ("### Step {n}:", "radius, area, 4π", (0, "wrong")),
        ("### Step {n}:", "### Step 1: radius radius radius", (0.25, "partial")),
        ("### Step {n}:", "### Step 1: 6 divided### Step 2: by 3", (0, "wrong")),
        ("### Step {n}:", "<think>### Step 12: 4π, area, radius\n6/3 = 2</think>", (1, "correct")),
        ("({n})", "area (1) radius (2) 4π", (0.5, "partial")),
        (None, SOLUTION, (0.75, "partial")),
    ],
)
def test_each_step_counts_once_and_only_under_a_heading(heading, text, expected, grade):
    assert grade(rewards.key_steps(heading=heading), {"key_steps": STEPS}, text) == [expected]


@pytest.mark.parametrize(
    "cell",
    [
        ["radius", 12],
        (("radius", "", None), [" ", "12"]),
        np.array([np.array(["radius"]), np.array(["12", "twelve"])], object),
        "{'Steps': [['radius'], ['12']]}",
        """[["radius", "the 'x' 'y' plane"], ["12"]]""",
    ],
)
def test_steps_may_be_saved_in_many_forms_and_a_blank_matches_nothing(cell, grade):
    found = grade(rewards.key_steps("steps", heading=None), {"steps": cell}, "a b", "a radius", "radius 12")
    assert [reward for reward, _ in found] == [0, 0.5, 1]


def test_the_nan_that_pandas_pads_with_is_no_spelling(grade):
    row = {"key_steps": [["zz", float("nan")]]}
    assert grade(rewards.key_steps(heading=None), row, "banana") == [(0, "wrong")]


def test_steps_are_read_from_a_csv_file(tmp_path, grade):
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["question", "key_steps"], ["a", json.dumps(STEPS)], ["b", ""]])
    found = [grade(rewards.key_steps(), row, SOLUTION)[0] for row in read_rows(tmp_path / "rows.csv")]
    assert found == [(0.5, "partial"), (None, "unscorable")]


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (None, "is empty"),
        (float("nan"), "is empty"),
        ("radius; area", "not a list or dict in JSON"),
        ("['radius' 'area']", "not a list or dict in JSON"),
        ("[['radius' 'area'], ['12']]", "not a list or dict in JSON"),
        ("""["it's" 'area']""", "not a list or dict in JSON"),
        pytest.param("[" * 100_000, "cannot be read", id="deep"),
        ("[]", "lists no steps"),
        ({"Rationales": ["a"]}, "lists no steps"),
        (["a", [""]], "not a text or a list of texts"),
        ([[["a"]]], "not a text or a list of texts"),
    ],
)
def test_unusable_steps_are_an_early_error_that_names_the_row(cell, reason):
    with pytest.raises(UserError, match=rf"key_steps reward cannot score 1 of 1 rows \(row 1: .*{reason}"):
        rewards.Scorer(rewards.key_steps()).check(["key_steps"], [{"key_steps": cell}])


def test_a_missing_column_is_an_early_error():
    with pytest.raises(UserError, match="reads the column 'key_steps', but the data has only prompt, steps"):
        rewards.Scorer(rewards.key_steps()).check(["prompt", "steps"], [])


def test_only_headings_that_are_all_there_once_and_in_order_have_the_structure():
    headings = ["Plan:", "Step 1:", "Step 2:", "Answer:"]
    orders = [order for count in range(6) for order in itertools.product(headings, repeat=count)]
    reward = rewards.structure(["Plan:", "Step {n}:", "Answer:"])
    found = reward(completions=[" text\n".join(order) for order in orders])
    passed = list(itertools.compress(orders, found))
    assert passed == [("Plan:", "Step 1:", "Answer:"), ("Plan:", "Step 1:", "Step 2:", "Answer:")]


def test_the_structure_must_follow_the_reasoning():
    opened = Completion.of(SOLUTION, in_reasoning=True)
    texts = [f"<think>### Step 3:</think>{SOLUTION}", f"<think>{SOLUTION}</think>4", opened]
    assert rewards.structure()(completions=texts) == [1, 0, 0]


def test_a_heading_may_begin_another_or_hold_any_symbol():
    assert rewards.structure(["**A", "**A (b)"])(completions=["**A x **A (b)", "**A **A b"]) == [1, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rewards.structure("Plan:"), "a list of headings"),
        (lambda: rewards.structure([]), "a list of headings"),
        (lambda: rewards.structure(["Plan:", " "]), "must be text"),
        (lambda: rewards.structure(["Plan:", "Plan:"]), "twice"),
        (lambda: rewards.structure(["<think>"]), "format_gate"),
        (lambda: rewards.key_steps(heading="{n}.{n}"), "at most one"),
        (lambda: rewards.key_steps(["radius"]), "a column's name"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(UserError, match=message):
        make()


@pytest.mark.parametrize("piece", ["### Step 1:", "### Step ", "1", "#"])
def test_a_long_run_takes_linear_time(piece, grade):
    text, start = "### Step " + piece * (500_000 // len(piece)), time.process_time()
    assert grade(rewards.key_steps(), {"key_steps": STEPS}, text) == [(0, "wrong")]
    assert grade(rewards.structure(), {}, text) == [(0, "bad_format")]
    assert time.process_time() - start < 2


def test_in_a_chain_they_shape_the_score_and_leave_the_outcome_to_the_answer():
    def says_one(completions):
        return [float("1" in text) for text in completions]

    functions = [says_one, rewards.key_steps(heading=None), rewards.structure(["2 2 2"])]
    reward = gfcr.filter.reward(functions, weights=[1, 0.1, 0.5])
    rows = [{"prompt": "p0", "key_steps": ["2", "3"]}]
    batch, _ = ScriptedRun(reward, outcomes=[[1, 0]], rows=rows, own_reward=True).step()
    assert batch.score[0] == pytest.approx([1, 0.55])
    assert batch.outcome[0].tolist() == [1, 0]


def test_key_steps_never_make_an_unjudged_answer_correct():
    reward = gfcr.filter.reward(
        [lambda completions: [None] * len(completions), rewards.key_steps(heading=None)]
    )
    rows = [{"prompt": "p0", "key_steps": ["2"]}]
    batch, _ = ScriptedRun(reward, outcomes=[[1, 0]], rows=rows, own_reward=True).step()
    assert batch.score[0].tolist() == [0, 1]
    assert np.isnan(batch.outcome[0]).all() and not batch.correct.any()


def test_a_factory_that_needs_no_argument_may_be_left_uncalled():
    assert rewards.Scorer([rewards.key_steps, rewards.structure]).names == ("key_steps", "structure")
