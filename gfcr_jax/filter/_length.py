"""Length-aware rewards, from ShorterBetter, GFPO and Train Long, Think Short."""

import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Transform, group_mean, recorded
from gfcr_jax.errors import require, require_shares


@recorded
def shortest_correct(*, scale: float = 2.0, per_token: float = 0.001) -> Transform:
    """Penalises each rollout by how far its length is from the group's best length.

    The best length is that of the shortest correct rollout, or the group's mean if none is correct.

        reward = scale x reward - per_token x |length - best length|

    Paper: "ShorterBetter: Guiding Reasoning Models to Find Optimal Inference Length for Efficient Reasoning",
    https://arxiv.org/abs/2504.21370

    Args:
        scale: Multiplies the reward so far.
        per_token: The penalty for each token more, or fewer, than the best length.

    The best length is 2, because the shortest rollout is wrong:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> shortest = gfcr.filter.shortest_correct(per_token=0.1)
    >>> batch, _ = ScriptedRun(shortest, outcomes=[[1, 1, 0]], lengths=[[2, 5, 1]]).step()
    >>> by_prompt(batch, batch.reward)
    {0: [2.0, 1.7, -0.1]}
    """
    require(
        scale > 0 and per_token >= 0,
        f"filter.shortest_correct: scale ({scale}) must be above 0, and per_token ({per_token}) 0 or more.",
    )

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members = pool.finished[:, None] & pool.valid
        shortest = jnp.where(members & pool.correct, pool.length, jnp.inf).min(axis=1)
        best = jnp.where(shortest < jnp.inf, shortest, group_mean(pool.length, members))
        distance = jnp.abs(pool.length - best[:, None])
        reward = jnp.where(members, scale * pool.reward - per_token * distance, pool.reward)
        return state, pool.replace(reward=reward), {"distance": Mean.of(distance, where=members)}

    return Transform(name="shortest_correct", phase="score", apply=apply)


@recorded
def length_discount(share: float = 0.5) -> Transform:
    """Lowers a correct rollout's reward in proportion to its length.

    Wrong rollouts are left alone, so giving up early earns nothing.

        reward = reward - share x |reward| x length / budget

    Paper: This library's own design, after "Sample More to Think Less: Group Filtered Policy Optimization for
    Concise Reasoning", https://arxiv.org/abs/2508.09726

    Args:
        share: The share of the reward that is lost at the full budget.

    The budget is 8 tokens:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> run = ScriptedRun(gfcr.filter.length_discount(0.5), outcomes=[[1, 1, 0]], lengths=[[4, 8, 8]])
    >>> batch, _ = run.step()
    >>> by_prompt(batch, batch.reward)
    {0: [0.75, 0.5, 0.0]}
    """
    require_shares("filter.length_discount", share=share)

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members = pool.finished[:, None] & pool.valid & pool.correct
        discount = jnp.where(members, share * pool.length / jnp.maximum(pool.budget, 1), 0)
        reward = pool.reward - discount * jnp.abs(pool.reward)
        return state, pool.replace(reward=reward), {"mean": Mean.of(discount, where=members)}

    return Transform(name="length_discount", phase="score", apply=apply)


@recorded
def length_target(share: float = 0.5, *, weight: float = 0.1) -> Transform:
    """Adds a bonus that rises from 0 to `weight` at a target length, and falls to 0 at twice that length.

        target = share x budget
        reward = reward + weight x max(1 - |length / target - 1|, 0)

    Paper: "Train Long, Think Short: Curriculum Learning for Efficient Reasoning",
    https://arxiv.org/abs/2508.08940

    Args:
        share: The target as a share of the rollout's budget, so that it follows `control.scheduled_budget`.
        weight: The bonus at the target.

    The budget is 8 tokens, so the target is 4:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.filter.length_target(0.5), outcomes=1, lengths=[[2, 4, 6, 8]]).step()
    >>> by_prompt(batch, batch.reward)
    {0: [1.05, 1.1, 1.05, 1.0]}
    """
    require(0 < share <= 1, f"filter.length_target: share is of the token budget, in (0, 1], but is {share}.")

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members = pool.finished[:, None] & pool.valid
        target = share * jnp.maximum(pool.budget, 1)
        closeness = jnp.maximum(1 - jnp.abs(pool.length / target - 1), 0)
        reward = jnp.where(members, pool.reward + weight * closeness, pool.reward)
        return state, pool.replace(reward=reward), {"closeness": Mean.of(closeness, where=members)}

    return Transform(name="length_target", phase="score", apply=apply)
