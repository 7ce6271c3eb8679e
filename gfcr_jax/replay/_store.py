"""A ring of tokens with a per-prompt index, so that memory never grows as prompts x length."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax.core import Context, Host, Needs, Origin, Pool, Spec, Status, is_written, is_written_or_shared
from gfcr_jax.errors import describe, require

DEFAULT_CAPACITY = 2**22
_LAPS = 8  # the ring holds at most this many times the tokens that the index can point to
_TOKEN_FIELDS = ("tokens", "behaviour_logprobs", "version", "origin")
_ROLLOUT_FIELDS = (
    "id",
    "status",
    "length",
    "budget",
    "score",
    "outcome",
    "correct",
    "reward",
    "source_step",
    "reuses",
)


class Store(struct.PyTreeNode):
    """Up to K rollouts for each of N prompts, for a replay method to keep between steps.

    The tokens of all rollouts share one ring buffer. When it is full, the oldest are overwritten. Keep a
    store anywhere in a transform's state. It is then checkpointed, and `gfcr replay` lists it.

    Make one with `Store.empty`. `add` stores rollouts, `view` shows what is stored for the pool's prompts,
    and `replay` appends some of that to their groups.

    Paper: This library's own design.

    Attributes:
        entries: `[N, K]` arrays for every prompt at once, by the pool's names: "score", "source_step" (0 for
            an unused place), "length", "correct" and so on.
        live: `[N, K]` Whether an entry's tokens are all still there.

    This method adds a prompt's latest correct answer to its group. The prompt is solved in step 1 only:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> def apply(store, pool, context):
    ...     stored = store.view(pool, context.spec)
    ...     store, pool, _ = store.replay(pool, stored.length > 0, context)
    ...     solved = pool.finished[:, None] & pool.fresh & pool.correct
    ...     return store.add(pool, solved, context.step), pool, {}
    >>> remember = gfcr.Transform(
    ...     name="remember",
    ...     phase="reuse",
    ...     needs=lambda spec: gfcr.Needs(spare_members=1),
    ...     init=lambda spec: gfcr.replay.Store.empty(spec, per_prompt=1),
    ...     apply=apply,
    ... )
    >>> run = ScriptedRun(remember, outcomes=lambda pool, step: step == 1, prompts=1, group_size=2)
    >>> _, (batch, _) = run.step(), run.step()
    >>> by_prompt(batch, batch.reward), by_prompt(batch, batch.source_step)
    ({0: [0.0, 0.0, 1.0]}, {0: [0, 0, 1]})
    """

    ring: dict[str, jax.Array]  # [capacity] each of _TOKEN_FIELDS
    entries: dict[str, jax.Array]  # [N, K] each of _ROLLOUT_FIELDS
    start: jax.Array  # [N, K] where an entry's tokens begin in the ring
    live: jax.Array  # [N, K] whether an entry's tokens are all still there
    head: jax.Array  # [] where the next token goes

    @classmethod
    def empty(cls, spec: Spec, capacity: int = DEFAULT_CAPACITY, per_prompt: int = 4) -> "Store":
        """A store of at most `capacity` tokens, with K = `per_prompt` places for each prompt."""
        require(per_prompt >= 1, f"A replay store's per_prompt must be at least 1, not {per_prompt}.")
        require(
            spec.max_new_tokens <= capacity < 2**30,
            f"A replay store's capacity is {capacity} tokens, but must hold one answer of "
            f"{spec.max_new_tokens}, and be below 2**30.",
        )
        pool = jax.eval_shape(lambda: Pool.empty(spec))
        index = (spec.num_prompts, per_prompt)
        # An evicted entry's tokens stay until they are overwritten, so the ring needs spare room.
        capacity = min(capacity, _LAPS * spec.num_prompts * per_prompt * spec.max_new_tokens)
        return cls(
            ring={name: jnp.zeros(capacity, getattr(pool, name).dtype) for name in _TOKEN_FIELDS},
            entries={name: jnp.zeros(index, getattr(pool, name).dtype) for name in _ROLLOUT_FIELDS},
            start=jnp.zeros(index, jnp.int32),
            live=jnp.zeros(index, bool),
            head=jnp.zeros((), jnp.int32),
        )

    @property
    def capacity(self) -> int:
        return len(self.ring["tokens"])

    def view(self, pool: Pool, spec: Spec) -> Pool:
        """What is stored for each row's prompt, as a pool of K members, oldest first.

        An entry whose tokens are gone keeps its other fields, with a length of 0.
        """
        at = self._as_viewed(pool)
        fields = {name: column[at] for name, column in self.entries.items()}
        fields["length"] *= self.live[at]
        offsets = jnp.arange(spec.max_new_tokens)
        places = (self.start[at][..., None] + offsets) % self.capacity
        inside = offsets < fields["length"][..., None]
        fields |= {name: jnp.where(inside, column[places], 0) for name, column in self.ring.items()}
        # A fork is stored without its ancestors, so it is trained on the tokens that it shared with them.
        trained = is_written_or_shared(fields["origin"])
        fields["origin"] = jnp.where(trained, Origin.REPLAYED, fields["origin"])
        sizes = dataclasses.replace(
            spec, group_size=self.live.shape[1], needs=Needs(rows=len(pool.prompt_id))
        )
        return Pool.empty(sizes).replace(
            prompt_id=pool.prompt_id,
            own_prompt=pool.own_prompt,
            group_status=pool.group_status,
            temperature=pool.temperature,
            **fields,
        )

    def add(self, pool: Pool, members: jax.Array, step: jax.Array, evict: jax.Array | None = None) -> "Store":
        """Stores the rollouts that `members[R, G]` marks, at most K a group.

        A prompt with no free place evicts its entries with the highest `evict[R, K]`, which is laid out
        like `view`. By default those are the oldest.
        """
        _require_mask("add", "members", members, pool.length.shape, "the pool's")
        pool = pool.replace(source_step=jnp.full_like(pool.source_step, step))
        rank = jnp.cumsum(members, axis=1) - 1
        members &= (rank < self.live.shape[1]) & (pool.length > 0)
        # One call must not wrap around the ring and overwrite its own tokens.
        members &= jnp.cumsum(pool.length * members).reshape(members.shape) <= self.capacity
        length = pool.length * members
        start = (self.head + jnp.cumsum(length).reshape(length.shape) - length) % self.capacity
        offsets = jnp.arange(pool.tokens.shape[-1])
        places = jnp.where(
            offsets < length[..., None], (start[..., None] + offsets) % self.capacity, self.capacity
        )

        # An entry is lost once its first token is overwritten, which the head always reaches first.
        live = self.live & ((self.start - self.head) % self.capacity >= length.sum())
        prompts, order = self._as_viewed(pool)
        urgency = jnp.where(live[prompts, order], 0.0 if evict is None else evict, jnp.inf)
        eviction_order = jnp.take_along_axis(order, jnp.argsort(-urgency, axis=1), axis=1)
        entry = (
            jnp.where(members, prompts, len(live)),
            jnp.take_along_axis(eviction_order, rank, axis=1, mode="clip"),
        )

        def write(table: dict[str, jax.Array], index: jax.Array | tuple) -> dict[str, jax.Array]:
            return {name: a.at[index].set(getattr(pool, name), mode="drop") for name, a in table.items()}

        return Store(
            ring=write(self.ring, places),
            entries=write(self.entries, entry),
            start=self.start.at[entry].set(start, mode="drop"),
            live=live.at[entry].set(True, mode="drop"),
            head=(self.head + length.sum()) % self.capacity,
        )

    def expired(self, pool: Pool, rows: jax.Array) -> jax.Array:
        """How many stored rollouts of the marked groups' prompts have had their tokens overwritten."""
        gone = (self.entries["source_step"][pool.prompt_id] > 0) & ~self.live[pool.prompt_id]
        return (gone & rows[:, None]).sum()

    def count_reuse(self, pool: Pool, chosen: jax.Array) -> "Store":
        """Counts one more reuse of the entries that `chosen[R, K]` marks in `view`."""
        at = self._as_viewed(pool)
        return self.replace(entries=self.entries | {"reuses": self.entries["reuses"].at[at].add(1 * chosen)})

    def replay(
        self, pool: Pool, chosen: jax.Array, context: Context, weight: float = 1.0
    ) -> tuple["Store", Pool, jax.Array]:
        """Appends the entries that `chosen[R, K]` marks in `view` to their finished or just admitted groups.

        They keep their score and their behaviour log-probs. In a finished group they keep their reward too.
        In an admitted one, that starts again from the score. `Needs.spare_members` asks for places.

        Args:
            weight: In the loss, for finished groups only. At 0 they only join the baseline, and so may be
                entries whose tokens are gone.

        Returns:
            The store, the pool, and the `[R, G]` mask of the new members.
        """
        _require_mask("replay", "chosen", chosen, (len(pool.length), self.live.shape[1]), "the view's")
        chosen &= (pool.finished | pool.admitted)[:, None]
        at = self._as_viewed(pool)
        chosen &= (self.entries["source_step"][at] > 0) & (self.live[at] | (weight == 0))
        free_places = (pool.status == Status.EMPTY).sum(axis=1, keepdims=True)
        chosen &= jnp.cumsum(chosen, axis=1) <= free_places
        store = self.count_reuse(pool, chosen)
        stored = store.view(pool, context.spec)
        fields = {name: getattr(stored, name) for name in _ROLLOUT_FIELDS + _TOKEN_FIELDS}
        return store, *pool.append(chosen, **fields, scored=True, valid=True, weight=weight)

    def listing(self, host: Host) -> Iterator[dict[str, Any]]:
        """What `gfcr replay` prints. It is called outside the step, when the arrays are NumPy's."""
        store: Any = self
        for at in zip(*np.nonzero(store.entries["source_step"]), strict=True):
            entry = {field: column[at].item() for field, column in store.entries.items()}
            places = (store.start[at] + np.arange(entry["length"] * store.live[at])) % store.capacity
            sampled = places[is_written(store.ring["origin"][places])]
            tokens = store.ring["tokens"][places].tolist()
            yield {
                "prompt_id": int(at[0]),
                "id": entry["id"],
                "step": entry["source_step"],
                "policy_versions": np.unique(store.ring["version"][sampled]).tolist(),
                **{key: entry[key] if math.isfinite(entry[key]) else None for key in ("score", "outcome")},
                **{key: entry[key] for key in ("correct", "reuses", "length")},
                "completion": host.tokenizer.decode([tokens])[0] if tokens else None,
            }

    def _as_viewed(self, pool: Pool) -> tuple[jax.Array, jax.Array]:
        """An index into the `[N, K]` tables that gives each row's entries, oldest first."""
        distance = (self.start[pool.prompt_id] - self.head) % self.capacity
        return pool.prompt_id[:, None], jnp.argsort(
            jnp.where(self.live[pool.prompt_id], distance, -1), axis=1
        )


def _require_mask(method: str, name: str, mask: Any, shape: tuple[int, ...], whose: str) -> None:
    require(
        getattr(mask, "shape", None) == shape and mask.dtype == bool,
        f"Store.{method} needs `{name}` to be a mask over {whose} rollouts, bool{list(shape)}, not "
        f"{describe(mask)}.",
    )
