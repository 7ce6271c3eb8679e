"""Measures the cost of each recipe on the test bed, with `gfcr.compare`. The same command resumes it.

python benchmarks/savings.py tune final recipes --out build/savings [--tasks route ...] [--methods ...]

  tune     grpo, dapo and gfcr at up to eight settings each, on two seeds
  final    the best baseline and the best gfcr, on five other seeds; run it alone, for the seconds
  recipes  every other recipe at the baseline's setting, or its own if tuned, on three of those seeds

Each finished run adds a line to OUT/results.jsonl, and is not made again while that line is there.
"""

import argparse
import dataclasses
import itertools
import json
import sys
from pathlib import Path

import numpy as np

import gfcr_jax as gfcr
from gfcr_jax.cli import loaded_config

TESTBED = Path(__file__).parent / "testbed"
sys.path.append(str(TESTBED))
from goals import CAP, TARGETS  # noqa: E402

KEYS = "batch.groups", "batch.group_size", "optimizer.learning_rate", "learner.minibatches"
# DAPO counts only the groups that it keeps, so its batches are smaller for the same rollouts.
GRIDS = {
    "grpo": [
        *((32, 4, 6e-4, 1), (64, 4, 9e-4, 1), (64, 4, 5e-4, 2), (16, 4, 4e-4, 1)),
        *((64, 2, 6e-4, 1), (32, 2, 4e-4, 1), (16, 8, 5e-4, 1), (8, 4, 2.5e-4, 1)),
    ],
    "dapo": [
        *((16, 4, 6e-4, 1), (32, 4, 9e-4, 1), (32, 4, 5e-4, 2), (8, 4, 4e-4, 1)),
        *((32, 2, 8e-4, 1), (16, 2, 5e-4, 1), (16, 8, 6e-4, 1), (16, 4, 3e-4, 1)),
    ],
    # Half of its groups are replayed. Other drafts of the mix used up four of its eight settings.
    "gfcr": [(32, 4, 7e-4, 1), (48, 4, 9e-4, 1), (48, 4, 6e-4, 1), (24, 4, 5e-4, 1)],
}
BASELINES = "grpo", "dapo"
TUNING_SEEDS, REPORTED_SEEDS = (0, 1), (2, 3, 4, 5, 6)
# These need the quickstart's reasoning markers, step rewards or hints.
ONLY_ON_SUMS = "adaptthink", "decs", "prm", "star"


@dataclasses.dataclass(frozen=True)
class Bench:
    out: Path

    @property
    def file(self) -> Path:
        return self.out / "results.jsonl"

    def results(self, **wanted) -> list[dict]:
        rows = map(json.loads, self.file.read_text().splitlines() if self.file.exists() else [])
        rows = (row | {"setting": tuple(row["setting"])} for row in rows)
        return [row for row in rows if all(row[key] == value for key, value in wanted.items())]

    def run(self, task: str, method: str, setting: tuple, seeds: tuple[int, ...]) -> None:
        known = {"task": task, "method": method, "setting": setting}
        if not (due := [seed for seed in seeds if not self.results(**known, seed=seed)]):
            return
        with loaded_config(str(TESTBED / f"{task}.py")) as config:
            config.max_idle_steps = config.eval.every = 0
            grid = [dict(zip(KEYS, setting, strict=True))]
            goal = {"target": TARGETS[task], "cap": CAP}
            result = gfcr.compare(config, self.out / task, pipelines=[method], seeds=due, grid=grid, **goal)
        (runs,) = result.runs.values()
        for run in runs:
            if run.error:
                raise SystemExit(f"{run.workdir}: {run.error}")
            costs = {"tokens": round(run.tokens), "seconds": round(run.seconds, 1)}
            costs |= {"modelled_seconds": round(run.modelled_seconds, 1), "accuracy": round(run.accuracy, 3)}
            line = json.dumps(known | {"seed": run.seed, "arrived": not run.failure} | costs)
            with self.file.open("a") as file:
                print(line, file=file)
            print(line, flush=True)

    def best(self, task: str, methods: tuple[str, ...]) -> tuple[str, tuple]:
        """The method and setting with the least product of mean tokens and mean modelled seconds."""

        def cost(choice: tuple[str, tuple]) -> float:
            runs = self.results(task=task, method=choice[0], setting=choice[1])
            runs = [run for run in runs if run["seed"] in TUNING_SEEDS]
            if len(runs) < len(TUNING_SEEDS):
                raise SystemExit(f"Run `tune` for {choice[0]} on {task} first.")
            return np.mean([(run["tokens"], run["modelled_seconds"]) for run in runs], axis=0).prod()

        return min(((method, setting) for method in methods for setting in GRIDS[method]), key=cost)


def tune(bench: Bench, tasks: list[str], methods: list[str]) -> None:
    for method in (each for each in GRIDS if each in methods):
        for setting, task in itertools.product(GRIDS[method], tasks):
            bench.run(task, method, setting, TUNING_SEEDS)


def final(bench: Bench, tasks: list[str], methods: list[str]) -> None:
    for task, rivals in itertools.product(tasks, (BASELINES, ("gfcr",))):
        if set(rivals) & set(methods):
            bench.run(task, *bench.best(task, rivals), REPORTED_SEEDS)


def recipes(bench: Bench, tasks: list[str], methods: list[str]) -> None:
    for task, method in itertools.product(tasks, methods):
        if task == "sums" or method not in ONLY_ON_SUMS:
            setting = bench.best(task, (method,) if method in GRIDS else BASELINES)[1]
            bench.run(task, method, setting, REPORTED_SEEDS[:3])


def main() -> None:
    stages = {stage.__name__: stage for stage in (tune, final, recipes)}
    names = [name for name in gfcr.recipes.__all__ if name != "Recipe"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--out", type=Path, required=True, help="for the runs and the results")
    parser.add_argument("--tasks", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--methods", nargs="+", choices=names, default=names, metavar="RECIPE")
    args = parser.parse_args()
    for stage in args.stages:
        stages[stage](Bench(args.out), args.tasks, args.methods)


if __name__ == "__main__":
    main()
