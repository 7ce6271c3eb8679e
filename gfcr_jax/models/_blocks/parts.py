"""Linear layers, norms and plain attention."""

import contextlib

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from gfcr_jax.models._config import DecoderConfig

KEPT = "kept"
"""Marks the results that are costly to compute again, which the learner keeps for its backward pass."""


def random_matrix(rngs: nnx.Rngs, shape: tuple[int, ...], std: float) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32))


def full_precision(dtype: DTypeLike) -> contextlib.AbstractContextManager:
    """Inside this, float32 means float32. Otherwise TPUs multiply it as bfloat16, and GPUs as TF32."""
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


@jax.custom_jvp
def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """`table[tokens]`. Its gradient adds up in float32, since a common token has thousands of terms."""
    return table[tokens]


embed.defjvps(
    lambda tangent, rows, table, tokens: tangent.astype(jnp.float32)[tokens].astype(rows.dtype), None
)


@jax.jit
def attention(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    """`softmax(q k^T) v` over the visible keys, with the softmax in float32.

    Args:
        q: [N, H, Dh], already scaled. Head `h` reads key head `h // (H / Hkv)`.
        k: [M, Hkv, Dh].
        v: [M, Hkv, Dh]. Masked entries get weight zero, so they may hold any finite value.
        mask: [N, M], true where the query sees the key.

    Returns:
        [N, H, Dh] in the dtype of `q`. A query that sees no key gives zeros.
    """
    num_queries, num_heads, head_size = q.shape
    num_kv_heads = k.shape[1]
    grouped = q.reshape(num_queries, num_kv_heads, num_heads // num_kv_heads, head_size)
    scores = jnp.einsum("nhgd,mhd->hgnm", grouped, k, preferred_element_type=jnp.float32)
    # A finite fill keeps the softmax of a fully masked row, and its gradient, free of NaN.
    weights = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(jnp.float32).min))
    mixed = jnp.einsum("hgnm,mhd->nhgd", weights.astype(v.dtype), v).reshape(q.shape)
    return jnp.where(mask.any(axis=-1)[:, None, None], mixed, 0).astype(q.dtype)


class Adapter(nnx.Module):
    """The low-rank update `alpha / rank * a @ b` to a kernel."""

    def __init__(self, a: jax.Array, b: jax.Array, alpha: float):
        self.a = nnx.LoRAParam(a)  # [in, rank]
        self.b = nnx.LoRAParam(b)  # [rank, out]
        self.alpha = alpha

    @property
    def rank(self) -> int:
        return self.a.shape[-1]

    def __call__(self, x: jax.Array) -> jax.Array:
        update = (x @ self.a[...] * (self.alpha / self.rank)) @ self.b[...]
        return update.astype(x.dtype)


class Linear(nnx.Module):
    """`x @ kernel`, plus a bias and an adapter where it has them.

    With a `count`, it only holds so many experts' kernels and adapters, along a first axis.
    """

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, rngs: nnx.Rngs, gain: float = 1.0, count: int = 0
    ):
        shape = (count, inputs, outputs) if count else (inputs, outputs)
        self.kernel = random_matrix(rngs, shape, gain * inputs**-0.5)  # [in, out]
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None  # [out]
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ self.kernel[...]
        if self.bias is not None:
            y += self.bias[...]
        if self.adapter is not None:
            y += self.adapter(x)
        return y


class RMSNorm(nnx.Module):
    """Root-mean-square normalisation of the last axis, computed in float32."""

    def __init__(self, size: int, config: DecoderConfig, *, offset: float | None = None, gain: float = 1.0):
        self.eps = config.norm_eps
        # Not folded into `scale`, which would round the checkpoint's values.
        self.offset, self.gain = config.family.norm_offset if offset is None else offset, gain
        self.scale = nnx.Param(jnp.full(size, 1 - self.offset, jnp.float32))  # [size]

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        scale = self.scale[...].astype(jnp.float32)
        scale = scale + self.offset if self.offset else scale
        return (unit * (scale if self.gain == 1 else scale * self.gain)).astype(x.dtype)
