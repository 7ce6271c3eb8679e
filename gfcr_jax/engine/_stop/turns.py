"""Looks for stop strings in the turn that each of a pool's rollouts is in the middle of.

Text forced on the model is part of its turn, so it can begin a string, but only the model can complete one.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import Origin, Pool, Status, is_written_or_shared
from gfcr_jax.engine._stop.automaton import StopStrings


def turn_start(origin: Any, length: Any) -> Any:
    """Where the model's open turn starts in `origin[..., T]`. For NumPy and JAX arrays."""
    places = np.arange(origin.shape[-1])
    by_others = ((origin == Origin.ENVIRONMENT) | (origin == Origin.GUIDANCE)) & (places < length[..., None])
    return (by_others * (places + 1)).max(axis=-1)


def read_turns(stop: StopStrings, pool: Pool) -> tuple[Pool, jax.Array]:
    """Ends the rollouts that a transform gave the model's own stop string, as a fork at its very end does.

    Also returns the `[R, G, N]` state of each string. The pool's tokens are all that this comes from, so no
    checkpoint depends on the stop strings.
    """
    matched, completed = stop.read(pool.tokens, turn_start(pool.origin, pool.length), pool.length)
    last = jnp.take_along_axis(pool.origin, pool.length[..., None] - 1, axis=-1, mode="clip")[..., 0]
    ends = pool.running[:, None] & (pool.status == Status.RUNNING) & completed & is_written_or_shared(last)
    return pool.replace(status=jnp.where(ends, Status.STOPPED, pool.status)), matched
