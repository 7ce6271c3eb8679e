"""A pool's sequences, and what a model needs to know of their tokens beside ids and positions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.core import Pool, PromptTable
from gfcr_jax.engine._routing import Routing, prefix_hashes
from gfcr_jax.models import DecoderConfig, PassInputs, Spread
from gfcr_jax.vision import Images, Tower


def whole_sequences(pool: Pool, prompts: PromptTable, prompt_width: int) -> jax.Array:
    """[R, G, prompt_width + T] Each rollout's prompt, and straight after it its tokens."""
    shown, (rows, members, width) = pool.prompts(prompts), pool.tokens.shape
    prompt = shown.token_at(jnp.arange(rows)[:, None], jnp.arange(prompt_width))
    padded = jnp.repeat(jnp.pad(prompt, ((0, 0), (0, width)))[:, None], members, axis=1)
    joined = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
    return joined(padded, pool.tokens, shown.lengths(jnp.arange(rows)))


class Lookups(struct.PyTreeNode):
    """Tables for a pool's R x G sequences, whole on every device. A dense text model needs none."""

    images: Images | None = None
    rope_offsets: jax.Array | None = None  # [R, P, 3] the last holds for all later tokens
    routing: Routing | None = None
    hashes: jax.Array | None = None  # [R, G, L] of the sequences as they are now

    @classmethod
    def of(
        cls, config: DecoderConfig, tokens: jax.Array, prompt_width: int, images: Any, routing: Routing | None
    ) -> "Lookups":
        """For the `whole_sequences` `tokens[R, G, L]`."""
        has_axes = images is not None and config.mrope_section
        return cls(
            images=images,
            rope_offsets=images.rope_offsets(tokens[:, 0, :prompt_width]) if has_axes else None,
            routing=routing,
            hashes=None if routing is None else prefix_hashes(tokens),
        )

    def inputs(
        self,
        config: DecoderConfig,
        tower: Tower | None,
        ids: jax.Array,
        places: tuple[jax.Array, jax.Array, jax.Array],
        spread: Spread,
        *,
        name: str = "model",
    ) -> PassInputs:
        """For the tokens `ids[N]`, at these rows, members and positions. `name` is the model's."""

        def local(tables: Lookups, tower: Tower, ids: jax.Array, places: tuple[jax.Array, ...]) -> PassInputs:
            row, member, position = places
            inputs = PassInputs(ids, position)
            if tables.rope_offsets is not None:
                offsets = tables.rope_offsets.at[row, position].get(mode="clip")
                inputs = inputs.replace(positions=position[:, None] + offsets)
            if tables.images is not None:
                inputs = inputs.replace(features=tables.images.features(tower, ids, name))
            if tables.routing is not None and tables.hashes is not None:
                experts = tables.routing.look_up(row, member, position, tables.hashes[row, member, position])
                inputs = inputs.replace(experts=experts.reshape(len(ids), config.num_layers, -1))
            return inputs

        if not jax.tree.leaves(self):
            return PassInputs(ids, places[2])
        by_token = (spread.axis,)
        on_shards = spread.layout.per_shard(local, ((), (), by_token, by_token), by_token)
        return on_shards(self, tower if self.images else None, ids, places)
