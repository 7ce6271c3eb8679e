"""Paged attention on a TPU, through JAX's `ragged_paged_attention`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from gfcr_jax.attention._paged import FlatBatch, InterleavedKernel, PassShape

_TABLE_BYTES = 512 * 1024  # half of a chip's scalar memory
_BLOCK_BYTES = 4 * 1024**2  # the kernel holds two blocks of pages in vector memory
_BLOCK_KEYS = 1024
_BLOCKS_A_TABLE = 32  # a sequence's last block is read whole, so blocks stay small against the limit
_LANES = 128


class RaggedCall(struct.PyTreeNode):
    """One call of the kernel: up to R busy sequences, whose rows are consecutive."""

    lengths: jax.Array  # [R] keys, counted from the first page of the table
    table: jax.Array  # [R, columns]
    bounds: jax.Array  # [R + 1] where each sequence's queries begin, counted from `rows[0]`
    sequences: jax.Array  # [1] at least 1
    rows: jax.Array  # [2] the call's first row in the flat batch, and the row after its last


def ragged_obstacle(kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    """Why the kernel cannot run this case, or None if it can."""
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32):
        return f"needs bfloat16 or float32, not {jnp.dtype(dtype)}"
    if head_size % _LANES:
        return f"needs a head size that is a multiple of {_LANES}, not {head_size}"
    words = 2 * kv_heads * jnp.dtype(dtype).itemsize // 4
    if words not in (1, 2, 4) and words % 8:
        return f"cannot tile {kv_heads} KV heads on a device"
    return None


@dataclasses.dataclass(frozen=True)
class RaggedKernel(InterleavedKernel):
    tile = 32

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def plan(self, batch: FlatBatch, shape: PassShape, window: int | None) -> tuple[RaggedCall, ...]:
        sequences, columns = batch.table.shape
        first = jnp.zeros_like(batch.start)
        if window is not None:
            # The kernel reads a table from its start, so the pages behind the window are left out.
            first = jnp.maximum(batch.start - window + 1, 0) // self.page_size
            columns = min(columns, -(-(window + shape.tokens - 2) // self.page_size) + 1)

        # The kernel takes no sequence without queries, so the busy ones move to the front.
        order = jnp.argsort(batch.count == 0, stable=True)[: min(sequences, shape.tokens)]
        first, count = first[order], batch.count[order]
        lengths = jnp.where(count > 0, batch.start[order] + count - first * self.page_size, 0)
        table = batch.table.at[order[:, None], first[:, None] + jnp.arange(columns)].get(mode="clip")
        table = jnp.where(jnp.arange(columns) * self.page_size < lengths[:, None], table, 0)
        row = jnp.cumsum(count) - count

        row_bytes = 4 * _LANES * -(-columns // _LANES)
        most = max(_TABLE_BYTES // row_bytes, 1)
        parts = (slice(begin, begin + most) for begin in range(0, len(order), most))
        return tuple(_call(table[part], lengths[part], count[part], row[part][0]) for part in parts)

    @functools.partial(jax.jit, static_argnums=(0, 4, 5))
    def attend(
        self,
        q: jax.Array,
        pages: jax.Array,
        work: tuple[RaggedCall, ...],
        shape: PassShape,
        window: int | None,
    ) -> jax.Array:
        # Pallas is experimental and slow to import, so only those who use it depend on it.
        from jax.experimental.pallas.ops.tpu import ragged_paged_attention as pallas

        row = jnp.arange(len(q))[:, None, None]
        output = jnp.zeros_like(q)
        for index, call in enumerate(work):
            begin, end = call.rows
            attended = pallas.ragged_paged_attention(
                jnp.roll(q, -begin, axis=0) if index else q,
                pages,
                call.lengths,
                call.table,
                call.bounds,
                call.sequences,
                sliding_window=window,
                num_kv_pages_per_block=self._block_pages(call),
                num_queries_per_block=self._block_queries(shape),
            )
            attended = jnp.roll(attended, begin, axis=0) if index else attended
            output = jnp.where((row >= begin) & (row < end), attended, output)  # other rows are not written
        return output

    def reads(self, work: tuple[RaggedCall, ...], shape: PassShape) -> jax.Array:
        total, queries = jnp.int32(0), self._block_queries(shape)
        for call in work:
            keys = self._block_pages(call) * self.page_size
            begin, end = call.bounds[:-1], call.bounds[1:]
            visits = (
                (end - 1) // queries - begin // queries + 1
            )  # one for each block of queries that it is in
            is_short = (end > begin) & (end - begin <= shape.width)
            total += jnp.where(is_short, visits * keys * -(-call.lengths // keys), 0).sum()
        return total

    def _block_pages(self, call: RaggedCall) -> int:
        key_bytes = 2 * self.kv_heads * self.head_size * self.dtype.itemsize
        most = min(_BLOCK_KEYS, _BLOCK_BYTES // key_bytes) // self.page_size
        columns = call.table.shape[1]
        least = min(-(-_LANES // self.page_size), columns)
        return max(min(columns // _BLOCKS_A_TABLE, most), least)

    def _block_queries(self, shape: PassShape) -> int:
        """A whole block is multiplied with the keys of each sequence in it, so decoding wants a small one."""
        return self.tile if shape.chunks else 8


def _call(table: jax.Array, lengths: jax.Array, count: jax.Array, first_row: jax.Array) -> RaggedCall:
    rows = jnp.stack([first_row, first_row + count.sum()])
    # The kernel always starts to fetch a first sequence, and must finish. So an empty call gets one query.
    count, lengths = count.at[0].max(1), lengths.at[0].max(1)
    bounds = jnp.pad(jnp.cumsum(count), (1, 0))
    return RaggedCall(lengths, table, bounds, (count > 0).sum(keepdims=True, dtype=jnp.int32), rows)
