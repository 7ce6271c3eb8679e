"""A set's images, as the jitted step sees them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.experimental import io_callback

from gfcr_jax.data import FIRST_IMAGE_TOKEN, ImageStore
from gfcr_jax.vision._cache import FeatureCache
from gfcr_jax.vision._callbacks import NO_PIECE, ImageHost, TowerCallbacks
from gfcr_jax.vision._encoder import encode
from gfcr_jax.vision._tower import Tower


class Images(struct.PyTreeNode):
    """Says what the image ids in a set's prompts stand for. Pixels and features stay on the host.

    A piece is what a tower encodes at once: a tile, or a whole image. Token `j` of piece `p` has the id
    `FIRST_IMAGE_TOKEN + offsets[p] + j`.
    """

    offsets: jax.Array  # [pieces + 1]
    grids: jax.Array  # [pieces + 1, 2] rows and columns of tokens; the spare row keeps it from being empty
    host: ImageHost = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls,
        store: ImageStore,
        cache: FeatureCache,
        place: Callable[[np.ndarray], jax.Array] = jnp.asarray,
        callback: Callable[..., Any] = io_callback,
    ) -> "Images":
        """The images of a store. `place` puts an array on the devices."""
        grids = np.concatenate([np.reshape(store.grids, (-1, 2)), [[1, 1]]]).astype(np.int32)
        offsets = np.asarray(store.offsets, np.int32)
        return cls(place(offsets), place(grids), ImageHost(store, cache, callback))

    def as_text(self, tokens: jax.Array) -> jax.Array:
        """The tokens, with the placeholder's id in the place of each image id."""
        return jnp.where(tokens >= FIRST_IMAGE_TOKEN, self.host.store.placeholder_id, tokens)

    def rope_offsets(self, tokens: jax.Array) -> jax.Array:
        """`[..., L, 3]` Qwen's time, height and width position of each of `tokens[..., L]`, less its index.

        The sequences start at position 0. An image's tokens count their rows and columns from the position
        at which it starts, and the text goes on from the end of its longer side.
        """
        is_image = tokens >= FIRST_IMAGE_TOKEN
        piece, index = self._locate(tokens)
        rows, columns = self.grids[piece, 0], self.grids[piece, 1]
        ends_image = is_image & (index == rows * columns - 1)
        saved = jnp.where(ends_image, rows * columns - jnp.maximum(rows, columns), 0)
        saved_before = jnp.cumsum(saved, axis=-1) - saved
        within = jnp.stack([jnp.zeros_like(index), index // columns, index % columns], axis=-1)
        return (within - (index + saved_before)[..., None]).astype(jnp.int32)

    def features(self, tower: Tower, tokens: jax.Array, name: str = "model") -> jax.Array:
        """`[N, tower.config.width]` The features of `tokens[N]`, in the tower's dtype. Zeros for text.

        Pieces that the cache lacks are encoded here, one at a time. There are no collectives, so under
        `jax.shard_map` each device may pass its own tokens. Like any `io_callback`, this must stay outside
        a `jax.checkpoint` that is differentiated.

        If host code raises, the exception goes to the cache's `errors` and the features are NaN.

        Args:
            tokens: Text, and any parts of any pieces.
            name: Tells this tower's entries in the cache from those of others.
        """
        return self._features(jax.lax.stop_gradient(tower), tokens, name)

    @functools.partial(jax.jit, static_argnums=3)
    def _features(self, tower: Tower, tokens: jax.Array, name: str) -> jax.Array:
        callbacks = TowerCallbacks(self.host, name, tower.config, tower.dtype)
        is_image = tokens >= FIRST_IMAGE_TOKEN

        def zeros() -> jax.Array:
            return jnp.zeros((len(tokens), tower.config.width), tower.dtype)

        def fetch() -> jax.Array:
            found, missing, failed = callbacks.look_up(tokens)
            # The loop alone would do, but the weights are stacked before it starts.
            features = jax.lax.cond(
                (missing != NO_PIECE).any(),
                lambda: self._encode_missing(tower, callbacks, tokens, found, missing),
                lambda: found,
            )
            return jnp.where((failed & is_image)[:, None], jnp.nan, features)

        return jax.lax.cond(is_image.any(), fetch, zeros) if self.host.sizes else zeros()

    def _encode_missing(
        self, tower: Tower, callbacks: TowerCallbacks, tokens: jax.Array, found: jax.Array, missing: jax.Array
    ) -> jax.Array:
        """Fills in the rows of `found[N, width]` for which `missing[N]` names a piece."""
        weights, sizes = tower.stacked(), self.host.sizes
        _, index = self._locate(tokens)

        def encode_at(size: int, piece: jax.Array) -> jax.Array:
            patches, failed = callbacks.patches(piece, size)
            features = encode(tower.config, weights, patches, self.grids[piece])
            # Since the result depends on this call, a later look-up cannot overtake it.
            failed |= callbacks.keep(piece, features, is_sound=~failed)
            return jnp.where(failed, jnp.nan, features[jnp.minimum(index, size - 1)])

        def encode_next(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            features, missing = carry
            piece = missing.max()
            too_small = (np.array(sizes, np.int32) < self.grids[piece].prod()).sum()
            fresh = jax.lax.switch(too_small, [functools.partial(encode_at, size) for size in sizes], piece)
            done = missing == piece
            return jnp.where(done[:, None], fresh, features), jnp.where(done, NO_PIECE, missing)

        return jax.lax.while_loop(lambda carry: carry[1].max() != NO_PIECE, encode_next, (found, missing))[0]

    def _locate(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's piece, and its index in that piece. The index of text is 0."""
        flat = jnp.maximum(tokens - FIRST_IMAGE_TOKEN, 0)
        piece = jnp.searchsorted(self.offsets, flat, side="right") - 1
        return piece, flat - self.offsets[piece]
