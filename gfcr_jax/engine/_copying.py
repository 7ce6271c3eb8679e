"""Fills the new pages and recurrent states that stand in for shared ones, or for ones on another shard."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.engine._allocation import Allocation
from gfcr_jax.engine._core import DecodeCore
from gfcr_jax.engine._passes import page_axes
from gfcr_jax.engine._recurrent import state_axes
from gfcr_jax.engine._state import NO_PAGE, SKIP_MISSING, DecodeState
from gfcr_jax.models import Axes, Layout

_COPIES_AT_ONCE = 8

Ends = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""From sequences, and the numbers of copies among theirs, to where those copies come from and go."""


def with_copies(
    core: DecodeCore, state: DecodeState, allocation: Allocation, occupant: jax.Array
) -> DecodeState:
    """Makes the copies that `allocation` planned. `occupant` has the sequence in each seat, or -1."""

    def page_ends(sequence: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        entry = sequence, allocation.first_copy[sequence] + number
        return allocation.source.at[entry].get(mode="clip"), state.table.at[entry].get(mode="clip")

    layout, delta = core.layout, core.config.delta
    pages = _copied(layout, state.pages, page_axes(core.kernel), occupant, allocation.copies, page_ends)
    if delta is None:
        return state.replace(pages=pages)
    sources, targets = allocation.holder_source, state.holder
    assert sources is not None and targets is not None

    def holder_ends(sequence: jax.Array, _: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sources[sequence], targets[sequence]

    axes = state_axes(layout, delta)
    recurrent = _copied(layout, state.recurrent, axes, occupant, sources != NO_PAGE, holder_ends)
    return state.replace(pages=pages, recurrent=recurrent)


def _copied(
    layout: Layout, pools: Any, axes: Axes, occupant: jax.Array, counts: jax.Array, ends_of: Ends
) -> Any:
    copies = jnp.where(occupant >= 0, counts[occupant].astype(jnp.int32), 0)
    ends, data_axes = jnp.cumsum(copies), layout.cut_over("slots")

    def local_copy(pool: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
        source, target = (index - layout.shard_index("slots") * len(pool) for index in (source, target))
        contents = pool.at[source].get(mode="clip")
        if data_axes:
            is_here = ((source >= 0) & (source < len(pool))).reshape(-1, *[1] * (pool.ndim - 1))
            contents = jax.lax.psum(jnp.where(is_here, contents, 0), data_axes)
        # Fused with the write, the read would make XLA keep a second copy of the whole pool.
        return pool.at[target].set(jax.lax.optimization_barrier(contents), **SKIP_MISSING)

    copy = jax.jit(layout.per_shard(local_copy, (axes, (), ()), axes))

    def copy_some(trip: jax.Array, pools: Any) -> Any:
        which = trip * _COPIES_AT_ONCE + jnp.arange(_COPIES_AT_ONCE)
        place = jnp.minimum((which[:, None] >= ends).sum(axis=1), len(ends) - 1)
        source, target = ends_of(occupant[place], which - (ends - copies)[place])
        return jax.tree.map(lambda pool: copy(pool, source, jnp.where(which < ends[-1], target, -1)), pools)

    return jax.lax.fori_loop(0, -(-ends[-1] // _COPIES_AT_ONCE), copy_some, pools)
