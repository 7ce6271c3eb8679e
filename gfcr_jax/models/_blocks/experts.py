"""A mixture of experts: each token passes through the few MLPs that a router picks for it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from gfcr_jax.models._blocks.grouped import Tiles, grouped_matmul
from gfcr_jax.models._blocks.parts import KEPT, Linear
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._sharding import ONE_DEVICE, Layout

CHOSEN = "chosen"
"""Marks the choice of experts. A backward pass must keep it, since rounding could change a second choice."""

# A GPU's pass of so few tokens is bound by reading the weights, however many tokens meet each.
_FEW_TOKENS = 128
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

Factors = tuple[jax.Array, jax.Array | None, jax.Array | None]
"""A kernel [E, in, out], and the two factors of any adapter."""


class Spread(NamedTuple):
    """How a pass's tokens lie on the mesh."""

    layout: Layout = ONE_DEVICE
    axis: str = "tokens"


class Experts(nnx.Module):
    """A router and E gated MLPs. What a token gets depends on that token alone."""

    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs, gain: float):
        self.config = config
        hidden, inner, count = config.hidden_size, config.mlp_size, config.num_experts
        self.router = Linear(hidden, count, bias=False, rngs=rngs)
        self.gate_proj = Linear(hidden, inner, bias=False, rngs=rngs, count=count)
        self.up_proj = Linear(hidden, inner, bias=False, rngs=rngs, count=count)
        self.down_proj = Linear(inner, hidden, bias=False, rngs=rngs, count=count, gain=gain)

    @property
    def projections(self) -> dict[str, Linear]:
        return {name: getattr(self, name) for name in _PROJECTIONS}

    def __call__(self, x: jax.Array, given: jax.Array | None, spread: Spread) -> tuple[jax.Array, jax.Array]:
        """The output for `x[N, hidden]`, and the `[N, k]` experts that gave it.

        Those are `given[N, k]`, where that is not negative. Their weights always come from the router, which
        therefore still learns.
        """
        config, (layout, tokens) = self.config, spread
        logits = jnp.matmul(x, self.router.kernel[...], preferred_element_type=jnp.float32)
        # Left to itself, XLA may gather all shards' logits for a top-k.
        best = layout.per_shard(
            lambda each: jax.lax.top_k(each, config.active_experts)[1], ((tokens,),), (tokens,)
        )
        chosen = best(jax.lax.stop_gradient(logits))
        chosen = checkpoint_name(chosen if given is None else jnp.where(given >= 0, given, chosen), CHOSEN)
        is_chosen = chosen[..., None] == jnp.arange(config.num_experts)
        scores = logits if config.normalise_gates else jax.nn.softmax(logits)
        gates = jnp.where(is_chosen, scores[:, None], 0).sum(axis=-1)
        gates = jax.nn.softmax(gates) if config.normalise_gates else gates

        # Each expert is cut along its inner axis, so the devices have equal work however the tokens choose.
        inner = layout.dividing("mlp", config.mlp_size)
        gate, up, down = (_factors(linear) for linear in self.projections.values())
        mix = layout.per_shard(
            _local_mix,
            (*[(tokens,)] * 3, (None, None, inner), (None, inner), ()),
            (inner, tokens),
        )
        # Of an adapter's two factors, only one has that axis.
        widening, narrowing, whole = (gate[::2], up[::2]), down[:2], (gate[1], up[1], down[2])
        return mix(x, chosen, gates, widening, narrowing, whole).sum(axis=0).astype(x.dtype), chosen


def _factors(linear: Linear) -> Factors:
    kernel, adapter = linear.kernel[...], linear.adapter
    if adapter is None:
        return kernel, None, None
    return kernel, adapter.a[...] * (adapter.alpha / adapter.rank), adapter.b[...]


def _local_mix(
    x: jax.Array, chosen: jax.Array, gates: jax.Array, widening: Any, narrowing: Any, whole: Any
) -> jax.Array:
    """[1, N, hidden] This device's part of the sum over the inner axis."""
    gate, up = ((kernel, a, b) for (kernel, b), a in zip(widening, whole[:2], strict=True))
    arguments = x, chosen, gates, (gate, up, (*narrowing, whole[2]))
    if len(x) > _FEW_TOKENS or 2 * chosen.size < len(gate[0]):
        return by_tiles(*arguments)[None]
    return jax.lax.platform_dependent(*arguments, cuda=by_all, rocm=by_all, default=by_tiles)[None]


def by_tiles(x: jax.Array, chosen: jax.Array, gates: jax.Array, weights: tuple[Factors, ...]) -> jax.Array:
    """Each token meets only its own experts."""
    tiles = Tiles.of(chosen, len(weights[0][0]))
    rows = x.at[tiles.choice // chosen.shape[1]].get(mode="fill", fill_value=0)
    row_gates = gates.ravel().at[tiles.choice].get(mode="fill", fill_value=0)
    outputs = _mlp(functools.partial(grouped_matmul, tiles=tiles), rows, row_gates, weights)
    return outputs.at[tiles.row].get(unique_indices=True).sum(axis=1, dtype=jnp.float32).astype(x.dtype)


def by_all(x: jax.Array, chosen: jax.Array, gates: jax.Array, weights: tuple[Factors, ...]) -> jax.Array:
    """Each token meets every expert, most with a weight of 0. This reads each matrix once, in place."""
    experts = jnp.arange(len(weights[0][0]))
    all_gates = jnp.where(chosen == experts[:, None, None], gates, 0).sum(axis=-1)
    outputs = _mlp(jnp.matmul, jnp.broadcast_to(x, (len(experts), *x.shape)), all_gates, weights)
    return outputs.sum(axis=0, dtype=jnp.float32).astype(x.dtype)


def _mlp(
    matmul: Callable[..., jax.Array], rows: jax.Array, gates: jax.Array, weights: tuple[Factors, ...]
) -> jax.Array:
    def project(rows: jax.Array, kernel: jax.Array, a: jax.Array | None, b: jax.Array | None) -> jax.Array:
        return matmul(rows, kernel) if a is None else matmul(rows, kernel) + matmul(matmul(rows, a), b)

    gate, up = (checkpoint_name(project(rows, *each), KEPT) for each in weights[:2])
    # Weighed here and not at the end, so that the backward pass has no need of the wider outputs.
    return project((jax.nn.silu(gate) * up * gates[..., None]).astype(rows.dtype), *weights[2])
