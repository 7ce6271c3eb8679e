"""The judge reward: another model grades the completions."""

import dataclasses
import inspect
import itertools
import logging
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from gfcr_jax._errors import UserError
from gfcr_jax.rewards._endpoint import Endpoint
from gfcr_jax.rewards._function import describe
from gfcr_jax.rewards._judge_text import MODES, question, read_verdict
from gfcr_jax.rewards._reward import (
    TOO_LONG,
    Batch,
    Reward,
    Status,
    Verdict,
    is_too_long,
    map_in_threads,
    require_positive,
)
from gfcr_jax.rewards._threads import StuckError, awaited, call_within

_log = logging.getLogger("gfcr_jax")
_FIRST_RETRY_SECONDS = 0.5


def judge(
    judge: Callable[[str], Any] | str,
    *,
    mode: str = "pointwise",
    criteria: str = "The response is correct and complete. It agrees with the reference, if there is one.",
    model: str | None = None,
    api_key: str | None = None,
    timeout: float = 60.0,
    retries: int = 2,
    concurrency: int = 8,
) -> Reward:
    """Returns a reward from 0 to 1 given by a judge model; None where it gives no readable verdict.

    >>> judge(lambda question: "Nearly right. Score: 8")(prompts=["Name a prime."], completions=["7"])
    [0.8]

    Args:
        judge: The address of an OpenAI-compatible endpoint, or a function (plain or async) from the
            question's text to the judge's reply.
        mode: "pointwise" grades each completion alone. "pairwise" compares every two completions of a
            prompt, in both orders. "listwise" ranks all of a prompt's completions in one question.
        criteria: What the judge should look for.
        model: The model's name at the endpoint.
        api_key: Sent to the endpoint as a bearer token. No key is read from the environment.
        timeout: Seconds to wait for one reply.
        retries: Further tries after an error or a timeout.
        concurrency: How many questions may be open at once.
    """
    require_positive("judge", timeout=timeout, concurrency=concurrency)
    if mode not in MODES:
        raise UserError(f"The judge has no mode {mode!r}. Choose one of: {', '.join(MODES)}.")
    if not isinstance(retries, int) or retries < 0:
        raise UserError(f"The judge needs `retries` to be a whole number from 0, not {retries!r}.")
    if isinstance(judge, str):
        judge = Endpoint(judge, model, api_key, timeout)
    elif model or api_key:
        raise UserError(
            "`model` and `api_key` are for a judge at an endpoint. Leave them out for a function."
        )
    else:
        _check_takes_text(judge)
    return _Judge(judge, mode, criteria, timeout, retries, int(concurrency))


def _check_takes_text(function: Any) -> None:
    if not callable(function):
        raise UserError(f"The judge {function!r:.80} is neither a function nor an endpoint's address.")
    try:
        inspect.signature(function).bind("question")
    except ValueError:
        return  # No signature to read.
    except TypeError:
        raise UserError(
            f"The judge {describe(function)} must take one argument, the question's text, and return the "
            "reply. A function that computes rewards itself needs no rewards.judge around it."
        ) from None


@dataclasses.dataclass(eq=False, repr=False)
class _Judge(Reward):
    ask: Callable[[str], Any]
    mode: str
    criteria: str
    timeout: float
    retries: int
    concurrency: int

    def __post_init__(self) -> None:
        self.__name__ = "judge"

    def grade(self, batch: Batch) -> list[Verdict]:
        def consult(members: Sequence[int]) -> list[Verdict]:
            responses = [batch.completions[member] for member in members]
            return self._consult(
                question(self.mode, self.criteria, batch.rows[members[0]], responses), len(members)
            )

        panels = self._panels(batch)
        received: list[list[Verdict]] = [
            [TOO_LONG] if is_too_long(text) else [] for text in batch.completions
        ]
        answers = map_in_threads(consult, panels, threads=self.concurrency)
        for members, verdicts in zip(panels, answers, strict=True):
            for member, verdict in zip(members, verdicts, strict=True):
                received[member].append(verdict)
        if failed := [verdicts[0] for verdicts in answers if verdicts[0].reward is None]:
            _log.warning(
                "The judge gave no verdict on %d of %d questions: %s",
                len(failed),
                len(panels),
                failed[0].detail,
            )
        return [_average(verdicts) for verdicts in received]

    def _panels(self, batch: Batch) -> list[Sequence[int]]:
        """Returns the completions to show in each question."""
        shown = [index for index, text in enumerate(batch.completions) if not is_too_long(text)]
        if self.mode == "pointwise":
            return [[index] for index in shown]
        groups: dict[str, list[int]] = {}
        for index in shown:
            groups.setdefault(repr(batch.rows[index].get("prompt")), []).append(index)
        if self.mode == "pairwise":
            # Both orders, because judges favour a position.
            return [pair for group in groups.values() for pair in itertools.permutations(group, 2)]
        return [group for group in groups.values() if len(group) > 1]

    def _consult(self, text: str, count: int) -> list[Verdict]:
        # A failure is the judge's fault, not the completion's, so it gives None where a verifier gives 0.
        for attempt in range(self.retries + 1):
            if attempt:
                time.sleep(min(_FIRST_RETRY_SECONDS * 2 ** (attempt - 1), 30))
            try:
                reply = call_within(self.timeout, lambda: awaited(self.ask(text)))
            except UserError:
                raise
            except (StuckError, TimeoutError):
                failure = Verdict(None, Status.TIMEOUT, f"no reply within {self.timeout:g} s")
            except Exception as error:
                failure = Verdict(None, Status.CRASH, f"{type(error).__name__}: {error}")
            else:
                if scores := read_verdict(self.mode, reply, count):
                    return [Verdict(score, Status.SCORED) for score in scores]
                return [
                    Verdict(None, Status.UNSCORABLE, f"cannot read the reply {str(reply)[-80:]!r}")
                ] * count
        return [failure] * count


def _average(verdicts: list[Verdict]) -> Verdict:
    if verdicts == [TOO_LONG]:
        return TOO_LONG
    if scores := [verdict.reward for verdict in verdicts if verdict.reward is not None]:
        return Verdict(statistics.fmean(scores), Status.SCORED)
    return verdicts[0] if verdicts else Verdict(None, Status.UNSCORABLE, "nothing to compare it with")
