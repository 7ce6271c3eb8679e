"""Statistics over the pool's tokens that skip the part of the limit that no rollout has reached."""

from collections.abc import Callable
from typing import TypeVar

import jax

from gfcr_jax.core import Pool

Result = TypeVar("Result")

_TOKEN_FIELDS = ("tokens", "behaviour_logprobs", "version", "origin", "advantage")
_LONG_LIMIT = 1024  # below this, a second width would save less than it takes to compile
_NARROWING = 8


def over_live_tokens(function: Callable[..., Result], pool: Pool, *tables: jax.Array) -> Result:
    """`function(pool, *tables)`, on only the start of the token axis if every rollout ends there.

    The result must have no token axis, and must not depend on what follows a rollout's last token.
    `tables` are `[R, G, T]`.
    """
    limit = pool.tokens.shape[-1]
    if limit < _LONG_LIMIT:
        return function(pool, *tables)
    width = limit // _NARROWING

    def narrow() -> Result:
        fields = {name: getattr(pool, name)[..., :width] for name in _TOKEN_FIELDS}
        return function(pool.replace(**fields), *(table[..., :width] for table in tables))

    return jax.lax.cond(pool.length.max() <= width, narrow, lambda: function(pool, *tables))
