"""Early exit: stop a rollout mid-way, and give its slot to another.

Each decides where an answer ends, and so what is scored. Evaluation therefore runs them too.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax.core import Context, Metrics, Needs, Origin, Pool, Rollout, Spec, Status, Transform, recorded
from gfcr_jax.errors import UserError, require
from gfcr_jax.reasoning import CLOSING, after_thinking, without_unfinished_thinking
from gfcr_jax.rewards import Scorer

_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})+\}"
_FINISHED_ANSWER = rf"\\boxed{_BRACES}|</answer>|(?:^|\n)(?:####|(?i:(?:final )?answer):) *-?\d[\d,./]* *\n"


@recorded
def stop_repetition(span: int = 128, *, max_period: int = 32, every: int = 64) -> Transform:
    """Truncates a rollout whose last `span` tokens repeat one piece of at most `max_period` tokens.

        stop if, for some period p <= max_period, token[t] = token[t - p] throughout the last span tokens

    Paper: This library's own design.

    Args:
        span: Tokens that the repetition must cover.
        max_period: The longest repeated piece to look for.
        every: Forward passes between checks.

    Scripted rollouts repeat one token, so the one that would run to 8 is stopped at 4:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> stop = gfcr.control.stop_repetition(span=4, max_period=2, every=2)
    >>> batch, _ = ScriptedRun(stop, outcomes=1, lengths=[[3, 8]]).step()
    >>> by_prompt(batch, batch.length)
    {0: [3, 4]}
    """
    require(
        1 <= max_period <= span / 2,
        f"control.stop_repetition: max_period ({max_period}) must be from 1 to half of span ({span}).",
    )

    def repeats(pool: Pool, due: jax.Array, context: Context) -> tuple[jax.Array, Pool]:
        places = pool.length[..., None] - span + jnp.arange(span)
        tail = jnp.take_along_axis(pool.tokens, places, axis=-1, mode="clip")
        period_ago = jnp.arange(span) - jnp.arange(1, max_period + 1)[:, None]  # [periods, span]
        repeated = (tail[..., period_ago] == tail[..., None, :]) | (period_ago < 0)
        periodic = repeated.all(axis=-1).any(axis=-1)
        return periodic & (pool.length >= span), pool

    return _early_exit("stop_repetition", repeats, Status.TRUNCATED, every, span)


@recorded
def stop_at_answer(pattern: str = _FINISHED_ANSWER, *, every: int = 64) -> Transform:
    """Ends a rollout whose text holds a finished answer. Such a rollout has no EOS, so none is trained.

    A guess between `<think>` and `</think>` does not count as an answer.

    Paper: This library's own design.

    Args:
        pattern: A regular expression. The default finds a closed `\\boxed{...}`, `</answer>`, and a whole
            line such as `#### 42` or `Answer: 42`.
        every: Forward passes between checks.

    The first rollout stops once it reads "1 1". The second, "2 2 2 2 2", runs to its end:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> run = ScriptedRun(gfcr.control.stop_at_answer("1 1", every=1), outcomes=[[1, 0]], lengths=5)
    >>> batch, _ = run.step()
    >>> by_prompt(batch, batch.length)
    {0: [2, 5]}
    """
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"control.stop_at_answer: {pattern!r} is no regular expression ({error}).") from None

    def has_answer(completion: str) -> bool:
        text, answer = without_unfinished_thinking(completion), after_thinking(completion)
        if compiled.search(answer):
            return True
        # The pattern may include `</think>`, so a match also counts if it reaches the end of that tag.
        answer_start = len(text) - len(answer)
        return CLOSING in text and any(match.end() >= answer_start for match in compiled.finditer(text))

    def answered(context: Context, rollouts: list[Rollout], step: np.ndarray) -> list[bool]:
        return list(map(has_answer, context.host.completions(rollouts)))

    return _early_exit("stop_at_answer", _on_host(answered), Status.STOPPED, every)


@recorded
def stop_when(checker: Callable[..., Any], *, every: int = 64) -> Transform:
    """Ends the rollouts for which a function of yours is true. They are then scored as they stand.

    Evaluation stops in the same way, unless the checker names a column of the data. Such a checker might read
    the gold answer, which would inflate the accuracy. To override this, use
    `dataclasses.replace(stop_when(f), in_evaluation=...)`.

    Paper: This library's own design.

    Args:
        checker: It is called like a reward function, on the completions so far.
        every: Forward passes between checks.

    The second rollout holds a "2" from its first token, and is stopped at the first check:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> def went_wrong(completions, **columns):
    ...     return ["2" in text for text in completions]
    >>> run = ScriptedRun(gfcr.control.stop_when(went_wrong, every=2), outcomes=[[1, 0]], lengths=5)
    >>> batch, _ = run.step()
    >>> by_prompt(batch, batch.length)
    {0: [5, 2]}
    """
    require(
        callable(checker), f"control.stop_when takes a function f(completions, **columns), not {checker!r}."
    )
    scorer = Scorer(checker)

    def verdicts(context: Context, rollouts: list[Rollout], step: np.ndarray) -> np.ndarray:
        return scorer.rollouts(context.host, rollouts, int(step), context.spec.steps).values[:, 0] > 0

    transform = _early_exit("stop_when", _on_host(verdicts), Status.STOPPED, every)
    return dataclasses.replace(
        transform,
        check=lambda host: scorer.check(host.data.column_names, ()),
        in_evaluation=not scorer.names_columns,
    )


_Test = Callable[[Pool, jax.Array, Context], tuple[jax.Array, Pool]]


def _on_host(function: Callable[[Context, list[Rollout], np.ndarray], Any]) -> _Test:
    def test(pool: Pool, due: jax.Array, context: Context) -> tuple[jax.Array, Pool]:
        on_host = functools.partial(function, context)
        verdicts, pool = context.host.for_rollouts(on_host, jnp.int32(0), pool, due, context.step)
        return verdicts > 0, pool

    return test


class Checked(struct.PyTreeNode):
    id: jax.Array  # [R, G] the rollout in each place at the last check
    length: jax.Array  # [R, G] its length then


def _early_exit(name: str, test: _Test, status: int, every: int, shortest: int = 0) -> Transform:
    require(every >= 1, f"control.{name}: every must be at least 1, not {every}.")

    def init(spec: Spec) -> Checked:
        require(
            max(every, shortest) < spec.max_new_tokens,
            f"control.{name} could stop nothing before token {max(every, shortest)}, and the limit "
            f"is {spec.max_new_tokens}. Lower its `every`{' and `span`' if shortest else ''}.",
        )
        return Checked(*(jnp.zeros((spec.rows, spec.members), dtype) for dtype in (jnp.uint32, jnp.int32)))

    def apply(state: Checked, pool: Pool, context: Context) -> tuple[Checked, Pool, Metrics]:
        # A rollout is checked only if it has grown since its last check, and ends in a sampled token.
        checked = jnp.where(state.id == pool.id, state.length, 0)
        last = jnp.take_along_axis(pool.origin, pool.length[..., None] - 1, axis=-1, mode="clip")[..., 0]
        due = pool.running[:, None] & (pool.status == Status.RUNNING) & (last == Origin.SAMPLED)
        due &= pool.length > checked
        stops, pool = test(pool, due, context)
        stops &= due
        state = Checked(pool.id, jnp.where(due & ~pool.failed, pool.length, checked))
        return state, pool.replace(status=jnp.where(stops, status, pool.status)), {"rollouts": stops.sum()}

    return Transform(
        name=name,
        phase="generate",
        in_evaluation=True,
        needs=lambda spec: Needs(pause_every=every),
        init=init,
        apply=apply,
    )
