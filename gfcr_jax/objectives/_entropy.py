"""Entropy control: additions to any objective, and two losses that spare the tokens that drain entropy."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.core import recorded
from gfcr_jax.errors import describe, require, require_shares
from gfcr_jax.objectives._losses import TokenLoss, clipped, grpo, token_ratio
from gfcr_jax.objectives._objective import Batch, Objective

# Two passes of the same weights differ by rounding, and |x| would turn that into a gradient of full size.
_ROUNDING = 1e-4


@recorded
def entropy_bonus(objective: Objective | None = None, *, weight: float = 0.001) -> Objective:
    """Rewards uncertainty at every trained token, in flat groups too.

        loss = the objective's loss - weight x mean(entropy)

    Paper: "Asynchronous Methods for Deep Reinforcement Learning", https://arxiv.org/abs/1602.01783

    Args:
        objective: By default `grpo()`.
        weight: A negative one lowers the entropy.

    GRPO's loss is -1 here, and the mean entropy is 0.3:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old = np.log([[0.5, 0.5]]), np.log([[0.5, 0.5]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=old, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool),
    ...     origin=np.zeros((1, 2)), weight=np.ones(1),
    ...     entropy=np.array([[0.1, 0.5]]),
    ... )
    >>> loss, _ = gfcr.objectives.entropy_bonus(weight=0.1).loss(batch)
    >>> round(float(loss), 3)
    -1.03
    """
    return _regularised(_base("entropy_bonus", objective), lambda batch: (-weight * _entropy(batch), {}))


@recorded
def target_entropy(
    objective: Objective | None = None, *, target: float = 0.2, step: float = 0.005, max_weight: float = 1.0
) -> Objective:
    """An entropy bonus that is on only while the entropy is low, and grows for as long as that lasts.

        after each update, with H its mean entropy:
            weight = clip(weight + step if H <= target, else weight - step, 0, max_weight)
        the next loss = the objective's loss - weight x mean(entropy) if H <= target, else the objective's

    The weight starts at 0, is saved with the run, and is logged as `entropy_bonus/weight`.

    Paper: "Skywork Open Reasoner 1 Technical Report", https://arxiv.org/abs/2505.22312

    Args:
        objective: By default `grpo()`.
        target: In nats a token. Choose it near the `entropy` that the run logs at its start.
        step: How much the weight changes in an update.
        max_weight: The largest weight.

    The mean entropy is 0.3, which is below the target, so the next update has a weight of 0.1:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old = np.log([[0.5, 0.5]]), np.log([[0.5, 0.5]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=old, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool),
    ...     origin=np.zeros((1, 2)), weight=np.ones(1),
    ...     entropy=np.array([[0.1, 0.5]]),
    ... )
    >>> objective = gfcr.objectives.target_entropy(target=0.4, step=0.1)
    >>> state = objective.next_state(batch.replace(values=objective.values_for(batch)))
    >>> [round(float(objective.loss(each)[0]), 3) for each in (batch, batch.replace(values=state))]
    [-1.0, -1.03]
    """
    require(
        min(target, step, max_weight) > 0,
        f"objectives.target_entropy: target, step and max_weight must be above 0, not {target}, {step} and "
        f"{max_weight}.",
    )
    base = _base("target_entropy", objective)

    def bonus(batch: Batch) -> TokenLoss:
        weight = _value(batch, "entropy_weight") * _value(batch, "entropy_is_low")
        return -weight * _entropy(batch), {"entropy_bonus/weight": weight}

    def update(batch: Batch) -> dict[str, Any]:
        is_low = _entropy(batch).mean(where=batch.mask) <= target
        weight = jnp.clip(_value(batch, "entropy_weight") + jnp.where(is_low, step, -step), 0, max_weight)
        return {**base.update(batch), "entropy_weight": weight, "entropy_is_low": is_low}

    state = {**(base.state or {}), "entropy_weight": 0.0, "entropy_is_low": False}
    return dataclasses.replace(_regularised(base, bonus), state=state, update=update)


@recorded
def top_entropy(objective: Objective | None = None, *, share: float = 0.2) -> Objective:
    """Trains only the tokens at which the policy is least sure. The others stay in the denominator.

        token loss = the objective's if entropy >= the update's quantile at 1 - share, else 0

    The entropies are those at the start of the step.

    Paper: "Beyond the 80/20 Rule: High-Entropy Minority Tokens Drive Effective Reinforcement Learning for LLM
    Reasoning", https://arxiv.org/abs/2506.01939

    Args:
        objective: By default `grpo()`.
        share: Of the update's tokens.

    Only the second token is trained, so GRPO's loss of -1 is halved:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old = np.log([[0.5, 0.5]]), np.log([[0.5, 0.5]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=old, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool),
    ...     origin=np.zeros((1, 2)), weight=np.ones(1),
    ...     entropy=np.array([[0.1, 0.5]]),
    ... )
    >>> loss, _ = gfcr.objectives.top_entropy(share=0.5).loss(batch)
    >>> round(float(loss), 3)
    -0.5
    """
    require_shares("objectives.top_entropy", share=share)
    base = _base("top_entropy", objective)

    def survey(batch: Batch) -> dict[str, jax.Array]:
        least = jnp.nanquantile(jnp.where(batch.mask, _entropy(batch), jnp.nan), 1 - share)
        return {**(base.survey(batch) if base.survey else {}), "is_uncertain": _entropy(batch) >= least}

    def token_loss(batch: Batch) -> TokenLoss:
        (losses, statistics), kept = base.token_loss(batch), _value(batch, "is_uncertain")
        return jnp.where(kept, losses, 0), statistics | {"top_entropy/kept": kept}

    return dataclasses.replace(base, token_loss=token_loss, survey=survey)


@recorded
def clip_cov(
    share: float = 2e-4, *, low: float = 1.0, high: float = 5.0, clip_low: float = 0.2, clip_high: float = 0.2
) -> Objective:
    """PPO's loss, without a few of the likely tokens that have a high advantage. Those lower entropy most.

        c = (old_logprobs - their mean) x (advantage - its mean), over the update's tokens
        max(1, share x tokens) are drawn from those with low < c < high, and get no loss
        loss = sum(token losses) / tokens

    Paper: "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models",
    https://arxiv.org/abs/2505.22617

    Args:
        share: Of the update's tokens.
        low: The least c of a token that may be drawn.
        high: The most.
        clip_low: The ratio is clipped below at 1 - `clip_low`.
        clip_high: The ratio is clipped above at 1 + `clip_high`.

    The mean log-prob is -1.92, so c is 3.62, 0.39 and 2.69. Only the first lies between 3 and 5:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old = np.log([[0.9, 0.1, 0.035]]), np.log([[0.9, 0.1, 0.035]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=old, reference_logprobs=None,
    ...     advantage=np.array([[2.0, -1, -1]]), mask=np.ones((1, 3), bool),
    ...     origin=np.zeros((1, 3)), weight=np.ones(1),
    ... )
    >>> loss, _ = gfcr.objectives.clip_cov(low=3).loss(batch)
    >>> round(float(loss), 3)
    0.667
    """
    require_shares("objectives.clip_cov", share=share)
    require(low < high, f"objectives.clip_cov: low must be below high, not {low} and {high}.")
    ppo = clipped(token_ratio, clip_low, clip_high)

    def survey(batch: Batch) -> dict[str, jax.Array]:
        covariance = _covariance(batch)
        lots = jax.random.uniform(jax.random.key(_value(batch, "clip_cov_draws")), covariance.shape)
        in_band = batch.mask & (low < covariance) & (covariance < high)
        return {"is_spared": _largest(lots, in_band, share * batch.mask.sum())}

    def token_loss(batch: Batch) -> TokenLoss:
        (losses, statistics), spared = ppo(batch), _value(batch, "is_spared")
        return jnp.where(spared, 0, losses), statistics | {"clip_cov/spared": spared}

    return Objective(
        token_loss=token_loss,
        needs_advantage=True,
        survey=survey,
        state={"clip_cov_draws": 0},
        update=lambda batch: {"clip_cov_draws": _value(batch, "clip_cov_draws") + 1},
    )


@recorded
def kl_cov(share: float = 2e-3, *, weight: float = 1.0) -> Objective:
    """An unclipped policy gradient that holds back the tokens that lower entropy most.

        c = (old_logprobs - their mean) x (advantage - its mean), over the update's tokens
        d = logprobs - old_logprobs, and A is the advantage
        token loss = -A exp(d), plus weight x |d| for the max(1, share x tokens) with the largest c
        loss = sum(token losses) / tokens

    With one update a step d is 0, so it needs `learner.minibatches` or `learner.num_iterations` above 1.

    Paper: "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models",
    https://arxiv.org/abs/2505.22617

    Args:
        share: Of the update's tokens. The paper has this for a 7B model, and a tenth of it for a 32B one.
        weight: Of the penalty.

    The first token has the largest c. Its ratio is 1.5, so its loss is -2 x 1.5 + ln 1.5:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new, old = np.log([[0.9, 0.1, 0.1]]), np.log([[0.6, 0.1, 0.1]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=old, reference_logprobs=None,
    ...     advantage=np.array([[2.0, -1, -1]]), mask=np.ones((1, 3), bool),
    ...     origin=np.zeros((1, 3)), weight=np.ones(1),
    ... )
    >>> loss, _ = gfcr.objectives.kl_cov().loss(batch)
    >>> round(3 * float(loss), 3)
    -0.595
    """
    require_shares("objectives.kl_cov", share=share)
    require(weight >= 0, f"objectives.kl_cov: weight must be 0 or more, not {weight}.")

    def survey(batch: Batch) -> dict[str, jax.Array]:
        return {"is_held": _largest(_covariance(batch), batch.mask, share * batch.mask.sum())}

    def token_loss(batch: Batch) -> TokenLoss:
        distance = jnp.abs(batch.logprobs - batch.old_logprobs)
        penalty = jnp.where(_value(batch, "is_held") & (distance > _ROUNDING), weight * distance, 0)
        return penalty - batch.advantage * token_ratio(batch), {"kl_cov/penalty": penalty}

    return Objective(token_loss=token_loss, survey=survey)


def _base(owner: str, objective: Objective | None) -> Objective:
    require(
        objective is None or isinstance(objective, Objective),
        f"objectives.{owner} adds to an objective, such as objectives.dapo(), not {describe(objective)}. "
        "Give its numbers by name.",
    )
    return objective or grpo()


def _regularised(base: Objective, term: Any) -> Objective:
    def regulariser(batch: Batch) -> TokenLoss:
        earlier, statistics = base.regulariser(batch) if base.regulariser else (0, {})
        own, more = term(batch)
        return earlier + own, statistics | more

    return dataclasses.replace(base, regulariser=regulariser, needs_advantage=False)


def _entropy(batch: Batch) -> jax.Array:
    assert batch.entropy is not None, "This objective reads Batch.entropy."
    return jnp.asarray(batch.entropy)


def _value(batch: Batch, name: str) -> jax.Array:
    assert batch.values is not None, "Call the objective's loss, which fills in Batch.values."
    return batch.values[name]


def _covariance(batch: Batch) -> jax.Array:
    """[n, T] Each token's part in the covariance of log-prob and advantage, by which entropy falls."""
    logprobs, advantage = (x - jnp.mean(x, where=batch.mask) for x in (batch.old_logprobs, batch.advantage))
    return logprobs * advantage


def _largest(values: jax.Array, where: jax.Array, count: jax.Array) -> jax.Array:
    """[n, T] Marks the largest of the marked values: `count` rounded down, but at least one."""
    order = jnp.argsort(jnp.where(where, -values, jnp.inf), axis=None)
    is_among = jnp.arange(order.size) < jnp.maximum(jnp.floor(count), 1)
    return where & jnp.zeros(order.size, bool).at[order].set(is_among).reshape(where.shape)
