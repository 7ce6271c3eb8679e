"""The order of a piece's patches, and how a tower learns where each one lies.

Patches come token by token, with the tokens row by row and each token's own patches row by row. Merging is
then only a reshape. Padding follows, as if the image had more rows.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.errors import require
from gfcr_jax.vision._config import TowerConfig


def as_patches(config: TowerConfig, pixels: np.ndarray, grid: np.ndarray, size: int) -> np.ndarray:
    """On the host, the image processor's pixels as `[patches, patch features]`, padded to `size` tokens."""
    rows, columns = map(int, grid)
    merge, patch = config.merge_size, config.patch_size
    if config.family.tiled:
        # Pixels that do not fill a patch are left out, as a convolution does.
        fits = pixels.ndim == 3 and len(pixels) == config.channels and rows == columns
        fits = fits and all(side // patch == rows * merge for side in pixels.shape[1:])
    else:
        fits = pixels.shape == (rows * columns * merge**2, config.patch_features)
    require(
        fits,
        f"An image of {rows} x {columns} tokens has pixels of shape {pixels.shape}, which do not suit a "
        f"tower with patches of {patch} pixels and tokens of {merge} x {merge} patches. Use the model's "
        "own image processor, with its own patch and merge sizes.",
    )
    if config.family.tiled:
        side = rows * merge * patch
        require(size == rows * columns, "This model's tiles must all have the same size.")
        squares = pixels[:, :side, :side].reshape(-1, rows, merge, patch, columns, merge, patch)
        return squares.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, config.patch_features)
    return np.pad(pixels, [(0, size * merge**2 - len(pixels)), (0, 0)])


def patch_places(config: TowerConfig, grid: jax.Array, patches: int) -> jax.Array:
    """`[patches, 2]` The row and the column of each patch, in a piece of `grid[2]` tokens."""
    token, within = jnp.divmod(jnp.arange(patches), config.patches_per_token)
    token_places = jnp.stack(jnp.divmod(token, grid[1]), axis=1)
    return token_places * config.merge_size + jnp.stack(jnp.divmod(within, config.merge_size), axis=1)


def window_ids(config: TowerConfig, grid: jax.Array, places: jax.Array, is_real: jax.Array) -> jax.Array:
    """`[patches]` Which attention window each patch is in. Padding has a last window to itself."""
    assert config.window_size
    row, column = (places // (config.window_size * config.merge_size)).T
    return jnp.where(is_real, row * grid[1] + column, grid.prod())


def rotary_angles(config: TowerConfig, places: jax.Array) -> jax.Array:
    """`[patches, Dh / 2]` The first half of them follow the row, and the second half the column."""
    assert config.rope_theta
    count = config.head_size // 4
    frequencies = (config.rope_theta ** -(np.arange(count) / count)).astype(np.float32)
    return (places[:, :, None].astype(jnp.float32) * frequencies).reshape(len(places), -1)


def bucketed_positions(table: jax.Array, places: jax.Array) -> jax.Array:
    """`[patches, hidden]` For a square tile, the entry of `table` in whose square each patch starts."""
    table_side = math.isqrt(len(table))
    row, column = jnp.asarray(position_buckets(math.isqrt(len(places)), table_side))[places].T
    return table[row * table_side + column]


def position_buckets(side: int, table_side: int) -> np.ndarray:
    """`[side]` Along one axis, the table's index for each patch of a tile.

    In exact arithmetic it is `index * table_side // side`. transformers compares float32 fractions, which
    puts some patches that start on a border into the bucket before, so this rounds as it does.
    """
    starts = np.arange(side, dtype=np.float32) * (np.float32(1) / np.float32(side))
    borders = (np.arange(1, table_side) / table_side).astype(np.float32)
    return np.searchsorted(borders, starts, side="right").astype(np.int32)


def interpolated_positions(table: jax.Array, places: jax.Array, sides: jax.Array) -> jax.Array:
    """`[patches, hidden]` The table stretched bilinearly over `sides[2]` patches, corner to corner."""
    table_side = math.isqrt(len(table))
    last = table_side - 1
    steps = jnp.maximum(sides - 1, 1)
    before, remainder = jnp.divmod(places * last, steps)
    share = remainder.astype(jnp.float32) / steps.astype(jnp.float32)
    neighbours = (jnp.minimum(before, last), 1 - share), (jnp.minimum(before + 1, last), share)
    terms = [
        table[row[:, 0] * table_side + column[:, 1]] * (row_share[:, :1] * column_share[:, 1:])
        for row, row_share in neighbours
        for column, column_share in neighbours
    ]
    return sum(terms[1:], terms[0]).astype(table.dtype)
