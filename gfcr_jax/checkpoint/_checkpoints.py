"""A run's checkpoints: finding an intact one, and saving and pruning them in the background."""

# Orbax writes the arrays, but its CheckpointManager is not used. It has no checksums, so it restores a
# damaged file without a word. Its barriers leave every process waiting when one fails to write. It also lets
# a checkpoint's own metadata choose the handler that reads it.

import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import logging
import math
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from etils import epath

from gfcr_jax.checkpoint import _arrays
from gfcr_jax.checkpoint._checksums import checksums, first_fault
from gfcr_jax.checkpoint._manifest import MANIFEST, Damaged, Manifest
from gfcr_jax.cluster.agreement import failing_together, first_message, report_to_first
from gfcr_jax.errors import UserError, require
from gfcr_jax.models import Axes, Layout
from gfcr_jax.storage import bucket_of, files_under, make_durable, move, names_in, remove_folder, writing

_log = logging.getLogger("gfcr_jax")
_STEP = re.compile(r"0|[1-9][0-9]*")
_UNFINISHED = ".unfinished"
_KEPT = ".kept"
# Checkpoints rank by held-out metrics or, if none has any, by training reward. A later key breaks ties, so a
# graded reward that never reaches `correct_at` still decides.
_RANKINGS = (("eval/accuracy", "eval/reward"), ("reward",))
_saves = itertools.count()  # numbers the saves alike in every process

Which = int | Literal["best"] | None
"""A checkpoint's step, the best one, or None for the newest intact one."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose checksums have been verified."""

    path: epath.Path
    manifest: Manifest

    def read(
        self,
        item: str,
        layout: Layout,
        paths: Iterable[str] | None = None,
        *,
        axes: Axes = (),
        spare: int = 0,
    ) -> _arrays.Flat:
        """An item's arrays at `paths`, by default all, in their stored shapes and sharded by `axes`.

        The axis "slots" is padded with `spare` zeros, and then with as many as it takes to divide it.
        """
        stored, wanted, shards = self.manifest.layout[item], {}, layout.ways("slots")
        for path in stored if paths is None else paths:
            dtype, shape = stored[path][0], list(stored[path][1])
            if "slots" in axes:
                shape[axes.index("slots")] = -(-(shape[axes.index("slots")] + spare) // shards) * shards
            sharding = layout.sharding(axes, shape) or jax.sharding.SingleDeviceSharding(jax.devices()[0])
            wanted[path] = jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype), sharding=sharding)
        return _arrays.read(self.path / item, wanted, padded="slots" in axes)


def keep_for(checkpoint: epath.Path, reader: epath.Path) -> None:
    """Stops a checkpoint's own run from removing it, because the run in `reader` needs it."""
    mark = checkpoint.parent / f"{checkpoint.name}{_KEPT}"
    with contextlib.suppress(OSError):  # whoever may not write there cannot remove it either
        readers = mark.read_text().splitlines() if mark.exists() else []
        if str(reader) not in readers:
            mark.write_text("".join(f"{each}\n" for each in [*readers, reader]))


class Checkpoints:
    """The checkpoints in one folder. All processes call each method together, except `steps` and `check`.

    A checkpoint appears atomically. On a disk its folder is renamed into place. A bucket cannot rename, so
    there a checkpoint exists once its manifest, which is written last, does.
    """

    def __init__(self, folder: epath.Path, *, keep: int = 1, keep_best: int = 0):
        self.folder, self._keep, self._keep_best = folder, keep, keep_best
        self._damaged: list[int] = []
        self._saving: concurrent.futures.Future[None] | None = None
        self._abandoned = threading.Event()

    def steps(self) -> list[int]:
        steps = sorted(int(name) for name in names_in(self.folder) if _STEP.fullmatch(name))
        return [
            step for step in steps if not bucket_of(self.folder) or (self._path(step) / MANIFEST).exists()
        ]

    def open(self, which: Which = None, *, item: str | None = None) -> Checkpoint:
        """A checkpoint whose files, or those of one `item`, match their checksums. It changes nothing."""
        steps = self.steps()
        require(steps, f"The run in {self.folder.parent} has no checkpoint yet.")
        require(
            which in (None, "best", *steps),
            f"There is no checkpoint of step {which} in {self.folder}. It has {', '.join(map(str, steps))}.",
        )
        order = steps[::-1] if which is None else self._best_first(steps) if which == "best" else [which]
        require(order, f"No checkpoint in {self.folder} has an accuracy or a reward. Name a step.")
        faults = []
        for step in order:
            manifest = fault = None
            with failing_together():
                try:
                    manifest = self._verified(step, item)
                except Damaged as error:
                    fault = str(error)
                except OSError as error:  # a storage fault may be temporary, so it does not count as damage
                    raise UserError(f"Cannot read {self._path(step)}: {error}. Fix that first.") from None
            if fault := first_message(fault):
                faults.append(f"The checkpoint {self._path(step)} is damaged: {fault}.")
                self._damaged.append(step)
                continue
            if faults and jax.process_index() == 0:
                _log.warning("%s Falling back to step %d.", " ".join(faults), step)
            assert manifest is not None
            return Checkpoint(self._path(step), manifest)
        advice = "Name another step." if which else f"Or remove {self.folder} to train from the start."
        raise UserError(f"{' '.join(faults)} Restore it from a copy. {advice}")

    def tidy(self) -> None:
        """Renames the damaged checkpoints that `open` skipped, and removes unfinished ones."""
        with failing_together(), writing(self.folder):
            if jax.process_index() == 0:
                for step in self._damaged:
                    taken = names_in(self.folder)
                    names = (f"{step}.damaged{count or ''}" for count in itertools.count())
                    target = self.folder / next(name for name in names if name not in taken)
                    move(self._path(step), target)
                    _log.warning("The damaged checkpoint is now %s. Delete it when you like.", target)
                finished = set(map(str, self.steps()))
                for name in set(names_in(self.folder)) - finished:
                    if _STEP.fullmatch(name.removesuffix(_UNFINISHED)):
                        remove_folder(self.folder / name)
        self._damaged = []

    def save(
        self,
        step: int,
        items: Mapping[str, Any],
        notes: dict[str, Any],
        beforehand: Callable[[], None] = lambda: None,
    ) -> None:
        """Starts a save. When this returns the arrays are on the host, so the step may donate them.

        Args:
            step: Later than any saved.
            items: Trees of arrays, by name. In place of a tree, a function may make one, which is deleted
                from the devices before the next is made.
            notes: Other state, to store as JSON. The caller must not change it afterwards.
            beforehand: Runs on the first process's saving thread, before the checkpoint appears.
        """
        self.wait()
        layout, writes = {}, []
        for name, item in items.items():
            arrays = _arrays.flatten(item() if callable(item) else item)
            layout[name] = _arrays.layout_of(arrays)
            with failing_together(), writing(self.folder):
                writes.append(_arrays.start_writing(self._draft(step) / name, arrays))
            for array in arrays.values() if callable(item) else ():
                array.delete()
        manifest, topic = Manifest(step=step, layout=layout, notes=notes), f"save/{next(_saves)}"
        saving = self._saving = concurrent.futures.Future()

        def finish() -> None:
            try:
                self._finish(manifest, topic, writes, beforehand)
            except BaseException as error:
                saving.set_exception(error)
            else:
                saving.set_result(None)

        # A daemon, so that a save which waits for a dead process cannot keep this one alive.
        threading.Thread(target=finish, name="gfcr-save", daemon=True).start()

    def amend(self, step: int, notes: dict[str, Any]) -> None:
        """Replaces the notes of a saved step."""
        self.wait()
        with failing_together(), writing(self._path(step)):
            if jax.process_index() == 0:
                dataclasses.replace(Manifest.read(self._path(step)), notes=notes).write(self._path(step))
                self._prune()

    def check(self) -> None:
        """Raises the error of a save that has failed in the background. Only the first process gets one."""
        if self._saving is not None and self._saving.done():
            saving, self._saving = self._saving, None
            saving.result()

    def wait(self) -> None:
        """Returns once the save under way is complete, or raises its error."""
        with failing_together():
            if self._saving is not None:
                concurrent.futures.wait([self._saving])
                self.check()

    def close(self) -> None:
        """Abandons any save still under way, because another run may soon take the folder."""
        self._abandoned.set()

    def _path(self, step: int) -> epath.Path:
        return self.folder / str(step)

    def _draft(self, step: int) -> epath.Path:
        return self._path(step) if bucket_of(self.folder) else self.folder / f"{step}{_UNFINISHED}"

    def _verified(self, step: int, item: str | None) -> Manifest:
        """Checks this process's share of the files."""
        path = self._path(step)
        manifest = Manifest.read(path)
        if manifest.step != step:
            raise Damaged(f"it holds step {manifest.step}")
        names = [name for name in manifest.files if item is None or name.startswith(f"{item}/")]
        own = names[jax.process_index() :: jax.process_count()]
        if fault := first_fault(path, {name: manifest.files[name] for name in own}):
            raise Damaged(fault)
        return manifest

    def _finish(
        self, manifest: Manifest, topic: str, writes: list[Callable[[], None]], beforehand: Callable[[], None]
    ) -> None:
        draft, errors, files = self._draft(manifest.step), [], {}
        # TensorStore raises ValueError for a full disk. Whatever it is, the first process must be told.
        for wait in writes:
            try:
                wait()
            except Exception as error:
                errors.append(_arrays.short_cause(error))
        try:
            files = checksums(draft, filter(_arrays.is_written_here, files_under(draft)))
        except Exception as error:
            errors.append(_arrays.short_cause(error))
        reports = [json.loads(each) for each in report_to_first(topic, json.dumps([errors[:1], files]))]
        if jax.process_index() or self._abandoned.is_set():
            return
        errors = [error for each, _ in reports for error in each]
        if not errors:
            try:
                beforehand()
                self._commit(manifest, {name: crc for _, each in reports for name, crc in each.items()})
            except (OSError, ValueError) as error:
                errors.append(_arrays.short_cause(error))
        if errors:
            with contextlib.suppress(OSError):
                remove_folder(draft)  # frees the space on a full disk
            kept = f"The checkpoint of step {steps[-1]} is kept. " if (steps := self.steps()) else ""
            raise UserError(
                f"Could not save step {manifest.step} in {self.folder}: {errors[0]}. {kept}Free some space "
                "or fix the storage, then run the same command again."
            )
        with writing(self.folder):
            self._prune()

    def _commit(self, manifest: Manifest, files: dict[str, str]) -> None:
        draft, path = self._draft(manifest.step), self._path(manifest.step)
        for item in manifest.layout:
            _arrays.finish_writing(draft / item)
        rest = [name for name in files_under(draft) if name not in files]
        for name in rest:  # TensorStore has flushed the shards already
            make_durable(draft / name)
        dataclasses.replace(manifest, files=files | checksums(draft, rest)).write(draft)
        if draft != path:
            move(draft, path)

    def _prune(self) -> None:
        steps = self.steps()
        best = self._best_first(steps)[: self._keep_best] if self._keep_best else []
        names = names_in(self.folder)
        for step in set(steps[: -self._keep]) - set(best):
            if f"{step}{_KEPT}" in names:
                continue
            # Mark it unfinished first, so that a kill during removal leaves nothing that looks damaged.
            if bucket_of(self.folder):
                (self._path(step) / MANIFEST).unlink(missing_ok=True)  # the request may be sent twice
            else:
                move(self._path(step), self._draft(step))
            try:
                remove_folder(self._draft(step))
            except OSError as error:  # a bucket deletes in batches, of which a part can fail in an outage
                _log.warning("Cannot remove %s: %s. The next start tries again.", self._draft(step), error)

    def _best_first(self, steps: list[int]) -> list[int]:
        """The scored steps, sorted by the first of `_RANKINGS` that applies. Later steps win ties."""
        lines = {}
        for step in steps:
            with contextlib.suppress(Damaged):
                lines[step] = Manifest.read(self._path(step)).notes["metrics"]
        for keys in _RANKINGS:
            figures = {step: [_figure(line, key) for key in keys] for step, line in lines.items()}
            if ranked := [step for step in figures if max(figures[step]) > -math.inf]:
                return sorted(ranked, key=lambda step: (figures[step], step), reverse=True)
        return []


def _figure(line: dict[str, float], key: str) -> float:
    """A metric to rank by. It is missing or NaN when nothing was scored, and then ranks last."""
    return line[key] if math.isfinite(line.get(key, math.nan)) else -math.inf
