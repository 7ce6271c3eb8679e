"""Lets a reward count only when the completion has the right form."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

from gfcr_jax.errors import UserError
from gfcr_jax.rewards._resolve import as_reward
from gfcr_jax.rewards._reward import TOO_LONG, Grade, Reward, Row, Submissions, Verdict, is_too_long

_THINK_THEN_ANSWER = r"<think>(?:(?!</?think>).)*+</think>(?:(?!</?think>).)++"


def format_gate(
    reward: Any, pattern: str | re.Pattern[str] = _THINK_THEN_ANSWER, *, otherwise: float = 0.0
) -> Reward:
    r"""Returns a reward that gives `reward` if the whole completion matches `pattern`.

    >>> gated = format_gate("math")
    >>> gated(completions=[r"2 + 2</think>\boxed{4}", r"\boxed{4}"], answer=["4", "4"])
    [1.0, 0.0]

    Args:
        reward: A built-in's name or a reward function.
        pattern: A regular expression, in which `.` matches line breaks too. By default, one
            `<think>...</think>` block and then an answer. The opening `<think>` may be missing from the
            completion, since many chat templates write it themselves.
        otherwise: The reward when the format does not hold.
    """
    try:
        compiled = pattern if isinstance(pattern, re.Pattern) else re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise UserError(
            f"The format gate's pattern {pattern!r} is not a regular expression: {error}."
        ) from None
    if not isinstance(otherwise, int | float) or not math.isfinite(otherwise):
        raise UserError(f"The format gate needs `otherwise` to be a finite number, not {otherwise!r}.")
    return _FormatGate(as_reward(reward), compiled, float(otherwise))


class _FormatGate(Reward):
    def __init__(self, reward: Reward, pattern: re.Pattern[str], otherwise: float) -> None:
        self.__name__ = reward.__name__
        self.can_vote = reward.can_vote
        self._reward = reward
        self._pattern = pattern
        self._otherwise = otherwise

    def is_rule(self) -> bool:
        return self._reward.is_rule()

    def check_setup(self, column_names: Collection[str]) -> None:
        self._reward.check_setup(column_names)

    def row_check(self) -> Callable[[Row], object] | None:
        return self._reward.row_check()

    def with_timeout(self, timeout: float | None) -> Reward:
        return _FormatGate(self._reward.with_timeout(timeout), self._pattern, self._otherwise)

    def grade(self, batch: Submissions) -> list[Verdict]:
        # The inner reward sees the whole batch: it may compare the members of a group, and a row that it
        # cannot score must stay unscored whatever its format.
        return list(map(self._gated, self._reward.grade(batch), batch.completions))

    def _gated(self, verdict: Verdict, completion: str) -> Verdict:
        if verdict.reward is None:
            return verdict
        if is_too_long(completion):
            return TOO_LONG._replace(reward=self._otherwise)
        # A chat template is applied after rewards see the prompt, so only the completion can show that the
        # block was already open: it closes one that it never opened.
        already_open = "</think>" in completion and "<think>" not in completion
        openings = ("", "<think>", "<think>\n") if already_open else ("",)
        holds = any(self._pattern.fullmatch((opening + completion).strip()) for opening in openings)
        return verdict if holds else Verdict(self._otherwise, Grade.BAD_FORMAT)
