"""The states of Gated DeltaNet layers, which stand in for KV.

Each shard has a pool of holders. A holder has one sequence's state in every such layer, after exactly the
tokens that it has computed. It is shared and copied like a page. But it cannot be cut back, so a rollout
whose tokens are edited, or a fork from the middle of one, is prefilled again.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from gfcr_jax.engine._state import SKIP_MISSING
from gfcr_jax.models import CHUNK, Axes, DeltaConfig, DeltaInputs, Layout, delta_chunk, delta_step


class DeltaState(struct.PyTreeNode):
    """One layer's holders, shard after shard."""

    # A key head's r matrices lie side by side, as a chunk's products want them. In any other order, XLA's GPU
    # compiler transposes every holder before and after a prefill.
    matrices: jax.Array  # [holders, H, Dk, r * Dv] float32
    tail: jax.Array  # [holders, H, W - 1, C] the convolution's latest inputs

    @classmethod
    def zeros(cls, delta: DeltaConfig, holders: int, dtype: DTypeLike) -> "DeltaState":
        first = holders, delta.key_heads
        return cls(
            jnp.zeros((*first, delta.key_size, delta.value_heads // delta.key_heads * delta.value_size)),
            jnp.zeros((*first, delta.conv_width - 1, delta.channels // delta.key_heads), dtype),
        )


class Stretches(struct.PyTreeNode):
    """Where each of a shard's S seats has its tokens among a pass's B."""

    holder: jax.Array  # [S] numbered within the shard
    is_new: jax.Array  # [S] whether it has computed nothing, so that its holder has another's state
    first: jax.Array  # [S]
    count: jax.Array  # [S]
    seat: jax.Array  # [B]


def state_axes(layout: Layout, delta: DeltaConfig) -> Axes:
    return "slots", layout.dividing("heads", delta.key_heads)


def advance(
    prefills: bool, inputs: DeltaInputs, state: DeltaState, seats: Stretches
) -> tuple[jax.Array, DeltaState]:
    """On one shard, the `[B, H, r, Dv]` outputs of a pass, and the states after it."""
    kept = state.tail.shape[2]
    tail = _unless(seats.is_new, state.tail[seats.holder])

    def channels(seat: jax.Array, offset: jax.Array) -> jax.Array:
        """Those of a seat's token at `offset` from its first in this pass."""
        here = inputs.channels.at[seats.first[seat] + offset].get(mode="clip")
        return jnp.where((offset >= 0)[:, None, None], here, tail.at[seat, :, kept + offset].get(mode="clip"))

    offset, lags = jnp.arange(len(seats.seat)) - seats.first[seats.seat], range(kept, 0, -1)
    tokens = inputs.updates([channels(seats.seat, offset - lag) for lag in lags])
    tail = jnp.stack([channels(jnp.arange(len(tail)), seats.count - lag) for lag in lags], axis=2)
    tails = state.tail.at[jnp.where(seats.count > 0, seats.holder, -1)].set(tail, **SKIP_MISSING)

    def apart(matrices: jax.Array) -> jax.Array:
        return matrices.reshape(*matrices.shape[:-1], *tokens.v.shape[-2:]).swapaxes(-3, -2)

    alone = seats.count == 1
    output, stepped = delta_step(
        apart(_unless(seats.is_new, state.matrices[seats.holder])),
        jax.tree.map(lambda x: x.at[seats.first].get(mode="clip"), tokens),
    )
    outputs = jnp.zeros_like(tokens.v).at[jnp.where(alone, seats.first, -1)].set(output, **SKIP_MISSING)
    matrices = state.matrices.at[jnp.where(alone, seats.holder, -1)].set(
        _side_by_side(stepped), **SKIP_MISSING
    )
    if not prefills:
        return outputs, DeltaState(matrices, tails)

    size = min(CHUNK, len(outputs))
    chunks = jnp.where(alone, 0, -(-seats.count // size))
    ends = jnp.cumsum(chunks)

    def run_chunk(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (outputs, matrices), seat = carry, (index >= ends).sum()
        offsets = (index - (ends - chunks)[seat]) * size + jnp.arange(size)
        places = jnp.where(offsets < seats.count[seat], seats.first[seat] + offsets, len(outputs))
        # Past the end are zeros, which neither write nor decay.
        chunk = jax.tree.map(lambda x: x.at[places].get(mode="fill", fill_value=0), tokens)
        before = jnp.where(seats.is_new[seat] & (offsets[0] == 0), 0, apart(matrices[seats.holder[seat]]))
        output, (after,) = delta_chunk(
            chunk, jnp.tri(size, dtype=bool), before[None], jnp.ones((size, 1), bool), jnp.array([size - 1])
        )
        matrices = matrices.at[seats.holder[seat]].set(_side_by_side(after))
        return outputs.at[places].set(output, mode="drop"), matrices

    outputs, matrices = jax.lax.fori_loop(0, ends[-1], run_chunk, (outputs, matrices))
    return outputs, DeltaState(matrices, tails)


def _side_by_side(matrices: jax.Array) -> jax.Array:
    return jax.lax.collapse(matrices.swapaxes(-3, -2), -2)


def _unless(is_new: jax.Array, states: jax.Array) -> jax.Array:
    return jnp.where(is_new.reshape(-1, *[1] * (states.ndim - 1)), 0, states)
