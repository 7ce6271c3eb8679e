"""The policy update: minibatches of groups, each differentiated one packed microbatch at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner:
    """The static settings of the update."""

    objective: Objective
    optimizer: optax.GradientTransformationExtraArgs
    forward: PackedForward
    minibatches: int = 1
    kl_weight: float = 0.0
    correction: Correction = "truncate"
    correction_cap: float = 2.0
    skip_zero_advantage: bool = True
    applied_rate: AppliedRate = lambda opt_state: None

    def loss_mask(self, batch: Pool, version: jax.Array) -> jax.Array:
        """[B, G, T] The tokens in the loss. It comes from lengths and origins, never from token ids."""
        mask = batch.written & (batch.weight != 0)[..., None]
        current = (batch.version == version) | (batch.origin == Origin.REPLAYED)  # replay is asked for
        return mask & current if self.correction == "mask_stale" else mask

    def learn(
        self,
        params: Params,
        opt_state: Any,
        policy: Policy,
        batch: Pool,
        prompts: PromptTable,
        version: jax.Array,
    ) -> tuple[Params, Any, Metrics]:
        """Takes one optimiser update for each minibatch that can give a gradient."""
        mask = self.loss_mask(batch, version)
        in_loss, informative = over_live_tokens(functools.partial(self._rollouts_in_loss, version), batch)
        always_moves = bool(self.kl_weight) or not self.objective.needs_advantage
        moving = in_loss if always_moves else informative
        computed = mask & moving[..., None] if self.skip_zero_advantage else mask

        # With one minibatch the weights being trained are the old ones, which saves a forward pass.
        old = reference = None
        if self.minibatches > 1:
            old = self._logprobs(policy.model(params), batch, prompts, computed)
        if self.kl_weight:
            reference = self._logprobs(policy.reference(params), batch, prompts, computed)

        def update(carry: tuple[Params, Any], minibatch: tuple) -> tuple[tuple[Params, Any], tuple]:
            columns, moving, *tables = minibatch
            part = map_rows(lambda _, column: column, batch, columns)
            gradients, loss, (logprobs, entropy), metrics = self.gradients(
                carry[0], policy, part, prompts, *tables
            )
            norm, gradients = optax.tree.norm(gradients), unstacked(gradients)
            wanted, finite = moving.any(), jnp.isfinite(norm)

            def move(params: Params, opt_state: Any) -> tuple[Params, Any]:
                updates, opt_state = self._optimizer_update(gradients, params, opt_state, loss)
                return optax.apply_updates(params, updates), opt_state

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
            return carry, (logprobs, entropy, metrics)

        rows = batch.replace(next_id=None, failed=None)
        dealt = jax.tree.map(self._deal, (rows, moving, mask, computed, old, reference))
        (params, opt_state), (*tables, metrics) = jax.lax.scan(update, (params, opt_state), dealt)
        metrics = jax.tree.map(lambda per_minibatch: per_minibatch.sum(axis=0), metrics)
        logprobs, entropy = (
            table.swapaxes(0, 1).reshape(-1, *mask.shape[1:])[: len(mask)] for table in tables
        )

        start = logprobs if old is None else old
        metrics |= over_live_tokens(
            functools.partial(_describe_tokens, version), batch, computed, start, entropy
        )
        return params, opt_state, metrics | {"groups/informative": informative.any(axis=-1).sum()}

    def gradients(
        self,
        params: Params,
        policy: Policy,
        batch: Pool,
        prompts: PromptTable,
        mask: jax.Array,
        computed: jax.Array,
        old: jax.Array | None = None,
        reference: jax.Array | None = None,
    ) -> tuple[Params, jax.Array, Tables, Metrics]:
        """One minibatch's gradient with its layers stacked, its loss, log-probs, entropies and statistics.

        The objective always sees the whole minibatch, with the log-probs of other microbatches as constants.
        Its denominators are thus global, and the sum of the gradients cannot depend on the packing.
        """

        def loss_of(logprobs: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            whole = Batch(
                logprobs=logprobs,
                old_logprobs=jax.lax.stop_gradient(logprobs) if old is None else old,
                behaviour_logprobs=batch.behaviour_logprobs,
                reference_logprobs=reference,
                advantage=batch.advantage,
                mask=mask,
                origin=batch.origin,
                weight=batch.weight,
            )
            return self.objective.loss(
                jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), whole),
                kl_weight=self.kl_weight,
                correction=self.correction,
                cap=self.correction_cap,
            )

        def accumulate(form: Microbatch, which: jax.Array, carry: tuple[Tables, Sums]) -> tuple[Tables, Sums]:
            def with_loss(sums: Sums) -> tuple[Any, Tables]:
                tables, sums = fill(form, which, (carry[0], sums))
                return (loss_of(tables[0])[0], sums), tables

            (loss, _), backward, tables = jax.vjp(with_loss, carry[1], has_aux=True)
            return tables, model.place(*backward((jnp.ones_like(loss), carry[1])))

        plan = self.forward.plan(batch, prompts, computed)
        model = self.forward.scanned(policy.model(params), policy.learns)
        fill = functools.partial(self.forward.fill_pass, model, batch, prompts, computed, plan)
        tables = batch.behaviour_logprobs if old is None else old, jnp.zeros_like(batch.behaviour_logprobs)
        with full_precision(policy.dtype):
            tables, sums = self.forward.over_passes(plan, accumulate, (tables, model.no_sums(params)))
        loss, statistics = loss_of(tables[0])

        def mean(name: str, values: jax.Array) -> Mean:
            # A skipped token's ratios are only placeholders.
            where = mask & has_kl(batch.origin) if name == "kl" and self.kl_weight else computed
            values = jnp.broadcast_to(values, (batch.length.size, mask.shape[-1])).reshape(mask.shape)
            return over_live_tokens(lambda _, *tables: Mean.of(*tables), batch, values, where)

        means = {name: mean(name, values) for name, values in statistics.items()}
        places = plan.sizes.sum() * self.forward.layout.ways("tokens")
        packing = {"microbatches": plan.count, "microbatches/fill": Mean(plan.tokens * 1.0, places * 1.0)}
        packing["microbatches/tokens"] = plan.tokens
        if earlier_passes := (old is not None) + (reference is not None):
            packing["microbatches/forward_tokens"] = earlier_passes * plan.tokens
        return model.gradients(sums), loss, tables, means | packing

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

    def _logprobs(self, model: Any, batch: Pool, prompts: PromptTable, computed: jax.Array) -> jax.Array:
        return jnp.where(computed, self.forward(model, batch, prompts, computed)[0], batch.behaviour_logprobs)

    def _deal(self, column: jax.Array) -> jax.Array:
        """[B, ...] to [minibatches, rows, ...], dealt in turn so that a short batch spreads evenly."""
        padding = [(0, -len(column) % self.minibatches)] + [(0, 0)] * (column.ndim - 1)
        return jnp.pad(column, padding).reshape(-1, self.minibatches, *column.shape[1:]).swapaxes(0, 1)


def _describe_tokens(
    version: jax.Array, batch: Pool, computed: jax.Array, logprobs: jax.Array, entropy: jax.Array
) -> Metrics:
    """What became of the batch's tokens. `logprobs` are under the weights at the start of the step."""
    sampled = sampled_tokens(batch)
    stale = batch.version != version
    comparable = computed & sampled & ~stale & (batch.kv_version == version)[..., None]
    gap = jnp.abs(logprobs - batch.behaviour_logprobs)
    truncated = (batch.status == Status.TRUNCATED)[..., None]
    return {
        "entropy": Mean.of(entropy, where=computed),
        "tokens/trained": (computed & sampled).sum(),
        "tokens/no_gradient": (~computed & sampled).sum(),
        "tokens/no_gradient/truncated": (~computed & sampled & truncated).sum(),
        "tokens/replayed": (computed & (batch.origin == Origin.REPLAYED)).sum(),
        "tokens/stale_fraction": Mean.of(stale, where=sampled),
        "stale/tokens": (computed & stale).sum(),
        "stale/mean_age": Mean.of(version - batch.version, where=computed & stale),
        "stale/logp_difference": Mean.of(gap, where=computed & stale),
        "sampling/sampling_logp_difference/mean": Mean.of(gap, where=comparable),
        "sampling/sampling_logp_difference/max": Mean.of(
            jnp.where(comparable, gap, 0).max(), comparable.any()
        ),
    }
