"""Flash attention over the packed layout as Triton kernels, which visit only the tiles with a visible key.

The queries' and the keys' gradients have a kernel each, so that no sum depends on the order of the programs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl

from gfcr_jax.attention._blockwise import product
from gfcr_jax.attention._packing import Packing, pad_to_blocks
from gfcr_jax.attention._spans import Spans
from gfcr_jax.attention._triton_call import add_keys, has_wide_heads, no_keys, triton_call
from gfcr_jax.models import KEPT


def triton_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, window: int | None
) -> jax.Array:
    tokens, block = len(q), 32 if has_wide_heads(q) else 64
    q, k, v, packing = pad_to_blocks(q, k, v, packing, block)
    spans = Spans.of(packing, window)
    return _attend(q, k, v, spans, spans.tiles(block))[:tokens]


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, tiles: jax.Array) -> jax.Array:
    return _forward(q, k, v, spans, tiles)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, tiles: jax.Array
) -> tuple[jax.Array, tuple]:
    log_total = jax.ShapeDtypeStruct((q.shape[1], len(q)), jnp.float32)
    mixed, log_total = checkpoint_name(_call(_forward_kernel, (q, log_total), tiles, q, k, v, spans), KEPT)
    return mixed, (q, k, v, spans, tiles, mixed, log_total)


def _backward(saved: tuple, d_mixed: jax.Array) -> tuple:
    q, k, v, spans, tiles, mixed, log_total = saved
    # The softmax's gradient needs the sum of weights x d_weights over all keys, which equals this.
    mean_d_weight = (mixed.astype(jnp.float32) * d_mixed).sum(axis=-1).T
    inputs = q, k, v, spans, d_mixed, log_total, mean_d_weight
    (d_q,) = _call(_queries_kernel, (q,), tiles, *inputs)
    d_k, d_v = _call(_keys_kernel, (k, v), tiles.T, *inputs)
    return d_q, d_k, d_v, None, None


_attend.defvjp(_forward, _backward)


@dataclasses.dataclass(frozen=True)
class _Program:
    """Inside a kernel, the head and the block of tokens whose outputs it computes."""

    head: jax.Array
    block: jax.Array
    size: int
    visits: Any  # references to [B, B] the blocks that share a tile with each, and [B] how many do

    def rows(self, block: jax.Array) -> Any:
        return pl.ds(block * self.size, self.size)

    def offsets(self, block: jax.Array) -> jax.Array:
        return block * self.size + jnp.arange(self.size)

    def fold(self, add_tile: Callable[[jax.Array, Any], Any], start: Any) -> Any:
        """Runs `add_tile(block, carry)` for each block that shares a tile with its own."""
        (blocks, counts), own = self.visits, self.block
        return jax.lax.fori_loop(0, counts[own], lambda n, carry: add_tile(blocks[own, n], carry), start)


def _call(kernel: Callable[..., None], like: tuple, tiles: jax.Array, *inputs: Any) -> Any:
    """Runs a program for each head and block of `like[0]`, over the tiles in its row of `tiles[B, B]`."""
    visits = jnp.argsort(~tiles, axis=1, stable=True), tiles.sum(axis=1, dtype=jnp.int32)

    def packed_kernel(visits: Any, *references: Any) -> None:
        kernel(_Program(pl.program_id(0), pl.program_id(1), len(like[0]) // len(tiles), visits), *references)

    return triton_call(packed_kernel, like, (like[0].shape[1], len(tiles)), visits, *inputs, q=inputs[0])


def _forward_kernel(this: _Program, q: Any, k: Any, v: Any, spans: Any, output: Any, log_total: Any) -> None:
    head, rows = this.head, this.rows(this.block)
    kv_head, own, spans = jax.lax.div(head, q.shape[1] // k.shape[1]), q[rows, head], _read(spans, rows)

    def add_tile(block: jax.Array, sums: tuple) -> tuple:
        place = this.rows(block), kv_head
        return add_keys(sums, own, k[place], v[place], spans.holds(this.offsets(block)))

    peak, total, mixed = this.fold(add_tile, no_keys(own))
    output[rows, head] = (mixed / total[:, None]).astype(output.dtype)
    log_total[head, rows] = peak + jnp.log(total)


def _queries_kernel(
    this: _Program, q: Any, k: Any, v: Any, spans: Any, d_mixed: Any, log_total: Any, mean: Any, d_q: Any
) -> None:
    head, rows = this.head, this.rows(this.block)
    kv_head, own, spans = jax.lax.div(head, q.shape[1] // k.shape[1]), q[rows, head], _read(spans, rows)
    d_mixed, log_total, mean = d_mixed[rows, head], log_total[head, rows], mean[head, rows]

    def add_tile(block: jax.Array, gradient: jax.Array) -> jax.Array:
        keys, values = k[this.rows(block), kv_head], v[this.rows(block), kv_head]
        weights = jnp.exp(product("qd,kd->qk", own, keys) - log_total[:, None])
        weights = jnp.where(spans.holds(this.offsets(block)), weights, 0)
        d_scores = weights * (product("qd,kd->qk", d_mixed, values) - mean[:, None])
        return gradient + product("qk,kd->qd", d_scores, keys)

    d_q[rows, head] = this.fold(add_tile, _zeros(own)).astype(d_q.dtype)


def _keys_kernel(
    this: _Program, q: Any, k: Any, v: Any, spans: Any, d_mixed: Any, log_total: Any, mean: Any, *outputs: Any
) -> None:
    place, offsets = (this.rows(this.block), this.head), this.offsets(this.block)[:, None]
    keys, values, share = k[place], v[place], q.shape[1] // k.shape[1]

    # The tiles are transposed here, so that each product's left side is the one that was just computed.
    def add_tile(head: jax.Array, block: jax.Array, gradients: tuple) -> tuple:
        rows = this.rows(block)
        queries, d_output, seen = q[rows, head], d_mixed[rows, head], _read(spans, rows)
        own, shared = (
            (s.first[None] <= offsets) & (offsets <= s.last[None]) for s in (seen.own, seen.shared)
        )
        weights = jnp.exp(product("kd,qd->kq", keys, queries) - log_total[head, rows][None])
        weights = jnp.where(own | shared, weights, 0)
        d_scores = weights * (product("kd,qd->kq", values, d_output) - mean[head, rows][None])
        d_k, d_v = product("kq,qd->kd", d_scores, queries), product("kq,qd->kd", weights, d_output)
        return gradients[0] + d_k, gradients[1] + d_v

    def add_head(index: jax.Array, gradients: tuple) -> tuple:
        return this.fold(functools.partial(add_tile, this.head * share + index), gradients)

    gradients = jax.lax.fori_loop(0, share, add_head, (_zeros(keys), _zeros(values)))
    for output, gradient in zip(outputs, gradients, strict=True):
        output[place] = gradient.astype(output.dtype)


def _read(spans: Spans, rows: Any) -> Spans:
    return jax.tree.map(lambda column: column[rows], spans)


def _zeros(like: jax.Array) -> jax.Array:
    return jnp.zeros(like.shape, jnp.float32)
