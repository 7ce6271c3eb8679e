"""A run's folder: `run.json`, which says what the run is, its logs, and the checkpoints' place."""

import contextlib
import dataclasses
import json
import logging
import os
import secrets
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from gfcr_jax._errors import UserError, require
from gfcr_jax._storage import locate, write_whole, writing
from gfcr_jax.training._folder_lock import FolderLock
from gfcr_jax.training._manifest import FORMAT_VERSION, require_readable
from gfcr_jax.training._model_traits import Traits, changes
from gfcr_jax.training._policy import Lora
from gfcr_jax.training._processes import any_process, failing_together
from gfcr_jax.training._profile import PROFILE
from gfcr_jax.training._step_log import StepLog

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


class RunFolder:
    """A local, mounted or `gs://` folder. Every process reads it; only the first writes these files."""

    def __init__(self, workdir: str | os.PathLike[str]):
        self.path = locate(workdir)
        self.checkpoints, self.profile = self.path / "checkpoints", self.path / PROFILE
        self.metrics, self.rollouts = (
            StepLog(self.path / f"{name}.jsonl") for name in ("metrics", "rollouts")
        )
        self._identity = self.path / "run.json"
        self._lock: FolderLock | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Makes and locks the folder, unless it holds another program's files under our names."""
        with contextlib.ExitStack() as cleanup:
            with failing_together():
                try:
                    ours = self.metrics.path, self.rollouts.path, self.profile, self.checkpoints
                    taken = [path.name for path in ours if path.exists()]
                    require(
                        self._identity.exists() or not taken,
                        f"{self.path} has files that are not from a gfcr run, and that a run would "
                        f"overwrite: {', '.join(taken)}. Move them, or use a new workdir.",
                    )
                    self.path.mkdir(parents=True, exist_ok=True)
                    if jax.process_index() == 0:
                        self._lock = cleanup.enter_context(contextlib.closing(FolderLock(self.path)))
                except OSError as error:
                    raise UserError(
                        f"Cannot use {self.path} as the workdir: {error.strerror or error}. Choose another."
                    ) from None
            self._check_shared()
            yield

    def begin(self, identity: Identity) -> None:
        """Makes the folder this run's, once nothing can refuse it any more."""
        if self._lock:
            self._lock.claim()
            stored = {"format_version": FORMAT_VERSION} | dataclasses.asdict(identity)
            with writing(self._identity):
                write_whole(self._identity, json.dumps(stored, indent=2) + "\n")

    def set_metrics_aside(self) -> None:
        """For a run that starts again. Its checkpoints may have been removed, leaving only this record."""
        rows = list(self.metrics) if self._lock else []
        if rows and rows[-1]["step"]:
            copy = self.path / "metrics.old.jsonl"
            with writing(copy):
                write_whole(copy, "".join(json.dumps(row) + "\n" for row in rows))
            _log.warning(
                "%s has %d logged step(s) but no checkpoint, so the run starts again. Their metrics are now "
                "in %s.",
                self.path,
                rows[-1]["step"],
                copy.name,
            )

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
            traits = dict(**stored.get("model_traits", {}))
            return Identity(**stored | {"lora": lora, "model_traits": traits})
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{self._identity} is damaged ({error!r}). Restore it, or use a new workdir."
            ) from None

    def check_same_run(self, identity: Identity) -> None:
        stored = self.read_identity()
        assert stored is not None
        # Before the prompts, whose fingerprint another tokenizer or template can change too.
        changed = changes(stored.model_traits, identity.model_traits)
        require(
            not changed or stored.model_fingerprint != identity.model_fingerprint,
            f"{identity.model} has changed since the run in {self.path} began: {changed}. Point config.model "
            "to a folder with the earlier files to resume, or use a new workdir.",
        )
        differences = {
            "model_fingerprint": f"another model ({stored.model})",
            "data_fingerprint": "other training prompts",
            "lora": f"other LoRA settings ({stored.lora or 'none'})",
            "seed": f"another seed ({stored.seed})",
        }
        for field, difference in differences.items():
            require(
                getattr(stored, field) == getattr(identity, field),
                f"{self.path} holds a run with {difference}. Put that back to resume, or use a new workdir.",
            )

    def _check_shared(self) -> None:
        """A checkpoint spread over folders that only look the same would be lost."""
        if jax.process_count() == 1:
            return
        token = int(multihost_utils.broadcast_one_to_all(np.int32(secrets.randbits(31))))
        probe = self.path / f".probe-{token}"
        with failing_together(), writing(self.path):
            if jax.process_index() == 0:
                probe.write_text("")
        unseen = any_process(not probe.exists())
        if jax.process_index() == 0:
            probe.unlink()
        require(
            not unseen,
            f"The processes do not all see the same {self.path}. Use a shared file system or a gs:// bucket.",
        )
