"""Advantages for whole rollouts: GRPO, Dr. GRPO, RLOO, plain imitation, and one contrasting pair."""

from typing import Literal

import jax
import jax.numpy as jnp

from gfcr_jax.core import (
    Context,
    Metrics,
    Pool,
    Spec,
    Transform,
    group_mean,
    is_flat,
    lead_of_best,
    recorded,
    standardise,
    top_members,
)
from gfcr_jax.errors import require


@recorded
def group_advantage(
    estimator: Literal["grpo", "dr_grpo", "rloo"] = "grpo",
    *,
    epsilon: float = 1e-6,
    ddof: int = 1,
    split_replayed: bool = False,
) -> Transform:
    """Adds to every token's advantage its rollout's reward r, relative to the group's valid members.

        grpo      (r - mean) / (std + epsilon)
        dr_grpo   r - mean
        rloo      r - the mean of the others

    Invalid members, flat groups and groups of one get exactly 0.

    Paper: "DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models",
    https://arxiv.org/abs/2402.03300
    Paper: "Understanding R1-Zero-Like Training: A Critical Perspective", https://arxiv.org/abs/2503.20783
    Paper: "Back to Basics: Revisiting REINFORCE Style Optimization for Learning from Human Feedback in LLMs",
    https://arxiv.org/abs/2402.14740

    Args:
        estimator: Which of the three formulas to use. Their papers are listed in the same order.
        epsilon: Added to the standard deviation, for "grpo".
        ddof: 1 for the sample standard deviation, 0 for the population's.
        split_replayed: Treat a group's fresh and replayed members as two groups.

    These rewards have a mean of 0.25 and a standard deviation of 0.5:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.filter.group_advantage(), outcomes=[[1, 0, 0, 0]]).step()
    >>> by_prompt(batch, batch.advantage)
    {0: [1.5, -0.5, -0.5, -0.5]}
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

    return Transform(name="group_advantage", phase="advantage", init=_require_groups, apply=apply)


@recorded
def imitate_correct() -> Transform:
    """Gives correct rollouts an advantage of 1, and takes the others out of the loss.

    With one minibatch, a clipped objective then has the gradient of cross-entropy on the correct ones.

    Paper: "STaR: Bootstrapping Reasoning With Reasoning", https://arxiv.org/abs/2203.14465

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.filter.imitate_correct(), outcomes=[[1, 0, 1]]).step()
    >>> by_prompt(batch, batch.advantage), by_prompt(batch, batch.weight)
    ({0: [1.0, 0.0, 1.0]}, {0: [1.0, 0.0, 1.0]})
    """

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        weight = jnp.where(pool.finished[:, None] & ~pool.correct, 0, pool.weight)
        return state, pool.add_advantage(1.0 * pool.correct[..., None]).replace(weight=weight), {}

    return Transform(name="imitate_correct", phase="advantage", apply=apply)


@recorded
def best_and_worst(penalty: float = 0.5) -> Transform:
    """Trains on two members of each group: up with the best reward, and down with the worst.

        advantage of the best = (best - mean) / (best - worst)
        advantage of the worst = -penalty x that

    With right and wrong answers that is one less the success rate, so a rare success counts the most. The
    other members leave the loss. Of equal rewards, the rollout that the policy found likeliest is taken: that
    success is the least likely to be luck, and that mistake is the one that it makes most often.

    Paper: This library's own design, after "Not All Rollouts are Useful: Down-Sampling Rollouts in LLM
    Reinforcement Learning", https://arxiv.org/abs/2504.13818

    Args:
        penalty: At 1 the pair's advantages cancel. At 0 it only imitates, and so learns lucky answers too.

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.filter.best_and_worst(), outcomes=[[0, 0, 1, 0]]).step()
    >>> by_prompt(batch, batch.advantage), by_prompt(batch, batch.weight)
    ({0: [-0.38, 0.0, 0.75, 0.0]}, {0: [1.0, 0.0, 1.0, 0.0]})
    """
    require(penalty >= 0, f"filter.best_and_worst: penalty must be 0 or more, not {penalty}.")

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        likelihood = pool.behaviour_logprobs.sum(axis=-1, where=pool.written)

        def likeliest_top(reward: jax.Array) -> jax.Array:
            top = reward.max(axis=1, keepdims=True, where=pool.valid, initial=-jnp.inf)
            return top_members(likelihood, pool.valid & (reward == top), 1)

        best, worst = likeliest_top(pool.reward), likeliest_top(-pool.reward)
        advantage = lead_of_best(pool.reward, pool.valid)[:, None] * (1.0 * best - penalty * worst)
        weight = jnp.where(pool.finished[:, None] & ~(best | worst), 0, pool.weight)
        return state, pool.add_advantage(advantage[..., None]).replace(weight=weight), {}

    return Transform(name="best_and_worst", phase="advantage", init=_require_groups, apply=apply)


def _require_groups(spec: Spec) -> tuple:
    require(
        spec.members > 1,
        "batch.group_size is 1, and a rollout alone in its group has no advantage. Use 2 or more.",
    )
    return ()
