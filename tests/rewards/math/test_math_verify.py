import subprocess
import sys
import time

import math_verify
import pytest

from gfcr_jax.rewards import Scorer

PAIRS = [
    ("2", "2"),
    ("3", "2"),
    (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt{2}}{2}"),
    (r"50\%", "0.5"),
    ("1, 2", "(1, 2)"),
    ("2, 1", "(1, 2)"),
    ("1 < x < 2", "(1, 2)"),
    ("x = 2 + 3 = 5", "5"),
    ("f(x) + 1", "1 + f(x)"),
    (r"(-\infty, 1) \cup (2, 3]", r"(2, 3] \cup (-\infty, 1)"),
    (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}"),
]


def accuracy(completions, solution, seconds=30, **kwargs):
    """As people write it for TRL: any error is a wrong answer."""
    values = []
    for completion, gold in zip(completions, solution, strict=True):
        try:
            parsed = [math_verify.parse(f"${text}$", parsing_timeout=30) for text in (gold, completion)]
            values.append(float(math_verify.verify(*parsed, timeout_seconds=seconds)))
        except Exception:
            values.append(0.0)
    return values


def score(reward, pairs):
    rows = [{"solution": gold} for _, gold in pairs]
    return Scorer(reward)(rows, [answer for answer, _ in pairs], [[]] * len(rows)).values[:, 0].tolist()


@pytest.mark.slow
def test_a_users_math_verify_reward_scores_as_on_the_main_thread():
    expected = accuracy(*zip(*PAIRS, strict=True))
    assert sum(expected) >= 8
    assert score(accuracy, PAIRS) == expected


@pytest.mark.slow
def test_a_users_math_verify_reward_keeps_its_time_limit():
    score(accuracy, PAIRS[:1])  # Starts a worker.
    start = time.monotonic()
    assert score(lambda **columns: accuracy(seconds=0.3, **columns), [("9^{9^{9}}", "2")]) == [0]
    assert time.monotonic() - start < 5


@pytest.mark.slow
def test_a_function_that_imports_math_verify_in_its_body_is_called_once():
    script = """
import sys
from gfcr_jax.rewards import Scorer
Scorer(lambda completions: [0])([{}], [""], [[]])
assert "sympy" not in sys.modules
calls = []
def reward(completions):
    calls.append(completions)
    from math_verify import parse, verify
    return [verify(parse("$2$", parsing_timeout=60), parse(text, parsing_timeout=60)) for text in completions]
assert Scorer(reward)([{}], ["$1 + 1$"], [[]]).values[0, 0] == 1
assert calls == [["$1 + 1$"]]
patched = sys.modules["math_verify.grader"].sympy_expr_eq
Scorer(reward)([{}], ["$2$"], [[]])
assert sys.modules["math_verify.grader"].sympy_expr_eq is patched
assert not hasattr(patched.__wrapped__, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
