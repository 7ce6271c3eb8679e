"""Screening: sample a little of each group, and the rest only if the group promises to teach something."""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.control._regression import Regression
from gfcr_jax.core import (
    Context,
    Mean,
    Metrics,
    Pool,
    Spec,
    Transform,
    is_flat,
    lead_of_best,
    pushed,
    recorded,
)
from gfcr_jax.errors import require, require_shares

_RECENT_GROUPS = 256  # among which the best share is taken
_MEMORY, _PRIOR = 800, 4
_LEAST_WORTH = 0.01  # so that hopeless groups still rank by their length
_SURELY_MIXED = 0.9
_FEATURES = 12


@recorded
def screen_mixed() -> Transform:
    """Grows a small group to `batch.group_size` if its outcomes differ, and otherwise drops it.

    Put `initial_size` before it. The screening rollouts are trained on too. Under `generate.april`, new
    prompts are screened in the same passes in which the earlier ones grow.

    Paper: "SPEED-RL: Faster Training of Reasoning Models via Online Curriculum Learning",
    https://arxiv.org/abs/2506.09016

    Only prompt 1 has a right and a wrong answer among its first two:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> parts = gfcr.control.initial_size(2), gfcr.control.screen_mixed()
    >>> batch, _ = ScriptedRun(*parts, outcomes=[[0, 0, 1, 1], [1, 0, 0, 0]], groups=1).step()
    >>> by_prompt(batch, batch.outcome)
    {1: [1.0, 0.0, 0.0, 0.0]}
    """

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        screened = _screened(pool, context.spec)
        return state, *_decided(pool, context.spec, screened, ~is_flat(*_results(pool)))

    def init(spec: Spec) -> tuple:
        require(spec.group_size > 2, "control.screen_mixed needs a batch.group_size of 3 or more.")
        return ()

    return Transform(name="screen_mixed", phase="reopen", init=init, apply=apply)


class ScreenState(struct.PyTreeNode):
    model: Regression  # from a group's first rollout to its worth, and to whether it is mixed
    recent: jax.Array  # [_RECENT_GROUPS] the latest screened groups' merits, newest first; NaN for none yet


@recorded
def screen_promising(share: float = 0.4, *, explore: float = 0.03) -> Transform:
    """Grows to `batch.group_size` the groups whose first rollout promises the most for its length.

    Put `initial_size(1)` before it. A linear model, fitted to the run's own full groups, predicts a group's
    worth from whether its first rollout was correct, how sure the policy was of it, and its length.

        worth = (best outcome - mean outcome) / (best - worst), and 0 in a flat group
        merit = predicted worth / length

    So a rare success is worth the most. A group that is predicted to be mixed nine times in ten always grows,
    so nothing is dropped under a reward that gives few flat groups.

    Paper: This library's own design, after "SPEED-RL: Faster Training of Reasoning Models via Online
    Curriculum Learning", https://arxiv.org/abs/2506.09016

    Args:
        share: A group grows if its merit is within this best share of the last 256.
        explore: The chance that any other grows, so that the model sees its own mistakes.

    Half of the prompts are always solved, and it learns to drop those after one rollout:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> parts = gfcr.control.initial_size(1), gfcr.control.screen_promising(explore=0)
    >>> run = ScriptedRun(*parts, outcomes=[[1, 1, 1, 1], [0, 1, 0, 0]], prompts=64, groups=8)
    >>> batch, _ = [run.step() for _ in range(4)][-1]
    >>> set((batch.prompt_id % 2).tolist())
    {1}
    """
    require_shares("control.screen_promising", share=share, explore=explore)

    def init(spec: Spec) -> ScreenState:
        return ScreenState(Regression.empty(_FEATURES, 2), jnp.full(_RECENT_GROUPS, jnp.nan))

    def apply(state: ScreenState, pool: Pool, context: Context) -> tuple[ScreenState, Pool, Metrics]:
        screened = _screened(pool, context.spec)
        worth, mixed = state.model.predict(_first_rollout(pool)).T
        merit = jnp.maximum(worth, _LEAST_WORTH) / jnp.maximum(pool.length[:, 0], 1)
        recent = pushed(state.recent, merit, screened)
        # Ties are broken at random, or answers of one length would all grow or all be dropped.
        better, tied = ((recent > merit[:, None]).sum(axis=1), (recent == merit[:, None]).sum(axis=1))
        tie_break, chance = jax.random.uniform(context.key, (2, len(merit)))
        grows = better + tie_break * tied <= share * jnp.isfinite(recent).sum()
        grows |= (chance < explore) | (mixed > _SURELY_MIXED) | ~is_flat(*_results(pool))

        full = _full(pool, context.spec)
        outcomes = {"predicted_worth": worth, "worth": _targets(pool)[:, 0]}
        pool, metrics = _decided(pool, context.spec, screened, grows)
        metrics |= {name: Mean.of(values, where=full) for name, values in outcomes.items()}
        return state.replace(recent=recent), pool, metrics

    def observe(state: ScreenState, pool: Pool, context: Context) -> ScreenState:
        examples = _first_rollout(pool), _targets(pool), _full(pool, context.spec)
        return state.replace(model=state.model.fitted(*examples, memory=_MEMORY, prior=_PRIOR))

    return Transform(name="screen_promising", phase="reopen", init=init, apply=apply, observe=observe)


def _screened(pool: Pool, spec: Spec) -> jax.Array:
    """[R] The sampled groups that have just finished, and are still small."""
    return pool.finished & pool.fresh.any(axis=1) & (pool.wanted < spec.group_size)


def _full(pool: Pool, spec: Spec) -> jax.Array:
    """[R] The sampled groups that have closed at their full size. A warm start's have no tokens."""
    return pool.closed & (pool.wanted >= spec.group_size) & pool.fresh[:, 0] & (pool.length[:, 0] > 0)


def _decided(pool: Pool, spec: Spec, screened: jax.Array, grows: jax.Array) -> tuple[Pool, Metrics]:
    pool = pool.reopen(screened & grows, spec.group_size).drop(screened & ~grows)
    return pool, {"screened": screened.sum(), "grown": Mean.of(grows, where=screened)}


def _results(pool: Pool) -> tuple[jax.Array, jax.Array]:
    """[R, G] Outcomes, and where they are known. A group that has none is judged by its total scores."""
    has_outcome = (pool.fresh & jnp.isfinite(pool.outcome)).any(axis=1, keepdims=True)
    values = jnp.where(has_outcome, pool.outcome, pool.score)
    return values, pool.fresh & jnp.isfinite(values)


def _targets(pool: Pool) -> jax.Array:
    """[R, 2] Each group's worth, and whether it is mixed."""
    values, known = _results(pool)
    return jnp.stack([lead_of_best(values, known), ~is_flat(values, known)], axis=1)


def _first_rollout(pool: Pool) -> jax.Array:
    """[R, _FEATURES] A policy that was sure of every token will say the same again."""
    written, logprobs = pool.written[:, 0], pool.behaviour_logprobs[:, 0]
    total, length = logprobs.sum(axis=1, where=written), jnp.maximum(written.sum(axis=1), 1)
    least = logprobs.min(axis=1, where=written, initial=0)
    sureness = jnp.exp(jnp.stack([0 * total, total, 8 * total, least, total / length], axis=1))
    features, correct = jnp.column_stack([sureness, jnp.log(length)]), pool.correct[:, :1]
    return jnp.concatenate([features * correct, features * ~correct], axis=1)
