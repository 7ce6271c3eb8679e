"""The paged kernels by name, and the rules for which applies where."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from gfcr_jax.attention._paged import PagedKernel
from gfcr_jax.attention._paged_list import ListKernel
from gfcr_jax.errors import require

_KERNELS = {"list": ListKernel}
PAGED_KERNELS = tuple(_KERNELS)


def paged_kernel(
    name: str, *, page_size: int, heads: int, kv_heads: int, head_size: int, dtype: DTypeLike
) -> PagedKernel:
    """The kernel called `name`, for the heads of one shard."""
    require(name in _KERNELS, f"There is no paged kernel {name!r}. Use one of {', '.join(PAGED_KERNELS)}.")
    return _KERNELS[name](page_size, heads, kv_heads, head_size, jnp.dtype(dtype))


def choose_paged_kernel(platform: str, *, heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str:
    """The best kernel on "cpu", "tpu", "cuda" or "rocm", for the heads of one shard."""
    return "list"
