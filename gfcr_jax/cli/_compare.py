"""Trains each pipeline with each seed, at each point of a grid, and reports accuracy against cost.

The same command resumes the sweep, and one with more seeds or settings adds to it. The first setting is the
baseline. The exit status is 2 if a run ended in an error.

examples:
  gfcr compare quickstart --workdir runs/sweep --pipelines grpo,april --seeds 0,1,2
  gfcr compare quickstart --workdir runs/tuning --pipelines grpo,gfcr --target 0.9 --cap 2e6 \\
      --grid optimizer.learning_rate=2e-4,5e-4 --grid batch.groups=8,16 --config.steps=5000
"""

import argparse
import re

from gfcr_jax.cli._config_file import add_config_argument, flag_value, loaded_config
from gfcr_jax.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--workdir", metavar="DIR", required=True, help="for the runs and comparison.html")
    parser.add_argument(
        "--pipelines",
        metavar="A,B",
        default="config",
        help="recipes; `config`, the default, is the config's own pipeline",
    )
    parser.add_argument("--seeds", metavar="0,1", default="0,1,2", help="default: 0,1,2")
    parser.add_argument(
        "--grid",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="values of a config key; repeat it for every combination of several keys",
    )
    parser.add_argument(
        "--target", type=float, metavar="ACCURACY", help="stop a run at this held-out accuracy"
    )
    parser.add_argument("--cap", type=float, metavar="TOKENS", help="stop a run once it has spent so many")


def run(args: argparse.Namespace) -> None:
    from gfcr_jax.reporting import Goal
    from gfcr_jax.training import COMPARISON_PAGE, compare_in, settings_of

    goal, seeds = Goal(args.target, args.cap), _listed(args.seeds)
    require(
        all(map(str.isdecimal, seeds)), f"--seeds takes whole numbers, such as 0,1,2, not {args.seeds!r}."
    )
    with loaded_config(args.config, args.overrides) as config:
        grid = {}
        for given in args.grid:
            key, _, values = given.removeprefix("config.").partition("=")
            require(values, f"--grid takes a key and its values, such as batch.groups=4,8, not {given!r}.")
            require(key not in grid, f"--grid has {key} twice. List all of its values in one.")
            grid[key] = [flag_value(config, key, text, "--grid ") for text in _listed(values)]
        settings = settings_of(_listed(args.pipelines), grid)
        for key in {"seed", *(key for values in settings.values() for key in values)}:
            require(
                not any(flag.partition("=")[0] == f"--config.{key}" for flag in args.overrides),
                f"--config.{key} would have no effect, since the sweep sets {key}. Leave it out.",
            )
        result = compare_in(config, args.workdir, settings, list(map(int, seeds)), goal, True)
    print(f"{result}\nThe report is in {args.workdir.rstrip('/')}/{COMPARISON_PAGE}.")
    errors = sum(bool(run.error) for runs in result.runs.values() for run in runs)
    require(not errors, f"{errors} run(s) ended in an error. The same command tries them again.")


def _listed(text: str) -> list[str]:
    """Splits at the commas that are outside any brackets."""
    return [each.strip() for each in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", text) if each.strip()]
