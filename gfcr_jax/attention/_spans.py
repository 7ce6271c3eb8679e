"""The packed mask as two ranges of keys for each query, from which any tile of it can be computed."""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.attention._packing import Packing


class Span(struct.PyTreeNode):
    """A run of keys for each query, as offsets in the microbatch. It is empty where `first > last`."""

    first: jax.Array  # [N]
    last: jax.Array  # [N]

    def holds(self, keys: jax.Array) -> jax.Array:
        """[N, M] Whether each query's run holds each of the offsets `keys[M]`."""
        return (self.first[:, None] <= keys) & (keys <= self.last[:, None])

    def tiles(self, block: int) -> jax.Array:
        """[N / block, N / block] Whether any query of one block has a key in another."""
        blocks = len(self.first) // block
        touched = Span(first=self.first // block, last=self.last // block).holds(jnp.arange(blocks))
        touched &= (self.first <= self.last)[:, None]
        return touched.reshape(blocks, block, blocks).any(axis=1)


class Spans(struct.PyTreeNode):
    """The two runs of keys that a query sees. Padding sees itself alone, so that it costs little."""

    own: Span  # in the rollout or prompt that the query is part of; ends at the query
    shared: Span  # in the prompt of the query's rollout; empty for a query that is in no rollout

    @classmethod
    def of(cls, packing: Packing, window: int | None) -> "Spans":
        offset = jnp.arange(len(packing.row))
        group_start = jax.lax.cummax(jnp.where(packing.row != jnp.roll(packing.row, 1), offset, 0))
        in_rollout = packing.index >= 0
        prompt_length = jnp.where(in_rollout, packing.positions - packing.index, 0)
        oldest_position = 0 if window is None else jnp.maximum(packing.positions - window + 1, 0)
        own_length = packing.positions + 1 - jnp.maximum(prompt_length, oldest_position)
        return cls(
            own=Span(first=offset + 1 - own_length, last=offset),
            shared=Span(first=group_start + oldest_position, last=group_start + prompt_length - 1),
        )

    def holds(self, keys: jax.Array) -> jax.Array:
        return self.own.holds(keys) | self.shared.holds(keys)

    def tiles(self, block: int) -> jax.Array:
        return self.own.tiles(block) | self.shared.tiles(block)
