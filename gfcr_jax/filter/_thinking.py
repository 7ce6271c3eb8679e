"""Advantages that teach a model when to think, for groups that `control.think_or_not` has split."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Transform, group_mean, pushed, recorded, standardise
from gfcr_jax.errors import require_shares

_RECENT_GROUPS = 128


@recorded
def thinking_advantage(end: str = "</think>", *, bonus: float = 0.05) -> Transform:
    """Rewards a rollout for beating its prompt's reference accuracy, with a bonus for not thinking.

        advantage = correct - reference accuracy + bonus x (did not think) + shaping - mean shaping
        shaping = reward - correct

    The reference accuracy is the prompt's first result. As in the paper, it comes from `config.warm_start` if
    that has the prompt, so profile the model that you start from. Otherwise it comes from the members that
    thought in the prompt's first group.

    Paper: "AdaptThink: Reasoning Models Can Learn When to Think", https://arxiv.org/abs/2505.13417

    Args:
        end: The text with which a rollout that does not think begins.
        bonus: How much accuracy skipping the reasoning may cost and still be preferred.

    The second and fourth rollouts think. One of them is correct, so the reference accuracy is 0.5:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> parts = gfcr.control.think_or_not(), gfcr.filter.thinking_advantage(bonus=0.05)
    >>> batch, _ = ScriptedRun(*parts, outcomes=[[1, 1, 0, 0]]).step()
    >>> by_prompt(batch, batch.advantage)
    {0: [0.55, 0.5, -0.45, -0.5]}
    """

    def reference_of(reference: jax.Array, pool: Pool, context: Context) -> jax.Array:
        thought = pool.judged & ~_skipped(pool, context, end)
        counted = jnp.where(thought.any(axis=1, keepdims=True), thought, pool.judged)
        stored = reference[pool.prompt_id]  # NaN before the prompt's first group
        return jnp.where(jnp.isnan(stored), group_mean(pool.correct, counted), stored)

    def apply(reference: jax.Array, pool: Pool, context: Context) -> tuple[jax.Array, Pool, Metrics]:
        members, direct = pool.finished[:, None] & pool.valid, _skipped(pool, context, end)
        shaping = pool.reward - pool.correct
        advantage = shaping - group_mean(shaping, members)[:, None]
        advantage += pool.correct - reference_of(reference, pool, context)[:, None] + bonus * direct
        metrics: Metrics = {
            "accuracy_thinking": Mean.of(pool.correct, where=members & ~direct),
            "accuracy_direct": Mean.of(pool.correct, where=members & direct),
        }
        return reference, pool.add_advantage(advantage[..., None]), metrics

    def observe(reference: jax.Array, pool: Pool, context: Context) -> jax.Array:
        return pool.by_prompt(
            reference, pool.closed & pool.judged.any(axis=1), reference_of(reference, pool, context)
        )

    return Transform(
        name="thinking_advantage",
        phase="advantage",
        init=lambda spec: jnp.full(spec.num_prompts, jnp.nan),
        apply=apply,
        observe=observe,
    )


@recorded
def mode_advantage(end: str = "</think>", *, margin: float = 0.2, weight: float = 1.0) -> Transform:
    """Trains the answer within each mode, and the choice of mode on the first token alone.

        every token    1 for the best rewards of its mode and 0 for the others, standardised within the mode
        first token    + weight x (1 for the better mode and 0 for the other, standardised within the group)

    Thinking is the better mode if its mean reward is ahead by more than `margin`. Rollouts that tie for best
    all count, where the paper takes one, so a mode whose rewards are all equal has no advantage.

    Paper: "Think Only When You Need with Large Hybrid-Reasoning Models", https://arxiv.org/abs/2505.14631

    Args:
        end: The text with which a rollout that does not think begins.
        margin: The head start of not thinking.
        weight: Of the choice of mode.

    The second and fourth rollouts think. Both are right, and of the others only the first is:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> parts = gfcr.control.think_or_not(), gfcr.filter.mode_advantage()
    >>> batch, _ = ScriptedRun(*parts, outcomes=[[1, 1, 0, 1]]).step()
    >>> by_prompt(batch, batch.advantage[..., 0]), by_prompt(batch, batch.advantage[..., 1])
    ({0: [0.0, 1.0, -2.0, 1.0]}, {0: [1.0, 0.0, -1.0, 0.0]})
    """

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        members, direct = pool.finished[:, None] & pool.valid, _skipped(pool, context, end)
        modes = jnp.stack([members & direct, members & ~direct])
        best = jnp.where(modes, pool.reward, -jnp.inf).max(axis=-1, keepdims=True)
        within = standardise(1.0 * (pool.reward == best), modes, ddof=0).sum(axis=0)
        mean_direct, mean_thinking = group_mean(pool.reward, modes)
        thinking_wins = mean_thinking > mean_direct + margin
        between = standardise(1.0 * (direct != thinking_wins[:, None]), members, ddof=0)
        is_first = jnp.arange(pool.tokens.shape[-1]) == 0
        metrics: Metrics = {
            "thinking_wins": Mean.of(thinking_wins, where=modes.any(axis=-1).all(axis=0)),
            "accuracy_direct": Mean.of(pool.correct, where=modes[0]),
            "accuracy_thinking": Mean.of(pool.correct, where=modes[1]),
        }
        return state, pool.add_advantage(within[..., None] + weight * between[..., None] * is_first), metrics

    return Transform(name="mode_advantage", phase="advantage", apply=apply)


@recorded
def guard_thinking(end: str = "</think>", *, least_share: float = 0.3) -> Transform:
    """Stops rewarding rollouts that do not think, while they are far less often correct than those that do.

    Their successes are then luck. They are short, so in a loss averaged by rollout they would drown the
    signal of the others. It does nothing for a model that can answer a fair share of the prompts at once.

    Paper: This library's own design.

    Args:
        end: The text with which a rollout that does not think begins.
        least_share: The accuracy that they need, over the last 128 groups, as a share of the others'.

    The first and third rollouts skip their reasoning and are always wrong, so they lose even their bonus:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> parts = gfcr.control.think_or_not(), gfcr.filter.thinking_advantage(), gfcr.filter.guard_thinking()
    >>> batch, _ = ScriptedRun(*parts, outcomes=[[0, 1, 0, 1], [0, 0, 0, 0]]).step()
    >>> by_prompt(batch, batch.advantage)
    {0: [-0.95, 0.0, -0.95, 0.0], 1: [0.0, 0.0, 0.0, 0.0]}
    """
    require_shares("filter.guard_thinking", least_share=least_share)

    def apply(recent: jax.Array, pool: Pool, context: Context) -> tuple[jax.Array, Pool, Metrics]:
        members, direct = pool.finished[:, None] & pool.judged, _skipped(pool, context, end)
        kinds = members & direct, members & ~direct
        margin = group_mean(pool.correct, kinds[0]) - least_share * group_mean(pool.correct, kinds[1])
        recent = pushed(recent, margin, kinds[0].any(axis=1) & kinds[1].any(axis=1))
        acts = jnp.nanmean(recent) < 0
        advantage = jnp.where((acts & kinds[0])[..., None], jnp.minimum(pool.advantage, 0), pool.advantage)
        return recent, pool.replace(advantage=advantage), {"acting": Mean.of(acts)}

    return Transform(
        name="guard_thinking",
        phase="advantage",
        init=lambda spec: jnp.full(_RECENT_GROUPS, jnp.nan),
        apply=apply,
    )


def _skipped(pool: Pool, context: Context, end: str) -> jax.Array:
    """[R, G] The rollouts that did not think."""
    return (pool.length > 0) & (pool.tokens[..., 0] == context.host.tokenizer.encode(end)[0])
