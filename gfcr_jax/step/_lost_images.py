"""What a step does about an image that has gone from the disk since the data was loaded.

A pass gives NaN for such an image, and transforms may have taken that in before anyone can tell. So a round
in which host code failed is undone whole, and the batch's files are checked before the weights move.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import Context, Host, Pool


def unless_failed(host: Host, failed: jax.Array, value: Any, otherwise: Any) -> tuple[Any, jax.Array]:
    """`value`, or `otherwise` if host code raised while it was computed. Also returns whether it did."""

    # A branch starts only once its operands are ready. Outside one, the host might be asked too early.
    def ask() -> tuple[Any, jax.Array]:
        raised = host.in_any_process(lambda: bool(host.errors))
        return jax.tree.map(functools.partial(jnp.where, raised), otherwise, value), raised

    return jax.lax.cond(failed, lambda: (otherwise, jnp.array(True)), ask)


def undone_if_failed(before: Any, after: Any, context: Context) -> Any:
    """The `Rollouts` after a round, or those before it with `Pool.failed` set."""
    if context.prompts.images is None:
        return after
    kv = after.pool.decode_state
    after, before = (each.replace(pool=each.pool.replace(decode_state=None)) for each in (after, before))
    kept, failed = unless_failed(context.host, after.pool.failed, after, before)
    if kv is not None:  # the experts that went with it are no longer on record
        kv = kv.replace(computed=kv.computed * ~failed)
    return kept.replace(pool=kept.pool.replace(decode_state=kv, failed=failed))


def with_images_checked(pool: Pool, context: Context) -> Pool:
    """Sets `Pool.failed` if the file of a ready group's image has gone or changed."""
    host, images = context.host, context.prompts.images
    if images is None:
        return pool

    def check(rows: np.ndarray, prompt_id: np.ndarray, records: np.ndarray) -> int:
        for group in host.groups(prompt_id[rows], records[rows]):
            images.host.store.check(group.prompt)
        return 0

    _, failed = host.call(check, np.int32(0), pool.ready & ~pool.failed, pool.prompt_id, pool.records)
    return pool.replace(failed=pool.failed | failed)
