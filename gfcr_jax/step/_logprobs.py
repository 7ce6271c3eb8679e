"""Teacher-forced log-probs of the pool's tokens, over packed microbatches."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gfcr_jax import models
from gfcr_jax.attention import packed_attention
from gfcr_jax.core import Pool, PromptTable
from gfcr_jax.engine import Truncation
from gfcr_jax.models import ONE_DEVICE, Layout
from gfcr_jax.step import _packing
from gfcr_jax.step._head import head_logprobs

Tables = tuple[jax.Array, jax.Array]  # [R, G, T] log-probs and entropies


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedForward:
    """The static settings of the learner's forward pass."""

    microbatch_tokens: int
    logits_chunk: int
    truncation: Truncation
    remat: bool = False
    attention: str = "dense"
    layout: Layout = ONE_DEVICE

    def holding(self, tokens: int) -> "PackedForward":
        """These settings, with microbatches of at least so many tokens."""
        fits = tokens <= self.microbatch_tokens
        return self if fits else dataclasses.replace(self, microbatch_tokens=round_up(tokens, 16))

    def plan(self, pool: Pool, prompts: PromptTable, wanted: jax.Array) -> _packing.Plan:
        """Packs the rollouts that hold any of the tokens `wanted[R, G, T]`."""
        return _packing.plan(pool, prompts, wanted.any(axis=-1), self.microbatch_tokens)

    def passes(self, plan: _packing.Plan) -> jax.Array:
        """How often the model must run. In each pass, every shard of the tokens takes one microbatch."""
        return -(-plan.count // self.layout.ways("tokens"))

    def fill_pass(
        self,
        tables: Tables,
        model: models.Decoder,
        pool: Pool,
        prompts: PromptTable,
        wanted: jax.Array,
        plan: _packing.Plan,
        which: jax.Array,
    ) -> Tables:
        """Writes the wanted tokens of pass number `which` into `tables`. Differentiable in `model`."""
        layout, shards = self.layout, self.layout.ways("tokens")
        model = layout.constrain_weights(model, compute=True)
        by_shard = jax.vmap(lambda index: _packing.build(pool, prompts, plan, index, self.microbatch_tokens))
        tokens, packed = layout.constrain(
            jax.tree.map(jnp.ravel, by_shard(which * shards + jnp.arange(shards))), "tokens"
        )
        heads, windows = ("tokens", "heads"), model.config.windows

        def attention_for(window: int | None) -> Callable[..., jax.Array]:
            local = functools.partial(packed_attention, window=window, implementation=self.attention)
            return jax.jit(layout.per_shard(local, (heads, heads, heads, ("tokens",)), heads))

        attend = {window: attention_for(window) for window in set(windows)}
        hidden = model.hidden(
            tokens,
            packed.positions,
            lambda layer, *qkv: attend[windows[layer]](*qkv, packed),
            remat=self.remat,
        )
        token = packed.row, packed.member, jnp.maximum(packed.index, 0)
        predicts = (packed.index >= 0) & wanted.at[token].get(mode="clip")
        logprobs, entropy = head_logprobs(
            hidden,
            model.head(),
            pool.tokens.at[token].get(mode="clip"),
            pool.temperature.at[packed.row].get(mode="clip"),
            predicts,
            truncation=self.truncation,
            chunk=self.logits_chunk,
            layout=layout,
        )
        token = jnp.where(predicts, packed.row, len(wanted)), *token[1:]
        token, logprobs, entropy = layout.constrain((token, logprobs, entropy))
        return tables[0].at[token].set(logprobs, mode="drop"), tables[1].at[token].set(entropy, mode="drop")

    def __call__(self, model: models.Decoder, pool: Pool, prompts: PromptTable, wanted: jax.Array) -> Tables:
        """Log-probs and entropies of the tokens `wanted[R, G, T]`; 0 elsewhere."""
        plan = self.plan(pool, prompts, wanted)
        zeros = jnp.zeros_like(pool.behaviour_logprobs)
        with models.full_precision(model.head().dtype):
            return jax.lax.fori_loop(
                0,
                self.passes(plan),
                lambda which, tables: self.fill_pass(tables, model, pool, prompts, wanted, plan, which),
                (zeros, zeros),
            )


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
