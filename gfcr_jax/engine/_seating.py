"""Chooses the sequences that decode in the next burst, and the shard of each."""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.engine._sizes import Sizes
from gfcr_jax.engine._state import DecodeState, Requests


class Queue(struct.PyTreeNode):
    """All sequences by priority: those under way, oldest first; then the waiting; then the ended."""

    order: jax.Array  # [Q] the sequence of each rank
    rank: jax.Array  # [Q] of each sequence
    shards: int = struct.field(pytree_node=False)

    def on_shard(self, amount: jax.Array, shard: jax.Array) -> jax.Array:
        """[Q, D] Each sequence's amount, in the column of its shard."""
        return amount[:, None] * (shard[:, None] == jnp.arange(self.shards)).astype(jnp.int32)

    def up_to(self, amounts: jax.Array) -> jax.Array:
        """[Q, ...] The total over each sequence and all that come before it."""
        return jnp.cumsum(amounts[self.order], axis=0, dtype=jnp.int32)[self.rank]

    def of_shard(self, amounts: jax.Array, shard: jax.Array) -> jax.Array:
        """[Q] The inverse of `on_shard`."""
        return jnp.where(shard[:, None] == jnp.arange(self.shards), amounts, 0).sum(axis=1)

    def number(self, marked: jax.Array, shard: jax.Array) -> jax.Array:
        """[Q] How many of the marked sequences come before each marked one on its shard."""
        return self.of_shard(self.up_to(self.on_shard(marked, shard)), shard) - 1


class Seating(struct.PyTreeNode):
    queue: Queue
    under_way: jax.Array  # [Q] whether it has KV of its own, and not just its group's prompt
    seated: jax.Array  # [Q] whether it has a slot, and something to compute there
    shard: jax.Array  # [Q] of that slot


def seat(state: DecodeState, requests: Requests, sizes: Sizes, longest_first: jax.Array | bool) -> Seating:
    """Gives slots to the sequences under way, on the shards of their pages, and the rest to waiting ones."""
    shared_prompt = requests.prompt_length - 1
    under_way = requests.running & (state.computed > 0) & (state.computed != shared_prompt)
    waiting = requests.running & ~under_way
    urgency = jnp.where(waiting & longest_first, _expected_length(requests, sizes), 0)
    keys = jnp.where(under_way, 0, jnp.where(waiting, 1, 2)), -urgency, state.serial
    places = jnp.arange(sizes.sequences)
    order = jax.lax.sort((*keys, places), num_keys=4, is_stable=False)[-1]
    queue = Queue(order, places.at[order].set(places, unique_indices=True), sizes.shards)

    if sizes.shards == 1:
        seated, shard = requests.running & (queue.rank < sizes.seats), jnp.zeros_like(places)
    else:
        home = jnp.maximum(state.table[:, 0], 0) // sizes.pages
        stays = under_way & (queue.number(under_way, home) < sizes.seats)
        dealt = _deal(queue.on_shard(stays, home).sum(axis=0), waiting.sum(), sizes)
        free_shard = ((queue.rank - under_way.sum())[:, None] >= jnp.cumsum(dealt)).sum(axis=1)
        seated, shard = stays | (waiting & (free_shard < sizes.shards)), jnp.where(waiting, free_shard, home)

    # One member prefills a group's prompt. The others keep their slots, and share its pages afterwards.
    lacks_prompt = requests.running & (state.computed < shared_prompt)
    ranks = jnp.where(lacks_prompt, queue.rank, sizes.sequences).reshape(sizes.groups, sizes.members)
    leads = (ranks == ranks.min(axis=1, keepdims=True)).ravel()
    return Seating(queue, under_way, seated & (leads | ~lacks_prompt), jnp.minimum(shard, sizes.shards - 1))


def _expected_length(requests: Requests, sizes: Sizes) -> jax.Array:
    """[Q] Seer's order: a probe from each group, and then the groups whose ended members were longest.

    A group with no ended member yet counts as reaching the limit. https://arxiv.org/abs/2511.14617
    """
    ended = jnp.where(requests.running, 0, requests.length - requests.prompt_length)
    longest = ended.reshape(sizes.groups, sizes.members).max(axis=1, keepdims=True)
    expected = jnp.where(longest > 0, longest, sizes.max_length)
    return jnp.where(jnp.arange(sizes.members) == 0, sizes.max_length + 1, expected).ravel()


def _deal(taken: jax.Array, count: jax.Array, sizes: Sizes) -> jax.Array:
    """[D] How many of `count` newcomers each shard gets, given its `taken` slots. The emptiest go first."""
    free = jnp.arange(sizes.seats)[:, None] >= taken
    return (free & (jnp.cumsum(free).reshape(free.shape) <= count)).sum(axis=0)
