"""The sampling distribution. Sampler and learner both get their log-probs from here.

Inside a `shard_map`, `axes` names the mesh axes over which the vocabulary is cut. The shards then exchange
only a few numbers a row, and never their logits.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gfcr_jax.engine._state import SKIP_MISSING

MeshAxes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class SamplingRule:
    """A repetition penalty, then top-k, top-p and min-p, as in transformers. Ties at a boundary are kept."""

    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1

    def penalty(self, logits: jax.Array, earlier: jax.Array, axes: MeshAxes = ()) -> jax.Array:
        """The factor for each of the `[N, V]` logits, given each row's `earlier[N, L]` tokens, or -1."""
        rows, here = logits.shape
        first = jax.lax.axis_index(axes) * here if axes else 0
        seen = jnp.zeros(logits.shape, bool).at[jnp.arange(rows)[:, None], earlier - first]
        factor = jnp.where(logits > 0, 1 / self.repetition_penalty, self.repetition_penalty)
        return jnp.where(seen.set(True, **SKIP_MISSING), factor, 1)

    def truncate(
        self, logits: jax.Array, always_keep: jax.Array | None = None, axes: MeshAxes = ()
    ) -> jax.Array:
        """Sets the `[N, V]` logits that fall outside to -inf.

        The learner passes the `[N]` sampled tokens as `always_keep`: newer weights may have pushed one
        out of the kept set, and its log-prob must stay finite.
        """
        here = logits.shape[-1]
        limits_count = 0 < self.top_k < here * _shards(axes)
        if not limits_count and self.top_p >= 1 and not self.min_p:
            return logits
        values = jax.lax.stop_gradient(logits)
        keep = jnp.ones(logits.shape, bool)
        if limits_count:
            best = jax.lax.top_k(values, min(self.top_k, here))[0]
            if axes:
                best = jax.lax.top_k(jax.lax.all_gather(best, axes, axis=1, tiled=True), self.top_k)[0]
            keep = values >= best.min(axis=-1, keepdims=True)
        if self.top_p < 1:
            weights = jnp.where(keep, jnp.exp(values - jax.lax.pmax(values.max(-1, keepdims=True), axes)), 0)
            keep &= _nucleus(weights / jax.lax.psum(weights.sum(-1, keepdims=True), axes), self.top_p, axes)
        if self.min_p:
            keep &= values >= jax.lax.pmax(values.max(-1, keepdims=True), axes) + math.log(self.min_p)
        if always_keep is not None:
            first = jax.lax.axis_index(axes) * here if axes else 0
            keep |= first + jnp.arange(here) == always_keep[:, None]
        return jnp.where(keep, logits, -jnp.inf)


def tempered(logits: jax.Array, temperature: jax.Array) -> jax.Array:
    """`[N, V]` logits over each row's temperature. A temperature of 0 (greedy) counts as 1."""
    return logits / jnp.where(temperature > 0, temperature, 1)[:, None]


def tempered_logits(hidden: jax.Array, head: jax.Array, temperature: jax.Array) -> jax.Array:
    """The same in float32, from `[N, D]` states and the `[V, D]` head."""
    return tempered(jnp.einsum("nd,vd->nv", hidden, head, preferred_element_type=jnp.float32), temperature)


def draw(
    keys: jax.Array, logits: jax.Array, greedy: jax.Array, axes: MeshAxes = ()
) -> tuple[jax.Array, jax.Array]:
    """Samples a token from each row of `[N, V]` logits with its own key. Returns tokens and log-probs.

    It picks a block of the vocabulary by its mass and then a token inside, which is exact and takes
    2 sqrt(V) random numbers a row in place of V.
    """
    rows, here = logits.shape
    vocab = here * _shards(axes)
    width = 2 ** math.ceil(math.log2(vocab) / 2)
    count = -(-vocab // width)
    # A shard may begin and end inside a block, which it then shares with its neighbour.
    first, lead = jnp.divmod(jax.lax.axis_index(axes) * here, width) if axes else (0, 0)
    padded = jnp.full((rows, (here // width + 2 if axes else count) * width), -jnp.inf, logits.dtype)
    blocks = jax.lax.dynamic_update_slice(padded, logits, (0, lead)).reshape(rows, -1, width)

    def of_all_shards(by_block: jax.Array, nothing: float, combine: Callable[..., jax.Array]) -> jax.Array:
        whole = jnp.full((rows, count + by_block.shape[1]), nothing, by_block.dtype)
        return (
            combine(jax.lax.dynamic_update_slice(whole, by_block, (0, first))[:, :count], axes)
            if axes
            else by_block
        )

    block_peak = of_all_shards(blocks.max(axis=-1), -jnp.inf, jax.lax.pmax)
    peak = block_peak.max(axis=-1)
    mass = of_all_shards(jnp.exp(blocks - peak[:, None, None]).sum(axis=-1), 0, jax.lax.psum)

    noise = jax.vmap(lambda key: jax.random.gumbel(key, (count + width,)))(keys)
    block = jnp.where(greedy[:, None], block_peak, jnp.log(mass) + noise[:, width:]).argmax(axis=-1)
    own = blocks.at[jnp.arange(rows), block - first]
    inside = jax.lax.pmax(own.get(mode="fill", fill_value=-jnp.inf, wrap_negative_indices=False), axes)
    offset = jnp.where(greedy[:, None], inside, inside + noise[:, :width]).argmax(axis=-1)
    return block * width + offset, inside[jnp.arange(rows), offset] - peak - jnp.log(mass.sum(axis=-1))


def _shards(axes: MeshAxes) -> int:
    return math.prod(jax.lax.axis_size(axis) for axis in axes)


def _nucleus(probabilities: jax.Array, top_p: float, axes: MeshAxes) -> jax.Array:
    """The smallest set of most likely tokens whose mass reaches `top_p`.

    Non-negative floats are ordered like their bits, so the exact threshold can be built a bit at a time,
    which is much cheaper than sorting the vocabulary.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def raise_if_enough(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - index))  # bit 29 is the highest that a number up to 1.0 sets
        mass = jax.lax.psum(jnp.where(bits >= higher, probabilities, 0).sum(axis=-1, keepdims=True), axes)
        return jnp.where(mass >= top_p, higher, threshold)

    return bits >= jax.lax.fori_loop(0, 30, raise_if_enough, jnp.zeros_like(bits[:, :1]))
