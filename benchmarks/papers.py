"""Measures the papers' savings on the quickstart task. The same command resumes it.

python benchmarks/papers.py --out build/papers [april greso] [--seeds 0 1 2] [--config.KEY=VALUE ...]

Prints a table of means and standard deviations over seeds for each study, and plots it as OUT/STUDY.png.
Seconds leave out the first step, which compiles, and evaluation.
"""

import argparse
import dataclasses
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import jax
import matplotlib.figure
import numpy as np

import gfcr_jax as gfcr
from gfcr_jax.cli import loaded_config

ADDITIONS = {
    "april": gfcr.generate.april,
    "april_refreshed": lambda: gfcr.generate.april(refresh_kv=True),
    "greso": gfcr.control.greso,
    "greso_floor": lambda: gfcr.control.greso(min_run_probability=0.25),
    "greso_full": lambda: gfcr.control.greso(refill_headroom=None),
    "greso_hard": lambda: gfcr.control.greso(target_hard=0.5),
    "speculate": gfcr.replay.speculate,
}
Run = list[dict]  # the lines of metrics.jsonl


def recipe_for(method: str, config) -> gfcr.Recipe:
    """A method is a recipe's name, and perhaps a plus and one of ADDITIONS."""
    name, _, addition = method.partition("+")
    recipe = getattr(gfcr.recipes, name)(config)
    if not addition:
        return recipe
    part = ADDITIONS[addition]()
    kept = [each for each in recipe.chain.parts if not each.phase == part.phase == "generate"]
    return dataclasses.replace(recipe, chain=gfcr.chain(*kept)).add(part)


def train(method: str, seed: int, flags: list[str], out: Path) -> Run:
    workdir = out / method / str(seed)
    finished = workdir / "finished"
    with loaded_config("quickstart", ["--config.eval.every=25", *flags]) as config:
        config.seed, config.max_idle_steps, config.log.groups = seed, 0, 0
        config.pipeline = recipe_for(method, config)
        if not finished.exists():
            shutil.rmtree(workdir, ignore_errors=True)  # a resumed run's seconds would include compiling
            gfcr.train(config, workdir)
            finished.touch()
            jax.clear_caches()
    return list(map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()))


def total(run: Run, *keys: str) -> float:
    return sum(row.get(key, 0) for row in run for key in keys)


def seconds(run: Run) -> float:
    return total(run[2:], "step_time")


@dataclasses.dataclass(frozen=True)
class Study:
    methods: list[str]
    columns: dict[str, Callable[[Run], float]]
    """The first is plotted."""


def studies() -> dict[str, Study]:
    accuracy = {"Final accuracy": lambda run: run[-1]["eval/accuracy"]}
    decoding = {
        "Tokens a decode pass": lambda run: total(run, "tokens/generated") / total(run, "decode/steps"),
        "Tokens a second": lambda run: total(run[2:], "tokens/generated") / seconds(run),
    }
    spending = {
        "Rollouts an update": lambda run: total(run, "rollouts/generated") / total(run, "updates"),
        "Tokens an update": lambda run: total(run, "tokens/generated") / total(run, "updates"),
    }
    accepted = {"Acceptance": lambda run: np.mean([row.get("decode/acceptance", 0) for row in run[1:]])}

    def beside(bases: list[str], *additions: str) -> list[str]:
        return [method for base in bases for method in (base, *(f"{base}+{each}" for each in additions))]

    skipping = beside(["dapo"], "greso", "greso_floor", "greso_full", "greso_hard")
    skipping += beside(["grpo", "rloo"], "greso")
    return {
        "april": Study(beside(["grpo", "dapo", "gspo"], "april", "april_refreshed"), decoding | accuracy),
        "greso": Study(skipping, spending | accuracy),
        "speculation": Study(beside(["grpo"], "speculate"), decoding | accepted | accuracy),
    }


def cell(values: np.ndarray) -> str:
    known = values[np.isfinite(values)]
    if not known.size:
        return "never"
    decimals = 0 if known.mean() >= 100 else 1 if known.mean() >= 10 else 2
    spread = f" ± {known.std(ddof=1):,.{decimals}f}" if known.size > 1 else ""
    partly = f" ({known.size} of {values.size})" if known.size < values.size else ""
    return f"{known.mean():,.{decimals}f}{spread}{partly}"


def plot(results: dict[str, np.ndarray], label: str, file: Path) -> None:
    figure = matplotlib.figure.Figure(figsize=(7, 1 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    values = np.ma.masked_invalid([table[0] for table in results.values()])
    names = [
        f"{name} ({row.count()} of {row.size})" if row.mask.any() else name
        for name, row in zip(results, values, strict=True)
    ]
    axes.barh(names, values.mean(axis=1).filled(0), xerr=values.std(axis=1, ddof=1).filled(0))
    axes.set(xlabel=label, ylim=(len(results) - 0.5, -0.5))
    figure.savefig(file, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(studies())}; all by default")
    parser.add_argument("--out", type=Path, required=True, help="for the runs and the plots")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5), help="by default, 0 to 4")
    parser.add_argument("--methods", nargs="+", help="in place of each study's own, such as grpo+april")
    args, flags = parser.parse_known_args()
    known = studies()
    if unknown := set(args.studies) - set(known):
        parser.error(f"there is no study {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    # A finished run is never made again, so it must have had these settings.
    settings = args.out / "flags.json"
    if settings.exists() and any(args.out.rglob("finished")) and json.loads(settings.read_text()) != flags:
        parser.error(
            f"{args.out} holds runs with the flags {settings.read_text()}; give those, or another --out"
        )
    args.out.mkdir(parents=True, exist_ok=True)
    settings.write_text(json.dumps(flags))

    for name in args.studies or known:
        study, results = known[name], {}
        for method in args.methods or study.methods:
            runs = [train(method, seed, flags, args.out) for seed in args.seeds]
            results[method] = np.array([[measure(run) for run in runs] for measure in study.columns.values()])
        print(f"\n| Method | {' | '.join(study.columns)} |\n{'|---' * (len(study.columns) + 1)}|")
        for method, table in results.items():
            print(f"| `{method}` | {' | '.join(map(cell, table))} |", flush=True)
        plot(results, next(iter(study.columns)), args.out / f"{name}.png")


if __name__ == "__main__":
    main()
