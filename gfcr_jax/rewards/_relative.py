"""SpaceR's reward for an estimate: how near is the final answer to the gold number?"""

import re
from collections.abc import Callable, Collection
from fractions import Fraction

from gfcr_jax.rewards._math.extract import final_answer
from gfcr_jax.rewards._math.gold import gold_answers
from gfcr_jax.rewards._math.names import name_and_value
from gfcr_jax.rewards._math.numbers import Number, parse_number, same_number
from gfcr_jax.rewards._math.reward import math
from gfcr_jax.rewards._reward import (
    CORRECT,
    NO_ANSWER,
    WRONG,
    Grade,
    Row,
    RuleReward,
    UnusableRowError,
    Verdict,
)

_TOLERANCES = [Fraction(twentieths, 20) for twentieths in range(1, 11)]
_CHOICE = re.compile(r"[A-J]|\([A-J]\)", re.IGNORECASE)
# In algebra "2m" is a product, but an estimate is in metres.
_BEFORE_METRES = re.compile(r"(?<=\d)(?=m\b)")


def relative_accuracy() -> RuleReward:
    r"""Returns a reward from 0 to 1 for how near the final answer is to the number in `answer`.

        reward = the share of t in 0.50, 0.55, ..., 0.95 with |answer - gold| <= (1 - t) |gold|

    Answers are found and read as by `math`. A row whose gold is a choice, A to J, gets the reward of `math`.

    Paper: "SpaceR: Reinforcing MLLMs in Video Spatial Reasoning", https://arxiv.org/abs/2504.01805

    >>> relative_accuracy()(completions=["<answer>4.1</answer>", r"\boxed{5 m}", "7"], answer=["4"] * 3)
    [1.0, 0.6, 0.0]
    """
    return _RelativeAccuracy()


class _RelativeAccuracy(RuleReward):
    def __init__(self) -> None:
        self.__name__ = "relative_accuracy"
        self._exact = math()

    def check_setup(self, column_names: Collection[str]) -> None:
        self._require_answers("gold numbers", column_names)

    def row_check(self) -> Callable[[Row], object]:
        return _gold_number

    def verify(self, row: Row, completion: str) -> Verdict:
        gold = _gold_number(row)
        if gold is None:
            return self._exact.verify(row, completion)
        answer = final_answer(completion)
        if answer is None:
            return NO_ANSWER
        estimate = _number(answer)
        met = 0 if estimate is None else _tolerances_met(gold, estimate)
        if 0 < met < len(_TOLERANCES):
            return Verdict(met / len(_TOLERANCES), Grade.PARTIAL)
        return CORRECT if met else WRONG


def _gold_number(row: Row) -> Number | None:
    """None if the gold is a choice."""
    gold = gold_answers(row)[-1]  # The last reading is without any label, such as "(packs of 10)".
    number = _number(gold)
    if number is None and not _CHOICE.fullmatch(gold):
        raise UnusableRowError(f"the gold {gold!r:.60} is neither a number nor a choice from A to J")
    return number


def _number(answer: str) -> Number | None:
    return parse_number(_BEFORE_METRES.sub(" ", name_and_value(answer)[1]))


def _tolerances_met(gold: Number, estimate: Number) -> int:
    # Units may not conflict. Nor is a percentage rescaled: "50%" would then be a guess of both 50 and 0.5.
    if not same_number(gold, Number(gold.value, estimate.unit)):
        return 0
    return sum(abs(estimate.value - gold.value) <= tolerance * abs(gold.value) for tolerance in _TOLERANCES)
