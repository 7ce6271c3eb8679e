"""Paged attention as a loop over the live pages: for CPUs, and wherever nothing better applies."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.attention._paged import FlatBatch, PagedKernel, PassShape
from gfcr_jax.attention._paged_items import ItemList, PageItems, chunk_tiles, short_tiles

Pages = tuple[jax.Array, jax.Array]  # keys and values, each [pages, Hkv, page size, D]
Sums = tuple[
    jax.Array, jax.Array, jax.Array
]  # a running softmax: peak [B, H], total [B, H], output [B, H, D]

_MASKED = -1e30  # finite, so that an item with nothing visible gives no NaN


class Trips(struct.PyTreeNode):
    """Items, grouped by the trip of the loop that handles them."""

    items: PageItems  # [most trips, items a trip, ...]
    count: jax.Array  # [1] trips in use


@dataclasses.dataclass(frozen=True)
class ListKernel(PagedKernel):
    tile = 32
    heads_axis = 1

    def empty(self, pages: int, kv_heads: int, *, scratch: bool = False) -> Pages:
        make = jax.lax.empty if scratch else jnp.zeros
        shape = (pages, kv_heads, self.page_size, self.head_size)
        return make(shape, self.dtype), make(shape, self.dtype)

    def write(self, pages: Pages, page: jax.Array, offset: jax.Array, k: jax.Array, v: jax.Array) -> Pages:
        keys, values = pages
        return (
            keys.at[page, :, offset].set(k.astype(self.dtype), mode="drop"),
            values.at[page, :, offset].set(v.astype(self.dtype), mode="drop"),
        )

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def plan(self, batch: FlatBatch, shape: PassShape, window: int | None) -> tuple[Trips, ...]:
        size = self.page_size
        tiles = short_tiles(batch, shape)
        work = [_trips(ItemList.of(batch.table, tiles, shape.width, shape.tokens, size, 1, window), 16)]
        if shape.chunks:
            tiles, span = chunk_tiles(batch, shape, self.tile), min(-(-128 // size), batch.table.shape[1])
            work.append(
                _trips(ItemList.of(batch.table, tiles, self.tile, shape.tokens, size, span, window), 1)
            )
        return tuple(work)

    @functools.partial(jax.jit, static_argnums=(0, 4, 5))
    def attend(
        self, q: jax.Array, pages: Pages, work: tuple[Trips, ...], shape: PassShape, window: int | None
    ) -> jax.Array:
        output = jnp.zeros_like(q, jnp.float32)
        sums = (output[..., 0] + _MASKED, output[..., 0], output)
        for trips, queries in zip(work, (shape.width, self.tile), strict=False):

            def trip(index: jax.Array, sums: Sums, trips: Trips = trips, queries: int = queries) -> Sums:
                items = jax.tree.map(lambda column: column[index], trips.items)
                return _add_items(sums, q, pages, items, queries, window)

            sums = jax.lax.fori_loop(0, trips.count[0], trip, sums)
        _, total, output = sums
        return (output / jnp.maximum(total, 1)[..., None]).astype(q.dtype)

    def reads(self, work: tuple[Trips, ...], shape: PassShape) -> jax.Array:
        _, items, span = work[0].items.pages.shape
        return work[0].count[0] * (items * span * self.page_size)


def _trips(items: ItemList, size: int) -> Trips:
    count = jax.lax.div(items.ends[-1:] + size - 1, size)
    most = -(-items.capacity // size)

    def fill(trip: jax.Array, filled: PageItems) -> PageItems:
        new = items.take(trip * size + jnp.arange(size))
        return jax.tree.map(lambda column, row: column.at[trip].set(row), filled, new)

    column = jnp.zeros_like(count, shape=(most, size))
    blank = PageItems(jnp.zeros_like(count, shape=(most, size, items.span)), column, column, column)
    return Trips(jax.lax.fori_loop(0, count[0], fill, blank), count)


def _add_items(
    sums: Sums, q: jax.Array, pages: Pages, items: PageItems, queries: int, window: int | None
) -> Sums:
    peak, total, output = sums
    tokens, heads, head_size = q.shape
    size, kv_heads = len(items.row), pages[0].shape[1]
    k, v = (
        leaf.at[items.pages].get(mode="clip").swapaxes(1, 2).reshape(size, kv_heads, -1, head_size)
        for leaf in pages
    )
    v = jnp.where(items.written(v.shape[2])[:, None, :, None], v, 0)
    rows = items.rows(queries, tokens)
    grouped = q.at[rows].get(mode="clip").reshape(size, queries, kv_heads, -1, head_size)
    scores = jnp.einsum("nqhgd,nhkd->nqhgk", grouped, k, preferred_element_type=jnp.float32)
    visible = items.visible(queries, k.shape[2], window)[:, :, None]
    scores = jnp.where(visible, scores.reshape(size, queries, heads, -1), 2 * _MASKED)
    new_peak = peak.at[rows].max(scores.max(axis=-1), mode="drop")
    rescale = jnp.exp(peak - new_peak)
    weights = jnp.exp(scores - new_peak.at[rows].get(mode="clip")[..., None])
    mixed = jnp.einsum(
        "nqhgk,nhkd->nqhgd",
        weights.reshape(*grouped.shape[:-1], -1).astype(v.dtype),
        v,
        preferred_element_type=jnp.float32,
    )
    return (
        new_peak,
        (total * rescale).at[rows].add(weights.sum(axis=-1), mode="drop"),
        (output * rescale[..., None]).at[rows].add(mixed.reshape(size, queries, heads, -1), mode="drop"),
    )
