"""The maths reward: does the final answer equal the gold answer?"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from gfcr_jax.reasoning import with_opening
from gfcr_jax.rewards._math.compare import as_words, compact, same_answer
from gfcr_jax.rewards._math.extract import final_answer, marked_answer
from gfcr_jax.rewards._math.gold import gold_answers
from gfcr_jax.rewards._math.names import name_and_value
from gfcr_jax.rewards._math.numbers import as_fraction, parse_number
from gfcr_jax.rewards._reward import CORRECT, NO_ANSWER, WRONG, Row, RuleReward, Verdict, last_text
from gfcr_jax.sandbox import WorkerPool, require_limits

_POOL = WorkerPool("gfcr_jax.rewards._math.symbolic", memory_mb=512)
_ASKS_FOR_PERCENT = re.compile(r"\b(?:what|which|the|as a|in|many) per ?cent", re.IGNORECASE)


def math(*, timeout: float = 5.0) -> RuleReward:
    r"""Returns a reward that is 1 if the final answer equals the `answer` column, and otherwise 0.

    >>> math()(completions=[r"So it is \boxed{3/4}.", "Answer: 2"], answer=["0.75", "3"])
    [1.0, 0.0]

    Args:
        timeout: Seconds that one symbolic comparison may take.
    """
    require_limits("rewards.math", timeout=timeout)
    return _Math(timeout)


def answer_marked(completions: Sequence[Any], prompts: Sequence[Any] | None = None, **_: Any) -> list[float]:
    """A reward that is 1 if the completion marks a final answer, right or wrong. Give it a small weight."""
    pairs = zip(map(last_text, completions), prompts or [None] * len(completions), strict=True)
    return [float(marked_answer(with_opening(text, prompt)) is not None) for text, prompt in pairs]


def vote_key(completion: str) -> str | None:
    """Returns the final answer in a form in which equal numbers agree."""
    answer = final_answer(completion)
    if answer is None:
        return None
    answer = name_and_value(answer)[1]
    number = parse_number(answer)
    return str(as_fraction(number)) if number else as_words(answer) or compact(answer)


class _Math(RuleReward):
    def __init__(self, timeout: float) -> None:
        self.__name__ = "math"
        self._timeout = timeout

    def check_setup(self, column_names: Collection[str]) -> None:
        self._require_answers("gold answers", column_names)

    def row_check(self) -> Callable[[Row], object]:
        return gold_answers

    def verify(self, row: Row, completion: str) -> Verdict:
        golds = gold_answers(row)
        answer = final_answer(completion)
        if answer is None:
            return NO_ANSWER
        if _is_percentage_without_sign(golds[0], answer, row):
            return CORRECT
        equivalent = functools.partial(_equivalent, timeout=self._timeout)
        return CORRECT if any(same_answer(gold, answer, equivalent) for gold in golds) else WRONG


def _is_percentage_without_sign(gold: str, answer: str, row: Row) -> bool:
    """Only the question can tell that a bare gold of 0.25 means 0.25%."""
    bare, given = parse_number(gold), parse_number(name_and_value(answer)[1])
    if bare is None or bare.unit or given != (bare.value, "%"):
        return False
    return bool(_ASKS_FOR_PERCENT.search(last_text(row.get("prompt"))))


# The members of a group often give the same answer.
@functools.lru_cache(maxsize=4096)
def _equivalent(gold: str, answer: str, timeout: float) -> bool:
    return bool(_POOL.call("equivalent", gold, answer, timeout=timeout))
