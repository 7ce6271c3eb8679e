"""Dynamic sampling, from DAPO."""

import jax.numpy as jnp

from gfcr_jax.core import Context, Metrics, Pool, Transform, is_flat, recorded


@recorded
def drop_flat() -> Transform:
    """Drops groups whose members all have the same outcome, so that the step samples others instead.

    The outcome is the first reward function's raw value, since shaping makes nearly every group look
    varied. A group to which that function does not apply is judged by its total score.

    >>> drop_flat().phase
    'drop'
    """

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        known = pool.valid & jnp.isfinite(pool.outcome)
        total = jnp.where(pool.scored, pool.score, pool.reward)
        flat = jnp.where(known.any(axis=1), is_flat(pool.outcome, known), is_flat(total, pool.valid))
        return state, pool.drop(flat), {}

    return Transform(name="drop_flat", phase="drop", apply=apply)
