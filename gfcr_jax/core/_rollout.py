"""Groups and rollouts as host code sees them."""

import dataclasses
import itertools
from typing import Any

from gfcr_jax.core._status import Origin

ENVIRONMENT_REWARD = "environment_reward"
"""The `[R, G, T]` column that holds each turn's reward from the environment, at the turn's last token."""
_SPEAKERS = {Origin.ENVIRONMENT: "environment", Origin.GUIDANCE: "guidance"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Group:
    """What a group's rollouts share."""

    row: dict[str, Any]
    """Of the data, or of a proposed task."""
    prompt: Any
    """As the model sees it: the row's, unless a transform has rewritten it."""
    is_task: bool = False
    """Whether the run made the row, and the data does not have it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollout(Group):
    """One member of a group."""

    id: int
    tokens: list[int]
    origin: list[int]
    place: tuple[int, int] = (0, 0)
    """Its row and member in the pool, for reading `[R, G]` arrays."""

    @property
    def turns(self) -> list[tuple[str, list[int]]]:
        """The tokens, cut where the speaker changes: "model", "environment" or "guidance"."""
        pairs = zip(self.origin, self.tokens, strict=True)
        by_speaker = itertools.groupby(pairs, lambda pair: _SPEAKERS.get(pair[0], "model"))
        return [(speaker, [token for _, token in turn]) for speaker, turn in by_speaker]

    @property
    def last_turn(self) -> list[int]:
        """The model's last turn, which is its answer. What a tool printed is never mistaken for one."""
        return next((tokens for speaker, tokens in reversed(self.turns) if speaker == "model"), [])
