"""Packs rollouts into microbatches of a fixed number of tokens, with each group's prompt once.

A microbatch reads `prompt[:-1], rollout, rollout, ..., next prompt[:-1], ...`. A rollout's inputs are the
prompt's last token and its own tokens but the last, so each input predicts exactly one of its tokens.
A rollout is never split; a group that is repeats its prompt in the next microbatch.
"""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.attention import Packing
from gfcr_jax.core import Pool, PromptTable


class Plan(struct.PyTreeNode):
    """Where each of the n = R x G rollouts goes, in packing order. One that is left out takes no room."""

    rollout: jax.Array  # [n] row x G + member
    microbatch: jax.Array  # [n]
    end: jax.Array  # [n] the index after its last input
    count: jax.Array  # [] microbatches in use


def plan(pool: Pool, prompts: PromptTable, members: jax.Array, size: int) -> Plan:
    """Fills microbatches of `size` tokens with the rollouts that `members[R, G]` marks.

    The longest prompts go first: they cost most to repeat, and the first group has a whole microbatch.
    """
    prompt_lengths = pool.prompts(prompts).lengths(jnp.arange(len(members)))
    order = jnp.arange(members.size).reshape(members.shape)[jnp.argsort(-prompt_lengths)].ravel()
    rows = order // members.shape[1]
    shared = prompt_lengths[rows] - 1
    lengths = jnp.where(members, pool.length, 0).ravel()[order]

    def place(carry: tuple[jax.Array, ...], rollout: tuple[jax.Array, ...]) -> tuple[tuple, tuple]:
        (microbatch, end, last_row), (row, prompt, length) = carry, rollout
        end_here = end + length + jnp.where(row == last_row, 0, prompt)
        fits = end_here <= size
        placed = microbatch + ~fits, jnp.where(fits, end_here, prompt + length), row
        carry = jax.tree.map(lambda new, old: jnp.where(length > 0, new, old), placed, carry)
        return carry, carry[:2]

    start = jnp.int32(0), jnp.int32(0), jnp.int32(-1)
    (last, end, _), (microbatch, ends) = jax.lax.scan(place, start, (rows, shared, lengths))
    return Plan(rollout=order, microbatch=microbatch, end=ends, count=last + (end > 0))


def build(
    pool: Pool, prompts: PromptTable, layout: Plan, which: jax.Array, size: int
) -> tuple[jax.Array, Packing]:
    """The inputs of microbatch `which`, and whose they are. Each predicts its rollout's token `index`."""
    rows, members = pool.length.shape
    ends = jnp.select([layout.microbatch < which, layout.microbatch == which], [0, layout.end], size + 1)
    place = jnp.arange(size)
    entry = jnp.minimum(jnp.searchsorted(ends, place, side="right"), len(ends) - 1)
    used = (layout.microbatch[entry] == which) & (place < ends[entry])
    row, member = jnp.divmod(layout.rollout[entry], members)

    index = place - ends[entry] + pool.length[row, member]
    shown = pool.prompts(prompts)
    positions = shown.lengths(row) - 1 + index
    own_token = pool.tokens[row, member, jnp.clip(index - 1, 0, pool.tokens.shape[-1] - 1)]
    tokens = jnp.where(index > 0, own_token, shown.token_at(row, positions))
    return jnp.where(used, tokens, 0), Packing(
        positions=jnp.where(used, positions, 0),
        row=jnp.where(used, row, rows),
        member=member,
        index=jnp.where(used, index, -1),
    )
