"""Statistics over every fresh rollout whose group closed, so that no filter flatters them."""

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import Mean, Metrics, Pool, Status, is_flat


def describe_closed(pool: Pool) -> Metrics:
    members = pool.closed[:, None] & pool.fresh
    rewarded = members & (jnp.isfinite(pool.score) | ~pool.scored)
    judged = members & pool.judged
    some_correct, some_wrong = ((judged & kind).any(axis=1) for kind in (pool.correct, ~pool.correct))
    out_of_room = (pool.status == Status.TRUNCATED) & (pool.length >= pool.budget)  # and not pruned
    return {
        "groups/closed": pool.closed.sum(),
        "groups/all_correct": (some_correct & ~some_wrong).sum(),
        "groups/all_wrong": (some_wrong & ~some_correct).sum(),
        "groups/at_member_limit": (pool.closed & (pool.wanted > pool.fresh.sum(axis=1))).sum(),
        "reward": Mean.of(pool.reward, where=rewarded),
        "accuracy": Mean.of(pool.correct, where=judged),
        "frac_reward_zero_std": Mean.of(is_flat(pool.reward, rewarded), where=members.any(axis=1)),
        "completions/mean_length": Mean.of(pool.length, where=members),
        "completions/clipped_ratio": Mean.of(out_of_room, where=members),
        **_length_histogram(pool, members),
        **_repeats(pool, judged),
    }


def _length_histogram(pool: Pool, members: jax.Array) -> Metrics:
    """Each bin ends at a power of two."""
    ends = [2**power for power in range(1, max(pool.tokens.shape[-1] - 1, 1).bit_length() + 1)]
    bins = jnp.searchsorted(np.array(ends), pool.length, method="compare_all")
    return {f"completions/length_up_to/{end}": (members & (bins == i)).sum() for i, end in enumerate(ends)}


def _repeats(pool: Pool, judged: jax.Array) -> Metrics:
    """The rollouts with the tokens of an earlier member, and those of them that got another outcome."""
    factors = np.random.default_rng(0).integers(2**32, size=pool.tokens.shape[-1], dtype=np.uint32) | 1
    hashes = jnp.sum((pool.tokens + 1).astype(jnp.uint32) * factors, axis=-1, where=pool.token_mask)
    earlier = np.tri(judged.shape[1], k=-1, dtype=bool)
    twins = earlier & judged[:, :, None] & judged[:, None] & (hashes[:, :, None] == hashes[:, None])
    repeated, original = twins.any(axis=-1), twins.argmax(axis=-1)
    agrees = jnp.isclose(pool.outcome, jnp.take_along_axis(pool.outcome, original, axis=1), atol=1e-3)
    return {
        "rollouts/judged": judged.sum(),
        "rollouts/repeated": repeated.sum(),
        "rollouts/repeated/scored_differently": (repeated & ~agrees).sum(),
    }
