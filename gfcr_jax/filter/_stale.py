"""Keeps old mistakes out of the loss."""

import jax.numpy as jnp

from gfcr_jax.core import Context, Metrics, Pool, Transform, group_mean, recorded


@recorded
def mask_replayed_failures() -> Transform:
    """Takes out of the loss the replayed rollouts whose reward is below their group's mean.

    They stay in the baseline. An old success is still worth imitating, but pushing down a mistake that the
    policy may no longer make mostly adds noise.

    Paper: "Self-Imitation Learning", https://arxiv.org/abs/1806.05635

    Step 2 replays one group, and trains only on its correct rollout:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> parts = gfcr.replay.reuse_groups(0.5), gfcr.filter.mask_replayed_failures()
    >>> run = ScriptedRun(*parts, outcomes=[[1, 0], [1, 0]])
    >>> _, (batch, _) = run.step(), run.step()
    >>> batch.recalled.tolist(), batch.weight.tolist()
    ([True, False], [[1.0, 0.0], [1.0, 1.0]])
    """

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        is_below = pool.reward < group_mean(pool.reward, pool.valid)[:, None]
        masked = pool.finished[:, None] & (pool.reuses > 0) & is_below & (pool.weight != 0)
        return state, pool.replace(weight=jnp.where(masked, 0, pool.weight)), {"rollouts": masked.sum()}

    return Transform(name="mask_replayed_failures", phase="drop", apply=apply)
