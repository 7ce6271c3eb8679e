"""Overlong shaping and masking, from DAPO."""

import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Status, Transform, recorded
from gfcr_jax.errors import require


@recorded
def overlong_penalty(buffer: float = 0.2, *, penalty: float = 1.0) -> Transform:
    """Lowers the reward linearly over the last part of a rollout's budget.

        reward = reward - penalty x clip(1 - (budget - length) / (buffer x budget), 0, 1)

    Paper: "DAPO: An Open-Source LLM Reinforcement Learning System at Scale", https://arxiv.org/abs/2503.14476

    Args:
        buffer: The share of the budget over which the penalty grows. DAPO's is 4,096 of 20,480 tokens.
        penalty: What a rollout loses when it uses its whole budget, or is cut short for repeating itself.

    The budget is 8 tokens, so the penalty grows over the last 4:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.filter.overlong_penalty(0.5), outcomes=1, lengths=[[4, 6, 8]]).step()
    >>> by_prompt(batch, batch.reward)
    {0: [1.0, 0.5, 0.0]}
    """
    require(
        0 < buffer <= 1,
        f"filter.overlong_penalty: buffer is a share of the token budget, in (0, 1], but is {buffer}.",
    )

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members = pool.finished[:, None] & pool.valid
        tokens_left = jnp.where(pool.status == Status.TRUNCATED, 0, pool.budget - pool.length)
        loss = penalty * jnp.clip(1 - tokens_left / (buffer * jnp.maximum(pool.budget, 1)), 0, 1)
        reward = jnp.where(members, pool.reward - loss, pool.reward)
        return state, pool.replace(reward=reward), {"mean": Mean.of(loss, where=members)}

    return Transform(name="overlong_penalty", phase="score", apply=apply)


@recorded
def mask_truncated() -> Transform:
    """Takes truncated rollouts out of the loss and its denominator. They still count in the baseline.

    Paper: "DAPO: An Open-Source LLM Reinforcement Learning System at Scale", https://arxiv.org/abs/2503.14476

    The second rollout needs 9 tokens, and the budget is 8:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.filter.mask_truncated(), outcomes=[[1, 0]], lengths=[[3, 9]]).step()
    >>> by_prompt(batch, batch.weight), by_prompt(batch, batch.advantage)
    ({0: [1.0, 0.0]}, {0: [0.71, -0.71]})
    """

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        masked = pool.finished[:, None] & (pool.status == Status.TRUNCATED)
        return state, pool.replace(weight=jnp.where(masked, 0, pool.weight)), {"rollouts": masked.sum()}

    return Transform(name="mask_truncated", phase="score", apply=apply)
