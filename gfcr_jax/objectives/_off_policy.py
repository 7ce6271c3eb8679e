"""Objectives that take the ratios of off-policy tokens against their behaviour log-probs themselves."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Origin, recorded
from gfcr_jax.errors import require
from gfcr_jax.objectives._losses import TokenLoss, clipped, rollout_ratio, token_ratio
from gfcr_jax.objectives._objective import Batch, Objective, ratio


@recorded
def repo(clip_low: float = 0.2, clip_high: float = 0.2) -> Objective:
    """GRPO, in which a replayed token's clipped ratio is against the log-prob of its day.

    >>> repo().corrects == (Origin.REPLAYED,)
    True
    """
    token_loss = clipped(lambda batch: token_ratio(_as_old(batch, Origin.REPLAYED)), clip_low, clip_high)
    return Objective(
        token_loss=token_loss, average="rollout", needs_advantage=True, corrects=(Origin.REPLAYED,)
    )


@recorded
def exgrpo(shaping: float = 0.1) -> Objective:
    """-r A for fresh tokens, and -A w / (w + `shaping`) for replayed ones, w = exp(logprobs - behaviour).

    Nothing is clipped. The sum is divided by rollouts x the token limit.
    """
    require(shaping > 0, f"objectives.exgrpo: shaping must be above 0, not {shaping}.")

    def token_loss(batch: Batch) -> TokenLoss:
        w = token_ratio(_as_old(batch, Origin.REPLAYED))
        return -batch.advantage * jnp.where(batch.origin == Origin.REPLAYED, w / (w + shaping), w), {}

    return Objective(
        token_loss=token_loss, average="constant", needs_advantage=True, corrects=(Origin.REPLAYED,)
    )


@recorded
def remix(clip: float = 0.2) -> Objective:
    """-min(u A, clip(u, c - `clip`, c + `clip`) A), averaged over tokens.

    u = exp(logprobs - behaviour) and c = exp(old - behaviour). On fresh tokens c is 1, which is PPO.
    """
    token_loss = clipped(
        lambda batch: ratio(batch.logprobs, batch.behaviour_logprobs),
        clip,
        clip,
        centre_of=lambda batch: ratio(batch.old_logprobs, batch.behaviour_logprobs),
    )
    return Objective(
        token_loss=token_loss,
        needs_advantage=True,
        corrects=(Origin.SAMPLED, Origin.REPLAYED, Origin.STEERED),
    )


@recorded
def adaptthink(clip_low: float = 0.2, clip_high: float = 0.2) -> Objective:
    """GSPO's one ratio a rollout, in which a steered token counts at the probability that chose it."""
    token_loss = clipped(lambda batch: rollout_ratio(_as_old(batch, Origin.STEERED)), clip_low, clip_high)
    return Objective(
        token_loss=token_loss, average="rollout", needs_advantage=True, corrects=(Origin.STEERED,)
    )


def _as_old(batch: Batch, origin: int) -> Batch:
    old: jax.Array = jnp.where(batch.origin == origin, batch.behaviour_logprobs, batch.old_logprobs)
    return batch.replace(old_logprobs=old)
