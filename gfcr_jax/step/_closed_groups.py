"""Statistics over every fresh rollout whose group closed, so that no filter flatters them."""

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import Mean, Metrics, Pool, Status, is_flat
from gfcr_jax.step._live_tokens import over_live_tokens
from gfcr_jax.step._mix import Mix


def describe_closed(pool: Pool) -> Metrics:
    members, rewarded, judged = _members(pool, pool.closed)
    sampled = members.sum(axis=1)
    compared = sampled > 1  # a screen closes groups of one, which are neither flat nor mixed
    some_correct = compared & (judged & pool.correct).any(axis=1)
    some_wrong = compared & (judged & ~pool.correct).any(axis=1)
    out_of_room = (pool.status == Status.TRUNCATED) & (pool.length >= pool.budget)  # and not pruned
    return {
        **_headline(pool, pool.closed),
        "groups/single": (sampled == 1).sum(),
        "groups/replayed": (pool.closed & (sampled == 0)).sum(),
        "groups/all_correct": (some_correct & ~some_wrong).sum(),
        "groups/all_wrong": (some_wrong & ~some_correct).sum(),
        "groups/at_member_limit": (pool.closed & (pool.wanted > sampled)).sum(),
        "frac_reward_zero_std": Mean.of(
            is_flat(pool.reward, rewarded), where=compared & rewarded.any(axis=1)
        ),
        "completions/clipped_ratio": Mean.of(out_of_room, where=members),
        **_length_histogram(pool, members),
        **_repeats(pool, judged),
    }


def describe_sources(pool: Pool, mix: Mix) -> Metrics:
    source = mix.source(pool.prompt_id)
    return {
        f"sources/{name}/{key}": value
        for index, name in enumerate(mix.names)
        for key, value in _headline(pool, pool.closed & (source == index)).items()
    }


def _members(pool: Pool, rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """[R, G] The fresh rollouts of these rows, those of them with a reward, and those with an outcome."""
    members = rows[:, None] & pool.fresh
    return members, members & (jnp.isfinite(pool.score) | ~pool.scored), members & pool.judged


def _headline(pool: Pool, rows: jax.Array) -> Metrics:
    members, rewarded, judged = _members(pool, rows)
    return {
        "groups/closed": rows.sum(),
        "reward": Mean.of(pool.reward, where=rewarded),
        "accuracy": Mean.of(pool.correct, where=judged),
        "completions/mean_length": Mean.of(pool.length, where=members),
    }


def _length_histogram(pool: Pool, members: jax.Array) -> Metrics:
    """Each bin ends at a power of two."""
    ends = [2**power for power in range(1, max(pool.tokens.shape[-1] - 1, 1).bit_length() + 1)]
    bins = jnp.searchsorted(np.array(ends), pool.length, method="compare_all")
    return {f"completions/length_up_to/{end}": (members & (bins == i)).sum() for i, end in enumerate(ends)}


def _hashes(pool: Pool) -> jax.Array:
    """[R, G] A hash of each rollout's tokens."""
    factors = np.random.default_rng(0).integers(2**32, size=pool.tokens.shape[-1], dtype=np.uint32) | 1
    return jnp.sum((pool.tokens + 1).astype(jnp.uint32) * factors, axis=-1, where=pool.token_mask)


def _repeats(pool: Pool, judged: jax.Array) -> Metrics:
    """The rollouts with the tokens of an earlier member, and those of them that got another outcome."""
    hashes = over_live_tokens(_hashes, pool)
    earlier = np.tri(judged.shape[1], k=-1, dtype=bool)
    twins = earlier & judged[:, :, None] & judged[:, None] & (hashes[:, :, None] == hashes[:, None])
    repeated, original = twins.any(axis=-1), twins.argmax(axis=-1)
    agrees = jnp.isclose(pool.outcome, jnp.take_along_axis(pool.outcome, original, axis=1), atol=1e-3)
    return {
        "rollouts/judged": judged.sum(),
        "rollouts/repeated": repeated.sum(),
        "rollouts/repeated/scored_differently": (repeated & ~agrees).sum(),
    }
