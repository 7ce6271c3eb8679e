"""Reads what format 1 stored differently: KV in a cache of slots, and APRIL's pool with fewer rows."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.checkpoint import _arrays
from gfcr_jax.checkpoint._arrays import Flat
from gfcr_jax.checkpoint._checkpoints import Checkpoint
from gfcr_jax.core import GroupStatus, Pool, PromptTable, Spec, Status
from gfcr_jax.engine import BLOCK_AXES, NO_PAGE, DecodeCore, StoredSequences
from gfcr_jax.models import Layout


def rows_now(checkpoint: Checkpoint, spec: Spec, layout: Layout) -> np.ndarray | None:
    """The row for each stored one, if the pool has gained rows and could launch as much before."""
    if checkpoint.manifest.format_version != 1:
        return None
    (count,) = checkpoint.manifest.layout["rollouts"]["pool.serial"][1]
    if not spec.launch + spec.needs.probes <= count < spec.rows:
        return None
    is_probe = np.arange(count) >= count - spec.needs.probes
    # Only probes have serials below 0. So this notices a pipeline that had another number of them.
    pool = jax.device_get(checkpoint.read("rollouts", layout, ["pool.group_status", "pool.serial"]))
    if ((pool["pool.serial"] < 0) != is_probe)[pool["pool.group_status"] != GroupStatus.EMPTY].any():
        return None
    return np.arange(count) + is_probe * (spec.rows - count)


def slots_as_blocks(
    checkpoint: Checkpoint, core: DecodeCore, pool: Pool, prompts: PromptTable, rows: np.ndarray | None
) -> tuple[StoredSequences, Iterator[Flat]]:
    """The stored KV for the restored `pool`. Each rollout gets what the slot cache would have given it.

    Each slot has a run of blocks, and after them comes the prefix, which is the latest prompt.
    """
    stored, layout = checkpoint.manifest.layout["kv"], core.layout
    blocks, slots, _, block_size, _ = stored["slots.cache.keys.0"][1]
    old = jax.device_get(checkpoint.read("kv", layout, [path for path in stored if ".cache." not in path]))
    described = _rollouts(pool, prompts, core.sizes.max_length)
    tokens, prompt_length, length, serial, exists, signature, version = _arrays.on_host(layout, described)

    def offer(source: int, known: np.ndarray, count: Any, owner: int, made_by: int) -> None:
        """Gives a group's members what they have in common with a source, if they have less."""
        (group,) = np.nonzero(exists & (serial == owner) & (owner != -1))
        width = min(len(known), tokens.shape[1])
        common = np.cumprod(tokens[group, :width] == known[:width], axis=1).sum(axis=1)
        common = np.minimum(common, np.minimum(count, length - 1)[group])
        better = common > computed[group]
        computed[group[better]], sources[group[better]], versions[group[better]] = (
            common[better],
            source,
            made_by,
        )

    computed, sources, versions = np.zeros((3, len(serial)), np.int32)
    reuses, in_prefix = "held.tokens" in old, old["prefix.length"] - 1
    in_prefix = in_prefix if reuses else np.minimum(in_prefix, prompt_length - 1)
    offer(slots, old["prefix.tokens"], in_prefix, old["prefix_serial"], old["prefix_version"])
    position = old["slots.position"]
    for slot in range(slots if reuses else 0):
        offer(
            slot,
            old["held.tokens"][slot],
            position[slot],
            old["held.serial"][slot],
            old["held.version"][slot],
        )

    # An active slot records no tokens, only a signature of its rollout, which an edit since then has changed.
    sequence = (old["row"] if rows is None else rows[old["row"]]) * core.sizes.members + old["member"]
    intact = (old["signature"] == signature[sequence]) & (position == length[sequence] - 1)
    (active,) = np.nonzero(old["slots.active"] & exists[sequence] & intact)
    own = sequence[active]
    computed[own], sources[own], versions[own] = position[active], active, version[own]

    reached = np.arange(blocks) * block_size < computed[:, None]
    sequences = StoredSequences(
        table=np.where(reached, sources[:, None] * blocks + np.arange(blocks), NO_PAGE),
        computed=computed,
        version=versions,
        tokens=tokens,
        serial=serial,
        shard=np.zeros_like(serial),
        shards=1,
        block_size=block_size,
    )
    return sequences, (_layer(checkpoint, layout, index, slots) for index in range(core.config.num_layers))


@functools.partial(jax.jit, static_argnums=2)
def _rollouts(pool: Pool, table: PromptTable, max_length: int) -> tuple[jax.Array, ...]:
    """Each of the Q places' `[Q, L]` tokens, and then `[Q]` each: the length of its prompt and of the whole,
    its group's serial, whether it holds a rollout of a running group, its signature, and its KV's version."""
    rows, members, width = pool.tokens.shape
    prompts, row = pool.prompts(table.replace(tasks=pool.tasks)), jnp.arange(rows)[:, None, None]
    position, prompt_length = jnp.arange(max_length), prompts.lengths(row)
    response = jnp.take_along_axis(pool.tokens, position - prompt_length, axis=2, mode="clip")
    tokens = jnp.where(position < prompt_length, prompts.token_at(row, position), response)
    multipliers = jax.random.bits(jax.random.key(0), (width,), jnp.uint32) | 1
    hashed = jnp.where(pool.token_mask, (pool.tokens.astype(jnp.uint32) + 1) * multipliers, 0)
    columns = (
        prompt_length[:, 0],
        prompt_length[:, 0] + pool.length,
        jnp.where(pool.running, pool.serial, -1)[:, None],
        pool.running[:, None] & (pool.status != Status.EMPTY),
        pool.id + hashed.sum(axis=2),
        pool.kv_version,
    )
    return tokens.reshape(-1, max_length), *(jnp.broadcast_to(x, (rows, members)).ravel() for x in columns)


def _layer(checkpoint: Checkpoint, layout: Layout, index: int, slots: int) -> Flat:
    """The caches are `[blocks, slots or 1, KV heads, block size, head size]`."""
    layer = {}
    for name in ("keys", "values"):
        of_slots, of_prefix = (f"{part}.cache.{name}.{index}" for part in ("slots", "prefix"))
        cache = checkpoint.read("kv", layout, [of_slots], axes=(None, "slots", "heads"), spare=1)[of_slots]
        prefix = checkpoint.read("kv", layout, [of_prefix], axes=(None, None, "heads"))[of_prefix]
        layer[name] = _joined(cache, prefix, slots, layout)
    return layer


@functools.partial(jax.jit, static_argnums=(2, 3))
def _joined(cache: jax.Array, prefix: jax.Array, slots: int, layout: Layout) -> jax.Array:
    """The blocks of a cache that has a spare slot for the prefix."""
    cache = jnp.where((jnp.arange(cache.shape[1]) == slots)[:, None, None, None], prefix, cache)
    by_slot = cache.transpose(1, 0, 3, 2, 4)
    return layout.constrain(by_slot.reshape(-1, *by_slot.shape[2:]), *BLOCK_AXES)
