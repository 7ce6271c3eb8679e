"""A run in its folder: brought to its newest checkpoint, and kept in step with its files from then on."""

import contextlib
import dataclasses
import logging
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from gfcr_jax.allocator import release_freed_memory
from gfcr_jax.checkpoint import (
    Checkpoints,
    Identity,
    RunFolder,
    RunningProfile,
    compile_saving,
    items_of,
    keep_for,
    read_profile,
    restore,
)
from gfcr_jax.cluster.agreement import any_process, failing_together, require_agreement
from gfcr_jax.errors import UserError, require
from gfcr_jax.storage import Row, locate, write_whole
from gfcr_jax.training._config_record import ConfigRecord
from gfcr_jax.training._evaluator import Evaluator
from gfcr_jax.training._job import Job
from gfcr_jax.training._learning_rate import check_schedule, length_key, updates_taken
from gfcr_jax.training._watch import Watch

_log = logging.getLogger("gfcr_jax")


class Run:
    """All processes call each method together.

    A checkpoint appears only after the log lines up to its step, and a resumed run cuts off the later ones.
    So no step is missing or doubled, wherever the run is killed.

    Attributes:
        metrics: The latest step's line.
        unevaluated: Whether that line still lacks an evaluation that is due. A checkpoint notes this, and the
            resumed run makes up for it.
        can_save: False once the folder has failed.
        settings: The config, with the run's changes of config so far.
    """

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        earlier: Identity | None,
        cleanup: contextlib.ExitStack,
        *,
        may_change: bool,
    ):
        self.folder = folder
        # With other prompts the run is refused below, and its list of them means nothing.
        same_data = earlier and earlier.data_fingerprint == job.data_fingerprint
        left_out = job.datasets.leaked(earlier.left_out if earlier and same_data else None)
        prompts = job.training_set(left_out)
        self.config = config = job.config
        # A run that has saved holds what it learned from the profile, which may since have gone.
        warm = config.warm_start is not None and not earlier
        profile = read_profile(config.warm_start, prompts) if warm else None
        self.algorithm = cleanup.enter_context(job.algorithm(prompts, profile))
        self.core = self.algorithm.program.sampler.engine.core
        held_out = job.evaluation_sets()
        self.evaluators = {
            name: cleanup.enter_context(contextlib.closing(Evaluator(job, each, measures=True)))
            for name, each in held_out.items()
        }
        rules = {"keep": config.checkpoint.keep, "keep_best": config.checkpoint.keep_best}
        self.checkpoints = Checkpoints(self.folder.checkpoints, **rules)
        if not earlier:
            check_schedule(config, job.updates_a_step)
        cleanup.enter_context(self.folder.held())
        cleanup.callback(self.checkpoints.close)
        self.state = self.algorithm.init()
        identity = job.identity(left_out)
        self.settings = ConfigRecord.of(job)
        self._profile, self.watch = RunningProfile(prompts), Watch()
        self.metrics: Row = {"step": 0}
        self.unevaluated, self.can_save = bool(self.evaluators), True
        saved = self.checkpoints.steps()
        require(
            bool(saved) == bool(earlier), f"{folder.path} changed while this run started. Start it again."
        )
        require_agreement(
            model=(identity.model_fingerprint, identity.model_traits, job.lora, identity.fingerprints),
            training_prompts=(job.data_fingerprint, len(prompts.tokens), job.datasets.weights),
            evaluation_sets={name: each.fingerprint for name, each in held_out.items()},
            seed=config.seed,
            steps=(config.steps, config.token_budget, config.eval.every),
            checkpoint_settings=config.checkpoint.to_dict(),
            checkpoints=saved,
            warm_start=profile and zlib.crc32(np.stack(jax.tree.leaves(profile)).tobytes()),
        )
        if profile is not None:
            _log.info(
                "Warm start: %s knows %d of %d prompts.", config.warm_start, profile.seen.sum(), len(prompts)
            )
        if saved:
            self.folder.check_same_run(identity)
            self._resume(may_change)
            self._check_schedule(job.updates_a_step)
        if self.state.kv is not None and config.checkpoint.kv:
            compile_saving(self.core, self.state.kv)
        self._saved_step, self._saved_notes = self.step, self._notes()
        any_process(False)  # no file changes until the slowest process has read it
        with failing_together():
            self.folder.begin(identity)
            for checkpoint in identity.checkpoints.values() if jax.process_index() == 0 else ():
                keep_for(locate(checkpoint), self.folder.path)
            if not saved:
                self.folder.set_logs_aside()
            if not (saved and self.is_finished):  # or the file would claim steps that it had no part in
                self.folder.write_config(self.settings.record())
        self.checkpoints.tidy()
        with failing_together():
            self.folder.make_room_for_evaluations()
            for log in self.folder.logs:
                log.keep_later_lines(self.step)
            self.folder.evaluations.cut(self.first_unlogged_step - 1)
            self.folder.metrics.cut(self.first_unlogged_step - 1)
            self.folder.rollouts.cut(self.step)

    @property
    def step(self) -> int:
        """Steps completed."""
        return self.metrics["step"]

    @property
    def first_unlogged_step(self) -> int:
        """The step of the next line of metrics, for a run that has just been opened."""
        return self.step if self.unevaluated or not self.step else self.step + 1

    @property
    def is_finished(self) -> bool:
        return self.step >= self.config.steps or self.has_spent_its_budget

    @property
    def has_spent_its_budget(self) -> bool:
        return self.watch.totals["tokens/generated"] >= (self.config.token_budget or math.inf)

    @property
    def is_saved(self) -> bool:
        """Whether a checkpoint has, or is about to have, the latest step. Step 0 needs none."""
        return self._saved_step == self.step

    def record(self, metrics: Row, rollouts: list[Row], *, unevaluated: bool) -> None:
        """Takes in the step that `state` has just completed."""
        self.metrics, self.unevaluated = metrics, unevaluated
        with self._storing(), failing_together():
            self.folder.check_still_held()
            self.folder.rollouts.add(rollouts)
            self.folder.metrics.add([] if unevaluated else [metrics])
            self.checkpoints.check()

    def record_evaluation(self, figures: Row, completions: Iterable[Row]) -> None:
        with self._storing(), failing_together():
            self.folder.check_still_held()
            self.folder.evaluations.add(completions)
        self.record(self.metrics | figures, [], unevaluated=False)
        if self.is_saved:
            self.save()

    def save(self) -> None:
        """Starts to save the latest step, or brings the notes of its checkpoint up to date."""
        notes = self._notes()
        if not self.step or notes == self._saved_notes:
            return
        with self._storing():
            self._sync_logs()
            if self.is_saved:
                self.checkpoints.amend(self.step, notes)
            else:
                self.checkpoints.wait()  # which may still be writing the profile
                if jax.process_index() == 0:
                    self._profile.update(self.state.rollouts.history)
                items = items_of(self.state, self.core, with_kv=self.config.checkpoint.kv)
                release_freed_memory()  # or the save's copies would come on top of the step's
                self.checkpoints.save(self.step, items, notes, self._before_a_checkpoint_appears)
        self._saved_step, self._saved_notes = self.step, notes

    def wait(self) -> None:
        """Returns once the save under way is complete."""
        with self._storing():
            self.checkpoints.wait()

    def finish(self) -> None:
        """Saves the latest step, unless the folder has failed, and waits."""
        if not self.can_save:
            with contextlib.suppress(UserError):  # the first failure is the one to report
                self.checkpoints.wait()
            return
        self.save()
        self.wait()
        with self._storing():
            with failing_together():
                self.folder.metrics.add([self.metrics] if self.unevaluated and self.step else [])
            self._sync_logs()

    def _resume(self, may_change: bool) -> None:
        checkpoint = self.checkpoints.open()
        notes = checkpoint.manifest.notes
        self.watch, self.metrics = Watch(**notes["watch"]), notes["metrics"]
        self.unevaluated = notes["unevaluated"]
        with failing_together():
            if jax.process_index() == 0:
                self._review_settings(may_change)
        spec, prompts = self.algorithm.program.sampler.spec, self.algorithm.prompts
        self.state, discarded = restore(checkpoint, self.state, spec, self.core, prompts)
        if jax.process_index() == 0:
            finished = (
                f" It is finished; raise {length_key(self.config)} to go on."
                if self.step >= self.config.steps
                else ""
            )
            _log.info("Found the run in %s at step %d.%s", self.folder.path, self.step, finished)
            if discarded:
                _log.warning("The config has changed. Discarding %s. The rest is kept.", "; ".join(discarded))

    def _review_settings(self, may_change: bool) -> None:
        path, finished = self.folder.path, self.is_finished
        if record := self.folder.read_config():
            self.settings = self.settings.after(record, self.step, self.config)
            self.settings.review(path, self.step, is_finished=finished, may_change=may_change)
        else:
            _log.warning("%s has no config.json, so the settings of its steps so far are not known.", path)

    def _check_schedule(self, per_step: int) -> None:
        updates = int(updates_taken(self.state.opt_state))
        # Only the first process has read the changes.
        is_extended = any_process(
            any(each["key"] == "steps" and each["from_step"] > self.step for each in self.settings.changes)
        )
        check_schedule(self.config, per_step, step=self.step, updates=updates, is_extended=is_extended)

    def _notes(self) -> dict[str, Any]:
        return {
            "watch": dataclasses.asdict(self.watch),
            "metrics": self.metrics,
            "unevaluated": self.unevaluated,
        }

    def _sync_logs(self) -> None:
        with failing_together():
            self.folder.check_still_held()
            for log in self.folder.logs:
                log.sync()

    def _before_a_checkpoint_appears(self) -> None:
        self.folder.check_still_held()
        write_whole(self.folder.profile, self._profile.text())

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        """After a failure in here a log may lack a line, so no later checkpoint may count on it."""
        try:
            yield
        except UserError:
            self.can_save = False
            raise
