"""The paged kernels by name, and the rules for which applies where."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike

from gfcr_jax.attention._paged import PagedKernel
from gfcr_jax.attention._paged_bucketed import BucketedKernel
from gfcr_jax.attention._paged_list import ListKernel
from gfcr_jax.attention._paged_ragged import RaggedKernel, ragged_obstacle
from gfcr_jax.attention._paged_triton import TritonKernel
from gfcr_jax.attention._triton_call import triton_obstacle
from gfcr_jax.errors import require

_KERNELS: dict[str, Callable[..., PagedKernel]] = {
    "list": ListKernel,
    "ragged": RaggedKernel,
    "triton": TritonKernel,
    "bucketed": BucketedKernel,
}
PAGED_KERNELS = tuple(_KERNELS)
_PREFERRED = {"cpu": ["list"], "tpu": ["ragged", "list"], "cuda": ["triton", "bucketed"]}


def paged_kernel(
    name: str, *, page_size: int, heads: int, kv_heads: int, head_size: int, dtype: DTypeLike
) -> PagedKernel:
    """The kernel called `name`, for the heads of one shard. "ragged" compiles only for a TPU."""
    require(name in _KERNELS, f"There is no paged kernel {name!r}. Use one of {', '.join(PAGED_KERNELS)}.")
    obstacle = _obstacle(name, kv_heads, head_size, dtype)
    require(obstacle is None, f'The paged kernel "{name}" {obstacle}. Use "list".')
    return _KERNELS[name](page_size, heads, kv_heads, head_size, jnp.dtype(dtype))


def choose_paged_kernel(platform: str, *, heads: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> str:
    """The best kernel on "cpu", "tpu", "cuda" or another kind of GPU, for the heads of one shard."""
    names = _PREFERRED.get(platform, ["bucketed"])
    return next(name for name in names if _obstacle(name, kv_heads, head_size, dtype) is None)


def _obstacle(name: str, kv_heads: int, head_size: int, dtype: DTypeLike) -> str | None:
    if name == "ragged":
        return ragged_obstacle(kv_heads, head_size, dtype)
    return triton_obstacle(head_size, dtype) if name == "triton" else None
