"""One function in front of every implementation, and the rules for which applies where."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gfcr_jax.attention._blockwise import blockwise_attention
from gfcr_jax.attention._cudnn import cudnn_attention
from gfcr_jax.attention._packing import Packing
from gfcr_jax.attention._triton_call import triton_obstacle
from gfcr_jax.errors import require
from gfcr_jax.models import attention

IMPLEMENTATIONS = ("dense", "blockwise", "splash", "triton", "cudnn")

_KERNELS = {"tpu": ["splash"], "cuda": ["triton", "cudnn"]}
_SPLASH_MAX_TOKENS = 2**16  # two token offsets are packed into one int32
_CUDNN_MAX_TOKENS = 2**15  # a mask of 2 GiB, and as much for the gradient that cuDNN computes for it
_SPLASH_TOKENS_TIMES_WINDOW = 2**25  # keeps the stored masks of a window under 1 GiB
_DENSE_CPU_TOKENS = 128  # blockwise is faster as soon as it has a tile to skip
_DENSE_ACCELERATOR_TOKENS = 2048  # 16 MiB of scores a head


@functools.partial(jax.jit, static_argnames=("window", "implementation"))
def packed_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    packing: Packing,
    *,
    window: int | None,
    implementation: str,
) -> jax.Array:
    """`softmax(q k^T) v` over the keys that `packing.visible(window)` marks. Differentiable in q, k and v.

    Args:
        q: [N, H, D], already scaled, in float32 or bfloat16. Head `h` reads key head `h // (H / Hkv)`.
        k: [N, Hkv, D].
        v: [N, Hkv, D].
        packing: the group, rollout and position of each token.
        window: how many positions a query sees, its own included; None for all.
        implementation: one of `IMPLEMENTATIONS`. "splash" is for TPUs, and "triton" and "cudnn" for CUDA.

    Returns:
        [N, H, D] in the dtype of `q`. Values at padding are finite, and differ between implementations.
    """
    tokens, _, head_size = q.shape
    require(
        implementation in IMPLEMENTATIONS,
        f"There is no attention implementation {implementation!r}. Use one of {', '.join(IMPLEMENTATIONS)}.",
    )
    obstacle = _obstacle(implementation, tokens, head_size, q.dtype)
    require(obstacle is None, f'Attention "{implementation}" {obstacle}. Use "blockwise".')
    window = _effective_window(window, tokens)

    if implementation == "dense":
        return attention(q, k, v, packing.visible(window))
    if implementation == "blockwise":
        return blockwise_attention(q, k, v, packing, window)
    if implementation == "cudnn":
        return cudnn_attention(q, k, v, packing, window)
    # Pallas is experimental and slow to import, so only those who use it depend on it.
    if implementation == "triton":
        from gfcr_jax.attention._triton import triton_attention

        return triton_attention(q, k, v, packing, window)
    from gfcr_jax.attention._splash import splash_attention

    return splash_attention(q, k, v, packing, window)


def choose_implementation(
    platform: str, *, tokens: int, head_size: int, dtype: DTypeLike, windows: Iterable[int | None]
) -> str:
    """What "auto" stands for: the platform's kernel where it applies, else dense or blockwise by length.

    Args:
        platform: "cpu", "tpu", "cuda" or another kind of GPU.
        tokens: N, the length of a microbatch.
        head_size: D.
        dtype: that of q, k and v.
        windows: each layer's window, or None where it has none.
    """
    widest = max((_effective_window(window, tokens) or 0 for window in windows), default=0)
    unsuited = {
        "splash": tokens * widest > _SPLASH_TOKENS_TIMES_WINDOW,
        # Larger heads need Hopper. Older JAX asks for the mask's gradient, at N x N memory for each head.
        "cudnn": head_size > 128 or jax.__version_info__ < (0, 12),
    }
    for kernel in _KERNELS.get(platform, ()):
        if _obstacle(kernel, tokens, head_size, dtype) is None and not unsuited.get(kernel):
            return kernel
    dense_tokens = _DENSE_CPU_TOKENS if platform == "cpu" else _DENSE_ACCELERATOR_TOKENS
    return "dense" if tokens <= dense_tokens else "blockwise"


def _effective_window(window: int | None, tokens: int) -> int | None:
    """The window, or None if it is too wide to hide any key."""
    return window if window is not None and window < tokens else None


def _obstacle(implementation: str, tokens: int, head_size: int, dtype: DTypeLike) -> str | None:
    """Why an implementation cannot run this case, or None if it can."""
    if implementation == "splash" and tokens > _SPLASH_MAX_TOKENS:
        return f"takes at most {_SPLASH_MAX_TOKENS} tokens in a microbatch, not {tokens}"
    if implementation == "triton":
        return triton_obstacle(head_size, dtype)
    if implementation == "cudnn":
        if jnp.dtype(dtype) != jnp.bfloat16:
            return f"needs bfloat16, not {jnp.dtype(dtype)}"
        if head_size % 8 or head_size > 256:
            return f"needs a head size that is a multiple of 8 and at most 256, not {head_size}"
        if tokens > _CUDNN_MAX_TOKENS:
            return f"takes at most {_CUDNN_MAX_TOKENS} tokens in a microbatch, not {tokens}"
    return None
