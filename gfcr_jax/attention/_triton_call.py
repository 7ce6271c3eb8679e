"""What the Triton kernels share: the cases that they take, their launch, and the running softmax."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gfcr_jax.attention._blockwise import product
from gfcr_jax.attention._paged_items import MASKED, Sums

_MOST_ROW_BYTES = 512  # of one head's key
_WARPS, _STAGES = 4, 2


def triton_obstacle(head_size: int, dtype: DTypeLike) -> str | None:
    """Why the kernels cannot run this case, or None if they can."""
    most = _MOST_ROW_BYTES // jnp.dtype(dtype).itemsize
    if head_size & (head_size - 1) or not 16 <= head_size <= most:
        return f"needs a head size that is a power of 2 from 16 to {most}, not {head_size}"
    if importlib.util.find_spec("jax.experimental.pallas.triton") is None:  # JAX plans to remove it
        return f"needs Pallas's Triton backend, which JAX {jax.__version__} lacks"
    return None


def has_wide_heads(q: jax.Array) -> bool:
    """Whether a kernel must hold fewer rows at once, to fit the 99 KiB of shared memory that an L4 has."""
    return q.shape[-1] * q.dtype.itemsize >= _MOST_ROW_BYTES


def triton_call(
    kernel: Callable[..., None], like: Sequence[Any], grid: tuple, *inputs: Any, q: jax.Array
) -> Any:
    """Runs `kernel(*inputs, *outputs)` at each point of `grid`, for outputs shaped `like` these.

    A CPU interprets the kernel, which is slow but lets it be tested.
    """
    # Pallas is experimental and slow to import, so only those who use it depend on it.
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    outputs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in like]
    options = triton.CompilerParams(num_warps=_WARPS, num_stages=1 if has_wide_heads(q) else _STAGES)
    call = functools.partial(pl.pallas_call, kernel, outputs, grid=grid, compiler_params=options)
    return jax.lax.platform_dependent(*inputs, cpu=call(interpret=True), default=call())


def no_keys(q: jax.Array) -> Sums:
    """The running softmax of `q[Q, D]` before any key."""
    zeros = jnp.zeros(len(q), jnp.float32)
    return zeros + MASKED, zeros, jnp.zeros(q.shape, jnp.float32)


def add_keys(sums: Sums, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> Sums:
    """Takes in `k` and `v[K, D]`. What a query gathers before its first `visible` key is scaled to 0."""
    peak, total, mixed = sums
    scores = jnp.where(visible, product("qd,kd->qk", q, k), MASKED)
    new_peak = jnp.maximum(peak, scores.max(axis=1))
    weights, rescale = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
    mixed = mixed * rescale[:, None] + product("qk,kd->qd", weights, v)
    return new_peak, total * rescale + weights.sum(axis=1), mixed
