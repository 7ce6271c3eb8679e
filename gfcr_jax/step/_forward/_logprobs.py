"""Teacher-forced log-probs of the pool's tokens, over packed microbatches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from gfcr_jax import models
from gfcr_jax.attention import Packing, packed_attention
from gfcr_jax.core import Origin, Pool, PromptTable, Spec
from gfcr_jax.engine import Lookups, Routing, SamplingRule, whole_sequences
from gfcr_jax.models import ONE_DEVICE, DeltaInputs, Layout, ScannedDecoder, Spread, Sums, packed_delta_rule
from gfcr_jax.step._forward import _packing
from gfcr_jax.step._forward._head import Targets, head_logprobs
from gfcr_jax.step._forward._sizes import round_up

Tables = tuple[jax.Array, jax.Array]  # [R, G, T] log-probs and entropies
Carry = TypeVar("Carry")


class Microbatch(NamedTuple):
    """One compiled form of a pass, for one shard."""

    tokens: int
    remat: bool = False
    attention: str = "dense"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedForward:
    """The static settings of the learner's forward pass."""

    forms: tuple[Microbatch, ...]
    """From the smallest to the largest, which holds any rollout."""
    usual_tokens: int
    """Smaller forms are for what is left at the end, and larger ones for rollouts that need them."""
    logits_chunk: int
    rule: SamplingRule
    prompt_width: int
    """The most tokens in a prompt."""
    layout: Layout = ONE_DEVICE
    gather: bool = True
    """Whether the weights are gathered once for all passes."""
    name: str = "model"
    """The model's, under which the features of images are cached."""
    replays: bool = False
    """Whether tokens go to the experts that the pool has on record."""

    def holding(self, tokens: int) -> "PackedForward":
        """These settings, with a form of at least so many tokens."""
        *smaller, largest = self.forms
        if tokens <= largest.tokens:
            return self
        wider = largest._replace(tokens=round_up(tokens))
        usual = wider.tokens if self.usual_tokens == largest.tokens else self.usual_tokens
        return dataclasses.replace(self, forms=(*smaller, wider), usual_tokens=usual)

    def scanned(self, model: models.Decoder, learns: type[nnx.Param] | None = None) -> ScannedDecoder:
        return ScannedDecoder.of(model, self.layout, gather=self.gather, learns=learns)

    def plan(self, pool: Pool, prompts: PromptTable, wanted: jax.Array) -> _packing.Plan:
        """Packs the rollouts that hold any of the tokens `wanted[R, G, T]`."""
        sizes, shards = [form.tokens for form in self.forms], self.layout.ways("tokens")
        return _packing.plan(pool, prompts, wanted.any(axis=-1), sizes, self.usual_tokens, shards)

    def over_passes(
        self, plan: _packing.Plan, run: Callable[[Microbatch, jax.Array, Carry], Carry], carry: Carry
    ) -> Carry:
        """Does `run(form, which, carry)` for each pass. In a pass, each shard takes one microbatch."""
        # One loop for each form. Across a `switch`, XLA would copy the carry.
        for form in reversed(self.forms):
            first, end = (plan.sizes > form.tokens).sum(), (plan.sizes >= form.tokens).sum()
            with jax.named_scope("microbatches"):
                carry = jax.lax.fori_loop(first, end, functools.partial(run, form), carry)
        return carry

    def fill_pass(
        self,
        model: ScannedDecoder,
        pool: Pool,
        prompts: PromptTable,
        wanted: jax.Array,
        plan: _packing.Plan,
        form: Microbatch,
        which: jax.Array,
        carry: tuple[Tables, Sums],
    ) -> tuple[Tables, Sums]:
        """Writes the wanted tokens of pass number `which` into the tables. Differentiable in the sums."""
        (tables, sums), layout = carry, self.layout
        hidden, rows, packed, sums = self._hidden(model, pool, prompts, plan, form, which, sums)
        token = rows, packed.member, jnp.maximum(packed.index, 0)
        predicts = (packed.index >= 0) & wanted.at[token].get(mode="clip")
        targets = Targets(
            token=pool.tokens.at[token].get(mode="clip"),
            temperature=pool.temperature.at[rows].get(mode="clip"),
            is_given=pool.origin.at[token].get(mode="clip") == Origin.SUPERVISED,
            sequence=rows * pool.length.shape[1] + packed.member,
            place=self.prompt_width + packed.index,
        )
        logprobs, entropy, head_sums = head_logprobs(
            hidden,
            model.head(),
            targets,
            predicts,
            rule=self.rule,
            sequences=self._sequences(pool, prompts) if self.rule.penalises else None,
            chunk=self.logits_chunk,
            layout=layout,
            sums=sums.get(model.head_name),
        )
        token = jnp.where(predicts, rows, len(wanted)), *token[1:]
        token, logprobs, entropy = layout.constrain((token, logprobs, entropy))
        tables = tables[0].at[token].set(logprobs, mode="drop"), tables[1].at[token].set(entropy, mode="drop")
        return tables, sums if head_sums is None else sums | {model.head_name: head_sums}

    def __call__(self, model: models.Decoder, pool: Pool, prompts: PromptTable, wanted: jax.Array) -> Tables:
        """Log-probs and entropies of the tokens `wanted[R, G, T]`; 0 elsewhere."""
        plan, zeros = self.plan(pool, prompts, wanted), jnp.zeros_like(pool.behaviour_logprobs)
        fill = functools.partial(self.fill_pass, self.scanned(model), pool, prompts, wanted, plan)
        start: tuple[Tables, Sums] = (zeros, zeros), {}
        with models.full_precision(model.head().dtype):
            return self.over_passes(plan, fill, start)[0]

    def after_prompts(
        self, model: models.Decoder, prompts: PromptTable, prompt_id: jax.Array, wanted: jax.Array
    ) -> jax.Array:
        """[n, hidden] The last hidden state of each prompt that `wanted[n]` marks; 0 for the others."""
        # The input that predicts a response's first token is its prompt's last.
        one_token_each = Spec(
            steps=1,
            num_prompts=1,
            batch_groups=len(wanted),
            group_size=1,
            max_prompt_tokens=1,
            max_new_tokens=1,
        )
        pool = Pool.empty(one_token_each)
        pool = pool.replace(prompt_id=prompt_id, length=pool.length + 1)
        plan, scanned = self.plan(pool, prompts, wanted[:, None, None]), self.scanned(model)

        def fill(form: Microbatch, which: jax.Array, states: jax.Array) -> jax.Array:
            hidden, rows, packed, _ = self._hidden(scanned, pool, prompts, plan, form, which, {})
            places = jnp.where(packed.index == 0, rows, len(states))
            return self.layout.constrain(states.at[places].set(hidden.astype(states.dtype), mode="drop"))

        with models.full_precision(model.head().dtype):
            return self.over_passes(plan, fill, jnp.zeros((len(wanted), model.config.hidden_size)))

    def _sequences(self, pool: Pool, prompts: PromptTable) -> jax.Array:
        """[R x G, prompt_width + T] Each rollout's prompt, padded with -1, and then its tokens."""
        shown, places = pool.prompts(prompts), jnp.arange(self.prompt_width)
        rows = jnp.repeat(jnp.arange(len(pool.length)), pool.length.shape[1])[:, None]
        prompt = jnp.where(places < shown.lengths(rows), shown.token_at(rows, places), -1)
        return self.layout.constrain(jnp.concatenate([prompt, pool.tokens.reshape(len(rows), -1)], axis=1))

    def _hidden(
        self,
        model: ScannedDecoder,
        pool: Pool,
        prompts: PromptTable,
        plan: _packing.Plan,
        form: Microbatch,
        which: jax.Array,
        sums: Sums,
    ) -> tuple[jax.Array, jax.Array, Packing, Sums]:
        """The last hidden state of each input of pass number `which`, its row, and its packing."""
        layout, shards = self.layout, self.layout.ways("tokens")
        by_shard = jax.vmap(lambda index: _packing.build(pool, prompts, plan, index, form.tokens))
        tokens, rows, packed = layout.constrain(
            jax.tree.map(jnp.ravel, by_shard(which * shards + jnp.arange(shards))), "tokens"
        )

        def attend(window: int | None, *qkv: jax.Array) -> jax.Array:
            local = functools.partial(packed_attention, window=window, implementation=form.attention)
            heads = "tokens", "heads"
            return layout.per_shard(local, (heads, heads, heads, ("tokens",)), heads)(*qkv, packed)

        def recur(inputs: DeltaInputs) -> jax.Array:
            lines = packed.row, jnp.where(packed.index < 0, -1, packed.member)
            return inputs.on_shards(
                layout, "tokens", packed_delta_rule, *((each, ("tokens",)) for each in lines)
            )

        sequences = whole_sequences(pool, prompts, self.prompt_width)
        routing = Routing.of(pool) if self.replays else None
        lookups = Lookups.of(model.config, sequences, self.prompt_width, prompts.images, routing)
        places = rows, packed.member, packed.positions
        inputs = lookups.inputs(model.config, model.tower, tokens, places, Spread(layout), name=self.name)
        hidden, sums = model.hidden(inputs, attend, recur, sums, remat=form.remat)
        return hidden, rows, packed, sums
