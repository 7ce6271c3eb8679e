"""ReMix: part of each batch is whole groups from recent policies, which need no sampling."""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.core import Context, Mean, Metrics, Pool, Spec, Transform, is_flat, recorded
from gfcr_jax.errors import require, require_shares
from gfcr_jax.replay._store import DEFAULT_CAPACITY, Store


class GroupsState(struct.PyTreeNode):
    store: Store
    recalled: jax.Array  # [] groups replayed in this step


@recorded
def reuse_groups(
    share: float = 0.4,
    *,
    max_age: int = 2,
    until_step: int | None = None,
    max_reuses: int | None = None,
    only_mixed: bool = False,
    capacity: int = DEFAULT_CAPACITY,
) -> Transform:
    """Fills a share of each batch with groups that recent steps sampled and kept, chosen at random.

    They are scored already, and go through shaping, dropping and advantages like any finished group.

        groups replayed <= min(round(share x batch.groups), batch.groups - 1)

    Paper: "Squeeze the Soaked Sponge: Efficient Off-policy Reinforcement Finetuning for Large Language
    Model", https://arxiv.org/abs/2507.06892

    Args:
        share: The share of the batch to replay. At least one group is always fresh.
        max_age: Steps for which a group can be replayed.
        until_step: The last step with replay; after it training is on-policy. None never stops.
        max_reuses: The most times that a group is replayed. With None, only `max_age` limits that.
        only_mixed: Store no flat group, as in DOTS. A chain with `control.drop_flat` keeps none anyway.
        capacity: Tokens that the store holds; the oldest are overwritten.

    Step 2 replays one of its two groups, so it samples half as many tokens:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> run = ScriptedRun(gfcr.replay.reuse_groups(0.5), outcomes=[[1, 0], [1, 0]], lengths=3)
    >>> steps = [run.step()[1] for _ in range(2)]
    >>> [(metrics["groups/trained"], metrics["tokens/generated"]) for metrics in steps]
    [(2, 12), (2, 6)]
    """
    require_shares("replay.reuse_groups", share=share)
    require(max_age >= 1, f"replay.reuse_groups: max_age must be at least 1, not {max_age}.")

    def init(spec: Spec) -> GroupsState:
        places = spec.members - spec.needs.spare_members
        return GroupsState(Store.empty(spec, capacity, places), jnp.zeros((), jnp.int32))

    def apply(state: GroupsState, pool: Pool, context: Context) -> tuple[GroupsState, Pool, Metrics]:
        store, batch = state.store, context.spec.batch_groups
        latest = store.entries["source_step"].max(axis=1)
        # A prompt's latest group can be replayed only if none of its members was overwritten.
        intact = (store.live | (store.entries["source_step"] < latest[:, None])).all(axis=1)
        eligible = intact & (latest < context.step) & (latest >= context.step - max_age)
        if until_step is not None:
            eligible &= context.step <= until_step
        if max_reuses is not None:
            is_latest = store.entries["source_step"] == latest[:, None]
            eligible &= (store.entries["reuses"] * is_latest).max(axis=1) < max_reuses
        priority = jnp.where(eligible, jax.random.uniform(context.key, eligible.shape), -jnp.inf)
        quota = min(round(share * batch), batch - 1)
        pool, rows = pool.recall(priority, quota - state.recalled, wanted=0)
        stored = store.view(pool, context.spec)
        chosen = rows[:, None] & (stored.source_step == latest[pool.prompt_id, None])
        store, pool, added = store.replay(pool, chosen, context)
        metrics = {"groups": rows.sum(), "age": Mean.of(context.step - pool.source_step, where=added)}
        return GroupsState(store, state.recalled + rows.sum()), pool, metrics

    def observe(state: GroupsState, pool: Pool, context: Context) -> GroupsState:
        kept = pool.finished[:, None] & pool.fresh & jnp.isfinite(pool.score)
        if only_mixed:
            kept &= ~is_flat(pool.score, kept)[:, None]
        return state.replace(store=state.store.add(pool, kept, context.step))

    return Transform(
        name="reuse_groups",
        phase="select",
        init=init,
        apply=apply,
        observe=observe,
        end_step=lambda state, context: state.replace(recalled=jnp.zeros_like(state.recalled)),
    )
