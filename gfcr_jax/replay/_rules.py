"""The named rules of `replay.reuse_members`. Each maps a pool and the context to a value for every member."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Pool, group_mean, group_std, top_members
from gfcr_jax.errors import require

Rule = Callable[[Pool, Context], jax.Array]


def storing(rule: str | Rule) -> Rule:
    """Which members of the finished groups to store."""
    named: dict[str, Rule] = {
        "all": lambda pool, _: pool.valid,
        "correct": lambda pool, _: pool.correct,
        "correct_of_mixed": lambda pool, _: (
            pool.correct & (pool.judged & ~pool.correct).any(1, keepdims=True)
        ),
    }
    return _resolve("store", rule, named)


def retrieving(rule: str | Rule, count: int | None) -> Rule:
    """The priority of each stored rollout. They are ordered oldest first, and ties go to the older."""
    named: dict[str, Rule] = {
        "recent": lambda stored, _: jnp.cumsum(stored.length > 0, axis=1),
        "random": lambda stored, context: jax.random.uniform(context.key, stored.length.shape),
        "highest_reward": lambda stored, _: stored.reward,
        "most_varied": lambda stored, context: _most_varied(stored, count or context.spec.group_size),
        "lowest_entropy": _lowest_entropy,
    }
    return _resolve("retrieve", rule, named)


def evicting(rule: str | Rule) -> Rule:
    """The priority of each stored rollout for eviction. Of equals, the older is evicted first."""
    named: dict[str, Rule] = {
        "oldest": lambda stored, _: jnp.zeros_like(stored.reward),
        "lowest_reward": lambda stored, _: -stored.reward,
        "most_reused": lambda stored, _: stored.reuses,
    }
    return _resolve("evict", rule, named)


def _resolve(argument: str, rule: str | Rule, named: dict[str, Rule]) -> Rule:
    require(
        callable(rule) or rule in list(named),
        f"replay.reuse_members: {argument} is {rule!r}. Use {', '.join(named)}, or f(pool, context).",
    )
    return rule if callable(rule) else named[rule]


def _lowest_entropy(stored: Pool, context: Context) -> jax.Array:
    live = stored.length > 0
    _, entropy = context.score(stored, live & (live.sum(axis=1, keepdims=True) > 1))
    return -entropy.sum(axis=-1) / jnp.maximum(stored.length, 1)


def _most_varied(stored: Pool, count: int) -> jax.Array:
    """Marks the `count` stored rollouts whose rewards have the greatest variance.

    That subset is always the j lowest rewards and the `count` - j highest, so it is enough to try each j.
    """
    live = stored.length > 0

    def subset(lowest: jax.Array) -> jax.Array:
        low = top_members(-stored.reward, live, lowest)
        return low | top_members(stored.reward, live & ~low, count - lowest)

    subsets = jax.vmap(subset)(jnp.arange(count + 1))
    spread = group_std(stored.reward, subsets)
    # A tie goes to the larger mean reward. The tolerance keeps rounding from deciding it.
    tied = spread >= spread.max(axis=0) * (1 - 1e-5)
    best = jnp.where(tied, group_mean(stored.reward, subsets), -jnp.inf).argmax(axis=0)
    return subsets[best, jnp.arange(len(best))]
