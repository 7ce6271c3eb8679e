"""Groups that a transform starts itself (probes), and prompts that it adds to the run (tasks)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gfcr_jax.core._edits import misuse
from gfcr_jax.core._pool import Pool, start_members, where_rows
from gfcr_jax.core._prompts import OwnPrompts
from gfcr_jax.core._spec import Spec
from gfcr_jax.core._status import GroupStatus


def set_prompts(pool: Pool, rows: jax.Array, prompt_id: ArrayLike) -> Pool:
    """Gives the groups that `rows[R]` marks the prompts `prompt_id[R]`, which may be tasks."""
    pool = pool.replace(prompt_id=jnp.where(rows, prompt_id, pool.prompt_id))
    if pool.tasks is None:
        return pool
    task = pool.prompt_id - pool.tasks.first_id
    return pool.replace(own_prompt=where_rows(rows & (task >= 0), pool.tasks.prompts[task], pool.own_prompt))


def start_probes(pool: Pool, spec: Spec, rows: jax.Array, wanted: ArrayLike) -> Pool:
    """Starts `wanted` rollouts in each empty probe row that `rows[R]` marks. Call `set_prompts` first.

    The results reach the transform's `observe`, as `pool.closed & spec.is_probe`.
    """
    if not spec.needs.probes:
        raise misuse("start_probes", "needs rows of its own. Ask for them with Needs(probes=n).")
    rows &= spec.is_probe & (pool.group_status == GroupStatus.EMPTY)
    pool = pool.with_group_status(rows, GroupStatus.RUNNING)
    pool = start_members(pool.replace(wanted=jnp.where(rows, wanted, pool.wanted)))
    # The engine needs a unique serial for each group, and gives slots to the lowest first. Admitted groups
    # count up from 0, and -1 means no group, so probes count down from -2.
    first_rollout = (pool.id[:, 0] % 2**30).astype(jnp.int32)
    return pool.replace(serial=jnp.where(rows, -2 - first_rollout, pool.serial))


def add_tasks(pool: Pool, rows: jax.Array, prompts: OwnPrompts) -> tuple[Pool, jax.Array]:
    """Adds the `prompts[R]` that `rows[R]` marks to the prompt table, from which later rounds draw them.

    `Host.rewrite_prompts` makes such prompts from new rows of data, in `Pool.own_prompt`.

    Returns:
        The pool, and each row's `[R]` place among the tasks. It is `Needs.tasks` for one that was not added.
    """
    if pool.tasks is None or pool.own_prompt is None:
        raise misuse("add_tasks", "needs room. Ask for it with Needs(tasks=n, own_prompts=True).")
    tasks, capacity = pool.tasks, len(pool.tasks.prompts.length)
    place = jnp.where(rows, jnp.minimum(tasks.count + jnp.cumsum(rows) - 1, capacity), capacity)
    table = jax.tree.map(lambda old, new: old.at[place].set(new, mode="drop"), tasks.prompts, prompts)
    return pool.replace(
        tasks=tasks.replace(prompts=table, count=tasks.count + (place < capacity).sum())
    ), place
