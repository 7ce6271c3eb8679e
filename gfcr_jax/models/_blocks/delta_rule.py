"""The gated delta rule (https://arxiv.org/abs/2412.06464), a token or a chunk at a time.

After a short causal convolution, each head updates a matrix: S <- a S, then S <- S + b k (v - S^T k)^T. Its
output is S^T q. There are H key heads, each shared by r value heads. All of it is in float32.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.models._sharding import Axes, Layout

CHUNK = 64


class DeltaInputs(struct.PyTreeNode):
    """What a layer gives for N tokens. Each head has C channels: a query, a key and r values."""

    channels: jax.Array  # [N, H, C] before the convolution
    log_decay: jax.Array  # [N, H, r] log a
    strength: jax.Array  # [N, H, r] b
    taps: jax.Array  # [W, H, C] of the convolution; the last is for the token itself
    key_size: int = struct.field(pytree_node=False)

    def updates(self, earlier: Sequence[jax.Array]) -> "Updates":
        """`earlier` has the channels of each token's W - 1 predecessors, oldest first, and 0 for none."""
        window = zip(self.taps.astype(jnp.float32), (*earlier, self.channels), strict=True)
        convolved = jax.nn.silu(sum(tap * channels for tap, channels in window))
        q, k, v = jnp.split(convolved, [self.key_size, 2 * self.key_size], axis=-1)
        q, k = (x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
        values = v.reshape(*self.strength.shape, -1)
        return Updates(q * self.key_size**-0.5, k, values, self.log_decay, self.strength)

    def on_shards(
        self, layout: Layout, axis: str, function: Callable[..., Any], *others: tuple[Any, Axes]
    ) -> Any:
        """`function(inputs, *others)` on each device's tokens and heads. The others come with their axes."""

        def local(by_token: DeltaInputs, taps: jax.Array, *others: Any) -> Any:
            return function(by_token.replace(taps=taps), *others)

        heads = layout.dividing("heads", self.channels.shape[1])
        run = layout.per_shard(
            local, ((axis, heads), (None, heads), *(axes for _, axes in others)), (axis, heads)
        )
        return run(self.replace(taps=None), self.taps, *(value for value, _ in others))


class Updates(NamedTuple):
    q: jax.Array  # [N, H, Dk]
    k: jax.Array  # [N, H, Dk]
    v: jax.Array  # [N, H, r, Dv]
    log_decay: jax.Array  # [N, H, r]
    strength: jax.Array  # [N, H, r]


def delta_step(matrices: jax.Array, tokens: Updates) -> tuple[jax.Array, jax.Array]:
    """One token for each of `matrices[N, H, r, Dk, Dv]`. Returns `[N, H, r, Dv]` and the new matrices."""
    q, k = (x[:, :, None, :, None] for x in (tokens.q, tokens.k))
    matrices = matrices * jnp.exp(tokens.log_decay)[..., None, None]
    written = tokens.strength[..., None] * (tokens.v - (matrices * k).sum(axis=-2))
    matrices += k * written[..., None, :]
    return (matrices * q).sum(axis=-2), matrices


def delta_chunk(
    tokens: Updates, sees: jax.Array, matrices: jax.Array, starts_from: jax.Array, ends: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """n tokens at once. What each writes depends on what its predecessors wrote: a triangular system.

    Args:
        sees: [n, n] Whether the second token is the first or comes before it, in its own sequence.
        matrices: [m, H, r, Dk, Dv] States from before the chunk.
        starts_from: [n, m] Which of them each token's sequence starts from, if any.
        ends: [e] Tokens whose states are wanted.

    Returns:
        The outputs [n, H, r, Dv], and those states [e, H, r, Dk, Dv].
    """
    q, k, v, log_decay, strength = tokens
    # [H, r, n] since the chunk began. An accelerator's default precision would round these exponents.
    total = jnp.einsum("ij,jhr->hri", sees.astype(jnp.float32), log_decay, precision="highest")
    between = jnp.exp(jnp.where(sees, total[..., :, None] - total[..., None, :], -jnp.inf))
    carried, strength = jnp.exp(total)[..., None] * starts_from, strength.transpose(1, 2, 0)[..., None]

    def read(keys: jax.Array) -> jax.Array:
        return (jnp.einsum("ihk,mhrkv->hrimv", keys, matrices) * carried[..., None]).sum(axis=-2)

    def overlap(keys: jax.Array) -> jax.Array:
        return jnp.einsum("ihk,jhk->hij", keys, k)[:, None] * between

    written = jax.lax.linalg.triangular_solve(
        strength * overlap(k),
        strength * (v.transpose(1, 2, 0, 3) - read(k)),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    outputs = read(q) + overlap(q) @ written
    kept = (carried[:, :, ends].transpose(2, 3, 0, 1)[..., None, None] * matrices).sum(axis=1)
    added = jnp.einsum("jhk,hrejv->ehrkv", k, between[:, :, ends, :, None] * written[:, :, None])
    return outputs.transpose(2, 0, 1, 3), kept + added


def packed_delta_rule(inputs: DeltaInputs, group: jax.Array, branch: jax.Array) -> jax.Array:
    """[N, H, r, Dv] The outputs for packed sequences, in chunks that take no notice of their borders.

    A `group[N]` is contiguous: a stem, whose `branch[N]` is -1, and then whole branches that each go on from
    the stem's end. So two states pass between chunks: the last token's, and that of its group's stem.
    """
    count = len(group)
    places = jnp.arange(count)
    new_group = (places == 0) | (group != jnp.roll(group, 1))
    group_start = jax.lax.cummax(jnp.where(new_group, places, 0))
    stem_end = jax.lax.cummax(jnp.where(branch < 0, places, -1))
    stem_end = jnp.where(stem_end >= group_start, stem_end, -1)
    parent = jnp.where(new_group, -1, jnp.where(branch != jnp.roll(branch, 1), stem_end, places - 1))

    earlier, ancestor = list[jax.Array](), places
    for _ in inputs.taps[1:]:
        ancestor = jnp.where(ancestor >= 0, parent[ancestor], -1)
        earlier.insert(0, jnp.where((ancestor >= 0)[:, None, None], inputs.channels[ancestor], 0))
    tokens, size = inputs.updates(earlier), min(CHUNK, count)

    def in_chunks(x: jax.Array) -> jax.Array:
        """The padding is zeros, which neither write nor decay."""
        return jnp.pad(x, [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    def run_chunk(matrices: jax.Array, chunk: tuple) -> tuple[jax.Array, jax.Array]:
        tokens, (start, branch, stem_end), first, last_branch = chunk
        same_line = (branch < 0) | (branch[:, None] == branch)
        sees = (start[:, None] == start) & same_line & jnp.tri(size, dtype=bool)
        goes_on, own_line = start < first, (last_branch < 0) | (branch == last_branch)
        starts_from = jnp.stack([goes_on & own_line, goes_on & ~own_line], axis=1)
        ends = jnp.array([size - 1, jnp.maximum(stem_end[-1] - first, 0)])
        outputs, (last, stem) = delta_chunk(tokens, sees, matrices, starts_from, ends)
        stem = jnp.where(stem_end[-1] >= first, stem, (stem_end[-1] >= 0) * matrices[1])
        return jnp.stack([last, stem]), outputs

    firsts = jnp.arange(0, count, size)
    chunks = *jax.tree.map(in_chunks, (tokens, (group_start, branch, stem_end))), firsts, branch[firsts - 1]
    blank = jnp.zeros((2, *tokens.strength.shape[1:], inputs.key_size, tokens.v.shape[-1]), jnp.float32)
    outputs = jax.lax.scan(jax.checkpoint(run_chunk, prevent_cse=False), blank, chunks)[1]
    return outputs.reshape(-1, *outputs.shape[2:])[:count]
