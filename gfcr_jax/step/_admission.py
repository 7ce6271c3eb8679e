"""The data order, the candidates that it offers to selectors, and their admission to the pool."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax.core import (
    Candidates,
    GroupStatus,
    Metrics,
    Pool,
    Spec,
    overwrite_rows,
    set_prompts,
    start_members,
)
from gfcr_jax.step._mix import Mix

_FEISTEL_ROUNDS = 8


class Cursor(struct.PyTreeNode):
    """A place in the endless stream of shuffled epochs."""

    key: jax.Array  # [2] key data that fixes the shuffles
    epoch: jax.Array  # []
    offset: jax.Array  # [] within the epoch
    admitted: jax.Array  # [] groups so far, which numbers the next one

    @classmethod
    def start(cls, key: jax.Array) -> "Cursor":
        return cls(jax.random.key_data(key), *(jnp.zeros((), jnp.int32) for _ in range(3)))


@dataclasses.dataclass(frozen=True)
class Offer:
    """A round's candidates before any selector has seen them."""

    candidates: Candidates
    distance: jax.Array  # [C] of each from the cursor


def shuffled(key: jax.Array, epoch: jax.Array, index: jax.Array, count: int | jax.Array) -> jax.Array:
    """Entry `index` of each `epoch`'s permutation of `count` prompts, without building the permutation.

    A Feistel network permutes the next power of four, and is reapplied to results that fall outside.
    Every walk ends, at the latest where it began.
    """
    count = jnp.asarray(count, jnp.uint32)
    half = jnp.maximum((33 - jax.lax.clz(count - 1)) // 2, 1)
    low_bits = (1 << half) - 1
    round_keys = jax.vmap(lambda e: jax.random.bits(jax.random.fold_in(key, e), (_FEISTEL_ROUNDS,)))(epoch)

    def permute(value: jax.Array) -> jax.Array:
        left, right = value >> half, value & low_bits
        for round_key in round_keys.T:
            mixed = (right ^ round_key) * jnp.uint32(0x9E3779B1)
            mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
            left, right = right, left ^ (mixed >> (32 - half))
        return (left << half) | right

    value = jax.lax.while_loop(
        lambda value: (value >= count).any(),
        lambda value: jnp.where(value >= count, permute(value), value),
        permute(index.astype(jnp.uint32)),
    )
    return value.astype(jnp.int32)


def weighted(key: jax.Array, epoch: jax.Array, place: jax.Array, mix: Mix) -> jax.Array:
    """The prompt at each `place` of each `epoch`, whose places are dealt out to the sources.

    A source fills its places from endless shuffles of its own, so it repeats no prompt more than it must.
    """
    sizes, draws = jnp.array(mix.sizes), jnp.array(mix.draws)
    source = jnp.searchsorted(np.cumsum(mix.draws)[:-1], place, side="right", method="compare_all")
    first_place, first_prompt = ((jnp.cumsum(each) - each)[source] for each in (draws, sizes))
    passes, index = jnp.divmod(epoch * draws[source] + place - first_place, sizes[source])
    within = shuffled(jax.random.fold_in(key, 0), passes * len(mix.sizes) + source, index, sizes[source])
    return jnp.where(place < sum(mix.sizes), first_prompt + within, place)  # proposed tasks keep their places


def offer(cursor: Cursor, pool: Pool, spec: Spec, limit: jax.Array, mix: Mix | None = None) -> Offer:
    """The next distinct prompts that are not in the pool."""
    count, size = spec.num_prompts, spec.candidates
    # The window may span two epochs, and so repeat prompts. At twice the size, its longer part has enough.
    distance = jnp.arange(2 * min(size + spec.rows + spec.needs.tasks, count))
    epochs, index = jnp.divmod(cursor.offset + distance, count)
    key = jax.random.wrap_key_data(cursor.key)
    ids = shuffled(key, cursor.epoch + epochs, index, count)
    if mix and mix.draws != mix.sizes:
        ids = weighted(key, cursor.epoch + epochs, ids, mix)
    first_seen = jnp.full(count, len(distance)).at[ids].min(distance)
    eligible = (first_seen[ids] == distance) & pool.takeable(count)[ids]
    (kept,) = jnp.nonzero(eligible, size=size, fill_value=0)
    candidates = Candidates(
        prompt_id=ids[kept],
        allowed=jnp.arange(size) < eligible.sum(),
        priority=jnp.zeros(size, jnp.float32),
        wanted=jnp.full(size, spec.group_size, jnp.int32),
        limit=limit.astype(jnp.int32),
        stratum=jnp.zeros(size, jnp.int32),
        turns=jnp.zeros(spec.launch, jnp.int32),
    )
    return Offer(candidates, kept)


def admit(
    cursor: Cursor, pool: Pool, spec: Spec, offered: Offer, blank: Pool
) -> tuple[Cursor, Pool, Metrics]:
    """Moves the best allowed of `pool.candidates` into free rows.

    The data cursor moves just past the last admitted prompt, so later candidates are offered again.
    """
    chosen, eligible = pool.candidates, offered.candidates.allowed
    assert chosen is not None
    is_free = pool.takeable(spec.num_prompts)[chosen.prompt_id]  # a selector may just have recalled it
    allowed = chosen.allowed & eligible & is_free & (chosen.wanted > 0)
    recalled = pool.admitted.sum()
    limit = jnp.clip(chosen.limit, 0, offered.candidates.limit - recalled)
    count = jnp.minimum(limit, allowed.sum())
    ranks = min(spec.launch, spec.candidates)
    priority = jnp.where(allowed, jnp.nan_to_num(chosen.priority), -jnp.inf)
    # With one stratum both ways agree, and ties go to the earlier in the data. The first is just faster.
    has_one_stratum = chosen.stratum is offered.candidates.stratum
    best = jax.lax.top_k(priority, ranks)[1] if has_one_stratum else _in_turns(chosen, priority, ranks)

    free = pool.group_status == GroupStatus.EMPTY
    rank = jnp.cumsum(free) - 1
    candidate = best.at[rank].get(mode="clip")
    newcomers = blank.replace(
        prompt_id=chosen.prompt_id[candidate],
        group_status=jnp.full_like(blank.group_status, GroupStatus.RUNNING),
        wanted=chosen.wanted[candidate],
        serial=cursor.admitted + recalled + rank,
        admitted=jnp.ones_like(free),
    )
    serial = cursor.admitted + jnp.cumsum(pool.admitted) - 1
    pool = pool.replace(serial=jnp.where(pool.admitted, serial, pool.serial))
    pool = start_members(overwrite_rows(pool, free & (rank < count), newcomers))
    pool = set_prompts(pool, pool.admitted, pool.prompt_id)

    # If the allowed candidates ran out, every one of the others has had its turn.
    furthest = jnp.where(jnp.arange(ranks) < count, best, -1).max()
    drawn = eligible & ((count < limit) | (jnp.arange(spec.candidates) <= furthest))
    passed = jnp.where(drawn, offered.distance + 1, 0).max()
    epochs, offset = jnp.divmod(cursor.offset + passed, spec.num_prompts)
    cursor = cursor.replace(
        epoch=cursor.epoch + epochs, offset=offset, admitted=cursor.admitted + recalled + count
    )
    metrics: Metrics = {
        "prompts/drawn": drawn.sum() + recalled,
        "prompts/skipped": drawn.sum() - count,
        "groups/admitted": count + recalled,
    }
    return cursor, pool, metrics


def _in_turns(candidates: Candidates, priority: jax.Array, count: int) -> jax.Array:
    """[count] The candidates to admit, in order, each the best of the stratum whose turn it is."""

    def take(left: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        within = jnp.where(candidates.stratum == turn, left, -jnp.inf)
        best = jnp.where(within.max() > -jnp.inf, within, left).argmax()
        return left.at[best].set(-jnp.inf), best

    return jax.lax.scan(take, priority, candidates.turns[:count])[1]
