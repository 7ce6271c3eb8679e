"""The policy update: minibatches of groups, each differentiated one packed microbatch at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import DTypeLike

from gfcr_jax.core import Mean, Metrics, Origin, Pool, PromptTable, Status, map_rows
from gfcr_jax.errors import require
from gfcr_jax.models import Sums, full_precision, unstacked
from gfcr_jax.objectives import Batch, Correction, Objective, has_kl
from gfcr_jax.step._collector import sampled_tokens
from gfcr_jax.step._forward import Microbatch, PackedForward, Tables
from gfcr_jax.step._live_tokens import over_live_tokens
from gfcr_jax.step._policy import Params, Policy

AppliedRate = Callable[[Any], Mean | None]
"""From the optimiser's state after an update to that update's rate, or None if the rate cannot be known."""

_NO_LINE_SEARCH = (
    "optimizer.algorithm does a line search, which would rerun the whole batch for each trial. "
    "Switch that off, as in functools.partial(optax.lbfgs, linesearch=None)."
)


class Extras(struct.PyTreeNode):
    """What the update keeps between steps beside the weights and the optimiser. Most runs have nothing."""

    objective: dict[str, jax.Array] = dataclasses.field(default_factory=dict)  # `Objective.state`
    reference: Params | None = None  # the trainable weights of a reference that moves


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner:
    """The static settings of the update."""

    objective: Objective
    optimizer: optax.GradientTransformationExtraArgs
    forward: PackedForward
    minibatches: int = 1
    num_iterations: int = 1
    kl_weight: float = 0.0
    reference_every: int = 0
    reference_mix: float = 1.0
    correction: Correction = "truncate"
    correction_cap: float = 2.0
    skip_zero_advantage: bool = True
    applied_rate: AppliedRate = lambda opt_state: None

    def loss_mask(self, batch: Pool, version: jax.Array) -> jax.Array:
        """[B, G, T] The tokens in the loss. It comes from lengths and origins, never from token ids."""
        mask = batch.written & (batch.weight != 0)[..., None]
        is_asked_for = (batch.origin == Origin.REPLAYED) | (batch.origin == Origin.SUPERVISED)
        current = (batch.version == version) | is_asked_for
        return mask & current if self.correction == "mask_stale" else mask

    def first_extras(self, params: Params, dtype: DTypeLike) -> Extras:
        """What the update keeps between steps, before the first."""
        reference = jax.tree.map(lambda w: w.astype(dtype), params) if self.reference_every else None
        return Extras(jax.tree.map(jnp.asarray, dict(self.objective.state or {})), reference)

    def with_due_reference(self, extras: Extras, params: Params, step: jax.Array, ended: jax.Array) -> Extras:
        """Moves the reference towards the policy, if that is due after `step` and the step has `ended`."""
        if not self.reference_every:
            return extras

        def mixed(old: jax.Array, new: jax.Array) -> jax.Array:
            return (self.reference_mix * new + (1 - self.reference_mix) * old.astype(new.dtype)).astype(
                old.dtype
            )

        is_due = ended & (step % self.reference_every == 0)
        moved = jax.lax.cond(
            is_due, lambda old: jax.tree.map(mixed, old, params), lambda old: old, extras.reference
        )
        return extras.replace(reference=moved)

    def learn(
        self,
        params: Params,
        opt_state: Any,
        policy: Policy,
        batch: Pool,
        prompts: PromptTable,
        version: jax.Array,
        extras: Extras | None = None,
    ) -> tuple[Params, Any, Metrics, Extras]:
        """In each pass over the batch, takes an update for each minibatch that can give a gradient."""
        extras = extras or self.first_extras(params, policy.dtype)
        mask = self.loss_mask(batch, version)
        in_loss, informative = over_live_tokens(functools.partial(self._rollouts_in_loss, version), batch)
        always_moves = bool(self.kl_weight) or not self.objective.needs_advantage
        moving = in_loss if always_moves else informative
        computed = mask & moving[..., None] if self.skip_zero_advantage else mask

        # With one update the weights being trained are the old ones, which saves a forward pass.
        start, reference, forward_tokens = None, None, 0
        if self.minibatches * self.num_iterations > 1 or self.objective.survey:
            wanted = mask if self.objective.survey else computed
            start, forward_tokens = _scores(self._replaying, policy.model(params), batch, prompts, wanted)
        if self.kl_weight:
            model = policy.reference(params) if extras.reference is None else policy.model(extras.reference)
            (reference, _), tokens = _scores(self.forward, model, batch, prompts, computed)
            forward_tokens += tokens

        rows = batch.replace(next_id=None, failed=None)
        dealt = jax.tree.map(self._deal, (rows, moving, mask, computed, start, reference))

        def update(carry: tuple, minibatch: jax.Array) -> tuple[tuple, tuple]:
            columns, moving, *tables = jax.tree.map(lambda column: column[minibatch], dealt)
            part = map_rows(lambda _, column: column, batch, columns)
            gradients, loss, scores, metrics, own_state = self.gradients(
                carry[0], policy, part, prompts, *tables, own_state=carry[2]
            )
            norm, gradients = optax.tree.norm(gradients), unstacked(gradients)
            wanted, finite = moving.any(), jnp.isfinite(norm)

            def move(params: Params, opt_state: Any, _: Any) -> tuple:
                updates, opt_state = self._optimizer_update(gradients, params, opt_state, loss)
                return optax.apply_updates(params, updates), opt_state, own_state

            # Adam would move on a zero gradient, and never recover from a NaN. Choosing with `where` would
            # make XLA copy the optimiser's state.
            carry = jax.lax.cond(wanted & finite, move, lambda *unmoved: unmoved, *carry)
            metrics |= {
                "loss": Mean.of(loss, where=part.ready.any()),
                "grad_norm": Mean.of(norm, where=wanted),
                "updates": (wanted & finite).astype(jnp.int32),
                "updates/non_finite": (wanted & ~finite).astype(jnp.int32),
            }
            if (rate := self.applied_rate(carry[1])) is not None:
                metrics["learning_rate"] = Mean.of(rate.value, where=wanted & finite & (rate.count > 0))
            return carry, (scores if start is None else None, metrics)

        turns = jnp.tile(jnp.arange(self.minibatches), self.num_iterations)
        first = params, opt_state, extras.objective
        (params, opt_state, own_state), (scores, metrics) = jax.lax.scan(update, first, turns)
        metrics = jax.tree.map(lambda per_update: per_update.sum(axis=0), metrics)
        if start is not None or reference is not None:
            metrics["microbatches/forward_tokens"] = forward_tokens
        logprobs, entropy = start or (table[0] for table in scores)
        metrics |= over_live_tokens(
            functools.partial(_describe_tokens, version), batch, computed, logprobs, entropy
        )
        metrics["groups/informative"] = informative.any(axis=-1).sum()
        return params, opt_state, metrics, extras.replace(objective=own_state)

    def gradients(
        self,
        params: Params,
        policy: Policy,
        batch: Pool,
        prompts: PromptTable,
        mask: jax.Array,
        computed: jax.Array,
        start: Tables | None = None,
        reference: jax.Array | None = None,
        *,
        own_state: dict[str, jax.Array] | None = None,
    ) -> tuple[Params, jax.Array, Tables, Metrics, dict[str, jax.Array]]:
        """One minibatch's gradient with its layers stacked, loss, tables, statistics and objective's state.

        The objective always sees the whole minibatch, with the log-probs of other microbatches as constants.
        Its denominators are thus global, and the sum of the gradients cannot depend on the packing.
        """

        def whole(tables: Tables) -> Batch:
            is_only_update = self.minibatches * self.num_iterations == 1
            by_group = Batch(
                logprobs=tables[0],
                entropy=tables[1],
                old_logprobs=jax.lax.stop_gradient(tables[0])
                if start is None or is_only_update
                else start[0],
                behaviour_logprobs=batch.behaviour_logprobs,
                reference_logprobs=reference,
                advantage=batch.advantage,
                mask=mask,
                origin=batch.origin,
                weight=batch.weight,
            )
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), by_group)

        tables = start or (batch.behaviour_logprobs, jnp.zeros_like(batch.behaviour_logprobs))
        values = self.objective.values_for(whole(tables), own_state)

        def loss_of(tables: Tables) -> tuple[jax.Array, dict[str, jax.Array]]:
            return self.objective.loss(
                whole(tables).replace(values=values),
                kl_weight=self.kl_weight,
                correction=self.correction,
                cap=self.correction_cap,
            )

        def accumulate(form: Microbatch, which: jax.Array, carry: tuple[Tables, Sums]) -> tuple[Tables, Sums]:
            def with_loss(sums: Sums) -> tuple[Any, Tables]:
                tables, sums = fill(form, which, (carry[0], sums))
                return (loss_of(tables)[0], sums), tables

            (loss, _), backward, tables = jax.vjp(with_loss, carry[1], has_aux=True)
            return tables, model.place(*backward((jnp.ones_like(loss), carry[1])))

        plan = self.forward.plan(batch, prompts, computed)
        model = self.forward.scanned(policy.model(params), policy.learns)
        fill = functools.partial(self._replaying.fill_pass, model, batch, prompts, computed, plan)
        with full_precision(policy.dtype):
            tables, sums = self.forward.over_passes(plan, accumulate, (tables, model.no_sums(params)))
        loss, statistics = loss_of(tables)

        def mean(name: str, values: jax.Array) -> Mean:
            # A skipped token's ratios are only placeholders, and so are a supervised one's.
            compared = computed & (batch.origin != Origin.SUPERVISED)
            where = mask & has_kl(batch.origin) if name == "kl" and self.kl_weight else compared
            values = jnp.broadcast_to(values, (batch.length.size, mask.shape[-1])).reshape(mask.shape)
            return over_live_tokens(lambda _, *tables: Mean.of(*tables), batch, values, where)

        means = {name: mean(name, values) for name, values in statistics.items()}
        places = plan.sizes.sum() * self.forward.layout.ways("tokens")
        packing = {"microbatches": plan.count, "microbatches/fill": Mean(plan.tokens * 1.0, places * 1.0)}
        packing["microbatches/tokens"] = plan.tokens
        own_state = self.objective.next_state(whole(tables).replace(values=values))
        return model.gradients(sums), loss, tables, means | packing, own_state

    @property
    def _replaying(self) -> PackedForward:
        """For the policy. A reference is another model, and chooses its own experts."""
        return dataclasses.replace(self.forward, replays=True)

    def _rollouts_in_loss(self, version: jax.Array, batch: Pool) -> tuple[jax.Array, jax.Array]:
        """[B, G] The rollouts with a token in the loss, and those in which such a token has an advantage."""
        mask = self.loss_mask(batch, version)
        return mask.any(axis=-1), (mask & (batch.advantage != 0)).any(axis=-1)

    def _optimizer_update(
        self, gradients: Params, params: Params, state: Any, loss: jax.Array
    ) -> tuple[Any, Any]:
        try:
            return self.optimizer.update(gradients, state, params, value=loss)
        except TypeError as error:
            require("value_fn" not in str(error), _NO_LINE_SEARCH)
            raise

    def _deal(self, column: jax.Array) -> jax.Array:
        """[B, ...] to [minibatches, rows, ...], dealt in turn so that a short batch spreads evenly."""
        padding = [(0, -len(column) % self.minibatches)] + [(0, 0)] * (column.ndim - 1)
        return jnp.pad(column, padding).reshape(-1, self.minibatches, *column.shape[1:]).swapaxes(0, 1)


def _scores(
    forward: PackedForward, model: Any, batch: Pool, prompts: PromptTable, wanted: jax.Array
) -> tuple[Tables, Any]:
    """A forward pass with no gradient, and how many tokens it read."""
    logprobs, entropy = forward(model, batch, prompts, wanted)
    tokens = forward.plan(batch, prompts, wanted).tokens
    return (jnp.where(wanted, logprobs, batch.behaviour_logprobs), entropy), tokens


def _describe_tokens(
    version: jax.Array, batch: Pool, computed: jax.Array, logprobs: jax.Array, entropy: jax.Array
) -> Metrics:
    """What became of the batch's tokens. `logprobs` are under the weights at the start of the step."""
    sampled = sampled_tokens(batch)
    supervised = batch.origin == Origin.SUPERVISED
    stale = (batch.version != version) & ~supervised
    comparable = computed & sampled & ~stale & (batch.kv_version == version)[..., None]
    gap = jnp.abs(logprobs - batch.behaviour_logprobs)
    truncated = (batch.status == Status.TRUNCATED)[..., None]
    return {
        "entropy": Mean.of(entropy, where=computed),
        "tokens/trained": (computed & sampled).sum(),
        "tokens/no_gradient": (~computed & sampled).sum(),
        "tokens/no_gradient/truncated": (~computed & sampled & truncated).sum(),
        "tokens/replayed": (computed & (batch.origin == Origin.REPLAYED)).sum(),
        "tokens/supervised": (computed & supervised).sum(),
        "tokens/stale_fraction": Mean.of(stale, where=sampled),
        "stale/tokens": (computed & stale).sum(),
        "stale/mean_age": Mean.of(version - batch.version, where=computed & stale),
        "stale/logp_difference": Mean.of(gap, where=computed & stale),
        "sampling/sampling_logp_difference/mean": Mean.of(gap, where=comparable),
        "sampling/sampling_logp_difference/max": Mean.of(
            jnp.where(comparable, gap, 0).max(), comparable.any()
        ),
    }
