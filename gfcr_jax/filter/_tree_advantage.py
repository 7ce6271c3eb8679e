"""Segment advantages from the values of subtrees: TreeRPO and TreeRL."""

from typing import Literal

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Transform, group_mean, group_std, is_flat, recorded
from gfcr_jax.errors import require

_Carry = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]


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
            above = (counts * values).sum(axis=-1) / jnp.maximum(counts.sum(axis=-1), 1)
            return jnp.sqrt(leaves) * (2 * value - above), above
        mean = group_mean(values, siblings)
        spread = values.max(axis=-1, where=siblings, initial=-jnp.inf) - values.min(
            axis=-1, where=siblings, initial=jnp.inf
        )
        variance = group_std(values, siblings, ddof=0) ** 2
        divisor = (
            jnp.maximum(mean * (1 - mean), variance) if scale == "bernoulli" else group_std(values, siblings)
        )
        return jnp.where(spread > min_spread + 1e-6, (value - mean) / divisor, 0), mean

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members, positions = jnp.arange(pool.parent.shape[1]), jnp.arange(pool.tokens.shape[-1])
        leaf = pool.finished[:, None] & pool.valid
        value = jnp.where(leaf, pool.reward, 0)
        if estimator == "treerl":
            count = leaf.sum(axis=1, keepdims=True)
            centred = (value - group_mean(value, leaf)[:, None]) * count / jnp.maximum(count - 1, 1)
            value = jnp.where(leaf & ~is_flat(value, leaf)[:, None], centred, 0)

        def merge_deepest(carry: _Carry) -> _Carry:
            """Closes each group's last open branching point: one level of a walk to the root."""
            value, leaves, reach, end, advantage, closed_at = carry
            at = jnp.where(pool.forked_at < closed_at, pool.forked_at, -1).max(axis=1, keepdims=True)
            starts_here = pool.forked_at == at
            # A fork's parent goes on as one of the branches, and the members that start at 0 share the root.
            trunk = jnp.where(at == 0, -1, jnp.where(starts_here, pool.parent, members))
            here = starts_here | (
                (at > 0)
                & (starts_here[:, None, :] & (pool.parent[:, None, :] == members[:, None])).any(axis=-1)
            )
            siblings = (trunk[..., None] == trunk[:, None, :]) & (here & (leaves > 0))[:, None, :]
            gain, above = compare(value, leaves, siblings)
            segment = (
                (here & (leaves > 0))[..., None] & (positions >= at[..., None]) & (positions < end[..., None])
            )
            goes_on = here & ~starts_here
            leads_on = goes_on & (siblings & (reach > 0)[:, None, :]).any(axis=-1)
            return (
                jnp.where(goes_on, above, value),
                jnp.where(goes_on, (siblings * leaves[:, None, :]).sum(axis=-1), leaves),
                jnp.where(leads_on, jnp.maximum(reach, at), reach),
                jnp.where(here, at, end),
                jnp.where(segment, gain[..., None], advantage),
                jnp.maximum(at, 0),
            )

        unfinished = jnp.where(pool.finished, len(positions) + 1, 0)[:, None]
        # How many of each member's tokens lead to a leaf that is in the loss.
        reach = jnp.where(leaf & (pool.weight != 0), pool.length, 0)
        start = value, leaf.astype(jnp.int32), reach, pool.length, jnp.zeros_like(pool.advantage), unfinished
        _, _, reach, _, advantage, _ = jax.lax.while_loop(lambda carry: carry[-1].any(), merge_deepest, start)
        # A pruned, unscored or masked member still holds the segments that lead to its forks.
        trunks = (pool.weight == 0) & (reach > 0)
        advantage *= pool.written & ~(trunks[..., None] & (positions >= reach[..., None]))
        weight = jnp.where(trunks, pool.weight.max(axis=1, keepdims=True), pool.weight)
        metrics = {"leaves": Mean.of(leaf.sum(axis=1), where=pool.finished)}
        return state, pool.replace(advantage=pool.advantage + advantage, weight=weight), metrics

    return Transform(name="tree_advantage", phase="advantage", apply=apply)
