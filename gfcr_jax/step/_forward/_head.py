"""Log-probs from hidden states, a chunk of tokens at a time, so that no whole logits array ever exists."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.engine import Truncation, tempered_logits
from gfcr_jax.models import ONE_DEVICE, Layout

Logits = Callable[..., jax.Array]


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
    sums: jax.Array | None = None,  # [shards, V, D]
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The `[N]` log-probs of `targets`, and entropies (with no gradient); both 0 where not wanted.

    In each shard of the tokens the wanted ones move to the front, and only chunks that hold one are computed.
    The head's gradient goes to `sums`, which come back too; see `gfcr_jax.models.Sums`.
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
    *results, sums = _chunked(functools.partial(_logits, truncation, layout), sums, head, count, *inputs)
    logprobs, entropy = (layout.per_shard(from_chunks, (flat, chunked), flat)(wanted, x) for x in results)
    return logprobs, jax.lax.stop_gradient(entropy), sums


def _logits(
    truncation: Truncation,
    layout: Layout,
    head: jax.Array,
    hidden: jax.Array,
    targets: jax.Array,
    temperature: jax.Array,
) -> jax.Array:
    # Left to itself, XLA may gather all shards' logits for a top-k.
    vocab = layout.dividing("vocab", len(head))
    truncate, axes = functools.partial(truncation.apply, axes=layout.cut_over(vocab)), ("tokens", vocab)
    return layout.per_shard(truncate, (axes, ("tokens",)), axes)(
        tempered_logits(hidden, head, temperature), targets
    )


# JAX cannot differentiate a loop whose trip count is known only at run time, so the backward pass is written
# out: the same loop again, recomputing each chunk's logits.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(logits_of: Logits, sums: Any, *inputs: jax.Array) -> tuple[Any, ...]:
    return _forward(logits_of, sums, *inputs)[0]


def _forward(logits_of: Logits, sums: Any, *inputs: jax.Array) -> tuple[Any, Any]:
    head, count, hidden, targets, temperature = inputs

    def add_chunk(i: jax.Array, results: tuple[Any, ...]) -> tuple[Any, ...]:
        logits = logits_of(head, hidden[i], targets[i], temperature[i])
        peak = logits.max(axis=-1)
        shifted = logits - peak[:, None]
        weights = jnp.exp(shifted)
        total = weights.sum(axis=-1)
        logprobs = jnp.take_along_axis(logits, targets[i][:, None], axis=-1)[:, 0] - peak - jnp.log(total)
        entropy = jnp.log(total) - jnp.where(weights > 0, weights * shifted, 0).sum(axis=-1) / total
        new = logprobs, entropy, peak, total
        return jax.tree.map(lambda result, values: result.at[i].set(values), results, new)

    zeros = jnp.zeros(targets.shape, jnp.float32)
    logprobs, entropy, peak, total = jax.lax.fori_loop(0, count, add_chunk, (zeros,) * 4)
    return (logprobs, entropy, sums), (*inputs, peak, total)


def _backward(logits_of: Logits, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    head, count, hidden, targets, temperature, peak, total = saved
    scale = cotangents[0] / jnp.where(temperature > 0, temperature, 1)

    def add_chunk(i: jax.Array, gradients: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        sums, d_hidden = gradients
        logits = logits_of(head, hidden[i], targets[i], temperature[i])
        chances = jnp.exp(logits - peak[i][:, None]) / total[i][:, None]
        is_target = jnp.arange(len(head)) == targets[i][:, None]
        d_logits = ((is_target - chances) * scale[i][:, None]).astype(head.dtype)
        if sums is not None:
            by_shard = (x.reshape(len(sums), -1, x.shape[-1]) for x in (d_logits, hidden[i]))
            sums += jnp.einsum("snv,snd->svd", *by_shard, preferred_element_type=jnp.float32)
        return sums, d_hidden.at[i].set(d_logits @ head)

    sums, d_hidden = jax.lax.fori_loop(0, count, add_chunk, (cotangents[2], jnp.zeros_like(hidden)))
    return sums, None, None, d_hidden, None, None


_chunked.defvjp(_forward, _backward)
