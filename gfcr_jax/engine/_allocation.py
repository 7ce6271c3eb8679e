"""Shares, releases and allocates pages between two bursts. It edits the tables, and never touches the KV."""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.engine._seating import Seating
from gfcr_jax.engine._sizes import Sizes
from gfcr_jax.engine._state import NO_PAGE, SKIP_MISSING, DecodeState, Requests, references


class Allocation(struct.PyTreeNode):
    working: jax.Array  # [Q] whether it has a slot, and pages for the whole burst
    source: jax.Array  # [Q, M] its table from before, which names the pages to copy from
    first_copy: jax.Array  # [Q] the first entry whose page must be copied
    copies: jax.Array  # [Q] how many from there on
    held: jax.Array  # [] positions in all pages in use
    unfilled: jax.Array  # [] those that hold no token yet


def share_and_release(state: DecodeState, requests: Requests, sizes: Sizes) -> DecodeState:
    """Gives running sequences the pages of a sibling or a parent that is further on, and lets go of the rest.

    Sharing copies a row of the table. `allocate` copies a shared page before anyone writes to it.
    """
    places, group = jnp.arange(sizes.sequences), (sizes.groups, sizes.members)
    first_member, prompt = places - places % sizes.members, requests.prompt_length - 1
    has_prompt = (state.computed >= prompt).reshape(group)
    donor = first_member + jnp.repeat(has_prompt.argmax(axis=1), sizes.members)
    offered = jnp.where(state.computed[donor] >= prompt, prompt, 0)
    usage = state.usage
    if requests.inherited is not None:
        parent = first_member + jnp.maximum(requests.parent, 0)
        from_parent = jnp.minimum(requests.inherited, state.computed[parent])
        forks = requests.running & (from_parent >= prompt) & (from_parent > state.computed)
        donor, offered = jnp.where(forks, parent, donor), jnp.where(forks, from_parent, offered)
        usage = usage.add(copied_tokens=jnp.where(forks & (requests.parent >= 0), from_parent - prompt, 0))
    takes = requests.running & (offered > state.computed)
    donor = jnp.where(takes, donor, places)
    computed = jnp.where(takes, offered, state.computed) * (requests.running | sizes.reuse_kv)
    table = jnp.where(_entries(computed, sizes), state.table[donor], NO_PAGE)
    return state.replace(table=table, computed=computed, version=state.version[donor], usage=usage)


def allocate(
    state: DecodeState, requests: Requests, seating: Seating, sizes: Sizes, ahead: int
) -> tuple[DecodeState, Allocation]:
    """Gives the seated sequences pages for `ahead` more tokens.

    Pages go by rank. Where a shard runs out, every later sequence loses its pages, and computes them again
    when there is room. A waiting sequence starts only if those before it have a page each to spare.
    """
    queue, shard, table = seating.queue, seating.shard, state.table
    page_size, total = sizes.tuning.page_size, sizes.shards * sizes.pages
    holds, home = table != NO_PAGE, jnp.maximum(table[:, 0], 0) // sizes.pages
    # A shared page is charged to the first of its holders.
    ranks = jnp.broadcast_to(queue.rank[:, None], table.shape)
    first_holder = jnp.full(total, sizes.sequences).at[table].min(ranks, **SKIP_MISSING)
    owned = (holds & (first_holder[table] == ranks)).sum(axis=1)

    full_pages, filled = jnp.divmod(state.computed, page_size)
    open_page = jnp.take_along_axis(table, full_pages[:, None], axis=1, mode="clip")[:, 0]
    is_shared = (filled > 0) & (references(table, total)[open_page] > 1)
    moves = holds[:, 0] & (home != shard)
    first_copy = jnp.where(moves, 0, full_pages)
    copies = jnp.where(moves, _pages(state.computed, sizes), is_shared)
    first_new = jnp.where(copies > 0, first_copy, _pages(state.computed, sizes))
    wanted = _pages(jnp.minimum(requests.length + ahead, requests.end) - 1, sizes)
    new = jnp.where(seating.seated, wanted - first_new, 0)

    def fits(extra: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether there is room where its pages are, and where it decodes, if each takes `extra` more."""
        used = queue.up_to(queue.on_shard(owned, home) + queue.on_shard(extra, shard))
        return queue.of_shard(used, home) <= sizes.pages, queue.of_shard(used, shard) <= sizes.pages

    spare = seating.seated & (wanted < _pages(requests.end - 1, sizes))
    admitted = seating.seated & (seating.under_way | fits(new + spare)[1])
    at_home, at_seat = fits(new * admitted)
    kept = (at_home | ~holds[:, 0]) & (at_seat | ~admitted)
    working = admitted & kept
    new *= working
    source = jnp.where(kept[:, None], table, NO_PAGE)

    # The lowest free pages go first, so that memory which the run never needs is never touched.
    free = (references(source, total) == 0).reshape(sizes.shards, sizes.pages)
    number = jnp.cumsum(free, axis=1) - 1 + sizes.pages * jnp.arange(sizes.shards)[:, None]
    number = jnp.where(free, number, total).ravel()
    nth_free = jnp.zeros(total, jnp.int32).at[number].set(jnp.arange(total), mode="drop")
    first_free = shard * sizes.pages + queue.of_shard(queue.up_to(queue.on_shard(new, shard)), shard) - new
    index = jnp.arange(sizes.table_width) - first_new[:, None]
    is_new = (index >= 0) & (index < new[:, None])
    table = jnp.where(is_new, nth_free.at[first_free[:, None] + index].get(mode="clip"), source)

    owns_open_page = kept & (filled > 0) & (first_holder[open_page] == queue.rank)
    idle_room = jnp.where(owns_open_page & (~working | (copies > 0)), page_size - filled, 0)
    allocation = Allocation(
        working=working,
        source=source,
        first_copy=first_copy,
        copies=copies * working,
        held=(total - free.sum() + new.sum()) * page_size,
        unfilled=(idle_room + working * (wanted * page_size - state.computed)).sum(),
    )
    preempted = seating.under_way & ~kept
    usage = state.usage.add(preemptions=preempted, preempted_tokens=preempted * state.computed)
    return state.replace(table=table, computed=state.computed * kept, usage=usage), allocation


def _pages(tokens: jax.Array, sizes: Sizes) -> jax.Array:
    return (tokens + sizes.tuning.page_size - 1) // sizes.tuning.page_size


def _entries(tokens: jax.Array, sizes: Sizes) -> jax.Array:
    """[Q, M] The table entries that so many tokens reach into."""
    return jnp.arange(sizes.table_width) * sizes.tuning.page_size < tokens[:, None]
