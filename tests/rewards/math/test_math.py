"""The cases here and in math_cases.jsonl are model-written and model-labelled."""

import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gfcr_jax import UserError, rewards
from gfcr_jax.rewards._math import reward as math_reward
from gfcr_jax.sandbox import worker_count

CASES = [json.loads(line) for line in Path(__file__).with_name("math_cases.jsonl").read_bytes().splitlines()]
SEVERAL_ANSWERS = ("several_boxed", "answer_listing", "fraction_decimal")


def score(completion, gold, **options):
    return rewards.math(**options)(completions=[completion], answer=[gold])[0]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case["kind"], marks=[pytest.mark.slow] if case["kind"] == "blowup" else [])
        for case in CASES
        if case["kind"] not in SEVERAL_ANSWERS
    ],
)
def test_case_file(case):
    timeout = 0.3 if case["kind"] == "blowup" else 30
    assert score(case["completion"], case["answer"], timeout=timeout) == case["correct"]


def test_the_maths_reward_works_and_keeps_its_limit_in_a_thread(grade):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, r"\boxed{2}", "2").result() == 1
        assert pool.submit(score, r"\boxed{\sqrt{4}}", "2", timeout=30).result() == 1
        start = time.monotonic()
        tower = pool.submit(grade, rewards.math(timeout=0.3), {"answer": "2"}, r"\boxed{9^{9^{9}}}")
        assert tower.result() == [(0, "timeout")]
        assert time.monotonic() - start < 1.3


@pytest.mark.slow  # Each blow-up costs a worker, which takes seconds to replace.
def test_blowups_do_not_use_up_the_workers():
    towers = [rf"\boxed{{{base}^{{9^{{9}}}}}}" for base in range(101, 102 + worker_count())]
    rows = [{"prompt": "", "answer": "2"}] * len(towers)
    scores = rewards.Scorer(rewards.math(timeout=0.3))(rows, towers, [[]] * len(towers))
    assert not scores.values.any()
    assert scores.failures.sum() == len(towers)
    assert score(r"\boxed{\sqrt[3]{8}}", "2", timeout=30) == 1


def test_a_gold_in_bare_latex_is_parsed():
    assert score(r"\boxed{11/4}", r"\dfrac{11}{4}") == 1


def test_unusable_gold_is_reported_at_load(caplog):
    golds = ["1", None, "We could not work this one out at all, sorry.", r"\frac{1}{", " ", r"\text{east}"]
    with caplog.at_level(logging.WARNING, "gfcr_jax"):
        rewards.Scorer("math").check(["prompt", "answer"], ({"answer": gold} for gold in golds))
    assert "4 of 6 rows" in caplog.text
    assert "row 2: the gold answer is empty" in caplog.text
    assert [score(r"\boxed{1}", gold) for gold in golds] == [1, None, None, None, None, 0]
    with pytest.raises(UserError, match="cannot score 2 of 2 rows"):
        rewards.Scorer("math").check(["prompt", "answer"], [{"answer": None}] * 2)
    with pytest.raises(UserError, match="needs gold answers"):
        rewards.Scorer("math").check(["prompt"], [])


@pytest.mark.parametrize(
    "stride", [pytest.param(1, marks=pytest.mark.full, id="all"), pytest.param(25, id="sample")]
)
@pytest.mark.parametrize(
    ("name", "column"),
    [("gsm8k_train.jsonl", "answer"), ("gsm8k_test.jsonl", "answer"), ("math500_test.jsonl", "solution")],
)
def test_reference_solutions_earn_the_reward(public_rows, name, column, stride):
    rows = public_rows(name)[::stride]
    solutions, golds = [row[column] for row in rows], [row["answer"] for row in rows]
    assert sum(rewards.math()(completions=solutions, answer=golds)) == len(rows)
    others = golds[1:] + golds[:1]
    final = [
        [gold.rpartition("####")[2].replace(",", "").split("=")[-1] for gold in g] for g in (golds, others)
    ]
    assert rewards.math()(completions=solutions, answer=others) == [
        a == b for a, b in zip(*final, strict=True)
    ]


@pytest.mark.parametrize("case", [c for c in CASES if c["kind"] in SEVERAL_ANSWERS], ids=lambda c: c["kind"])
def test_several_boxes_lists_and_loose_matches_are_judged_as_labelled(case):
    assert score(case["completion"], case["answer"], timeout=30) == case["correct"]


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("### 28\n" + "That took a while. " * 30, "28"),
        ("### 28 " + "That took a while. " * 30, "28"),
        ("### 28 " + "blah " * 100, "28"),
        ("Final answer: **41**", "41"),
        ("We add 30 and 4.\nAnswer: 34", "34"),
    ],
    ids=range(5),
)
def test_right_answer_is_found(completion, gold):
    assert score(completion, gold) == 1


@settings(derandomize=True, deadline=None, database=None)
@given(st.fractions(), st.fractions(), st.integers(1, 99))
def test_fractions_are_compared_exactly_without_a_worker(first, second, factor):
    written = rf"\boxed{{\frac{{{first.numerator * factor}}}{{{first.denominator * factor}}}}}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(math_reward, "_POOL", None)
        assert score(written, str(first)) == 1
        assert score(written, str(second)) == (first == second)
        assert score(written, str(first + Fraction(1, 10**12))) == 0


PIECES = [
    *"{}()[]$=,. \n-/^_%019x²",
    "\\boxed{",
    "\\frac",
    "\\text{",
    "\\pm",
    "####",
    "Answer:",
    " or ",
    "</think>",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(*[st.lists(st.sampled_from(PIECES), max_size=20).map("".join)] * 2)
def test_any_text_gets_a_verdict(completion, gold):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(math_reward, "_equivalent", lambda *_, timeout: False)
        assert score(completion, gold) in (0, 1, None)
        assert score(f"\\boxed{{{completion}}}", gold) in (0, 1, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", ["\\boxed{", "\\boxed{1}", "#", "Answer: ", "the answer is 1", " ", "1,", "<answer>"]
)
def test_extraction_is_quick_on_a_degenerate_completion(piece):
    start = time.process_time()
    rewards.Scorer("math").vote_key("Answer: " + piece * 50_000)
    assert time.process_time() - start < 2


def test_a_small_bare_gold_is_a_percentage_only_if_the_question_asks_for_one():
    prompts = ["What percent of 400 is 1?", "A coin lands heads 50% of the time. How likely are two heads?"]
    assert rewards.math()(prompts, [r"\boxed{0.25\%}"] * 2, answer=["0.25"] * 2) == [1, 0]


def test_vote_key():
    key = rewards.Scorer("math").vote_key
    halves = [r"\boxed{1/2}", "Answer: 0.50", r"\boxed{x = \dfrac12}", r"#### 50%"]
    assert {key(text) for text in halves} == {"1/2"}
    assert key(r"\boxed{2\sqrt3}") == key(r"\boxed{2 \sqrt{3}}") != key(r"\boxed{3\sqrt{2}}")
    assert key("I ran out of tokens at 5") is None


def test_answer_marked():
    completions = [r"\boxed{1}", [{"role": "assistant", "content": "#### 2"}], "3", r"\boxed{}", "It is 4."]
    assert rewards.answer_marked(prompts=[""] * 5, completions=completions) == [1, 1, 0, 0, 0]
