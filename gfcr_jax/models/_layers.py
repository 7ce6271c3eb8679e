"""The parts of a decoder layer."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._rope import rotate

# The linear layers by their Hugging Face names, each with the block that holds it in a checkpoint.
PROJECTIONS = {
    "q_proj": "self_attn",
    "k_proj": "self_attn",
    "v_proj": "self_attn",
    "o_proj": "self_attn",
    "gate_proj": "mlp",
    "up_proj": "mlp",
    "down_proj": "mlp",
}

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def random_matrix(rngs: nnx.Rngs, shape: tuple[int, int], std: float) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32))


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
        return self.a.shape[1]

    def __call__(self, x: jax.Array) -> jax.Array:
        update = (x @ self.a[...] * (self.alpha / self.rank)) @ self.b[...]
        return update.astype(x.dtype)


class Linear(nnx.Module):
    """`x @ kernel`, plus a bias and an adapter where it has them."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, rngs: nnx.Rngs, gain: float = 1.0):
        self.kernel = random_matrix(rngs, (inputs, outputs), gain * inputs**-0.5)  # [in, out]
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

    def __init__(self, size: int, config: DecoderConfig):
        self.eps = config.norm_eps
        # Not folded into `scale`: adding it would round the checkpoint's values.
        self.offset = config.family.norm_offset
        self.scale = nnx.Param(jnp.full(size, 1 - self.offset, jnp.float32))  # [size]

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        scale = self.scale[...].astype(jnp.float32)
        return (unit * (scale + self.offset if self.offset else scale)).astype(x.dtype)


class Layer(nnx.Module):
    """A transformer layer, as the two halves on either side of the caller's attention function.

    Each half is jitted and all layers have the same structure, so JAX traces, differentiates and lowers
    one layer however many there are.
    """

    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs):
        self.config = config
        family, hidden = config.family, config.hidden_size
        q_size, kv_size = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
        qkv_bias = config.attention_bias or family.qkv_bias
        # Keeps the variance of the residual stream independent of depth at the start of training.
        gain = (2 * config.num_layers) ** -0.5

        self.attention_norm = RMSNorm(hidden, config)
        self.q_proj = Linear(hidden, q_size, bias=qkv_bias, rngs=rngs)
        self.k_proj = Linear(hidden, kv_size, bias=qkv_bias, rngs=rngs)
        self.v_proj = Linear(hidden, kv_size, bias=qkv_bias, rngs=rngs)
        self.o_proj = Linear(q_size, hidden, bias=config.attention_bias, rngs=rngs, gain=gain)
        self.mlp_norm = RMSNorm(hidden, config)
        self.gate_proj = Linear(hidden, config.mlp_size, bias=config.mlp_bias, rngs=rngs)
        self.up_proj = Linear(hidden, config.mlp_size, bias=config.mlp_bias, rngs=rngs)
        self.down_proj = Linear(config.mlp_size, hidden, bias=config.mlp_bias, rngs=rngs, gain=gain)
        if family.qk_norm:
            self.q_norm = RMSNorm(config.head_size, config)
            self.k_norm = RMSNorm(config.head_size, config)
        if family.output_norms:
            self.attention_output_norm = RMSNorm(hidden, config)
            self.mlp_output_norm = RMSNorm(hidden, config)

    @jax.jit
    def before_attention(
        self, x: jax.Array, rope: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Maps the residual stream `x[N, hidden]` to `q[N, H, Dh]`, `k[N, Hkv, Dh]` and `v[N, Hkv, Dh]`."""
        config = self.config
        normed = self.attention_norm(x)
        q = self.q_proj(normed).reshape(-1, config.num_heads, config.head_size)
        k = self.k_proj(normed).reshape(-1, config.num_kv_heads, config.head_size)
        v = self.v_proj(normed).reshape(k.shape)
        if config.family.qk_norm:
            q, k = self.q_norm(q.astype(jnp.float32)), self.k_norm(k.astype(jnp.float32))
        q = rotate(q, rope) * (config.query_scalar or config.head_size) ** -0.5
        return q.astype(x.dtype), rotate(k, rope).astype(x.dtype), v

    @jax.jit
    def after_attention(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        """Adds `attended[N, H, Dh]`, then the MLP's output, to the residual stream `x[N, hidden]`."""
        family = self.config.family
        update = self.o_proj(attended.reshape(len(x), -1).astype(x.dtype))
        x += self.attention_output_norm(update) if family.output_norms else update
        normed = self.mlp_norm(x)
        gate = _ACTIVATIONS[family.activation](self.gate_proj(normed))
        update = self.down_proj(gate * self.up_proj(normed))
        return x + (self.mlp_output_norm(update) if family.output_norms else update)
