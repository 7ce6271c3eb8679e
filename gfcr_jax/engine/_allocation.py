"""Shares, releases and allocates pages between two bursts. It edits the tables, and never touches the KV."""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.engine._seating import Queue, Seating
from gfcr_jax.engine._sizes import Sizes
from gfcr_jax.engine._state import NO_PAGE, SKIP_MISSING, DecodeState, Requests, references


class Allocation(struct.PyTreeNode):
    working: jax.Array  # [Q] whether it has a slot, and pages for the whole burst
    source: jax.Array  # [Q, M] its table from before, which names the pages to copy from
    first_copy: jax.Array  # [Q] the first entry whose page must be copied
    copies: jax.Array  # [Q] how many from there on
    held: jax.Array  # [] positions in all pages in use
    unfilled: jax.Array  # [] those that hold no token yet
    holder_source: jax.Array | None = None  # [Q] the recurrent state to copy into its new holder, or NO_PAGE


def share_and_release(state: DecodeState, requests: Requests, sizes: Sizes) -> DecodeState:
    """Gives running sequences the pages of a sibling or a parent that is further on, and lets go of the rest.

    Sharing copies a row of the table. `allocate` copies a shared page before anyone writes to it.
    """
    places, group = jnp.arange(sizes.sequences), (sizes.groups, sizes.members)
    first_member, prompt = places - places % sizes.members, requests.prompt_length - 1
    # Pages serve for any prefix of their tokens, and a recurrent state only for all of them.
    reaches = jnp.greater_equal if state.holder is None else jnp.equal
    has_prompt = reaches(state.computed, prompt)
    donor = first_member + jnp.repeat(has_prompt.reshape(group).argmax(axis=1), sizes.members)
    offered = jnp.where(has_prompt[donor], prompt, 0)
    usage = state.usage
    if requests.inherited is not None:
        parent = first_member + jnp.maximum(requests.parent, 0)
        from_parent = jnp.minimum(requests.inherited, state.computed[parent])
        forks = requests.running & (from_parent >= prompt) & (from_parent > state.computed)
        forks &= reaches(state.computed[parent], from_parent)
        donor, offered = jnp.where(forks, parent, donor), jnp.where(forks, from_parent, offered)
        usage = usage.add(copied_tokens=jnp.where(forks & (requests.parent >= 0), from_parent - prompt, 0))
    takes = requests.running & (offered > state.computed)
    donor = jnp.where(takes, donor, places)
    computed = jnp.where(takes, offered, state.computed) * (requests.running | sizes.reuse_kv)
    table = jnp.where(_entries(computed, sizes), state.table[donor], NO_PAGE)
    if state.holder is not None:
        state = state.replace(holder=jnp.where(computed > 0, state.holder[donor], NO_PAGE))
    return state.replace(table=table, computed=computed, version=state.version[donor], usage=usage)


def allocate(
    state: DecodeState, requests: Requests, seating: Seating, sizes: Sizes, ahead: int
) -> tuple[DecodeState, Allocation]:
    """Gives the seated sequences pages for `ahead` more tokens.

    Pages go by rank. Where a shard runs out, every later sequence loses its pages, and computes them again
    when there is room. A waiting sequence starts only if those before it have a page each to spare.
    A recurrent state is one more page, from a pool of its own, that every pass writes to.
    """
    queue, shard, table = seating.queue, seating.shard, state.table
    page_size, total = sizes.tuning.page_size, sizes.shards * sizes.pages
    holds, home = table != NO_PAGE, jnp.maximum(table[:, 0], 0) // sizes.pages
    first_user, owned = _charged(table, queue, total)

    full_pages, filled = jnp.divmod(state.computed, page_size)
    open_page = jnp.take_along_axis(table, full_pages[:, None], axis=1, mode="clip")[:, 0]
    is_shared = (filled > 0) & (references(table, total)[open_page] > 1)
    moves = holds[:, 0] & (home != shard)
    first_copy = jnp.where(moves, 0, full_pages)
    copies = jnp.where(moves, _pages(state.computed, sizes), is_shared)
    first_new = jnp.where(copies > 0, first_copy, _pages(state.computed, sizes))
    wanted = _pages(jnp.minimum(requests.length + ahead, requests.end) - 1, sizes)
    new = jnp.where(seating.seated, wanted - first_new, 0)

    holder = None if state.holder is None else state.holder[:, None]
    if holder is not None:
        is_own = (state.holder != NO_PAGE) & (
            references(holder, sizes.shards * sizes.holders)[state.holder] == 1
        )
        new_holder = seating.seated & (moves | ~is_own)

    def within(room: int, owned: jax.Array, extra: jax.Array) -> jax.Array:
        used = queue.up_to(queue.on_shard(owned, home) + queue.on_shard(extra, shard))
        return jnp.stack([queue.of_shard(used, home), queue.of_shard(used, shard)]) <= room

    def fits(takers: jax.Array, pages: jax.Array) -> jax.Array:
        """[2, Q] Whether there is room where its pages are, and where it decodes, once these take more."""
        fit = within(sizes.pages, owned, takers * pages)
        if holder is None:
            return fit
        holders_owned = _charged(holder, queue, sizes.shards * sizes.holders)[1]
        return fit & within(sizes.holders, holders_owned, takers & new_holder)

    spare = seating.seated & (wanted < _pages(requests.end - 1, sizes))
    admitted = seating.seated & (seating.under_way | fits(seating.seated, new + spare)[1])
    at_home, at_seat = fits(admitted, new)
    kept = (at_home | ~holds[:, 0]) & (at_seat | ~admitted)
    working = admitted & kept
    new *= working
    source = jnp.where(kept[:, None], table, NO_PAGE)
    table, free = _with_free_pages(source, first_new, new, seating, sizes.pages)
    holder_source = None
    if holder is not None:
        holder, new_holder = jnp.where(kept[:, None], holder, NO_PAGE), new_holder & working
        holder_source = jnp.where(new_holder, holder[:, 0], NO_PAGE)
        holder, _ = _with_free_pages(holder, jnp.zeros_like(new), new_holder, seating, sizes.holders)
        state = state.replace(holder=holder[:, 0])

    owns_open_page = kept & (filled > 0) & (first_user[open_page] == queue.rank)
    idle_room = jnp.where(owns_open_page & (~working | (copies > 0)), page_size - filled, 0)
    allocation = Allocation(
        working=working,
        source=source,
        first_copy=first_copy,
        copies=copies * working,
        held=(total - free + new.sum()) * page_size,
        unfilled=(idle_room + working * (wanted * page_size - state.computed)).sum(),
        holder_source=holder_source,
    )
    preempted = seating.under_way & ~kept
    usage = state.usage.add(preemptions=preempted, preempted_tokens=preempted * state.computed)
    return state.replace(table=table, computed=state.computed * kept, usage=usage), allocation


def _charged(table: jax.Array, queue: Queue, total: int) -> tuple[jax.Array, jax.Array]:
    """The rank of each page's first user, and the `[Q]` pages of which each sequence is that."""
    ranks = jnp.broadcast_to(queue.rank[:, None], table.shape)
    first_user = jnp.full(total, len(table)).at[table].min(ranks, **SKIP_MISSING)
    return first_user, ((table != NO_PAGE) & (first_user[table] == ranks)).sum(axis=1)


def _with_free_pages(
    table: jax.Array, first: jax.Array, count: jax.Array, seating: Seating, pages: int
) -> tuple[jax.Array, jax.Array]:
    """Puts `count[Q]` of its shard's `pages` in each row, from entry `first[Q]`. Also counts the free."""
    queue, shard = seating.queue, seating.shard
    total = queue.shards * pages
    # The lowest free pages go first, so that memory which the run never needs is never touched.
    free = (references(table, total) == 0).reshape(queue.shards, pages)
    number = jnp.cumsum(free, axis=1) - 1 + pages * jnp.arange(queue.shards)[:, None]
    number = jnp.where(free, number, total).ravel()
    nth_free = jnp.zeros(total, jnp.int32).at[number].set(jnp.arange(total), mode="drop")
    first_free = shard * pages + queue.of_shard(queue.up_to(queue.on_shard(count, shard)), shard) - count
    index = jnp.arange(table.shape[1]) - first[:, None]
    is_new = (index >= 0) & (index < count[:, None])
    return jnp.where(is_new, nth_free.at[first_free[:, None] + index].get(mode="clip"), table), free.sum()


def _pages(tokens: jax.Array, sizes: Sizes) -> jax.Array:
    return (tokens + sizes.tuning.page_size - 1) // sizes.tuning.page_size


def _entries(tokens: jax.Array, sizes: Sizes) -> jax.Array:
    """[Q, M] The table entries that so many tokens reach into."""
    return jnp.arange(sizes.table_width) * sizes.tuning.page_size < tokens[:, None]
