"""A run's folder: `run.json` and `config.json`, which say what the run is, its logs, and the checkpoints."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from gfcr_jax.checkpoint._checkpoints import Checkpoints
from gfcr_jax.checkpoint._folder_lock import FolderLock
from gfcr_jax.checkpoint._manifest import FORMAT_VERSION, require_readable
from gfcr_jax.checkpoint._model_traits import Traits, changes
from gfcr_jax.checkpoint._profile import PROFILE
from gfcr_jax.checkpoint._step_log import StepLog
from gfcr_jax.cluster.agreement import any_process, failing_together
from gfcr_jax.errors import UserError, require
from gfcr_jax.reporting import CONFIG, read_config_record
from gfcr_jax.step import Lora
from gfcr_jax.storage import locate, make_folder, move, names_in, write_whole, writing

_log = logging.getLogger("gfcr_jax")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Identity:
    """What must stay the same for a run to be the same run."""

    model: str
    model_fingerprint: str
    model_traits: Traits
    data_fingerprint: str
    lora: Lora | None
    seed: int
    began: datetime.datetime | None = None
    """The date and time that its chat template writes."""
    chat_template_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The template's other arguments, so that the run can be served as it was trained."""
    left_out: list[int] = dataclasses.field(default_factory=list)
    """The training prompts that are skipped, because they were in an evaluation set when the run began."""
    checkpoints: dict[str, str] = dataclasses.field(default_factory=dict)
    """Those of other runs that it reads: as "model" the one that it started from, and any teacher's. `model`
    is then the Hugging Face model at the start of that line of runs, which has the tokenizer."""
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    """What the config named for each of those, and for the chain's other models."""
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of the chain's other models."""


class RunFolder:
    """A local, mounted or `gs://` folder. Every process reads it; only the first writes these files."""

    def __init__(self, workdir: str | os.PathLike[str]):
        self.path = locate(workdir)
        self.checkpoints, self.profile = self.path / "checkpoints", self.path / PROFILE
        self.logs = [StepLog(self.path / f"{name}.jsonl") for name in ("metrics", "rollouts", "evaluations")]
        self.metrics, self.rollouts, self.evaluations = self.logs
        self._identity, self._config = self.path / "run.json", self.path / CONFIG
        self._lock: FolderLock | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Creates and locks the folder, unless a run would overwrite another program's files there."""
        with contextlib.ExitStack() as cleanup:
            with failing_together():
                try:
                    ours = *(log.path for log in self.logs), self.profile, self.checkpoints, self._config
                    taken = [path.name for path in ours if path.exists()]
                    require(
                        self._identity.exists() or not taken,
                        f"{self.path} has files that are not from a gfcr run, and that a run would "
                        f"overwrite: {', '.join(taken)}. Move them, or use a new workdir.",
                    )
                    make_folder(self.path)
                    if jax.process_index() == 0:
                        self._lock = cleanup.enter_context(contextlib.closing(FolderLock(self.path)))
                except OSError as error:
                    raise UserError(
                        f"Cannot use {self.path} as the workdir: {error.strerror or error}. Choose another."
                    ) from None
            self._check_shared()
            yield

    def begin(self, identity: Identity) -> None:
        """Claims the folder and writes `run.json`. Call it after every check that could refuse the run."""
        if self._lock:
            self._lock.claim()
            stored = {"format_version": FORMAT_VERSION} | dataclasses.asdict(identity)
            stored["workdir"] = str(self.path)
            with writing(self._identity):
                write_whole(self._identity, json.dumps(stored, indent=2, default=str) + "\n")

    def read_config(self) -> dict[str, Any] | None:
        return read_config_record(self.path)

    def write_config(self, record: dict[str, Any]) -> None:
        if not self._lock:
            return
        if self._config.exists() and self.read_config() is None:
            (moved,) = self._set_aside([self._config])
            _log.warning("%s is not what this run wrote there. It is now %s.", self._config, moved)
        with writing(self._config):
            write_whole(self._config, json.dumps(record, indent=2) + "\n")

    def set_logs_aside(self) -> None:
        """Renames the logs of a run that has no checkpoint and starts again. They may be its only record."""
        logs = [log.path for log in self.logs]
        if not (self._lock and any(path.exists() and path.stat().length for path in logs)):
            return
        steps = max((row["step"] for row in self.metrics), default=0)
        moved = self._set_aside([path for path in (*logs, self._config, self.profile) if path.exists()])
        _log.warning(
            "%s has %d logged step(s) but no checkpoint, so the run starts again. Its files are now %s.",
            *(self.path, steps, ", ".join(moved)),
        )

    def make_room_for_evaluations(self) -> None:
        """A run from before that log existed may have a file of the user's under its name."""
        path = self.evaluations.path
        if self._lock and path.exists() and path.stat().length:
            first = next(iter(self.evaluations), {})
            if not first.keys() >= {"set", "prompt_id", "completion"}:
                (moved,) = self._set_aside([path])
                _log.warning("%s is not what this run wrote there. It is now %s.", path, moved)

    def _set_aside(self, files: list[epath.Path]) -> list[str]:
        """Renames them to NAME.old.EXT, or NAME.old.2.EXT and so on. All get the same number."""
        taken = {name.rpartition(".")[0].partition(".")[2] for name in names_in(self.path)}
        marks = ("old" if number == 1 else f"old.{number}" for number in itertools.count(1))
        mark = next(mark for mark in marks if mark not in taken)
        names = [f"{file.stem}.{mark}{file.suffix}" for file in files]
        for file, name in zip(files, names, strict=True):
            with writing(file):
                move(file, self.path / name)
        return names

    def check_still_held(self) -> None:
        if self._lock:
            self._lock.check()

    def read_identity(self) -> Identity | None:
        if not self._identity.exists():
            return None
        try:
            stored = json.loads(self._identity.read_bytes())
            require_readable(stored.pop("format_version"), self.path)
            lora = stored["lora"] and Lora(**stored["lora"])
            traits = dict(**stored["model_traits"])
            began = stored.get("began") and datetime.datetime.fromisoformat(stored["began"])
            left_out = [int(index) for index in stored.get("left_out", ())]
            read = {"lora": lora, "model_traits": traits, "began": began, "left_out": left_out}
            moved = functools.partial(_as_moved, stored.pop("workdir", str(self.path)), str(self.path))
            read["model"] = moved(stored["model"])
            for name in ("checkpoints", "sources"):
                read[name] = {role: moved(path) for role, path in stored.get(name, {}).items()}
            return Identity(**stored | read)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{self._identity} is damaged ({error!r}). Restore it, or use a new workdir."
            ) from None

    def saved_identity(self) -> Identity | None:
        """The identity of the run that would resume here, or None if there is no checkpoint to resume."""
        with contextlib.suppress(OSError):  # `held` says why the folder cannot be used
            if self._identity.exists() and Checkpoints(self.checkpoints).steps():
                return self.read_identity()
        return None

    def check_same_run(self, identity: Identity) -> None:
        stored = self.read_identity()
        assert stored is not None
        # Checked first, because a changed tokenizer or template also changes the prompts' fingerprint.
        changed = changes(stored.model_traits, identity.model_traits)
        require(
            not changed or stored.model_fingerprint != identity.model_fingerprint,
            f"{identity.model} has changed since the run in {self.path} began: {changed}. Point config.model "
            "to a folder with the earlier files to resume, or use a new workdir.",
        )
        for role, before in stored.fingerprints.items():
            is_same_name = stored.sources.get(role) == identity.sources.get(role)
            require(
                not is_same_name or (identity.fingerprints.get(role) or before) == before,
                f"The weights of {identity.sources.get(role)} have changed since the run in {self.path} last "
                "read them. Put them back. To go on with the new ones, give them another path.",
            )
        prompt_keys = (
            "config.data.train and the keys that shape its prompts (others under config.data, "
            "and config.sampling.max_prompt_tokens)"
        )
        # For each field: how to describe the stored run, and which config keys to restore.
        fields = {
            "model_fingerprint": (
                f"another model ({stored.checkpoints.get('model', stored.model)})",
                "config.model",
            ),
            "data_fingerprint": ("other training prompts", prompt_keys),
            "lora": (f"other LoRA settings ({stored.lora or 'none'})", "config.lora.rank, alpha and targets"),
            "seed": (f"another seed ({stored.seed})", "config.seed"),
        }
        found = dict(fields[name] for name in fields if getattr(stored, name) != getattr(identity, name))
        require(
            not found,
            f"{self.path} holds a run with {' and '.join(found)}. To resume, put back "
            f"{' and '.join(found.values())}. To start a new run, use a new workdir (--workdir).",
        )

    def _check_shared(self) -> None:
        """Checks that all processes see one folder. Otherwise each would hold only part of a checkpoint."""
        if jax.process_count() == 1:
            return
        token = int(multihost_utils.broadcast_one_to_all(np.int32(secrets.randbits(31))))
        probe = self.path / f".probe-{token}"
        with failing_together(), writing(self.path):
            if jax.process_index() == 0:
                probe.write_text("")
        unseen = any_process(not probe.exists())
        if jax.process_index() == 0:
            probe.unlink(missing_ok=True)
        require(
            not unseen,
            f"The processes do not all see the same {self.path}. Use a shared file system or a gs:// bucket.",
        )


def _as_moved(old_workdir: str, workdir: str, path: str) -> str:
    """Where a folder that the run reads is now, if it is gone and has moved along with the run."""
    are_local = all(Path(each).is_absolute() for each in (old_workdir, workdir, path))
    if old_workdir == workdir or not are_local or Path(path).exists():
        return path
    beside = Path(workdir, os.path.relpath(path, old_workdir)).resolve()
    return str(beside) if beside.parent.exists() and (beside.exists() or beside.name == "best") else path
