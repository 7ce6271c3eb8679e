"""MMR1: draw part of each batch in proportion to the variance of each prompt's outcomes."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Transform, recorded
from gfcr_jax.errors import require_shares


@recorded
def draw_by_variance(share: float = 0.5) -> Transform:
    """Draws a share of the prompts from all of the data by their variance, and the rest in the data's order.

        P(prompt) is proportional to p (1 - p), for the success rate p of its latest group

    A prompt that has not run counts as p = 0.5. One whose latest group was all right or all wrong waits for
    its turn in the data. No prompt is in a batch twice, and if too few have any variance, the data's order
    fills the batch.

    Paper: "MMR1: Enhancing Multimodal Reasoning with Variance-Aware Sampling and Open Resources",
    https://arxiv.org/abs/2509.21268

    Args:
        share: The share of the admissions that are drawn by variance.

    Once all four have run, prompt 2 is in every batch of two, since only its outcomes vary:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> outcomes = [[1, 1], [0, 0], [1, 0], [1, 1]]
    >>> run = ScriptedRun(gfcr.control.draw_by_variance(), outcomes=outcomes, groups=2)
    >>> batches = [run.step()[0] for _ in range(8)]
    >>> [batch.prompt_id[batch.recalled].item() for batch in batches[4:]]
    [2, 2, 2, 2]
    """
    require_shares("control.draw_by_variance", share=share)

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        assert pool.candidates is not None
        rate = context.history.success_rate
        variance = rate * (1 - rate)
        # Gumbel noise makes the top few a weighted sample. No variance gives -inf, which is never recalled.
        priority = jnp.log(variance) + jax.random.gumbel(context.key, variance.shape)
        # Rounding at random keeps the share when a round admits an odd few, as it does under `april`.
        whole, fraction = jnp.divmod(share * pool.candidates.limit, 1)
        count = whole.astype(jnp.int32) + jax.random.bernoulli(context.fold_in(1).key, fraction)
        pool, rows = pool.recall(priority, count, context.spec.group_size)
        metrics = {"recalled": rows.sum(), "variance": Mean.of(variance[pool.prompt_id], where=rows)}
        return state, pool, metrics

    return Transform(name="draw_by_variance", phase="select", apply=apply)
