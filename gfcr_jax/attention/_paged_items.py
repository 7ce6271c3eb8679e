"""A pass as a flat list of items, each a few queries of one sequence against a few of its pages."""

import math

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.attention._paged import FlatBatch, PassShape

Sums = tuple[jax.Array, jax.Array, jax.Array]  # a running softmax: the peak, the total and the output

MASKED = -1e30  # finite, so that an item with nothing visible gives no NaN


def take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[indices]`, clamped to the ends. Plain indexing spends several operations on negative indices."""
    return x.at[indices].get(mode="clip", wrap_negative_indices=False)


class QueryTiles(struct.PyTreeNode):
    """T runs of consecutive queries, each within one sequence."""

    sequence: jax.Array  # [T]
    row: jax.Array  # [T] the first query's row in the flat batch
    position: jax.Array  # [T] the first query's position in its sequence
    count: jax.Array  # [T] queries; 0 for an unused tile
    most_used: int = struct.field(pytree_node=False)

    def pages(self, page_size: int, window: int | None) -> tuple[jax.Array, jax.Array]:
        """The first column of the table that each tile sees, and how many columns it sees."""
        oldest = (
            jnp.zeros_like(self.position) if window is None else jnp.maximum(self.position - window + 1, 0)
        )
        first = jax.lax.div(oldest, page_size)
        last = jax.lax.div(self.position + self.count - 1, page_size)
        return first, jnp.where(self.count > 0, last - first + 1, 0)

    def places(self, index: jax.Array, queries: int, tokens: int) -> jax.Array:
        """[tokens], for each row its tile's `index[T]` x `queries` + its rank there; -1 if it is in none."""
        rank = jnp.arange(tokens)[:, None] - self.row
        return jnp.where((rank >= 0) & (rank < self.count), index * queries + rank, -1).max(axis=1)


class PageItems(struct.PyTreeNode):
    """N items. An item's keys are those of its pages, end to end."""

    pages: jax.Array  # [N, span]
    row: jax.Array  # [N] the first query's row in the flat batch
    count: jax.Array  # [N] queries; 0 for an unused item
    lead: jax.Array  # [N] the first query's position minus the first key's

    def rows(self, queries: int, tokens: int) -> jax.Array:
        """[N, queries], each query's row in the flat batch, or `tokens` where there is none."""
        index = jnp.arange(queries)
        return jnp.where(index < self.count[:, None], self.row[:, None] + index, tokens)

    def written(self, keys: int) -> jax.Array:
        """[N, keys], true up to the last query's own key. Later places may hold anything."""
        return jnp.arange(keys) < (self.lead + self.count)[:, None]

    def visible(self, queries: int, keys: int, window: int | None) -> jax.Array:
        """[N, queries, keys]. Only the rows of the first `count` queries mean anything."""
        distance = self.lead[:, None, None] + jnp.arange(queries)[:, None] - jnp.arange(keys)
        return (distance >= 0) if window is None else (distance >= 0) & (distance < window)


def short_tiles(batch: FlatBatch, shape: PassShape) -> QueryTiles:
    """One tile a sequence, unused unless the sequence is short."""
    count = jnp.where(batch.count <= shape.width, batch.count, 0)
    row = jnp.cumsum(batch.count) - batch.count
    return QueryTiles(jnp.arange(len(count)), row, batch.start, count, min(len(count), shape.tokens))


def chunk_tiles(batch: FlatBatch, shape: PassShape, size: int) -> QueryTiles:
    """The sequences that are not short, cut into tiles of `size` queries. The used tiles come first."""
    chunks = min(shape.chunks, len(batch.count))
    most = max((shape.tokens + chunks * (size - 1)) // size, 1)
    tiles = jnp.where(batch.count > shape.width, jax.lax.div(batch.count + size - 1, size), 0)
    sequence, rank, used = _locate(jnp.arange(most), tiles, jnp.cumsum(tiles))
    skipped = rank * size
    row = take(jnp.cumsum(batch.count) - batch.count, sequence) + skipped
    count = jnp.where(used, jnp.minimum(take(batch.count, sequence) - skipped, size), 0)
    return QueryTiles(sequence, row, take(batch.start, sequence) + skipped, count, most)


def _locate(index: jax.Array, sizes: jax.Array, ends: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For runs of `sizes` laid end to end: each index's run, its rank in that, and whether it is in any."""
    # A search in two steps, since a binary one needs a loop, and comparing with every end is slow.
    width = math.isqrt(len(ends) - 1) + 1
    blocks = jnp.pad(ends, (0, -len(ends) % width), mode="edge").reshape(-1, width)
    block = (index[:, None] >= blocks[:-1, -1]).sum(axis=1, dtype=jnp.int32)
    inside = (index[:, None] >= take(blocks, block)).sum(axis=1, dtype=jnp.int32)
    run = jnp.minimum(block * width + inside, len(ends) - 1)
    return run, index - take(ends - sizes, run), index < ends[-1]


class ItemList(struct.PyTreeNode):
    """All items of some tiles, in the tiles' order. They are made on demand, since most places go unused."""

    table: jax.Array  # [S, M]
    tiles: QueryTiles
    sizes: jax.Array  # [T] its items
    ends: jax.Array  # [T] the running sum of `sizes`
    page_size: int = struct.field(pytree_node=False)
    span: int = struct.field(pytree_node=False)  # pages an item
    window: int | None = struct.field(pytree_node=False)
    widest: int = struct.field(pytree_node=False)  # the most items that a tile can have

    @classmethod
    def of(
        cls,
        table: jax.Array,
        tiles: QueryTiles,
        queries: int,
        page_size: int,
        span: int,
        window: int | None,
    ) -> "ItemList":
        """`queries` is the most that a tile has."""
        _, columns = tiles.pages(page_size, window)
        sizes = jax.lax.div(columns + span - 1, span)
        widest = table.shape[1]
        if window is not None:
            widest = min(widest, -(-(window + queries - 2) // page_size) + 1)
        return cls(table, tiles, sizes, jnp.cumsum(sizes), page_size, span, window, -(-widest // span))

    @property
    def capacity(self) -> int:
        """The most items that there can be."""
        return self.tiles.most_used * self.widest

    def at(self, index: jax.Array) -> PageItems:
        """The items at `index[N]`. Those past the list's end are unused, and name page 0."""
        tile, rank, used = _locate(index, self.sizes, self.ends)
        tiles = jax.tree.map(lambda column: take(column, tile), self.tiles)
        oldest, seen = tiles.pages(self.page_size, self.window)
        first = oldest + rank * self.span
        columns = jnp.minimum(first[:, None] + jnp.arange(self.span), (oldest + seen - 1)[:, None])
        pages = take(self.table.reshape(-1), tiles.sequence[:, None] * self.table.shape[1] + columns)
        return PageItems(
            pages=jnp.where(used[:, None], pages, 0),
            row=tiles.row,
            count=jnp.where(used, tiles.count, 0),
            lead=tiles.position - first * self.page_size,
        )
