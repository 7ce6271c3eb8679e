"""Trees in the pool: a fork is a member that starts with a copy of another's first tokens."""

import jax
import jax.numpy as jnp

from gfcr_jax.core._edits import broadcast, misuse, note
from gfcr_jax.core._pool import Pool, start_members, where_rows
from gfcr_jax.core._status import Origin, Status, is_written

_INHERITED = ("budget", "assisted")
_SHARED = ("tokens", "behaviour_logprobs", "version", "origin")


def fork(pool: Pool, wanted: jax.Array, parent: jax.Array, at: jax.Array) -> tuple[Pool, jax.Array]:
    """Starts new members of running or finished groups, as far as they have places, from others' prefixes.

    The copied tokens get the origin `SHARED`, so they are counted and trained once, in the member that
    sampled them. Columns with a value for each token are copied too. `Needs.members` asks for places, and
    `Needs.reuse_kv` spares the prefill.

    Args:
        wanted: [R, n] Which of each group's n forks to make.
        parent: [R, n] The member that each starts from.
        at: [R, n] How many of its tokens each keeps.

    Returns:
        The pool, and the `[R, G]` mask of the new members.
    """
    note("fork")
    if jnp.ndim(wanted) != 2:
        raise misuse("fork", "needs a mask of groups x forks. For one a group, give rows[:, None].")
    wanted = broadcast("fork", "wanted", wanted, (len(pool.status), wanted.shape[1]), bool)
    parent, at = broadcast("fork", "parent", parent, wanted.shape), broadcast("fork", "at", at, wanted.shape)
    rows = jnp.arange(len(wanted))[:, None]
    count = jnp.where(pool.running | pool.finished, wanted.sum(axis=1), 0)
    places = pool.status.shape[1] - pool.spare_members
    grown = start_members(
        pool.replace(wanted=jnp.where(count, jnp.minimum(pool.wanted + count, places), pool.wanted))
    )
    new = (
        (pool.status == Status.EMPTY)
        & (grown.status != Status.EMPTY)
        & (jnp.arange(pool.status.shape[1]) >= pool.wanted[:, None])
    )
    which = jnp.take_along_axis(
        jnp.argsort(~wanted, axis=1), jnp.cumsum(new, axis=1) - 1, axis=1, mode="clip"
    )
    source = parent[rows, which]
    length = jnp.clip(at[rows, which], 0, pool.length[rows, source])
    copied = new[..., None] & (jnp.arange(pool.tokens.shape[-1]) < length[..., None])

    edits = {
        name: jnp.where(new, getattr(pool, name)[rows, source], getattr(pool, name)) for name in _INHERITED
    }
    for name in _SHARED:
        column = getattr(pool, name)
        edits[name] = jnp.where(copied, column[rows, source], where_rows(new, jnp.zeros_like(column), column))
    edits["origin"] = jnp.where(copied & is_written(edits["origin"]), Origin.SHARED, edits["origin"])
    columns = {
        name: jnp.where(copied, column[rows, source], column) if column.shape == copied.shape else column
        for name, column in pool.columns.items()
    }
    # Siblings must name one parent, whichever of them they were copied from.
    owner = _owner(pool, source, length - 1)
    return grown.replace(
        **edits,
        columns=columns,
        length=jnp.where(new, length, pool.length),
        parent=jnp.where(new, owner, pool.parent),
        forked_at=jnp.where(new, length, pool.forked_at),
    ), new


def _owner(pool: Pool, member: jax.Array, position: jax.Array) -> jax.Array:
    """The member that first held the token at `position` of `member`. Both are `[R, n]`."""
    rows = jnp.arange(len(member))[:, None]

    def inherited(member: jax.Array) -> jax.Array:
        return (pool.parent[rows, member] >= 0) & (position < pool.forked_at[rows, member])

    # It ends, because a parent stands before its forks.
    return jax.lax.while_loop(
        lambda member: inherited(member).any(),
        lambda member: jnp.where(inherited(member), pool.parent[rows, member], member),
        member,
    )
