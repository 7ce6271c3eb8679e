"""Log-probs from hidden states, a chunk of tokens at a time, so that no whole logits array ever exists."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.engine import Truncation, tempered_logits
from gfcr_jax.models import ONE_DEVICE, Layout


def head_logprobs(
    hidden: jax.Array,  # [N, D]
    head: jax.Array,  # [V, D]
    targets: jax.Array,  # [N]
    temperature: jax.Array,  # [N]
    wanted: jax.Array,  # [N]
    *,
    truncation: Truncation,
    chunk: int,
    layout: Layout = ONE_DEVICE,
) -> tuple[jax.Array, jax.Array]:
    """The `[N]` log-probs of `targets`, and entropies (with no gradient); both 0 where not wanted.

    In each shard of the tokens the wanted ones move to the front, and only chunks that hold one are computed.
    """
    shards = layout.ways("tokens")
    size = len(targets) // shards
    chunk = min(chunk, size)

    def to_chunks(wanted: jax.Array, x: jax.Array) -> jax.Array:
        (order,) = jnp.nonzero(wanted, size=size + -size % chunk, fill_value=0)
        return x[order].reshape(-1, chunk, *x.shape[1:])

    def from_chunks(wanted: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(wanted, x.ravel()[jnp.maximum(jnp.cumsum(wanted) - 1, 0)], 0)

    flat, chunked = ("tokens",), (None, "tokens")
    inputs = (
        layout.per_shard(to_chunks, (flat, flat), chunked)(wanted, x) for x in (hidden, targets, temperature)
    )
    count = -(-wanted.reshape(shards, size).sum(axis=1).max() // chunk)
    results = _chunked(truncation, head, count, *inputs)
    logprobs, entropy = (layout.per_shard(from_chunks, (flat, chunked), flat)(wanted, x) for x in results)
    return logprobs, jax.lax.stop_gradient(entropy)


def _logits(
    truncation: Truncation, head: jax.Array, hidden: jax.Array, targets: jax.Array, temperature: jax.Array
) -> jax.Array:
    return truncation.apply(tempered_logits(hidden, head, temperature), always_keep=targets)


# JAX cannot differentiate a loop whose trip count is known only at run time, so the backward pass is written
# out: the same loop again, recomputing each chunk's logits.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(truncation: Truncation, *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _forward(truncation, *inputs)[0]


def _forward(truncation: Truncation, *inputs: jax.Array) -> tuple[Any, tuple[jax.Array, ...]]:
    head, count, hidden, targets, temperature = inputs

    def add_chunk(i: jax.Array, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        logits = _logits(truncation, head, hidden[i], targets[i], temperature[i])
        peak = logits.max(axis=-1)
        shifted = logits - peak[:, None]
        weights = jnp.exp(shifted)
        total = weights.sum(axis=-1)
        logprobs = jnp.take_along_axis(logits, targets[i][:, None], axis=-1)[:, 0] - peak - jnp.log(total)
        entropy = jnp.log(total) - jnp.where(weights > 0, weights * shifted, 0).sum(axis=-1) / total
        new = logprobs, entropy, peak, total
        return tuple(result.at[i].set(values) for result, values in zip(results, new, strict=True))

    zeros = jnp.zeros(targets.shape, jnp.float32)
    logprobs, entropy, peak, total = jax.lax.fori_loop(0, count, add_chunk, (zeros,) * 4)
    return (logprobs, entropy), (*inputs, peak, total)


def _backward(truncation: Truncation, saved: tuple[jax.Array, ...], cotangents: Any) -> tuple[Any, ...]:
    head, count, hidden, targets, temperature, peak, total = saved
    scale = cotangents[0] / jnp.where(temperature > 0, temperature, 1)

    def add_chunk(i: jax.Array, gradients: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits = _logits(truncation, head, hidden[i], targets[i], temperature[i])
        chances = jnp.exp(logits - peak[i][:, None]) / total[i][:, None]
        is_target = jnp.arange(len(head)) == targets[i][:, None]
        d_logits = ((is_target - chances) * scale[i][:, None]).astype(head.dtype)
        d_head = jnp.einsum("nv,nd->vd", d_logits, hidden[i], preferred_element_type=jnp.float32)
        return gradients[0] + d_head, gradients[1].at[i].set(d_logits @ head)

    zeros = jnp.zeros(head.shape, jnp.float32), jnp.zeros_like(hidden)
    head_gradient, hidden_gradient = jax.lax.fori_loop(0, count, add_chunk, zeros)
    return head_gradient.astype(head.dtype), None, hidden_gradient, None, None


_chunked.defvjp(_forward, _backward)
