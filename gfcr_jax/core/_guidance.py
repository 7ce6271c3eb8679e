"""What the transforms that help a group have in common: whom to help, and how to mark it."""

import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from gfcr_jax.core._context import Context
from gfcr_jax.core._pool import Pool
from gfcr_jax.core._statistics import Metrics
from gfcr_jax.errors import require

Strength = float | Literal["adaptive"] | Callable[[jax.Array], jax.Array]
# Below 1, because only unguided groups can show that a prompt needs no more help.
_ADAPTIVE_MOST = 0.8


def chooser(owner: str, strength: Strength) -> Callable[[Pool, Context], jax.Array]:
    """Returns a function that draws the `[R]` groups to help, each with the chance that `strength` gives."""
    require(
        callable(strength)
        or strength == "adaptive"
        or (isinstance(strength, numbers.Real) and 0 <= float(strength) <= 1),
        f"{owner}: strength must be a chance from 0 to 1, 'adaptive', or a function of the prompt's success "
        f"rate, not {strength!r}.",
    )

    chance_at: Any = (lambda rate: _ADAPTIVE_MOST * (1 - rate)) if strength == "adaptive" else strength

    def choose(pool: Pool, context: Context) -> jax.Array:
        rate = context.history.success_rate[pool.prompt_id]
        chance = chance_at(rate) if callable(chance_at) else chance_at
        return (jax.random.uniform(context.key, rate.shape) < jnp.asarray(chance)) & pool.fresh.any(axis=1)

    return choose


def help_in_prompt(
    function: Callable[..., Any], pool: Pool, rows: jax.Array, context: Context, *args: jax.Array
) -> tuple[Pool, jax.Array, Metrics]:
    """`Host.rewrite_prompts`, marking the groups as assisted. Returns the pool, their mask and metrics."""
    pool, helped, overlong = context.host.rewrite_prompts(function, pool, rows, *args)
    pool = pool.replace(assisted=pool.assisted | helped[:, None])
    return pool, helped, {"groups": helped.sum(), "overlong": overlong.sum()}
