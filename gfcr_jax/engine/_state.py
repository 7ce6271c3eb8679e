"""The engine's state: what it is asked to decode, and the pages that hold each sequence's KV.

There is a sequence for each of the Q = R x G places of a pool. Its tokens are the prompt and the response.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.engine._usage import Usage

NO_PAGE = -1
SKIP_MISSING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
"""Makes a scatter ignore the index -1, and any past the end."""


class Requests(struct.PyTreeNode):
    """How each sequence is to go on. All members of a group have the same prompt."""

    prompt_length: jax.Array  # [Q]
    length: jax.Array  # [Q] tokens known, the prompt's included
    end: jax.Array  # [Q] the length at which it is truncated
    running: jax.Array  # [Q]
    stopped: jax.Array  # [Q] whether it ended on an EOS id or a stop string
    seed: jax.Array  # [Q, 2] key data; a token's key is this folded with its index in the response
    temperature: jax.Array  # [Q] 0 is greedy
    parent: jax.Array  # [Q] the member of its group that it was forked from, or -1
    matched: jax.Array | None = None  # [Q, N] the state of each stop string
    inherited: jax.Array | None = None  # [Q] tokens in common with its parent; `DecodeCore.load` sets it

    @classmethod
    def idle(cls, count: int, matched: Any = None) -> "Requests":
        zeros = jnp.zeros(count, jnp.int32)
        return cls(
            prompt_length=zeros,
            length=zeros,
            end=zeros,
            running=zeros > 0,
            stopped=zeros > 0,
            seed=jnp.zeros((count, 2), jnp.uint32),
            temperature=zeros.astype(jnp.float32),
            parent=zeros - 1,
            matched=None if matched is None else jnp.tile(matched, (count, 1)),
        )


class DecodeState(struct.PyTreeNode):
    """D shards of P pages each, and M entries in a sequence's table. Shard d owns the pages from d x P on.

    A page's references are the table entries that name it. They are counted anew for each burst, so they
    cannot drift from the tables.
    """

    pages: tuple[Any, ...]  # for each attention layer, arrays [D x P, ...] in the kernel's layout
    table: jax.Array  # [Q, M] the page of each stretch of a sequence, or NO_PAGE; all on one shard
    computed: jax.Array  # [Q] leading tokens whose KV is in those pages; never the last known token
    version: jax.Array  # [Q] of the policy that computed the oldest of them
    tokens: jax.Array  # [Q, L] what they were computed from, to notice an edit
    serial: jax.Array  # [Q] of its group, or -1 for none
    usage: Usage
    requests: Requests | None = None  # present while it decodes
    recurrent: tuple[Any, ...] = ()  # a `DeltaState` for each Gated DeltaNet layer
    holder: jax.Array | None = None  # [Q] its place in those, on the shard of its pages; or NO_PAGE
    routing: Any = None  # the pool's `Routing`, while it decodes


class Drawn(struct.PyTreeNode):
    """What a burst added to each sequence, which is at most n tokens."""

    tokens: jax.Array  # [Q, n] then -1
    logprobs: jax.Array  # [Q, n]
    kv_version: jax.Array  # [Q] `DecodeState.version` of the KV that they were drawn over


def references(table: jax.Array, pages: int) -> jax.Array:
    """[pages] How many sequences hold each page."""
    return jnp.zeros(pages, jnp.int32).at[table].add(1, **SKIP_MISSING)
