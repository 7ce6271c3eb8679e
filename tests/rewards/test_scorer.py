import asyncio
import functools
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from gfcr_jax import UserError, rewards
from gfcr_jax.rewards import Scorer

ROWS = [{"prompt": "1+1?", "answer": "2", "level": 1}, {"prompt": "2+2?", "answer": "4", "level": 3}]


def run(reward, rows=ROWS, **options):
    return Scorer(reward)(rows, [r"\boxed{2}", "five"], [np.array([7, 8]), [9]], **options)


def scaled(level, factor=1, **kwargs):
    return [value * factor for value in level]


def test_values_and_names():
    class Length:
        def __call__(self, completion_ids):
            return np.array([len(ids) for ids in completion_ids])

    listed = [
        "math",
        rewards.math,
        scaled,
        functools.partial(scaled, factor=2),
        Length(),
        lambda **_: (True, 0),
    ]
    scores = run(listed)
    assert scores.values.dtype == np.float32
    assert scores.values.tolist() == [[1, 1, 1, 2, 2, 1], [0, 0, 3, 6, 1, 0]]
    assert scores.failures.dtype == np.int32
    assert scores.failures.tolist() == [[0, 0]] * 6
    assert Scorer(listed).names == ("math", "math_2", "scaled", "scaled_2", "Length", "lambda")
    assert Scorer(listed)([], [], []).values.shape == (0, 6)


@pytest.mark.parametrize("value", [None, float("nan"), float("inf"), -1e300, 10**400], ids=range(5))
def test_missing_rewards_are_nan(value):
    np.testing.assert_array_equal(run(lambda **_: [value, 1]).values, [[np.nan], [1]])


def test_trl_arguments():
    seen = {}

    def reward(trainer_state, log_metric, log_extra, **kwargs):
        seen.update(kwargs, thread=threading.current_thread())
        log_metric("accuracy", 0.25)
        log_extra("guess", ["a", "b"])
        return [trainer_state.global_step / trainer_state.max_steps] * 2

    chat = [{"role": "user", "content": "Hi"}]
    rows = [{"prompt": chat, "tag": "x"}, {"prompt": "Hi", "completions": "a column"}]
    scores = Scorer(reward)(rows, ["a", "b"], [np.array([1]), [2, 3]], step=2, max_steps=8)
    assert seen.pop("thread") is not threading.main_thread()
    assert seen == {
        "prompts": [chat, "Hi"],
        "completions": [[{"role": "assistant", "content": "a"}], "b"],
        "completion_ids": [[1], [2, 3]],
        "tag": ["x", None],
        "transcripts": [[{"role": "assistant", "content": text}] for text in "ab"],
        "environment_rewards": [None, None],
    }
    assert scores.values.tolist() == [[0.25], [0.25]]
    assert scores.metrics == {"accuracy": 0.25}


def test_async_function_keeps_one_loop_and_works_inside_a_running_one():
    loops = set()

    async def reward(completions, **kwargs):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return [len(text) for text in completions]

    async def notebook_cell():
        return run(reward)

    assert asyncio.run(notebook_cell()).values.tolist() == run(reward).values.tolist() == [[9], [4]]
    assert len(loops) == 1


def test_error_names_function_line_and_cause():
    def broken(**kwargs):
        return kwargs["solution"]

    line = broken.__code__.co_firstlineno + 1
    with pytest.raises(UserError, match=rf"`broken` \(.*test_scorer.py:{line}\) raised KeyError: 'solution'"):
        run(broken)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1], "1 rewards for 2 completions"),
        (1.0, "returned float"),
        (None, "returned NoneType"),
        ("10", "returned str"),
        (["1", "0"], "returned '1' as a reward"),
        ([[1], [0]], r"returned \[1\] as a reward"),
    ],
)
def test_bad_results(result, message):
    with pytest.raises(UserError, match=rf"test_scorer.py:\d+\) .*{message}"):
        run(lambda **_: result)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("maths", "one of: math, code, sql"),
        ([], "empty"),
        (None, "not a reward"),
        (rewards.judge, "call it first"),
        (rewards.format_gate, "call it first"),
        (dict, "is a class"),
        (lambda completions, /: [], "positional-only"),
    ],
)
def test_bad_rewards(reward, message):
    with pytest.raises(UserError, match=message):
        Scorer(reward)


def test_check_finds_a_missing_column_without_reading_rows():
    Scorer(scaled).check(["prompt", "level"], None)
    with pytest.raises(UserError, match=r"`scaled`.* needs 'level'.*columns here are: answer"):
        Scorer(scaled).check(["prompt", "answer"], None)


def test_check_is_quick():
    start = time.process_time()
    Scorer("math").check(["answer"], ({"answer": f"Work.\n#### {i}"} for i in range(200_000)))
    assert time.process_time() - start < 2


def test_can_vote():
    listed = ["math", scaled, "code", "sql", rewards.format_gate("code")]
    assert [Scorer([reward, "math"]).can_vote for reward in listed] == [True, True, False, False, False]


def test_imports_neither_jax_nor_sympy():
    script = "import sys, gfcr_jax.rewards; assert not {'jax', 'sympy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_format_allows_for_a_template_that_opens_the_think_tag():
    gated = rewards.format_gate("math")
    for prompt in ("Question <think>\n", [{"role": "user", "content": "Question"}]):
        assert gated(prompts=[prompt], completions=[r"work</think>\boxed{4}"], answer=["4"]) == [1]
    custom = rewards.format_gate("math", r"<think>\n.*</think>\s*<answer>.*</answer>")
    assert custom(
        completions=["work</think> <answer>4</answer>", "work</think>#### 4"], answer=["4"] * 2
    ) == [1, 0]


def test_format_gate(grade):
    completions = [
        "<think>a</think>\n#### 4",
        "<think>a</think>\n#### 5",
        "#### 4",
        "<think>#### 4</think>\n",
        "<think>a</think><think>b</think>#### 4",
        "a</think>b</think>#### 4",
    ]
    verdicts = grade(rewards.format_gate("math", otherwise=-1), {"answer": "4"}, *completions)
    assert verdicts == [(1, "correct"), (0, "wrong")] + [(-1, "bad_format")] * 4
    assert grade(rewards.format_gate("math"), {"answer": None}, "4") == [(None, "unscorable")]
    with pytest.raises(UserError, match="needs 'level'"):
        Scorer(rewards.format_gate(scaled)).check(["prompt"], [])
    with pytest.raises(UserError, match="not a regular expression"):
        rewards.format_gate("math", "(")


def test_a_function_gets_the_answer_as_the_file_had_it():
    seen = []

    def reward(completions, answer, **_):
        seen.extend(answer)
        return [0] * len(completions)

    rows = [
        {"prompt": "p", "answer": "7", "original_answer": own} for own in (7, "7", "another column's", None)
    ]
    Scorer(reward)(rows, ["c"] * 4, [[]] * 4)
    assert seen == [7, "7", "7", "7"]
