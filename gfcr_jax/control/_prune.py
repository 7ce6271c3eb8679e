"""Pruning: stop a group's weakest branches while they decode."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gfcr_jax.core import (
    Context,
    Metrics,
    Needs,
    Pool,
    Status,
    Transform,
    group_mean,
    is_written_or_shared,
    recorded,
    top_members,
)
from gfcr_jax.errors import require


def _mean_logprob(pool: Pool) -> jax.Array:
    return group_mean(pool.behaviour_logprobs, pool.token_mask & is_written_or_shared(pool.origin))


@recorded
def prune_branches(
    keep: int, *, promise: Callable[[Pool], jax.Array] = _mean_logprob, every: int = 64
) -> Transform:
    """Of a group's members that are decoding, stops all but the `keep` most promising.

    A pruned rollout is never scored, so it is neither rewarded nor punished. That favours what `promise`
    does.

    Args:
        promise: Maps the pool to `[R, G]` numbers. By default, the mean log-prob of the model's tokens so
            far.
        every: Forward passes between checks.

    >>> prune_branches(keep=16).phase
    'generate'
    """
    require(
        min(keep, every) >= 1,
        f"control.prune_branches: keep ({keep}) and every ({every}) must be at least 1.",
    )

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        decoding = pool.running[:, None] & (pool.status == Status.RUNNING) & pool.written.any(axis=-1)
        weak = decoding & ~top_members(promise(pool), decoding, keep)
        pool = pool.replace(status=jnp.where(weak, Status.TRUNCATED, pool.status), scored=pool.scored | weak)
        return state, pool, {"rollouts": weak.sum()}

    return Transform(
        name="prune_branches", phase="generate", needs=lambda spec: Needs(pause_every=every), apply=apply
    )
