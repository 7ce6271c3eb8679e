"""Log-probs from hidden states, a chunk of tokens at a time, so that no whole logits array ever exists."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from gfcr_jax.engine import SamplingRule, tempered_logits
from gfcr_jax.models import ONE_DEVICE, Layout

Logits = Callable[..., tuple[jax.Array, Any]]


class Targets(NamedTuple):
    """The N tokens to predict, and how each was drawn."""

    token: jax.Array  # [N]
    temperature: jax.Array  # [N]
    is_given: jax.Array  # [N] whether it came from the data, so that the sampler's rule does not apply
    sequence: jax.Array  # [N] its row of `sequences`
    place: jax.Array  # [N] its column there


def head_logprobs(
    hidden: jax.Array,  # [N, D]
    head: jax.Array,  # [V, D]
    targets: Targets,
    wanted: jax.Array,  # [N]
    *,
    rule: SamplingRule,
    chunk: int,
    sequences: jax.Array | None = None,  # [rollouts, L] tokens or -1, for a repetition penalty
    layout: Layout = ONE_DEVICE,
    sums: jax.Array | None = None,  # [shards, V, D]
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The `[N]` log-probs of `targets`, and entropies; both 0 where not wanted.

    In each shard of the tokens the wanted ones move to the front, and only chunks that hold one are computed.
    The head's gradient goes to `sums`, which come back too; see `gfcr_jax.models.Sums`.
    """
    shards = layout.ways("tokens")
    size = len(wanted) // shards
    chunk = min(chunk, size)

    def to_chunks(wanted: jax.Array, x: jax.Array) -> jax.Array:
        (order,) = jnp.nonzero(wanted, size=size + -size % chunk, fill_value=0)
        return x[order].reshape(-1, chunk, *x.shape[1:])

    def from_chunks(wanted: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(wanted, x.ravel()[jnp.maximum(jnp.cumsum(wanted) - 1, 0)], 0)

    flat, chunked = ("tokens",), (None, "tokens")
    in_chunks = functools.partial(layout.per_shard(to_chunks, (flat, flat), chunked), wanted)
    count = -(-wanted.reshape(shards, size).sum(axis=1).max() // chunk)
    *results, sums = _chunked(
        functools.partial(_logits, rule, layout),
        *(sums, head, sequences, count, *jax.tree.map(in_chunks, (hidden, targets))),
    )
    logprobs, entropy = (layout.per_shard(from_chunks, (flat, chunked), flat)(wanted, x) for x in results)
    return logprobs, entropy, sums


def _logits(
    rule: SamplingRule,
    layout: Layout,
    head: jax.Array,
    sequences: jax.Array | None,
    hidden: jax.Array,
    targets: Targets,
) -> tuple[jax.Array, Any]:
    """The logits as the sampler has them, and their slope in the model's own."""
    # Left to itself, XLA may gather all shards' logits for a top-k.
    vocab = layout.dividing("vocab", len(head))

    def by_shard(function: Callable[..., jax.Array], *arguments: jax.Array) -> jax.Array:
        local, axes = functools.partial(function, axes=layout.cut_over(vocab)), ("tokens", vocab)
        return layout.per_shard(local, (axes, ("tokens",)), axes)(*arguments)

    is_given = targets.is_given[:, None]
    temperature = jnp.where(targets.is_given | (targets.temperature == 0), 1, targets.temperature)
    logits, slope = tempered_logits(hidden, head, temperature), 1 / temperature[:, None]
    if rule == SamplingRule():
        return logits, slope
    if rule.penalises:
        assert sequences is not None
        is_earlier = (jnp.arange(sequences.shape[1]) < targets.place[:, None]) & ~is_given
        penalty = by_shard(rule.penalty, logits, jnp.where(is_earlier, sequences[targets.sequence], -1))
        logits, slope = logits * penalty, slope * penalty
    return jnp.where(is_given, logits, by_shard(rule.truncate, logits, targets.token)), slope


# JAX cannot differentiate a loop whose trip count is known only at run time, so the backward pass is written
# out: the same loop again, recomputing each chunk's logits.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(logits_of: Logits, sums: Any, *inputs: Any) -> tuple[Any, ...]:
    return _forward(logits_of, sums, *inputs)[0]


def _forward(logits_of: Logits, sums: Any, *inputs: Any) -> tuple[Any, Any]:
    head, sequences, count, hidden, targets = inputs

    def add_chunk(i: jax.Array, results: tuple[Any, ...]) -> tuple[Any, ...]:
        logits, _ = logits_of(head, sequences, hidden[i], jax.tree.map(lambda x: x[i], targets))
        peak = logits.max(axis=-1)
        shifted = logits - peak[:, None]
        weights = jnp.exp(shifted)
        total = weights.sum(axis=-1)
        chosen = jnp.take_along_axis(logits, targets.token[i][:, None], axis=-1)[:, 0]
        entropy = jnp.log(total) - jnp.where(weights > 0, weights * shifted, 0).sum(axis=-1) / total
        new = chosen - peak - jnp.log(total), entropy, peak, total
        return jax.tree.map(lambda result, values: result.at[i].set(values), results, new)

    zeros = jnp.zeros(targets.token.shape, jnp.float32)
    logprobs, entropy, peak, total = jax.lax.fori_loop(0, count, add_chunk, (zeros,) * 4)
    return (logprobs, entropy, sums), (*inputs, entropy, peak, total)


def _backward(logits_of: Logits, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    head, sequences, count, hidden, targets, entropy, peak, total = saved
    by_logprob, by_entropy, sums = cotangents
    # JAX says so when the loss does not read the entropy, which then costs nothing here.
    reads_entropy = not isinstance(by_entropy, SymbolicZero)
    by_logprob, sums = jax.tree.map(_as_array, (by_logprob, sums))

    def add_chunk(i: jax.Array, gradients: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        sums, d_hidden = gradients
        logits, slope = logits_of(head, sequences, hidden[i], jax.tree.map(lambda x: x[i], targets))
        shifted = logits - peak[i][:, None]
        chances = jnp.exp(shifted) / total[i][:, None]
        is_target = jnp.arange(len(head)) == targets.token[i][:, None]
        d_logits = (is_target - chances) * (by_logprob[i][:, None] * slope)
        if reads_entropy:  # dH / dz = -p (log p + H)
            centred = jnp.where(chances > 0, shifted + (entropy[i] - jnp.log(total[i]))[:, None], 0)
            d_logits -= chances * centred * (by_entropy[i][:, None] * slope)
        d_logits = d_logits.astype(head.dtype)
        if sums is not None:
            by_shard = (x.reshape(len(sums), -1, x.shape[-1]) for x in (d_logits, hidden[i]))
            sums += jnp.einsum("snv,snd->svd", *by_shard, preferred_element_type=jnp.float32)
        return sums, d_hidden.at[i].set(d_logits @ head)

    sums, d_hidden = jax.lax.fori_loop(0, count, add_chunk, (sums, jnp.zeros_like(hidden)))
    return sums, None, None, None, d_hidden, None


def _as_array(cotangent: Any) -> jax.Array:
    return jnp.zeros(cotangent.shape, cotangent.dtype) if isinstance(cotangent, SymbolicZero) else cotangent


_chunked.defvjp(
    lambda logits_of, *inputs: _forward(logits_of, *custom_vjp_primal_tree_values(inputs)),
    _backward,
    symbolic_zeros=True,
)
