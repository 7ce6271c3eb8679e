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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--workdir", metavar="DIR", help="for metrics and checkpoints (default: runs/CONFIG)")


def run(args: argparse.Namespace) -> None:
    from gfcr_jax.training._loop import train_in

    workdir = Path("runs", Path(args.config).stem) if args.workdir is None else args.workdir
    with loaded_config(args.config, args.overrides) as config:
        metrics = train_in(config, workdir, owns_process=True)
    evaluated = [row for row in metrics if "eval/accuracy" in row]
    if len(evaluated) > 1:
        first, last = (
            f"{row['eval/accuracy']:.3f} at step {row['step']}" for row in evaluated[:: len(evaluated) - 1]
        )
        print(f"Held-out accuracy went from {first} to {last}.")
    print(f"The run is in {workdir}.")
