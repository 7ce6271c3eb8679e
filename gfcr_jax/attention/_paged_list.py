"""Paged attention as loops over the live pages: for CPUs, and wherever nothing better applies."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.experimental.buffer_callback import buffer_callback

from gfcr_jax.attention._paged import FlatBatch, PagedKernel, PassShape
from gfcr_jax.attention._paged_items import (
    MASKED,
    ItemList,
    PageItems,
    QueryTiles,
    Sums,
    chunk_tiles,
    short_tiles,
    take,
)

# Keys [pages, Hkv, D, page size] and values [pages, Hkv, page size, D]. Both are summed over their third
# axis, which leaves the last to the processor's vectors.
Pages = tuple[jax.Array, jax.Array]

_TRIP_NUMBERS = 2**18  # in the keys of one trip over short sequences: enough to repay a trip's fixed cost
_PAGES_A_SEQUENCE = 2  # nor does a trip take more than this for each sequence, lest most of it be padding
_CHUNK_KEYS = 256  # that a tile of a chunk reads in one trip
_FILLED_BYTES = 4 * 1024**2
_FUSED_SUM = 32  # XLA splits a longer sum in two, and then copies its terms


class ListedPass(struct.PyTreeNode):
    items: PageItems  # [most trips, items a trip], of the short sequences
    trips: jax.Array  # [1] those in use
    place: jax.Array | None  # [B] with drafts: a row's sequence's first row x width + its rank, or -1
    tiles: QueryTiles | None  # of the chunks
    table: jax.Array | None  # [S, M]


@dataclasses.dataclass(frozen=True)
class ListKernel(PagedKernel):
    tile = 32
    heads_axis = 1

    def empty(self, pages: int, kv_heads: int, *, scratch: bool = False) -> Pages:
        make = _unfilled if scratch else jnp.zeros
        keys = make((pages, kv_heads, self.head_size, self.page_size), self._stored)
        return keys, make((pages, kv_heads, self.page_size, self.head_size), self._stored)

    @functools.partial(jax.jit, static_argnums=0)
    def write(self, pages: Pages, page: jax.Array, offset: jax.Array, k: jax.Array, v: jax.Array) -> Pages:
        keys, values = pages
        k, v = (x.astype(self.dtype).view(self._stored) for x in (k, v))
        return (
            keys.at[page, :, :, offset].set(k, mode="drop", wrap_negative_indices=False),
            values.at[page, :, offset].set(v, mode="drop", wrap_negative_indices=False),
        )

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def plan(self, batch: FlatBatch, shape: PassShape, window: int | None) -> ListedPass:
        items = ItemList.of(batch.table, short_tiles(batch, shape), shape.width, self.page_size, 1, window)
        page_numbers = self.kv_heads * self.page_size * self.head_size
        size = min(
            -(-_TRIP_NUMBERS // page_numbers), _PAGES_A_SEQUENCE * items.tiles.most_used, items.capacity
        )
        trips = jax.lax.div(items.ends[-1:] + size - 1, size)

        def fill(trip: jax.Array, filled: PageItems) -> PageItems:
            new = items.at(trip * size + jnp.arange(size))
            return jax.tree.map(
                lambda column, row: jax.lax.dynamic_update_index_in_dim(column, row, trip, 0), filled, new
            )

        blank = jnp.zeros_like(trips, shape=(-(-items.capacity // size), size))
        filled = jax.lax.fori_loop(0, trips[0], fill, PageItems(blank[..., None], blank, blank, blank))
        place = items.tiles.places(items.tiles.row, shape.width, shape.tokens) if shape.width > 1 else None
        if not shape.chunks:
            return ListedPass(filled, trips, place, None, None)
        return ListedPass(
            filled, trips, place, chunk_tiles(batch, shape, self._chunk_queries(shape)), batch.table
        )

    @functools.partial(jax.jit, static_argnums=(0, 4, 5))
    def attend(
        self, q: jax.Array, pages: Pages, work: ListedPass, shape: PassShape, window: int | None
    ) -> jax.Array:
        grouped = q.astype(self.dtype).reshape(len(q), pages[0].shape[1], -1, self.head_size)
        output = _attend_short(grouped, pages, work, shape.width, window)
        if work.tiles is not None and work.table is not None:
            output = _attend_chunks(
                output, grouped, pages, work.tiles, work.table, self._chunk_queries(shape), window
            )
        return output.reshape(q.shape).astype(q.dtype)

    def reads(self, work: ListedPass, shape: PassShape) -> jax.Array:
        return work.trips[0] * (work.items.row.shape[1] * self.page_size)

    @property
    def _stored(self) -> np.dtype:
        """Half floats are kept as their bits. To write one, JAX 0.10 on a CPU widens the whole pool."""
        return np.dtype(np.uint16) if self.dtype.itemsize == 2 else self.dtype

    def _chunk_queries(self, shape: PassShape) -> int:
        return min(self.tile, shape.tokens)


def _attend_short(
    q: jax.Array, pages: Pages, work: ListedPass, queries: int, window: int | None
) -> jax.Array:
    """Maps `q[B, Hkv, G, D]` to outputs of that shape, which are zero outside the short sequences."""
    tokens, kv_heads, share, head_size = q.shape
    # A sequence's queries and sums are kept at its first row, as one matrix for each KV head.
    if queries > 1:
        following = take(q, jnp.arange(tokens)[:, None] + jnp.arange(queries))
        q = following.swapaxes(1, 2).reshape(tokens, kv_heads, queries * share, head_size)

    def add_trip(trip: jax.Array, sums: Sums) -> Sums:
        peak, total, output = sums
        items = jax.tree.map(lambda column: _at(column, trip), work.items)
        k, v = (take(leaf, items.pages[:, 0]).view(q.dtype) for leaf in pages)
        keys, row = v.shape[2], jnp.where(items.count > 0, items.row, tokens)
        visible = items.visible(queries, keys, window).repeat(share, axis=1)[:, None]
        scores = jnp.where(visible, _product(take(q, row), k), 2 * MASKED)  # [N, Hkv, Q x G, keys]
        new_peak = peak.at[row].max(scores.max(axis=-1), mode="drop", wrap_negative_indices=False)
        weights, rescale = jnp.exp(scores - take(new_peak, row)[..., None]), jnp.exp(peak - new_peak)
        mixed = _product(weights.astype(v.dtype), _keep(v, items.written(keys)[:, None, :, None]))
        return (
            new_peak,
            (total * rescale).at[row].add(weights.sum(axis=-1), mode="drop", wrap_negative_indices=False),
            (output * rescale[..., None]).at[row].add(mixed, mode="drop", wrap_negative_indices=False),
        )

    output = _finish(jax.lax.fori_loop(0, work.trips[0], add_trip, _no_sums(q))).astype(q.dtype)
    if work.place is None:
        return output
    by_query = output.reshape(tokens, kv_heads, queries, share, head_size).swapaxes(1, 2)
    by_row = take(by_query.reshape(-1, kv_heads, share, head_size), work.place)
    return jnp.where(work.place[:, None, None, None] >= 0, by_row, 0)


def _attend_chunks(
    output: jax.Array,
    q: jax.Array,
    pages: Pages,
    tiles: QueryTiles,
    table: jax.Array,
    queries: int,
    window: int | None,
) -> jax.Array:
    """Fills the chunks' rows of `output[B, Hkv, G, D]`, a tile at a time."""
    tokens, kv_heads, share, head_size = q.shape
    page_size = pages[1].shape[2]
    span = min(-(-_CHUNK_KEYS // page_size), table.shape[1])
    keys = span * page_size

    def attend_tile(index: jax.Array, output: jax.Array) -> jax.Array:
        tile = jax.tree.map(lambda column: _at(column, index), tiles)
        first, columns = tile.pages(page_size, window)
        rows = jnp.where(jnp.arange(queries) < tile.count, tile.row + jnp.arange(queries), tokens)
        own = take(q, rows).swapaxes(0, 1).reshape(kv_heads, queries * share, head_size)

        def add_span(trip: jax.Array, sums: Sums) -> Sums:
            peak, total, mixed = sums
            column = first + trip * span
            ids = take(_at(table, tile.sequence), jnp.minimum(column + jnp.arange(span), first + columns - 1))
            lead = tile.position - column * page_size
            k = take(pages[0], ids).view(q.dtype).transpose(1, 2, 0, 3).reshape(kv_heads, head_size, keys)
            v = take(pages[1], ids).view(q.dtype).swapaxes(0, 1).reshape(kv_heads, keys, head_size)
            v = _keep(v, (jnp.arange(keys) < lead + tile.count)[:, None])
            distance = lead + np.arange(queries).repeat(share)[:, None] - jnp.arange(keys)
            visible = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
            scores = jnp.where(visible, jnp.matmul(own, k, preferred_element_type=jnp.float32), 2 * MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=-1))
            weights, rescale = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
            added = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
            return new_peak, total * rescale + weights.sum(axis=-1), mixed * rescale[..., None] + added

        sums = jax.lax.fori_loop(0, jax.lax.div(columns + span - 1, span), add_span, _no_sums(own))
        attended = _finish(sums).reshape(kv_heads, queries, share, head_size).swapaxes(0, 1)
        return output.at[rows].set(attended.astype(q.dtype), mode="drop", wrap_negative_indices=False)

    return jax.lax.fori_loop(0, (tiles.count > 0).sum(), attend_tile, output)


def _unfilled(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Memory as it was found, so that pages which are never used cost nothing.

    On a CPU, `jax.lax.empty` writes zeros, at over a second a gigabyte. A callback that leaves its result
    alone does not. But JAX caches no program that has a callback, so small arrays go without.
    """
    if math.prod(shape) * dtype.itemsize <= _FILLED_BYTES:
        return jnp.zeros(shape, dtype)
    untouched = buffer_callback(lambda context, result: None, jax.ShapeDtypeStruct(shape, dtype))
    return jax.lax.platform_dependent(cpu=untouched, default=lambda: jnp.zeros(shape, dtype))


def _no_sums(q: jax.Array) -> Sums:
    output = jnp.zeros_like(q, jnp.float32)
    return output[..., 0] + MASKED, output[..., 0], output


def _finish(sums: Sums) -> jax.Array:
    _, total, output = sums
    return output / jnp.maximum(total, 1)[..., None]  # the peak itself adds 1 to the total of a row in use


def _product(x: jax.Array, matrices: jax.Array) -> jax.Array:
    """`x[N, Hkv, rows, C] @ matrices[N, Hkv, C, columns]`, in float32."""
    if x.shape[2] > 1 or x.shape[3] > _FUSED_SUM:
        return jnp.matmul(x, matrices, preferred_element_type=jnp.float32)
    # For a single row, copying the pages takes longer than the product. XLA fuses the copy into a sum, unless
    # it knows the sum for one and hands it to a library. Hence the negations.
    terms = x[..., None].astype(jnp.float32) * matrices[:, :, None].astype(jnp.float32)
    return jax.lax.reduce(terms, np.float32(0), lambda a, b: -(-a - b), (3,))


def _keep(x: jax.Array, mask: jax.Array) -> jax.Array:
    """`jnp.where(mask, x, 0)`, by bits. Inside a sum, a `where` can take twice as long."""
    bits = jnp.dtype(f"int{8 * x.dtype.itemsize}")
    ones = jax.lax.optimization_barrier(-mask.astype(bits))
    return jax.lax.bitcast_convert_type(jax.lax.bitcast_convert_type(x, bits) & ones, x.dtype)


def _at(x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
