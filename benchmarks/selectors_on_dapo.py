"""Counts the rollouts that selectors save DAPO, over equal steps with equal batches. It resumes.

python benchmarks/selectors_on_dapo.py --out build/selectors [--tasks route ...] [--methods greso ...]

After 40 steps no prompt should have run twice, and after 320 each has run several times. Rollouts include
those spent on screening.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import gfcr_jax as gfcr
from gfcr_jax.cli import loaded_config

TESTBED = Path(__file__).parent / "testbed"
TASKS, SEEDS = ("route", "execute", "sort"), (2, 3, 4)
ONE_EPOCH, SEVERAL_EPOCHS = 40, 320
SETTING = {"batch.groups": 16, "batch.group_size": 8, "optimizer.learning_rate": 6e-4}


def predict_mixed(config) -> gfcr.Recipe:
    return gfcr.recipes.dapo(config).add(gfcr.control.predict_mixed())


def screen_promising(config) -> gfcr.Recipe:
    rollouts = gfcr.chain(
        gfcr.control.initial_size(1),
        gfcr.generate.april(4, round_size=2),
        gfcr.filter.reward(config.reward),
        gfcr.control.screen_promising(),
        gfcr.control.drop_flat(),
        gfcr.filter.group_advantage(),
    )
    return gfcr.Recipe(rollouts, gfcr.objectives.dapo())


# Each one's pipeline and steps.
METHODS = {
    "dapo": ("dapo", SEVERAL_EPOCHS),
    "greso": ("greso", SEVERAL_EPOCHS),
    "speed_rl": ("speed_rl", ONE_EPOCH),
    "screen_promising": (screen_promising, ONE_EPOCH),
    "predict_mixed": (predict_mixed, ONE_EPOCH),
}


def train(task: str, method: str, out: Path) -> list[list[dict]]:
    """Each seed's metrics."""
    pipeline, steps = METHODS[method]
    with loaded_config(str(TESTBED / f"{task}.py")) as config:
        config.steps, config.eval.every, config.max_idle_steps = steps, ONE_EPOCH, 0
        result = gfcr.compare(config, out / task, pipelines={method: pipeline}, seeds=SEEDS, grid=[SETTING])
    (runs,) = result.runs.values()
    for run in runs:
        if run.error:
            raise SystemExit(f"{run.workdir}: {run.error}")
    return [
        list(map(json.loads, Path(run.workdir, "metrics.jsonl").read_text().splitlines())) for run in runs
    ]


def after(steps: int, runs: list[list[dict]]) -> np.ndarray:
    """[seeds, 3] The rollouts, the held-out accuracy and the epochs."""
    logs = [[row for row in run if 0 < row["step"] <= steps] for run in runs]
    rollouts = [sum(row["rollouts/generated"] for row in log) for log in logs]
    return np.column_stack([rollouts, [(log[-1]["eval/accuracy"], log[-1]["prompts/epoch"]) for log in logs]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="for the runs")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS)[1:], default=list(METHODS)[1:])
    args = parser.parse_args()
    print(
        "| Method | Task | Steps | Epochs, at most | Rollouts saved | Accuracy | DAPO's |\n"
        + "|---" * 7
        + "|"
    )
    for task in args.tasks:
        baseline = train(task, "dapo", args.out)
        for method in args.methods:
            steps = METHODS[method][1]
            own, dapo = after(steps, train(task, method, args.out)), after(steps, baseline)
            saved = 1 - own[:, 0].sum() / dapo[:, 0].sum()
            accuracies = (f"{each[:, 1].mean():.3f} ± {each[:, 1].std(ddof=1):.3f}" for each in (own, dapo))
            cells = f"`{method}`", task, str(steps), f"{own[:, 2].max():.1f}", f"{saved:.0%}", *accuracies
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
