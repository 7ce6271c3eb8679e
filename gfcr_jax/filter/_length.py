"""Length-aware rewards, from ShorterBetter, GFPO and Train Long, Think Short."""

import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Transform, group_mean, recorded
from gfcr_jax.errors import require, require_shares


@recorded
def shortest_correct(*, scale: float = 2.0, per_token: float = 0.001) -> Transform:
    """Makes each reward `scale` x reward - `per_token` x the distance from the group's best length.

    The best length is that of the shortest correct rollout, or the group's mean if none is correct.

    >>> shortest_correct(per_token=0.002).phase
    'score'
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
    """Takes from a correct rollout's reward in proportion to its length, `share` of it at the full budget.

    Wrong rollouts are left alone, so giving up early earns nothing.

    >>> length_discount(0.2).phase
    'score'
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
    """Adds `weight` x a triangle that rises from 0 to 1 at a target length B, and falls to 0 at 2 B.

    Args:
        share: B as a share of the rollout's budget, so that it follows `control.scheduled_budget`.

    >>> length_target(weight=0.3).phase
    'score'
    """
    require(0 < share <= 1, f"filter.length_target: share is of the token budget, in (0, 1], but is {share}.")

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members = pool.finished[:, None] & pool.valid
        closeness = jnp.maximum(1 - jnp.abs(pool.length / (share * jnp.maximum(pool.budget, 1)) - 1), 0)
        reward = jnp.where(members, pool.reward + weight * closeness, pool.reward)
        return state, pool.replace(reward=reward), {"closeness": Mean.of(closeness, where=members)}

    return Transform(name="length_target", phase="score", apply=apply)
