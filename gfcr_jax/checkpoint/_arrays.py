"""Moves trees of sharded arrays to and from Orbax's files, and the host's memory.

On disk a tree is a flat dict from dotted paths to arrays, so the format does not depend on our classes.
"""

import asyncio
import concurrent.futures
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from gfcr_jax.checkpoint._manifest import Shapes
from gfcr_jax.errors import UserError
from gfcr_jax.models import Layout
from gfcr_jax.storage import make_folder

Flat = dict[str, jax.Array]
# TensorStore has its own client for buckets, which would give up after about a quarter of an hour.
_RETRIES: dict[str, Any] = {"max_retries": 10**6}


def dotted(*keys: object) -> str:
    return ".".join(str(key).replace("%", "%25").replace("/", "%2F").replace(".", "%2E") for key in keys)


def flatten(tree: Any) -> Flat:
    # Orbax refuses empty arrays, so they are left out.
    return {_name(path): _plain(leaf) for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}


def with_arrays(tree: Any, arrays: Mapping[str, jax.Array]) -> Any:
    """A copy of `tree` in which `arrays` replace the leaves that have their dotted paths."""

    def choose(path: Any, leaf: jax.Array) -> jax.Array:
        new = arrays.get(_name(path))
        if new is None:
            return leaf
        return jax.random.wrap_key_data(new, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else new

    return jax.tree.map_with_path(choose, tree)


def layout_of(flat: Flat) -> Shapes:
    return {path: [str(leaf.dtype), list(leaf.shape)] for path, leaf in flat.items()}


def start_writing(folder: epath.Path, flat: Flat) -> Callable[[], None]:
    """Returns once this process's shards are on the host, with a function that waits for their files."""
    make_folder(folder)
    logging.getLogger("absl").addFilter(_is_not_a_failed_write)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # a notebook's thread has an event loop already
        writes = thread.submit(asyncio.run, _handler().async_save(folder, args=ocp.args.PyTreeSave(flat)))

    def wait() -> None:
        try:
            for write in writes.result() or ():
                write.result()
        finally:
            logging.getLogger("absl").removeFilter(_is_not_a_failed_write)

    return wait


def finish_writing(folder: epath.Path) -> None:
    """Merges the indexes of all processes' files. One process calls it, after all have written."""
    _handler().finalize(folder)


def is_written_here(name: str) -> bool:
    """Whether a file holds this process's shards. `name` is relative to the checkpoint."""
    return name.split("/")[1:2] == [f"ocdbt.process_{jax.process_index()}"]


def read(folder: epath.Path, wanted: Mapping[str, jax.ShapeDtypeStruct], *, padded: bool = False) -> Flat:
    """Some of a tree's arrays, each with the sharding asked for. If `padded`, zeros fill a larger shape."""
    if not wanted:
        return {}
    places = {
        path: ocp.ArrayRestoreArgs(
            restore_type=jax.Array, sharding=like.sharding, global_shape=like.shape, strict=not padded
        )
        for path, like in wanted.items()
    }
    args = ocp.args.PyTreeRestore(dict(wanted), restore_args=places, partial_restore=True)
    try:
        return _handler().restore(folder, args=args)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read the arrays in {folder}: {short_cause(error)}.") from error


def on_host(layout: Layout, tree: Any) -> Any:
    """The whole of each array, in every process."""
    return jax.device_get(tree if layout.mesh is None else jax.jit(layout.constrain)(tree))


def short_cause(error: Exception) -> str:
    """An error's cause, without the pages of context that TensorStore adds."""
    if code := re.search(r"os_error_code='?(\d+)", str(error)):
        return os.strerror(int(code[1]))
    cause = getattr(error, "strerror", None) or str(error).partition(" [source locations")[0]
    return cause[:300].rstrip(". ")


class HostCopy:
    """A host copy of this process's shards of a tree. It stays valid after the tree is donated."""

    def __init__(self, tree: Any):
        self._arrays = {}
        for path, leaf in flatten(tree).items():
            distinct = {str(shard.index): shard.data for shard in leaf.addressable_shards}
            # A view would stop the step from reusing the donated buffer.
            shards = {index: np.array(data, copy=True) for index, data in distinct.items()}
            self._arrays[path] = leaf.shape, leaf.sharding, shards

    def put_back(self, tree: Any) -> Any:
        """Returns the copied tree. `tree`, a later version with the same shapes, is deleted to make room."""
        for leaf in flatten(tree).values():
            leaf.delete()
        return with_arrays(tree, self.arrays())

    def arrays(self) -> Flat:
        """The copied arrays, back on their devices."""
        return {path: _assemble(*parts) for path, parts in self._arrays.items()}


def _assemble(shape: tuple[int, ...], sharding: Any, shards: dict[str, np.ndarray]) -> jax.Array:
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[str(index)])


class _PatientArrays(ocp.type_handlers.ArrayHandler):
    """Waits out a bucket's outage. Orbax has no setting for that."""

    async def serialize(self, values: Any, infos: Sequence[Any], args: Any = None) -> Any:
        return await super().serialize(values, _with_retries(infos), args)

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Any:
        return await super().deserialize(_with_retries(infos), args)


def _with_retries(infos: Sequence[Any]) -> Sequence[Any]:
    # A tree's arrays share one context, so that their writes are gathered into few files.
    context = tensorstore.Context({"gcs_request_retries": _RETRIES}, parent=infos[0].ts_context)
    for info in infos:
        info.ts_context = context
    return infos


def _handler() -> ocp.PyTreeCheckpointHandler:
    # Orbax's sharding and shard-size files are off, so that no process waits for them and any mesh can read.
    arrays = _PatientArrays(enable_write_sharding_file=False, array_metadata_store=None)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


def _is_not_a_failed_write(record: logging.LogRecord) -> bool:
    """Filters out Orbax's long traceback for a failed write, which the caller reports in one line."""
    return "_SignalingThread.run() raised" not in str(record.msg)


def _name(path: Any) -> str:
    return dotted(*(jax.tree_util.keystr((key,), simple=True) for key in path))


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
