"""GRESO: skip, before generating, the prompts that keep giving flat groups."""

import math

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.core import Context, Mean, Metrics, Needs, Pool, Spec, Transform, is_flat, recorded
from gfcr_jax.errors import require_shares

_EASY, _HARD = 0, 1
_EXPLORE_RANGE = (0.05, 0.95)
# Late in training most prompts are skipped, so filling a round takes many candidates.
_CANDIDATES_PER_GROUP = 64


class GresoState(struct.PyTreeNode):
    streak: jax.Array  # [N] z, the prompt's flat groups of one kind in a row
    kind: jax.Array  # [N] _EASY or _HARD
    explore: jax.Array  # [2] by kind, the chance of running a prompt whose streak is 1
    flat_groups: jax.Array  # [2] by kind, in this step
    groups: jax.Array  # [] judged in this step
    last_closed: jax.Array  # [] groups closed by the previous round of this step
    last_kept: jax.Array  # [] those of them that were not dropped
    seen: jax.Array  # [] groups judged before this step, counted up to the number of prompts


@recorded
def greso(
    *,
    explore: float = 0.5,
    min_run_probability: float = 0.01,
    target_easy: float = 1 / 12,
    target_hard: float = 1 / 6,
    adjust_by: float = 0.01,
    refill_headroom: float | None = 1.25,
    min_refill: float = 0.25,
) -> Transform:
    """Skips, before generating, the prompts whose latest groups were all flat.

        P(run) = max(p^z, min_run_probability), after z flat groups of one kind in a row

    Easy (all correct) and hard prompts each have their own p. From the second epoch on, p falls by
    `adjust_by` after a step in which that kind's share of the groups reached its target, and otherwise rises
    by as much. It then stays within [0.05, 0.95]. A prompt not seen yet has z = 0, and always runs.

    Paper: "Act Only When It Pays: Efficient Reinforcement Learning for LLM Reasoning via Selective Rollouts",
    https://arxiv.org/abs/2506.02177

    Args:
        explore: The starting value of both p.
        min_run_probability: The share of its visits on which a prompt runs however long its streak.
        target_easy: The wanted share of all-correct groups.
        target_hard: The wanted share of other flat groups.
        adjust_by: How far p moves in a step.
        refill_headroom: When D groups are missing and the last round dropped a share a, launch
            `refill_headroom` x D / (1 - a) groups, at most a full round. None always launches a full round.
            So does a chain with `generate.april`, which keeps its surplus.
        min_refill: The smallest refill, as a share of the batch.

    The prompt's first group is all correct, so its next visit is skipped with probability 1 - 0.25:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> run = ScriptedRun(gfcr.control.greso(explore=0.25), outcomes=[[1, 1]])
    >>> [round(run.step()[1]["greso/skip_probability"], 2) for _ in range(2)]
    [0.0, 0.75]
    """
    require_shares("control.greso", target_easy=target_easy, target_hard=target_hard, adjust_by=adjust_by)
    require_shares(
        "control.greso", explore=explore, min_run_probability=min_run_probability, min_refill=min_refill
    )

    def init(spec: Spec) -> GresoState:
        zero = jnp.zeros((), jnp.int32)
        return GresoState(
            streak=jnp.zeros(spec.num_prompts, jnp.int32),
            kind=jnp.zeros(spec.num_prompts, jnp.int32),
            explore=jnp.full(2, explore, jnp.float32),
            flat_groups=jnp.zeros(2, jnp.int32),
            groups=zero,
            last_closed=zero,
            last_kept=zero,
            seen=zero,
        )

    def apply(state: GresoState, pool: Pool, context: Context) -> tuple[GresoState, Pool, Metrics]:
        candidates, spec = pool.candidates, context.spec
        assert candidates is not None
        ids = candidates.prompt_id
        chance = jnp.maximum(state.explore[state.kind[ids]] ** state.streak[ids], min_run_probability)
        runs = jax.random.uniform(context.key, ids.shape) < chance
        metrics: Metrics = {
            "skip_probability": Mean.of(1 - chance, where=candidates.allowed),
            "explore_easy": Mean.of(state.explore[_EASY]),
            "explore_hard": Mean.of(state.explore[_HARD]),
        }
        limit = candidates.limit
        if refill_headroom is not None and not spec.needs.carry_over:
            missing = spec.batch_groups - pool.ready.sum() - pool.running.sum()
            estimate = refill_headroom * missing * state.last_closed / jnp.maximum(state.last_kept, 1)
            smallest = max(math.ceil(min_refill * spec.batch_groups), 1)
            refill = jnp.maximum(estimate.astype(jnp.int32), smallest)
            limit = jnp.where(state.last_kept > 0, jnp.minimum(limit, refill), limit)
        candidates = candidates.replace(allowed=candidates.allowed & runs, limit=limit)
        return state, pool.replace(candidates=candidates), metrics

    def observe(state: GresoState, pool: Pool, context: Context) -> GresoState:
        seen = pool.closed & pool.judged.any(axis=1)
        flat = seen & is_flat(pool.outcome, pool.judged)
        kind = jnp.where((pool.correct & pool.judged).any(axis=1), _EASY, _HARD)
        continued = jnp.where(state.kind[pool.prompt_id] == kind, state.streak[pool.prompt_id], 0)
        return state.replace(
            streak=pool.by_prompt(state.streak, seen, jnp.where(flat, continued + 1, 0)),
            kind=pool.by_prompt(state.kind, seen, kind),
            flat_groups=state.flat_groups.at[kind].add(flat.astype(jnp.int32)),
            groups=state.groups + seen.sum(),
            last_closed=pool.closed.sum(),
            last_kept=pool.finished.sum(),
        )

    def end_step(state: GresoState, context: Context) -> GresoState:
        too_many = state.flat_groups / state.groups >= jnp.array([target_easy, target_hard])
        adjusted = jnp.clip(state.explore + jnp.where(too_many, -adjust_by, adjust_by), *_EXPLORE_RANGE)
        zero = jnp.zeros((), jnp.int32)
        # An epoch is counted in groups judged, because the data cursor also advances over skipped prompts.
        past_first_epoch = state.seen >= context.spec.num_prompts
        return state.replace(
            explore=jnp.where(past_first_epoch & (state.groups > 0), adjusted, state.explore),
            seen=jnp.minimum(state.seen + state.groups, context.spec.num_prompts),
            flat_groups=jnp.zeros_like(state.flat_groups),
            groups=zero,
            last_closed=zero,
            last_kept=zero,
        )

    return Transform(
        name="greso",
        phase="select",
        needs=lambda spec: Needs(candidates=_CANDIDATES_PER_GROUP * spec.batch_groups),
        init=init,
        apply=apply,
        observe=observe,
        end_step=end_step,
    )
