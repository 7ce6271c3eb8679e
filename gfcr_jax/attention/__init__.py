"""Attention over the learner's packed shared-prompt layout, with a kernel for each backend."""

from gfcr_jax.attention._dispatch import IMPLEMENTATIONS, choose_implementation, packed_attention
from gfcr_jax.attention._packing import Packing

__all__ = ["Packing", "packed_attention"]
