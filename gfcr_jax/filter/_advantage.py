"""Advantages for whole rollouts: GRPO, Dr. GRPO, RLOO, and plain imitation."""

from typing import Literal

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Metrics, Pool, Spec, Transform, group_mean, is_flat, recorded, standardise
from gfcr_jax.errors import require


@recorded
def group_advantage(
    estimator: Literal["grpo", "dr_grpo", "rloo"] = "grpo",
    *,
    epsilon: float = 1e-6,
    ddof: int = 1,
    split_replayed: bool = False,
) -> Transform:
    """Adds to every token's advantage its rollout's reward relative to the group's valid members.

        grpo      (r - mean) / (std + epsilon)
        dr_grpo   r - mean
        rloo      r - the mean of the others

    Invalid members, flat groups and groups of one get exactly 0.

    Args:
        ddof: 1 for the sample standard deviation, 0 for the population's.
        split_replayed: Treat a group's fresh and replayed members as two groups.

    >>> group_advantage("rloo").phase
    'advantage'
    """
    require(
        estimator in ("grpo", "dr_grpo", "rloo"),
        f"filter.group_advantage: unknown estimator {estimator!r}. Use 'grpo', 'dr_grpo' or 'rloo'.",
    )

    def relative(reward: jax.Array, members: jax.Array) -> jax.Array:
        if estimator == "grpo":
            return standardise(reward, members, ddof=ddof, epsilon=epsilon)
        advantage = reward - group_mean(reward, members)[:, None]
        if estimator == "rloo":
            size = members.sum(axis=1, keepdims=True)
            advantage *= size / jnp.maximum(size - 1, 1)
        return jnp.where(members & ~is_flat(reward, members)[:, None], advantage, 0)

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        sets = (pool.valid & pool.fresh, pool.valid & ~pool.fresh) if split_replayed else (pool.valid,)
        advantage = jnp.stack([relative(pool.reward, members) for members in sets]).sum(axis=0)
        return state, pool.add_advantage(advantage[..., None]), {}

    def init(spec: Spec) -> tuple:
        require(
            spec.members > 1,
            "batch.group_size is 1, and a rollout alone in its group has no advantage. Use 2 or more.",
        )
        return ()

    return Transform(name="group_advantage", phase="advantage", init=init, apply=apply)


@recorded
def imitate_correct() -> Transform:
    """Gives correct rollouts an advantage of 1, and takes the others out of the loss.

    With one minibatch, a clipped objective then has the gradient of cross-entropy on the correct ones.

    >>> imitate_correct().phase
    'advantage'
    """

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        weight = jnp.where(pool.finished[:, None] & ~pool.correct, 0, pool.weight)
        return state, pool.add_advantage(1.0 * pool.correct[..., None]).replace(weight=weight), {}

    return Transform(name="imitate_correct", phase="advantage", apply=apply)
