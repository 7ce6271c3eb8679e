"""Choosing what to train on: members (GFPO, Reinforce-Ada) and groups (StarPO-S)."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from gfcr_jax.core import (
    Context,
    Mean,
    Metrics,
    Pool,
    Transform,
    group_mean,
    group_std,
    is_flat,
    pushed,
    recorded,
    top_members,
)
from gfcr_jax.errors import require

_RECENT_GROUPS = 256


@recorded
def keep_concise(
    share: float | Sequence[float] = 0.5,
    *,
    by: Literal["reward_per_token", "length"] = "reward_per_token",
    whole_if_flat: bool = False,
) -> Transform:
    """Gives an advantage only to the most concise members of each group, relative to each other.

    The others leave the baseline, but stay in the loss's denominator.

        members kept = max(round(share x members), 2)

    Paper: "Sample More to Think Less: Group Filtered Policy Optimization for Concise Reasoning",
    https://arxiv.org/abs/2508.09726

    Args:
        share: The share of a group to keep. Several shares make it depend on difficulty: the last 256
            groups' mean rewards are cut into equal quantiles, and the first share is for the hardest.
            GFPO's adaptive variant is `(0.5, 0.5, 0.375, 0.25)`.
        by: Keep the highest reward per token, or the shortest.
        whole_if_flat: Keep the whole group if the chosen members' rewards are all equal, which the paper does
            not. Otherwise, where right answers tie, a short cut is rewarded when it is lucky, and never
            penalised when it is not.

    The two shortest are compared with each other, and the rest get nothing:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> concise = gfcr.filter.keep_concise(0.5, by="length")
    >>> batch, _ = ScriptedRun(concise, outcomes=[[1, 0, 1, 0]], lengths=[[2, 3, 4, 5]]).step()
    >>> by_prompt(batch, batch.advantage)
    {0: [0.71, -0.71, 0.0, 0.0]}
    """
    shares = list(share) if isinstance(share, Sequence) else [share]
    require(
        shares and all(0 < each <= 1 for each in shares),
        f"filter.keep_concise: a share must be in (0, 1], not {share}.",
    )
    require(
        by in ("reward_per_token", "length"),
        f"filter.keep_concise: by is {by!r}. Use 'reward_per_token' or 'length'.",
    )

    def apply(recent: jax.Array, pool: Pool, context: Context) -> tuple[jax.Array, Pool, Metrics]:
        members = pool.finished[:, None] & pool.valid
        mean = group_mean(pool.reward, members)
        quantile = (recent < mean[:, None]).sum(axis=1) / jnp.maximum(jnp.isfinite(recent).sum(), 1)
        own_share = jnp.array(shares).at[(quantile * len(shares)).astype(jnp.int32)].get(mode="clip")
        merit = -pool.length if by == "length" else pool.reward / jnp.maximum(pool.length, 1)
        kept = top_members(merit, members, jnp.maximum(jnp.round(own_share * members.sum(axis=1)), 2))
        if whole_if_flat:
            kept |= members & is_flat(pool.reward, kept)[:, None]
        recent = pushed(recent, mean, pool.finished)
        metrics = {"kept_length": Mean.of(pool.length, where=kept), "rejected": (members & ~kept).sum()}
        return recent, pool.replace(valid=pool.valid & (kept | ~members)), metrics

    return Transform(
        name="keep_concise", phase="drop", init=lambda spec: jnp.full(_RECENT_GROUPS, jnp.nan), apply=apply
    )


@recorded
def keep_balanced(count: int = 4) -> Transform:
    """Trains on `count` members of each group, split as evenly as possible between correct and wrong.

    The earliest of each kind are kept. The others leave the loss, but stay in the baseline.

    Paper: "Reinforce-Ada: An Adaptive Sampling Framework for Reinforce-Style LLM Training",
    https://arxiv.org/abs/2510.04996

    Args:
        count: Members to train on.

    One wrong and one correct rollout are trained, with advantages from all four:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.filter.keep_balanced(2), outcomes=[[0, 0, 0, 1]]).step()
    >>> by_prompt(batch, batch.weight), by_prompt(batch, batch.advantage)
    ({0: [1.0, 0.0, 0.0, 1.0]}, {0: [-0.5, -0.5, -0.5, 1.5]})
    """
    require(count >= 1, f"filter.keep_balanced: count must be at least 1, not {count}.")

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members = pool.finished[:, None] & pool.valid & (pool.weight != 0)
        right, wrong = members & pool.correct, members & ~pool.correct
        rank_in_kind = jnp.where(right, jnp.cumsum(right, axis=1), jnp.cumsum(wrong, axis=1))
        kept = top_members(-rank_in_kind, members, count)
        rejected = members & ~kept
        metrics = {"kept_correct": Mean.of(pool.correct, where=kept), "rejected": rejected.sum()}
        return state, pool.replace(weight=jnp.where(rejected, 0, pool.weight)), metrics

    return Transform(name="keep_balanced", phase="drop", apply=apply)


@recorded
def keep_varied(share: float = 0.25) -> Transform:
    """Of the groups that finish together, keeps those whose rewards have the largest standard deviation.

        groups kept = max(floor(share x groups finished), 1)

    Paper: "RAGEN: Understanding Self-Evolution in LLM Agents via Multi-Turn Reinforcement Learning",
    https://arxiv.org/abs/2504.20073

    Args:
        share: The share to keep. Give the generator `oversample=1 / share`, so that one round fills the
            batch.

    Prompt 1's standard deviation of 0.58 beats prompt 0's of 0.5:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> parts = gfcr.generate.sync(oversample=2), gfcr.filter.keep_varied(0.5)
    >>> batch, _ = ScriptedRun(*parts, outcomes=[[1, 0, 0, 0], [1, 1, 0, 0]], groups=1).step()
    >>> by_prompt(batch, batch.reward)
    {1: [1.0, 1.0, 0.0, 0.0]}
    """
    require(0 < share <= 1, f"filter.keep_varied: share must be in (0, 1], not {share}.")

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        spread = group_std(pool.reward, pool.valid)
        count = jnp.floor(share * pool.finished.sum() + 1e-4)  # so that rounding cannot make 3 into 2.9999
        kept = top_members(spread, pool.finished, jnp.maximum(count, 1))
        metrics = {
            "kept_std": Mean.of(spread, where=kept),
            "dropped_std": Mean.of(spread, where=pool.finished & ~kept),
        }
        return state, pool.drop(~kept), metrics

    return Transform(name="keep_varied", phase="drop", apply=apply)
