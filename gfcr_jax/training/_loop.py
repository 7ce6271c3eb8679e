"""`gfcr.train`: one loop over an `Algorithm`'s step, with a folder, evaluation and signals."""

import contextlib
import logging
import math
import os
import time
from typing import Any

import jax
from ml_collections import ConfigDict
from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from gfcr_jax.checkpoint import HostCopy, KvCopy, RunFolder, StepLog
from gfcr_jax.cluster.agreement import any_process
from gfcr_jax.errors import Interrupted, StepFailed, UserError
from gfcr_jax.reporting import COMPILED, Diagnosis, Goal, Sinks, spent_tokens
from gfcr_jax.training._evaluator import evaluation_metrics
from gfcr_jax.training._former_mix import mix_as_saved
from gfcr_jax.training._job import Job
from gfcr_jax.training._run import Run
from gfcr_jax.training._signals import Signals

_log = logging.getLogger("gfcr_jax")
_SHOWN = ("reward", "distill/kl", "eval/accuracy")
_LONG_STEP_SECONDS = 2
_CHEAP_COPY_BYTES = 2**23
_STEPS_BETWEEN_WARNINGS = 200


def train(config: ConfigDict, workdir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Trains until `config.steps` or `config.token_budget`, resuming from `workdir` if it holds a run.

    Returns:
        The lines of the run's `metrics.jsonl`.

    Raises:
        UserError: For a mistake in the config, the data or a reward, when the run cannot learn, when it
            cannot be saved, or when it finished under other settings.
        SystemExit: With the status 42, after SIGTERM, once the last whole step is saved.
        KeyboardInterrupt: After Ctrl-C, likewise. A second Ctrl-C does not wait for the save.
    """
    return list(train_in(config, workdir, owns_process=False))


def train_in(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    owns_process: bool,
    may_change: bool = True,
    goal: Goal | None = None,
) -> StepLog:
    """`train`, with the metrics left in their file.

    If it `owns_process`, a signal may end that at once. Unless the config `may_change`, a run that began with
    other settings is refused. A run of a comparison has a `goal`, which may end it sooner.
    """
    folder = RunFolder(workdir)
    with mix_as_saved(config, folder):
        return _train(config, folder, owns_process=owns_process, may_change=may_change, goal=goal)


def _train(
    config: ConfigDict, folder: RunFolder, *, owns_process: bool, may_change: bool, goal: Goal | None
) -> StepLog:
    earlier = folder.saved_identity()
    job = Job(config, earlier=earlier)
    distills = any(part.name == "distill" for part in job.recipe.chain.parts or ())
    if config.teacher is not None and not (distills or goal):  # a comparison's pipelines share one config
        _log.warning("This pipeline does not read config.teacher. Use 'distill', or add filter.distill.")
    sinks = Sinks(config.log.sinks)
    with (
        Signals(job.setup.interrupt, owns_process=owns_process) as signals,
        contextlib.ExitStack() as cleanup,
    ):
        with signals.nothing_to_lose():
            run = Run(job, folder, earlier, cleanup, may_change=may_change)
        cleanup.enter_context(logging_redirect_tqdm([_log] if _log.handlers else []))
        if jax.process_index() == 0:
            cleanup.enter_context(sinks.opened(folder.path, run.settings.record(), run.first_unlogged_step))
        _Loop(run, signals, sinks, goal).go()
    return run.folder.metrics


class _Loop:
    def __init__(self, run: Run, signals: Signals, sinks: Sinks, goal: Goal | None):
        self.run, self.config, self.signals, self.sinks = run, run.config, signals, sinks
        self.diagnosis, self.last_warned = Diagnosis(), dict[str, int]()
        self.goal, self.spent = goal, spent_tokens(run.metrics) if run.unevaluated else 0
        for row in run.folder.metrics if jax.process_index() == 0 else ():
            self.diagnosis.add(row)
            if goal:
                self.spent += spent_tokens(row)
        self.step_seconds: float | None = None  # of the previous step in this process
        self.has_evaluated = False

    def go(self) -> None:
        run = self.run
        try:
            self._take_steps()
        except Exception as error:
            # Any other error may come from a step that has used up the state, which then cannot be saved.
            hosts = [
                run.algorithm.program.sampler.host,
                *(each.sampler.host for each in run.evaluators.values()),
            ]
            if not (
                isinstance(error, UserError | Interrupted) or any(error in host.errors for host in hosts)
            ):
                if jax.process_count() == 1:
                    with contextlib.suppress(UserError):
                        run.checkpoints.wait()
                raise
            run.finish()
            if not run.can_save or not self.signals.received():
                raise
            if jax.process_index() == 0:
                saved = f"with step {run.step} saved" if run.step else "before the first step"
                _log.warning("Stopped by %s, %s. The same command resumes the run.", self.signals.name, saved)
            raise self.signals.exception() from None
        run.finish()
        if self.goal and self.signals.received():  # during the last step, but other runs would follow
            raise self.signals.exception()

    def _take_steps(self) -> None:
        run, steps = self.run, self.config.steps
        if run.unevaluated:
            self._evaluate()
        shown = _shown(run.metrics)
        quiet = {"disable": True} if jax.process_index() else {}  # False would override TQDM_DISABLE
        looks = {"unit": "step", "dynamic_ncols": True, "leave": not self.goal}
        with tqdm(total=max(steps, run.step), initial=run.step, **looks, **quiet) as bar:
            while run.step < steps and not (self.goal and self.goal.ends(run.metrics, self.spent)):
                if run.has_spent_its_budget:
                    _log.info(
                        "Stopped after step %d: config.token_budget is spent. Raise it to go on.", run.step
                    )
                    break
                if self.signals.received():
                    raise Interrupted
                self._take_step()
                shown |= _shown(run.metrics)
                bar.set_postfix(shown, refresh=False)
                bar.update()

    def _take_step(self) -> None:
        run, config, rollouts = self.run, self.config, list[dict[str, Any]]()
        compiles = self.step_seconds is None
        with self._trace():
            metrics, self.step_seconds = self._run_step(rollouts.extend if jax.process_index() == 0 else None)
        step, row = run.step + 1, metrics | {"step_time": self.step_seconds}
        row |= run.watch.add_totals(row) | {"time": round(time.time(), 3)}
        stop = run.watch.review(row, batch_groups=config.batch.groups, max_idle_steps=config.max_idle_steps)
        is_last = bool(stop) or step == config.steps or run.has_spent_its_budget
        evaluates = bool(run.evaluators) and (is_last or _is_due(step, config.eval.every))
        if self.goal:
            row |= {COMPILED: 1} if compiles else {}
            before, self.spent = self.spent, self.spent + spent_tokens(row)
            evaluates |= self.goal.wants_evaluation(before, self.spent)
        run.record(row, rollouts, unevaluated=evaluates)
        if evaluates:
            self._evaluate()
        else:
            self._publish()
        if stop:
            raise UserError(f"{stop} The run is saved; max_idle_steps=0 never stops.")
        if _is_due(step, config.checkpoint.every) or (evaluates and config.checkpoint.keep_best):
            run.save()

    def _run_step(self, on_rollouts: Any) -> tuple[dict[str, Any], float]:
        """Returns the metrics and the seconds. A step that fails is undone if it can be."""
        run, started = self.run, time.perf_counter()
        copies = {} if run.is_saved else self._copies()
        with contextlib.ExitStack() as meanwhile:
            if self.step_seconds is None:  # it compiles
                meanwhile.enter_context(self.signals.nothing_to_lose())
            if copies or run.is_saved:
                meanwhile.enter_context(self.signals.interruptible())
            try:
                run.state, metrics = run.algorithm.step(run.state, on_rollouts)
            except StepFailed as failure:
                run.state = failure.state
                if copies:
                    undone = {name: copy.put_back(getattr(run.state, name)) for name, copy in copies.items()}
                    run.state = run.state.replace(**undone)
                raise failure.cause from failure.cause.__cause__
        return metrics, time.perf_counter() - started

    def _copies(self) -> dict[str, HostCopy | KvCopy]:
        """What it takes to undo a step, by field of the state, or nothing if that is not worth its cost."""
        # A failed step leaves the weights alone, but not the pool, the transforms' states or the KV.
        rollouts, kv = self.run.state.rollouts, self.run.state.kv if self.config.checkpoint.kv else None
        is_small = sum(leaf.nbytes for leaf in jax.tree.leaves((rollouts, kv))) <= _CHEAP_COPY_BYTES
        is_long = (self.step_seconds or 0) > _LONG_STEP_SECONDS
        if not (is_small or (self.config.checkpoint.poll_every and any_process(is_long))):
            return {}
        copies: dict[str, HostCopy | KvCopy] = {"rollouts": HostCopy(rollouts)}
        if kv is not None:  # a few pages are copied sooner than the live ones are picked out
            copies["kv"] = HostCopy(kv) if is_small else KvCopy(self.run.core, kv)
        return copies

    def _evaluate(self) -> None:
        run = self.run
        with contextlib.ExitStack() as meanwhile:
            if run.evaluators and not self.has_evaluated:  # it compiles, which nothing can cut short
                run.save()
                run.wait()
                meanwhile.enter_context(self.signals.nothing_to_lose())
            meanwhile.enter_context(self.signals.interruptible())
            results = {
                name: each(run.state.params, run.algorithm.policy, run.step)
                for name, each in run.evaluators.items()
            }
        self.has_evaluated = True
        lines = (
            line
            for name, each in run.evaluators.items()
            for line in each.lines(results[name], name, run.step)
        )
        run.record_evaluation(evaluation_metrics(results), lines)
        self._publish()

    def _publish(self) -> None:
        """Passes on the latest step's line, once it is complete."""
        if jax.process_index():
            return
        self.sinks.write(self.run.metrics)
        for finding in self.diagnosis.add(self.run.metrics):
            if finding.last_step - self.last_warned.get(finding.name, -math.inf) >= _STEPS_BETWEEN_WARNINGS:
                self.last_warned[finding.name] = finding.last_step
                _log.warning("%s", finding)

    def _trace(self) -> contextlib.AbstractContextManager:
        if self.run.step + 1 != self.config.log.trace_step:
            return contextlib.nullcontext()
        folder = self.run.folder.path / "trace"
        _log.info("Tracing step %d into %s.", self.run.step + 1, folder)
        return jax.profiler.trace(str(folder))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _shown(row: dict[str, Any]) -> dict[str, str]:
    names = ("loss", *_SHOWN) if row.get("tokens/supervised") else _SHOWN
    return {name: f"{row[name]:.3f}" for name in names if name in row}
