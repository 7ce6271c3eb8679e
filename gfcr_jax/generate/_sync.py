"""Synchronous generation: every rollout of a round runs to its end."""

import math

from gfcr_jax.core import Context, Metrics, Needs, Pool, Spec, Transform, recorded
from gfcr_jax.errors import require


@recorded
def sync(oversample: float = 1.0) -> Transform:
    """Decodes whole groups under one policy, so that every trained token is on-policy.

    When a filter leaves the batch short, another round follows. Groups beyond the batch are dropped at
    the step's end and counted in `groups/dropped/surplus`.

    Args:
        oversample: Groups launched in a round, as a multiple of the batch.

    >>> sync().phase
    'generate'
    """
    require(oversample >= 1, f"generate.sync: oversample must be at least 1, not {oversample}.")

    def needs(spec: Spec) -> Needs:
        launch = math.ceil(oversample * spec.batch_groups)
        return Needs(launch=launch, rows=launch + spec.batch_groups - 1)

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        return state, context.decode(pool), {}

    return Transform(name="sync", phase="generate", needs=needs, apply=apply)
