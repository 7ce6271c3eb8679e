"""APRIL: active partial rollouts."""

import math

from gfcr_jax.core import Context, Metrics, Needs, Pool, Spec, Transform, recorded
from gfcr_jax.errors import require


@recorded
def april(oversample: float = 2.0, *, refresh_kv: bool = False, max_age: int | None = None) -> Transform:
    """Launches more groups than the batch needs, and stops decoding as soon as it is full.

    Unfinished and surplus groups stay in the pool as the next step's head start. Each token keeps its
    behaviour log-prob and policy version, from which the learner corrects for staleness.

    Args:
        oversample: Groups in flight, as a multiple of the batch.
        refresh_kv: Free the KV during the update, and rebuild it by prefill under the new weights.
            By default a paused rollout keeps its slot and resumes at no cost.
        max_age: Abandon groups still unfinished after this many steps. There is no limit by default,
            because a limit biases training towards short rollouts.

    >>> april(oversample=1.5).name
    'april'
    """
    require(oversample >= 1, f"generate.april: oversample must be at least 1, not {oversample}.")
    require(max_age is None or max_age >= 0, f"generate.april: max_age must be 0 or more, not {max_age}.")

    def needs(spec: Spec) -> Needs:
        launch = math.ceil(oversample * spec.batch_groups)
        return Needs(launch=launch, carry_over=True, keep_kv=not refresh_kv)

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        if max_age is not None:
            pool = pool.abandon(pool.running & (pool.age > max_age))
        return state, context.decode(pool, until_groups=context.spec.batch_groups - pool.ready.sum()), {}

    return Transform(name="april", phase="generate", needs=needs, apply=apply)
