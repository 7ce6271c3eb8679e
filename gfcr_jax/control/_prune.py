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

    A pruned rollout is never scored, so it is neither rewarded nor penalised. Training is therefore biased
    towards whatever `promise` ranks highly.

    Paper: This library's own design.

    Args:
        keep: Members of a group that may continue.
        promise: Maps the pool to `[R, G]` numbers, of which the highest continue. By default, the mean
            log-prob of the model's tokens so far.
        every: Forward passes between checks.

    At the first check, the two rollouts that start with the token 1 are kept:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> prune = gfcr.control.prune_branches(2, promise=lambda pool: pool.tokens[..., 0] == 1, every=2)
    >>> batch, _ = ScriptedRun(prune, outcomes=[[0, 1, 0, 1]], lengths=5).step()
    >>> by_prompt(batch, batch.length), by_prompt(batch, batch.weight)
    ({0: [2, 5, 2, 5]}, {0: [0.0, 1.0, 0.0, 1.0]})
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
