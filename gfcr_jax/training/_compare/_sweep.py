"""`gfcr.compare`: a resumable sweep over pipelines, config values and seeds."""

import contextlib
import dataclasses
import gc
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from gfcr_jax import filter
from gfcr_jax.checkpoint import RunFolder, describe
from gfcr_jax.configuration import applied
from gfcr_jax.core import chain
from gfcr_jax.errors import UserError, require
from gfcr_jax.reporting import Comparison, Curve, Goal, comparison, spent_tokens
from gfcr_jax.storage import locate
from gfcr_jax.training._compare._grid import Grid, settings_of
from gfcr_jax.training._config_record import ConfigRecord
from gfcr_jax.training._job import Job
from gfcr_jax.training._loop import train_in
from gfcr_jax.training._method import resolve_recipe

_log = logging.getLogger("gfcr_jax")
COMPARISON_PAGE = "comparison.html"


def compare(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    pipelines: Sequence[str] | Mapping[str, Any] = ("config",),
    seeds: Sequence[int] = (0, 1, 2),
    grid: Grid | None = None,
    target: float | None = None,
    cap: float | None = None,
) -> Comparison:
    """Trains each pipeline at each point of the grid with each seed, and compares accuracy against cost.

    Each is an ordinary run, in `workdir/SETTING/seed-N`. Calling it again resumes the sweep, and may add
    to it. A run that raises counts as a failure, and the others go on. `workdir/comparison.html` is
    rewritten after each run.

    Args:
        config: What all runs share. It needs `data.eval`.
        pipelines: Recipes' names, of which "config" stands for `config.pipeline`. Or a dict from names to
            anything that `config.pipeline` takes. The first, at the grid's first point, is the baseline.
        grid: A dict from dotted config keys to lists of values, for every combination. Or a list of dicts
            from keys to single values, for just those points.
        target: The held-out accuracy at which a run stops, and to which costs are given. By default the
            runs go on, and costs are given to the highest accuracy that all of the baseline's reached.
        cap: The tokens after which a run stops. It then evaluates 50 times on the way, beside
            `eval.every`. `config.steps` still holds.
    """
    return compare_in(config, workdir, settings_of(pipelines, grid), seeds, Goal(target, cap), False)


def compare_in(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    settings: Mapping[str, Mapping[str, Any]],
    seeds: Sequence[int],
    goal: Goal,
    owns_process: bool,
) -> Comparison:
    """`compare`, given each setting's config values. If it `owns_process`, a signal may end that at once."""
    require(
        isinstance(seeds, Sequence) and seeds and len(set(seeds)) == len(seeds),
        f"Give a list of different seeds, such as 0, 1 and 2, not {seeds!r}.",
    )
    _require_one_reward(config, settings)
    _require_own_objectives(config, settings)
    root = locate(workdir)
    # Seed by seed, so that a sweep that is cut short has tried every setting.
    runs = [
        _Entry(name, {**values, "seed": seed}, RunFolder(root / name / f"seed-{seed}"))
        for seed in seeds
        for name, values in settings.items()
    ]
    fingerprints: dict[str, str] = {}
    due = [
        run for run in runs if run.check(config, goal, fingerprints, with_data=run.values["seed"] == seeds[0])
    ]

    def summed_up() -> Comparison:
        known = [run for run in runs if run not in due]
        curves = {name: [run.curve() for run in known if run.name == name] for name in settings}
        result = comparison({name: each for name, each in curves.items() if each}, goal)
        result.save(root / COMPARISON_PAGE)
        return result

    with tqdm(total=len(runs), initial=len(runs) - len(due), unit="run", dynamic_ncols=True) as bar:
        while due:
            bar.set_description(f"{due[0].name}, seed {due[0].values['seed']}")
            due.pop(0).train(config, goal, owns_process)
            gc.collect()  # or the last run's weights would stay on the devices
            bar.update()
            if due:
                summed_up()
    return summed_up()


@dataclasses.dataclass(eq=False)
class _Entry:
    """One run of the sweep."""

    name: str
    values: dict[str, Any]
    folder: RunFolder
    error: str | None = None
    _curve: Curve | None = None

    def check(self, config: ConfigDict, goal: Goal, fingerprints: dict[str, str], *, with_data: bool) -> bool:
        """Whether it has more to do. Raises if it could not start, or if its folder holds another run.

        `fingerprints` keeps each model's, so that its weights are read once for the whole sweep.
        """
        earlier = self.folder.saved_identity()
        with self._named_errors(), applied(config, self.values):
            job = Job(config, earlier=earlier)
            require(
                jax.process_count() == 1, "A comparison runs in one process. Start it without a launcher."
            )
            require(config.data.eval is not None, "Runs are compared by held-out accuracy, so set data.eval.")
            job.require_a_reward()
            for role, checkpoint in job.checkpoints.items():
                first = fingerprints.setdefault(f"checkpoint of {job.sources[role]}", checkpoint)
                require(
                    first == checkpoint,
                    f"{job.sources[role]} has trained on, so this run would read {checkpoint} where another "
                    f"read {first}. Name the checkpoint that the stored runs read, or use a new workdir.",
                )
            if not earlier:
                if with_data:
                    job.algorithm(job.training_set(job.datasets.leaked())).close()
                return True
            model, source = job.model, job.model.checkpoint or job.model.name
            model.fingerprint = fingerprints[source] = fingerprints.get(source) or model.read_fingerprint()
            self.folder.check_same_run(job.identity(earlier.left_out))
            if config.epochs:
                job.training_set(earlier.left_out)
            rows = list(self.folder.metrics)
            last = rows[-1] if rows else {"step": 0}
            ConfigRecord.of(job).require_comparable(self.folder, last["step"], job.config)
            is_finished = last["step"] >= job.config.steps or (
                last.get("total/tokens/generated", 0) >= (config.token_budget or float("inf"))
            )
        has_arrived = any(goal.ends(row, 0) for row in rows)
        is_over = is_finished or goal.ends(last, sum(map(spent_tokens, rows)))
        return not (has_arrived or (is_over and "eval/accuracy" in last))

    def train(self, config: ConfigDict, goal: Goal, owns_process: bool) -> None:
        try:
            with applied(config, self.values):
                train_in(config, self.folder.path, owns_process=owns_process, may_change=False, goal=goal)
        except Exception as error:
            is_explained = isinstance(error, UserError)
            self.error = str(error) if is_explained else f"{type(error).__name__}: {error}"
            _log.warning("%s failed: %s", self.folder.path, self.error, exc_info=not is_explained)

    def curve(self) -> Curve:
        """Read once, when the run is over."""
        self._curve = self._curve or Curve.of(
            self.folder.metrics, workdir=str(self.folder.path), seed=self.values["seed"], error=self.error
        )
        return self._curve

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"In the setting {self.name}: {error}") from None


def _require_one_reward(config: ConfigDict, settings: Mapping[str, Mapping[str, Any]]) -> None:
    """A recipe scores with `config.reward`, which a config with a chain of its own may never have set."""
    by_name = [each["pipeline"] for each in settings.values() if isinstance(each.get("pipeline"), str)]
    if isinstance(config.pipeline, str) or not by_name:
        return
    own, shared = resolve_recipe(config).chain.verifier, chain(filter.reward(config.reward)).verifier
    assert own and shared
    require(
        describe(own.transform) == describe(shared.transform),
        f"config.pipeline has a reward of its own, but {by_name[0]} would score with config.reward, which "
        "is another. Set config.reward to the pipeline's gfcr.filter.reward(...).",
    )


def _require_own_objectives(config: ConfigDict, settings: Mapping[str, Mapping[str, Any]]) -> None:
    """A setting called `grpo` must be GRPO, unless its name says otherwise."""
    for name, values in settings.items():
        require(
            config.objective is None or "objective" in values or not isinstance(values.get("pipeline"), str),
            f"config.objective would replace the objective of {name}. To give it to your own pipeline alone, "
            "set config.pipeline to gfcr.Recipe(chain, objective). To give it to all, move it to the grid, "
            "as in --grid objective=dapo.",
        )
