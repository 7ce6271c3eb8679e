"""Response reuse, from AR3PO."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Needs, Pool, Transform, recorded, top_members
from gfcr_jax.replay._store import DEFAULT_CAPACITY, Store


@recorded
def reuse_correct(
    *, train_on_reused: bool = False, capacity: int = DEFAULT_CAPACITY, per_prompt: int = 4
) -> Transform:
    """Rescues an all-wrong group by swapping a random member for an earlier correct answer to its prompt.

    The reused rollout keeps its `id`, the `version` of each token, the `source_step` that stored it and its
    count of `reuses`. The member that it displaces stays in the pool with no weight.

    Paper: "Improving Sampling Efficiency in RLVR through Adaptive Rollout and Response Reuse",
    https://arxiv.org/abs/2509.25808

    Args:
        train_on_reused: Also train on the reused rollout, scored under the current weights (the paper's
            option I). By default it only raises the baseline, so that the fresh failures are pushed down
            (option II, the paper's best).
        capacity: Tokens that the store holds; the oldest are overwritten. Without `train_on_reused` only
            the reward is needed, so an overwritten answer is still reused, with a length of 0.
        per_prompt: Answers kept for each prompt. Each group adds at most one.

    The prompt is solved in step 1 only. In step 2, the group's rewards count as [0, 0, 0, 1]:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> run = ScriptedRun(gfcr.replay.reuse_correct(), outcomes=lambda pool, step: step == 1, prompts=1)
    >>> _, (batch, _) = run.step(), run.step()
    >>> sorted(by_prompt(batch, batch.advantage)[0])  # the displaced member gets 0
    [-0.5, -0.5, -0.5, 0.0, 1.5]
    """

    def apply(store: Store, pool: Pool, context: Context) -> tuple[Store, Pool, Metrics]:
        known = pool.finished[:, None] & pool.fresh & pool.valid & jnp.isfinite(pool.outcome)
        wrong, stored = known & ~pool.correct, store.view(pool, context.spec)
        usable = stored.length > 0
        if not train_on_reused:  # only the reward is needed, so fall back on overwritten answers
            usable |= stored.correct & ~usable.any(axis=1, keepdims=True)
        all_wrong = wrong.any(axis=1) & ~(pool.valid & pool.correct).any(axis=1)
        usable &= all_wrong[:, None]
        entry_key, member_key, keep_key = jax.random.split(context.key, 3)
        store, pool, added = store.replay(pool, _pick(entry_key, usable), context, float(train_on_reused))

        displaced = _pick(member_key, wrong) & added.any(axis=1, keepdims=True)
        pool = pool.replace(valid=pool.valid & ~displaced, weight=jnp.where(displaced, 0, pool.weight))
        if train_on_reused:
            logprobs, _ = context.score(pool, added)
            pool = pool.replace(
                behaviour_logprobs=jnp.where(added[..., None], logprobs, pool.behaviour_logprobs)
            )
        # Store here, not in `observe`. Otherwise a later transform would shape a replayed reward twice.
        store = store.add(pool, _pick(keep_key, known & pool.correct), context.step)
        metrics = {"groups": added.sum(), "age": Mean.of(context.step - pool.source_step, where=added)}
        return store, pool, metrics | {"prompts_held": Mean.of(store.live.any(axis=1).sum())}

    return Transform(
        name="reuse_correct",
        phase="reuse",
        needs=lambda spec: Needs(spare_members=1),
        init=lambda spec: Store.empty(spec, capacity, per_prompt),
        apply=apply,
    )


def _pick(key: jax.Array, allowed: jax.Array) -> jax.Array:
    """Marks a uniformly random allowed column in each row."""
    return top_members(jax.random.uniform(key, allowed.shape), allowed, 1)
