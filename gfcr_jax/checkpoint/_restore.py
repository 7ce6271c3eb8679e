"""Divides the state into a checkpoint's items, and fits a checkpoint to a run whose config may have changed.

Each function takes over `fresh`, the run's own first state, and keeps whatever the checkpoint cannot give.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.checkpoint import _arrays
from gfcr_jax.checkpoint._arrays import Flat, flatten, layout_of, with_arrays
from gfcr_jax.checkpoint._checkpoints import Checkpoint
from gfcr_jax.checkpoint._format_1 import rows_now
from gfcr_jax.checkpoint._kv import kv_items, restore_kv
from gfcr_jax.checkpoint._manifest import Shapes
from gfcr_jax.core import GroupStatus, PromptTable, Spec, Tasks
from gfcr_jax.engine import DecodeCore
from gfcr_jax.errors import require
from gfcr_jax.models import ONE_DEVICE
from gfcr_jax.step import Params, Rollouts, State


def items_of(state: State, core: DecodeCore, *, with_kv: bool = True) -> dict[str, Any]:
    """What `Checkpoints.save` takes."""
    return _trees(state) | (kv_items(core, state.kv) if with_kv and state.kv is not None else {})


def restore(
    checkpoint: Checkpoint, fresh: State, spec: Spec, core: DecodeCore, prompts: PromptTable
) -> tuple[State, list[str]]:
    """The state, and a phrase for each part that no longer fits."""
    trees, rows = _trees(fresh), rows_now(checkpoint, spec, core.layout)
    params = restore_params(checkpoint, fresh.params)
    opt_state, discarded = _optimizer(_Item(checkpoint, "optimizer", fresh.opt_state))
    item = _Item(checkpoint, "rollouts", fresh.rollouts, rows)
    rollouts, kept_pool, lost = _rollouts(item, spec.data_prompts)
    discarded += lost
    kv = fresh.kv
    if kept_pool and kv is not None and "kv" in checkpoint.manifest.layout:
        kv, lost = restore_kv(checkpoint, kv, core, rollouts.pool, prompts, rows)
        discarded += lost
    counters = _Item(checkpoint, "counters", trees["counters"]).restored()
    extras, lost = _extras(_Item(checkpoint, "extras", fresh.extras))
    state = State(params=params, opt_state=opt_state, rollouts=rollouts, kv=kv, extras=extras, **counters)
    return state, discarded + lost


def restore_params(checkpoint: Checkpoint, fresh: Params) -> Params:
    item = _Item(checkpoint, "params", fresh)
    require(
        item.fits(),
        f"The weights in {checkpoint.path} are not the size of this model's. Put the model and its LoRA "
        "settings back, or use a new workdir.",
    )
    return item.restored()


def restore_stores(
    checkpoint: Checkpoint, fresh: Rollouts, spec: Spec
) -> tuple[dict[str, Any], Tasks | None]:
    """The state of each transform, which must all be as they were, and the tasks that they proposed."""
    item = _Item(checkpoint, "rollouts", fresh, rows_now(checkpoint, spec, ONE_DEVICE))
    require(
        item.fits("transforms"),
        f"The checkpoint {checkpoint.path} does not fit this config: the pipeline, or a size under batch or "
        "sampling, has changed. Give the config and flags that it ran with.",
    )
    rollouts = item.restored(_under(item.layout, "transforms") | _under(item.layout, "pool.tasks"))
    return rollouts.transforms, rollouts.pool.tasks


def _trees(state: State) -> dict[str, Any]:
    return {
        "params": state.params,
        "optimizer": state.opt_state,
        "rollouts": state.rollouts,
        "counters": {"key": state.key, "step": state.step, "version": state.version},
        **({"extras": state.extras} if jax.tree.leaves(state.extras) else {}),
    }


@dataclasses.dataclass
class _Item:
    """One item, as the checkpoint has it and as the run wants it."""

    checkpoint: Checkpoint
    name: str
    tree: Any
    rows: np.ndarray | None = None
    """The row for each stored one, if the pool has gained some. Arrays with a row axis then still fit."""

    def __post_init__(self) -> None:
        self.arrays = flatten(self.tree)
        self.layout, self._written = (
            layout_of(self.arrays),
            self.checkpoint.manifest.layout.get(self.name, {}),
        )
        self._grown = {path for path in self.layout.keys() & self._written.keys() if self._gained_rows(path)}
        self.stored = self._written | {path: self.layout[path] for path in self._grown}

    def fits(self, prefix: str = "") -> bool:
        return _under(self.layout, prefix) == _under(self.stored, prefix)

    def restored(self, paths: Iterable[str] | None = None, others: Flat | None = None) -> Any:
        """The tree with the stored arrays at `paths`, by default all, and with `others` at theirs."""
        wanted, paths = {}, list(self.arrays if paths is None else paths)
        others = (others or {}) | self._with_new_rows([path for path in paths if path in self._grown])
        for path in (path for path in paths if path not in self._grown):
            leaf = self.arrays[path]
            wanted[path] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
            leaf.delete()  # or the device would hold it twice
        return with_arrays(self.tree, _arrays.read(self.checkpoint.path / self.name, wanted) | others)

    def on_host(self, path: str, like: str) -> np.ndarray:
        """A stored array, whatever its shape. The run's array at `like` is whole on every device."""
        return np.asarray(self._as_written([path], like)[path])

    def placed(self, path: str, values: np.ndarray) -> jax.Array:
        leaf = self.arrays[path]
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, values.astype(leaf.dtype).__getitem__)

    def _as_written(self, paths: list[str], like: str) -> Flat:
        sharding = self.arrays[like].sharding
        wanted = {
            path: jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype), sharding=sharding)
            for path, (dtype, shape) in self._written.items()
            if path in paths
        }
        return _arrays.read(self.checkpoint.path / self.name, wanted)

    def _gained_rows(self, path: str) -> bool:
        """An axis is one of rows only if it has changed exactly as the pool's did. No other may change."""
        (dtype, before), (dtype_now, now) = self._written[path], self.layout[path]
        if self.rows is None or dtype != dtype_now or len(before) != len(now):
            return False
        changes = {sizes for sizes in zip(before, now, strict=True) if sizes[0] != sizes[1]}
        return changes == {(len(self.rows), len(self.arrays["pool.serial"]))}

    def _with_new_rows(self, paths: list[str]) -> Flat:
        """The run's blank arrays, with the stored rows in their places."""
        if not paths:
            return {}

        def filled(blank: jax.Array, old: jax.Array) -> jax.Array:
            sizes = zip(old.shape, blank.shape, strict=True)
            places: list[Any] = [np.arange(now) if before == now else self.rows for before, now in sizes]
            return blank.at[np.ix_(*places)].set(old)

        blanks = {path: self.arrays[path] for path in paths}
        shardings = {path: blank.sharding for path, blank in blanks.items()}
        fill_all = jax.jit(functools.partial(jax.tree.map, filled), out_shardings=shardings)
        return fill_all(blanks, self._as_written(paths, like="pool.next_id"))


def _optimizer(item: _Item) -> tuple[Any, list[str]]:
    def is_setting(path: str) -> bool:
        """`optax.inject_hyperparams` keeps its arguments in the state. They come from the config."""
        return "hyperparams" in path.split(".")

    def learned(layout: Shapes) -> Shapes:
        counts = [path for path, (_, shape) in layout.items() if path.endswith(".count") and not shape]
        return {path: form for path, form in layout.items() if path not in counts and not is_setting(path)}

    if learned(item.layout) != learned(item.stored):
        return item.tree, ["the optimiser's state, since its algorithm has changed (warm-up starts again)"]
    paths, warm_up = [path for path in item.layout if not is_setting(path)], list(item.layout)[-1]
    # A schedule in place of a fixed value brings a count of its own. It goes on from the warm-up's, the last,
    # or inside `optax.MultiSteps` from that one's.
    counts = {}
    for path in sorted(set(paths) - item.stored.keys()):
        accumulated = path.rpartition(".inner_opt_state.")[0] + ".gradient_step"
        source = accumulated if accumulated in item.stored else warm_up
        counts[path] = item.placed(path, item.on_host(source, like=source))
    return item.restored([path for path in paths if path not in counts], counts), []


def _extras(item: _Item) -> tuple[Any, list[str]]:
    """A part that the checkpoint lacks starts afresh: the reference is then the model before training."""
    paths, discarded = [], []
    for part, words in (("objective", "the objective's state"), ("reference", "the moved reference")):
        if item.fits(part):
            paths += list(_under(item.layout, part))
        elif _under(item.stored, part):
            discarded.append(f"{words}, whose settings have changed")
    return item.restored(paths), discarded


def _rollouts(item: _Item, prompts: int) -> tuple[Rollouts, bool, list[str]]:
    """Also returns whether the pool was kept."""
    paths, others, discarded = list(_under(item.layout, "cursor")), {}, []

    # After the data's prompts come the tasks that transforms propose. They outlast the pool's groups.
    same_places, lost_tasks = item.fits("history"), 0
    if item.fits("pool.tasks"):
        paths += _under(item.layout, "pool.tasks")
    elif "pool.tasks.count" in item.stored:
        lost_tasks = int(item.on_host("pool.tasks.count", like="pool.next_id"))
    if lost_tasks:
        discarded.append(f"{lost_tasks} proposed task(s), since the room for them has changed")

    for path in _under(item.layout, "history"):
        if item.stored.get(path) == item.layout[path] and not lost_tasks:
            paths.append(path)
        elif path in item.stored:
            values = np.array(item.arrays[path])
            values[:prompts] = item.on_host(path, like=path)[:prompts]
            others[path] = item.placed(path, values)

    before, now = (
        {path.split(".")[1] for path in _under(layout, "transforms")} for layout in (item.stored, item.layout)
    )
    for name in sorted(before):
        if not item.fits(f"transforms.{name}"):
            cause = "whose sizes have changed" if name in now else "which has left the pipeline"
            discarded.append(f"the state of {unquote(name)}, {cause}")
        elif lost_tasks and same_places:  # a table by prompt still fits, and new tasks would inherit its rows
            discarded.append(f"the state of {unquote(name)}, which may remember those tasks")
        else:
            paths += _under(item.layout, f"transforms.{name}")

    # An array that the stored pool lacks, such as a new transform's column, keeps its blank value.
    shared = [path for path in _under(item.layout, "pool") if path in item.stored]
    # A rollout that answered a rewritten prompt must not be trained as an answer to the data's.
    has_prompts = _under(item.stored, "pool.own_prompt").keys() <= item.layout.keys()
    kept_pool = same_places and has_prompts and all(item.stored[path] == item.layout[path] for path in shared)
    if kept_pool:
        paths += shared
    else:
        paths.append("pool.next_id")  # an id seeds its rollout, and replay stores hold the old ones
        status = item.on_host("pool.group_status", like="pool.next_id")
        if groups := int((status != GroupStatus.EMPTY).sum()):
            discarded.append(f"{groups} unfinished or waiting group(s), since the pool's sizes have changed")
    return item.restored(dict.fromkeys(paths), others), kept_pool, discarded


def _under(layout: Shapes, prefix: str) -> Shapes:
    return {path: form for path, form in layout.items() if not prefix or f"{path}.".startswith(f"{prefix}.")}
