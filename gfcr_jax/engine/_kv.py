"""The KV cache, and attention over it at a cost that follows the live lengths, not its capacity."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from gfcr_jax.models import DecoderConfig

_MASKED = -1e30  # finite, so that a block with nothing visible gives no NaN


class Cache(struct.PyTreeNode):
    """One array a layer, so that XLA updates each in place. L = blocks x block size.

    Blocks lead, which makes each one a contiguous slice.
    """

    keys: tuple[jax.Array, ...]  # [blocks, sequences, KV heads, block size, head size]
    values: tuple[jax.Array, ...]  # the same

    @classmethod
    def zeros(
        cls, config: DecoderConfig, sequences: int, blocks: int, size: int, dtype: DTypeLike
    ) -> "Cache":
        shape = (blocks, sequences, config.num_kv_heads, size, config.head_size)
        keys, values = (tuple(jnp.zeros(shape, dtype) for _ in range(config.num_layers)) for _ in "kv")
        return cls(keys, values)

    def copy_out(
        self,
        target: "Cache",
        sequence: jax.Array,
        length: jax.Array,
        add_up: Callable[[jax.Array], jax.Array],
    ) -> "Cache":
        """`target`, a one-sequence cache, with the first `length` positions of `sequence`.

        `add_up` sums over the shards of the sequences, of which only one holds it.
        """
        _, sequences, _, size, _ = self.keys[0].shape
        here = (sequence >= 0) & (sequence < sequences)

        def copy_block(block: jax.Array, target: Cache) -> Cache:
            def copy(into: jax.Array, origin: jax.Array) -> jax.Array:
                piece = jax.lax.dynamic_slice(origin, (block, sequence, 0, 0, 0), (1, *into.shape[1:]))
                return jax.lax.dynamic_update_slice_in_dim(into, add_up(jnp.where(here, piece, 0)), block, 0)

            return jax.tree.map(copy, target, self)

        return jax.lax.fori_loop(0, -(-length // size), copy_block, target)

    def copy_from(self, source: "Cache", sequence: jax.Array, length: jax.Array) -> "Cache":
        """Copies the first `length` positions of a one-sequence cache into `sequence`, if it is here."""
        _, sequences, _, size, _ = self.keys[0].shape

        def copy_block(block: jax.Array, cache: Cache) -> Cache:
            def copy(target: jax.Array, origin: jax.Array) -> jax.Array:
                piece = jax.lax.dynamic_slice_in_dim(origin, block, 1)
                return jax.lax.dynamic_update_slice(target, piece, (block, sequence, 0, 0, 0))

            return jax.tree.map(copy, cache, source)

        blocks = jnp.where((sequence >= 0) & (sequence < sequences), -(-length // size), 0)
        return jax.lax.fori_loop(0, blocks, copy_block, self)


def write_block(cache: jax.Array, positions: jax.Array, new: jax.Array) -> jax.Array:
    """Writes `new[1, block size, KV heads, head size]` over the block at `positions[1, block size]`."""
    block = positions[0, 0] // cache.shape[3]
    return jax.lax.dynamic_update_slice_in_dim(cache, new.swapaxes(1, 2)[None], block, axis=0)


def write_tokens(cache: jax.Array, positions: jax.Array, new: jax.Array) -> jax.Array:
    """Writes `new[sequences, Q, KV heads, head size]` at `positions[sequences, Q]`, unless past the end."""
    block, offset = jnp.divmod(positions, cache.shape[3])
    return cache.at[block, jnp.arange(len(positions))[:, None], :, offset].set(
        new, unique_indices=True, mode="drop"
    )


def attend(
    q: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array, window: int | None
) -> jax.Array:
    """Causal attention of `q[sequences, Q, heads, head size]` at `positions[sequences, Q]`.

    A running softmax reads one block at a time, up to the furthest position. A block that a query cannot
    see adds exactly nothing, so a sequence's result does not depend on its neighbours' lengths.
    """
    _, sequences, kv_heads, size, head_size = keys.shape
    queries, heads = q.shape[1:3]
    share = heads // kv_heads
    grouped = q.reshape(sequences, queries, kv_heads, share, head_size).swapaxes(1, 2)
    grouped = grouped.reshape(sequences, kv_heads, queries * share, head_size)
    positions = jnp.repeat(positions, share, axis=1)[:, None, :, None]

    def add_block(block: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, output = carry
        distance = positions - (block * size + jnp.arange(size))
        visible = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
        scores = jnp.einsum("shqd,shkd->shqk", grouped, keys[block], preferred_element_type=jnp.float32)
        scores = jnp.where(visible, scores, _MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.where(visible, jnp.exp(scores - new_peak), 0), jnp.exp(peak - new_peak)
        mixed = jnp.einsum(
            "shqk,shkd->shqd", weights.astype(values.dtype), values[block], preferred_element_type=jnp.float32
        )
        return new_peak, total * rescale + weights.sum(axis=-1, keepdims=True), output * rescale + mixed

    column = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = (column + _MASKED, column, jnp.zeros(grouped.shape, jnp.float32))
    _, total, output = jax.lax.fori_loop(0, positions.max() // size + 1, add_block, start)
    output = (output / total).astype(q.dtype).reshape(sequences, kv_heads, queries, share, head_size)
    return output.swapaxes(1, 2).reshape(q.shape)
