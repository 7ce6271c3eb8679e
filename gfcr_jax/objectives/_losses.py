"""The named objectives. In the formulas, A is the advantage and r = exp(logprobs - old_logprobs)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gfcr_jax.core import recorded
from gfcr_jax.errors import require
from gfcr_jax.objectives._objective import Batch, Objective, ratio

TokenLoss = tuple[jax.Array, dict[str, jax.Array]]
CLIPPED = "clip_ratio/region_mean"
_MAX_SEQUENCE_LOG_RATIO = 10.0


@recorded
def grpo(clip_low: float = 0.2, clip_high: float = 0.2, *, dual_clip: float | None = None) -> Objective:
    """-min(r A, clip(r, 1 - clip_low, 1 + clip_high) A), averaged within each rollout, then over rollouts.

    With `dual_clip` = c, a token with A < 0 loses at most -c A.

    >>> grpo().average
    'rollout'
    """
    token_loss = clipped(token_ratio, clip_low, clip_high, dual_clip)
    return Objective(token_loss=token_loss, average="rollout", needs_advantage=True)


@recorded
def dapo(clip_low: float = 0.2, clip_high: float = 0.28, *, dual_clip: float | None = None) -> Objective:
    """GRPO's token loss with a higher upper clip, averaged over all the update's tokens."""
    token_loss = clipped(token_ratio, clip_low, clip_high, dual_clip)
    return Objective(token_loss=token_loss, average="token", needs_advantage=True)


@recorded
def dr_grpo(clip_low: float = 0.2, clip_high: float = 0.2, *, dual_clip: float | None = None) -> Objective:
    """GRPO's token loss, summed and divided by rollouts x the token limit, so that length has no say."""
    token_loss = clipped(token_ratio, clip_low, clip_high, dual_clip)
    return Objective(token_loss=token_loss, average="constant", needs_advantage=True)


@recorded
def gspo(clip_low: float = 3e-4, clip_high: float = 4e-4) -> Objective:
    """GRPO with one ratio a rollout: the geometric mean of its tokens' r."""
    token_loss = clipped(rollout_ratio, clip_low, clip_high, None)
    return Objective(token_loss=token_loss, average="rollout", needs_advantage=True)


@recorded
def cispo(cap: float = 5.0) -> Objective:
    """-stop_gradient(min(r, cap)) A logprobs, averaged over tokens. Capped tokens keep a gradient."""
    require(cap >= 1, f"objectives.cispo: cap is the largest ratio itself, so at least 1, not {cap}.")

    def token_loss(batch: Batch) -> TokenLoss:
        r = jax.lax.stop_gradient(token_ratio(batch))
        return -jnp.minimum(r, cap) * batch.advantage * batch.logprobs, {CLIPPED: r > cap}

    return Objective(token_loss=token_loss, average="token", needs_advantage=True)


def token_ratio(batch: Batch) -> jax.Array:
    return ratio(batch.logprobs, batch.old_logprobs)


def rollout_ratio(batch: Batch) -> jax.Array:
    """The rollout's ratio in value, with each token's own gradient, so per-token advantages work too."""
    total = jnp.where(batch.mask, batch.logprobs - batch.old_logprobs, 0).sum(axis=1, keepdims=True)
    mean = jax.lax.stop_gradient(total) / jnp.maximum(batch.mask.sum(axis=1, keepdims=True), 1)
    log_ratio = batch.logprobs - jax.lax.stop_gradient(batch.logprobs) + mean
    return jnp.exp(jnp.minimum(log_ratio, _MAX_SEQUENCE_LOG_RATIO))


def clipped(
    ratio_of: Callable[[Batch], jax.Array],
    low: float,
    high: float,
    dual_clip: float | None = None,
    centre_of: Callable[[Batch], jax.Array | float] = lambda batch: 1.0,
) -> Callable[[Batch], TokenLoss]:
    require(low >= 0 and high >= 0, f"clip_low and clip_high must be 0 or more, not {low} and {high}.")
    require(dual_clip is None or dual_clip > 1, f"dual_clip must be above 1, not {dual_clip}.")

    def token_loss(batch: Batch) -> TokenLoss:
        r, centre, advantages = ratio_of(batch), centre_of(batch), batch.advantage
        plain, limited = -r * advantages, -jnp.clip(r, centre - low, centre + high) * advantages
        loss = jnp.where(limited > plain, limited, plain)
        if dual_clip is not None:
            loss = jnp.where(advantages < 0, jnp.minimum(loss, -dual_clip * advantages), loss)
        return loss, {CLIPPED: limited > plain}

    return token_loss
