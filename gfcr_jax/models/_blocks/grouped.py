"""Multiplies each token by the matrices of the experts that it chose, at a cost that follows those alone.

`jax.lax.ragged_dot` does this on a TPU. Elsewhere it multiplies every row by every expert's matrix. So the
rows are sorted by expert and padded to whole tiles, and each tile meets one matrix.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

_LEAST_TILE, _LARGEST_TILE = 8, 256
_TILES_AT_ONCE = 32  # on a GPU, which one tile would not fill


class Tiles(struct.PyTreeNode):
    """Places for M = N x k choices of experts, in n tiles of equal size."""

    row: jax.Array  # [N, k] of each choice
    choice: jax.Array  # [rows] in each, as token x k + slot; M for padding
    expert: jax.Array  # [n] of each tile
    group_sizes: jax.Array  # [E] each expert's rows, padding included

    @classmethod
    def of(cls, chosen: jax.Array, experts: int) -> "Tiles":
        """For `chosen[N, k]`. There is room for any choices, so no token is ever dropped."""
        flat, total = chosen.ravel(), chosen.size
        size = min(max(1 << (-(-total // experts) - 1).bit_length(), _LEAST_TILE), _LARGEST_TILE)
        count = min(total, total // size + experts)  # each expert leaves at most one tile part empty
        count += -count % min(count, _TILES_AT_ONCE)

        load = jnp.zeros(experts, jnp.int32).at[flat].add(1)
        padding = -load % size
        order = jnp.argsort(flat, stable=True)
        sorted_rows = jnp.arange(total) + (jnp.cumsum(padding) - padding)[flat[order]]
        ends = jnp.cumsum(load + padding)
        return cls(
            row=jnp.zeros_like(order).at[order].set(sorted_rows, unique_indices=True).reshape(chosen.shape),
            choice=jnp.full(count * size, total).at[sorted_rows].set(order, unique_indices=True),
            expert=jnp.minimum((jnp.arange(count)[:, None] * size >= ends).sum(axis=1), experts - 1),
            group_sizes=load + padding,
        )


def grouped_matmul(rows: jax.Array, kernels: jax.Array, tiles: Tiles) -> jax.Array:
    """`rows[rows, in]`, each by its expert's matrix in `kernels[E, in, out]`. Padding must be zero."""
    return jax.lax.platform_dependent(
        rows,
        kernels,
        tiles,
        tpu=lambda rows, kernels, tiles: jax.lax.ragged_dot(rows, kernels, tiles.group_sizes),
        cpu=functools.partial(tiled_matmul, 1),
        default=functools.partial(tiled_matmul, min(_TILES_AT_ONCE, len(tiles.expert))),
    )


# JAX cannot differentiate a loop whose trip count is known only at run time.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def tiled_matmul(at_once: int, rows: jax.Array, kernels: jax.Array, tiles: Tiles) -> jax.Array:
    """`grouped_matmul` in a loop that takes so many tiles at once."""
    return _product("nti,nio->nto", at_once, rows, kernels, tiles, kernels.shape[2])


def _backward(at_once: int, inputs: tuple[jax.Array, jax.Array, Tiles], cotangent: jax.Array) -> tuple:
    rows, kernels, tiles = inputs
    experts, left, right = (_by_trip(x, at_once, tiles) for x in (tiles.expert, rows, cotangent))

    def add(trip: jax.Array, sums: jax.Array) -> jax.Array:
        terms = jnp.einsum("nti,nto->nio", left[trip], right[trip], preferred_element_type=jnp.float32)
        return sums.at[experts[trip].ravel()].add(terms)

    return (
        _product("nto,nio->nti", at_once, cotangent, kernels, tiles, kernels.shape[1]),
        _loop(add, jnp.zeros(kernels.shape, jnp.float32), at_once, tiles).astype(kernels.dtype),
        None,
    )


tiled_matmul.defvjp(lambda at_once, *inputs: (tiled_matmul(at_once, *inputs), inputs), _backward)


def _product(
    equation: str, at_once: int, rows: jax.Array, kernels: jax.Array, tiles: Tiles, width: int
) -> jax.Array:
    experts, inputs = (_by_trip(x, at_once, tiles) for x in (tiles.expert, rows))

    def fill(trip: jax.Array, outputs: jax.Array) -> jax.Array:
        return outputs.at[trip].set(jnp.einsum(equation, inputs[trip], kernels[experts[trip].ravel()]))

    return _loop(fill, jnp.zeros((*inputs.shape[:-1], width), rows.dtype), at_once, tiles).reshape(-1, width)


def _by_trip(x: jax.Array, at_once: int, tiles: Tiles) -> jax.Array:
    """[trips, at_once, tile size, ...]"""
    return x.reshape(len(tiles.expert) // at_once, at_once, -1, *x.shape[1:])


def _loop(body: Callable[..., jax.Array], start: jax.Array, at_once: int, tiles: Tiles) -> jax.Array:
    """A CPU stops at the last tile in use. A GPU would wait for the host in each trip of such a loop."""
    count = len(tiles.expert)
    in_use = tiles.group_sizes.sum() // (len(tiles.choice) // count)
    return jax.lax.fori_loop(0, in_use if at_once == 1 else count // at_once, body, start)
