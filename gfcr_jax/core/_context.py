"""What transforms only read or call."""

import dataclasses
from collections.abc import Mapping
from typing import Protocol

import jax

from gfcr_jax.core._history import History
from gfcr_jax.core._host import Host
from gfcr_jax.core._pool import Pool
from gfcr_jax.core._prompts import PromptTable
from gfcr_jax.core._spec import Spec


class Decode(Protocol):
    def __call__(
        self, pool: Pool, *, until_groups: jax.Array | int | None = None, refill_at: int | None = None
    ) -> Pool:
        """Extends the running rollouts until all end, or `until_groups` running groups have no work left.

        With `refill_at`, so many such groups are enough once slots stand idle, so that the next round can
        admit others in their place. Under `Needs.pause_every` it may return sooner still.
        """


class Score(Protocol):
    def __call__(self, pool: Pool, members: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The current policy's log-probs and entropies, `[R, G, T]`, for `members[R, G]`; 0 elsewhere."""


class Embed(Protocol):
    def __call__(self, prompts: PromptTable, prompt_id: jax.Array, wanted: jax.Array) -> jax.Array:
        """`[n, hidden]` The current policy's last hidden state after each prompt that `wanted[n]` marks."""


class Classify(Protocol):
    def __call__(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        """`[n]` A reward model's value for the first `lengths[n]` of its own `tokens[n, L]`; 0 for none."""


@dataclasses.dataclass(frozen=True)
class FrozenModel:
    """A model that a transform asked for in `Transform.models`. A language model scores, and a reward model
    classifies."""

    score: Score
    classify: Classify


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """The last argument of a transform's `apply`, `observe` and `end_step`."""

    spec: Spec
    key: jax.Array
    """A random key of this transform's own, new for every call."""
    step: jax.Array
    """The step being taken, from 1. It is 0 while `observe` sees a warm start."""
    version: jax.Array
    """The current policy's version: how many steps have changed the weights."""
    prompts: PromptTable
    """Every prompt's tokens by prompt id, the run's own tasks included."""
    history: History
    host: Host
    decode: Decode
    score: Score
    embed: Embed
    models: Mapping[str, FrozenModel] = dataclasses.field(default_factory=dict)

    def fold_in(self, data: jax.Array | int) -> "Context":
        """The same context with an independent key."""
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, data))
