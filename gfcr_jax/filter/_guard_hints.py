"""A guard for methods that train on answers which the model gave with a hint."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Transform, group_mean, pushed, recorded
from gfcr_jax.errors import require_shares

_RECENT_GROUPS = 128


@recorded
def guard_hints(least_success: float = 0.3) -> Transform:
    """Takes rollouts that had help out of the loss, while the help seldom makes them correct.

    A model that cannot read a hint is right only by luck, and imitating that unlearns what it knew. It does
    nothing for a model that uses a hint which gives the answer away.

    Paper: This library's own design.

    Args:
        least_success: The share of helped rollouts that must be correct, over the last 128 groups with any.

    One retry in four is correct, so it is not trained on:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> parts = gfcr.replay.retry_with_hint(retries=4), gfcr.filter.guard_hints()
    >>> batch, _ = ScriptedRun(*parts, outcomes=[[0, 0, 1, 0, 0, 0]], group_size=2).step()
    >>> by_prompt(batch, batch.weight)
    {0: [1.0, 1.0, 0.0, 0.0, 0.0, 0.0]}
    """
    require_shares("filter.guard_hints", least_success=least_success)

    def apply(recent: jax.Array, pool: Pool, context: Context) -> tuple[jax.Array, Pool, Metrics]:
        helped = pool.finished[:, None] & pool.fresh & pool.assisted
        recent = pushed(recent, group_mean(pool.correct, helped), helped.any(axis=1))
        success = jnp.nanmean(recent)
        refused = helped & (success < least_success)
        metrics = {
            "success": Mean.of(success, where=jnp.isfinite(success)),
            "acting": Mean.of(success < least_success),
        }
        pool = pool.replace(valid=pool.valid & ~refused, weight=jnp.where(refused, 0, pool.weight))
        return recent, pool, metrics

    return Transform(
        name="guard_hints", phase="drop", init=lambda spec: jnp.full(_RECENT_GROUPS, jnp.nan), apply=apply
    )
