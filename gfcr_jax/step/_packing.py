"""Packs rollouts into microbatches of a fixed number of tokens, with each group's prompt once.

A microbatch reads `prompt[:-1], rollout, rollout, ..., next prompt[:-1], ...`. A rollout's inputs are the
prompt's last token and its own tokens but the last, so each input predicts exactly one of its tokens.
A rollout is never split; a group that is repeats its prompt in each of its microbatches.
"""

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.attention import Packing
from gfcr_jax.core import Pool, PromptTable


class Plan(struct.PyTreeNode):
    """Where each of the n = R x G rollouts goes, by microbatch and place. Those left out come last."""

    rollout: jax.Array  # [n] row x G + member
    microbatch: jax.Array  # [n]
    end: jax.Array  # [n] the index after its last input
    count: jax.Array  # [] microbatches in use


def plan(pool: Pool, prompts: PromptTable, members: jax.Array, size: int) -> Plan:
    """Fills microbatches of `size` tokens with the rollouts that `members[R, G]` marks.

    Groups go in turn, those with the longest prompts first, since they cost most to repeat. A group's longest
    rollout goes first. Each joins its group's prompt where there is room, or else takes the first gap.
    """
    rows = jnp.repeat(jnp.arange(len(members)), members.shape[1])
    shared = pool.prompts(prompts).lengths(rows) - 1
    lengths = jnp.where(members, pool.length, 0).ravel()
    order = jnp.lexsort((-lengths, rows, -shared))

    def place(filled: tuple[jax.Array, jax.Array], rollout: tuple[jax.Array, ...]) -> tuple[tuple, tuple]:
        (ends, last_rows), (row, prompt, length) = filled, rollout
        ends_with_it = ends + length + jnp.where(last_rows == row, 0, prompt)
        microbatch = jnp.argmax((ends_with_it <= size) * (1 + (last_rows == row)))
        chosen = (jnp.arange(len(ends)) == microbatch) & (length > 0)
        filled = jnp.where(chosen, ends_with_it, ends), jnp.where(chosen, row, last_rows)
        return filled, (jnp.where(length > 0, microbatch, len(ends)), ends_with_it[microbatch])

    empty = jnp.zeros_like(rows)
    rollouts = rows[order], shared[order], lengths[order]
    (filled, _), (microbatch, ends) = jax.lax.scan(place, (empty, empty - 1), rollouts)
    microbatch, ends, order = jax.lax.sort((microbatch, ends, order), num_keys=2)
    return Plan(rollout=order, microbatch=microbatch, end=ends, count=(filled > 0).sum())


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
