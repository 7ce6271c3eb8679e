"""Objectives that correct off-policy tokens themselves, with a ratio against the behaviour log-probs."""

import jax
import jax.numpy as jnp

from gfcr_jax.core import Origin, recorded
from gfcr_jax.errors import require
from gfcr_jax.objectives._losses import CLIPPED, TokenLoss, clipped, rollout_ratio, token_ratio
from gfcr_jax.objectives._objective import Batch, Objective, ratio

_EVERY_TRAINED_ORIGIN = Origin.SAMPLED, Origin.REPLAYED, Origin.STEERED


@recorded
def repo(clip_low: float = 0.2, clip_high: float = 0.2) -> Objective:
    """The loss of `grpo`, in which a replayed token's ratio is against the policy that sampled it.

        fresh token      r = exp(logprobs - old_logprobs)
        replayed token   r = exp(logprobs - behaviour_logprobs)

    Paper: "RePO: Replay-Enhanced Policy Optimization", https://arxiv.org/abs/2506.09340

    Args:
        clip_low: The ratio is clipped below at 1 - `clip_low`.
        clip_high: The ratio is clipped above at 1 + `clip_high`.

    The fresh token's ratio is 0.55 / 0.55, and the replayed one's is 0.55 / 0.5:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old, behaviour = np.log([[0.55, 0.55]]), np.log([[0.55, 0.55]]), np.log([[0.55, 0.5]])
    >>> origin = np.array([[gfcr.core.Origin.SAMPLED, gfcr.core.Origin.REPLAYED]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=behaviour, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool), origin=origin, weight=np.ones(1),
    ... )
    >>> losses, _ = gfcr.objectives.repo().token_loss(batch)
    >>> [round(each, 2) for each in losses[0].tolist()]
    [-1.0, -1.1]
    """
    token_loss = clipped(lambda batch: token_ratio(_as_old(batch, Origin.REPLAYED)), clip_low, clip_high)
    return Objective(
        token_loss=token_loss, average="rollout", needs_advantage=True, corrects=(Origin.REPLAYED,)
    )


@recorded
def exgrpo(shaping: float = 0.1) -> Objective:
    """An unclipped policy gradient, in which a replayed token's ratio is squashed to below 1.

        r = exp(logprobs - old_logprobs), w = exp(logprobs - behaviour_logprobs), and A is the advantage
        token loss = -A r if it is fresh, and -A w / (w + shaping) if it is replayed
        loss = sum(token losses) / (rollouts x max_new_tokens)

    Paper: "ExGRPO: Learning to Reason from Experience", https://arxiv.org/abs/2510.02245

    Args:
        shaping: The w at which the squashed ratio is 0.5.

    The fresh token has r = 1. The replayed one has w = 0.4, which gives 0.4 / (0.4 + 0.1):

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old, behaviour = np.log([[0.2, 0.2]]), np.log([[0.2, 0.2]]), np.log([[0.2, 0.5]])
    >>> origin = np.array([[gfcr.core.Origin.SAMPLED, gfcr.core.Origin.REPLAYED]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=behaviour, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool), origin=origin, weight=np.ones(1),
    ... )
    >>> losses, _ = gfcr.objectives.exgrpo().token_loss(batch)
    >>> [round(each, 2) for each in losses[0].tolist()]
    [-1.0, -0.8]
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
    """Clips the ratio to the behaviour policy around the value that it had at the start of the step.

        u = exp(logprobs - behaviour_logprobs), c = exp(old_logprobs - behaviour_logprobs)
        token loss = -min(u A, clip(u, c - clip, c + clip) A), where A is the advantage
        loss = sum(token losses) / tokens

    On-policy tokens have c = 1, which is PPO.

    Paper: "Squeeze the Soaked Sponge: Efficient Off-policy Reinforcement Finetuning for Large Language
    Model", https://arxiv.org/abs/2507.06892

    Args:
        clip: How far u may move from c.

    Both tokens have c = 2. Of u = 2.1 and u = 3, the second is clipped to 2.2:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old, behaviour = np.log([[0.42, 0.6]]), np.log([[0.4, 0.4]]), np.log([[0.2, 0.2]])
    >>> origin = np.array([[gfcr.core.Origin.REPLAYED, gfcr.core.Origin.REPLAYED]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=behaviour, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool), origin=origin, weight=np.ones(1),
    ... )
    >>> losses, _ = gfcr.objectives.remix().token_loss(batch)
    >>> [round(each, 2) for each in losses[0].tolist()]
    [-2.1, -2.2]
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
        corrects=_EVERY_TRAINED_ORIGIN,
    )


@recorded
def tapered(cap: float = 1.0) -> Objective:
    """A policy gradient in which a token counts less once it has become less likely, and never more.

        w = exp(logprobs - behaviour_logprobs), and A is the advantage
        token loss = -stop_gradient(min(w, cap)) x A x logprobs
        loss = sum(token losses) / tokens

    A larger cap would train a replayed success the harder the better it is already known.

    Paper: "Tapered Off-Policy REINFORCE: Stable and efficient reinforcement learning for LLMs",
    https://arxiv.org/abs/2503.14286

    Args:
        cap: The largest weight.

    The tokens have w = 0.5 and w = 2, so their gradients are -0.5 / 2 and -1 / 2:

    >>> import gfcr_jax as gfcr
    >>> import jax
    >>> import numpy as np
    >>> new, behaviour = np.log([[0.2, 0.8]]), np.log([[0.4, 0.4]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=new, behaviour_logprobs=behaviour, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool),
    ...     origin=np.zeros((1, 2)), weight=np.ones(1),
    ... )
    >>> objective = gfcr.objectives.tapered()
    >>> gradient = jax.grad(lambda logprobs: objective.loss(batch.replace(logprobs=logprobs))[0])(new)
    >>> [round(each, 2) for each in gradient[0].tolist()]
    [-0.25, -0.5]
    """
    require(cap >= 1, f"objectives.tapered: cap is the largest weight, so at least 1, not {cap}.")

    def token_loss(batch: Batch) -> TokenLoss:
        w = jax.lax.stop_gradient(ratio(batch.logprobs, batch.behaviour_logprobs))
        return -jnp.minimum(w, cap) * batch.advantage * batch.logprobs, {}

    return Objective(token_loss=token_loss, needs_advantage=True, corrects=_EVERY_TRAINED_ORIGIN)


@recorded
def dppo(limit: float = 0.2, cap: float = 20.0) -> Objective:
    """A policy gradient that stops once a token's probability, not its ratio, has moved far enough.

        p = exp(logprobs), q = exp(behaviour_logprobs), and A is the advantage
        token loss = -stop_gradient(min(p / q, cap)) x A x logprobs, or 0 if (p - q) sign(A) > limit
        loss = sum(token losses) / tokens

    PPO's clip holds back a rare token long before the distribution has changed much, and a common one late.

    Paper: "Rethinking the Trust Region in LLM Reinforcement Learning", https://arxiv.org/abs/2602.04879

    Args:
        limit: How far a probability may move in its advantage's direction.
        cap: The largest ratio.

    The first token has tripled and still learns, at 3 x -ln 0.03. The second has gained 0.3, and stops:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old = np.log([[0.03, 0.9]]), np.log([[0.01, 0.6]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=old, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool),
    ...     origin=np.zeros((1, 2)), weight=np.ones(1),
    ... )
    >>> losses, _ = gfcr.objectives.dppo().token_loss(batch)
    >>> [round(each, 2) for each in losses[0].tolist()]
    [10.52, 0.0]
    """
    require(limit > 0, f"objectives.dppo: limit must be above 0, not {limit}.")
    require(cap >= 1, f"objectives.dppo: cap is the largest ratio itself, so at least 1, not {cap}.")

    def token_loss(batch: Batch) -> TokenLoss:
        moved = jnp.exp(batch.logprobs) - jnp.exp(batch.behaviour_logprobs)
        is_far = moved * jnp.sign(batch.advantage) > limit
        w = jax.lax.stop_gradient(jnp.minimum(ratio(batch.logprobs, batch.behaviour_logprobs), cap))
        return jnp.where(is_far, 0, -w * batch.advantage * batch.logprobs), {CLIPPED: is_far}

    return Objective(token_loss=token_loss, needs_advantage=True, corrects=_EVERY_TRAINED_ORIGIN)


@recorded
def adaptthink(clip_low: float = 0.2, clip_high: float = 0.2) -> Objective:
    """The loss of `gspo`, for rollouts whose first token `control.think_or_not` chose.

        baseline = behaviour_logprobs for that steered token, and old_logprobs for the others
        s = exp(mean(logprobs - baseline)), and A is the advantage
        token loss = -min(s A, clip(s, 1 - clip_low, 1 + clip_high) A)

    Paper: "AdaptThink: Reasoning Models Can Learn When to Think", https://arxiv.org/abs/2505.13417

    Args:
        clip_low: The ratio is clipped below at 1 - `clip_low`.
        clip_high: The ratio is clipped above at 1 + `clip_high`.

    The steered token's ratio is 0.605 / 0.5 = 1.21 and the other's is 1, so s = 1.1:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old, behaviour = np.log([[0.605, 0.4]]), np.log([[0.605, 0.4]]), np.log([[0.5, 0.4]])
    >>> origin = np.array([[gfcr.core.Origin.STEERED, gfcr.core.Origin.SAMPLED]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=behaviour, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool), origin=origin, weight=np.ones(1),
    ... )
    >>> losses, _ = gfcr.objectives.adaptthink().token_loss(batch)
    >>> [round(each, 2) for each in losses[0].tolist()]
    [-1.1, -1.1]
    """
    token_loss = clipped(lambda batch: rollout_ratio(_as_old(batch, Origin.STEERED)), clip_low, clip_high)
    return Objective(
        token_loss=token_loss, average="rollout", needs_advantage=True, corrects=(Origin.STEERED,)
    )


def _as_old(batch: Batch, origin: int) -> Batch:
    """The batch with `behaviour_logprobs` as the `old_logprobs` of the tokens of this origin."""
    old: jax.Array = jnp.where(batch.origin == origin, batch.behaviour_logprobs, batch.old_logprobs)
    return batch.replace(old_logprobs=old)
