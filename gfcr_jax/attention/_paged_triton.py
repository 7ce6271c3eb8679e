"""Paged attention on an NVIDIA GPU, as one Triton kernel that walks each sequence's pages."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.attention._paged import FlatBatch, InterleavedKernel, PassShape
from gfcr_jax.attention._paged_items import QueryTiles, Sums, chunk_tiles, short_tiles
from gfcr_jax.attention._triton_call import add_keys, no_keys, triton_call

_LEAST_ROWS = 16  # of a matrix that tensor cores multiply
_PROGRAMS = 4096  # enough to keep a large GPU busy
_MOST_PARTS = 16


class Walk(struct.PyTreeNode):
    """What the kernel needs of a pass with B tokens."""

    table: jax.Array  # [S, M]
    tiles: tuple[QueryTiles, ...]  # of the short sequences, and of the chunks if there are any
    covered: tuple[jax.Array, ...]  # [B] for each: the rows that are in one of its tiles
    reads: jax.Array  # [1]


@dataclasses.dataclass(frozen=True)
class TritonKernel(InterleavedKernel):
    tile = 64

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def plan(self, batch: FlatBatch, shape: PassShape, window: int | None) -> Walk:
        reads = short_tiles(batch, shape).pages(self.page_size, window)[1].sum(keepdims=True) * self.page_size
        shape = self._fitting(shape)
        tiles = [short_tiles(batch, shape)]
        if shape.chunks:
            tiles.append(chunk_tiles(batch, shape, self._chunk_queries))
        covered = (each.places(each.row, 0, shape.tokens) >= 0 for each in tiles)
        return Walk(batch.table, tuple(tiles), tuple(covered), reads)

    @functools.partial(jax.jit, static_argnums=(0, 4, 5))
    def attend(
        self, q: jax.Array, pages: jax.Array, work: Walk, shape: PassShape, window: int | None
    ) -> jax.Array:
        # A few long sequences would leave most of the GPU idle, so each is cut into parts.
        parts = min(max(_PROGRAMS // (work.tiles[0].most_used * self.kv_heads), 1), _MOST_PARTS)
        output = jnp.zeros_like(q)
        kinds = (self._fitting(shape).width, parts), (self._chunk_queries, 1)
        for tiles, covered, (queries, parts) in zip(work.tiles, work.covered, kinds, strict=False):
            mixed, log_total = self._call(q, pages, work.table, tiles, queries, parts, window)
            merged = (mixed * jax.nn.softmax(log_total, axis=0)[..., None]).sum(axis=0)
            output = jnp.where(covered[:, None, None], merged.astype(q.dtype), output)
        return output

    def reads(self, work: Walk, shape: PassShape) -> jax.Array:
        return work.reads[0]

    @property
    def _chunk_queries(self) -> int:
        return max(self.tile // (self.heads // self.kv_heads), 1)

    def _fitting(self, shape: PassShape) -> PassShape:
        """Drafts that are too long for one tile go as chunks."""
        if shape.width <= self._chunk_queries:
            return shape
        return PassShape(shape.tokens, self._chunk_queries, chunks=shape.tokens // self._chunk_queries)

    def _call(
        self,
        q: jax.Array,
        pages: jax.Array,
        table: jax.Array,
        tiles: QueryTiles,
        queries: int,
        parts: int,
        window: int | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Each part's output [parts, B, H, D], and its log total weight. Only the tiles' rows are set."""
        # Pallas is experimental and slow to import, so only those who use it depend on it.
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import triton

        share, size = self.heads // self.kv_heads, self.page_size
        rows = max(pl.next_power_of_2(queries * share), _LEAST_ROWS)

        def paged_kernel(q: Any, pages: Any, table: Any, tiles: Any, output: Any, log_total: Any) -> None:
            part, kv_head, index = (pl.program_id(axis) for axis in (2, 0, 1))
            tile = jax.tree.map(lambda column: column[index], tiles)
            query, head = jax.lax.div(jnp.arange(rows), share), jax.lax.rem(jnp.arange(rows), share)
            place, used = (tile.row + query, kv_head * share + head), query < tile.count
            vectors = *(each[:, None] for each in place), jnp.arange(self.head_size)[None]
            own = triton.load(q.at[vectors], mask=used[:, None], other=0)

            def add_page(column: jax.Array, sums: Sums) -> Sums:
                page, position = table[tile.sequence, column], column * size + jnp.arange(size)
                written = (position < tile.position + tile.count)[:, None]
                k, v = (
                    triton.load(pages.at[page, :, 2 * kv_head + which], mask=written, other=0)
                    for which in range(2)
                )
                distance = tile.position + query[:, None] - position[None]
                visible = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
                return add_keys(sums, own, k, v, visible)

            first, count = tile.pages(size, window)
            begin, end = (first + jax.lax.div(count * each, parts) for each in (part, part + 1))
            peak, total, mixed = jax.lax.fori_loop(begin, end, add_page, no_keys(own))
            total = jnp.maximum(total, 1)  # a part may have no page
            triton.store(output.at[part, *vectors], mixed / total[:, None], mask=used[:, None])
            triton.store(log_total.at[part, *place], peak + jnp.log(total), mask=used)

        like = [jax.ShapeDtypeStruct((parts, *q.shape[:axes]), jnp.float32) for axes in (3, 2)]
        grid = self.kv_heads, len(tiles.count), parts
        return triton_call(paged_kernel, like, grid, q, pages, table, tiles, q=q)
