"""AdaptThink's advantage: beat the reference accuracy, with a bonus for not thinking."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Mean, Metrics, Pool, Transform, group_mean, recorded


@recorded
def thinking_advantage(end: str = "</think>", *, bonus: float = 0.05) -> Transform:
    """Gives a rollout its correctness, less its prompt's reference accuracy, plus `bonus` for not thinking.

    The reference is the prompt's first result: from `config.warm_start` if that has it, as in the paper,
    and otherwise from the members that thought in its first group. So profile the model that you start from.
    Any further reward counts relative to the group.

    Args:
        end: The text with which a rollout that does not think begins.
        bonus: The accuracy that a shorter answer may cost.

    >>> thinking_advantage(bonus=0.1).phase
    'advantage'
    """

    def skipped(pool: Pool, context: Context) -> jax.Array:
        return (pool.length > 0) & (pool.tokens[..., 0] == context.host.tokenizer.encode(end)[0])

    def reference_of(reference: jax.Array, pool: Pool, context: Context) -> jax.Array:
        thought = pool.judged & ~skipped(pool, context)
        first = group_mean(pool.correct, jnp.where(thought.any(axis=1, keepdims=True), thought, pool.judged))
        return jnp.where(jnp.isnan(reference[pool.prompt_id]), first, reference[pool.prompt_id])

    def apply(reference: jax.Array, pool: Pool, context: Context) -> tuple[jax.Array, Pool, Metrics]:
        members, direct = pool.finished[:, None] & pool.valid, skipped(pool, context)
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
