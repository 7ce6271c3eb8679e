"""Layers in the form that a CPU decodes fastest."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from gfcr_jax.models._blocks.layer import Layer
from gfcr_jax.models._blocks.parts import Linear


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
    """A layer with one `FusedLinear` for each set of linear layers that share an input."""

    def __init__(self, layer: Layer):
        self.config, self.groups, self.is_recurrent = layer.config, layer.groups, layer.is_recurrent
        for name, part in vars(layer).items():
            if isinstance(part, nnx.Module | nnx.Param) and name not in layer.linears:
                setattr(self, name, part)
        self.fused = nnx.List(
            [FusedLinear([getattr(layer, name) for name in names]) for names in self.groups]
        )

    def project(self, x: jax.Array, group: int) -> list[jax.Array]:
        return self.fused[group](x)
