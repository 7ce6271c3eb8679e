"""What the round loop does so that the host can work while the device decodes."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.core import Context, Pool, Spec, Status, Transform, select_phases


class EarlyScoring:
    """Offers the verifier each group as soon as no transform will change it, while the others decode."""

    def __init__(self, chain: Transform, spec: Spec):
        self._pauses, self._submit = bool(spec.needs.pause_every), None
        parts = select_phases(chain, "generate", "score").parts or ()
        for previous, part in itertools.pairwise(parts):
            # A part that runs before the verifier might still edit or drop the group. With pauses, those of
            # the generate phase have had their turn by the time that it is offered.
            is_final = previous.phase == "generate" and (self._pauses or previous.needs(spec).launch)
            if part.verifier and is_final:
                self._submit = part.verifier.submit

    def between_bursts(self, context: Context) -> Context:
        """For a chain with no pauses, the context with a `decode` that makes the offers."""
        submit = self._submit
        decode: Any = context.decode
        if submit is None or self._pauses or not hasattr(decode, "after_burst"):
            return context
        decode = dataclasses.replace(decode, after_burst=lambda pool: submit(pool, pool.ended, context))
        return dataclasses.replace(context, decode=decode)

    def at_pause(self, pool: Pool, moved: jax.Array, context: Context) -> Pool:
        """Offers the ended groups that the generate phase left alone. `moved[R]` marks the others."""
        if self._submit is None or not self._pauses:
            return pool
        goes_on = (moved & pool.running & ~pool.ended).any() & ~pool.failed
        return self._submit(pool, pool.ended & ~moved & goes_on, context)


def past_waiting_groups(context: Context) -> Context:
    """The context with a `decode` whose counts of finished groups leave out those that await the host.

    The sampler counts every group that has nothing to decode.
    """

    def decode(pool: Pool, **counts: Any) -> Pool:
        only_wait = (pool.running & ~pool.ended & ~(pool.status == Status.RUNNING).any(axis=1)).sum()
        return context.decode(pool, **jax.tree.map(lambda count: count + only_wait, counts))

    return dataclasses.replace(context, decode=decode) if context.spec.needs.pause_every else context


def must_wait(pool: Pool, spec: Spec) -> jax.Array:
    """[] Whether nothing can decode, and the round needs an answer that the host has yet to give."""
    return (pool.running[:, None] & (pool.status == Status.WAITING)).any() & pool.can_only_wait(spec)


def without_waiting(pool: Pool) -> Pool:
    """The pool as a step leaves it. The next may run in another process, or with another chain."""
    return pool.replace(status=jnp.where(pool.status == Status.WAITING, Status.STOPPED, pool.status))
