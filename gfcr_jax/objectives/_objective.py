"""What an objective is, and the parts that all share: importance weights, KL and averaging."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from gfcr_jax.core import Call, Origin
from gfcr_jax.errors import describe, require, require_function

Correction = Literal["truncate", "reject", "mask_stale", "none"]

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


class Batch(struct.PyTreeNode):
    """The n rollouts of one optimiser update. T is the configured limit on new tokens."""

    logprobs: jax.Array  # [n, T] under the weights being trained, with a gradient
    old_logprobs: jax.Array  # [n, T] under the weights at the start of the step
    behaviour_logprobs: jax.Array  # [n, T] recorded while sampling
    reference_logprobs: jax.Array | None  # [n, T] under the frozen reference, when KL is on
    advantage: jax.Array  # [n, T]
    mask: jax.Array  # [n, T] the tokens that count in the loss and its denominator
    origin: jax.Array  # [n, T] an Origin
    weight: jax.Array  # [n]
    entropy: jax.Array | None = None  # [n, T] of the distribution behind each of `logprobs`, with a gradient
    values: Mapping[str, jax.Array] | None = None  # the objective's `state`, and what its `survey` found


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """A loss for each token, and how to average it.

    REINFORCE, on two tokens with an advantage of 1 and log-probs of -1 and -2:

    >>> import gfcr_jax as gfcr
    >>> import numpy as np
    >>> new = old = np.array([[-1.0, -2.0]])
    >>> batch = gfcr.objectives.Batch(
    ...     logprobs=new, old_logprobs=old, behaviour_logprobs=old, reference_logprobs=None,
    ...     advantage=np.ones((1, 2)), mask=np.ones((1, 2), bool),
    ...     origin=np.zeros((1, 2)), weight=np.ones(1),
    ... )
    >>> reinforce = gfcr.objectives.Objective(token_loss=lambda b: (-b.advantage * b.logprobs, {}))
    >>> loss, _ = reinforce.loss(batch)
    >>> float(loss)
    1.5
    """

    token_loss: Callable[[Batch], tuple[jax.Array, dict[str, jax.Array]]]
    """Returns the `[n, T]` losses, and `[n, T]` statistics whose means over the trained tokens are logged.
    A rollout's losses may read only its own row of `logprobs`, `old_logprobs` and `entropy`. Rollouts are
    computed a few at a time, so the other rows may hold placeholders. To compare rows, use `survey`."""
    average: Literal["token", "rollout", "constant"] = "token"
    """Over all tokens; within each rollout and then over rollouts; or a sum divided by rollouts x T."""
    needs_advantage: bool = False
    """Declares that a rollout with no advantage has no loss, which lets the learner skip it."""
    corrects: tuple[int, ...] = ()
    """The origins for which `token_loss` takes its ratio against `behaviour_logprobs`. The learner gives
    those tokens no importance weight, which would correct them twice."""
    regulariser: Callable[[Batch], tuple[jax.Array, dict[str, jax.Array]]] | None = None
    """Like `token_loss`, for a further term. It is averaged over tokens, with no weight of any kind."""
    survey: Callable[[Batch], Mapping[str, jax.Array]] | None = None
    """Runs once before each update, and may compare all rows. Its `logprobs` and `entropy` are those at the
    start of the step. What it returns is in `Batch.values`. With one update a step it costs a pass."""
    state: Mapping[str, ArrayLike] | None = dataclasses.field(default=None, hash=False)
    """The first value of each array that lasts between updates. `Batch.values` has the current ones."""
    update: Callable[[Batch], Mapping[str, ArrayLike]] = lambda batch: {}
    """Runs after each update, with every row computed. Returns the parts of `state` that change."""
    made_by: Call | None = dataclasses.field(default=None, compare=False, repr=False)
    """Set by `gfcr.core.recorded`: the function that made it, and its arguments."""

    def __post_init__(self) -> None:
        require_function(self.token_loss, "The objective's token_loss", ("batch",))
        require(
            self.average in ("token", "rollout", "constant"),
            f"Objective: unknown average {self.average!r}. Use 'token', 'rollout' or 'constant'.",
        )
        require(
            not (self.regulariser and self.needs_advantage),
            "An objective with a regulariser has a loss where there is no advantage. Give it "
            "needs_advantage=False.",
        )

    def values_for(self, batch: Batch, state: Mapping[str, ArrayLike] | None = None) -> dict[str, jax.Array]:
        """`Batch.values` for an update, from a batch under the weights at the start of the step."""
        values = {name: jnp.asarray(value) for name, value in (state or self.state or {}).items()}
        return values | dict(self.survey(_sampled(batch).replace(values=values)) if self.survey else {})

    def next_state(self, batch: Batch) -> dict[str, jax.Array]:
        """`state` after the update on this batch."""
        assert batch.values is not None
        before = {name: batch.values[name] for name in self.state or ()}
        changed = self.update(_sampled(batch))
        for name, value in changed.items():
            require(
                name in before and jnp.shape(value) == before[name].shape,
                f"The objective's update returns {describe(value)} as {name!r}, which is not in its state "
                "with that shape. Give each value's first one in Objective(state=...).",
            )
        return before | {name: jnp.asarray(value, before[name].dtype) for name, value in changed.items()}

    def loss(
        self, batch: Batch, *, kl_weight: float = 0.0, correction: Correction = "none", cap: float = 2.0
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The average of weight x importance weight x token loss + `kl_weight` x k3, and its statistics.

        k3 = exp(d) - d - 1 with d = reference - logprobs. It is capped at 10, past which it has no gradient.

        The importance weight w = exp(old - behaviour) covers stale weights, stale KV and sampler rounding.
        "truncate" uses min(w, cap); "reject" zeroes tokens with w > cap but keeps them in the denominator.
        "mask_stale" truncates for replayed tokens and gives the rest 1, since the learner masks stale ones.

        A supervised token's loss is weight x advantage x cross-entropy, with no other term.
        """
        if batch.values is None:
            batch = batch.replace(values=self.values_for(jax.lax.stop_gradient(batch)))
        sampled = _sampled(batch)
        losses, statistics = _per_token(self.token_loss, "token_loss", sampled)
        is_supervised = batch.origin == Origin.SUPERVISED
        losses = jnp.where(is_supervised, -batch.advantage * batch.logprobs, losses) * batch.weight[:, None]
        if correction != "none":
            importance = jax.lax.stop_gradient(ratio(batch.old_logprobs, batch.behaviour_logprobs))
            bounded = jnp.where(importance > cap, 0 if correction == "reject" else cap, importance)
            exempt = jnp.isin(batch.origin, jnp.array(self.corrects, jnp.int8)) | is_supervised
            if correction == "mask_stale":
                exempt |= batch.origin != Origin.REPLAYED
            losses *= jnp.where(exempt, 1, bounded)
            statistics = statistics | {"sampling/importance_sampling_ratio/mean": importance}
        if kl_weight:
            assert batch.reference_logprobs is not None
            log_ratio = jnp.clip(batch.reference_logprobs - batch.logprobs, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
            k3 = jnp.minimum(jnp.expm1(log_ratio) - log_ratio, _MAX_KL)
            losses += kl_weight * jnp.where(has_kl(batch.origin), k3, 0)
            statistics = statistics | {"kl": k3}

        sums, counts = jnp.where(batch.mask, losses, 0).sum(axis=1), batch.mask.sum(axis=1)
        rollouts = jnp.maximum((counts > 0).sum(), 1)
        if self.average == "token":
            loss = sums.sum() / jnp.maximum(counts.sum(), 1)
        elif self.average == "rollout":
            loss = (sums / jnp.maximum(counts, 1)).sum() / rollouts
        else:
            loss = sums.sum() / (rollouts * batch.mask.shape[1])
        if self.regulariser:
            terms, more = _per_token(self.regulariser, "regulariser", sampled)
            loss += jnp.where(sampled.mask, terms, 0).sum() / jnp.maximum(sampled.mask.sum(), 1)
            statistics |= more
        return loss, statistics


def _sampled(batch: Batch) -> Batch:
    """The batch as an objective's functions see it: without the supervised tokens."""
    return batch.replace(mask=batch.mask & (batch.origin != Origin.SUPERVISED))


def _per_token(function: Any, role: str, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
    name = getattr(function, "__name__", type(function).__name__)
    where, shape = f"The objective's {role}, {name},", batch.logprobs.shape
    result: Any = function(batch)
    require(
        isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping),
        f"{where} must return (losses, statistics), where statistics is a dict, not {describe(result)}. "
        "With no statistics, end it with `return losses, {}`.",
    )
    losses, statistics = result
    require(
        _is_per_token(losses, shape) and jnp.issubdtype(losses.dtype, jnp.floating),
        f"{where} must return a float loss for each token, of the shape {shape}, not {describe(losses)}. "
        "Do not sum or average: Objective(average=...) does that.",
    )
    for key, values in statistics.items():
        require(
            isinstance(key, str) and (_is_per_token(values, shape) or _is_number(values)),
            f"{where} reports {describe(values)} as {key!r}. A statistic has a name, and is a number or "
            f"an array of the shape {shape}. For a value a rollout, give values[:, None].",
        )
    return losses, dict(statistics)


def _is_per_token(values: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(values, jax.Array | np.ndarray) and values.shape in (shape, (shape[0], 1))


def _is_number(value: Any) -> bool:
    return jnp.isscalar(value) and not isinstance(value, str)


def has_kl(origin: jax.Array) -> jax.Array:
    """The tokens in the KL term. k3 estimates the KL only on the policy's own samples."""
    return (origin != Origin.REPLAYED) & (origin != Origin.SUPERVISED)


def ratio(logprobs: jax.Array, baseline: jax.Array) -> jax.Array:
    """exp(logprobs - baseline), kept finite."""
    return jnp.exp(jnp.clip(logprobs - baseline, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))
