"""Flash attention in plain JAX: one tile of scores at a time, and only the tiles that hold a visible key.

The number of tiles depends on the data, and JAX cannot reverse such a loop, so the backward pass is written
out. It recomputes each tile's weights from the queries' log-sum-exp instead of storing them.

Shapes: B blocks of n queries or m keys, h key heads with g query heads each, and d features.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from gfcr_jax.attention._packing import Packing, pad_to_blocks
from gfcr_jax.attention._spans import Spans
from gfcr_jax.models import KEPT

Carry = TypeVar("Carry")

# Finite, so that a query that has seen no key yet gives no NaN. Its first real score rescales that to zero.
_HIDDEN_SCORE = -1e30


def blockwise_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, window: int | None
) -> jax.Array:
    small, large = (functools.partial(_in_blocks, window=window, block=block) for block in (128, 512))
    if len(q) <= 2048:
        return small(q, k, v, packing)
    # Small blocks skip more, and fit a CPU's cache. Large ones keep an accelerator busy on a long microbatch.
    return jax.lax.platform_dependent(q, k, v, packing, cpu=small, default=large)


def _in_blocks(
    q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, *, window: int | None, block: int
) -> jax.Array:
    tokens, heads, head_size = q.shape
    kv_heads = k.shape[1]
    q, k, v, packing = pad_to_blocks(q, k, v, packing, block)
    spans = Spans.of(packing, window)
    only_padding = ((packing.index < 0) & (packing.positions == 0)).reshape(-1, block).all(axis=1)
    mixed = _attend(
        q.reshape(-1, block, kv_heads, heads // kv_heads, head_size).transpose(0, 2, 3, 1, 4),
        k.reshape(-1, block, kv_heads, head_size).swapaxes(1, 2),
        v.reshape(-1, block, kv_heads, head_size).swapaxes(1, 2),
        jax.tree.map(lambda offsets: offsets.reshape(-1, block), spans),
        spans.tiles(block) & ~only_padding[:, None],
    )
    return mixed.transpose(0, 3, 1, 2, 4).reshape(q.shape)[:tokens]


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, tiles: jax.Array) -> jax.Array:
    """Maps q[B, h, g, n, d], k and v[B, h, m, d], spans[B, n] and tiles[B, B] to [B, h, g, n, d]."""
    return _forward(q, k, v, spans, tiles)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, tiles: jax.Array
) -> tuple[jax.Array, tuple]:
    def attend_block(query_block: tuple) -> tuple[jax.Array, jax.Array]:
        q, spans, visible = query_block

        def add_tile(j: jax.Array, running: tuple) -> tuple:
            peak, total, mixed = running
            scores = _scores(q, k[j], spans, j)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = rescale * total + weights.sum(axis=-1, keepdims=True)
            return new_peak, total, rescale * mixed + product("hgnm,hmd->hgnd", weights, v[j])

        zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        start = zeros + _HIDDEN_SCORE, zeros, jnp.zeros(q.shape, jnp.float32)
        peak, total, mixed = _fold_where(visible, add_tile, start)
        total = jnp.where(visible.any(), total, 1)  # a block of padding has no tile
        return (mixed / total).astype(q.dtype), peak + jnp.log(total)

    mixed, log_total = checkpoint_name(jax.lax.map(attend_block, (q, spans, tiles)), KEPT)
    return mixed, (q, k, v, spans, tiles, mixed, log_total)


def _backward(saved: tuple, d_mixed: jax.Array) -> tuple:
    q, k, v, spans, tiles, mixed, log_total = saved

    def add_block(d_kv: tuple, query_block: tuple) -> tuple[tuple, jax.Array]:
        q, spans, visible, mixed, log_total, d_mixed = query_block
        # The softmax's gradient needs the sum of weights x d_weights over all keys, which equals this.
        mean_d_weight = (mixed.astype(jnp.float32) * d_mixed).sum(axis=-1, keepdims=True)

        def add_tile(j: jax.Array, gradients: tuple) -> tuple:
            d_q, d_k, d_v = gradients
            weights = jnp.exp(_scores(q, k[j], spans, j) - log_total)
            d_scores = weights * (product("hgnd,hmd->hgnm", d_mixed, v[j]) - mean_d_weight)
            weights, d_scores = weights.astype(v.dtype), d_scores.astype(k.dtype)
            return (
                d_q + product("hgnm,hmd->hgnd", d_scores, k[j]),
                d_k.at[j].add(product("hgnd,hgnm->hdm", q, d_scores)),
                d_v.at[j].add(product("hgnd,hgnm->hdm", d_mixed, weights)),
            )

        d_q, d_k, d_v = _fold_where(visible, add_tile, (jnp.zeros(q.shape, jnp.float32), *d_kv))
        return (d_k, d_v), d_q.astype(q.dtype)

    # These two add up as [B, h, d, m], since a CPU would otherwise transpose each tile of scores.
    zeros = jnp.zeros(k.mT.shape, jnp.float32)
    (d_k, d_v), d_q = jax.lax.scan(add_block, (zeros, zeros), (q, spans, tiles, mixed, log_total, d_mixed))
    return d_q, d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None, None


_attend.defvjp(_forward, _backward)


def _scores(q: jax.Array, k: jax.Array, spans: Spans, key_block: jax.Array) -> jax.Array:
    """[h, g, n, m] One tile's scores, masked."""
    block = k.shape[1]
    visible = spans.holds(key_block * block + jnp.arange(block))
    return jnp.where(visible, product("hgnd,hmd->hgnm", q, k), _HIDDEN_SCORE)


def product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiplies in the dtype of `right` and accumulates in float32."""
    return jnp.einsum(subscripts, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _fold_where(marked: jax.Array, step: Callable[[jax.Array, Carry], Carry], start: Carry) -> Carry:
    """Runs `step(j, carry)` for each `j` at which `marked[j]` is true."""
    (indices,) = jnp.nonzero(marked, size=len(marked))
    return jax.lax.fori_loop(0, marked.sum(), lambda n, carry: step(indices[n], carry), start)
