"""Attention over the learner's packed layout and over the sampler's pages, with kernels for each backend."""

from gfcr_jax.attention._dispatch import IMPLEMENTATIONS, choose_implementation, packed_attention
from gfcr_jax.attention._packing import Packing
from gfcr_jax.attention._paged import FlatBatch, PagedKernel, PassShape
from gfcr_jax.attention._paged_dispatch import PAGED_KERNELS, choose_paged_kernel, paged_kernel

__all__ = ["Packing", "packed_attention"]
