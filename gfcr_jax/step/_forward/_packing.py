"""Packs rollouts into microbatches of a few fixed sizes, with each group's prompt once.

A microbatch reads `prompt[:-1], rollout, rollout, ..., next prompt[:-1], ...`. A rollout's inputs are the
prompt's last token and its own tokens but the last, so each input predicts exactly one of its tokens.
A rollout is never split; a group that is repeats its prompt in each of its microbatches.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.attention import Packing
from gfcr_jax.core import Pool, PromptTable


class Plan(struct.PyTreeNode):
    """Where each of the n = R x G rollouts goes, by microbatch and place. Those left out come last."""

    rollout: jax.Array  # [n] row x G + member
    part: jax.Array  # [n] the same for neighbours that share a copy of their prompt
    microbatch: jax.Array  # [n] pass x shards + shard
    end: jax.Array  # [n] the index after its last input
    sizes: jax.Array  # [most passes] of each one's microbatches, from the largest down; then 0
    count: jax.Array  # [] microbatches in use
    tokens: jax.Array  # [] inputs, with each group's prompt counted once


def plan(
    pool: Pool, prompts: PromptTable, members: jax.Array, sizes: Sequence[int], usual: int, shards: int
) -> Plan:
    """Fills passes of `shards` microbatches with the rollouts that `members[R, G]` marks.

    Rollouts that need more than the `usual` size go first. Then groups go in turn, those with the longest
    prompts first, since they cost most to repeat. A group's longest rollout goes first. Each joins its
    group's prompt where there is room, or else takes the first gap, or else opens a pass.
    """
    lengths = jnp.where(members, pool.length, 0)
    rows = jnp.repeat(jnp.arange(len(members)), members.shape[1])
    shared, group_tokens = pool.prompts(prompts).lengths(rows) - 1, lengths.sum(axis=1)[rows]
    prompt_tokens = (shared * (group_tokens > 0))[:: members.shape[1]].sum()
    lengths, ladder = lengths.ravel(), jnp.array(sizes)
    # Beside a long prompt there should be room for more than one short rollout.
    wanted = (lengths > 0) * (shared + jnp.minimum(group_tokens, lengths + shared // 2))
    least = (wanted[:, None] > ladder[:-1]).sum(axis=1)
    tier = jnp.maximum(least, sum(size <= usual for size in sizes[1:]))
    order = jnp.lexsort((-lengths, rows, -shared, -tier))
    parts, shared, lengths = (rows + len(members) * tier)[order], shared[order], lengths[order]

    # A pass must hold every later rollout. Up to the usual size, it is the largest that they would half fill.
    inputs = lengths + shared * (lengths > 0) * (parts != jnp.roll(parts, 1).at[0].set(-1))
    left = jax.lax.cumsum(inputs, reverse=True)
    filled_by_them = ((2 * (left[:, None] // shards) > ladder) & (ladder <= usual))[:, 1:].sum(axis=1)
    new_sizes = ladder[jnp.maximum(jax.lax.cummax(least[order], reverse=True), filled_by_them)]
    microbatches = jnp.arange(len(rows) + -len(rows) % shards)

    def place(filled: tuple[jax.Array, ...], rollout: tuple[jax.Array, ...]) -> tuple[tuple, tuple]:
        (ends, last_parts, opened), (part, prompt, length, new_size) = filled, rollout
        room = jnp.where(opened > 0, opened, new_size)
        ends_with_it = ends + length + jnp.where(last_parts == part, 0, prompt)
        best = jnp.argmax((ends_with_it <= room) * (1 + (last_parts == part)))
        best = jnp.where(length > 0, best, len(microbatches))
        filled = (
            jnp.where(microbatches == best, ends_with_it, ends),
            jnp.where(microbatches == best, part, last_parts),
            jnp.where(microbatches // shards == best // shards, room, opened),
        )
        return filled, (best, ends_with_it.at[best].get(mode="clip"))

    empty = jnp.zeros_like(microbatches)
    (filled, _, opened), (microbatch, ends) = jax.lax.scan(
        place, (empty, empty - 1, empty), (parts, shared, lengths, new_sizes)
    )
    microbatch, ends, order, parts = jax.lax.sort((microbatch, ends, order, parts), num_keys=2)
    return Plan(
        rollout=order,
        part=parts,
        microbatch=microbatch,
        end=ends,
        sizes=opened[::shards],
        count=(filled > 0).sum(),
        tokens=lengths.sum() + prompt_tokens,
    )


def build(
    pool: Pool, prompts: PromptTable, layout: Plan, which: jax.Array, size: int
) -> tuple[jax.Array, jax.Array, Packing]:
    """The inputs of microbatch `which`, their rows, and their packing. Each predicts its token `index`."""
    ends = jnp.select([layout.microbatch < which, layout.microbatch == which], [0, layout.end], size + 1)
    place = jnp.arange(size)
    entry = jnp.minimum(jnp.searchsorted(ends, place, side="right"), len(ends) - 1)
    used = (layout.microbatch[entry] == which) & (place < ends[entry])
    row, member = jnp.divmod(layout.rollout[entry], pool.length.shape[1])

    index = place - ends[entry] + pool.length[row, member]
    shown = pool.prompts(prompts)
    positions = shown.lengths(row) - 1 + index
    own_token = pool.tokens[row, member, jnp.clip(index - 1, 0, pool.tokens.shape[-1] - 1)]
    tokens = jnp.where(index > 0, own_token, shown.token_at(row, positions))
    packing = Packing(
        positions=jnp.where(used, positions, 0),
        row=jnp.where(used, layout.part[entry], layout.part.max() + 1),
        member=member,
        index=jnp.where(used, index, -1),
    )
    return jnp.where(used, tokens, 0), row, packing
