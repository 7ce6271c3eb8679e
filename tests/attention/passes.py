"""Scripted passes over a pool of pages, and dense attention in NumPy to compare with."""

import dataclasses

import numpy as np

from gfcr_jax.attention import FlatBatch, PassShape


@dataclasses.dataclass
class Scripted:
    batch: FlatBatch
    shape: PassShape
    q: np.ndarray  # [B, H, D]
    keys: np.ndarray  # [pages, page size, Hkv, D]
    values: np.ndarray  # the same
    written: np.ndarray  # [pages, page size]

    def pages(self, kernel):
        """The pool as `kernel` lays it out, with NaN wherever nothing is written."""
        count, size, kv_heads, _ = self.keys.shape
        page, offset = np.divmod(np.arange(count * size), size)
        k, v = (
            np.where(self.written[..., None, None], x, x.dtype.type(np.nan)).reshape(-1, *x.shape[2:])
            for x in (self.keys, self.values)
        )
        return kernel.write(kernel.empty(count, kv_heads), page, offset, k, v)

    def expected(self, window):
        """[tokens in use, H, D]"""
        rows = []
        share = self.q.shape[1] // self.keys.shape[2]
        for table, start, count in zip(self.batch.table, self.batch.start, self.batch.count, strict=True):
            for position in range(start, start + count):
                seen = np.arange(max(position + 1 - window, 0) if window else 0, position + 1)
                column, offset = np.divmod(seen, self.keys.shape[1])
                k, v = (
                    x[table[column], offset].astype(np.float64).repeat(share, axis=1)
                    for x in (self.keys, self.values)
                )
                scores = np.einsum("hd,khd->hk", self.q[len(rows)].astype(np.float64), k)
                weights = np.exp(scores - scores.max(axis=1, keepdims=True))
                rows.append(np.einsum("hk,khd->hd", weights / weights.sum(axis=1, keepdims=True), v))
        return np.reshape(rows, (-1, *self.q.shape[1:]))


def script(kernel, shape, sequences, *, columns, pages, seed=0):
    """A pass over `sequences`, each a `(start, count)`, on scattered pages.

    Each shares with the sequence before it the full pages that both had before the pass.
    """
    rng, size = np.random.default_rng(seed), kernel.page_size
    start, count = np.array(sequences, np.int32).T
    free = list(rng.permutation(pages))
    table = rng.choice([-1, 0, pages, 2**30], (len(start), columns)).astype(np.int32)
    written = np.zeros((pages, size), bool)
    for index, length in enumerate(start + count):
        shared = min(start[index - 1], start[index]) // size if index else 0
        for column in range(-(-length // size)):
            table[index, column] = table[index - 1, column] if column < shared else free.pop()
            written[table[index, column], : length - column * size] = True

    def normal(*dimensions):
        return rng.normal(size=(*dimensions, kernel.head_size)).astype(kernel.dtype)

    keys, values = (normal(pages, size, kernel.kv_heads) for _ in "kv")
    q = (normal(shape.tokens, kernel.heads) * 2 * kernel.head_size**-0.5).astype(kernel.dtype)
    return Scripted(FlatBatch(table, start, count), shape, q, keys, values, written)
