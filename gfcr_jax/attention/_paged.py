"""What the engine gives a paged attention kernel, and what every such kernel provides."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


class FlatBatch(struct.PyTreeNode):
    """The S sequences of one data shard's pass.

    The pass's B tokens lie in sequence order, so sequence `s` begins at row `cumsum(count)[s] - count[s]`.
    The rows after the last sequence are padding.
    """

    table: jax.Array  # [S, M] the page of each stretch of a sequence; anything past its end
    start: jax.Array  # [S] the position of its first token in this pass
    count: jax.Array  # [S] its tokens in this pass; 0 if it is idle


@dataclasses.dataclass(frozen=True)
class PassShape:
    """The static limits of a pass."""

    tokens: int  # B
    width: int  # a sequence with at most so many tokens is short: it decodes, perhaps with drafts
    chunks: int  # at most so many sequences are longer: they read a chunk of their prompt


@dataclasses.dataclass(frozen=True)
class PagedKernel(abc.ABC):
    """A layout of KV pages, and attention over it. Head counts are those of one shard."""

    page_size: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: np.dtype

    tile: ClassVar[int]  # how many queries of a chunk are handled together
    heads_axis: ClassVar[int]  # the axis of every leaf of the pages that is sharded by KV heads

    @abc.abstractmethod
    def empty(self, pages: int, kv_heads: int, *, scratch: bool = False) -> Any:
        """One layer's pages: a pytree whose leaves have the page as axis 0.

        `kv_heads` counts those of all shards. With `scratch`, the pages may hold anything in place of zeros.
        """

    @abc.abstractmethod
    def write(self, pages: Any, page: jax.Array, offset: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        """Stores `k` and `v[N, Hkv, D]` at `page[N]` and `offset[N]`, unless there is no such page."""

    @abc.abstractmethod
    def read(self, pages: Any, page: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The inverse of `write`: the `k` and `v[N, Hkv, D]` at `page[N]` and `offset[N]`."""

    @abc.abstractmethod
    def plan(self, batch: FlatBatch, shape: PassShape, window: int | None) -> Any:
        """What `attend` needs to know of a pass, as a pytree of arrays. Layers with one window share it."""

    @abc.abstractmethod
    def attend(self, q: jax.Array, pages: Any, work: Any, shape: PassShape, window: int | None) -> jax.Array:
        """Causal attention of the scaled `q[B, H, D]`, once the pass's keys and values are written.

        `window` is how many positions a query sees, its own included. Rows of padding come out finite.
        """

    @abc.abstractmethod
    def reads(self, work: Any, shape: PassShape) -> jax.Array:
        """How many KV positions one layer reads for the short sequences, needed or not."""


class InterleavedKernel(PagedKernel):
    """Pages are one array [pages, page size, 2 Hkv, D], in which each key head precedes its value head."""

    heads_axis = 2

    def empty(self, pages: int, kv_heads: int, *, scratch: bool = False) -> jax.Array:
        return jnp.zeros((pages, self.page_size, 2 * kv_heads, self.head_size), self.dtype)

    def write(
        self, pages: jax.Array, page: jax.Array, offset: jax.Array, k: jax.Array, v: jax.Array
    ) -> jax.Array:
        interleaved = jnp.stack([k, v], axis=2).reshape(len(k), -1, self.head_size).astype(self.dtype)
        return pages.at[page, offset].set(interleaved, mode="drop", wrap_negative_indices=False)

    def read(self, pages: jax.Array, page: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        interleaved = pages[page, offset]
        return interleaved[:, 0::2], interleaved[:, 1::2]
