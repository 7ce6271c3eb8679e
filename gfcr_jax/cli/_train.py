"""Trains a model. If the workdir holds a run, it resumes from the newest checkpoint.

SIGTERM saves and exits 42. Ctrl-C saves and exits 130; a second Ctrl-C leaves at once.

examples:
  gfcr train quickstart
  gfcr train quickstart --workdir runs/april --config.pipeline=april --config.seed=1
  gfcr train math --workdir runs/gsm8k --config.data.train=gsm8k_train.jsonl
"""

import argparse
from pathlib import Path

from gfcr_jax.cli._config_file import add_config_argument, loaded_config
from gfcr_jax.cluster import pipeline_suffix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="for metrics and checkpoints (default: runs/CONFIG, or runs/CONFIG-PIPELINE)",
    )
    parser.add_argument(
        "--same-config",
        action="store_true",
        help="refuse to continue a run under changed settings, as without --workdir",
    )


def run(args: argparse.Namespace) -> None:
    from gfcr_jax.training import train_in

    workdir = args.workdir
    if workdir is None:
        workdir = Path("runs", Path(args.config).stem + pipeline_suffix(args.overrides))
    may_change = args.workdir is not None and not args.same_config
    with loaded_config(args.config, args.overrides) as config:
        metrics = train_in(config, workdir, owns_process=True, may_change=may_change)
    evaluated = [row for row in metrics if "eval/accuracy" in row]
    if len(evaluated) > 1:
        first, last = (
            f"{row['eval/accuracy']:.3f} at step {row['step']}" for row in evaluated[:: len(evaluated) - 1]
        )
        print(f"Held-out accuracy went from {first} to {last}.")
    print(f"The run is in {workdir}.")
