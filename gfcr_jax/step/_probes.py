"""Keeps probe rows from the transforms that must not act on them.

A probe is tried as evaluation tries a prompt. So only its owner, the generator, the verifier and the
transforms that run in evaluation see it. To the others its row is empty, so none needs a rule for it.
"""

from typing import Any

from gfcr_jax.core import Context, Metrics, Pool, Spec, Transform, chain, overwrite_rows
from gfcr_jax.errors import require

States = dict[str, Any]


class Probes:
    """Runs parts of a chain, with each seeing the rows that it should."""

    def __init__(self, whole: Transform, spec: Spec):
        self._whole, self._spec = whole, spec
        parts = whole.parts or ()
        self._owners = [part.name for part in parts if part.needs(spec).probes]
        require(len(self._owners) < 2, f"{' and '.join(self._owners)} both ask for the probe rows. Keep one.")
        generators = [part for part in parts if part.needs(spec).launch]
        decoders = generators or [part for part in parts if part.phase == "generate"]
        judges = [part for part in parts if part.in_evaluation or part.verifier]
        self._seeing = {*self._owners, *(part.name for part in decoders + judges)}

    def hidden(self, pool: Pool) -> Pool:
        """The pool with its probe rows empty."""
        if not self._owners:
            return pool
        return overwrite_rows(
            pool, self._spec.is_probe, Pool.empty(self._spec, self._whole.columns(self._spec))
        )

    def apply(
        self, parts: Transform, states: States, pool: Pool, context: Context
    ) -> tuple[States, Pool, Metrics]:
        if not self._owners:
            return parts.apply(states, pool, context)
        is_probe, metrics = self._spec.is_probe, Metrics()
        for part in parts.parts or ():
            given = pool if part.name in self._seeing else self.hidden(pool)
            states, edited, reported = chain(part).apply(states, given, context)
            if (dropped := f"groups/dropped/{part.name}") in reported:  # probes are not in the ledger
                reported[dropped] -= (edited.discarded & ~given.discarded & is_probe).sum()
            pool = edited if part.name in self._seeing else overwrite_rows(edited, is_probe, pool)
            metrics |= reported
        return states, pool, metrics

    def observe(self, states: States, pool: Pool, context: Context) -> States:
        """Only the owner learns from a probe."""
        hidden = self.hidden(pool)
        for part in self._whole.parts or ():
            states = chain(part).observe(states, pool if part.name in self._owners else hidden, context)
        return states
