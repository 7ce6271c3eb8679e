"""The fields of the rollouts that `Pool.append` adds: those that it was given, and the defaults."""

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gfcr_jax.core._edits import broadcast, misuse
from gfcr_jax.core._status import Origin, Status

if TYPE_CHECKING:
    from gfcr_jax.core._pool import Pool


def newcomers_field(pool: "Pool", name: str, value: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """[R, n] or [R, n, T] One of the fields that `append` was given."""
    column, limit = getattr(pool, name, None), pool.tokens.shape[-1]
    is_stored = name in {field.name for field in dataclasses.fields(pool)}
    if not is_stored or not isinstance(column, jax.Array | np.ndarray) or column.ndim < 2:
        raise misuse(
            "append", f"got {name}=..., which is no field of a rollout or a token. See gfcr.core.Pool."
        )
    if column.ndim == 2:
        value = broadcast("append", name, value, shape, column.dtype)
        return jnp.clip(value, 0, limit) if name == "length" else value
    value = jnp.asarray(value, column.dtype)
    if value.ndim and 1 < value.shape[-1] < limit:
        value = jnp.pad(value, [(0, 0)] * (value.ndim - 1) + [(0, limit - value.shape[-1])])
    return broadcast("append", name, value, (*shape, limit))


def newcomers_defaults(pool: "Pool", given: dict[str, jax.Array], members: jax.Array) -> dict[str, ArrayLike]:
    """What makes the newcomers of `append` count and learn. A blank place's values do neither."""
    defaults: dict[str, ArrayLike] = {
        "id": pool.next_id + jnp.arange(members.size, dtype=jnp.uint32).reshape(members.shape),
        "status": Status.STOPPED,
        "origin": Origin.REPLAYED,
        "version": pool.version.max(axis=(1, 2), keepdims=True),
    }
    score = given.get("score", given.get("reward", given.get("outcome")))
    if score is None:
        # The verifier scores fresh members only. Being assisted keeps them out of a prompt's statistics.
        valid = given.get("valid", True)
        defaults["assisted"] = True
    else:
        valid, outcome = given.get("valid", jnp.isfinite(score)), given.get("outcome", score)
        defaults |= {"score": score, "reward": jnp.where(jnp.isfinite(score), score, 0), "scored": True}
        defaults |= {"outcome": outcome, "correct": outcome >= 1, "reuses": 1}
    return defaults | {"valid": valid, "weight": valid}


def is_one(value: ArrayLike) -> bool:
    """Whether it is 1 or True, as far as can be told before the step runs."""
    return not isinstance(value, jax.Array) and bool(np.all(np.equal(value, 1)))
