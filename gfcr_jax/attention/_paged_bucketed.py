"""Paged attention on a GPU, in plain JAX.

XLA waits for the host at each trip of a loop whose length depends on data. So the list of items is compiled
at a few fixed lengths, and a pass takes the shortest that holds its items. Nothing is summed by a scatter,
whose order on a GPU differs from run to run.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.attention._paged import FlatBatch, PagedKernel, PassShape
from gfcr_jax.attention._paged_items import MASKED, ItemList, PageItems, Sums, chunk_tiles, short_tiles, take

# Keys [pages, Hkv, page size, D] and values [pages, Hkv, D, page size]. Both are summed over their last axis.
# For a sum over any other, XLA writes out all the products first.
Pages = tuple[jax.Array, jax.Array]

# The lengths of the short sequences' list, as shares of the longest. Each costs compile time in every layer.
_SHARES = tuple(0.75**power for power in range(16))
_LEAST_KEYS = 4096  # so few are read in the time that it takes to launch a kernel
_CHUNK_KEYS = 512  # keys of a chunk's item
_CHUNK_ITEMS = 8  # handled at once; this bounds the memory for scores
_CHUNK_GROWTH = 4


class Bucketed(struct.PyTreeNode):
    """The N items of T tiles, and the way back from those to the B rows."""

    items: PageItems  # [N]
    bucket: jax.Array  # [1] which of `lengths` this pass takes
    begin: jax.Array  # [T] a tile's first item
    end: jax.Array  # [T] the item after its last
    place: jax.Array  # [B] a row's tile x queries a tile + its rank in the tile; -1 if it is in none
    lengths: tuple[int, ...] = struct.field(pytree_node=False)
    widest: int = struct.field(pytree_node=False)  # the most items that a tile has


@dataclasses.dataclass(frozen=True)
class BucketedKernel(PagedKernel):
    tile = 128
    heads_axis = 1

    def empty(self, pages: int, kv_heads: int, *, scratch: bool = False) -> Pages:
        keys = jnp.zeros((pages, kv_heads, self.page_size, self.head_size), self.dtype)
        return keys, jnp.zeros((pages, kv_heads, self.head_size, self.page_size), self.dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def write(self, pages: Pages, page: jax.Array, offset: jax.Array, k: jax.Array, v: jax.Array) -> Pages:
        # With a slice between two indices, XLA would transpose the pool.
        page, offset, head = page[:, None], offset[:, None], jnp.arange(k.shape[1])
        keys = pages[0].at[page, head, offset]
        values = pages[1].at[page[..., None], head[:, None], jnp.arange(self.head_size), offset[..., None]]
        return (
            keys.set(k.astype(self.dtype), mode="drop", wrap_negative_indices=False),
            values.set(v.astype(self.dtype), mode="drop", wrap_negative_indices=False),
        )

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def plan(self, batch: FlatBatch, shape: PassShape, window: int | None) -> tuple[Bucketed, ...]:
        size, tokens = self.page_size, shape.tokens
        items = ItemList.of(batch.table, short_tiles(batch, shape), shape.width, size, 1, window)
        least = min(-(-_LEAST_KEYS // size), items.capacity)
        lengths = sorted({max(round(share * items.capacity), least) for share in _SHARES})
        short = _bucketed(items, lengths, shape.width, tokens)
        if not shape.chunks:
            return (short,)

        queries, span = min(self.tile, tokens), min(-(-_CHUNK_KEYS // size), batch.table.shape[1])
        items = ItemList.of(batch.table, chunk_tiles(batch, shape, queries), queries, size, span, window)
        trips = [-(-items.capacity // _CHUNK_ITEMS)]
        while trips[0] > 1:
            trips.insert(0, -(-trips[0] // _CHUNK_GROWTH))
        return short, _bucketed(items, [0, *(count * _CHUNK_ITEMS for count in trips)], queries, tokens)

    @functools.partial(jax.jit, static_argnums=(0, 4, 5))
    def attend(
        self, q: jax.Array, pages: Pages, work: tuple[Bucketed, ...], shape: PassShape, window: int | None
    ) -> jax.Array:
        grouped = q.reshape(len(q), pages[0].shape[1], -1, self.head_size)
        output = jnp.zeros_like(grouped)
        kinds = (_attend_short, shape.width), (_attend_chunks, min(self.tile, shape.tokens))
        for part, (attend, queries) in zip(work, kinds, strict=False):
            branches = [functools.partial(attend, length, queries, window) for length in part.lengths]
            by_tile = jax.lax.switch(part.bucket[0], branches, grouped, pages, part)
            by_row = take(by_tile.reshape(-1, *grouped.shape[1:]), part.place)
            output = jnp.where(part.place[:, None, None, None] >= 0, by_row, output)
        return output.reshape(q.shape)

    def reads(self, work: tuple[Bucketed, ...], shape: PassShape) -> jax.Array:
        return jnp.array(work[0].lengths, jnp.int32)[work[0].bucket[0]] * self.page_size


def _bucketed(items: ItemList, lengths: Sequence[int], queries: int, tokens: int) -> Bucketed:
    bucket = (items.ends[-1] > jnp.array(lengths)).sum(keepdims=True, dtype=jnp.int32)
    place = items.tiles.places(jnp.arange(len(items.ends)), queries, tokens)
    listed = items.at(jnp.arange(lengths[-1]))
    return Bucketed(listed, bucket, items.ends - items.sizes, items.ends, place, tuple(lengths), items.widest)


def _attend_short(
    length: int, queries: int, window: int | None, q: jax.Array, pages: Pages, work: Bucketed
) -> jax.Array:
    """Maps `q[B, Hkv, G, D]` to the tiles' outputs [T, Q, Hkv, G, D], from the first `length` items."""
    items = jax.tree.map(lambda column: column[:length], work.items)
    k, v = (take(leaf, items.pages[:, 0])[:, None] for leaf in pages)
    keys = k.shape[3]
    own = take(q, items.rows(queries, len(q)))

    scores = _sums_of_products(jnp.moveaxis(own, 3, 0), k)  # [G, N, Q, Hkv, keys]
    scores = jnp.where(items.visible(queries, keys, window)[:, :, None], scores, MASKED)
    peak = scores.max(axis=-1)
    weights = jnp.exp(scores - peak[..., None])
    mixed = _sums_of_products(weights, jnp.where(items.written(keys)[:, None, None, None], v, 0))

    index = work.begin[:, None] + jnp.arange(min(work.widest, length))  # [T, items a tile]
    is_own = (index < work.end[:, None])[..., None, None]
    index = jnp.minimum(index, work.end[:, None] - 1)  # repeats come from the cache
    peak, total, mixed = (x.at[:, index].get(mode="clip") for x in (peak, weights.sum(axis=-1), mixed))
    scale = jnp.where(is_own, jnp.exp(peak - peak.max(axis=2, keepdims=True)), 0)
    output = (mixed * scale[..., None]).sum(axis=2) / jnp.maximum((total * scale).sum(axis=2), 1)[..., None]
    return jnp.moveaxis(output, 0, 3).astype(q.dtype)


def _sums_of_products(factors: jax.Array, matrices: jax.Array) -> jax.Array:
    """Maps `factors[G, ..., C]` and `matrices[..., R, C]` to their float32 products [G, ..., R].

    XLA fuses the gather of the pages into a reduction, where a matmul would need a copy of them. One
    reduction with several results reads each page once for all the query heads that share it.
    """
    terms = [factor[..., None, :].astype(jnp.float32) * matrices.astype(jnp.float32) for factor in factors]
    zeros, last = [jnp.float32(0)] * len(terms), matrices.ndim - 1
    return jnp.stack(jax.lax.reduce(terms, zeros, lambda a, b: jax.tree.map(jax.lax.add, a, b), (last,)))


def _attend_chunks(
    length: int, queries: int, window: int | None, q: jax.Array, pages: Pages, work: Bucketed
) -> jax.Array:
    """The same as `_attend_short`, by matmuls on copies of a few items' pages at a time."""
    kv_heads, share, head_size = q.shape[1:]

    def add_items(sums: Sums, index: jax.Array) -> tuple[Sums, None]:
        items = jax.tree.map(lambda column: column[index], work.items)
        k, v = (take(leaf, items.pages) for leaf in pages)
        k = k.swapaxes(1, 2).reshape(len(index), kv_heads, -1, head_size)
        v = jnp.moveaxis(v, 1, 3).reshape(len(index), kv_heads, head_size, -1)
        v = jnp.where(items.written(k.shape[2])[:, None, None], v, 0)
        own = take(q, items.rows(queries, len(q)))
        scores = jnp.einsum("nqhgd,nhkd->nhqgk", own, k, preferred_element_type=jnp.float32)
        scores = jnp.where(items.visible(queries, k.shape[2], window)[:, None, :, None], scores, MASKED)
        item_peak = scores.max(axis=-1, keepdims=True)
        weights = jnp.exp(scores - item_peak)
        mixed = jnp.einsum(
            "nhqgk,nhdk->nhqgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32
        )

        peak, total, output = sums
        is_own = jnp.expand_dims((index >= work.begin[:, None]) & (index < work.end[:, None]), (2, 3, 4, 5))
        new_peak = jnp.maximum(peak, jnp.where(is_own, item_peak, MASKED).max(axis=1))
        rescale, scale = jnp.exp(peak - new_peak), jnp.exp(item_peak - new_peak[:, None])
        total = total * rescale + jnp.where(is_own, scale * weights.sum(axis=-1, keepdims=True), 0).sum(
            axis=1
        )
        output = output * rescale + jnp.where(is_own, scale * mixed, 0).sum(axis=1)
        return (new_peak, total, output), None

    output = jnp.zeros_like(q, jnp.float32, shape=(len(work.end), kv_heads, queries, share, head_size))
    sums = (output[..., :1] + MASKED, output[..., :1], output)
    (_, total, output), _ = jax.lax.scan(add_items, sums, jnp.arange(length).reshape(-1, _CHUNK_ITEMS))
    return (output / jnp.maximum(total, 1)).swapaxes(1, 2).astype(q.dtype)
