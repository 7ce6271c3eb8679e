"""Cuts a chain into its phases, and places the transforms that declare none."""

import math

from gfcr_jax.core._guards import guarded
from gfcr_jax.core._transform import PHASES, Phase, Transform, chain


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
    placed = with_phases(whole)
    placed.sort(key=lambda pair: (PHASES.index(pair[1]), math.inf if pair[0].rank is None else pair[0].rank))
    return chain(*(guarded(placed, index) for index, (_, at) in enumerate(placed) if at in phases))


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
