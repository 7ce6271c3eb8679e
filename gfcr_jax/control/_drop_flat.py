"""Dynamic sampling, from DAPO."""

import jax.numpy as jnp

from gfcr_jax.core import Context, Metrics, Pool, Transform, is_flat, recorded


@recorded
def drop_flat() -> Transform:
    """Drops groups whose members all have the same outcome, so that the step samples others instead.

    It compares outcomes, because shaping makes nearly every group's rewards differ. A group with no outcomes
    is judged by its total scores.

    Paper: "DAPO: An Open-Source LLM Reinforcement Learning System at Scale", https://arxiv.org/abs/2503.14476

    Only prompt 1 is neither all correct nor all wrong:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> batch, _ = ScriptedRun(gfcr.control.drop_flat(), outcomes=[[1, 1], [1, 0], [0, 0]], groups=1).step()
    >>> by_prompt(batch, batch.outcome)
    {1: [1.0, 0.0]}
    """

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        known = pool.valid & jnp.isfinite(pool.outcome)
        total = jnp.where(pool.scored, pool.score, pool.reward)
        flat = jnp.where(known.any(axis=1), is_flat(pool.outcome, known), is_flat(total, pool.valid))
        return state, pool.drop(flat), {}

    return Transform(name="drop_flat", phase="drop", apply=apply)
