"""Off-policy members: a prompt's earlier rollouts join its fresh group. From RePO and ExGRPO."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Needs, Pool, Spec, Status, Transform, recorded, top_members
from gfcr_jax.errors import require
from gfcr_jax.replay import _rules
from gfcr_jax.replay._store import DEFAULT_CAPACITY, Store


@recorded
def reuse_members(
    count: int | None = None,
    *,
    store: str | _rules.Rule = "all",
    retrieve: str | _rules.Rule = "recent",
    evict: str | _rules.Rule = "oldest",
    per_prompt: int | None = None,
    capacity: int = DEFAULT_CAPACITY,
    min_stored: int = 1,
    distinct: bool = False,
    recalled_only: bool = False,
) -> Transform:
    """Adds stored rollouts of the same prompt to each finished group, and then stores its fresh ones.

    They keep their behaviour log-probs, from which the learner or the objective corrects their ratios. Groups
    that had help, such as a scaffold, are left alone, because their rewards are not comparable.

    `store`, `retrieve` and `evict` are rules. A rule is a name, or a function `(pool, context)` that returns
    a value for each member. `retrieve` and `evict` get the stored rollouts as a pool of their own, oldest
    first.

    Paper: "RePO: Replay-Enhanced Policy Optimization", https://arxiv.org/abs/2506.09340
    Paper: "ExGRPO: Learning to Reason from Experience", https://arxiv.org/abs/2510.02245

    Args:
        count: Rollouts to add to a group; by default `batch.group_size`.
        store: Which fresh ones to keep: "all", "correct", or "correct_of_mixed" (not if all were correct).
        retrieve: Which to add, highest first and never at -inf: "recent", "random", "highest_reward",
            "most_varied" (in reward), or "lowest_entropy" (under the current weights).
        evict: Which to evict when a prompt's places are full, highest first: "oldest", "lowest_reward" or
            "most_reused".
        per_prompt: Places for each prompt; by default twice `batch.group_size`.
        capacity: Tokens in the whole store. Past that, the oldest are overwritten whatever `evict` says.
        min_stored: Replay a prompt only once it has this many stored.
        distinct: Do not store a rollout whose tokens are stored already.
        recalled_only: Add only to groups that a selector recalled, as `control.success_buckets` does.

    The better rollout of step 1 joins the group of step 2:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> run = ScriptedRun(gfcr.replay.reuse_members(1, retrieve="highest_reward"), outcomes=[[1, 0]])
    >>> _, (batch, _) = run.step(), run.step()
    >>> by_prompt(batch, batch.reward), by_prompt(batch, batch.source_step)
    ({0: [1.0, 0.0, 1.0]}, {0: [0, 0, 1]})
    """
    require(count is None or count >= 1, f"replay.reuse_members: count must be at least 1, not {count}.")
    to_store, to_evict = _rules.storing(store), _rules.evicting(evict)
    to_retrieve = _rules.retrieving(retrieve, count)

    def init(spec: Spec) -> Store:
        places = 2 * spec.group_size if per_prompt is None else per_prompt
        require(
            min_stored <= places,
            f"replay.reuse_members: min_stored is {min_stored}, but per_prompt is only {places}. Raise that.",
        )
        return Store.empty(spec, capacity, places)

    def apply(state: Store, pool: Pool, context: Context) -> tuple[Store, Pool, Metrics]:
        fresh = pool.finished[:, None] & pool.fresh & pool.valid & ~pool.assisted
        expired = state.expired(pool, fresh.any(axis=1))
        stored = state.view(pool, context.spec)
        rows = fresh.any(axis=1) & ((stored.length > 0).sum(axis=1) >= min_stored)
        rows &= pool.recalled | (not recalled_only)
        offered = rows[:, None] & (stored.length > 0)
        offered_tokens = stored.length.sum(axis=1, where=offered)
        priority = to_retrieve(_only(stored, offered), context.fold_in(0)).astype(jnp.float32)
        chosen = top_members(priority, offered & (priority > -jnp.inf), count or context.spec.group_size)

        kept = fresh & to_store(pool, context.fold_in(1)).astype(bool)
        if distinct:
            already_stored = _same(pool, stored).any(axis=-1)
            repeats_sibling = jnp.tril(_same(pool, pool) & kept[:, None], -1).any(axis=-1)
            kept &= ~already_stored & ~repeats_sibling
        state, pool, added = state.replay(pool, chosen, context)
        stored = state.view(pool, context.spec)
        urgency = to_evict(_only(stored, stored.length > 0), context.fold_in(2))
        state = state.add(pool, kept, context.step, urgency)
        metrics: Metrics = {
            "rollouts": added.sum(),
            "age": Mean.of(context.step - pool.source_step, where=added),
            "expired": expired,
            "held": Mean.of(state.live.sum()),
        }
        if retrieve == "lowest_entropy":
            metrics["probed_tokens"] = offered_tokens.sum(where=offered.sum(axis=1) > 1)
        return state, pool, metrics

    return Transform(
        name="reuse_members",
        phase="reuse",
        needs=lambda spec: Needs(spare_members=count or spec.group_size),
        init=init,
        apply=apply,
    )


def _only(stored: Pool, shown: jax.Array) -> Pool:
    """The stored rollouts that `shown` marks. The other places look empty to a rule."""
    return stored.replace(status=jnp.where(shown, stored.status, Status.EMPTY), length=stored.length * shown)


def _same(pool: Pool, others: Pool) -> jax.Array:
    """[R, G, K] Whether two rollouts have the same tokens."""
    ours, theirs = (jnp.where(each.token_mask, each.tokens, -1) for each in (pool, others))
    return (ours[:, :, None] == theirs[:, None]).all(axis=-1)
