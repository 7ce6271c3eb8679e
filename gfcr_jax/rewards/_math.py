"""The maths reward: does the final answer equal the gold answer?"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from gfcr_jax._errors import UserError
from gfcr_jax.rewards._compare import as_words, compact, same_answer, without_variable
from gfcr_jax.rewards._extract import MAX_ANSWER_CHARS, final_answer, marked_answer
from gfcr_jax.rewards._latex import closing_brace, count_words, normalize
from gfcr_jax.rewards._numbers import as_fraction, parse_number
from gfcr_jax.rewards._reward import (
    CORRECT,
    NO_ANSWER,
    WRONG,
    Reward,
    Row,
    Status,
    UnusableRowError,
    Verdict,
    Verifier,
    last_text,
    require_positive,
)
from gfcr_jax.rewards._workers import WorkerCrashError, WorkerPool, WorkerTimeoutError

_POOL = WorkerPool("gfcr_jax.rewards._symbolic", memory_mb=512)
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,100}(?:\.[0-9]{1,100})?")
_MAX_GOLD_WORDS = 4
_ASKS_FOR_PERCENT = re.compile(r"\b(?:what|which|the|as a|in|many) per ?cent", re.IGNORECASE)


def math(*, timeout: float = 5.0) -> Reward:
    r"""Returns a reward that is 1 if the final answer equals the `answer` column, and otherwise 0.

    >>> math()(completions=[r"So it is \boxed{3/4}.", "Answer: 2"], answer=["0.75", "3"])
    [1.0, 0.0]

    Args:
        timeout: Seconds that one symbolic comparison may take.
    """
    require_positive("math", timeout=timeout)
    return _Math(timeout)


def answer_marked(completions: Sequence[Any], **_: Any) -> list[float]:
    """A reward that is 1 if the completion marks a final answer, right or wrong. Give it a small weight."""
    return [float(marked_answer(last_text(completion)) is not None) for completion in completions]


def vote_key(completion: str) -> str | None:
    """Returns the final answer in a form in which equal numbers agree."""
    answer = final_answer(completion)
    if answer is None:
        return None
    answer = without_variable(answer)
    number = parse_number(answer)
    return str(as_fraction(number)) if number else as_words(answer) or compact(answer)


class _Math(Verifier):
    def __init__(self, timeout: float) -> None:
        self.__name__ = "math"
        self._timeout = timeout

    def check_setup(self, column_names: Collection[str]) -> None:
        if "answer" not in column_names:
            raise UserError(
                f"The math reward needs gold answers, but the columns are: {', '.join(column_names)}. "
                "Add an `answer` column, or name the column that holds them."
            )

    def row_check(self) -> Callable[[Row], object]:
        return _gold

    def verify(self, row: Row, completion: str) -> Verdict:
        gold = _gold(row)
        answer = final_answer(completion)
        if answer is None:
            return NO_ANSWER
        if _is_percentage_without_sign(gold, answer, row):
            return CORRECT
        try:
            same = same_answer(gold, answer, lambda *pair: _equivalent(*pair, self._timeout))
        except WorkerTimeoutError as error:
            return Verdict(0.0, Status.TIMEOUT, str(error))
        except WorkerCrashError as error:
            return Verdict(0.0, Status.CRASH, str(error))
        return CORRECT if same else WRONG


def _is_percentage_without_sign(gold: str, answer: str, row: Row) -> bool:
    """Only the question can tell that a bare gold of 0.25 means 0.25%."""
    bare, given = parse_number(gold), parse_number(without_variable(answer))
    if bare is None or bare.unit or given != (bare.value, "%"):
        return False
    return bool(_ASKS_FOR_PERCENT.search(last_text(row.get("prompt"))))


# The members of a group often give the same answer.
@functools.lru_cache(maxsize=4096)
def _equivalent(gold: str, answer: str, timeout: float) -> bool:
    return bool(_POOL.call("equivalent", gold, answer, timeout=timeout))


def _gold(row: Row) -> str:
    """Returns the row's normalised gold answer, which may be given bare or as a worked solution."""
    value = row.get("answer")
    if isinstance(value, str) and value.startswith('["'):  # The reader's text for a list of strings.
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    text = "" if value is None else str(value).strip()
    last = text.rpartition("####")[2].strip()
    if _PLAIN_NUMBER.fullmatch(last):
        return last
    if text.lower() in ("", "nan", "null", "n/a"):
        raise UnusableRowError("the gold answer is empty")
    gold = marked_answer(text)
    if gold is None and len(last) <= MAX_ANSWER_CHARS and r"\boxed" not in last:
        gold = normalize(last)
    if not gold or not re.search(r"\w", gold) or closing_brace(f"{{{gold}}}", 0) != len(gold) + 1:
        raise UnusableRowError(f"no answer can be read in the gold {text!r:.60}")
    words = count_words(gold)
    if words > _MAX_GOLD_WORDS or (words > 1 and re.search(r"\d", gold) and not parse_number(gold)):
        raise UnusableRowError(f"the gold {text!r:.60} is prose with no marked answer")
    return gold
