"""Attention among a piece's patches, in memory that grows only linearly with their number.

In both functions `q`, `k`, `v` and the result are `[P, H, Dh]`, and `q` is already scaled.
"""

import jax
import jax.numpy as jnp

# The most scores that full attention holds at once: 128 MiB of them.
_MAX_SCORES = 2**25


def full_attention(q: jax.Array, k: jax.Array, v: jax.Array, is_real: jax.Array) -> jax.Array:
    """Each patch attends to all that `is_real[P]` marks."""
    patches, heads, _ = q.shape
    block = max(8, _MAX_SCORES // (patches * heads) // 8 * 8)
    if block >= patches:
        return _attend(q, k, v, is_real)
    mixed = jax.lax.map(lambda queries: _attend(queries, k, v, is_real), _in_blocks(q, block))
    return mixed.reshape(-1, *q.shape[1:])[:patches]


def window_attention(q: jax.Array, k: jax.Array, v: jax.Array, windows: jax.Array, longest: int) -> jax.Array:
    """Each patch attends to those with the same entry in `windows[P]`.

    A window's patches must be consecutive, and at most `longest`. Windows at an image's edge are smaller,
    so they do not line up with blocks of that length. But none reaches beyond the block before or after.
    """

    def with_neighbours(x: jax.Array, fill: int = 0) -> jax.Array:
        blocks = _in_blocks(x, longest, fill)
        edge = jnp.full_like(blocks[:1], fill)
        blocks = jnp.concatenate([edge, blocks, edge])
        return jnp.concatenate([blocks[:-2], blocks[1:-1], blocks[2:]], axis=1)

    mask = _in_blocks(windows, longest)[:, :, None] == with_neighbours(windows, fill=-1)[:, None, :]
    mixed = jax.vmap(_attend)(_in_blocks(q, longest), with_neighbours(k), with_neighbours(v), mask)
    return mixed.reshape(-1, *q.shape[1:])[: len(q)]


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    scores = jnp.einsum("nhd,mhd->hnm", q, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(jnp.float32).min))
    return jnp.einsum("hnm,mhd->nhd", weights.astype(v.dtype), v)


def _in_blocks(x: jax.Array, size: int, fill: int = 0) -> jax.Array:
    padding = [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, constant_values=fill).reshape(-1, size, *x.shape[1:])
