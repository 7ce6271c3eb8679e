"""Seeded property tests of the answer extractor, and the limit on a completion's length."""

import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gfcr_jax import rewards
from gfcr_jax.rewards._math.compare import same_answer
from gfcr_jax.rewards._math.extract import final_answer
from gfcr_jax.rewards._math.latex import normalize
from gfcr_jax.rewards._math.numbers import parse_number
from gfcr_jax.rewards._math.reward import vote_key
from gfcr_jax.rewards._reward import MAX_COMPLETION_CHARACTERS

seeded = settings(
    max_examples=int(os.environ.get("GFCR_FUZZ_EXAMPLES", 150)),
    derandomize=True,
    database=None,
    deadline=None,
)
PIECES = [
    *'{}()[]$=,.;: \n-+/^_%°*\\"0019ex²½\u0663\uff15\ud83d',
    *("\\boxed{", "\\frac{", "}{", "\\text{", "\\overline{", "\\pm", "\\approx", "\\{", "\\}", "\\times10^"),
    *("####", "Answer:", "the answer is ", "<answer>", "</answer>", "</think>", '"answer": ', " or ", " cm"),
    *("(A)", "B. ", "x<", "\\le ", "\\ne ", "\\cup", "|", "\\mathbb{R}", "y=", "或", "答案是", "米", "\nQ: "),
    *("e999", ",000", " million", "9" * 400),
]
soup = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
MARKS = ["\\boxed{%s}", "$\\boxed{%s}$.", "#### %s", "Answer: %s", "The answer is %s.", "<answer>%s</answer>"]


@seeded
@given(st.sampled_from(["%s", "\\boxed{1%s}", "\\boxed{4} or %s", *MARKS]), soup, soup)
def test_any_text_can_be_read_and_compared(form, text, gold):
    answer = final_answer(form % text)
    assert (vote_key(form % text) is None) == (answer is None)
    if answer is not None:
        assert same_answer(answer, answer, lambda *_: False)
        assert same_answer(normalize(gold), answer, lambda *_: False) in (True, False)


@seeded
@given(
    value=st.integers() | st.fractions() | st.decimals(-(10**9), 10**9, places=3),
    mark=st.sampled_from(MARKS),
    thinking=soup,
)
def test_a_marked_number_comes_back_whatever_was_thought_before(value, mark, thinking):
    answer = final_answer(f"<think>{thinking}</think>We add them up.\n{mark % value}")
    assert parse_number(answer) == (value, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", [*"([{\\1 #$", "1,", "1 ", "\\text{", "\\langle ", "\\boxed{1}", "</think>"]
)
def test_a_long_run_takes_linear_time(piece, grade):
    run = piece * (200_000 // len(piece))  # Quadratic work on this takes minutes.
    started = time.process_time()
    for completion in (f"\\boxed{{4}} or {run}", f"Answer: {run}", f"\\boxed{{{run[:900]}}}" * 100):
        assert final_answer(completion) is None or len(final_answer(completion)) <= 1000
    grade(rewards.format_gate("math"), {"answer": run}, f"<think>{run}</think>#### 4")
    assert time.process_time() - started < 20


def test_a_completion_past_the_limit_scores_0_and_is_counted(grade):
    longest = "</think>\\boxed{4}".rjust(MAX_COMPLETION_CHARACTERS, "x")
    asked = []
    judge = rewards.judge(lambda question: asked.append(len(question)) or "Score: 10")
    scorer = rewards.Scorer(["math", rewards.format_gate(lambda **_: [1, 1]), judge, rewards.answer_marked])
    scores = scorer([{"prompt": "2+2?", "answer": "4"}] * 2, [longest, "x" + longest], [[], []])
    assert scores.values.tolist() == [[1, 1, 1, 1], [0, 0, 0, 0]]
    assert scores.failures[:, 1].tolist() == [1, 1, 1, 0]
    assert len(asked) == 1
    assert scorer.vote_key("x" + longest) is None
    assert grade(rewards.math(), {"answer": None}, "x" + longest) == [(None, "unscorable")]
