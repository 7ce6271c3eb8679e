"""The three callbacks by which the step reaches the image store and the cache."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.data import FIRST_IMAGE_TOKEN, ImageStore
from gfcr_jax.vision._cache import FeatureCache
from gfcr_jax.vision._config import TowerConfig
from gfcr_jax.vision._patches import as_patches
from gfcr_jax.vision._sizes import choose_sizes

NO_PIECE = -1

# JAX copies a callback's arguments, and leaves those of 100 KiB or more to the threads that also run CPU
# devices. If every device were waiting for such a copy, no thread would be left to make it.
_CPU_ARGUMENT_BYTES = 96 * 1024


class ImageHost:
    """The objects on the host that callbacks use. Two are equal if they hold the very same ones."""

    def __init__(self, store: ImageStore, cache: FeatureCache, callback: Callable[..., Any]):
        self.store, self.cache, self.callback = store, cache, callback
        self.sizes = choose_sizes(np.diff(store.offsets))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageHost) and self._identities() == other._identities()

    def __hash__(self) -> int:
        return hash(self._identities())

    def _identities(self) -> tuple[int, ...]:
        return id(self.store), id(self.cache), id(self.callback)

    def call(
        self, function: Callable[..., Sequence[Any]], like: Sequence[jax.ShapeDtypeStruct], *args: jax.Array
    ) -> tuple[list[jax.Array], jax.Array]:
        """From inside the step, `function(*args)` on NumPy arrays, and whether it raised.

        After an exception, which goes to `cache.errors`, the results are zeros.
        """
        # Every result travels as a vector: under shard_map, JAX cannot lower mixed ranks for a TPU.
        vectors = [jax.ShapeDtypeStruct((math.prod(each.shape),), each.dtype) for each in like]
        shapes = [arg.shape for arg in args]

        def guarded(*in_parts: list[jax.Array]) -> tuple[list[np.ndarray], np.ndarray]:
            try:
                arrays = map(_joined, in_parts, shapes)
                results = zip(function(*arrays), vectors, strict=True)
                flat = [np.asarray(value, each.dtype).reshape(each.shape) for value, each in results]
                return flat, np.zeros(1, np.int32)
            except Exception as error:
                self.cache.errors.append(error)
                return [np.zeros(each.shape, each.dtype) for each in vectors], np.ones(1, np.int32)

        run = functools.partial(self.callback, guarded, (vectors, jax.ShapeDtypeStruct((1,), jnp.int32)))
        flat, failures = jax.lax.platform_dependent(
            cpu=lambda: run(*map(_small_parts, args)), default=lambda: run(*([arg.ravel()] for arg in args))
        )
        return [vector.reshape(each.shape) for vector, each in zip(flat, like, strict=True)], failures[0] > 0


def _small_parts(array: jax.Array) -> list[jax.Array]:
    step = _CPU_ARGUMENT_BYTES // array.dtype.itemsize
    return jnp.split(array.ravel(), list(range(step, array.size, step)))


def _joined(parts: list[jax.Array], shape: tuple[int, ...]) -> np.ndarray:
    return np.concatenate([np.asarray(part) for part in parts]).reshape(shape)


@dataclasses.dataclass(frozen=True)
class TowerCallbacks:
    """The callbacks for one tower. Each also returns whether it failed."""

    host: ImageHost
    name: str
    config: TowerConfig
    dtype: np.dtype

    def look_up(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The cached features `[N, width]`, and for each token `[N]` the piece to encode, or `NO_PIECE`."""
        like = [
            jax.ShapeDtypeStruct((len(tokens), self.config.width), self.dtype),
            jax.ShapeDtypeStruct(tokens.shape, jnp.int32),
        ]
        (features, missing), failed = self.host.call(self._look_up, like, tokens)
        return features, jnp.where(failed, NO_PIECE, missing), failed

    def patches(self, piece: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """A piece's patches, padded to `size` tokens."""
        store, config = self.host.store, self.config

        def on_host(piece: np.ndarray) -> list[np.ndarray]:
            return [as_patches(config, store.pixels(int(piece)), store.grids[piece], size)]

        like = jax.ShapeDtypeStruct((size * config.patches_per_token, config.patch_features), jnp.float32)
        (patches,), failed = self.host.call(on_host, [like], piece)
        return patches, failed

    def keep(self, piece: jax.Array, features: jax.Array, is_sound: jax.Array) -> jax.Array:
        """Puts a piece's padded features into the cache, if they are sound."""

        def on_host(piece: np.ndarray, features: np.ndarray, is_sound: np.ndarray) -> list[np.ndarray]:
            if is_sound:
                self.host.cache.put(self._key(int(piece)), features[: self._length(int(piece))].copy())
            return []

        return self.host.call(on_host, [], piece, features, is_sound.astype(jnp.int32))[1]

    def _look_up(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = self.host.store.offsets
        features = np.zeros((len(tokens), self.config.width), self.dtype)
        missing = np.full(len(tokens), NO_PIECE, np.int32)
        flat = tokens - FIRST_IMAGE_TOKEN
        pieces = np.searchsorted(offsets, flat, side="right") - 1  # -1 for text
        # Pieces with the same content are looked up once, and the first stands for all of them.
        seen: dict[Hashable, tuple[int, np.ndarray | None]] = {}
        for piece in np.unique(pieces[pieces >= 0]).tolist():
            key, places = self._key(piece), np.flatnonzero(pieces == piece)
            if key not in seen:
                seen[key] = piece, self.host.cache.get(key)
            first, cached = seen[key]
            if cached is None:
                missing[places] = first
            else:
                features[places] = cached[flat[places] - offsets[piece]]
        return features, missing

    def _length(self, piece: int) -> int:
        offsets = self.host.store.offsets
        return int(offsets[piece + 1] - offsets[piece])

    def _key(self, piece: int) -> Hashable:
        # The padded size and the dtype change the rounding. Without them in the key, a piece's features
        # would depend on which store or caller had asked first.
        size = next(size for size in self.host.sizes if size >= self._length(piece))
        return self.name, self.host.store.key(piece), size, self.dtype
