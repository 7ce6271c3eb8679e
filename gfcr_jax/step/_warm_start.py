"""Shows a profile to the chain as groups that closed before step 1, so that any selector can start warm."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, GroupStatus, History, Pool, Status
from gfcr_jax.step._collector import Collector, Rollouts, finish_groups


def warm_start(collector: Collector, rollouts: Rollouts, history: History, context: Context) -> Rollouts:
    """`rollouts` after one step in which every prompt of `history` gave its result, and no token."""
    spec, chain = collector.spec, collector.chain
    history = jax.tree.map(lambda column: jnp.pad(column, (0, spec.needs.tasks)), history)
    context = dataclasses.replace(context.fold_in(2**31 - 1), step=jnp.int32(0), history=history)
    (ids,) = jnp.nonzero(history.seen, size=spec.num_prompts + spec.rows, fill_value=0)
    count, at_once = history.seen.sum(), spec.rows - spec.needs.probes

    def observe(chunk: jax.Array, states: Any) -> Any:
        places = chunk * at_once + jnp.arange(spec.rows)
        pool = _as_groups(
            collector.blank(), history, ids[places], (places < count) & ~spec.is_probe, spec.group_size
        )
        return chain.observe(states, pool, context.fold_in(chunk))

    states = jax.lax.fori_loop(0, -(-count // at_once), observe, rollouts.transforms)
    return rollouts.replace(transforms=chain.end_step(states, context), history=history)


def _as_groups(blank: Pool, history: History, ids: jax.Array, rows: jax.Array, group_size: int) -> Pool:
    samples, correct = history.samples[ids], history.correct[ids]
    size = jnp.minimum(samples, group_size) * rows
    # A larger sample is scaled down to a group, which stays mixed if it was.
    scaled = jnp.clip(
        jnp.round(correct / jnp.maximum(samples, 1) * size), correct > 0, size - (correct < samples)
    )
    places = jnp.arange(blank.status.shape[1])
    members, right = places < size[:, None], places < scaled[:, None]
    outcome = jnp.where(members, right, blank.outcome)
    pool = blank.with_group_status(rows, GroupStatus.RUNNING).replace(
        prompt_id=ids,
        wanted=size,
        status=jnp.where(members, Status.STOPPED, blank.status),
        scored=members,
        score=outcome,
        outcome=outcome,
        correct=right & members,
    )
    return finish_groups(pool).drop(rows)
