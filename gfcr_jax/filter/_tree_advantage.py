"""Segment advantages from the values of subtrees: TreeRPO and TreeRL."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Transform, group_mean, group_std, is_flat, recorded
from gfcr_jax.errors import require


class _Walk(NamedTuple):
    """A walk from the leaves to the root. Each member is at the last of its segments with no advantage."""

    value: jax.Array  # [R, G] that segment's V
    leaves: jax.Array  # [R, G] the leaves below it
    reach: jax.Array  # [R, G] how many of the member's tokens lead to a leaf that is in the loss
    end: jax.Array  # [R, G] the position at which the segment ends
    advantage: jax.Array  # [R, G, T]
    done_from: jax.Array  # [R, 1] forks at or after this position are merged; 0 when the walk is over


@recorded
def tree_advantage(
    estimator: Literal["treerpo", "treerl"] = "treerpo",
    *,
    min_spread: float = 0.1,
    scale: Literal["bernoulli", "std"] = "bernoulli",
) -> Transform:
    """Gives each segment between two forks an advantage from the rewards of the leaves below it.

        treerpo   V = the mean V of the segment's children; a leaf's V is its reward
                  m = the mean V of the segment and its siblings
                  advantage = (V - m) / (m (1 - m)), or 0 if the siblings' V lie within `min_spread`

        treerl    V = the mean over the segment's n leaves of (reward - the mean of the other leaves)
                  advantage = sqrt(n) x (V + V - V(parent))

    A segment is trained once, in the member that sampled it. TreeRL trains it in each of its n leaves,
    divided by sqrt(n), and the factor sqrt(n) gives the same total. A group with no forks is a tree of one
    level.

    Paper: "TreeRPO: Tree Relative Policy Optimization", https://arxiv.org/abs/2506.05183
    Paper: "TreeRL: LLM Reinforcement Learning with On-Policy Tree Search", https://arxiv.org/abs/2506.11902

    Args:
        estimator: Which of the two formulas to use.
        min_spread: For treerpo, the range of the siblings' V at or below which they get no advantage.
        scale: For treerpo, the divisor. "bernoulli" is m (1 - m), but at least the siblings' variance, so
            that rewards may leave [0, 1]. "std" is their sample standard deviation.

    Members 2 and 3 fork from 0 and 1 after one token. The first tokens have V = 1 and V = 0.5, so they get
    +-0.25 / (0.75 x 0.25). Below member 1 the leaves differ, and get +-0.5 / (0.5 x 0.5):

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> parts = gfcr.generate.fork_every(1, depth=2), gfcr.filter.tree_advantage()
    >>> batch, _ = ScriptedRun(*parts, outcomes=[[1, 0, 1, 1]], lengths=2, group_size=2).step()
    >>> batch.advantage[0, :, :2].astype(float).round(2).tolist()
    [[1.33, 0.0], [-1.33, -2.0], [0.0, 0.0], [0.0, 2.0]]
    """
    require(
        estimator in ("treerpo", "treerl") and scale in ("bernoulli", "std"),
        f"filter.tree_advantage: estimator ({estimator!r}) must be 'treerpo' or 'treerl', and scale "
        f"({scale!r}) 'bernoulli' or 'std'.",
    )
    require(min_spread >= 0, f"filter.tree_advantage: min_spread must be 0 or more, not {min_spread}.")

    def compare(value: jax.Array, leaves: jax.Array, siblings: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each member's advantage among its `siblings[R, G, G]`, and their parent's value."""
        values = jnp.broadcast_to(value[:, None, :], siblings.shape)
        if estimator == "treerl":
            counts = siblings * leaves[:, None, :]
            parent_value = (counts * values).sum(axis=-1) / jnp.maximum(counts.sum(axis=-1), 1)
            return jnp.sqrt(leaves) * (2 * value - parent_value), parent_value
        mean = group_mean(values, siblings)
        highest = values.max(axis=-1, where=siblings, initial=-jnp.inf)
        lowest = values.min(axis=-1, where=siblings, initial=jnp.inf)
        variance = group_std(values, siblings, ddof=0) ** 2
        divisor = (
            jnp.maximum(mean * (1 - mean), variance) if scale == "bernoulli" else group_std(values, siblings)
        )
        return jnp.where(highest - lowest > min_spread + 1e-6, (value - mean) / divisor, 0), mean

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members, positions = jnp.arange(pool.parent.shape[1]), jnp.arange(pool.tokens.shape[-1])
        leaf = pool.finished[:, None] & pool.valid
        value = jnp.where(leaf, pool.reward, 0)
        if estimator == "treerl":
            count = leaf.sum(axis=1, keepdims=True)
            centred = (value - group_mean(value, leaf)[:, None]) * count / jnp.maximum(count - 1, 1)
            value = jnp.where(leaf & ~is_flat(value, leaf)[:, None], centred, 0)

        def merge_deepest(walk: _Walk) -> _Walk:
            """Gives advantages to the segments after each group's deepest remaining fork, and merges them."""
            at = jnp.where(pool.forked_at < walk.done_from, pool.forked_at, -1).max(axis=1, keepdims=True)
            starts_here = pool.forked_at == at
            # A fork's parent continues as one of the branches. The members that start at 0 share the root.
            is_parent = pool.parent[:, None, :] == members[:, None]  # [R, parent, child]
            here = starts_here | ((at > 0) & (starts_here[:, None, :] & is_parent).any(axis=-1))
            node = jnp.where(at == 0, -1, jnp.where(starts_here, pool.parent, members))
            branches = here & (walk.leaves > 0)
            siblings = (node[..., None] == node[:, None, :]) & branches[:, None, :]
            gain, parent_value = compare(walk.value, walk.leaves, siblings)
            segment = branches[..., None] & (positions >= at[..., None]) & (positions < walk.end[..., None])
            # From here to the root, each parent stands for all of its branches.
            parents = here & ~starts_here
            leads_to_loss = parents & (siblings & (walk.reach > 0)[:, None, :]).any(axis=-1)
            return _Walk(
                value=jnp.where(parents, parent_value, walk.value),
                leaves=jnp.where(parents, (siblings * walk.leaves[:, None, :]).sum(axis=-1), walk.leaves),
                reach=jnp.where(leads_to_loss, jnp.maximum(walk.reach, at), walk.reach),
                end=jnp.where(here, at, walk.end),
                advantage=jnp.where(segment, gain[..., None], walk.advantage),
                done_from=jnp.maximum(at, 0),
            )

        start = _Walk(
            value=value,
            leaves=leaf.astype(jnp.int32),
            reach=jnp.where(leaf & (pool.weight != 0), pool.length, 0),
            end=pool.length,
            advantage=jnp.zeros_like(pool.advantage),
            done_from=jnp.where(pool.finished, len(positions) + 1, 0)[:, None],
        )
        walk = jax.lax.while_loop(lambda walk: walk.done_from.any(), merge_deepest, start)
        # A pruned, unscored or masked member is still trained on the segments that lead to its forks.
        trunks = (pool.weight == 0) & (walk.reach > 0)
        past_last_fork = trunks[..., None] & (positions >= walk.reach[..., None])
        advantage = walk.advantage * (pool.written & ~past_last_fork)
        weight = jnp.where(trunks, pool.weight.max(axis=1, keepdims=True), pool.weight)
        metrics = {"leaves": Mean.of(leaf.sum(axis=1), where=pool.finished)}
        return state, pool.replace(advantage=pool.advantage + advantage, weight=weight), metrics

    return Transform(name="tree_advantage", phase="advantage", apply=apply)
