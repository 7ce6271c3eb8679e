"""VCRL: keep the groups whose outcomes vary most, and fill their places from a bank of such prompts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from gfcr_jax.core import Context, Mean, Metrics, Pool, Spec, Transform, recorded
from gfcr_jax.errors import require, require_shares

Threshold = float | Callable[[jax.Array], ArrayLike]
_ENOUGH_PROMPTS = 64  # to tell what share of them pass


def _papers_threshold(step: jax.Array) -> jax.Array:
    return jnp.where(step <= 20, 0.3, 0.8)


def relative_variance(pool: Pool, members: jax.Array) -> jax.Array:
    """[R] For k of n correct, k (n - k) divided by its largest possible value."""
    return _variance(members.sum(axis=1), (members & pool.correct).sum(axis=1))


def _variance(n: jax.Array, k: jax.Array) -> jax.Array:
    return k * (n - k) / jnp.maximum(n * n // 4, 1)


@recorded
def drop_low_variance(threshold: Threshold = _papers_threshold, *, min_passing: float = 0.15) -> Transform:
    """Drops the groups whose outcomes vary too little.

        drop if k (n - k) / floor(n^2 / 4) < threshold, for k of n rollouts correct

    Only the first `batch.groups` groups of a step are tested. Their replacements are always kept, so a step
    samples at most about two batches.

    Paper: "VCRL: Variance-based Curriculum Reinforcement Learning for Large Language Models",
    https://arxiv.org/abs/2509.19803

    Args:
        threshold: A share of the largest possible variance, or a function of the step that gives one. The
            default is 0.3 for 20 steps and then 0.8.
        min_passing: While a smaller share of the prompts' latest groups reach the threshold, only flat groups
            are dropped, since the rare successes are then all that there is to learn from. The paper has 0.

    The relative variances are 0.75 and 1, so one group is dropped and a third replaces it:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> run = ScriptedRun(gfcr.control.drop_low_variance(0.8), outcomes=[[1, 0, 0, 0], [1, 1, 0, 0]])
    >>> _, metrics = run.step()
    >>> metrics["groups/dropped/drop_low_variance"], metrics["groups/admitted"]
    (1, 3)
    """
    threshold_at = _as_schedule("control.drop_low_variance", threshold)
    require_shares("control.drop_low_variance", min_passing=min_passing)

    def apply(examined: jax.Array, pool: Pool, context: Context) -> tuple[jax.Array, Pool, Metrics]:
        rows = pool.finished & pool.judged.any(axis=1) & ~pool.recalled
        rows &= examined + jnp.cumsum(rows) <= context.spec.batch_groups
        variance = relative_variance(pool, pool.valid & jnp.isfinite(pool.outcome))
        least, history = threshold_at(context.step), context.history
        passing = (_variance(history.samples, history.correct) >= least).sum(where=history.seen)
        is_scarce = (history.seen.sum() >= _ENOUGH_PROMPTS) & (passing < min_passing * history.seen.sum())
        pool = pool.drop(rows & (variance < least) & ~(is_scarce & (variance > 0)))
        return examined + rows.sum(), pool, {"variance": Mean.of(variance, where=rows)}

    return Transform(
        name="drop_low_variance",
        phase="drop",
        init=lambda spec: jnp.int32(0),
        apply=apply,
        end_step=lambda examined, context: jnp.zeros_like(examined),
    )


class BankState(struct.PyTreeNode):
    priority: jax.Array  # [N] -inf outside the bank
    age: jax.Array  # [N] steps since it entered
    replays: jax.Array  # [N] times recalled since it last came in the data's order
    earned: jax.Array  # [N] the priority with which it enters the bank at this step's end, or -inf
    owed: jax.Array  # [] groups dropped and not yet replaced


@recorded
def variance_bank(
    threshold: Threshold = _papers_threshold,
    *,
    capacity: int = 1024,
    momentum: float = 0.9,
    max_replays: int = 2,
) -> Transform:
    """Keeps a bank of prompts whose outcomes varied, and samples them afresh in place of dropped groups.

    The highest priority is recalled first. When the bank is empty, new prompts fill the batch.

        on entry, priority = k (n - k) / floor(n^2 / 4), for k of n rollouts correct
        after each later step, priority = momentum x priority + (1 - momentum) x steps in the bank

    Paper: "VCRL: Variance-based Curriculum Reinforcement Learning for Large Language Models",
    https://arxiv.org/abs/2509.19803

    Args:
        threshold: The least priority with which a prompt enters, as in `drop_low_variance`.
        capacity: Prompts in the bank. Those of lowest priority are evicted.
        momentum: The share of its priority that a prompt keeps from one step to the next.
        max_replays: How often a prompt is recalled before it must wait for its turn in the data.

    Only the run's first rollout is correct, so step 1 banks its prompt. Step 2 drops the other prompt's flat
    group, and recalls the banked one:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> parts = gfcr.control.variance_bank(), gfcr.control.drop_low_variance()
    >>> run = ScriptedRun(*parts, outcomes=lambda pool, step: pool.id == 0, prompts=2, groups=1)
    >>> (first, _), (second, _) = run.step(), run.step()
    >>> second.recalled.item(), second.prompt_id.item() == first.prompt_id.item()
    (True, True)
    """
    threshold_at = _as_schedule("control.variance_bank", threshold)
    require_shares("control.variance_bank", momentum=momentum)
    require(capacity >= 1, f"control.variance_bank: capacity must be at least 1, not {capacity}.")

    def init(spec: Spec) -> BankState:
        outside, zeros = jnp.full(spec.num_prompts, -jnp.inf), jnp.zeros(spec.num_prompts, jnp.int32)
        return BankState(outside, zeros, zeros, outside, jnp.int32(0))

    def apply(state: BankState, pool: Pool, context: Context) -> tuple[BankState, Pool, Metrics]:
        spec = context.spec
        if not spec.needs.carry_over:  # surplus groups would be discarded, so refill only what is missing
            assert pool.candidates is not None
            missing = spec.batch_groups - (pool.ready | pool.running).sum()
            limit = jnp.where(
                state.owed > 0, jnp.minimum(pool.candidates.limit, missing), pool.candidates.limit
            )
            pool = pool.replace(candidates=pool.candidates.replace(limit=limit))
        pool, rows = pool.recall(state.priority, state.owed, spec.group_size)
        metrics = {"recalled": rows.sum(), "size": Mean.of((state.priority > -jnp.inf).sum())}
        state = state.replace(priority=pool.by_prompt(state.priority, rows, -jnp.inf), owed=jnp.int32(0))
        return state, pool, metrics

    def observe(state: BankState, pool: Pool, context: Context) -> BankState:
        rows, variance = pool.closed & pool.judged.any(axis=1), relative_variance(pool, pool.judged)
        replays = jnp.where(pool.recalled, state.replays[pool.prompt_id] + 1, 0)
        qualifies = (variance >= threshold_at(context.step)) & (replays < max_replays)
        return state.replace(
            priority=pool.by_prompt(state.priority, rows, -jnp.inf),
            replays=pool.by_prompt(state.replays, rows, replays),
            earned=pool.by_prompt(state.earned, rows, jnp.where(qualifies, variance, -jnp.inf)),
            owed=state.owed + (pool.closed & ~pool.finished).sum(),
        )

    def end_step(state: BankState, context: Context) -> BankState:
        new = state.earned > -jnp.inf
        age = jnp.where(new, 0, state.age + 1)
        aged = jnp.where(
            state.priority > -jnp.inf, momentum * state.priority + (1 - momentum) * age, -jnp.inf
        )
        best, ids = jax.lax.top_k(jnp.where(new, state.earned, aged), min(capacity, len(age)))
        outside = jnp.full_like(aged, -jnp.inf)
        return BankState(outside.at[ids].set(best), age, state.replays, outside, jnp.int32(0))

    return Transform(
        name="variance_bank", phase="select", init=init, apply=apply, observe=observe, end_step=end_step
    )


def _as_schedule(owner: str, threshold: Threshold) -> Callable[[jax.Array], ArrayLike]:
    if callable(threshold):
        return threshold
    require_shares(owner, threshold=threshold)
    return lambda step: threshold
