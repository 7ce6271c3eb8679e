"""Speculative decoding from earlier rollouts, after DAS."""

import functools

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Metrics, Pool, Transform, recorded
from gfcr_jax.errors import require
from gfcr_jax.replay._store import DEFAULT_CAPACITY, Store

EARLIER_ANSWERS = "earlier_answers"
"""The pool column `[R, K, T]` that holds the prompt's earlier answers, padded with -1."""
_LONGEST_MATCH = 6


@recorded
def speculate(tokens: int = 3, *, per_prompt: int = 4, capacity: int = DEFAULT_CAPACITY) -> Transform:
    """Drafts each rollout's next tokens from its siblings and its prompt's earlier answers.

    A draft is what followed the longest match of the rollout's last six tokens. One forward pass checks a
    whole draft. A drafted token is kept only if the sampler draws it anyway, so the tokens are those of plain
    sampling, in fewer passes. It drafts only while few rollouts decode, when a pass has room to spare.

    Early exit and pruning count their `every` in passes. With drafts they check up to `tokens` + 1 times
    later, and may cut a rollout elsewhere.

    Paper: This library's own design, after "Beat the Long Tail: Distribution-Aware Speculative Decoding for
    RL Training", https://arxiv.org/abs/2511.13841

    Args:
        tokens: The length of a draft.
        per_prompt: Earlier answers kept for each prompt.
        capacity: Tokens that the store holds; the oldest are overwritten.

    Step 1 stores the answer "1 1 1". Cut back to its first token, the rollout of step 2 is drafted the other
    two, and -1 where nothing is known:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> import jax
    >>> import numpy as np
    >>> run = ScriptedRun(gfcr.replay.speculate(tokens=3), outcomes=[[1]], lengths=3)
    >>> _, (batch, _) = run.step(), run.step()
    >>> begun, row, member = batch.replace(length=np.array([[1]])), np.array([0]), np.array([0])
    >>> jax.jit(run.chain.draft)(begun, row, member).tolist()
    [[1, 1, -1]]
    """
    require(tokens >= 1, f"replay.speculate: tokens must be at least 1, not {tokens}.")

    def apply(store: Store, pool: Pool, context: Context) -> tuple[Store, Pool, Metrics]:
        stored = store.view(pool, context.spec)
        answers = jnp.where(stored.token_mask, stored.tokens, -1)
        return store, pool.replace(columns=pool.columns | {EARLIER_ANSWERS: answers}), {}

    return Transform(
        name="speculate",
        phase="prepare",
        draft=functools.partial(look_up_drafts, count=tokens),
        columns=lambda spec: {EARLIER_ANSWERS: jnp.full((per_prompt, spec.max_new_tokens), -1, jnp.int32)},
        init=lambda spec: Store.empty(spec, capacity, per_prompt),
        apply=apply,
        observe=lambda store, pool, context: store.add(pool, pool.closed[:, None] & pool.fresh, context.step),
    )


def look_up_drafts(pool: Pool, row: jax.Array, member: jax.Array, count: int) -> jax.Array:
    """[S, count] What followed the longest match of each rollout's ending, and -1 where nothing is known.

    It looks in the rollout itself, its siblings and the earlier answers. Of equal matches it takes the one
    nearest to the rollout's own position.
    """
    answers = jnp.concatenate([jnp.where(pool.token_mask, pool.tokens, -1), pool.columns[EARLIER_ANSWERS]], 1)
    width = answers.shape[-1]
    # Pad each answer's start with -2, so that the starts of two answers match.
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
        distance = abs(jnp.arange(width) - length)
        merit = matched * (width + 1) - distance  # one more matched token outweighs any distance
        answer, at = jnp.divmod(merit.argmax(), width)
        following = jax.lax.dynamic_slice_in_dim(answers[answer], _LONGEST_MATCH + at, count)
        return jnp.where(matched[answer, at] > 0, following, -1)

    return jax.vmap(for_one)(padded[row], member, pool.length[row, member])
