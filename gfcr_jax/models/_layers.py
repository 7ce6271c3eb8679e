"""The parts of a decoder layer."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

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

KEPT = "kept"
"""Marks the results that are costly to compute again, which the learner keeps for its backward pass."""

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def random_matrix(rngs: nnx.Rngs, shape: tuple[int, int], std: float) -> nnx.Param:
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
        projected = self.project(self.attention_norm(x), "q_proj", "k_proj", "v_proj")
        q, k, v = (y.reshape(len(x), -1, config.head_size) for y in projected)
        if config.family.qk_norm:
            q, k = self.q_norm(q.astype(jnp.float32)), self.k_norm(k.astype(jnp.float32))
        q = rotate(q, rope) * (config.query_scalar or config.head_size) ** -0.5
        return q.astype(x.dtype), rotate(k, rope).astype(x.dtype), v

    @jax.jit
    def after_attention(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        """Adds `attended[N, H, Dh]`, then the MLP's output, to the residual stream `x[N, hidden]`."""
        family = self.config.family
        (update,) = self.project(attended.reshape(len(x), -1).astype(x.dtype), "o_proj")
        x += self.attention_output_norm(update) if family.output_norms else update
        gate, up = self.project(self.mlp_norm(x), "gate_proj", "up_proj")
        (update,) = self.project(_ACTIVATIONS[family.activation](gate) * up, "down_proj")
        return x + (self.mlp_output_norm(update) if family.output_norms else update)

    def project(self, x: jax.Array, *names: str) -> list[jax.Array]:
        """The outputs of the named linear layers, which all read `x`."""
        return [checkpoint_name(getattr(self, name)(x), KEPT) for name in names]


def weights_on_the_left(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x[N, in] @ matrix[out, in].T` in float32.

    A CPU's matmul first repacks its right operand, which for a few tokens takes longer than the product. The
    barrier keeps XLA from swapping the operands back.
    """
    product = jnp.einsum("oi,ni->on", matrix, x, preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(product).T


class FusedLinear(nnx.Module):
    """Linear layers with one input, as one transposed float32 matrix with their adapters added in."""

    def __init__(self, linears: Sequence[Linear]):
        matrix = jnp.concatenate([_merged_kernel(linear).T for linear in linears])
        # Without the barrier, XLA would fold the transpose into each product.
        self.matrix = nnx.Param(jax.lax.optimization_barrier(matrix))  # [all outputs, in]
        self.biases = nnx.List([linear.bias for linear in linears if linear.bias is not None])  # all or none
        self.ends = tuple(itertools.accumulate(linear.kernel.shape[1] for linear in linears))

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        y = weights_on_the_left(x.astype(jnp.float32), self.matrix[...]).astype(x.dtype)
        outputs = jnp.split(y, self.ends[:-1], axis=1)
        if not self.biases:
            return outputs
        return [output + bias[...] for output, bias in zip(outputs, self.biases, strict=True)]


def _merged_kernel(linear: Linear) -> jax.Array:
    kernel, adapter = linear.kernel[...].astype(jnp.float32), linear.adapter
    if adapter is None:
        return kernel
    a, b = adapter.a[...].astype(jnp.float32), adapter.b[...].astype(jnp.float32)
    return kernel + (a * (adapter.alpha / adapter.rank)) @ b


class FusedLayer(Layer):
    """A layer's norms, with four `FusedLinear` in the place of its seven linear layers."""

    def __init__(self, layer: Layer):
        self.config = layer.config
        for name, part in vars(layer).items():
            if isinstance(part, RMSNorm):
                setattr(self, name, part)
        groups = ("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",)
        self.fused = nnx.Dict(
            {names[0]: FusedLinear([getattr(layer, name) for name in names]) for names in groups}
        )

    def project(self, x: jax.Array, *names: str) -> list[jax.Array]:
        return self.fused[names[0]](x)
