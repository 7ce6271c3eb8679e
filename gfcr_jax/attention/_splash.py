"""The packed mask for splash, JAX's flash attention kernel for TPUs.

Splash can compute a mask on the fly from one int32 per query, the key's offset, and a test that two segment
ids are equal. That holds one run of keys, and a rollout sees two. So the kernel gets the keys twice: in the
first copy a query sees its own run, whose ends are the halves of its int32; in the second it sees its group's
prompt, by segment id. Tiles with nothing visible are skipped, so the copy adds little arithmetic.

A window can cut into the prompt, which takes a third offset that the int32 has no room for. Then the kernel
reads stored masks instead, one for each tile with a visible key.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash_kernel
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from gfcr_jax.attention._packing import Packing, pad_to_blocks
from gfcr_jax.attention._spans import Spans
from gfcr_jax.models import KEPT

_OFFSET_BITS = 16
_LANES = 128


def splash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, window: int | None, *, interpret: bool = False
) -> jax.Array:
    """`interpret` runs the kernel's own code as ordinary JAX operations, which needs no TPU."""
    tokens, _, head_size = q.shape
    block = _block_size(tokens, head_size, window)
    q, k, v, packing = pad_to_blocks(q, k, v, packing, block)
    q, k, v = (array.swapaxes(0, 1) for array in (q, k, v))
    spans = Spans.of(packing, window)
    if window is None:
        over_keys, over_queries = _computed_masks(spans, block)
        mask_function, segment_ids = _OwnRunOrSecondCopy(len(packing.row)), _segment_ids(packing)
        k, v = jnp.tile(k, (1, 2, 1)), jnp.tile(v, (1, 2, 1))
    else:
        over_keys, over_queries = _stored_masks(spans, block, window)
        mask_function, segment_ids = None, None
    kernel = splash_kernel.SplashAttentionKernel(
        fwd_mask_info=over_keys,
        dq_mask_info=over_keys,
        dkv_mask_info=over_queries,
        block_sizes=_block_sizes(block),
        is_mqa=False,
        save_residuals=False,
        mask_value=splash_kernel.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=KEPT,
        mask_function=mask_function,
        interpret=interpret,
    )
    mixed = kernel(q, k, v, segment_ids)
    return jnp.asarray(mixed).swapaxes(0, 1)[:tokens]


def _block_size(tokens: int, head_size: int, window: int | None) -> int:
    """Even a skipped tile takes a step of the kernel's grid, so long microbatches get large tiles."""
    has_room = head_size <= _LANES and window is None  # in the chip's vector memory
    if tokens >= 8192 and has_room:
        return 1024
    return 512 if tokens > 1024 else _LANES


def _block_sizes(block: int) -> splash.BlockSizes:
    return splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=min(block, 512),
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=min(block, 512),
        block_q_dq=block,
        block_kv_dq=block,
    )


def _segment_ids(packing: Packing) -> splash.SegmentIds:
    """A group's prompt is one segment and its rollouts another, which the prompt's second copy joins."""
    in_rollout = packing.index >= 0
    own = 2 * packing.row + in_rollout
    shared = jnp.where(in_rollout, -1, own + 1)
    return splash.SegmentIds(q=own, kv=jnp.concatenate([own, shared]))


@dataclasses.dataclass(frozen=True)
class _OwnRunOrSecondCopy:
    """The mask inside the kernel. Equal instances share a trace, which closures would not."""

    tokens: int

    def __call__(self, ends: jax.Array, key: jax.Array) -> jax.Array:
        first = jax.lax.shift_right_logical(ends, _OFFSET_BITS)
        last = ends & (2**_OFFSET_BITS - 1)
        return ((first <= key) & (key <= last)) | (key >= self.tokens)


def _computed_masks(spans: Spans, block: int) -> tuple[MaskInfo, MaskInfo]:
    ends: Any = (spans.own.first << _OFFSET_BITS) | spans.own.last
    tiles = jnp.concatenate([spans.own.tiles(block), spans.shared.tiles(block)], axis=1)
    over_keys, over_queries = _walks(tiles)
    return over_keys._replace(q_sequence=ends), over_queries._replace(q_sequence=ends)


def _stored_masks(spans: Spans, block: int, window: int) -> tuple[MaskInfo, MaskInfo]:
    tiles = spans.tiles(block)
    blocks = len(tiles)
    # A block of queries reaches one window back, and one window into the prompt of its first group.
    reach = 2 * (math.ceil(window / block) + 1)
    capacity = sum(min(causal, reach) for causal in range(1, blocks + 1))

    def tile_mask(query_block: jax.Array, key_block: jax.Array) -> jax.Array:
        queries = jax.tree.map(lambda offsets: offsets.reshape(blocks, block)[query_block], spans)
        return queries.holds(key_block * block + jnp.arange(block))

    masks = jax.vmap(tile_mask)(*jnp.nonzero(tiles, size=capacity))
    slot = (jnp.cumsum(tiles) - 1).reshape(tiles.shape).astype(jnp.int16)
    over_keys, over_queries = _walks(tiles)
    return (
        over_keys._replace(partial_mask_blocks=masks, mask_next=_at_next_visible(tiles, slot)[None]),
        over_queries._replace(
            partial_mask_blocks=masks.swapaxes(1, 2), mask_next=_at_next_visible(tiles.T, slot.T).T[None]
        ),
    )


def _walks(tiles: jax.Array) -> tuple[MaskInfo, MaskInfo]:
    """Which tiles to run and which block to load at each, walking over keys and walking over queries.

    These tables live in the chip's small scalar memory, hence the narrow types.
    """
    query_block, key_block = jnp.indices(tiles.shape, jnp.int16)

    def walk(block_to_load: jax.Array) -> MaskInfo:
        return MaskInfo(
            data_next=block_to_load[None],
            mask_next=None,
            block_mask=tiles[None].astype(jnp.int8),
            partial_mask_blocks=None,
            q_sequence=None,
        )

    return walk(_at_next_visible(tiles, key_block)), walk(_at_next_visible(tiles.T, query_block.T).T)


def _at_next_visible(tiles: jax.Array, values: jax.Array) -> jax.Array:
    """For each tile, the value at the next visible tile in row order. A skipped tile prefetches that."""
    order = jnp.where(tiles.ravel(), jnp.arange(tiles.size), tiles.size)
    return values.ravel()[jax.lax.cummin(order, reverse=True) % tiles.size].reshape(tiles.shape)
