"""A guard for selectors, which on a small data set can come to run the same few prompts for ever."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Spec, Transform, pushed, recorded
from gfcr_jax.errors import require


@recorded
def keep_breadth(least: int = 128) -> Transform:
    """Overrules the selectors before it while they run too few different prompts.

    A model that trains on a handful of prompts forgets the others, and a selector that never runs those
    cannot notice. So half of the admissions then go to the next prompts in the data. Giving them all would
    alternate between stretches of forgetting and of relearning.

        window = min(2 x least, prompts)
        it acts while the last `window` groups had fewer than window / 2 different prompts

    It does nothing if `batch.groups` is `least` or more, as in the selectors' papers.

    Paper: This library's own design.

    Args:
        least: The different prompts that are enough.

    Every prompt but one is solved, and `retire_solved` alone would run nothing else:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> parts = gfcr.control.retire_solved(), gfcr.control.keep_breadth()
    >>> run = ScriptedRun(*parts, outcomes=[[1, 0]] + [[1, 1]] * 7, groups=1)
    >>> prompts = [run.step()[0].prompt_id.item() for _ in range(60)]
    >>> len(set(prompts[20:])) > 4
    True
    """
    require(least >= 1, f"control.keep_breadth: least must be at least 1, not {least}.")

    def init(spec: Spec) -> jax.Array:
        """[window] The prompts of the latest sampled groups, newest first; -1 for none yet."""
        return jnp.full(min(2 * least, spec.data_prompts), -1)

    def apply(recent: jax.Array, pool: Pool, context: Context) -> tuple[jax.Array, Pool, Metrics]:
        candidates, window = pool.candidates, len(recent)
        assert candidates is not None
        different = 1 + (jnp.diff(jnp.sort(recent)) != 0).sum()
        acts = (recent[-1] >= 0) & (2 * different < window) & (context.spec.batch_groups < least)
        # A candidate that was just recalled will not be admitted, so it must not use up the limit.
        is_free = pool.takeable(context.spec.num_prompts)[candidates.prompt_id]
        forced = acts & is_free & (2 * jnp.cumsum(is_free) <= candidates.limit + 1)
        first = jnp.max(candidates.priority, where=jnp.isfinite(candidates.priority), initial=0) + 1
        candidates = candidates.replace(
            allowed=candidates.allowed | forced, priority=jnp.where(forced, first, candidates.priority)
        )
        metrics = {"prompts": Mean.of(different, where=recent[-1] >= 0), "acting": Mean.of(acts)}
        return recent, pool.replace(candidates=candidates), metrics

    def observe(recent: jax.Array, pool: Pool, context: Context) -> jax.Array:
        sampled = pool.closed & pool.fresh.any(axis=1) & (context.step > 0)
        return pushed(recent, pool.prompt_id, sampled)

    return Transform(name="keep_breadth", phase="select", init=init, apply=apply, observe=observe)
