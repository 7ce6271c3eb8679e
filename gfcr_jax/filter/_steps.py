"""Step-level rewards, and the per-token advantages of process supervision."""

import bisect
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import Context, Host, Mean, Metrics, Pool, Rollout, Spec, Transform, recorded, standardise
from gfcr_jax.errors import UserError, require
from gfcr_jax.rewards import FunctionReward

_REWARD, _SCORED = "step_reward", "steps_scored"


@recorded
def step_rewards(
    checker: Callable[..., Any], *, separator: str = "\n\n", end: str | None = "</think>"
) -> Transform:
    """Cuts each rollout's reasoning into steps, and has a function of yours score them.

    The result is `pool.columns["step_reward"]`, `[R, G, T]`: a step's reward at its last token, and NaN
    elsewhere. Steps are cut between tokens, so nothing is tokenised again.

    Paper: "DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models",
    https://arxiv.org/abs/2402.03300

    Args:
        checker: Called like a reward function, with one more argument: `steps`, a list of texts for each
            completion. It returns a list for each, with a number or None for each step.
        separator: A regular expression that ends a step. The empty one makes each token a step.
        end: The text that ends the reasoning, if it occurs. What follows is in no step.

    The completion "1 1 1 1 1" is cut into "1 1", "1 1" and "1":

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> def count_words(steps, **columns):
    ...     return [[len(step.split()) for step in each] for each in steps]
    >>> run = ScriptedRun(gfcr.filter.step_rewards(count_words, separator="1 1"), outcomes=[[1]], lengths=5)
    >>> batch, _ = run.step()
    >>> batch.columns["step_reward"][0, 0, :5].tolist()
    [nan, 2.0, nan, 2.0, 1.0]
    """
    require(
        callable(checker),
        f"filter.step_rewards needs a function f(steps, **columns) that scores each step, not {checker!r}. "
        "For a recipe, set config.reasoning.step_reward.",
    )
    try:
        re.compile(separator)
    except re.error as error:
        raise UserError(f"filter.step_rewards: {separator!r} is no regular expression ({error}).") from None
    function = FunctionReward(checker)

    def score(host: Host, spec: Spec, rollouts: list[Rollout], step: np.ndarray) -> np.ndarray:
        ids = [each.tokens for each in rollouts]
        ends = [_step_ends(host.text.pieces(tokens), separator, end) for tokens in ids]
        steps = [
            host.tokenizer.decode([tokens[a:b] for a, b in itertools.pairwise([0, *cuts])])
            for tokens, cuts in zip(ids, ends, strict=True)
        ]
        graded, logged = function.grade_steps(host, rollouts, steps, int(step), spec.steps)
        for name, values in logged.items():
            host.log(f"step_rewards/logged/{name}", *values)
        rewards = np.full((len(rollouts), spec.max_new_tokens), np.nan, np.float32)
        for row, cuts, values in zip(rewards, ends, graded, strict=True):
            row[[cut - 1 for cut in cuts]] = values
        return rewards

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        due = pool.finished[:, None] & pool.valid & ~pool.columns[_SCORED]
        host, spec = context.host, context.spec
        values, pool = host.for_rollouts(
            functools.partial(score, host, spec), jnp.zeros(spec.max_new_tokens), pool, due, context.step
        )
        due &= ~pool.failed
        rewards = jnp.where(due[..., None], values, pool.columns[_REWARD])
        pool = pool.replace(columns=pool.columns | {_REWARD: rewards, _SCORED: pool.columns[_SCORED] | due})
        given = due[..., None] & jnp.isfinite(rewards)
        metrics = {"mean": Mean.of(rewards, where=given), "steps": Mean.of(given.sum(axis=-1), where=due)}
        return state, pool, metrics

    def columns(spec: Spec) -> dict[str, np.ndarray]:
        rewards = np.full((spec.members, spec.max_new_tokens), np.nan, np.float32)
        return {_REWARD: rewards, _SCORED: np.zeros(spec.members, bool)}

    return Transform(
        name="step_rewards",
        phase="score",
        columns=columns,
        apply=apply,
        check=lambda host: function.check_setup([*host.data.column_names, "steps"]),
    )


def _step_ends(pieces: list[str], separator: str, end: str | None) -> list[int]:
    """The number of tokens up to and including each step."""
    offsets, text = list(itertools.accumulate(map(len, pieces))), "".join(pieces)
    if end and end in text:
        text = "".join(pieces[: bisect.bisect_right(offsets, text.index(end))])
    ends = [match.end() for match in re.finditer(separator, text)] + [len(text)]
    cuts = sorted({bisect.bisect_left(offsets, offset) + 1 for offset in ends if offset})
    return [b for a, b in itertools.pairwise([0, *cuts]) if "".join(pieces[a:b]).strip()]


def scored_steps(pool: Pool, reader: str) -> tuple[jax.Array, jax.Array]:
    """The step rewards, and the mask of those that belong to the finished groups' valid members."""
    require(
        _REWARD in pool.columns,
        f"filter.{reader} reads step rewards. Add filter.step_rewards(checker) before it.",
    )
    rewards = pool.columns[_REWARD]
    return rewards, (pool.finished[:, None] & pool.valid)[..., None] & jnp.isfinite(rewards)


@recorded
def process_advantage(weight: float = 1.0) -> Transform:
    """Gives each token credit for its own step and all later ones, as `step_rewards` scored them.

        z = (step reward - mean) / std, over all the steps of the group
        a token's advantage += weight x the sum of z over the steps that end at or after it

    Paper: "DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models",
    https://arxiv.org/abs/2402.03300

    Args:
        weight: Scales this advantage against any others in the chain.

    Three steps of one token earn 0, 1 and 2, so z is -1, 0 and 1:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> def rising(steps, **columns):
    ...     return [[0, 1, 2] for each in steps]
    >>> parts = gfcr.filter.step_rewards(rising, separator=""), gfcr.filter.process_advantage()
    >>> batch, _ = ScriptedRun(*parts, outcomes=[[1]], lengths=3).step()
    >>> [round(value) for value in batch.advantage[0, 0, :3].tolist()]
    [0, 1, 1]
    """

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        rewards, given = scored_steps(pool, "process_advantage")
        scaled = standardise(rewards.reshape(len(rewards), -1), given.reshape(len(rewards), -1))
        advantage = weight * jax.lax.cumsum(scaled.reshape(rewards.shape), axis=2, reverse=True)
        return state, pool.add_advantage(advantage), {"magnitude": Mean.of(jnp.abs(advantage), where=given)}

    return Transform(name="process_advantage", phase="advantage", apply=apply)
