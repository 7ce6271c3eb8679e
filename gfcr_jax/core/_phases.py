"""Cuts a chain into its phases, and places the transforms that declare none."""

import dataclasses
import math
from typing import Any

from gfcr_jax._errors import require
from gfcr_jax.core._context import Context
from gfcr_jax.core._metrics import Metrics
from gfcr_jax.core._pool import Pool
from gfcr_jax.core._transform import PHASES, Phase, Transform, chain

# For an edit to each field to have its effect: the phase to declare, and the phases in which it has none.
_FUTILE: dict[str, tuple[Phase, tuple[Phase, ...]]] = {
    "candidates": ("select", PHASES[1:]),
    "budget": ("prepare", ("select",)),
    "temperature": ("prepare", ("select", *PHASES[2:])),
    "wanted": ("reopen", ("select", "reuse", "drop", "advantage")),
    "reward": ("score", ("select", "prepare", "advantage")),
    "valid": ("score", ("select", "prepare", "advantage")),
    "weight": ("score", ("select", "prepare")),
    "advantage": ("advantage", PHASES[:-1]),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Continuation(Transform):
    """A part of the generate phase that sends ended rollouts back to decode.

    Each must see a rollout only once those of lower rank have let it end, so these run first in their phase
    and in order of rank, wherever they stand in it.
    """

    rank: int


def with_phases(whole: Transform) -> list[tuple[Transform, Phase]]:
    """Each part of the chain `whole`, with the phase in which it runs."""
    placed = []
    current: Phase = "select"
    for part in whole.parts or ():
        # Straight after the generator, a part with no phase must see finished groups, so it scores.
        current = part.phase or ("score" if current == "generate" else current)
        placed.append((part, current))
    return placed


def select_phases(whole: Transform, *phases: Phase) -> Transform:
    """The chain of those parts of the chain `whole` that run in `phases`."""
    placed = [(part, at) for part, at in with_phases(whole) if at in phases]
    placed.sort(key=lambda pair: (PHASES.index(pair[1]), getattr(pair[0], "rank", math.inf)))
    return chain(*(part if part.phase else _guarded(part, at) for part, at in placed))


def insert(whole: Transform, extra: Transform) -> Transform:
    """Puts each part of `extra` at the end of its phase, or before the generator if that is its phase.

    A part with no phase goes to the score phase.
    """
    for part in chain(extra).parts or ():
        placed = with_phases(chain(whole))
        index = PHASES.index(part.phase or "score") - (part.phase == "generate")
        earlier = sum(PHASES.index(phase) <= index for _, phase in placed)
        parts = [each for each, _ in placed]
        whole = chain(*parts[:earlier], part, *parts[earlier:])
    return whole


def _guarded(part: Transform, phase: Phase) -> Transform:
    """Refuses an edit that would silently do nothing where the part happens to stand."""

    def apply(state: Any, pool: Pool, context: Context) -> tuple[Any, Pool, Metrics]:
        result = part.apply(state, pool, context)
        edited = result[1] if isinstance(result, tuple) and len(result) == 3 else pool
        for field, (needed, futile) in _FUTILE.items():
            require(
                phase not in futile or getattr(edited, field, None) is getattr(pool, field),
                f"{part.name!r} changes pool.{field}, but stands in the {phase} phase, where that is "
                f"too early or too late. Give it phase={needed!r} and move it there, as Recipe.add does.",
            )
        return result

    return dataclasses.replace(part, apply=apply)
