"""Guesses at a rollout's next tokens, looked up in other answers to its prompt."""

import jax
import jax.numpy as jnp

from gfcr_jax.core._pool import Pool

EARLIER_ANSWERS = "earlier_answers"
"""The pool column `[R, K, T]` that holds further answers to look in, padded with -1."""
_LONGEST_MATCH = 6


def look_up_drafts(pool: Pool, row: jax.Array, member: jax.Array, count: int) -> jax.Array:
    """[S, count] What followed the longest match of each rollout's ending, and -1 where nothing is known.

    It looks in the rollout itself, its siblings and the earlier answers. Of equal matches it takes the one
    nearest to the rollout's own position.
    """
    answers = jnp.concatenate([jnp.where(pool.token_mask, pool.tokens, -1), pool.columns[EARLIER_ANSWERS]], 1)
    width = answers.shape[-1]
    # The start of an answer reads as -2, so that it matches the start of another.
    padded = jnp.pad(
        answers, ((0, 0), (0, 0), (_LONGEST_MATCH, count)), constant_values=((0, 0), (0, 0), (-2, -1))
    )

    def for_one(answers: jax.Array, member: jax.Array, length: jax.Array) -> jax.Array:
        ending = jax.lax.dynamic_slice_in_dim(answers[member], length, _LONGEST_MATCH)
        alike = answers[:, _LONGEST_MATCH : _LONGEST_MATCH + width] >= 0  # [answers, T] has a continuation
        matched = jnp.zeros(alike.shape, jnp.int32)
        for back in reversed(range(_LONGEST_MATCH)):
            alike &= answers[:, back : back + width] == ending[back]
            matched += alike
        answer, at = jnp.divmod((matched * (width + 1) - abs(jnp.arange(width) - length)).argmax(), width)
        following = jax.lax.dynamic_slice_in_dim(answers[answer], _LONGEST_MATCH + at, count)
        return jnp.where(matched[answer, at] > 0, following, -1)

    return jax.vmap(for_one)(padded[row], member, pool.length[row, member])
