"""Synchronous generation: every rollout of a round runs to its end."""

import math

from gfcr_jax.core import Context, Metrics, Needs, Pool, Spec, Transform, recorded
from gfcr_jax.errors import require


@recorded
def sync(oversample: float = 1.0) -> Transform:
    """Decodes whole groups under one policy, so that every trained token is on-policy.

    When a filter leaves the batch short, another round follows. Groups beyond the batch are dropped at the
    step's end, and counted in `groups/dropped/surplus`.

        groups launched in a round = ceil(oversample x batch.groups)

    Paper: "DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models",
    https://arxiv.org/abs/2402.03300

    Args:
        oversample: Groups launched in a round, as a multiple of the batch.

    Two groups are launched for a batch of one, so one is surplus:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> run = ScriptedRun(gfcr.generate.sync(oversample=2), outcomes=[[1, 0], [1, 0]], groups=1)
    >>> _, metrics = run.step()
    >>> metrics["groups/trained"], metrics["groups/dropped/surplus"]
    (1, 1)
    """
    require(oversample >= 1, f"generate.sync: oversample must be at least 1, not {oversample}.")

    def needs(spec: Spec) -> Needs:
        launch = math.ceil(oversample * spec.batch_groups)
        return Needs(launch=launch, rows=launch + spec.batch_groups - 1)

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        return state, context.decode(pool), {}

    return Transform(name="sync", phase="generate", needs=needs, apply=apply)
