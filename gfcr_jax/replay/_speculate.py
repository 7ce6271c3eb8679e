"""Speculative decoding from earlier rollouts, after DAS."""

import jax.numpy as jnp

from gfcr_jax.core import Context, Metrics, Needs, Pool, Transform, recorded
from gfcr_jax.core._drafts import EARLIER_ANSWERS
from gfcr_jax.errors import require
from gfcr_jax.replay._store import DEFAULT_CAPACITY, Store


@recorded
def speculate(tokens: int = 3, *, per_prompt: int = 4, capacity: int = DEFAULT_CAPACITY) -> Transform:
    """Drafts each rollout's next tokens from its siblings and its prompt's earlier answers.

    One forward pass checks a whole draft. A drafted token stays only if the sampler draws it anyway, so
    the tokens are those of plain sampling, in fewer and wider passes. Early exit and pruning count their
    `every` in passes, so they look up to `tokens` + 1 times later, and may cut a rollout elsewhere.

    Args:
        tokens: The length of a draft.
        per_prompt: Earlier answers kept for each prompt.
        capacity: Tokens that the store holds; the oldest are overwritten.

    >>> speculate(tokens=2).phase
    'prepare'
    """
    require(tokens >= 1, f"replay.speculate: tokens must be at least 1, not {tokens}.")

    def apply(store: Store, pool: Pool, context: Context) -> tuple[Store, Pool, Metrics]:
        stored = store.view(pool, context.spec)
        answers = jnp.where(stored.token_mask, stored.tokens, -1)
        return store, pool.replace(columns=pool.columns | {EARLIER_ANSWERS: answers}), {}

    return Transform(
        name="speculate",
        phase="prepare",
        needs=lambda spec: Needs(draft_tokens=tokens),
        columns=lambda spec: {EARLIER_ANSWERS: jnp.full((per_prompt, spec.max_new_tokens), -1, jnp.int32)},
        init=lambda spec: Store.empty(spec, capacity, per_prompt),
        apply=apply,
        observe=lambda store, pool, context: store.add(pool, pool.closed[:, None] & pool.fresh, context.step),
    )
