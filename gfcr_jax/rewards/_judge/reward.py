"""The judge reward: another model grades the completions."""

import dataclasses
import inspect
import itertools
import logging
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from gfcr_jax.errors import UserError
from gfcr_jax.reasoning import without_unfinished_thinking
from gfcr_jax.rewards._function import describe
from gfcr_jax.rewards._judge.endpoint import Endpoint, EndpointError
from gfcr_jax.rewards._judge.secrets import Secrets
from gfcr_jax.rewards._judge.text import MODES, question, read_verdict
from gfcr_jax.rewards._reward import TOO_LONG, Grade, Reward, Submissions, Verdict, is_too_long
from gfcr_jax.sandbox import Clock, TimedCall, TimeLimitError, map_in_threads, require_limits

_log = logging.getLogger("gfcr_jax")
_FIRST_RETRY_SECONDS = 0.5
_RATE_LIMIT_FACTOR = 10  # Rate limits are counted by the minute, so a quick retry would be wasted.
_MAX_BACKOFF_SECONDS = 60.0
_MAX_RETRY_AFTER_SECONDS = 600.0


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
            question's text to the judge's reply. A login in the address is sent as basic authentication.
        mode: "pointwise" grades each completion alone. "pairwise" compares every two completions of a
            prompt, in both orders. "listwise" ranks all of a prompt's completions in one question.
        criteria: What the judge should look for.
        model: The model's name at the endpoint.
        api_key: Sent to the endpoint as a bearer token. No key is read from the environment.
        timeout: Seconds to wait for one reply.
        retries: Further tries after an error or a timeout. A 400, 413, 415 or 422 is not retried.
            The server's `Retry-After` holds all of the batch's questions, for up to ten minutes. Without it,
            the wait starts at 0.5 s (5 s for a 429) and doubles up to a minute.
        concurrency: How many questions may be open at once.
    """
    require_limits("rewards.judge", timeout=timeout, concurrency=concurrency)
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
        # Not its repr, which may hold a key.
        raise UserError(
            f"The judge must be a function, or an endpoint's address as text, not {type(function).__name__}."
        )
    try:
        inspect.signature(function).bind("question")
    except ValueError:
        return  # No signature to read.
    except TypeError:
        raise UserError(
            f"The judge {describe(function)} must take one argument, the question's text, and return the "
            "reply. A function that computes rewards itself needs no rewards.judge around it."
        ) from None


class _Pause:
    """Holds back all of a batch's questions for as long as the server has asked."""

    def __init__(self) -> None:
        self._until = 0.0
        self.cancelled = threading.Event()

    def extend(self, seconds: float) -> None:
        self._until = max(self._until, time.monotonic() + min(seconds, _MAX_RETRY_AFTER_SECONDS))

    def wait(self, at_least: float) -> None:
        earliest = time.monotonic() + at_least
        while (left := max(earliest, self._until) - time.monotonic()) > 0:
            if self.cancelled.wait(left):
                return


@dataclasses.dataclass(eq=False, repr=False)
class _Judge(Reward):
    __name__ = "judge"
    ask: Callable[[str], Any]
    mode: str
    criteria: str
    timeout: float
    retries: int
    concurrency: int

    def grade(self, batch: Submissions) -> list[Verdict]:
        pause = _Pause()

        def consult(members: Sequence[int]) -> list[Verdict]:
            responses = [
                without_unfinished_thinking(batch.completions[member], batch.rows[member].get("prompt"))
                for member in members
            ]
            text = question(self.mode, self.criteria, batch.rows[members[0]], responses)
            return self._consult(text, len(members), pause)

        panels = self._panels(batch)
        received = [[TOO_LONG] if is_too_long(text) else [] for text in batch.completions]
        try:
            answers = map_in_threads(consult, panels, threads=self.concurrency)
        finally:
            pause.cancelled.set()  # After Ctrl-C, a waiting thread would keep the program from exiting.
        for members, verdicts in zip(panels, answers, strict=True):
            for member, verdict in zip(members, verdicts, strict=True):
                received[member].append(verdict)
        if failed := [verdicts[0].detail for verdicts in answers if verdicts[0].reward is None]:
            share = f"{len(failed)} of {len(panels)}"
            _log.warning("The judge gave no verdict on %s questions: %s", share, failed[0])
        return [_average(verdicts) for verdicts in received]

    def _panels(self, batch: Submissions) -> list[Sequence[int]]:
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

    def _consult(self, text: str, count: int, pause: _Pause) -> list[Verdict]:
        # A failure is the judge's fault, not the completion's, so it gives None where a verifier gives 0.
        failure, delay = Verdict(None, Grade.CRASH, "the batch was cancelled"), 0.0
        backoff = _FIRST_RETRY_SECONDS
        secrets = self.ask.secrets if isinstance(self.ask, Endpoint) else Secrets()
        for _ in range(self.retries + 1):
            pause.wait(min(delay, _MAX_BACKOFF_SECONDS))
            if pause.cancelled.is_set():
                break
            delay, backoff = backoff, 2 * backoff
            try:
                reply = TimedCall(Clock(self.timeout), self.ask, text).result()
            except UserError:
                pause.cancelled.set()  # The run stops, so the other questions must not wait to retry.
                raise
            except (TimeLimitError, TimeoutError):
                failure = Verdict(None, Grade.TIMEOUT, f"no reply within {self.timeout:g} s")
            except EndpointError as error:
                failure = Verdict(None, Grade.CRASH, str(error))
                if error.status in (400, 413, 415, 422):  # It objects to the question, as when too long.
                    break
                if error.retry_after is not None:
                    pause.extend(error.retry_after)
                elif error.status == 429:
                    delay *= _RATE_LIMIT_FACTOR
            except Exception as error:
                # The client inside a user's function may quote its own key.
                failure = Verdict(None, Grade.CRASH, secrets.hide(f"{type(error).__name__}: {error}"))
            else:
                if scores := read_verdict(self.mode, reply, count):
                    return [Verdict(score, Grade.SCORED) for score in scores]
                ending = secrets.hide(str(reply))[-80:]
                return [Verdict(None, Grade.UNSCORABLE, f"cannot read the reply {ending!r}")] * count
        return [failure] * count


def _average(verdicts: list[Verdict]) -> Verdict:
    if verdicts == [TOO_LONG]:
        return TOO_LONG
    if scores := [verdict.reward for verdict in verdicts if verdict.reward is not None]:
        return Verdict(statistics.fmean(scores), Grade.SCORED)
    return verdicts[0] if verdicts else Verdict(None, Grade.UNSCORABLE, "nothing to compare it with")
