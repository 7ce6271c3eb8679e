"""The KV of paused rollouts, in a checkpoint or in the host's memory. Both hold live pages only.

The item `kv` has the sequences, and `kv_0`, `kv_1` and so on have the blocks of each layer. A layer is an
item of its own so that the devices need room for only one at a time.
"""

import functools
from typing import Any

import jax
import numpy as np

from gfcr_jax.checkpoint import _arrays, _format_1
from gfcr_jax.checkpoint._arrays import HostCopy
from gfcr_jax.checkpoint._checkpoints import Checkpoint
from gfcr_jax.core import Pool, PromptTable, Status
from gfcr_jax.engine import BLOCK_AXES, DecodeCore, DecodeState, StoredSequences, from_blocks, to_blocks
from gfcr_jax.models import place


def kv_items(core: DecodeCore, kv: DecodeState) -> dict[str, Any]:
    """What `Checkpoints.save` takes."""
    sequences, layers = to_blocks(core, kv)
    placed = jax.tree.map(functools.partial(place, sharding=core.layout.sharding()), sequences)
    return {"kv": placed} | {f"kv_{index}": layer for index, layer in enumerate(layers)}


def compile_saving(core: DecodeCore, kv: DecodeState) -> None:
    """Compiles what saving needs, so that a run which is told to stop does not wait for that."""
    layers = to_blocks(core, kv)[1]
    layers[0]()
    if kv.recurrent:
        layers[-1]()


def restore_kv(
    checkpoint: Checkpoint,
    fresh: DecodeState,
    core: DecodeCore,
    pool: Pool,
    prompts: PromptTable,
    rows: np.ndarray | None,
) -> tuple[DecodeState, list[str]]:
    """The KV of the restored `pool`, and a phrase for what was discarded. `rows` is from `rows_now`."""
    layout, is_first = core.layout, checkpoint.manifest.format_version == 1
    item, path = ("kv", "slots.cache.keys.0") if is_first else ("kv_0", "keys")
    if checkpoint.manifest.layout[item][path][0] != str(np.dtype(core.dtype)):
        return fresh, ["the KV of paused rollouts, whose dtype has changed (a prefill rebuilds it)"]
    if is_first:
        sequences, layers = _format_1.slots_as_blocks(checkpoint, core, pool, prompts, rows)
    else:
        sequences = StoredSequences(**jax.device_get(checkpoint.read("kv", layout)))
        layers = (
            checkpoint.read(f"kv_{index}", layout, axes=BLOCK_AXES) for index in range(core.config.num_layers)
        )
    groups, members = _arrays.on_host(layout, (pool.running, pool.status))
    running = (groups[:, None] & (members == Status.RUNNING)).ravel()
    kv = from_blocks(core, fresh, sequences, layers, running)
    if lost := int((running & (np.array(kv.computed) < sequences.computed)).sum()):
        return kv, [f"the KV of {lost} paused rollout(s), for which there is no room (a prefill rebuilds it)"]
    return kv, []


class KvCopy:
    """Like `HostCopy`, of the live pages alone."""

    def __init__(self, core: DecodeCore, kv: DecodeState):
        self._core = core
        self._sequences, layers = to_blocks(core, kv)
        self._layers = [HostCopy(layer()) for layer in layers]

    def put_back(self, kv: DecodeState) -> DecodeState:
        """Returns the copied state, in the memory of `kv`, which is a later one."""
        layers = (layer.arrays() for layer in self._layers)
        return from_blocks(self._core, kv, self._sequences, layers, self._sequences.computed > 0)
